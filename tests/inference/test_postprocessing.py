import numpy as np
import pytest

from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.presets.tasks import PRESETS


def create_tumour():
    labels = np.zeros((40, 40, 40), np.uint8)
    labels[:20, :20, :20], labels[2:12, 2:12, 2:12], labels[3:9, 3:9, 3:9] = 1, 2, 3
    return labels


def clean(labels, confidence, postprocessing=None, task=PRESETS["gli"], voxel_mm3=1):
    probabilities = np.broadcast_to(confidence, (len(task.regions), *labels.shape))[:, labels != 0]
    return (postprocessing or PostProcessing()).apply(labels, probabilities, task, voxel_mm3)


@pytest.mark.parametrize(
    ("side", "confidence", "is_kept"), [(4, 0.95, True), (15, 0.95, True), (15, 0.7, False), (3, 0.99, False)]
)
def test_a_second_tumour_is_kept_if_the_network_is_sure_of_it(side, confidence, is_kept):
    labels = create_tumour()
    labels[-side:, -side:, -side:] = 1
    result = clean(labels, confidence)
    np.testing.assert_array_equal(result.labels, labels if is_kept else create_tumour())
    assert result[1:] == ((0, 0) if is_kept else (1, side**3))


def test_a_component_of_an_inner_region_joins_the_region_around_it():
    labels = create_tumour()
    labels[16, 16, 16], labels[16, 4, 4], labels[10, 10, 10] = 2, 3, 3
    np.testing.assert_array_equal(clean(labels, 0.9).labels, create_tumour())
    np.testing.assert_array_equal(clean(labels, 0.9, voxel_mm3=60).labels, labels)


def test_a_cavity_speck_becomes_background_and_derived_regions_stay_fragmented():
    labels = create_tumour()
    labels[25:35, 25:35, 25:35], labels[5, 5, 5] = 4, 2
    expected = labels.copy()
    labels[38, 0, 0] = 4
    np.testing.assert_array_equal(clean(labels, 0.9, task=PRESETS["gli-post"]).labels, expected)


def test_metastases_of_a_few_voxels_are_kept():
    labels = create_tumour()
    labels[30, 30, 30:34] = 3
    np.testing.assert_array_equal(clean(labels, 0.7, PostProcessing().keep_small_lesions()).labels, labels)


@pytest.mark.parametrize(("confidence", "is_kept"), [(0.95, True), (0.6, False)])
def test_format_1_sizes_remove_only_uncertain_components(confidence, is_kept):
    labels = create_tumour()
    labels[3:9, 3:9, 3:5], labels[-10:, -10:, -10:] = 2, 1
    result = clean(labels, confidence, PostProcessing(max_component_volume_mm3=4000, max_region_volume_mm3=200))
    assert (result.labels[-1, -1, -1], result.labels.max()) == ((1, 3) if is_kept else (0, 2))
