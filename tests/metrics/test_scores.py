import numpy as np
import pytest
from hypothesis import given
from medpy.metric import binary

from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import COHORTS, RULES_YEARS, get_rules
from brats_lightning.presets.tasks import GLIOMA, POST_TREATMENT, RADIOTHERAPY
from brats_lightning.task import IGNORE, Task
from tests.metrics.reference import compute_nsd, draw_masks, spacings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def score_labels(prediction, target, task=GLIOMA, cohort="GLI", year=2023, spacing=(1, 1, 1)):
    labels = prediction.astype(np.uint8), target.astype(np.uint8)
    return score_case("c", *labels, spacing, task, get_rules(cohort, year))


@pytest.fixture
def tumour():
    labels = np.zeros((20, 20, 20), np.uint8)
    labels[2:14, 2:14, 2:14], labels[5:11, 5:11, 5:11] = 1, 2
    return labels


@given(draw_masks(), draw_masks(), spacings)
def test_whole_image_scores_equal_medpy(prediction, target, spacing):
    (row,) = score_labels(prediction, target, RADIOTHERAPY, year=2024, spacing=spacing)
    assert row["specificity"] == pytest.approx(binary.specificity(prediction, target))
    if prediction.any() and target.any():
        expected = [score(prediction, target) for score in (binary.dc, binary.precision, binary.recall, binary.jc)]
        expected += [compute_nsd(prediction, target, spacing, 1), binary.hd95(prediction, target, spacing)]
    else:
        expected = [0, 0, 0, 0, 0, 373.13] if prediction.any() or target.any() else [1, 1, 1, 1, 1, 0]
    names = "dice", "precision", "sensitivity", "iou", "nsd", "hd95"
    assert [row[name] for name in names] == pytest.approx(expected)


def test_regions_are_any_sets_of_classes(tumour):
    task = Task.from_dict({"modalities": "ct", "classes": ["a", "b", "c"], "regions": {"ac": ["a", "c"], "b": "b"}})
    rows = score_labels(np.array([0, 3, 0])[tumour], tumour, task, "custom")
    assert [(row["region"], row["dice"]) for row in rows] == [("ac", 1), ("b", 0)]


def test_one_false_voxel_scores_zero_where_the_target_is_empty(tumour):
    prediction = tumour.copy()
    assert score_labels(prediction, tumour)[2]["dice"] == 1
    prediction[8, 8, 8] = 3
    row = score_labels(prediction, tumour)[2]
    assert (row["dice"], row["hd95"], row["lesion_dice"], row["lesion_hd95"]) == (0, 373.13, 0, 374)


@pytest.mark.parametrize("year", RULES_YEARS)
def test_ignored_voxels_score_as_if_they_were_outside_the_image(tumour, year):
    prediction, target = np.roll(tumour, 3, axis=0), tumour.copy()
    prediction[18, 18, 18], target[12:] = 3, IGNORE
    expected = score_labels(prediction[:12], tumour[:12], year=year)
    np.testing.assert_equal(score_labels(prediction, target, year=year), expected)
    assert expected[0]["specificity"] == 1 > expected[0]["dice"]


@pytest.mark.parametrize("year", RULES_YEARS)
def test_every_cohort_gives_valid_columns_of_the_registry(tumour, year):
    for cohort in COHORTS:
        for prediction, target in [(np.roll(tumour, 3, axis=0), tumour), (0 * tumour, tumour), (0 * tumour,) * 2]:
            for row in score_labels(prediction, target, POST_TREATMENT, cohort, year):
                assert row["rules"] == f"{year} {cohort}"
                assert all(SCORE_COLUMNS[name].is_valid(row[name]) for name in list(row)[2:-1])
                assert ("lesion_nsd05" in row, "lesion_f1" in row) == (year == 2025, year == 2026)
                assert ("small_lesion_f1" in row) == (row["rules"] == "2026 MET")


def test_volumes_are_in_ml(tumour):
    prediction = np.where(tumour == 2, 2, 0)
    rows = score_labels(prediction, tumour, spacing=(1, 2, 0.25))
    volumes = [row[name] for row in rows for name in ("true_ml", "predicted_ml")]
    assert volumes == pytest.approx([0.864, 0.108, 0.108, 0.108, 0, 0])
