import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from brats_lightning.metrics import nearest
from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import RULES_YEARS, get_rules
from brats_lightning.presets.tasks import RADIOTHERAPY
from tests.metrics import reference
from tests.metrics.reference import draw_masks, group_voxels, spacings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def score_masks(prediction, target, cohort, year, spacing=(1, 1, 1)):
    labels = prediction.astype(np.uint8), target.astype(np.uint8)
    return score_case("c", *labels, spacing, RADIOTHERAPY, get_rules(cohort, year))[0]


def create_mask(*x_ranges):
    mask = np.zeros((60, 4, 4), bool)
    for start, stop in x_ranges:
        mask[start:stop, :3, :3] = True
    return mask


@given(draw_masks(), draw_masks(), spacings, st.sampled_from([("GLI", 3, 50), ("MEN", 1, 50), ("MET", 1, 2)]))
def test_the_2023_rules_equal_the_reference(prediction, target, spacing, settings):
    cohort, dilation, size_threshold = settings
    lesions = group_voxels(prediction, 0), group_voxels(target, dilation)
    expected = reference.score_union_matches(*lesions, spacing, dilation, size_threshold, penalty=374)
    del expected["lesion_nsd05"]
    row = score_masks(prediction, target, cohort, 2023, spacing)
    assert {name: row[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_one_large_prediction_serves_many_small_lesions(seed):
    rng, spacing = np.random.default_rng(seed), (0.5, 1, 2)
    prediction = ndimage.gaussian_filter(rng.normal(size=(40, 20, 16)), 1.5) > 0
    target = reference.dilate(rng.random(prediction.shape) < 0.001, 1)
    lesions = group_voxels(prediction, 0), group_voxels(target, 1)
    expected = reference.score_union_matches(*lesions, spacing, 1, 2, penalty=374)
    assert expected["lesion_tp"] > 3
    row = score_masks(prediction, target, "MET", 2023, spacing)
    assert (row["lesion_hd95"], row["lesion_nsd"]) == pytest.approx((expected["lesion_hd95"], expected["lesion_nsd"]))


@pytest.mark.parametrize("seed", range(8))
def test_the_2026_rules_equal_the_reference(seed):
    rng, spacing = np.random.default_rng(seed), (0.5, 1, 2)
    prediction, target = (ndimage.gaussian_filter(rng.normal(size=(24, 20, 16)), 1.5) > 0.08 for _ in range(2))
    expected = reference.score_one_to_one_matches(prediction, target, spacing)
    row = score_masks(prediction, target, "GLI", 2026, spacing)
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_one_to_one_matching_maximises_the_sum_and_not_the_best_pair():
    row = score_masks(create_mask((0, 5), (6, 20)), create_mask((0, 14), (15, 20)), "GLI", 2026)
    assert (row["lesion_tp"], row["lesion_dice"]) == (2, pytest.approx(10 / 19))


def test_met_2026_is_undefined_without_a_large_lesion():
    row = score_masks(create_mask((0, 2), (10, 20)), create_mask((0, 2)), "MET", 2026)
    assert all(math.isnan(row[name]) for name in ("lesion_dice", "lesion_hd95", "large_lesion_f1"))
    assert row["small_lesion_f1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("year", RULES_YEARS)
def test_thousands_of_lesions_share_one_search(year, monkeypatch):
    target = np.zeros((90, 90, 90), bool)
    target[::6, ::6, 0::6] = target[::6, ::6, 1::6] = target[::6, ::6, 2::6] = True
    searches, list_shells = [], nearest._list_shells
    monkeypatch.setattr(nearest, "_list_shells", lambda spacing: searches.append(spacing) or list_shells(spacing))
    row = score_masks(np.roll(target, 1, axis=2), target, "MET", year)
    assert (row["lesion_tp"], row["lesion_fp"]) == (15**3, 0)
    assert len(searches) <= 6
