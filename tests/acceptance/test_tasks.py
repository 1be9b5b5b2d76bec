"""Tasks other than four modalities and three nested regions, from `check` to `report`."""

import json
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import yaml
from medpy.metric import binary

from brats_lightning import Segmenter
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.presets.tasks import PRESETS, merge_tasks
from tests.helpers import LPS, NEW_NAMES, SHAPE, TINY, load, read_csv_rows, save, write_case

CHECKPOINT = "run/checkpoints/best.ckpt"
# From the challenge's descriptions: case names, the value of each of our classes, and the regions' values.
THREE_REGIONS = (0, 2, 1, 3), {"WT": [1, 2, 3], "TC": [1, 3], "ET": [3]}
CHALLENGES = {
    "gli": ("BraTS-GLI-{:05}-000", *THREE_REGIONS),
    "men": ("BraTS-MEN-{:05}-000", *THREE_REGIONS),
    "ssa": ("BraTS-SSA-{:05}-000", *THREE_REGIONS),
    "goat": ("BraTS-GoAT-{:05}", *THREE_REGIONS),
    "met": ("BraTS-MET-{:05}-000", (0, 2, 1, 3, 4), THREE_REGIONS[1] | {"RC": [4]}),
    "gli-post": ("BraTS-GLI-{:05}-100", (0, 2, 1, 3, 4), THREE_REGIONS[1] | {"RC": [4], "NETC": [1], "SNFH": [2]}),
    "ped": (
        "BraTS-PED-{:05}-000",
        (0, 4, 2, 1, 3),
        {"WT": [1, 2, 3, 4], "TC": [1, 2, 3], "ET": [1], "NETC": [2], "CC": [3], "ED": [4]},
    ),
    "men-rt": ("BraTS-MEN-RT-{:04}-1", (0, 1), {"GTV": [1]}),
}


def write_challenge(directory, name, seeds, labelled=True):
    pattern, values, _ = CHALLENGES[name]
    is_native = name == "men-rt"
    for seed in seeds:
        shape = (64, 72, 30) if is_native else (40, 44, 36)
        image, labels = create_phantom(seed, shape, PRESETS[name], has_skull=name in ("ped", "men-rt"))
        case, affine = pattern.format(seed), LPS @ np.diag([0.6, 0.6, 1.2, 1] if is_native else [1] * 4)
        arrays = [*image, np.array(values, np.uint8)[labels]][: len(image) + labelled]
        for suffix, voxels in zip(("_t1c", "_gtv") if is_native else NEW_NAMES, arrays, strict=False):
            save(Path(directory, case, f"{case}{suffix}.nii.gz"), voxels, affine)


def fit(brats, root, *args, steps=100):
    options = ["--data.root", root, "--run_dir", "run", "--data.steps_per_epoch", steps]
    return brats("fit", "--config", TINY, *options, *args).assert_success()


def read_dice(path):
    rows = read_csv_rows(path)
    return {r["region"]: np.mean([float(x["dice"]) for x in rows if x["region"] == r["region"]]) for r in rows}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHALLENGES)
def test_a_challenge_goes_from_the_download_to_a_submission(brats, name):
    write_challenge("train", name, range(10))
    write_challenge("validation", name, [20, 21], labelled=False)
    write_challenge("truth", name, [20, 21])
    brats("check", "train").assert_success()
    fit(brats, "train", "--data.tumour_share", 0.8, steps=130)
    brats("test", "--ckpt_path", CHECKPOINT, "--data.root", "truth", "--output", "scores.csv").assert_success()
    predict = ["predict", "--ckpt_path", CHECKPOINT, "--data.root", "validation", "--submission", "--output"]
    brats(*predict, "entry.zip").assert_success()
    pattern, _, regions = CHALLENGES[name]
    with zipfile.ZipFile("entry.zip") as archive:
        assert archive.namelist() == [f"{pattern.format(seed)}.nii.gz" for seed in (20, 21)]
        archive.extractall("entry")
    rows = read_csv_rows("scores.csv")
    assert {row["region"] for row in rows} == set(regions)
    for row in rows:
        mask, truth = (
            nib.load(f"entry/{row['case']}.nii.gz"),
            nib.load(next(Path("truth", row["case"]).glob("*[gv].nii.gz"))),
        )
        np.testing.assert_array_equal(mask.affine, truth.affine)
        dice = binary.dc(*(np.isin(image.dataobj, regions[row["region"]]) for image in (mask, truth)))
        assert 0.8 < dice == pytest.approx(float(row["dice"])), row["region"]
    brats("report", "run").assert_success()
    assert all(region in Path("report.html").read_text() for region in regions)


def test_a_submission_holds_only_masks_under_the_challenges_names(trained, brats, dataset):
    predict = ["predict", "--ckpt_path", trained.best, "--submission", "--data.root"]
    write_case(Path("data"), "BraTS2021_00077", 77)
    brats(*predict, "data", "--output", "entry").assert_success()
    assert [path.name for path in Path("entry").iterdir()] == ["BraTS2021_00077.nii.gz"]
    brats(*predict, dataset, "--output", "entry").assert_error("BraTS2021_00077", "validator")
    brats(*predict, "data", "--output", "other", "--probabilities").assert_error("only masks")
    write_case(Path("data"), "BraTS2021_00078", 78)[0].write_bytes(b"")
    brats(*predict, "data", "--output", "entry.zip").assert_error("BraTS2021_00078", "no archive")
    assert not list(Path().glob("*entry.zip*"))
    write_case(Path("own"), "patient7", 77, labelled=False)
    brats(*predict, "own", "--output", "entry.zip").assert_error("patient7")


def test_a_three_region_model_is_scored_on_the_cavity_that_it_cannot_produce(trained, brats):
    write_challenge("data", "gli-post", [20])
    result = brats("test", "--ckpt_path", trained.best, "--data.root", "data", "--output", "s.csv").assert_success()
    assert "can't produce these labels of 2024: 4 cavity" in result.err
    assert (read_dice("s.csv")["RC"], read_csv_rows("s.csv")[0]["rules"]) == (0, "2024 GLI")
    brats("test", "--ckpt_path", trained.best, "--data.root", "data", "--output", "s.csv", "--rules", 2026)
    assert read_csv_rows("s.csv")[0]["rules"].startswith("2026")
    brats("evaluate", "data", "data", "--rules", 2022).assert_error("rules")


@pytest.mark.slow
def test_mixed_editions_train_together_and_each_keeps_its_regions(brats):
    for index, name in enumerate(("gli", "gli-post")):
        write_challenge(f"train/{name}", name, range(6 * index, 6 * index + 6))
        write_challenge(f"test/{name}", name, [20 + index])
    fit(brats, "train", "--data.shares", "[5,1,0]", steps=150)
    brats("test", "--ckpt_path", CHECKPOINT, "--data.root", "test", "--output", "s.csv").assert_success()
    assert [row["case"][-3:] for row in read_csv_rows("s.csv")] == ["000"] * 3 + ["100"] * 6
    assert read_dice("s.csv")["RC"] > 0.7
    write_challenge("train/rt", "men-rt", [30])
    brats("fit", "--config", TINY, "--data.root", "train").assert_error("unrelated classes")


@pytest.mark.slow
def test_only_the_modalities_that_a_model_uses_must_be_on_disk(brats, dataset):
    for seed in range(10):
        for path in write_case(Path("data"), f"BraTS2021_{seed:05}", seed)[0:3:2]:
            path.unlink()
    assert "t1ce, flair (10 cases)" in brats("check", "data").assert_success().out
    brats("fit", "--config", TINY, "--data.root", "data").assert_error("no t1, t2 scan", "preprocessing.modalities")
    fit(brats, "data", "--data.preprocessing.modalities", "[flair,t1ce]")
    brats("predict", "--ckpt_path", CHECKPOINT, "--data.root", "data", "--output", "out").assert_success()
    mask = load("out/BraTS2021_00003.nii.gz")
    assert binary.dc(mask > 0, load(dataset / "BraTS2021_00003" / "BraTS2021_00003_seg.nii.gz") > 0) > 0.8
    np.testing.assert_array_equal(Segmenter(CHECKPOINT).segment(dataset / "BraTS2021_00003").dataobj, mask)
    for seed in range(10):  # Under other names, and with four modalities.
        write_case(Path("renamed"), f"BraTS20_Training_{seed:03}", seed)
    assert "Leaving out 8 cases" in brats("test", "--ckpt_path", CHECKPOINT, "--data.root", "renamed").err


@pytest.mark.slow
def test_one_modality_and_one_class_with_ignored_voxels(brats):
    for seed in range(10):
        image, labels = create_phantom(seed, SHAPE)
        values = (labels > 0).astype(np.uint8)
        values[:, seed % 2 * 17 :][:, :17] = 2  # Half of each case is unlabelled.
        save(Path(f"data/imagesTr/stroke{seed}_0000.nii.gz"), image[3])
        save(Path(f"data/labelsTr/stroke{seed}.nii.gz"), values)
    description = {"channel_names": {"0": "DWI"}, "labels": {"background": 0, "infarct": 1, "ignore": 2}}
    Path("data/dataset.json").write_text(json.dumps(description))
    assert "infarct volume" in brats("check", "data").assert_success().out
    fit(brats, "data")
    brats("predict", "--ckpt_path", CHECKPOINT, "--data.root", "data", "--output", "out").assert_success()
    for row in read_csv_rows("run/scores/test.csv"):
        mask, values = load(f"out/{row['case']}.nii.gz"), load(f"data/labelsTr/{row['case']}.nii.gz")
        assert float(row["dice"]) == pytest.approx(binary.dc(mask[values != 2], values[values != 2]))
        assert binary.dc(mask, create_phantom(int(row["case"][-1]), SHAPE)[1]) > 0.8  # The unlabelled half too.
    brats("evaluate", "out", "data", "--split", "run/split.csv", "--output", "s.csv").assert_success()
    assert read_csv_rows("s.csv") == read_csv_rows("run/scores/test.csv")
    brats("report", "run").assert_success()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["HybridLoss", "CrossEntropyLoss"])
def test_five_classes_with_overlapping_regions(brats, loss):
    regions = {"left": [10, 20, 30], "right": [30, 40, 50], "ends": [10, 50]}
    task = {"modalities": ["pd", "adc", "swi"], "classes": dict(zip(range(10, 60, 10), "abcde", strict=True))}
    Path("task.yaml").write_text(yaml.safe_dump(task | {"regions": regions}))
    five_classes = merge_tasks([PRESETS["gli-post"], PRESETS["ped"]])
    for seed in range(10):
        image, labels = create_phantom(seed, (40, 44, 36), five_classes)
        for name, voxels in zip(("pd", "adc", "swi", "seg"), (*image[1:], labels * 10), strict=True):
            save(Path(f"data/p{seed}/p{seed}_{name}.nii.gz"), voxels)
    brats("check", "data", "--task", "task.yaml").assert_success()
    fit(brats, "data", "--data.task", "task.yaml", "--model.loss", f"brats_lightning.losses.{loss}", steps=130)
    Path("task.yaml").unlink()
    brats("test", "--ckpt_path", CHECKPOINT, "--output", "s.csv").assert_success()
    brats("predict", "--ckpt_path", CHECKPOINT, "--data.root", "data", "--output", "out").assert_success()
    for row in read_csv_rows("s.csv"):
        mask, truth = load(f"out/{row['case']}.nii.gz"), load(f"data/{row['case']}/{row['case']}_seg.nii.gz")
        dice = binary.dc(np.isin(mask, regions[row["region"]]), np.isin(truth, regions[row["region"]]))
        assert 0.7 < dice == pytest.approx(float(row["dice"]))
    assert set(np.unique(mask)) == set(range(0, 60, 10))
    brats("report", "run").assert_success()


@pytest.mark.slow
def test_a_task_on_some_of_an_editions_classes_takes_its_values(brats, dataset):
    Path("task.yaml").write_text("modalities: [t1ce]\nclasses: [enhancing]")
    assert "1 necrosis, 2 oedema" in fit(brats, dataset, "--data.task", "task.yaml", steps=60).err
    assert read_dice("run/scores/test.csv").keys() == {"enhancing"}
    assert set(np.unique(Segmenter(CHECKPOINT).segment(dataset / "BraTS2021_00001").dataobj)) == {0, 4}
    Path("task.yaml").write_text("modalities: [t1ce]\nclasses: [enhancing, other]")
    brats("check", dataset, "--task", "task.yaml").assert_error("with their values")


@pytest.mark.slow
def test_modality_dropout_lets_one_model_take_any_subset(trained, brats):
    for seed in range(12):
        files = write_case(Path("data" if seed < 10 else "new"), f"BraTS2021_{seed:05}", seed)
        if seed in (0, 1, 10, 11):
            files[{10: 1, 11: 3}.get(seed, seed)].unlink()
    fit(brats, "data", "--model.augmentation.modality_dropout", 0.5, steps=150)
    predict = ["predict", "--data.root", "new", "--output", "out", "--ckpt_path"]
    brats(*predict, trained.best).assert_error("no t1ce scan", "modality_dropout")
    brats(*predict, CHECKPOINT).assert_success()
    rows = [(row["missing_modalities"], row["unreliable_regions"]) for row in read_csv_rows("out/volumes.csv")]
    assert rows == [("t1ce", "TC ET"), ("flair", "")]
    assert binary.dc(load("out/BraTS2021_00011.nii.gz"), create_phantom(11, SHAPE)[1]) > 0.7


def test_the_real_post_treatment_case_reports_its_cavity(real, brats):
    (case,) = json.loads(brats("check", real / "brats2024", "--json").assert_success().out)["cases"]
    assert 0 < case["voxels"]["RC"] == np.count_nonzero(load(next(real.glob("brats2024/*/*-seg.nii.gz"))) == 4)
