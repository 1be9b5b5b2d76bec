import numpy as np
import pytest

from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.volume import VolumeFormat, read_case
from tests.helpers import SHAPE, write_case


@pytest.mark.parametrize("shape", [SHAPE, (80, 96, 72)])
def test_z_scores_are_each_scans_own_and_negative_voxels_are_brain(tmp_path, shape):
    image, labels = create_phantom(0, shape)
    image[0] = np.where(image[0] != 0, (image[0] - 500) | 1, 0)
    write_case(tmp_path, "BraTS2021_00001", arrays=(image, labels))
    cases = discover_cases([tmp_path]).cases
    volume = read_case(cases[0], VolumeFormat.for_cases(cases))
    box = tuple(
        slice(start, start + size) for start, size in zip(volume.metadata.origin, volume.labels.shape, strict=True)
    )
    for channel, scan in enumerate(image):
        brain = scan[scan != 0]
        expected = np.where(scan != 0, (scan - brain.mean()) / brain.std(), 0).T
        assert np.count_nonzero(scan.T[box]) == brain.size
        np.testing.assert_allclose(volume.image[..., channel], expected[box], atol=1e-4, rtol=1e-3)
