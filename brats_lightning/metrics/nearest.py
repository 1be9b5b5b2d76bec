"""The distance from each surface point to the nearest point of the same group on another surface."""

import itertools
import math
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from brats_lightning.metrics.groups import PADDING, Surface
from brats_lightning.metrics.morphology import get_strides

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# In voxels: the longest offset that the padding allows. An array lookup is far cheaper than a tree query.
MAX_OFFSET = 2 * PADDING - 1
# In mm, along a fourth coordinate. It exceeds any image, so that one tree serves all groups.
_GROUP_SEPARATION = 1e6
_CELL_SIZE = 4


class NearestSearch:
    """Searches outwards on demand, since no score needs the farthest points and they are the slowest to find.

    Attributes:
        distances: In mm, for each point of `source`. Infinite until it is found.
    """

    def __init__(self, source: Surface, destination: Surface, spacing: tuple[float, ...]) -> None:
        self.source, self._destination, self._spacing = source, destination, spacing
        self.distances = np.full(len(source.points), np.inf)
        self._pending = np.arange(len(source.points))
        self._shells = list(_list_shells(spacing))
        self._strides = get_strides(source.shape)
        self._margin = MAX_OFFSET * int(self._strides.sum())
        self._group_volume = np.zeros(math.prod(source.shape) + 2 * self._margin, destination.groups.dtype)
        self._group_volume[destination.points + self._margin] = destination.groups

    def extend(self, radius_mm: float) -> None:
        """Find every distance of at most `radius_mm`."""
        while self._shells and self._shells[0][0] <= radius_mm and self._pending.size:
            self._search_shell(*self._shells.pop(0))
        if radius_mm > MAX_OFFSET * min(self._spacing):
            self.query(self._pending, radius_mm + 1e-6)

    def query(self, indices: np.ndarray, radius_mm: float = np.inf) -> None:
        """Find the distances of the points at `indices`, where they are below `radius_mm`."""
        if (indices := indices[np.isinf(self.distances[indices])]).size:
            coordinates = self._compute_coordinates(self.source.points[indices], self.source.groups[indices])
            self.distances[indices] = self._tree.query(coordinates, distance_upper_bound=radius_mm)[0]
            self._pending = self._pending[np.isinf(self.distances[self._pending])]

    def compute_bounds(self, is_group_needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds of every distance in the needed groups, from one query for each small cell."""
        lower, upper = self.distances.copy(), self.distances.copy()
        indices = self._pending[is_group_needed[self.source.groups[self._pending]]]
        if not indices.size:
            return lower, upper
        points, groups = self.source.points[indices], self.source.groups[indices]
        positions = np.unravel_index(points, self.source.shape)
        cell_keys = groups.astype(np.int64)
        for position, size in zip(positions, self.source.shape, strict=True):
            cell_keys = cell_keys * size + position // _CELL_SIZE
        cells = np.unique(cell_keys, return_inverse=True)[1]
        representatives = np.empty(cells.max() + 1, np.intp)
        representatives[cells] = np.arange(len(cells))
        coordinates = self._scale_positions(positions, groups)
        cell_distances, nearest = self._tree.query(coordinates[representatives])
        # By the triangle inequality, and because the representative's nearest point is a candidate for the whole cell.
        lower[indices] = cell_distances[cells] - _compute_norms(
            coordinates - coordinates.take(representatives[cells], 0)
        )
        upper[indices] = _compute_norms(coordinates - self._tree.data.take(nearest[cells], 0))
        return lower.clip(min=0), upper

    def _search_shell(self, distance: float, offsets: np.ndarray) -> None:
        points, groups = self.source.points[self._pending], self.source.groups[self._pending]
        is_found = np.zeros(len(points), bool)
        for start in (offsets @ self._strides + self._margin).tolist():
            is_found |= self._group_volume[start:].take(points) == groups
        self.distances[self._pending.compress(is_found)] = distance
        self._pending = self._pending.compress(~is_found)

    @cached_property
    def _tree(self) -> KDTree:
        from scipy.spatial import KDTree  # It takes half a second, and `predict` imports this module too.

        coordinates = self._compute_coordinates(self._destination.points, self._destination.groups)
        return KDTree(coordinates, leafsize=32, balanced_tree=False, compact_nodes=False)

    @cached_property
    def _has_several_groups(self) -> bool:
        return bool(self._destination.groups.max() > 1)

    def _compute_coordinates(self, points: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self._scale_positions(np.unravel_index(points, self.source.shape), groups)

    def _scale_positions(self, positions: tuple[np.ndarray, ...], groups: np.ndarray) -> np.ndarray:
        columns = [position * length for position, length in zip(positions, self._spacing, strict=True)]
        return np.column_stack([*columns, groups * _GROUP_SEPARATION] if self._has_several_groups else columns)


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


@lru_cache(maxsize=16)
def _list_shells(spacing: tuple[float, ...]) -> list[tuple[float, np.ndarray]]:
    """Each distance of at most `MAX_OFFSET` times the smallest spacing, ascending, with the offsets that have it."""
    offsets = np.array(list(itertools.product(range(-MAX_OFFSET, MAX_OFFSET + 1), repeat=3)))
    distances = np.sqrt(np.square(offsets * spacing).sum(axis=1))
    limit = MAX_OFFSET * min(spacing) + 1e-9
    return [(distance, offsets[distances == distance]) for distance in np.unique(distances[distances <= limit])]
