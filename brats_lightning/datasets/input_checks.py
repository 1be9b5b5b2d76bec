"""Refuse cases that a model was not trained for. Each test needs clear evidence, so that no valid case is refused."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from brats_lightning.datasets.statistics import CaseStatistics, TrainingStatistics, aggregate_statistics, format_pair
from brats_lightning.presets.statistics import GLIOMA_STATISTICS
from brats_lightning.utils.errors import DataError

_MIN_CASE_COUNT = 5
_MAX_BRAIN_ML = 2100
# Training sets reach this score only with skulls.
_SKULL_SCORE = 0.4
# The variation between valid cases, which few or uniform training cases understate.
_PROFILE_PRIOR_SPREADS = np.array([0.6, 0.3, 0.2, 0.16, 0.2, 0.3, 0.5, 0.9, 0.18, 0.16])
_DETAIL_PRIOR_SPREAD = 0.15
# Distances are root mean squares, in units of the spread.
_MAX_PLAUSIBLE_DISTANCE, _MIN_DISTANCE_RATIO = 1.4, 1.25
_AXIS_NAMES = "inferior-superior", "anterior-posterior", "left-right"


def check_case(statistics: CaseStatistics, paths: Mapping[str, Path], reference: TrainingStatistics) -> None:
    """Raise a `DataError` if a model trained on `reference` can't segment the case.

    Args:
        paths: The files of the modalities that the model uses. Other modalities only serve as evidence.
    """
    if error := _find_skull_mismatch(statistics, paths, reference) or _find_fault(statistics, paths, [reference]):
        raise error


def check_dataset(
    statistics: Sequence[CaseStatistics], paths: Sequence[Mapping[str, Path]], may_have_skull: Sequence[bool]
) -> list[DataError | None]:
    """Each case's error, if any, against the glioma statistics and, with enough cases, the dataset's own."""
    references = [GLIOMA_STATISTICS]
    if len(statistics) >= _MIN_CASE_COUNT:
        references.append(aggregate_statistics(statistics))
    skull_errors = [
        next((error for reference in references if (error := _find_skull(case, files, reference["volumes_ml"]))), None)
        for case, files in zip(statistics, paths, strict=True)
    ]
    skull_count = sum(error is not None for error in skull_errors)
    expects_skulls = skull_count >= max(_MIN_CASE_COUNT, len(statistics) / 4)
    return [
        skull_error if skull_error and not (is_allowed or expects_skulls) else _find_fault(case, files, references)
        for case, files, skull_error, is_allowed in zip(statistics, paths, skull_errors, may_have_skull, strict=True)
    ]


def check_prediction(foreground_fraction: float, path: Path, max_training_fraction: float) -> None:
    """Raise a `DataError` if the segmented fraction of the anatomy is impossibly large."""
    if foreground_fraction > max(0.5, 2 * max_training_fraction):
        raise DataError(
            path,
            f"gives an impossible result: {foreground_fraction:.0%} of the anatomy is segmented, against at most "
            f"{max_training_fraction:.0%} in training. Check that the case's files hold the right modalities, and "
            "are preprocessed like the training cases.",
        )


def _find_fault(
    statistics: CaseStatistics, paths: Mapping[str, Path], references: Sequence[TrainingStatistics]
) -> DataError | None:
    # A misalignment or a copy distorts the correlations, and would pass for a swap.
    for reference in references:
        if error := _find_copy(statistics, paths, reference):
            return error
    if error := _find_misalignment(statistics, paths):
        return error
    return next((error for reference in references if (error := _find_swap(statistics, paths, reference))), None)


def _format_files(names: Sequence[str], paths: Mapping[str, Path]) -> str:
    return ", ".join(f"{paths[name].name} ({name})" if name in paths else f"the {name} scan" for name in names)


def _get_skull_score(statistics: CaseStatistics, name: str) -> float:
    """The median over the scans of a similar volume, because dark sulci raise the score in some modalities."""
    volumes = statistics["volumes_ml"]
    return median(
        score for other, score in statistics["skull_scores"].items() if 0.8 < volumes[other] / volumes[name] < 1.25
    )


def _find_skull(
    statistics: CaseStatistics, paths: Mapping[str, Path], expected_volumes_ml: Mapping[str, float]
) -> DataError | None:
    volumes, names = statistics["volumes_ml"], []
    for name in paths:
        if name in volumes and name in expected_volumes_ml:
            score, ratio = _get_skull_score(statistics, name), volumes[name] / expected_volumes_ml[name]
            if (score > 0.6 and ratio > 1.15) or (score > 0.25 and ratio > 1.4 and volumes[name] > _MAX_BRAIN_ML):
                names.append(name)
    if not names:
        return None
    name, *others = names
    return DataError(
        paths[name],
        f"includes the skull: its foreground is {volumes[name]:,.0f} ml, against an expected "
        f"{expected_volumes_ml[name]:,.0f} ml, with a dark layer below {statistics['skull_scores'][name]:.0%} of its "
        f"surface.{f' The same holds for {_format_files(others, paths)}.' if others else ''} "
        "Strip the skull, or name a brain mask in a manifest's `brain_mask` column.",
    )


def _find_skull_mismatch(
    statistics: CaseStatistics, paths: Mapping[str, Path], reference: TrainingStatistics
) -> DataError | None:
    ranges, expected_volumes_ml = reference["skull_score_ranges"], reference["volumes_ml"]
    for name in paths:
        if name in ranges and name in statistics["volumes_ml"] and ranges[name][0] >= _SKULL_SCORE:
            volume_ml, score = statistics["volumes_ml"][name], _get_skull_score(statistics, name)
            if score < _SKULL_SCORE / 2 and volume_ml < min(0.75 * expected_volumes_ml[name], _MAX_BRAIN_ML):
                return DataError(
                    paths[name],
                    f"is skull-stripped, but the model was trained only on scans with a skull: its foreground is "
                    f"{volume_ml:,.0f} ml, against an expected {expected_volumes_ml[name]:,.0f} ml, with a dark layer "
                    f"below {score:.0%} of its surface. Use the unstripped scans, or a model trained on stripped ones.",
                )
    stripped_volumes_ml = {name: expected_volumes_ml[name] for name in ranges if ranges[name][1] < _SKULL_SCORE}
    return _find_skull(statistics, paths, stripped_volumes_ml)


def _find_copy(
    statistics: CaseStatistics, paths: Mapping[str, Path], reference: TrainingStatistics
) -> DataError | None:
    for names in itertools.combinations(statistics["profiles"], 2):
        pair = format_pair(*names)
        correlation, expected = abs(statistics["correlations"].get(pair, 0)), reference["correlations"].get(pair)
        agreement = statistics["edge_agreements"].get(pair, 0)
        # Resampling blurs a copy. In a small volume, one lesion can make valid scans just as similar.
        min_correlation = 0.96 if agreement > 0.6 and statistics["foreground_ml"] > 500 else 0.975
        # Modalities that are unknown, or were similar in training, may be similar.
        threshold = 0.999 if expected is None else max(min_correlation, 1.001 - 0.25 * (1 - abs(expected)))
        if correlation < threshold or agreement < 0.5:
            continue
        original, copy = names
        if set(names) <= set(reference["profiles"]):  # The copy is the one that looks less like its modality.
            original, copy = sorted(
                names, key=lambda name: _compute_profile_costs(statistics, [name], reference).item()
            )
        if copy in paths:
            return DataError(
                paths[copy],
                f"is the same scan as {_format_files([original], paths)}: their correlation is {correlation:.3f}"
                f"{'' if expected is None else f', against an expected {expected:.2f}'}. "
                f"Supply the case's own {copy} and {original} scans.",
            )
    return None


def _find_misalignment(statistics: CaseStatistics, paths: Mapping[str, Path]) -> DataError | None:
    for misalignment in statistics["misalignments"]:
        anchors, axis = misalignment["anchors"], misalignment["mirror_axis"]
        names = [name for name in misalignment["modalities"] if name in paths]
        is_minority = len(misalignment["modalities"]) < len(anchors)
        if not names or not (is_minority or any(name in paths for name in anchors)):
            continue
        if axis is None:
            fault = f"is shifted by about {np.linalg.norm(misalignment['shift_mm']):.0f} mm"
            remedy = "Co-register the case's scans."
        else:
            fault, remedy = f"is mirrored {_AXIS_NAMES[axis]}", "Correct the orientation, and co-register the scans."
        return DataError(
            paths[names[0]],
            f"{fault} relative to {_format_files(anchors, paths)}: their edges agree by "
            f"{misalignment['agreement']:.2f}, and by {misalignment['corrected_agreement']:.2f} once that is undone."
            f"{f' The same holds for {_format_files(names[1:], paths)}.' if names[1:] else ''}"
            f"{'' if is_minority else ' Either side may be the wrong one.'} {remedy}",
        )
    return None


def _compute_variances(spreads: np.ndarray, prior: np.ndarray | float, case_count: int) -> np.ndarray:
    """The variance of a new case about the training median, which is itself uncertain."""
    return np.maximum(spreads**2 * (1 + 2 / case_count), prior**2 * (0.6 + 2.4 / case_count))


def _compute_profile_costs(
    statistics: CaseStatistics, names: Sequence[str], reference: TrainingStatistics
) -> np.ndarray:
    """(scan, modality) squared distances of each scan's profile from each modality's."""
    actual = np.array([statistics["profiles"][name] for name in names])
    expected = np.array([reference["profiles"][name] for name in names])
    spreads = np.array([reference["profile_spreads"][name] for name in names])
    variances = _compute_variances(spreads, _PROFILE_PRIOR_SPREADS, min(reference["case_counts"][n] for n in names))
    return (np.square(actual[:, None] - expected) / variances).sum(axis=2)


def _iter_orders(profile_costs: np.ndarray) -> Iterator[Sequence[int]]:
    """Candidates for each scan's modality index, starting with the given order."""
    count = len(profile_costs)
    if count <= 5:
        yield from itertools.permutations(range(count))
        return
    from scipy.optimize import linear_sum_assignment

    yield range(count)
    for order in (list(range(count)), linear_sum_assignment(profile_costs)[1].tolist()):
        yield order
        for i, j in itertools.combinations(range(count), 2):
            yield [order[j] if k == i else order[i] if k == j else order[k] for k in range(count)]


def _is_comparable(statistics: CaseStatistics, name: str, reference: TrainingStatistics) -> bool:
    """False if either the scan or the median training scan has a skull and the other has none."""
    ratio = statistics["volumes_ml"][name] / reference["volumes_ml"][name]
    if _get_skull_score(statistics, name) > 0.25:
        return ratio < 1.3
    return ratio > 0.75 or reference["skull_score_ranges"][name][1] < _SKULL_SCORE


def _find_swap(
    statistics: CaseStatistics, paths: Mapping[str, Path], reference: TrainingStatistics
) -> DataError | None:
    names = [name for name in statistics["profiles"] if name in reference["profiles"]]
    if len(names) < 2 or not all(_is_comparable(statistics, name, reference) for name in names):
        return None
    pairs = [[format_pair(first, second) for second in names] for first in names]
    actual, expected, spreads = (
        np.array([[values.get(pair, np.nan) for pair in row] for row in pairs])
        for values in (statistics["detail_correlations"], reference["detail_correlations"], reference["detail_spreads"])
    )
    case_count = min(reference["case_counts"][name] for name in names)
    variances = _compute_variances(spreads, _DETAIL_PRIOR_SPREAD, case_count)
    profile_costs = _compute_profile_costs(statistics, names, reference)

    orders = np.array(list(_iter_orders(profile_costs)))
    permuted = orders[:, :, None], orders[:, None, :]
    correlation_costs = np.square(actual - expected[permuted]) / variances[permuted]
    # (order, scan) squared distances. Pairs that the case or the reference lacks are NaN.
    costs = profile_costs[np.arange(len(names)), orders] + np.nansum(correlation_costs, axis=2)
    best = int(costs.sum(axis=1).argmin())
    moved = [index for index in range(len(names)) if orders[best, index] != index]
    used = [index for index in moved if names[index] in paths]
    if not used:
        return None
    given_cost, best_cost = costs[0, moved].sum(), costs[best, moved].sum()
    term_count = len(moved) * (len(_PROFILE_PRIOR_SPREADS) + len(names) - 1)
    given_distance, best_distance = (given_cost / term_count) ** 0.5, (best_cost / term_count) ** 0.5
    # Few training cases, or few modalities to compare with, make a better fit by chance likelier.
    min_gain = (10 + 24 / case_count) * max(4 / len(names), 1)
    if (
        best_distance > _MAX_PLAUSIBLE_DISTANCE
        or given_distance < _MIN_DISTANCE_RATIO * best_distance
        or costs[0].sum() - costs[best].sum() < min_gain
    ):
        return None
    first = used[0]
    others = (f"{_format_files([names[i]], paths)} like {names[orders[best, i]]}" for i in moved if i != first)
    return DataError(
        paths[names[first]],
        f"is given as {names[first]} but looks like {names[orders[best, first]]}, and {', '.join(others)}: their "
        f"intensities are {given_distance:.1f} standard deviations from the expected ones, and {best_distance:.1f} in "
        "that order. The modalities seem swapped: correct the file names, or the channel order.",
    )
