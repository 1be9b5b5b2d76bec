"""The `--data.task` option."""

from pathlib import Path
from typing import Any

import yaml

from brats_lightning.datasets.layouts.decathlon import read_description
from brats_lightning.presets.tasks import PRESETS
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import expand_home

TaskOption = str | Path | dict[str, Any] | None


def load_task(option: Task | TaskOption) -> Task | None:
    """From a preset's name, a YAML file or its content, or a `dataset.json`."""
    if option is None or isinstance(option, Task):
        return option
    if str(option).lower() in PRESETS:
        return PRESETS[str(option).lower()]
    try:
        if isinstance(option, dict):
            return Task.from_dict(option)
        path = expand_home(option)
        if not path.is_file():
            raise BratsError(f"It is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
        definition = yaml.safe_load(path.read_bytes())
        if path.suffix.lower() == ".json" and "classes" not in definition:
            edition = read_description(path, None)[1]
            return edition.task if edition else Task.from_dict(definition)
        return Task.from_dict(definition)
    except (BratsError, yaml.YAMLError, RecursionError, TypeError) as error:
        raise BratsError(f"The task{'' if isinstance(option, dict) else f' {option}'} is invalid. {error}") from None
