import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from brats_lightning import BratsError, DataSource, Segmenter
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.volume import VolumeFormat, read_case
from brats_lightning.imaging.resampling import resample_labels, resample_scan
from brats_lightning.inference import prediction
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.presets.tasks import GLIOMA
from tests.helpers import LPS, SHAPE, write_case


@pytest.mark.parametrize("shape", [(9, 30, 11), (25, 7, 12)])
def test_resampling_equals_scipys_and_adds_no_dark_rim(shape):
    scan = np.random.default_rng(0).integers(500, 1000, (12, 13, 12), np.int16)
    zoom = {"zoom": np.divide(shape, scan.shape), "mode": "nearest", "grid_mode": True}
    np.testing.assert_allclose(resample_scan(scan, shape), ndimage.zoom(scan, output=float, order=1, **zoom), rtol=1e-5)
    scan[:4] = 0
    resampled = resample_scan(scan, shape)
    assert resampled[resampled != 0].min() > 475


def test_a_lesion_of_one_voxel_survives_downsampling():
    labels = np.zeros((20, 20, 20), np.uint8)
    labels[4, 8, 12] = 3
    assert np.argwhere(resample_labels(labels, (10, 10, 10)) == 3).tolist() == [[2, 4, 6]]


def test_decoding_in_slabs_equals_interpolating_the_whole_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "_SLAB_VOXEL_COUNT", 5000)
    write_case(
        tmp_path, "BraTS2021_00001", arrays=create_phantom(0, (60, 50, 11)), affine=LPS @ np.diag([0.5, 0.7, 3, 1])
    )
    volume = read_case(DataSource(tmp_path).find_cases()[0], VolumeFormat(GLIOMA.modalities))
    probabilities, metadata = torch.rand(3, *volume.labels.shape), volume.metadata
    result = prediction.decode_prediction(probabilities, volume, LabelCodec(GLIOMA, "regions"), keep_probabilities=True)
    whole = torch.zeros(1, 3, *metadata.working_shape)
    whole[(..., *map(slice, metadata.origin, np.add(metadata.origin, volume.labels.shape), strict=True))] = (
        probabilities
    )
    expected = functional.interpolate(whole, metadata.grid.canonical_shape, mode="trilinear")[0].numpy().T
    np.testing.assert_allclose(result.to_file_array(result.probabilities), expected, atol=1e-5)
    np.testing.assert_array_equal(result.lesion_probabilities.T, result.probabilities[result.raw_labels != 0])


def test_segment_takes_paths_or_images_by_modality(trained, tmp_path):
    files = write_case(tmp_path, "BraTS2021_00077", arrays=create_phantom(77, SHAPE))
    segmenter = Segmenter(trained.best)
    expected = segmenter.segment(tmp_path)
    scans = {"FLAIR": files[3], "T1c": nib.load(files[1]), "t2": str(files[2]), "t1": nib.load(files[0])}
    mask = segmenter.segment(scans)
    np.testing.assert_array_equal(mask.dataobj, expected.dataobj)
    np.testing.assert_array_equal(mask.affine, LPS)
    assert np.asarray(segmenter.segment(scans, edition="2023").dataobj).max() == 3
    with pytest.raises(BratsError, match="no t1, t1ce, t2 scan"):
        segmenter.segment({"flair": files[3]})
    with pytest.raises(BratsError, match="'adc'"):
        segmenter.segment(scans | {"adc": files[0]})


def test_confidence_is_the_mean_probability_in_each_regions_mask(dataset):
    volume = read_case(DataSource(dataset).find_cases()[0], VolumeFormat(GLIOMA.modalities))
    probabilities = torch.full((3, *volume.labels.shape), 0.1)
    probabilities[0, :4], probabilities[0, :2], probabilities[1, :2] = 0.8, 1, 0.7
    result = prediction.decode_prediction(probabilities, volume, LabelCodec(GLIOMA, "regions"))
    assert result.compute_confidence() == pytest.approx((0.9 + 0.7 + 0.5) / 3)
