"""The lesion-wise scores of one region. This one implementation serves every `RuleSet`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from brats_lightning.metrics.distances import SurfaceDistances
from brats_lightning.metrics.lesions import Lesions
from brats_lightning.metrics.matching import Matches, find_overlaps, match_one_to_one
from brats_lightning.presets.rules import RuleSet


def score_lesions(
    prediction: Lesions,
    target: Lesions,
    spacing: Sequence[float],
    image_shape: Sequence[int],
    region_name: str,
    rules: RuleSet,
) -> dict[str, float]:
    """The lesion-wise columns that `rules` define."""
    prediction_sizes, target_sizes = prediction.compute_sizes(), target.compute_sizes()
    matches = find_overlaps(prediction, target)
    if rules.matching == "one_to_one":
        matches = match_one_to_one(matches, prediction_sizes, target_sizes)
    overlaps = np.bincount(matches.target, matches.overlap, len(target_sizes))
    matched_sizes = np.bincount(matches.target, prediction_sizes[matches.prediction], len(target_sizes))
    dice = 2 * overlaps / (matched_sizes + target_sizes)

    volumes_mm3 = target_sizes * math.prod(spacing)
    is_kept, is_matched = volumes_mm3 > rules.get_region_rules(region_name).size_threshold, matched_sizes > 0
    false_positives = len(prediction_sizes) - len(np.unique(matches.prediction))
    counts = _count_detections("lesion", is_matched[is_kept], false_positives) | {"lesion_fp": false_positives}
    if not rules.has_f1:
        del counts["lesion_f1"]
    is_undefined = rules.empty_is_nan and not (len(prediction_sizes) or len(target_sizes))
    if rules.size_classes:
        is_detected = dice >= rules.size_classes.min_dice
        is_kept = volumes_mm3 >= rules.size_classes.min_large_mm3
        is_undefined = not is_kept.any()
        for prefix, is_member in (("large_lesion", is_kept), ("small_lesion", ~is_kept)):
            class_counts = _count_detections(prefix, is_detected[is_member], false_positives)
            counts |= class_counts if is_member.any() else dict.fromkeys(class_counts, math.nan)

    # A match whose Dice is too low for a detection still enters the means with its own scores.
    is_scored = is_kept & is_matched
    sums = {"lesion_dice": float(dice[is_scored].sum())}
    sums |= _sum_distance_scores(prediction, target, matches.select(is_scored[matches.target]), spacing, rules)
    miss_count = int(np.count_nonzero(is_kept & ~is_matched))
    penalty_count = miss_count * rules.penalizes_misses + false_positives * rules.penalizes_false_positives
    scored_count = int(np.count_nonzero(is_scored))
    if is_undefined:
        return dict.fromkeys(sums, math.nan) | counts
    if not scored_count + penalty_count:
        if not rules.empty_is_nan:
            return {name: float(name != "lesion_hd95") for name in sums} | counts
        penalty_count = 1  # There are lesions, but none is matched.
    if penalty_count:
        penalty = math.hypot(*image_shape) if rules.hd95_penalty is None else rules.hd95_penalty
        sums["lesion_hd95"] += penalty_count * penalty
    return {name: total / (scored_count + penalty_count) for name, total in sums.items()} | counts


def _count_detections(prefix: str, is_detected: np.ndarray, false_positives: int) -> dict[str, float]:
    true_positives = int(np.count_nonzero(is_detected))
    false_negatives = len(is_detected) - true_positives
    denominator = 2 * true_positives + false_positives + false_negatives
    f1 = 2 * true_positives / denominator if denominator else math.nan
    return {f"{prefix}_tp": true_positives, f"{prefix}_fn": false_negatives, f"{prefix}_f1": f1}


def _sum_distance_scores(
    prediction: Lesions, target: Lesions, matches: Matches, spacing: Sequence[float], rules: RuleSet
) -> dict[str, float]:
    """HD95 and each NSD, summed over the true lesions of `matches`."""
    spacing = spacing[::-1] if rules.reverses_spacing else spacing
    sums = dict.fromkeys(("lesion_hd95", *rules.nsd_tolerances), 0.0)
    for batch in _iter_disjoint_batches(matches):
        pair_numbers = np.unique(batch.target, return_inverse=True)[1] + 1
        pair_count = int(pair_numbers[-1])
        prediction_pairs = _map_groups_to_pairs(prediction, batch.prediction, pair_numbers)
        target_pairs = _map_groups_to_pairs(target, batch.target, pair_numbers)
        borders = prediction.grouped.border.regroup(prediction_pairs), target.grouped.border.regroup(target_pairs)
        distances = SurfaceDistances(*borders, pair_count, spacing)
        for name, tolerance_mm in rules.nsd_tolerances.items():
            sums[name] += float(distances.compute_nsd(tolerance_mm or min(spacing)).sum())
        if rules.hd95_definition == "pooled":
            hd95 = distances.compute_pooled_hd95()
        else:
            corners = prediction.grouped.corners.regroup(prediction_pairs), target.grouped.corners.regroup(target_pairs)
            hd95 = SurfaceDistances(*corners, pair_count, spacing).compute_weighted_hd95()
        sums["lesion_hd95"] += float(hd95.sum())
    return sums


def _iter_disjoint_batches(matches: Matches) -> Iterator[Matches]:
    """Split the true lesions into batches in which no two share a predicted lesion. Most cases need one batch."""
    while matches.target.size:
        is_repeat = np.ones(len(matches.target), bool)
        is_repeat[np.unique(matches.prediction, return_index=True)[1]] = False
        is_deferred = np.isin(matches.target, matches.target[is_repeat])
        yield matches.select(~is_deferred)
        matches = matches.select(is_deferred)


def _map_groups_to_pairs(lesions: Lesions, lesion_indices: np.ndarray, pair_numbers: np.ndarray) -> np.ndarray:
    pairs_by_lesion = np.zeros(len(lesions.numbers), np.min_scalar_type(pair_numbers[-1]))
    pairs_by_lesion[lesion_indices + 1] = pair_numbers
    return pairs_by_lesion[lesions.numbers]
