"""A mask's voxels in groups, and the surfaces of those groups.

Voxels of different groups are never 26-adjacent. The surface of any union of groups is therefore part of the whole
mask's surface, which is extracted once for every score and lesion.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from brats_lightning.imaging.components import label_components
from brats_lightning.metrics.morphology import dilate_mask, get_strides

# Background around each mask, so that a short offset added to a flat index never reaches a point of another row.
PADDING = 2


class Surface(NamedTuple):
    """Points as flat indices into an array of `shape`, each with its group and, for corner points, its area code."""

    shape: tuple[int, ...]
    points: np.ndarray
    groups: np.ndarray
    codes: np.ndarray | None = None

    def regroup(self, new_groups: np.ndarray) -> Surface:
        """Give each point the group `new_groups[group]`, and drop it if that is 0."""
        groups = new_groups.take(self.groups)
        kept = np.flatnonzero(groups != 0)
        return Surface(self.shape, self.points[kept], groups[kept], None if self.codes is None else self.codes[kept])


class GroupedMask:
    """A mask whose voxels are grouped by the 26-connected components of its dilation.

    Attributes:
        origin: The position of the padded arrays in the label map that the mask was cropped from.
        labels: The group of each voxel of the dilated mask, from 1.
        voxels: The flat indices of the mask's voxels.
        sizes: The voxel count of each group, with 0 at index 0.
    """

    def __init__(self, mask: np.ndarray, dilation: int, origin: Sequence[int]) -> None:
        self.origin = np.subtract(origin, PADDING)
        self.mask = np.pad(mask, PADDING)
        # Padding follows the dilation, which must stop at the image's edge to number the groups as the rules do.
        dilated = np.pad(dilate_mask(mask, dilation), PADDING) if dilation else self.mask
        self.labels, self.group_count = label_components(dilated)
        self.voxels = np.flatnonzero(self.mask)
        self.voxel_groups = self.labels.take(self.voxels)
        self.sizes = np.bincount(self.voxel_groups, minlength=self.group_count + 1)

    @cached_property
    def border(self) -> Surface:
        """The voxels that a 6-neighbour erosion removes."""
        flat_mask, start, stop = self._get_occupied_range()
        interior = flat_mask[start:stop].copy()
        for stride, sign in itertools.product(get_strides(self.mask.shape), (1, -1)):
            interior &= flat_mask[start + sign * stride : stop + sign * stride]
        points = np.flatnonzero(interior ^ flat_mask[start:stop]) + start
        return Surface(self.mask.shape, points, self.labels.take(points))

    @cached_property
    def corners(self) -> Surface:
        """The voxel corners on the surface. A code has a bit for each of the eight voxels, as in `surface_distance`."""
        flat_mask, start, stop = self._get_occupied_range()
        strides = get_strides(self.mask.shape)
        start -= int(strides.sum())
        codes = flat_mask[start : stop + strides.sum()].view(np.uint8)
        for stride, factor in zip(strides, (16, 4, 2), strict=True):
            codes = codes[:-stride] * np.uint8(factor) + codes[stride:]
        indices = np.flatnonzero(codes + np.uint8(1) > 1)  # Neither 0 nor 255.
        codes, points = codes[indices], indices + start
        voxels = points + (_SET_VOXEL_OFFSETS @ strides).take(codes)
        return Surface(self.mask.shape, points, self.labels.take(voxels), codes)

    def _get_occupied_range(self) -> tuple[np.ndarray, int, int]:
        """The flat mask, and the range of indices that holds its voxels. The mask must not be empty."""
        return self.mask.ravel(), int(self.voxels[0]), int(self.voxels[-1]) + 1


# For each corner code, the offset of one voxel that it marks as set.
_SET_VOXEL_OFFSETS = np.array([np.unravel_index(8 - max(code, 1).bit_length(), (2, 2, 2)) for code in range(256)])


@lru_cache(maxsize=16)
def compute_corner_areas(spacing: tuple[float, ...]) -> np.ndarray:
    """The surface area in mm2 for each corner code."""
    from surface_distance import lookup_tables  # It imports much of SciPy, and the 2026 rules don't need it.

    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
