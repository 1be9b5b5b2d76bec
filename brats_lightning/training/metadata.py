"""What a checkpoint records of a module and its data, so that it can predict alone."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from brats_lightning import __version__
from brats_lightning.datasets.editions import Edition, create_custom_edition
from brats_lightning.datasets.statistics import aggregate_statistics
from brats_lightning.datasets.volume import CaseMetadata
from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.runs.checkpoint import CheckpointMetadata
from brats_lightning.runs.migrations import FORMAT
from brats_lightning.task import Task
from brats_lightning.training.data.datamodule import BratsDataModule
from brats_lightning.training.network_probe import resolve_windows

if TYPE_CHECKING:
    from brats_lightning.training.module import SegmentationModule


def create_metadata(module: SegmentationModule, data: BratsDataModule, is_training: bool) -> CheckpointMetadata:
    assert module.network_spec is not None
    cases = [entry.metadata for entry in data.subsets["train"]] if is_training else []
    validation_cases = [entry.metadata for entry in data.subsets["val"]] if is_training else []
    edition = _choose_edition(cases, data.task)
    return {
        "format": FORMAT,
        "version": __version__,
        "network": module.network_spec,
        "task": data.task.to_dict(),
        "preprocessing": asdict(data.preprocessing),
        "dimensions": data.dimensions,
        "outputs": module.outputs,
        "windows": asdict(resolve_windows(module.windows, module.network, data.input_shape)),
        "needs_float32": module.trainer.precision == "32-true" and not module.is_precision_automatic,
        "edition": {"name": edition.name, "cohort": edition.cohort, "class_names": dict(edition.class_names)},
        "paper2d_scores": module.paper2d_scores,
        "postprocessing": create_postprocessing(module),
        "accepts_missing_modalities": module.augmentation.modality_dropout > 0,
        "statistics": aggregate_statistics([case.statistics for case in cases + validation_cases]) if cases else None,
        "max_lesion_fraction": max(map(_compute_lesion_fraction, cases), default=1.0),
        "inherited": data.inherited if is_training else [],
        "trained_on": data.get_fingerprints("train") if is_training else [],
        "validated_on": data.get_fingerprints("val") if is_training else [],
    }


def create_postprocessing(module: SegmentationModule) -> dict[str, float] | None:
    return asdict(PostProcessing()) if module.cleanup else None


def _choose_edition(cases: list[CaseMetadata], task: Task) -> Edition:
    """The most common one that has a value for every class."""
    counts = Counter(metadata.case.edition for metadata in cases)
    editions = (edition.restrict_to(task) for edition, _ in counts.most_common() if edition)
    complete = (edition for edition in editions if set(task.classes) <= set(edition.class_names.values()))
    return next(complete, create_custom_edition("task", task))


def _compute_lesion_fraction(metadata: CaseMetadata) -> float:
    """At least the true one, since regions may overlap."""
    voxel_count = sum((metadata.region_voxel_counts or {}).values())
    return float(voxel_count * metadata.grid.voxel_mm3 / 1000 / metadata.statistics["foreground_ml"])
