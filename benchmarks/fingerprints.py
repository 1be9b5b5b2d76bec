"""The margins and costs of scan fingerprints: `python -m benchmarks.fingerprints [DIRECTORY_OF_REAL_CASES]`."""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from brats_lightning.datasets.fingerprints import (
    ScanFingerprint,
    compute_fingerprint,
    compute_similarities,
    find_matches,
)
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.presets.tasks import GLIOMA, find_modality

PHANTOM_COUNTS = {(20, 22, 18): 400, (30, 34, 26): 400, (45, 53, 39): 1251, (80, 96, 72): 60}
# Indices into GLIOMA.modalities, by the number of shared modalities.
CHANNEL_SUBSETS: dict[int, list[tuple[int, ...]]] = {4: [(0, 1, 2, 3)], 2: [(1, 3)], 1: [(0,), (1,), (2,), (3,)]}
ROTATION_PLANES = {"yaw": (1, 2), "pitch": (0, 1), "roll": (0, 2)}


def read_image(directory: Path) -> np.ndarray | None:
    """A case as (modality, superior, posterior, left), or None if it lacks a modality."""
    paths = {find_modality(re.split("[-_]", path.name)[-1].split(".")[0]): path for path in directory.glob("*.nii*")}
    if not all(name in paths for name in GLIOMA.modalities):
        return None
    images = (nib.as_closest_canonical(nib.load(paths[name])) for name in GLIOMA.modalities)
    return crop_image(np.array([np.asanyarray(image.dataobj)[::-1, ::-1].T for image in images]))


def crop_image(image: np.ndarray) -> np.ndarray:
    return image[:, *find_bounding_box(image.any(axis=0))]


def create_phantom_image(seed: int, shape: Sequence[int]) -> np.ndarray:
    return crop_image(create_phantom(seed, shape)[0].transpose(0, 3, 2, 1))


def encode_image(image: np.ndarray) -> ScanFingerprint:
    return compute_fingerprint(dict(zip(GLIOMA.modalities, image, strict=True)))


def select_channels(fingerprint: ScanFingerprint, channels: Sequence[int]) -> ScanFingerprint:
    return {GLIOMA.modalities[channel]: fingerprint[GLIOMA.modalities[channel]] for channel in channels}


def rotate_image(image: np.ndarray, degrees: float, plane: tuple[int, int]) -> np.ndarray:
    return crop_image(np.array([ndimage.rotate(scan, degrees, plane, order=1) for scan in image]))


def create_near_copies(image: np.ndarray, angles: Sequence[int] = (2,)) -> Iterator[tuple[str, np.ndarray]]:
    """Named modifications of `image`, which the caller must crop."""
    cut_count = image.shape[1] // 7  # 20 slices of an adult brain.
    eroded = image * ndimage.binary_erosion(image.any(axis=0))
    yield "rescaled", (image * np.float32(0.37) + 50) * (image != 0)
    yield "mirrored", image[..., ::-1]
    yield "eroded", eroded
    yield "resampled", np.array([ndimage.zoom(scan, 0.8, order=1) for scan in image])
    yield "bottom cut", image[:, cut_count:]
    yield "top cut", image[:, :-cut_count]
    yield "both cut", image[:, cut_count // 2 : -cut_count // 2]
    yield "eroded, top cut", eroded[:, :-cut_count]
    for degrees in angles:
        for name, plane in ROTATION_PLANES.items():
            rotated = rotate_image(image, degrees, plane)
            yield f"{name} {degrees}", rotated
            if degrees == angles[0]:
                yield f"{name} {degrees}, top cut", rotated[:, :-cut_count]
                yield f"{name} {degrees}, bottom cut", rotated[:, cut_count:]


def report_distinct_cases(title: str, images: Sequence[np.ndarray]) -> None:
    start = time.process_time()
    fingerprints = [encode_image(image) for image in images]
    print(f"{title}: {len(images)} cases, {(time.process_time() - start) / len(images) * 1000:.1f} ms each")
    for shared_count, subsets in CHANNEL_SUBSETS.items():
        rows, match_count = [], 0
        for channels in subsets:
            selected = [select_channels(fingerprint, channels) for fingerprint in fingerprints]
            rows += [compute_similarities(selected[index], selected[:index]) for index in range(1, len(selected))]
            match_count += sum(first < second for first, second in find_matches(selected, selected))
        values = np.concatenate(rows)
        statistics = f"mean {values.mean():.3f}, deviation {values.std():.3f}, maximum {values.max():.2f}"
        print(f"  {shared_count} shared: {statistics}, {match_count} matches")


def report_near_copies(title: str, images: Sequence[np.ndarray], angles: Sequence[int]) -> None:
    pairs: dict[str, list[tuple[ScanFingerprint, ScanFingerprint]]] = {}
    for image in images:
        original = encode_image(image)
        for name, copy in create_near_copies(image, angles):
            pairs.setdefault(name, []).append((original, encode_image(crop_image(copy))))
    print(f"{title}: minimum similarity and matches, with {list(CHANNEL_SUBSETS)} shared modalities")
    for name, named_pairs in pairs.items():
        cells = []
        for subsets in CHANNEL_SUBSETS.values():
            selected = [(select_channels(first, part), [second]) for first, second in named_pairs for part in subsets]
            minimum = min(compute_similarities(first, others)[0] for first, others in selected)
            match_count = sum(len(list(find_matches([first], others))) for first, others in selected)
            cells.append(f"{minimum:.2f} {match_count}/{len(selected)}")
        print(f"  {name:20}", *cells, sep="  ")


def report_search_time(count: int = 12_000) -> None:
    random = np.random.default_rng(0)
    fingerprints = [{name: random.bytes(128).hex() for name in GLIOMA.modalities} for _ in range(count)]
    start = time.process_time()
    match_count = sum(1 for _ in find_matches(fingerprints, fingerprints))
    print(f"{count} x {count} fingerprints: {match_count} matches in {time.process_time() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="Real cases. Default: phantoms.")
    parser.add_argument("--angles", type=int, nargs="+", default=[2, 4, 6, 8], help="Rotations in degrees.")
    arguments = parser.parse_args()
    if arguments.directory:
        directories = sorted({path.parent for path in arguments.directory.rglob("*.nii*")})
        images = [image.copy() for directory in directories if (image := read_image(directory)) is not None]
        report_distinct_cases("Real cases", images)
        report_near_copies("Real cases", images, arguments.angles)
        return
    for shape, count in PHANTOM_COUNTS.items():
        report_distinct_cases(f"Phantoms {shape}", [create_phantom_image(seed, shape) for seed in range(count)])
    report_near_copies("Phantoms", [create_phantom_image(seed, (80, 96, 72)) for seed in range(8)], arguments.angles)
    report_search_time()


if __name__ == "__main__":
    main()
