import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from brats_lightning.imaging.grid import Grid
from tests.helpers import LPS

ORIENTATIONS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product([1, -1], repeat=3)
]


@settings(max_examples=12)
@given(arrays(np.uint8, st.tuples(*[st.integers(1, 5)] * 3)), st.tuples(*[st.floats(0.4, 5)] * 3))
def test_all_48_orientations_give_one_canonical_array_and_round_trip(voxels, spacing):
    affine = LPS @ np.diag([*spacing, 1])
    for orientation in ORIENTATIONS:
        reoriented = nib.Nifti1Image(voxels, affine).as_reoriented(orientation)
        grid = Grid(reoriented.shape, reoriented.affine)
        canonical = grid.to_canonical(np.asarray(reoriented.dataobj))
        np.testing.assert_array_equal(canonical, voxels.T)
        np.testing.assert_array_equal(grid.from_canonical(canonical), reoriented.dataobj)
        assert grid.canonical_spacing == pytest.approx(spacing[::-1])
        assert grid.coincides(Grid(voxels.shape, affine))
