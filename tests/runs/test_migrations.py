"""What earlier releases stored still opens, predicts and resumes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from brats_lightning import SegmentationModule, Segmenter
from brats_lightning.commands.fit import build
from brats_lightning.runs.config import find_defining_changes
from brats_lightning.runs.directory import RunDirectory
from tests.helpers import REPO, TINY, load, read_csv_rows

STORED = REPO / "tests" / "stored"
DATA = STORED / "format1" / "data"
RUNS = ["format1/run", "format1/run_with_hyperparameters", "format2/run"]
RESUME = ["fit", "--run_dir", "run", "--data.root", DATA, "--trainer.max_epochs", 3, "--data.steps_per_epoch", 2]


def test_a_format_1_checkpoint_gives_the_same_mask():
    mask = Segmenter(STORED / "format1/run/checkpoints/best.ckpt", precision=32).segment(DATA / "BraTS2021_90000")
    expected = load(STORED / "format1" / "BraTS2021_90000.nii.gz")
    # Another CPU rounds convolutions differently.
    assert np.count_nonzero(np.asarray(mask.dataobj) != expected) <= 2 < np.count_nonzero(expected)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_scores_the_same_and_recognises_its_patients_by_their_scans(brats, tmp_path, name):
    (tmp_path / "renamed").mkdir()
    for path in DATA.glob("*/*"):
        shutil.copy(path, tmp_path / "renamed" / path.name.replace("_9", "_8"))
    args = ["--ckpt_path", STORED / name / "checkpoints/best.ckpt", "--data.root", tmp_path / "renamed"]
    assert "Leaving out 2 cases" in brats("test", *args, "--output", "scores.csv").assert_success().err
    dice = [
        [float(row["dice"]) for row in read_csv_rows(path)]
        for path in ("scores.csv", STORED / name / "scores/test.csv")
    ]
    assert dice[0] == pytest.approx(dice[1], abs=0.01)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_stored_run_is_reported_and_resumed(brats, name):
    shutil.copytree(STORED / name, "run")
    run = RunDirectory(Path("run"))
    split, seconds = run.split.read_bytes(), run.read_history()[-1]["seconds"]
    brats("report", "run", "--data.root", DATA).assert_success()
    brats(*RESUME).assert_success()
    assert (len(run.read_history()), run.split.read_bytes(), run.read_state()["format"]) == (3, split, 2)
    assert run.read_history()[-1]["seconds"] > seconds
    best_dice = torch.load(run.last)["callbacks"]["EpochCheckpoint"]["best_dice"]
    assert best_dice == pytest.approx(max(row["val/dice"] for row in run.read_history()))


def test_stored_hyperparameters_are_restored_without_new_augmentation():
    module = SegmentationModule.load_from_checkpoint(STORED / RUNS[1] / "checkpoints" / "best.ckpt")
    assert (module.loss.bce_weight, type(module.create_optimizer()).__name__) == (2, "Muon")
    assert module.augmentation.low_resolution == 0


@pytest.mark.parametrize("config", [[], ["--config", TINY, "--model.network.width", 4]])
def test_a_resumed_format_1_run_gains_no_augmentation(brats, config):
    shutil.copytree(STORED / RUNS[0], "run")
    brats("fit", *config, *RESUME[1:], "--model.augmentation.low_resolution", 0.5).assert_error("low_resolution was 0")
    brats("fit", *config, *RESUME[1:]).assert_success()
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["augmentation"]["low_resolution"] == 0


def test_a_format_1_config_keeps_its_meaning_and_its_recipe_is_checked(brats, monkeypatch):
    shutil.copytree(STORED / RUNS[0], "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("enable_checkpointing: null", "enable_checkpointing: false"))
    brats(*RESUME, "--model.optimizer", "torch.optim.SGD").assert_error("was torch.optim.AdamW")
    brats(*RESUME, "--data.task", "met").assert_error("data.task.classes")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert type(build(list(map(str, RESUME[1:]))).trainer.logger).__name__ == "RunWandbLogger"


def test_a_renamed_key_cannot_pass_the_resume_check():
    before, after = {"data": {"old_name": 0.3, "workers": 1}}, {"data": {"new_name": 0.5, "workers": 2}}
    assert [change.split()[0] for change in find_defining_changes(before, after)] == ["data.old_name", "data.new_name"]
