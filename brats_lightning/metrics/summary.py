"""Means over cases, with their uncertainty. Every mean skips NaN, as the organisers' means do."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.utils.console import print_table
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count

RESAMPLES = 2000
_RESAMPLES_PER_BATCH = 100
_REGIONS_PER_TABLE = 6


class Estimate(NamedTuple):
    """`low` and `high` bound the 95% interval of the mean. They are NaN for one value, or with an infinite one."""

    mean: float
    median: float
    low: float
    high: float


def estimate_means(
    samples: Iterable[Sequence[float] | np.ndarray], patient_lists: Iterable[Sequence[object]] | None = None
) -> list[Estimate]:
    """By a seeded percentile bootstrap, independent of order. Given each value's patient, it resamples patients."""
    arrays = [np.asarray(sample, float) for sample in samples]
    pairs = zip(arrays, patient_lists or (range(len(array)) for array in arrays), strict=True)
    totals = list(itertools.starmap(_sum_by_patient, pairs))
    intervals = np.full((len(arrays), 2), np.nan)
    indices_by_size: dict[int, list[int]] = {}  # Samples of one size share a bootstrap, which is faster.
    for index, total in enumerate(totals):
        if total.shape[1] > 1 and np.isfinite(total).all():
            indices_by_size.setdefault(total.shape[1], []).append(index)
    for indices in indices_by_size.values():
        intervals[indices] = _bootstrap_intervals(*np.stack([totals[index] for index in indices], axis=1))
    return [
        Estimate(_compute_mean(array), float(np.median(array)) if len(array) else math.nan, *interval)
        for array, interval in zip(map(_drop_nan, arrays), intervals.tolist(), strict=True)
    ]


def _sum_by_patient(values: np.ndarray, patients: Sequence[object]) -> np.ndarray:
    """(2, patient): the sum and the count of each patient's values, sorted."""
    is_defined = ~np.isnan(values)
    indices = np.unique(np.asarray(patients)[is_defined], return_inverse=True)[1]
    totals = np.stack([np.bincount(indices, values[is_defined]), np.bincount(indices)])
    return totals[:, np.lexsort(totals)]


def _bootstrap_intervals(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    from scipy import stats  # It is slow to import, and most commands don't need it.

    result = stats.bootstrap(
        (sums, counts),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        n_resamples=RESAMPLES,
        batch=_RESAMPLES_PER_BATCH,
        paired=True,
        axis=-1,
        method="percentile",
        rng=0,
    )
    return np.column_stack(result.confidence_interval)


def _drop_nan(values: Sequence[float] | np.ndarray) -> np.ndarray:
    array = np.asarray(values, float)
    return array[~np.isnan(array)]


def _compute_mean(values: Sequence[float] | np.ndarray) -> float:
    array = _drop_nan(values)
    return float(array.mean()) if len(array) else math.nan


def get_regions(rows: Iterable[ScoreRow]) -> list[str]:
    return list(dict.fromkeys(row["region"] for row in rows))


def get_score_names(rows: Iterable[ScoreRow]) -> list[str]:
    """The registry's columns that occur in `rows`."""
    names = set().union(*rows)
    return [name for name in SCORE_COLUMNS if name in names]


def get_column(rows: Iterable[ScoreRow], region: str, score: str) -> list[float]:
    """One value for each row of `region`. It is NaN where the row's rules don't define `score`."""
    return [row.get(score, math.nan) for row in rows if row["region"] == region]


def format_score(value: float, score: str, sign: str = "") -> str:
    return "n/a" if math.isnan(value) else f"{value:{sign}{SCORE_COLUMNS[score].format}}"


def compute_mean_dice(rows: Sequence[ScoreRow]) -> float:
    """The mean over regions of the mean over cases."""
    return _compute_mean([_compute_mean(get_column(rows, region, "dice")) for region in get_regions(rows)])


def compute_means(rows: Sequence[ScoreRow]) -> dict[str, float]:
    """`<score>_<region>` for the mean over cases, and `<score>` for the mean of those over regions."""
    means: dict[str, float] = {}
    regions = get_regions(rows)
    for score in get_score_names(rows):
        region_means = {f"{score}_{region}": _compute_mean(get_column(rows, region, score)) for region in regions}
        means |= {score: _compute_mean(list(region_means.values()))} | region_means
    return means


def print_scores(title: str, rows: Sequence[ScoreRow], written_paths: Sequence[Path]) -> None:
    """Print the summary and name `written_paths`. Write them first: a closed pipe (`| head`) interrupts this."""
    regions, scores = get_regions(rows), get_score_names(rows)
    keys = list(itertools.product([score for score in scores if SCORE_COLUMNS[score].is_primary], regions))
    patient_of = {case: parse_case_id(case)[1].casefold() for case in {row["case"] for row in rows}}
    patients = {region: [patient_of[row["case"]] for row in rows if row["region"] == region] for region in regions}
    columns = [get_column(rows, region, score) for score, region in keys]
    estimates = estimate_means(columns, [patients[region] for _, region in keys])
    lines = []
    for (score, region), estimate in zip(keys, estimates, strict=True):
        mean, median, low, high = (format_score(value, score) for value in estimate)
        interval = "n/a" if math.isnan(estimate.low) else f"{low} to {high}"
        lines.append([score if region == regions[0] else "", region, mean, median, interval])
    headline = f"{title}, {format_count(len(patient_of), 'case')}: mean Dice {compute_mean_dice(rows):.4f}"
    print_table(headline, ["score", "region", "mean", "median", "95% interval of the mean"], lines)

    if other_scores := [score for score in scores if not SCORE_COLUMNS[score].is_primary]:
        means = compute_means(rows)
        for start in range(0, len(regions), _REGIONS_PER_TABLE):
            batch = regions[start : start + _REGIONS_PER_TABLE]
            lines = [[score, *(format_score(means[f"{score}_{r}"], score) for r in batch)] for score in other_scores]
            print_table("Means of the other scores", ["score", *batch], lines)
    logger.info(f"Distances are in mm. Lesion-wise scores follow {describe_rules(rows)}.")
    if written_paths:
        logger.info("Written:" + "".join(f"\n  {path}" for path in written_paths))


def describe_rules(rows: Iterable[ScoreRow]) -> str:
    """For example "the 2023 rules (MEN) and the 2024 rules (GLI, MET)"."""
    names = sorted({row["rules"] for row in rows})
    descriptions = []
    for year, year_names in itertools.groupby(names, key=lambda name: name[:4]):
        cohorts = ", ".join(name[5:] for name in year_names if name[5:])
        descriptions.append(f"the {year} rules" + (f" ({cohorts})" if cohorts else ""))
    return " and ".join(descriptions)
