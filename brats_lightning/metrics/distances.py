"""NSD and the two definitions of HD95 that BraTS uses, for many pairs of surfaces at once."""

from collections.abc import Callable, Sequence

import numpy as np

from brats_lightning.metrics.groups import Surface, compute_corner_areas
from brats_lightning.metrics.nearest import MAX_OFFSET, NearestSearch

_QUANTILE = 0.95
# Keeps rounding from deciding a comparison that is an equality.
_EPSILON = 1e-9
# In mm. It exceeds any distance in an image.
_MAX_DISTANCE = 1e5
# In mm. It exceeds the rounding error of a sort key.
_BOUND_MARGIN = 1e-5

# For each pair, the two sorted distances that enclose the percentile.
_Bracket = tuple[np.ndarray, np.ndarray]


class SurfaceDistances:
    """Compares group `i` of `prediction` with group `i` of `target`, for `i` from 1 to `pair_count`.

    No group may be empty. Each method returns one value for each pair.
    """

    def __init__(self, prediction: Surface, target: Surface, pair_count: int, spacing: Sequence[float]) -> None:
        self._spacing, self._pair_count = tuple(map(float, spacing)), pair_count
        self._searches = (
            NearestSearch(prediction, target, self._spacing),
            NearestSearch(target, prediction, self._spacing),
        )

    def compute_nsd(self, tolerance_mm: float) -> np.ndarray:
        """The fraction of points within `tolerance_mm` of the other surface, averaged over both directions."""
        fractions = []
        for search in self._searches:
            search.extend(tolerance_mm + _EPSILON)
            groups = search.source.groups
            fractions.append(self._sum(groups, search.distances <= tolerance_mm + _EPSILON) / self._sum(groups))
        return np.mean(fractions, axis=0)

    def compute_pooled_hd95(self) -> np.ndarray:
        """The interpolated 95th percentile of both directions' distances together, as in medpy."""
        groups = np.concatenate([search.source.groups for search in self._searches])
        counts = self._sum(groups)
        starts, ranks = np.cumsum(counts) - counts, _QUANTILE * (counts - 1)
        low_indices, high_indices = starts + np.floor(ranks).astype(int), starts + np.ceil(ranks).astype(int)

        def select_bracket(distances: np.ndarray) -> _Bracket:
            keys = np.sort(_compute_sort_keys(groups, distances))
            return keys[low_indices] % _MAX_DISTANCE, keys[high_indices] % _MAX_DISTANCE

        low, high = self._find_bracket(self._searches, select_bracket)
        return low + (high - low) * (ranks % 1)

    def compute_weighted_hd95(self) -> np.ndarray:
        """The larger of the two directions' area-weighted 95th percentiles, as in `surface_distance`."""
        return np.maximum(*map(self._compute_weighted_percentile, self._searches))

    def _compute_weighted_percentile(self, search: NearestSearch) -> np.ndarray:
        assert search.source.codes is not None, "Only corner points have areas."
        groups, areas = search.source.groups, compute_corner_areas(self._spacing).take(search.source.codes)
        total_areas = self._sum(groups, areas)
        thresholds, margins = np.cumsum(total_areas) - (1 - _QUANTILE) * total_areas, _EPSILON * total_areas

        def select_bracket(distances: np.ndarray) -> _Bracket:
            keys = _compute_sort_keys(groups, distances)
            order = np.argsort(keys)
            indices = np.searchsorted(np.cumsum(areas[order]), [thresholds - margins, thresholds + margins])
            return tuple(keys[order[indices]] % _MAX_DISTANCE)

        low, high = self._find_bracket([search], select_bracket)
        # At exactly 95%, rounding decides in `surface_distance`, so these rare pairs repeat its order of summation.
        for pair in np.flatnonzero(high - low > _BOUND_MARGIN):
            search.query(indices := np.flatnonzero(groups == pair + 1))
            indices = indices[np.lexsort((areas[indices], search.distances[indices]))]
            fractions = np.cumsum(areas[indices]) / areas[indices].sum()
            low[pair] = search.distances[indices[np.searchsorted(fractions, _QUANTILE)]]
        return low

    def _find_bracket(
        self, searches: Sequence[NearestSearch], select_bracket: Callable[[np.ndarray], _Bracket]
    ) -> _Bracket:
        """`select_bracket` of the exact distances. Only the points that can change it are searched for exactly."""
        for offset in (1.5, MAX_OFFSET):
            for search in searches:
                search.extend(offset * min(self._spacing))
            low, high = select_bracket(np.concatenate([search.distances for search in searches]))
            if not (is_needed := high > _MAX_DISTANCE / 2).any():
                return low, high
        is_group_needed = np.r_[False, is_needed]
        lower_bounds, upper_bounds = zip(*(search.compute_bounds(is_group_needed) for search in searches), strict=True)
        low = select_bracket(np.concatenate(lower_bounds))[0] - _BOUND_MARGIN
        high = select_bracket(np.concatenate(upper_bounds))[1] + _BOUND_MARGIN
        for search, lower, upper in zip(searches, lower_bounds, upper_bounds, strict=True):
            pairs = search.source.groups - 1
            indices = np.flatnonzero((lower < upper) & (upper >= low.take(pairs)) & (lower <= high.take(pairs)))
            search.query(indices)
            upper[indices] = search.distances[indices]
        return select_bracket(np.concatenate(upper_bounds))

    def _sum(self, groups: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """For each pair, the sum of its points' `weights`, or its number of points."""
        if self._pair_count == 1:
            return np.array([len(groups) if weights is None else weights.sum()])
        return np.bincount(groups, weights, minlength=self._pair_count + 1)[1:]


def _compute_sort_keys(groups: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Keys that order points by group and then by distance. One sort is several times faster than `np.lexsort`."""
    return (groups - 1) * _MAX_DISTANCE + np.minimum(distances, _MAX_DISTANCE - 1)
