"""Match predicted lesions to true ones."""

from typing import NamedTuple

import numpy as np

from brats_lightning.metrics.lesions import Lesions

_MIN_MATCH_DICE = 1e-6


class Matches(NamedTuple):
    """Pairs of lesion indices, from 0, sorted by `target`, with the number of voxels that each pair shares."""

    target: np.ndarray
    prediction: np.ndarray
    overlap: np.ndarray

    def select(self, is_selected: np.ndarray) -> Matches:
        return Matches(*(array[is_selected] for array in self))


def find_overlaps(prediction: Lesions, target: Lesions) -> Matches:
    """Every pair in which the predicted lesion overlaps the true lesion's dilated mask."""
    voxels, group_limit = prediction.grouped.voxels, prediction.grouped.group_count + 1
    keys = target.grouped.labels.take(voxels).astype(np.int64) * group_limit + prediction.grouped.voxel_groups
    # Consecutive voxels mostly have the same two groups, so only the runs are sorted.
    run_starts = np.flatnonzero(np.diff(keys, prepend=-1) != 0)
    run_overlaps = np.add.reduceat(target.grouped.mask.take(voxels), run_starts, dtype=np.int64)
    target_groups, prediction_groups = np.divmod(keys[run_starts], group_limit)
    target_numbers, prediction_numbers = target.numbers[target_groups], prediction.numbers[prediction_groups]
    is_pair = (target_numbers > 0) & (prediction_numbers > 0)
    pair_keys, pair_indices = np.unique(
        (target_numbers * group_limit + prediction_numbers)[is_pair], return_inverse=True
    )
    target_numbers, prediction_numbers = np.divmod(pair_keys, group_limit)
    return Matches(target_numbers - 1, prediction_numbers - 1, np.bincount(pair_indices, run_overlaps[is_pair]))


def match_one_to_one(overlaps: Matches, prediction_sizes: np.ndarray, target_sizes: np.ndarray) -> Matches:
    """The pairs of `overlaps` that maximise the sum of Dice and use each lesion at most once."""
    from scipy.sparse import csgraph, csr_array

    dice = 2 * overlaps.overlap / (prediction_sizes[overlaps.prediction] + target_sizes[overlaps.target])
    overlaps, dice = overlaps.select(dice >= _MIN_MATCH_DICE), dice[dice >= _MIN_MATCH_DICE]
    if not dice.size:
        return overlaps
    # The solver matches every row, so each true lesion gets a column of its own that stands for no match.
    # Its costs are whole numbers, with which it can't loop on rounding errors.
    rows = np.arange(len(target_sizes))
    costs = np.round(1e9 * (2 - np.r_[dice, np.zeros(len(rows))]))
    indices = np.r_[overlaps.target, rows], np.r_[overlaps.prediction, rows + len(prediction_sizes)]
    _, columns = csgraph.min_weight_full_bipartite_matching(csr_array((costs, indices)))
    return overlaps.select(columns[overlaps.target] == overlaps.prediction)
