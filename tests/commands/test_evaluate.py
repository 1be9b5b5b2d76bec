import shutil

import numpy as np
import pytest
from scipy import stats

from brats_lightning import evaluate
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.metrics.summary import estimate_means
from tests.helpers import LPS, MSD, NEW, SHAPE, load, read_csv_rows, save, write_decathlon


@pytest.mark.slow
def test_all_240_reference_values(real, brats):
    result = brats(
        "evaluate", real / "pairs" / "predicted", real / "pairs" / "truth", "--output", "scores.csv"
    ).assert_success()
    actual, expected = read_csv_rows("scores.csv"), read_csv_rows(real / "pairs" / "expected.csv")
    assert [list(row.items())[:2] for row in actual] == [list(row.items())[:2] for row in expected]
    values = [[[float(row[name]) for name in list(expected[0])[2:]] for row in rows] for rows in (actual, expected)]
    assert np.size(values[1]) == 240
    np.testing.assert_allclose(*values, atol=1e-4, rtol=0)
    assert "2023 rules" in result.err


@pytest.fixture
def perfect_masks(dataset, tmp_path):
    (tmp_path / "masks").mkdir()
    for path in dataset.glob("*/*_seg.nii.gz"):
        shutil.copy(path, tmp_path / "masks" / path.name.replace("_seg", ""))
    return tmp_path / "masks"


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: path.unlink(), "no prediction"),
        (lambda path: save(path, load(path)[1:]), "does not lie on"),
        (lambda path: save(path, load(path), LPS @ np.diag([2, 1, 1, 1])), "does not lie on"),
        (lambda path: save(path, np.minimum(load(path), 3)), "label 3"),
        (lambda path: save(path.with_suffix(""), load(path)), "both claim"),
    ],
)
def test_a_bad_prediction_is_an_error_that_names_the_case(perfect_masks, dataset, brats, tmp_path, corrupt, cause):
    corrupt(perfect_masks / "BraTS2021_00003.nii.gz")
    brats("evaluate", perfect_masks, dataset, "--output", tmp_path / "s.csv").assert_error("BraTS2021_00003", cause)
    assert not (tmp_path / "s.csv").exists()


def test_truth_may_be_a_dataset_or_a_flat_directory(perfect_masks, dataset):
    rows = evaluate(perfect_masks, dataset)
    assert [(row["dice"], row["hd95"]) for row in rows] == [(1, 0)] * 30
    assert evaluate(perfect_masks, perfect_masks) == rows


def test_swapped_schemes_with_the_same_values_are_detected(tmp_path, brats):
    image, labels = create_phantom(0, SHAPE)
    write_decathlon(tmp_path / "msd", {"BRATS_001": (image, labels)})
    save(tmp_path / "new" / "BRATS_001.nii.gz", np.array(NEW, np.uint8)[labels])
    save(tmp_path / "own" / "BRATS_001.nii.gz", np.array(MSD, np.uint8)[labels])
    brats("evaluate", tmp_path / "new", tmp_path / "msd").assert_error("BRATS_001", "--predicted_edition")
    assert {row["dice"] for row in evaluate(tmp_path / "new", tmp_path / "msd", predicted_edition=2023)} == {1}
    assert {row["dice"] for row in evaluate(tmp_path / "own", tmp_path / "msd" / "labelsTr")} == {1}


def test_the_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).beta(5, 2, 60)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    assert estimate_means([values])[0] == pytest.approx((values.mean(), np.median(values), *expected), abs=4e-3)
