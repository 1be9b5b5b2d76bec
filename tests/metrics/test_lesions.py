"""The grouping, filtering and joining of 2024 and 2025."""

import numpy as np
import pytest

from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import get_rules
from brats_lightning.presets.tasks import GLIOMA, POST_TREATMENT
from tests.metrics import reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
# Labels, dilation, size threshold, and the neighbours in joining order.
GLI_RULES = {
    "WT": ([1, 2, 3], 3, 20, []),
    "TC": ([2, 3], 3, 20, []),
    "ET": ([3], 3, 10, ["NETC", "RC"]),
    "NETC": ([2], 5, 20, ["ET", "RC"]),
    "RC": ([4], 5, 20, ["ET", "NETC"]),
    "SNFH": ([1], 3, 20, ["ET", "RC", "NETC"]),
}
NECROSIS, ENHANCING, CAVITY = map(POST_TREATMENT.get_label, ("necrosis", "enhancing", "cavity"))


def generate_labels(rng, shape):
    """Chains of bars of different classes, so that lesions touch several neighbours."""
    labels = np.zeros(shape, np.uint8)
    for _ in range(4):
        start = rng.integers(shape)
        for _ in range(4):
            size = rng.integers(1, 3, 3)
            size[axis := rng.integers(2)] = rng.choice([3, 16])
            labels[tuple(map(slice, start, start + size, strict=True))] = rng.integers(1, 5)
            start[axis] += size[axis]
    return labels


def list_reference_lesions(labels, region, is_prediction):
    def list_groups(name):
        values, dilation, size_threshold, _ = GLI_RULES[name]
        groups = reference.group_voxels(np.isin(labels, values), dilation)
        return [group for group in groups if not is_prediction or group.sum() > size_threshold]

    lesions = list_groups(region)
    for neighbour in GLI_RULES[region][3]:
        lesions = reference.join_lesions(lesions, list_groups(neighbour))
    return lesions


def count_true_lesions(labels, task=POST_TREATMENT, cohort="GLI"):
    return score_case("c", 0 * labels, labels, (1, 1, 3), task, get_rules(cohort, 2024))[2]["lesion_fn"]


@pytest.mark.parametrize("seed", range(12))
def test_the_gli_rules_equal_the_reference(seed):
    rng, shape, spacing = np.random.default_rng(seed), (64, 56, 7), (1, 0.5, 3)
    target = generate_labels(rng, shape)
    prediction = np.maximum(np.roll(target, 1, axis=1), generate_labels(rng, shape))
    for row in score_case("c", prediction, target, spacing, POST_TREATMENT, get_rules("GLI", 2025)):
        lesions = [
            list_reference_lesions(labels, row["region"], labels is prediction) for labels in (prediction, target)
        ]
        expected = reference.score_union_matches(*lesions, spacing, *GLI_RULES[row["region"]][1:3], penalty=337)
        assert {name: row[name] for name in expected} == pytest.approx(expected)


@pytest.fixture
def chain():
    """Three enhancing lesions along x, with a gap between each two."""
    labels = np.zeros((70, 20, 2), np.uint8)
    labels[0:4, 8:12] = labels[20:36, 8:12] = labels[52:56, 8:12] = ENHANCING
    return labels


def test_joining_is_not_transitive_within_a_neighbour_but_is_across_neighbours(chain):
    assert count_true_lesions(chain) == 3
    chain[4:20, 8:12] = chain[36:52, 8:12] = NECROSIS
    assert count_true_lesions(chain) == 2
    chain[36:52, 8:12] = CAVITY
    assert count_true_lesions(chain) == 1


def test_neighbours_join_in_the_listed_order():
    """Necrosis joins lesions 1 and 2 first. They go with the first cavity, so the second no longer joins 2 and 3."""
    labels = np.zeros((80, 4, 2), np.uint8)
    labels[4:8] = labels[24:40] = labels[56:60] = ENHANCING
    labels[8:24], labels[0:4], labels[40:56] = NECROSIS, CAVITY, CAVITY
    assert count_true_lesions(labels) == 2
    labels[0:4] = 0
    assert count_true_lesions(labels) == 1


def test_a_neighbour_needs_its_class_but_need_not_be_a_scored_region(chain):
    chain[4:20, 8:12] = NECROSIS
    assert [count_true_lesions(chain, GLIOMA, cohort) for cohort in ("GLI", "MET", "SSA", "custom")] == [2, 2, 2, 3]


@pytest.mark.parametrize(("x_start", "expected_false_negatives"), [(6, 0), (0, 1)])
def test_neighbours_are_numbered_by_their_dilation_within_the_image(x_start, expected_false_negatives):
    """The middle lesion goes with the first neighbour: by x, unless the image's edge stops both dilations."""
    target = np.zeros((20, 70, 2), np.uint8)
    bar = target[x_start + 1 : x_start + 5]
    bar[:, 0:4] = bar[:, 20:36] = bar[:, 52:56] = ENHANCING
    bar[:, 4:20] = target[x_start : x_start + 5, 36:52] = NECROSIS
    prediction = target * (target == ENHANCING)
    prediction[:, 52:] = 0
    row = score_case("c", prediction, target, (1, 1, 1), POST_TREATMENT, get_rules("GLI", 2024))[2]
    assert row["lesion_fn"] == expected_false_negatives
