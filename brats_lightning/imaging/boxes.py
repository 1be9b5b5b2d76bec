"""Axis-aligned boxes in voxel arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Box = tuple[slice, ...]


def find_bounding_box(array: np.ndarray, margin: int = 0) -> Box:
    """The smallest box that holds every non-zero voxel of a 3D array, plus a margin. Empty if there is none."""
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return find_bounding_box(array.T, margin)[::-1]
    mask = array if array.dtype == bool else array != 0
    planes = np.flatnonzero(mask.any(axis=(1, 2)))
    if not planes.size:
        return (slice(0, 0),) * 3
    projection = np.logical_or.reduce(mask[planes[0] : planes[-1] + 1])
    axis_indices = planes, np.flatnonzero(projection.any(axis=1)), np.flatnonzero(projection.any(axis=0))
    return tuple(
        slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size))
        for indices, size in zip(axis_indices, array.shape, strict=True)
    )


def unite_boxes(boxes: Iterable[Box]) -> Box:
    """The smallest box that holds all of `boxes`."""
    nonempty = [box for box in boxes if box[0].stop > box[0].start]
    if not nonempty:
        return (slice(0, 0),) * 3
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*nonempty, strict=True))


def intersect_window(origin: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> tuple[Box, Box]:
    """Where a window at `origin` meets an array of `shape`: as a box of the array, and as a box of the window."""
    array_box, window_box = [], []
    for start, length, limit in zip(origin, size, shape, strict=True):
        low = max(start, 0)
        high = max(min(start + length, limit), low)
        array_box.append(slice(low, high))
        window_box.append(slice(low - start, high - start))
    return tuple(array_box), tuple(window_box)


def copy_crop(window: Any, source: Any, origin: Sequence[int]) -> Any:
    """Copy what `window` covers of `source` when placed at `origin`. The first three axes are the spatial ones."""
    source_box, window_box = intersect_window(origin, window.shape[:3], source.shape[:3])
    window[window_box] = source[source_box]
    return window


def pad_crop(crop: np.ndarray, origin: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """An array of zeros with `crop` at `origin`."""
    return copy_crop(np.zeros((*shape, *crop.shape[3:]), crop.dtype), crop, [-start for start in origin])
