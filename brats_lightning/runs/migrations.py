"""Bring what earlier releases stored to the current format, in memory."""

from typing import Any

from brats_lightning.datasets.editions import DEFAULT_EDITION, EDITIONS
from brats_lightning.presets.statistics import GLIOMA_STATISTICS, GLIOMA_STATISTICS_WITH_SKULL
from brats_lightning.presets.tasks import GLIOMA

FORMAT = 2

_CALLBACK_STATE_KEYS = {"Pacer": "StopController", "Recorder": "EpochCheckpoint"}
# The first release stored these Trainer options, but ignored them.
_IGNORED_TRAINER_OPTIONS = (
    "val_check_interval",
    "enable_checkpointing",
    "default_root_dir",
    "limit_test_batches",
    "limit_predict_batches",
    "use_distributed_sampler",
    "inference_mode",
    "overfit_batches",
)
_FORMAT_1_AUGMENTATION = {"low_resolution": 0.0}


def migrate_checkpoint(checkpoint: dict[str, Any], metadata_key: str) -> None:
    """In place, so that a Trainer which is loading the checkpoint sees the result."""
    if checkpoint[metadata_key]["format"] != 1:
        return
    metadata = dict(checkpoint[metadata_key])
    edition = EDITIONS.get(metadata["edition"], DEFAULT_EDITION).restrict_to(GLIOMA)
    component_mm3, region_mm3 = metadata.pop("cleanup")
    # The stored sizes remain as upper limits, but now only uncertain components are removed.
    postprocessing = {"max_component_volume_mm3": component_mm3, "max_region_volume_mm3": region_mm3}
    checkpoint[metadata_key] = metadata | {
        "format": 2,
        "task": GLIOMA.to_dict(),
        "edition": {"name": edition.name, "cohort": edition.cohort, "class_names": dict(edition.class_names)},
        "postprocessing": postprocessing if component_mm3 or region_mm3 else None,
        "accepts_missing_modalities": False,
        "statistics": GLIOMA_STATISTICS_WITH_SKULL if edition.may_have_skull else GLIOMA_STATISTICS,
        "max_lesion_fraction": 0.0,
        **{
            name: [item | {"scans": {}} for item in metadata[name]]
            for name in ("inherited", "trained_on", "validated_on")
        },
    }
    if "callbacks" in checkpoint:
        states = checkpoint["callbacks"].items()
        checkpoint["callbacks"] = {_CALLBACK_STATE_KEYS.get(key, key): state for key, state in states}
    checkpoint.get("hyper_parameters", {}).get("augmentation", {}).update(_FORMAT_1_AUGMENTATION)


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A format-1 `config.yaml` with the meaning that it had then. Any other config is returned itself."""
    sections = [settings.get(name) for name in ("trainer", "model", "data")]
    if not all(isinstance(section, dict) for section in sections):
        return settings
    trainer, model, data = (settings[name] for name in ("trainer", "model", "data"))
    if "model_registry" not in trainer or "task" in data:  # Only a run's own config lists every option.
        return settings
    if "lr_scheduler" not in model:  # Before that option existed, `logger: false` left W&B on.
        trainer = {name: value for name, value in trainer.items() if name not in _IGNORED_TRAINER_OPTIONS}
        trainer["logger"] = trainer.get("logger") or None
    model = model | {"augmentation": model.get("augmentation", {}) | _FORMAT_1_AUGMENTATION}
    return settings | {"trainer": trainer, "model": model, "data": data | {"task": GLIOMA.to_dict()}}
