"""What a checkpoint holds beside Lightning's state, so that it stands alone. All of it loads with `weights_only`."""

import io
from pathlib import Path
from typing import Any, TypedDict

from brats_lightning.datasets.patients import PatientFingerprint
from brats_lightning.datasets.statistics import TrainingStatistics
from brats_lightning.runs.migrations import FORMAT, migrate_checkpoint
from brats_lightning.task import Outputs
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import write_file

METADATA_KEY = "brats"


class CheckpointMetadata(TypedDict):
    format: int
    version: str
    network: dict[str, Any]  # A `ModuleSpec`, with `is_incomplete` if the network can't be rebuilt from it.
    task: dict[str, Any]
    preprocessing: dict[str, Any]
    dimensions: int
    outputs: Outputs
    windows: dict[str, Any]
    needs_float32: bool
    edition: dict[str, Any]  # Numbers the masks of scans that belong to none.
    paper2d_scores: bool
    postprocessing: dict[str, float] | None
    accepts_missing_modalities: bool
    statistics: TrainingStatistics | None
    max_lesion_fraction: float  # Of a training case's foreground.
    inherited: list[PatientFingerprint]  # Seen by the weights that this run started from.
    trained_on: list[PatientFingerprint]
    validated_on: list[PatientFingerprint]


def get_seen_patients(metadata: CheckpointMetadata) -> list[PatientFingerprint]:
    return [*metadata["inherited"], *metadata["trained_on"], *metadata["validated_on"]]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """In the current format."""
    import torch

    if not path.is_file():
        fault = "is a directory" if path.is_dir() else "does not exist"
        raise BratsError(f"The checkpoint {path} {fault}. A run keeps its own as checkpoints/best.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise BratsError(f"The checkpoint {path} is damaged or can't be read: {error.strerror}.") from None
    except Exception:  # What unpickling raises depends on the bytes that it meets.
        raise BratsError(f"{path} is not a brats-lightning checkpoint, or it is damaged.") from None
    upgrade_checkpoint(checkpoint, str(path))
    return checkpoint


def upgrade_checkpoint(checkpoint: Any, name: str) -> None:
    """Validate a loaded checkpoint, and migrate it in place."""
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise BratsError(f"{name} was not written by brats-lightning: it doesn't describe its network and data.")
    try:
        if (metadata := checkpoint[METADATA_KEY])["format"] > FORMAT:
            raise BratsError(f"{name} needs brats-lightning {metadata['version']} or later. Upgrade to use it.")
        migrate_checkpoint(checkpoint, METADATA_KEY)
        metadata = checkpoint[METADATA_KEY]
        missing_keys = [key for key in sorted(CheckpointMetadata.__required_keys__) if key not in metadata]
        missing_keys += [key for key in ("state_dict",) if key not in checkpoint]
        for item in () if missing_keys else get_seen_patients(metadata):
            missing_keys += sorted(PatientFingerprint.__required_keys__ - item.keys())
        if missing_keys:
            raise KeyError(missing_keys[0])
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise create_damage_error(name, error) from None


def create_damage_error(name: object, error: Exception) -> BratsError:
    cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
    return BratsError(f"The checkpoint {name} is damaged: {cause}")


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    import torch

    content = io.BytesIO()  # Writing to a file, torch would hide a full disk behind an opaque error.
    torch.save(checkpoint, content)
    write_file(path, content.getvalue(), durable=True)
