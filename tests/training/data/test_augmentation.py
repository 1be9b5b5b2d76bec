import numpy as np
import pytest
import torch
from scipy import ndimage

from brats_lightning.training.data.augmentation import (
    Augmentation,
    PatchTable,
    apply_intensity,
    apply_low_resolution,
    create_noise,
)
from brats_lightning.training.data.host_patches import copy_patch
from tests.training.helpers import NO_TRANSFORMS


def draw_affines(origins, patch_size, **options):
    return Augmentation(**NO_TRANSFORMS | options).draw_affines(np.array(origins), patch_size, np.random.default_rng(1))


def sample_patch(volume, affine, patch_size):
    patch = np.full((*patch_size, volume[0].shape[-1]), np.nan, np.float16), np.full(patch_size, 99, np.uint8)
    copy_patch(volume, affine, patch)
    return patch


@pytest.mark.parametrize("modality_count", [1, 3, 4, 7])
@pytest.mark.parametrize("patch_size", [(40, 33, 36), (1, 20, 17)])
def test_patches_equal_scipys_affine_transform(modality_count, patch_size):
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 99, (30, 34, 26), np.uint8)
    volume = (labels[..., None] * np.arange(1, modality_count + 1)).astype(np.float16), labels
    for affine in draw_affines(rng.integers(-25, 25, (20, 3)), patch_size, flip=0.5, affine=0.5):
        matrix = affine / 2**16
        # The table adds half a voxel in order to truncate. The small remainder decides ties in the same way.
        expected = ndimage.affine_transform(
            labels, matrix[:, :3], matrix[:, 3] - 0.5 + 1e-7, patch_size, order=0, mode="grid-constant"
        )
        image, actual = sample_patch(volume, affine, patch_size)
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(image, expected[..., None] * np.arange(1, modality_count + 1))


def test_a_flip_mirrors_the_crop():
    labels = np.arange(216, dtype=np.uint8).reshape(6, 6, 6)
    (affine,) = draw_affines([[1, 2, 0]], (2, 3, 4), flip=1)
    _, patch = sample_patch((labels[..., None].astype(np.float16), labels), affine, (2, 3, 4))
    np.testing.assert_array_equal(patch, np.flip(labels[1:3, 2:5, :4]))


@pytest.mark.parametrize("patch_size", [(16, 20, 24), (1, 20, 24)])
def test_a_rotation_keeps_angles_and_the_centre_and_fills_the_corners_with_tissue(patch_size):
    volume = np.ones((60, 60, 60, 1), np.float16), np.ones((60, 60, 60), np.uint8)
    centre = (np.array(patch_size) - 1) / 2
    for affine in draw_affines([[20, 20, 18]] * 20, patch_size, affine=1, degrees=90):
        singular_values = np.linalg.svd(affine[:, :3] / 2**16, compute_uv=False)
        assert 0.8 <= singular_values[0] == pytest.approx(singular_values[2], abs=1e-3)
        assert singular_values[0] <= 1.25
        np.testing.assert_allclose(affine @ [*centre, 1] / 2**16, centre + np.array([20.5, 20.5, 18.5]), atol=1e-3)
        assert sample_patch(volume, affine, patch_size)[1].all()


def transform_intensities(image, is_sparse, **options):
    is_present = np.ones(image.shape[:2], bool)
    parameters = Augmentation(**NO_TRANSFORMS | options).draw_intensities(is_present, np.random.default_rng(0))
    table = PatchTable(None, None, None, None, *map(torch.from_numpy, parameters), None)
    result = apply_intensity(image.clone(), table, create_noise(image[0].numel()), is_sparse)
    return result, table.intensities[..., None, None, None].unbind(1)


@pytest.fixture
def image():
    torch.manual_seed(0)
    return (torch.randn(8, 20, 22, 24, 5).clamp(min=-2.9) * (torch.rand(8, 20, 22, 24, 1) < 0.7)).movedim(-1, 1)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_gamma_scale_and_shift_follow_their_formula(image, is_sparse):
    result, (gamma, scale, shift, _) = transform_intensities(image, is_sparse, gamma=0.5, intensity=0.5)
    assert 0 < (gamma != 1).float().mean() < 1
    expected = (((image / 3 + 1) ** gamma - 1) * 3 * scale + shift) * (image != 0)
    torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_noise_has_its_deviation_and_keeps_the_background_zero(image, is_sparse):
    result, (*_, deviation) = transform_intensities(image, is_sparse, noise=1)
    assert not result[image == 0].any()
    noise = ((result - image) / deviation).flatten(1)
    assert noise[image.flatten(1) != 0].std() == pytest.approx(1, abs=0.01)
    assert (noise.corrcoef() - torch.eye(8)).abs().max() < 0.03


def simulate_thick_slices(line, thickness, offset):
    """Average over slabs, then interpolate linearly. A slab counts as far as it lies inside the line."""
    voxels, centres = np.arange(len(line)), (np.arange(-2, len(line) + 2) + offset) * thickness

    def integrate_slabs(values):
        edges, integral = np.arange(len(values) + 1) - 0.5, np.r_[0, np.cumsum(values)]
        return np.interp(centres + thickness / 2, edges, integral) - np.interp(centres - thickness / 2, edges, integral)

    sums, lengths = (np.interp(voxels, centres, integrate_slabs(values)) for values in (line, np.ones(len(line))))
    return sums / lengths


@pytest.mark.parametrize("is_sparse", [False, True])
def test_low_resolution_equals_a_slab_average_and_linear_interpolation(image, is_sparse):
    image = image[:5, :2].movedim(1, -1).contiguous().movedim(-1, 1)
    resolutions, expected = torch.tensor([1.0, 0.0]).repeat(5, 3, 1), image.numpy().copy()
    for index, (axis, thickness, offset) in enumerate([(0, 2, 0.25), (1, 3.3, 0.9), (2, 7, 0.5), (0, 4.6, 0)]):
        resolutions[index, axis] = torch.tensor([thickness, offset])
        expected[index] = np.apply_along_axis(simulate_thick_slices, axis + 1, expected[index], thickness, offset)
    actual = apply_low_resolution(image.clone(), resolutions, is_sparse)
    np.testing.assert_allclose(actual, expected * (image != 0).numpy(), atol=1e-5)


def test_sparse_and_dense_low_resolution_agree_on_drawn_parameters(image):
    drawn = Augmentation(low_resolution=0.6).draw_resolutions(8, image.shape[2:], np.random.default_rng(0))
    sparse, dense = (apply_low_resolution(image.clone(), torch.from_numpy(drawn), flag) for flag in (True, False))
    torch.testing.assert_close(sparse, dense)
    assert 0 < (sparse != image).flatten(1).any(dim=1).sum() < 8


def test_low_resolution_thickens_one_axis_with_its_probability():
    drawn = Augmentation(low_resolution=0.4).draw_resolutions(4000, (8, 8, 8), np.random.default_rng(0))[..., 0]
    assert np.bincount((drawn > 1).sum(axis=1)) / 4000 == pytest.approx([0.6, 0.4], abs=0.03)
    assert (drawn[drawn > 1].min(), drawn.max()) == pytest.approx((2, 7), abs=0.05)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"flip": 0.5}, 0),
        ({"low_resolution": 0.5}, 0.5),
        *(({name: 0.1}, 0.25) for name in ("affine", "intensity", "gamma", "noise")),
    ],
)
def test_low_resolution_is_off_by_default_without_other_augmentation(options, expected):
    assert Augmentation(**NO_TRANSFORMS | options).low_resolution_probability == expected


@pytest.mark.parametrize("is_sparse", [False, True])
def test_modality_dropout_zeroes_whole_channels_but_never_all(is_sparse):
    torch.manual_seed(0)
    image = (torch.rand(400, 2, 3, 4, 4) + 1).movedim(-1, 1)
    result, _ = transform_intensities(image, is_sparse, modality_dropout=0.5, intensity=1, gamma=0.5, noise=0.5)
    is_zero = (result == 0).flatten(2)
    is_dropped = is_zero.all(dim=2)
    assert torch.equal(is_dropped, is_zero.any(dim=2))
    assert set(is_dropped.sum(dim=1).tolist()) == {0, 1, 2, 3}
    assert is_dropped.any(dim=0).all()
    assert is_dropped.any(dim=1).float().mean() == pytest.approx(0.5, abs=0.08)


def test_modality_dropout_keeps_one_of_the_modalities_that_a_case_has():
    rng = np.random.default_rng(0)
    is_present = rng.permuted(np.tile([[True, True, False, False], [True, False, False, False]], (100, 1)), axis=1)
    intensities, _ = Augmentation(modality_dropout=1).draw_intensities(is_present, rng)
    assert ((intensities[:, 1] != 0) & is_present).sum(axis=1).tolist() == [1] * 200
