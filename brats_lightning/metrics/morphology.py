"""Dilation of 3D masks."""

from collections.abc import Sequence

import numpy as np


def dilate_mask(mask: np.ndarray, step_count: int) -> np.ndarray:
    """Dilate with the 18-neighbour element, which is three squares, one in each plane. Eight voxels share a byte."""
    if not step_count or not mask.size:
        return mask
    bits = np.packbits(mask, axis=2)
    for _ in range(step_count):
        along_x = _dilate_axis(bits, 0)
        bits = _dilate_axis(along_x, 1) | _dilate_packed_axis(along_x | _dilate_axis(bits, 1))
    return np.unpackbits(bits, axis=2, count=mask.shape[2]).view(bool)


def get_strides(shape: Sequence[int]) -> np.ndarray:
    """The step of the flat C-order index along each axis."""
    return np.array([shape[1] * shape[2], shape[2], 1])


def _dilate_axis(bits: np.ndarray, axis: int) -> np.ndarray:
    dilated = bits.copy()
    source, destination = bits.swapaxes(0, axis), dilated.swapaxes(0, axis)
    destination[1:] |= source[:-1]
    destination[:-1] |= source[1:]
    return dilated


def _dilate_packed_axis(bits: np.ndarray) -> np.ndarray:
    # The carries are shifted in the flat array, because NumPy is slow on rows of a few bytes.
    to_next, to_previous = bits << 7, bits >> 7
    to_next[..., -1], to_previous[..., 0] = 0, 0
    dilated = (bits | bits << 1 | bits >> 1).ravel()
    dilated[1:] |= to_next.ravel()[:-1]
    dilated[:-1] |= to_previous.ravel()[1:]
    return dilated.reshape(bits.shape)
