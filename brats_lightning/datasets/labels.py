"""Label maps between an edition's file values and a task's labels."""

from pathlib import Path

import nibabel as nib
import numpy as np

from brats_lightning.datasets.editions import Edition, find_nearest_class
from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.imaging.grid import Grid
from brats_lightning.imaging.nifti import create_image_like, read_3d_image
from brats_lightning.presets.tasks import PARENT_CLASSES
from brats_lightning.task import BACKGROUND_CLASS, Task
from brats_lightning.utils.errors import DataError

# `PARTIAL + label` stands for that class or any child of it, which the case's edition doesn't tell apart.
PARTIAL = 128
_UNKNOWN = 254


def read_labels(path: Path, edition: Edition) -> tuple[np.ndarray, Grid]:
    """A label map in the labels of the edition's task, as a file array."""
    voxels, grid = read_3d_image(path)
    box = find_bounding_box(voxels)
    values = voxels[box]
    if values.dtype.kind == "f":  # A scaled file holds 3.9999 for 4.
        rounded = np.rint(values)
        with np.errstate(invalid="ignore"):
            values = np.where(np.abs(values - rounded) < 1e-2, rounded, values)
    crop = np.full_like(values, _UNKNOWN, dtype=np.uint8)
    for value, label in edition.labels_by_value.items():
        crop -= (values == value) * np.uint8((_UNKNOWN - label) % 256)
    if (is_unknown := crop == _UNKNOWN).any():
        unknown_values = ", ".join(f"{value:g}" for value in np.unique(values[is_unknown])[:5])
        allowed = ", ".join(map(str, sorted(edition.labels_by_value)))
        raise DataError(path, f"holds the label {unknown_values}, but the {edition.name} scheme has only {allowed}.")
    labels = np.zeros(grid.shape, np.uint8, order="F")
    labels[box] = crop
    return labels, grid


def create_label_image(labels: np.ndarray, edition: Edition, reference: Path) -> nib.Nifti1Image:
    """The file array `labels` in the edition's values, on the grid of the scan `reference`."""
    box = find_bounding_box(labels)
    values = np.zeros(labels.shape, np.uint8, order="F")
    values[box] = np.array(edition.values_by_label, np.uint8)[labels[box]]
    return create_image_like(values, reference)


def count_region_voxels(labels: np.ndarray, task: Task) -> dict[str, int]:
    crop = labels[find_bounding_box(labels)]
    return {region.name: int(np.count_nonzero(task.compute_mask(crop, region))) for region in task.regions}


def create_label_table(source: Task, target: Task, mark_partial: bool = False) -> np.ndarray | None:
    """Maps `source`'s labels to `target`'s. None if they are the same.

    With `mark_partial`, a class that may hide one that only `target` has gets the offset `PARTIAL`.
    """
    if source.classes == target.classes:
        return None
    parents = {PARENT_CLASSES.get(name) for name in target.classes if name not in source.classes}
    table = np.arange(256, dtype=np.uint8)
    for label, name in enumerate((BACKGROUND_CLASS, *source.classes)):
        table[label] = target.get_label(find_nearest_class(name, target)) + PARTIAL * (mark_partial and name in parents)
    return table


def convert_labels(labels: np.ndarray, source: Task, target: Task) -> np.ndarray:
    table = create_label_table(source, target)
    return labels if table is None else table[labels]


def has_unknown_labels(edition: Edition, task: Task) -> bool:
    """Whether the edition's cases can have ignored or partial labels when they train `task`."""
    table = create_label_table(edition.task, task, mark_partial=True)
    return any((label if table is None else table[label]) >= PARTIAL for label in edition.labels_by_value.values())
