import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from brats_lightning.imaging.components import label_components
from brats_lightning.metrics.morphology import dilate_mask
from tests.metrics import reference


@given(reference.draw_masks(), st.integers(0, 5), st.sampled_from([(0, 1, 2), (2, 1, 0), (1, 2, 0)]))
def test_dilation_equals_scipy(mask, step_count, axes):
    mask = mask.transpose(axes)
    np.testing.assert_array_equal(dilate_mask(mask, step_count), reference.dilate(mask, step_count))


@pytest.mark.parametrize("density", [0, 0.02, 0.08, 0.12, 0.2])
def test_components_are_numbered_as_in_scipy(density):
    mask = np.asfortranarray(np.random.default_rng(0).random((30, 21, 25)) < density)
    np.testing.assert_equal(label_components(mask), ndimage.label(mask, reference.NEIGHBOURS_26))
