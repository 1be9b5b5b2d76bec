"""Means, differences and tests in which both patients and training seeds are random samples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Arithmetic noise would otherwise break ties, and make equal methods differ.
_DECIMALS = 12


class TTest(NamedTuple):
    """A mean, its 95% interval, and the two-sided p-value against 0. What can't be estimated is NaN."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan


def compute_nan_mean(values: np.ndarray | Sequence[np.ndarray], axis: int) -> np.ndarray:
    """`np.nanmean`, without its warning where every value is NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.count_nonzero(~np.isnan(np.asarray(values)), axis)


def average_by_patient(arrays: Sequence[np.ndarray], patients: Sequence[str]) -> list[np.ndarray]:
    """(seed, case) arrays as (seed, patient) arrays, over the cases that are NaN in no seed of any array."""
    is_defined = ~np.isnan(np.concatenate(arrays)).any(axis=0)
    _, indices, counts = np.unique(np.array(patients, str)[is_defined], return_inverse=True, return_counts=True)
    return [np.array([np.bincount(indices, row[is_defined]) / counts for row in array]) for array in arrays]


def compute_t_test(*arrays: np.ndarray) -> TTest:
    """For the sum of the means of (seed, patient) arrays: one method's scores, or those and another's negated.

    Seeds and patients are crossed random effects. The variance of the mean is that between patients plus, for each
    array, that between seeds less the residual part that both contain. The degrees of freedom are Satterthwaite's.
    With one seed in each array, this is the paired t-test.
    """
    patient_count = arrays[0].shape[1]
    if not patient_count:
        return TTest(math.nan)
    with np.errstate(invalid="ignore"):  # Infinite distances can cancel.
        by_patient = np.round(sum(array.mean(axis=0) for array in arrays), _DECIMALS)
        mean = float(np.mean(by_patient))
    if patient_count == 1 or not math.isfinite(mean):
        return TTest(mean)
    terms = [(np.var(by_patient, ddof=1) / patient_count, patient_count - 1)]
    terms += [term for array in arrays if len(array) > 1 for term in _compute_seed_terms(array)]
    standard_error = math.sqrt(sum(variance for variance, _ in terms))
    if standard_error < 10**-_DECIMALS:
        return TTest(mean, mean, mean, float(mean == 0))
    # The negative terms can take the estimate towards 0, where the t quantile grows without bound.
    degrees_of_freedom = max(standard_error**4 / sum(variance**2 / degrees for variance, degrees in terms), 1)
    margin = float(stats.t.ppf(0.975, degrees_of_freedom)) * standard_error
    p_value = 2 * float(stats.t.sf(abs(mean) / standard_error, degrees_of_freedom))
    return TTest(mean, mean - margin, mean + margin, p_value)


def _compute_seed_terms(array: np.ndarray) -> list[tuple[float, int]]:
    """What the seeds add to the variance of the mean, as pairs of a variance and its degrees of freedom."""
    (seed_count, patient_count), seed_means = array.shape, array.mean(axis=1)
    residuals = array - seed_means[:, None] - array.mean(axis=0) + array.mean()
    residual_degrees = (seed_count - 1) * (patient_count - 1)
    residual_variance = float(np.square(residuals).sum()) / residual_degrees / array.size
    seed_variance = float(seed_means.var(ddof=1)) / seed_count
    if seed_variance <= residual_variance:  # A variance component can't be negative.
        return []
    return [(seed_variance, seed_count - 1), (-residual_variance, residual_degrees)]


def compute_wilcoxon_p_value(differences: np.ndarray) -> float:
    """Two-sided, and without the zero differences."""
    nonzero = (rounded := np.round(differences, _DECIMALS))[rounded != 0]
    return float(stats.wilcoxon(nonzero).pvalue) if len(nonzero) > 1 else 1.0


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment. NaN stays NaN, and is not counted as a test."""
    values = np.array(p_values, float)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    values[order] = np.minimum(np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1)), 1)
    return values.tolist()
