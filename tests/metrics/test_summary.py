from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

from brats_lightning.metrics.summary import (
    compute_mean_dice,
    compute_means,
    estimate_means,
    format_score,
    print_scores,
)

ROWS = [
    {"case": "a", "region": "WT", "dice": 0.2, "lesion_f1": nan, "rules": "2026 MET"},
    {"case": "a", "region": "RC", "dice": 0.9, "lesion_f1": 0.5, "rules": "2026 MET"},
    {"case": "b", "region": "WT", "dice": 0.4, "rules": "2023"},
]


def test_the_interval_is_near_the_normal_approximation():
    values = np.random.default_rng(0).beta(5, 2, 200)
    half_width = 1.96 * values.std() / np.sqrt(len(values))
    expected = values.mean(), np.median(values), values.mean() - half_width, values.mean() + half_width
    assert estimate_means([values])[0] == pytest.approx(expected, abs=2e-3)


def test_an_estimate_depends_on_neither_order_nor_nan_nor_other_samples():
    values, other_values = np.random.default_rng(0).random((2, 20))
    assert estimate_means([other_values, [nan, *values[::-1]], values[:5]])[1] == pytest.approx(
        estimate_means([values])[0]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "expected"),
    [([nan], [nan] * 4), ([1], [1, 1, nan, nan]), ([1, 2, inf], [inf, 2, nan, nan]), ([3, 3], [3] * 4)],
)
def test_degenerate_samples_give_no_warning(values, expected):
    np.testing.assert_equal(list(estimate_means([values])[0]), expected)


def test_means_weight_regions_equally_and_skip_undefined_values():
    expected = {"dice": 0.6, "dice_WT": 0.3, "dice_RC": 0.9, "lesion_f1": 0.5, "lesion_f1_WT": nan, "lesion_f1_RC": 0.5}
    assert compute_means(ROWS) == pytest.approx(expected, nan_ok=True)
    assert compute_mean_dice(ROWS) == pytest.approx(0.6)


def test_scores_are_formatted_by_their_column():
    texts = format_score(0.5, "dice", "+"), format_score(2, "hd95"), format_score(nan, "lesion_f1")
    assert texts == ("+0.5000", "2.00", "n/a")


def test_the_summary_has_the_headline_the_rules_and_the_paths(capsys):
    print_scores("Test", ROWS, [Path("scores.csv")])
    stdout, stderr = capsys.readouterr()
    assert "Test, 2 cases: mean Dice 0.6000" in stdout
    assert "0.2000 to 0.4000" in stdout
    assert "lesion_f1 n/a 0.5000" in " ".join(stdout.split())
    assert "the 2023 rules and the 2026 rules (MET)" in stderr
    assert "scores.csv" in stderr


def test_repeated_scans_of_a_patient_do_not_narrow_the_interval():
    values = np.random.default_rng(0).beta(5, 2, 30)
    patients = [str(index) for index in range(30)]
    assert estimate_means([np.tile(values, 4)], [patients * 4]) == [pytest.approx(estimate_means([values])[0])]
