import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.input_checks import add_skull
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.imaging.foreground import zero_background

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def scans():
    return list(create_phantom(0, (45, 53, 39))[0])


def compute_z_scores(scan):
    values = scan[scan != 0].astype(float)
    return np.where(scan != 0, (scan - values.mean()) / values.std(), 0)


def compute_dice(first, second):
    return 2 * np.count_nonzero((first != 0) & (second != 0)) / (np.count_nonzero(first) + np.count_nonzero(second))


def shift_with_spline(scan):
    return ndimage.shift(scan.astype(np.float32), 0.3, order=3)


def add_noise(scan, deviation):
    return scan + np.random.default_rng(int(scan.max())).normal(0, deviation * scan[scan != 0].mean(), scan.shape)


@pytest.mark.parametrize(
    "transform",
    [
        lambda scan: scan,
        lambda scan: scan.transpose(2, 0, 1)[::-1],
        compute_z_scores,
        lambda scan: ndimage.zoom(scan.astype(np.float32), (3, 1, 1), order=1),
        lambda scan: scan[14:30, 16:36, 12:26],
        lambda scan: np.full((8, 9, 10), 7, np.uint8),
        lambda scan: np.zeros((8, 9, 10)),
        lambda scan: np.arange(720.0).reshape(8, 9, 10),
        lambda scan: np.random.default_rng(0).normal(size=(30, 30, 30)),
        lambda scan: np.random.default_rng(0).uniform(size=(30, 30, 30)),
        lambda scan: scan[:, :, 20:21],
    ],
    ids=["clean", "view", "negative", "blurred", "cropped", "constant", "blank", "ramp", "normal", "uniform", "slice"],
)
def test_scan_with_zero_or_no_background_is_returned_unchanged(scans, transform):
    inputs = [transform(scan) for scan in scans]
    assert all(result is scan for result, scan in zip(zero_background(inputs), inputs, strict=True))


@pytest.mark.parametrize(
    "transform",
    [
        lambda scan: np.where(scan == 0, -1, scan),
        lambda scan: np.where(scan == 0, 32767, scan),
        lambda scan: np.where(scan == 0, -3e38, scan).astype(np.float32),
        lambda scan: np.where(scan == 0, np.nan, scan),
        lambda scan: (scan - scan.mean()) / scan.std(),
        lambda scan: (3 * scan + 100).astype(np.uint16),
        lambda scan: scan - scan[22, 26, 10],
    ],
    ids=["minus_one", "fill", "float_fill", "nan", "z_scored", "rescaled", "zeros_in_tissue"],
)
def test_constant_background_gives_the_clean_z_scores(scans, transform):
    inputs = [transform(scan) for scan in scans]
    originals = [scan.copy() for scan in inputs]
    for result, clean in zip(zero_background(inputs), scans, strict=True):
        np.testing.assert_array_equal(result != 0, clean != 0)
        np.testing.assert_allclose(compute_z_scores(result), compute_z_scores(clean), atol=1e-3)
    np.testing.assert_array_equal(inputs, originals)


def test_nan_inside_the_anatomy_is_kept(scans):
    inputs = [np.where(scan == 0, np.nan, scan) for scan in scans]
    inputs[1][22, 26, 10] = np.nan
    assert np.argwhere(np.isnan(zero_background(inputs))).tolist() == [[1, 22, 26, 10]]


def test_hole_in_every_mask_is_background(scans):
    inputs = np.where(np.array(scans) == 0, np.nan, scans)
    inputs[:, 22, 26, 10] = np.nan
    np.testing.assert_array_equal(zero_background(list(inputs)), np.nan_to_num(inputs))


@pytest.mark.parametrize(
    ("transform", "min_dice"),
    [
        (shift_with_spline, 0.98),
        (lambda scan: np.rint(shift_with_spline(scan)).astype(np.int16), 0.98),
        (lambda scan: np.rint(shift_with_spline(scan)).clip(0).astype(np.uint16), 0.98),
        (lambda scan: shift_with_spline(scan) / 200 - 1, 0.98),
        (lambda scan: np.fft.ifftn(ndimage.fourier_shift(np.fft.fftn(scan), 0.3)).real, 0.98),
        (lambda scan: add_noise(scan, 0.01), 0.999),
        (lambda scan: np.abs(add_noise(scan, 0.04)), 0.995),
    ],
    ids=["spline", "rounded", "clipped", "rescaled", "sinc", "noise", "magnitude_noise"],
)
def test_ringing_and_noise_are_removed(scans, transform, min_dice):
    for result, clean in zip(zero_background([transform(scan) for scan in scans]), scans, strict=True):
        assert compute_dice(result, clean) > min_dice


def test_clean_scan_lends_its_mask(scans):
    results = zero_background([scans[0], *map(shift_with_spline, scans[1:])])
    assert results[0] is scans[0]
    np.testing.assert_array_equal(results[2] != 0, scans[0] != 0)


def test_clean_scan_with_a_partial_view_crops_no_other(scans):
    partial = scans[0] * (np.arange(39) < 22)
    assert compute_dice(zero_background([partial, shift_with_spline(scans[1])])[1], scans[1]) > 0.97


def test_head_in_noisy_air_keeps_its_skull(scans):
    brains = {str(index): np.pad(scan, 16) for index, scan in enumerate(scans)}
    head = ndimage.distance_transform_edt(brains["0"] == 0) <= 12
    for result in zero_background(list(add_skull(brains).values())):
        assert compute_dice(result, head) > 0.999


def test_real_scans_with_blurred_edges_are_clean(real):
    paths = [*real.glob("metastasis/*/*"), *real.glob("incomplete/*/*t2*"), *real.glob("brats2018/*/*2013_11*/*t1*")]
    assert len(paths) == 8
    for path in paths:
        scan = np.asarray(nib.load(path).dataobj)
        assert zero_background([scan])[0] is scan


@pytest.mark.slow
def test_real_head_keeps_its_brain_and_loses_the_air(real):
    brain, *inputs = (np.asarray(nib.load(path).dataobj) for path in sorted(real.glob("with_skull/*/*")))
    for result in zero_background(inputs):
        assert 2700e3 < np.count_nonzero(result) < 3100e3
        assert (result[brain != 0] != 0).mean() > 0.98
