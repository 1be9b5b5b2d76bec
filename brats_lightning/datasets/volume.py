"""Read a case into the form that networks see, and refuse it if a file is invalid."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.fingerprints import ScanFingerprint, compute_fingerprint
from brats_lightning.datasets.format1_signatures import compute_signature
from brats_lightning.datasets.labels import count_region_voxels, read_labels
from brats_lightning.datasets.statistics import CaseStatistics, compute_statistics
from brats_lightning.imaging.boxes import find_bounding_box, unite_boxes
from brats_lightning.imaging.foreground import zero_background
from brats_lightning.imaging.grid import Grid
from brats_lightning.imaging.nifti import MAX_VOXELS, read_3d_image, read_image
from brats_lightning.imaging.resampling import resample_labels, resample_scan
from brats_lightning.presets.tasks import MODALITY_SPELLINGS, SIGNATURE_MODALITIES
from brats_lightning.task import IGNORE, IGNORE_CLASS, Task
from brats_lightning.utils.errors import DataError


class VolumeFormat(NamedTuple):
    """The channels and the voxel size that all volumes of a dataset share."""

    modalities: tuple[str, ...]
    voxel_size_mm: float = 1.0

    @classmethod
    def for_cases(cls, cases: Iterable[Case], task: Task | None = None, input_modalities: Sequence[str] = ()) -> Self:
        """Every modality of the task that is on disk, so that models with different inputs share the cache."""
        present = dict.fromkeys(modality for case in cases for modality in case.scans)
        candidates = task.modalities if task else dict.fromkeys([*MODALITY_SPELLINGS, *present])
        modalities = dict.fromkeys(
            [*(m for m in candidates if m in present or m in input_modalities), *input_modalities]
        )
        return cls(tuple(modalities), task.voxel_size_mm if task else 1.0)


class Intensities(NamedTuple):
    """A scan's raw statistics: mean and deviation over the foreground, extremes over the image."""

    mean: float = 0.0
    deviation: float = 1.0
    minimum: float = 0.0
    maximum: float = 1.0


@dataclass
class CaseMetadata:
    """What is known of a case once it has been read.

    Attributes:
        origin: The position of the cropped volume in the working grid.
        intensities: One for each of the format's modalities.
        region_voxel_counts: Those of the label file, if there is one.
        signature: What format-1 checkpoints recognise a scan by. Empty without its modalities.
    """

    case: Case
    format: VolumeFormat
    grid: Grid
    origin: tuple[int, ...]
    intensities: list[Intensities]
    region_voxel_counts: dict[str, int] | None
    statistics: CaseStatistics
    fingerprint: ScanFingerprint
    signature: str

    @property
    def working_shape(self) -> tuple[int, ...]:
        return self.grid.get_working_shape(self.format.voxel_size_mm)

    @property
    def is_resampled(self) -> bool:
        return self.working_shape != self.grid.canonical_shape


@dataclass
class Volume:
    """A case on the working grid, cropped to its foreground.

    Attributes:
        image: (slice, row, column, modality) in float16. Z-scores, and 0 in the background and in a missing modality.
        labels: (slice, row, column) in uint8, if the case has any.
    """

    metadata: CaseMetadata
    image: np.ndarray
    labels: np.ndarray | None

    def get_scans(self) -> dict[str, np.ndarray]:
        """The channels of the modalities that the case has."""
        channels = enumerate(self.metadata.format.modalities)
        return {name: self.image[..., index] for index, name in channels if name in self.metadata.case.scans}


def read_case(case: Case, volume_format: VolumeFormat) -> Volume:
    try:
        return _read_volume(case, volume_format)
    except DataError as error:
        error.case = case.id
        raise


def read_scans(case: Case, modalities: Sequence[str]) -> tuple[dict[str, np.ndarray], Grid]:
    """Those of `modalities` that the case has, canonical and with a zero background, and the first one's grid."""
    stacks: dict[Path, tuple[np.ndarray, Grid]] = {}
    scans, grids = {}, {}
    for modality, (path, channel) in case.scans.items():
        if modality not in modalities:
            continue
        if channel is None:
            voxels, grid = read_3d_image(path)
        else:
            stack, grid = stacks[path] = stacks.get(path) or read_image(path)
            if channel >= stack.shape[3]:
                raise DataError(path, f"holds {stack.shape[3]} volumes, so it has no {modality} (channel {channel}).")
            voxels = stack[..., channel]
        grids[path] = grid
        check_same_grid(path, grid, *next(iter(grids.items())))
        scans[modality] = grid.to_canonical(voxels)
    if not scans:
        raise DataError(case.files[0].parent, f"case {case.id} has no {', '.join(modalities)} scan.")
    reference_path, reference_grid = next(iter(grids.items()))
    if case.brain_mask:
        mask, grid = read_3d_image(case.brain_mask)
        check_same_grid(case.brain_mask, grid, reference_path, reference_grid)
        if not (is_brain := grid.to_canonical(mask) > 0.5 * min(mask.max(), 1)).any():
            raise DataError(case.brain_mask, "is blank: it marks no voxel as brain.")
        return {modality: np.where(is_brain, scan, 0) for modality, scan in scans.items()}, reference_grid
    return dict(zip(scans, zero_background(list(scans.values())), strict=True)), reference_grid


def check_same_grid(path: Path, grid: Grid, reference: Path, expected: Grid) -> None:
    if not grid.coincides(expected):
        raise DataError(
            path,
            f"does not lie on {reference.name}: its grid is {grid.describe(with_origin=True)}, "
            f"and that file's is {expected.describe(with_origin=True)}.",
        )


def _read_volume(case: Case, volume_format: VolumeFormat) -> Volume:
    scans, grid = read_scans(case, volume_format.modalities)
    labels = voxel_counts = None
    if case.label and case.edition:
        file_labels, label_grid = read_labels(case.label, case.edition)
        check_same_grid(case.label, label_grid, case.reference_path, grid)
        labels, voxel_counts = label_grid.to_canonical(file_labels), count_region_voxels(file_labels, case.edition.task)
    if (working_shape := grid.get_working_shape(volume_format.voxel_size_mm)) != grid.canonical_shape:
        if math.prod(working_shape) > MAX_VOXELS:
            raise DataError(case.reference_path, f"exceeds {MAX_VOXELS:,} voxels at {volume_format.voxel_size_mm} mm.")
        scans = {modality: resample_scan(scan, working_shape) for modality, scan in scans.items()}
        labels = None if labels is None else resample_labels(labels, working_shape)

    boxes = {modality: find_bounding_box(scan) for modality, scan in scans.items()}
    intensities = {m: _measure_intensities(scan[boxes[m]], case.scans[m].path) for m, scan in scans.items()}
    box = unite_boxes(boxes.values())
    foregrounds = {modality: scan[box] for modality, scan in scans.items()}
    if labels is not None and case.label and case.edition:
        lesions = labels * (labels != IGNORE) if IGNORE_CLASS in case.edition.class_names.values() else labels
        box = unite_boxes([box, lesion_box := find_bounding_box(lesions)])
        _check_lesions_on_foreground(case.label, lesions[lesion_box], [scan[lesion_box] for scan in scans.values()])
        labels = np.ascontiguousarray(labels[box])

    allocate = np.empty if len(scans) == len(volume_format.modalities) else np.zeros
    image = allocate((*(side.stop - side.start for side in box), len(volume_format.modalities)), np.float16)
    for modality, scan in scans.items():
        _write_z_scores(image[..., volume_format.modalities.index(modality)], scan[box], intensities[modality])
    origin = tuple(side.start for side in box)
    signature_channels = [volume_format.modalities.index(name) for name in SIGNATURE_MODALITIES if name in scans]
    has_signature = len(signature_channels) == len(SIGNATURE_MODALITIES)
    metadata = CaseMetadata(
        case,
        volume_format,
        grid,
        origin,
        [intensities.get(modality, Intensities()) for modality in volume_format.modalities],
        voxel_counts,
        compute_statistics(foregrounds, volume_format.voxel_size_mm),
        compute_fingerprint(foregrounds),
        compute_signature(image, signature_channels, origin, working_shape) if has_signature else "",
    )
    return Volume(metadata, image, labels)


def _measure_intensities(scan: np.ndarray, path: Path) -> Intensities:
    if not scan.size:
        raise DataError(path, "is blank: every voxel is 0.")
    foreground = scan[scan != 0]
    minimum, maximum = float(foreground.min()), float(foreground.max())
    if not np.isfinite([minimum, maximum]).all():
        raise DataError(path, f"holds {np.count_nonzero(~np.isfinite(foreground)):,} NaN or infinite voxels.")
    values = foreground.astype(np.float32)
    mean = float(values.mean())
    values -= mean
    deviation = float(np.sqrt(np.square(values, out=values).mean()))
    return Intensities(mean, deviation if minimum < maximum else 1.0, min(minimum, 0), max(maximum, 0))


def _write_z_scores(destination: np.ndarray, scan: np.ndarray, intensities: Intensities) -> None:
    # Converting to float16 is the slow step, so 16-bit scans convert each possible value once.
    uses_table = scan.dtype.kind in "iu" and scan.itemsize == 2 and scan.size > 2**17
    table = _compute_z_scores(np.arange(2**16, dtype=np.uint16).view(scan.dtype), intensities) if uses_table else None
    slab_size = max(2**17 // scan[0].size, 1)
    for start in range(0, len(scan), slab_size):
        slab = scan[start : start + slab_size]
        z_scores = (
            _compute_z_scores(slab, intensities) if table is None else table.take(slab.view(np.uint16), mode="wrap")
        )
        destination[start : start + slab_size] = z_scores


def _compute_z_scores(values: np.ndarray, intensities: Intensities) -> np.ndarray:
    z_scores = (values.astype(np.float32) - intensities.mean) * (1 / intensities.deviation) * (values != 0)
    with np.errstate(over="ignore"):  # Only table entries that no voxel has can overflow.
        return z_scores.astype(np.float16)


def _check_lesions_on_foreground(path: Path, labels: np.ndarray, scans: list[np.ndarray]) -> None:
    is_lesion, is_foreground = labels != 0, np.any([scan != 0 for scan in scans], axis=0)
    if (outside_count := np.count_nonzero(is_lesion & ~is_foreground)) > np.count_nonzero(is_lesion) / 2:
        fraction = outside_count / is_lesion.sum()
        raise DataError(path, f"does not lie on its images: {fraction:.0%} of it is outside the brain.")
