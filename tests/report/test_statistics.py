import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

from brats_lightning.report.statistics import adjust_holm, average_by_patient, compute_t_test


def simulate_methods(random, seed_count, patient_count, seed_deviation):
    """Two methods with one true mean. Patients differ in difficulty, and in which method suits them."""
    difficulty = random.beta(6, 1.5, patient_count)
    return [
        difficulty
        + random.normal(0, 0.03, patient_count)
        + random.normal(0, seed_deviation, (seed_count, 1))
        + 0.02 * random.standard_t(4, (seed_count, patient_count))
        for _ in range(2)
    ]


def assert_equals_scipy(test, expected):
    assert (test.low, test.high, test.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_one_seed_gives_the_paired_t_test():
    before, after = simulate_methods(np.random.default_rng(0), 1, 25, 0.01)
    assert_equals_scipy(compute_t_test(after, -before), stats.ttest_rel(after[0], before[0]))


def test_variation_between_seeds_alone_gives_welchs_test():
    random = np.random.default_rng(0)
    difficulty, before, after = random.random(20), random.normal(0, 0.01, 3), random.normal(0.02, 0.03, 5)
    test = compute_t_test(difficulty + after[:, None], -(difficulty + before[:, None]))
    assert_equals_scipy(test, stats.ttest_ind(after, before, equal_var=False))


def test_the_interval_follows_the_mean_squares_of_a_two_way_anova():
    array, _ = simulate_methods(np.random.default_rng(1), 3, 12, 0.1)
    seeds, patients = np.indices(array.shape).reshape(2, -1)
    frame = pd.DataFrame({"dice": array.ravel(), "seed": seeds, "patient": patients})
    anova = anova_lm(ols("dice ~ C(seed) + C(patient)", frame).fit())
    terms = anova["mean_sq"] * [1, 1, -1] / array.size
    expected = stats.t.interval(
        0.95, terms.sum() ** 2 / (terms**2 / anova["df"]).sum(), array.mean(), terms.sum() ** 0.5
    )
    assert compute_t_test(array)[1:3] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("seed_count", "patient_count", "seed_deviation"),
    [(1, 30, 0), (3, 30, 0), (3, 250, 0.005), (3, 250, 0.03)],
)
def test_intervals_cover_zero_for_equal_methods(seed_count, patient_count, seed_deviation):
    random = np.random.default_rng(0)
    pairs = (simulate_methods(random, seed_count, patient_count, seed_deviation) for _ in range(1000))
    tests = [compute_t_test(after, -before) for before, after in pairs]
    assert 0.925 <= np.mean([test.low <= 0 <= test.high for test in tests]) <= 0.98


def test_an_outlier_in_one_seed_gives_an_interval_on_the_scale_of_the_scores():
    # The patients' means nearly cancel, so the standard error is small beside the terms that it is a difference of.
    before = np.array([[60.0, 9, 3], [0, 0, 0], [0, 0, 0]])
    test = compute_t_test(before.mean(axis=0, keepdims=True), -before)
    seed_variance = before.mean(axis=1).var(ddof=1) / 3
    residual_variance = (before[0].var() * 3 * 2 / 3) / 4 / 9
    expected = stats.t.interval(0.95, 1, 0, (seed_variance - residual_variance) ** 0.5)
    assert test[1:3] == pytest.approx(expected)


def test_equal_methods_do_not_differ_by_rounding_noise():
    values = np.random.default_rng(0).random((1, 40))
    assert compute_t_test(values + 0.1 - 0.1, -values) == (0, 0, 0, 1)


def test_scans_are_averaged_by_patient_where_all_are_defined():
    first, second = np.array([[1.0, 2, 4, 8], [0, 0, 2, np.nan]]), np.array([[3.0, 5, 7, 9]])
    averages = average_by_patient([first, second], ["b", "a", "b", "c"])
    assert [array.tolist() for array in averages] == [[[2, 2.5], [0, 1]], [[5, 5]]]


def test_holm_equals_statsmodels():
    p_values = [0.04, 0.001, 0.04, 0.7, 0.012, 0.6, 0.013]
    undefined, *adjusted = adjust_holm([np.nan, *p_values])
    assert np.isnan(undefined)
    assert adjusted == pytest.approx(multipletests(p_values, method="holm")[1])
