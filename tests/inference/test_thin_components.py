"""Components on one line of voxels, for which cc3d's boolean algorithm allocates too few labels."""

import numpy as np

from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.presets.tasks import GLIOMA


def test_cleanup_removes_the_smaller_component_on_a_line():
    labels = np.array([[[1], [1], [0], [1], [0], [1]]], np.uint8)
    cleaned = PostProcessing().apply(labels, np.ones((3, 4), np.float32), GLIOMA, voxel_mm3=1)
    assert (cleaned.labels.ravel().tolist(), cleaned.removed_component_count) == ([1, 1, 0, 0, 0, 0], 2)
