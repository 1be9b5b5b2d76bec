"""Compare runs' settings."""

import re
from collections.abc import Mapping
from typing import Any

# What may change when a run resumes. Any other key defines the run, so a new or renamed one is checked by default.
_CHANGEABLE_KEY = re.compile(
    r"(trainer|wandb|model\.windows)\..*|weights|model\.(compile|cleanup)|.*\.(checkpointing|fused|foreach)"
    r"|data\.(root|exclude|split|cache_dir|stage_dir|input_checks|workers|pool|pool_size)"
    r"|data\.(patch_size|batch_size|steps_per_epoch|patches_per_volume)"
)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def find_defining_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The changes that would make a resumed run another experiment. Both must have every default filled in."""
    old, new = flatten(before), flatten(after)
    changed = [key for key in old | new if old.get(key) != new.get(key) and not _CHANGEABLE_KEY.fullmatch(key)]
    # Another class has other arguments, which add nothing to the message.
    replaced = tuple(key.removesuffix("class_path") + "init_args." for key in changed if key.endswith("class_path"))
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed if not key.startswith(replaced)]
