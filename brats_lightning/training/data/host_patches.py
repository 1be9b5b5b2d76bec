"""Copy a table's patches from memory-mapped volumes, on the host."""

from collections.abc import Sequence

import numpy as np

from brats_lightning.imaging.boxes import intersect_window
from brats_lightning.training.data.augmentation import FRACTION_BITS, compute_source_indices

# The index arrays of this many voxels fit in a core's cache.
_SLAB_VOXEL_COUNT = 2**15
_UNIT_MATRIX = np.eye(3, dtype=np.int32) << FRACTION_BITS

ImageAndLabels = tuple[np.ndarray, np.ndarray]


def copy_patch(volume: ImageAndLabels, affine: np.ndarray, patch: ImageAndLabels) -> None:
    """Fill `patch` with the voxels of `volume` that a row of `PatchTable.affines` selects, and with 0 outside it."""
    sources, destinations = ((_view_voxels(image), labels) for image, labels in (volume, patch))
    if (np.abs(affine[:, :3]) == _UNIT_MATRIX).all():
        _copy_slices(sources, affine.tolist(), destinations)
    else:
        _gather_voxels(sources, affine, destinations)


def _view_voxels(image: np.ndarray) -> np.ndarray:
    """Each voxel's modalities as one element, which NumPy moves in one instruction."""
    return image.view(f"V{image.shape[-1] * image.itemsize}")[..., 0]


def _copy_slices(sources: Sequence[np.ndarray], affine: list[list[int]], destinations: Sequence[np.ndarray]) -> None:
    size = destinations[0].shape
    steps = [row[axis] >> FRACTION_BITS for axis, row in enumerate(affine)]
    origin = [
        (row[3] >> FRACTION_BITS) - (side - 1) * (step < 0) for row, side, step in zip(affine, size, steps, strict=True)
    ]
    source_box, patch_box = intersect_window(origin, size, sources[0].shape)
    for source, destination in zip(sources, destinations, strict=True):
        window = destination[:: steps[0], :: steps[1], :: steps[2]]
        crop = source[source_box]
        if crop.shape != size:
            destination.view(np.uint8).fill(0)
        window[patch_box] = crop


def _gather_voxels(sources: Sequence[np.ndarray], affine: np.ndarray, destinations: Sequence[np.ndarray]) -> None:
    slices, rows, columns = (np.arange(side, dtype=np.int32) for side in destinations[0].shape)
    volume_shapes = np.array([sources[0].shape], np.int32)
    slab_size = max(_SLAB_VOXEL_COUNT // (len(rows) * len(columns)), 1)
    for start in range(0, len(slices), slab_size):
        slab = slice(start, start + slab_size)
        (indices,), (is_inside,) = compute_source_indices(affine[None], volume_shapes, (slices[slab], rows, columns))
        indices, is_outside = indices.astype(np.intp), ~is_inside
        for source, destination in zip(sources, destinations, strict=True):
            source.reshape(-1).take(indices, out=destination[slab], mode="clip")
            np.copyto(destination[slab], np.zeros((), source.dtype), where=is_outside)
