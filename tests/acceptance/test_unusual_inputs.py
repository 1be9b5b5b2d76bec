"""Inputs one step outside the challenge's data give the clean result, or no mask and the cause."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from medpy.metric import binary
from scipy import ndimage

from brats_lightning import Segmenter, check, evaluate
from brats_lightning.datasets.phantoms import create_phantom
from tests.helpers import LPS, NEW, SHAPE, TINY, load, read_csv_rows, save, write_case, write_manifest

CASE = "BraTS2021_00077"
IMAGE, LABELS = create_phantom(77, SHAPE)


def segment(run, directory, image=IMAGE, **options):
    write_case(directory, CASE, arrays=(image, LABELS), labelled=False, **options)
    return np.asarray(Segmenter(run.best).segment(directory).dataobj)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: np.where(image == 0, -1, image),
        lambda image: np.where(image == 0, np.nan, image).astype(np.float32),
        lambda image: (image - np.float32(300)) / 77,
        lambda image: np.stack([image[0], *(ndimage.shift(scan.astype(np.float32), 0.05) for scan in image[1:])]),
    ],
    ids=["constant", "nan", "rescaled", "ringing"],
)
def test_any_background_gives_the_clean_mask(trained, tmp_path, transform):
    clean = segment(trained, tmp_path / "clean")
    assert binary.dc(segment(trained, tmp_path / "other", transform(IMAGE)), clean) > 0.98


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1e-3), ("micron", 1e3), ("meter", 1)])
def test_spatial_units_are_applied(trained, tmp_path, unit, scale):
    clean = segment(trained, tmp_path)
    for path in tmp_path.glob("*/*"):
        image = nib.Nifti1Image(load(path), np.diag([scale] * 3 + [1]) @ LPS)
        image.header.set_xyzt_units(unit)
        nib.save(image, path)
    mask = Segmenter(trained.best).segment(tmp_path)
    np.testing.assert_array_equal(mask.dataobj, clean)
    np.testing.assert_allclose(mask.affine, image.affine, rtol=1e-6)


def test_thick_slices_get_a_mask_and_their_spacing_is_noted(trained, brats):
    thick = IMAGE.reshape(4, 30, 34, 13, 2).mean(axis=-1).astype(np.int16)
    write_case(Path("data"), CASE, arrays=(thick, LABELS[..., ::2]), affine=LPS @ np.diag([1, 1, 2, 1]))
    brats("predict", "--ckpt_path", trained.best, "--data.root", "data", "--output", "out").assert_success()
    (row,) = read_csv_rows("out/volumes.csv")
    assert (row["spacing_mm"], float(row["wt_ml"])) == ("1x1x2", pytest.approx((LABELS > 0).sum() / 1000, rel=0.2))


@pytest.mark.parametrize(
    ("image", "file_names"),
    [
        (IMAGE[[2, 1, 0, 3]], ["_t1.", "_t2."]),
        (IMAGE[[0, 0, 2, 3]], ["_t1.", "_t1ce."]),
        (np.stack([*IMAGE[:3], np.roll(IMAGE[3], 4, axis=0)]), ["_flair."]),
    ],
    ids=["swapped", "copied", "misregistered"],
)
@pytest.mark.slow
def test_a_wrong_modality_is_refused_by_every_command(trained, brats, train, dataset, image, file_names):
    write_case(Path("data"), CASE, arrays=(image, LABELS))
    write_case(Path("data"), "BraTS2021_00078", 78)
    model = ["--ckpt_path", trained.best, "--data.root", "data"]
    brats("predict", *model, "--output", "out").assert_error(CASE, *file_names, "--input_checks false")
    assert sorted(path.name for path in Path("out").iterdir()) == ["BraTS2021_00078.nii.gz", "volumes.csv"]
    brats("test", *model).assert_error(CASE, *file_names)
    train("run", "--data.root", f"[{dataset},data]").assert_error(CASE, *file_names, "--data.input_checks")
    assert [error.case for error in check(dataset, "data").problems] == [CASE]

    assert not check(dataset, "data", input_checks=False).problems
    brats("predict", *model, "--output", "out", "--overwrite", "--input_checks", "false").assert_success()
    brats("test", *model, "--output", "s.csv", "--input_checks", "false").assert_success()
    assert {row["input_checks"] for path in ("out/volumes.csv", "s.csv") for row in read_csv_rows(path)} == {"off"}


@pytest.mark.slow
def test_a_real_skull_is_refused_unless_the_manifest_names_a_brain_mask(real, brats):
    checkpoint = Path(__file__).parents[1] / "stored/format1/run/checkpoints/best.ckpt"
    predict = ["predict", "--ckpt_path", checkpoint, "--output", "out", "--data.root"]
    brats(*predict, real / "with_skull").assert_error("skull", "brain_mask")
    brain_mask = next(real.glob("with_skull/*/*_brainmask.nii.gz"))
    files = [Path(str(brain_mask).replace("brainmask", name)) for name in ("t1", "t1ce", "t2", "flair")]
    brats(*predict, write_manifest(Path("cases.csv"), {"head": files}, brain_mask=[brain_mask])).assert_success()
    scans = [nib.Nifti1Image(load(path) * (load(brain_mask) > 0), nib.load(path).affine) for path in files]
    stripped = Segmenter(checkpoint).segment(dict(zip(("t1", "t1ce", "t2", "flair"), scans, strict=True)))
    np.testing.assert_array_equal(load("out/head.nii.gz"), stripped.dataobj)


def test_an_impossible_result_gets_no_mask(trained, brats, dataset):
    checkpoint = torch.load(trained.best)
    checkpoint["state_dict"]["network.head.bias"] += 1000
    torch.save(checkpoint, "broken.ckpt")
    args = ["--ckpt_path", "broken.ckpt", "--data.root", dataset / "BraTS2021_00001", "--output", "out"]
    brats("predict", *args).assert_error("BraTS2021_00001", "no mask")
    assert not list(Path().glob("out/*"))


def test_a_description_that_contradicts_the_names_is_asked_about(brats):
    for channel, scan in enumerate(IMAGE):
        save(Path(f"data/imagesTr/BraTS-GLI-00001-000_{channel:04}.nii.gz"), scan)
    save(Path("data/labelsTr/BraTS-GLI-00001-000.nii.gz"), np.array(NEW, np.uint8)[LABELS])
    labels = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
    channels = dict(enumerate(("t1", "t1ce", "t2", "flair")))
    Path("data/dataset.json").write_text(json.dumps({"channel_names": channels, "labels": labels}))
    assert "which is meant" in check("data").problems[0].message
    for edition, core_labels in {"2023": [2, 3], "msd": [1, 3]}.items():
        assert check("data", edition=edition).cases[0].region_voxel_counts["TC"] == np.isin(LABELS, core_labels).sum()


def test_tcga_names_use_the_corrected_label_map(tmp_path):
    names = [f"_2000.01.01_{name}" for name in ("t1", "t1Gd", "t2", "flair", "GlistrBoost_ManuallyCorrected")]
    label = write_case(tmp_path, "TCGA-00-0001", names=names)[4]
    save(Path(str(label).replace("_ManuallyCorrected", "")), load(label) * 0)
    (metadata,) = check(tmp_path).cases
    assert (metadata.case.label, metadata.case.patient) == (label, "TCGA-00-0001")


def test_nested_predictions_are_found_but_the_truth_is_never_its_own_prediction(tmp_path, brats):
    label = write_case(tmp_path / "all" / "truth", CASE, 77)[4]
    brats("evaluate", tmp_path / "all", tmp_path / "all" / "truth").assert_error("no prediction")
    save(tmp_path / "all" / CASE / label.name, load(label))
    assert {row["dice"] for row in evaluate(tmp_path / "all", tmp_path / "all" / "truth")} == {1}


@pytest.mark.parametrize("labels", ['{"a": Infinity}', "[" * 10**5 + "]" * 10**5, '{"a": 1e99}'], ids=lambda s: s[:9])
def test_an_absurd_description_is_refused(brats, labels):
    save(Path("data/imagesTr/a_0000.nii.gz"), IMAGE[0])
    Path("data/dataset.json").write_text(f'{{"channel_names": {{"0": "T1"}}, "labels": {labels}}}')
    brats("prepare", "data").assert_error("dataset.json", "not a Decathlon")


@pytest.mark.parametrize(
    ("args", "word"),
    [
        (["--data.patch_size", "[512,512,512]"], "patch_size"),
        (["--data.batch_size", 10**9], "batch_size"),
        (["--data.batch_size", 4000, "--data.patch_size", "[128,128,128]"], "batch_size"),
        (["--data.root", "~$cases.xlsx"], "does not exist"),
        (["--data.task", "~$task.yaml"], "presets"),
    ],
)
def test_an_absurd_option_is_refused(brats, dataset, args, word):
    brats("fit", "--config", TINY, "--data.root", dataset, *args).assert_error(word)


def test_a_workbook_is_read_and_dicom_is_named(brats, tmp_path):
    import openpyxl

    files = write_case(tmp_path / "scans", "x")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the study"])
    sheet = workbook.create_sheet()
    for row in (
        ["Our cases"],
        [],
        ["ID", "T1", "T1 Gd", "T2 path", "FLAIR", "Edition"],
        [7, *map(str, files[:4]), 2021],
    ):
        sheet.append(row)
    workbook.save("cases.xlsx")
    (metadata,) = check("cases.xlsx").cases
    assert (metadata.case.id, metadata.case.files, metadata.case.edition.name) == ("7", files[:4], "2021")
    shutil.copy(files[0], "damaged.xlsx")
    brats("prepare", "damaged.xlsx").assert_error("damaged.xlsx", "workbook")
    Path("export/series").mkdir(parents=True)
    Path("export/series/IM0001").write_bytes(bytes(128) + b"DICM")
    brats("prepare", "export").assert_error("DICOM", "dcm2niix")
