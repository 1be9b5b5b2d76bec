"""Measures how many faulty inputs the input checks refuse, and prints the glioma statistics that they compare with.

usage: python -m benchmarks.input_checks DIRECTORY [--faults NAME ...] [--print_statistics]
"""

import argparse
import itertools
import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from brats_lightning.datasets.input_checks import check_case
from brats_lightning.datasets.statistics import (
    CaseStatistics,
    TrainingStatistics,
    aggregate_statistics,
    compute_statistics,
)
from brats_lightning.imaging.boxes import find_bounding_box, pad_crop, unite_boxes
from brats_lightning.imaging.foreground import zero_background
from brats_lightning.presets.tasks import GLIOMA, find_modality
from brats_lightning.utils.errors import DataError

Scans = dict[str, np.ndarray]
# A faulty case, and the modalities that the error may name. There are none for a valid case.
Variants = Iterator[tuple[Scans, tuple[str, ...]]]
_DIRECTIONS = np.array([(1, 0, 0), (0, -1, 0), (0, 0, 1), (1, 1, 0), (0, 1, -1), (-1, 1, 1)])


def find_cases(root: Path) -> dict[str, dict[str, Path]]:
    """The complete, skull-stripped cases. BraTS 2021 is left out, because BraTS 2023 repeats it."""
    cases: dict[str, dict[str, Path]] = {}
    for path in sorted(root.rglob("*.nii*")):
        modality = find_modality(re.split("[-_]", path.name.split(".")[0])[-1])
        if modality and path.parent.name.lower().startswith("brats") and "BraTS2021" not in path.name:
            cases.setdefault(path.parent.name, {})[modality] = path
    return {
        case: {name: paths[name] for name in GLIOMA.modalities}
        for case, paths in cases.items()
        if len(paths) == len(GLIOMA.modalities)
    }


def read_scans(paths: dict[str, Path]) -> Scans:
    """With the axes superior, posterior and left."""
    arrays = {name: np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj) for name, path in paths.items()}
    return {name: np.ascontiguousarray(array.T[:, ::-1, ::-1]) for name, array in arrays.items()}


def crop_scans(scans: Scans, margin: int = 0) -> Scans:
    box = unite_boxes(find_bounding_box(scan, margin) for scan in scans.values())
    return {name: scan[box] for name, scan in scans.items()}


def measure_case(scans: Scans) -> CaseStatistics:
    return compute_statistics(crop_scans(dict(zip(scans, zero_background(list(scans.values())), strict=True))), 1.0)


def find_error(statistics: CaseStatistics, reference: TrainingStatistics) -> DataError | None:
    try:
        check_case(statistics, {name: Path(name) for name in statistics["profiles"]}, reference)
    except DataError as error:
        return error
    return None


def add_skull(scans: Scans) -> Scans:
    """6 voxels of dark bone and 6 of bright scalp, in noisy air."""
    distances = ndimage.distance_transform_edt(next(iter(scans.values())) == 0)
    shell = np.select([distances == 0, distances <= 6, distances <= 12], [0, 0.25, 1.3], 0).astype(np.float32)
    noise = np.random.default_rng(0).standard_normal((len(scans), *shell.shape), np.float32)
    additions = shell + 0.03 * np.abs(noise) * (distances > 0)
    return {
        name: (scan + addition * scan[scan != 0].mean()).astype(np.int16)
        for (name, scan), addition in zip(scans.items(), additions, strict=True)
    }


def resample_axis(scan: np.ndarray, axis: int, weights: np.ndarray) -> np.ndarray:
    """Apply a 1D resampling matrix, which is much faster than resampling in 3D."""
    weights = np.where(np.abs(weights) > 1e-9, weights, 0).astype(np.float32)
    return np.moveaxis(np.tensordot(weights, scan.astype(np.float32), (1, axis)), 0, axis)


def shift_subvoxel(scan: np.ndarray, shift: float = 0.3, order: int = 3) -> np.ndarray:
    for axis, size in enumerate(scan.shape):
        scan = resample_axis(scan, axis, ndimage.shift(np.eye(size), (shift, 0), order=order))
    return scan


def thicken_slices(scan: np.ndarray) -> np.ndarray:
    """Average five slices, and interpolate linearly back onto the original grid."""
    indices = np.arange(len(scan))
    slabs = (indices // 5 == np.unique(indices // 5)[:, None]).astype(float)
    slabs /= slabs.sum(axis=1, keepdims=True)
    weights = np.array([np.interp(indices, slabs @ indices, column) for column in slabs.T]).T
    return resample_axis(scan, 0, weights)


def iter_swaps(scans: Scans) -> Variants:
    for order in list(itertools.permutations(scans))[1:]:
        moved = tuple(name for name, source in zip(scans, order, strict=True) if name != source)
        yield {name: scans[source] for name, source in zip(scans, order, strict=True)}, moved


def iter_copies(scans: Scans) -> Variants:
    """Rescaled, spline-resampled and linearly resampled copies."""
    transforms = itertools.cycle([lambda scan: scan * 0.37, shift_subvoxel, lambda scan: shift_subvoxel(scan, 0.5, 1)])
    for (source, name), transform in zip(itertools.combinations(scans, 2), transforms, strict=False):
        yield scans | {name: transform(scans[source])}, (source, name)


def iter_shifts(scans: Scans, distance_mm: float) -> Variants:
    """Each modality in turn, along axes and diagonals. Every other one keeps its mask, as if stripped afterwards."""
    for index, (name, direction) in enumerate(zip(itertools.cycle(scans), [*_DIRECTIONS, *-_DIRECTIONS[:2]])):
        offset = np.rint(direction * distance_mm / np.linalg.norm(direction)).astype(int)
        shifted = pad_crop(scans[name], offset.tolist(), scans[name].shape)
        if (index + index // len(scans)) % 2:
            # The tissue that moves under the mask is unknown, so the unshifted scan stands in for it.
            shifted = np.where((shifted == 0) | (scans[name] == 0), scans[name], shifted)
        yield scans | {name: shifted}, (name,)


FAULTS: dict[str, Callable[[Scans], Variants]] = {
    "clean": lambda scans: iter([(scans, ())]),
    "thick": lambda scans: iter([({name: thicken_slices(scan) for name, scan in scans.items()}, ())]),
    "spline": lambda scans: iter([({name: shift_subvoxel(scan) for name, scan in scans.items()}, ())]),
    "skull": lambda scans: iter([(add_skull(scans), tuple(scans))]),
    "swap": iter_swaps,
    "copy": iter_copies,
    "mirror": lambda scans: ((scans | {name: scan[:, :, ::-1]}, (name,)) for name, scan in scans.items()),
    **{f"shift{mm}": lambda scans, mm=mm: iter_shifts(scans, mm) for mm in (3, 4, 5, 6, 8, 10, 20)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--print_statistics", action="store_true")
    arguments = parser.parse_args()
    cases = find_cases(arguments.directory)
    statistics = {name: measure_case(read_scans(paths)) for name, paths in cases.items()}
    gliomas = [name for name in cases if "-MET-" not in name]
    if arguments.print_statistics:
        text = json.dumps(aggregate_statistics([statistics[name] for name in gliomas]))
        print(json.loads(text, parse_float=lambda value: round(float(value), 2)))

    tuning_cases = [name for name in cases if name.startswith("Brats18")][::2]
    totals, refusals, attributions, durations = Counter[str](), Counter[str](), Counter[str](), []
    for case in (name for name in cases if name not in tuning_cases and arguments.faults):
        reference = aggregate_statistics([statistics[name] for name in gliomas if name != case])
        scans = read_scans(cases[case])
        cropped, start = crop_scans(scans), time.process_time()
        zero_background(list(scans.values()))
        find_error(compute_statistics(cropped, 1.0), reference)
        durations.append(time.process_time() - start)
        for fault in arguments.faults:
            for variant, faulty_names in FAULTS[fault](crop_scans(scans, margin=20)):
                error = find_error(measure_case(variant), reference)
                totals[fault] += 1
                refusals[fault] += error is not None
                attributions[fault] += error is not None and error.path.name in faulty_names
    for fault, total in totals.items():
        print(f"{fault}: {refusals[fault]} of {total} refused, {attributions[fault]} naming a faulty file")
    if durations:
        print(
            f"CPU time of a clean case: median {1e3 * np.median(durations):.1f} ms, max {1e3 * max(durations):.1f} ms"
        )


if __name__ == "__main__":
    main()
