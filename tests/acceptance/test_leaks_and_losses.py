"""No patient leaks between subsets, and no file of the user's is lost or left stale."""

import errno
import fcntl
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from brats_lightning import BratsDataModule, check
from brats_lightning.commands.fit import build
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.splits import draw_split
from brats_lightning.runs.directory import RunDirectory
from tests.helpers import (
    SHAPE,
    TINY,
    read_csv_rows,
    run_process,
    save,
    snapshot,
    trigger_at_step,
    write_case,
    write_manifest,
)
from tests.tools.read_wandb_run import records


def write_numbered_manifest(name, seeds, **columns):
    cases = {str(index): write_case(Path(name), f"s{seed}", seed) for index, seed in enumerate(seeds, start=1)}
    return write_manifest(Path(name, "cases.csv"), cases, edition=["2021"] * len(cases), **columns)


@pytest.mark.parametrize("names", [("subject_id", "set"), ("Participant ID", "Partition"), ("PatientID", "split")])
def test_manifest_synonyms_are_understood_and_unused_columns_are_named(brats, capsys, names):
    values = list("aabbc"), ["train", "train", "val", "val", "test"], list("vwxyz")
    data = BratsDataModule(
        write_numbered_manifest("data", range(5), **dict(zip((*names, "site"), values, strict=True)))
    )
    data.load()
    assert [(row["patient"], row["subset"]) for row in data.get_split_rows()] == list(zip(*values[:2], strict=True))
    assert "uses: site." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "other"),
    [
        ("sub-1_ses-0", "sub-1_ses-1", "sub-11_ses-0"),
        ("UPENN-GBM-00001_11", "UPENN-GBM-00001_21", "UPENN-GBM-00002_11"),
        ("UCSF-PDGM-0429", "UCSF-PDGM-429_FU003d", "UCSF-PDGM-0430"),
        ("TCGA-02-0006_1996.08.23", "TCGA-02-0006_1997.01.02", "TCGA-02-0009_1996.08.23"),
        ("p7_baseline", "p7_followup2", "p8_baseline"),
    ],
)
def test_time_points_are_one_patient(first, second, other):
    assert parse_case_id(first)[1] == parse_case_id(second)[1] != parse_case_id(other)[1]


def test_bids_entities_name_the_modality_and_not_the_case(tmp_path):
    for session in (0, 1):
        image, labels = create_phantom(session, SHAPE)
        for suffix, scan in zip(("T1w", "ce-gd_T1w", "acq-tse_T2w", "run-1_FLAIR"), image, strict=True):
            save(tmp_path / f"sub-1/ses-{session}/anat/sub-1_ses-{session}_{suffix}.nii.gz", scan)
        save(tmp_path / f"derivatives/manual/sub-1/sub-1_ses-{session}_desc-tumour_dseg.nii.gz", labels)
    result = check(tmp_path, edition="msd")
    assert (result.patient_of, result.problems) == ({"sub-1_ses-0": "sub-1", "sub-1_ses-1": "sub-1"}, [])
    case = result.cases[0].case
    assert ("ce-gd" in case.scans["t1ce"].path.name, len(case.scans), case.label.name[-11:]) == (True, 4, "dseg.nii.gz")


@pytest.mark.slow
def test_a_bare_name_identifies_a_patient_only_within_its_dataset(brats):
    brats("fit", "--config", TINY, "--data.root", write_numbered_manifest("own", range(10)), "--run_dir", "run")
    model = ["--ckpt_path", "run/checkpoints/best.ckpt", "--data.root"]
    strangers = write_numbered_manifest("strangers", range(20, 30))
    assert "Test, 10 cases" in brats("test", *model, strangers).assert_success().out
    brats("validate", *model, strangers).assert_error("None of the checkpoint's validation cases")
    with_follow_ups = write_numbered_manifest("later", [*range(10), *range(30, 40)], patient=[*range(1, 11)] * 2)
    assert "Test, 4 cases" in brats("test", *model, with_follow_ups).assert_success().out


def test_moved_data_keeps_the_runs_exclusions(train, brats, dataset):
    train("run", "--data.exclude", "BraTS2021_00004").assert_success()
    shutil.copytree(dataset, "moved")
    brats("test", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.root", "moved", "--output", "s.csv")
    assert read_csv_rows("s.csv") == read_csv_rows("run/scores/test.csv")


@pytest.mark.parametrize("patient_count", [369, 1251])
def test_one_more_case_moves_few_patients_between_folds(patient_count):
    def assign_folds(numbers):
        cases = [Case(str(n), str(n), {}, grade="LGG" if n % 5 == 0 else "HGG") for n in numbers]
        splits = [draw_split(cases, {c.id: c.id for c in cases}, (8, 1, 1), 0, fold) for fold in range(5)]
        return {(case, fold) for fold, split in enumerate(splits) for case in split if split[case] == "test"}

    before = assign_folds(range(patient_count))
    for new_number in range(5000, 5010):
        assert len(before - assign_folds([*range(patient_count), new_number])) <= 0.02 * patient_count


@pytest.mark.slow
def test_a_resumed_run_keeps_its_split_when_the_dataset_grows(train, brats, dataset):
    shutil.copytree(dataset, "data")
    train("run", "--data.root", "data", "--data.fold", 0).assert_success()
    split = Path("run/split.csv").read_bytes()
    write_case(Path("data"), "BraTS2021_00050", 50)
    assert "BraTS2021_00050" in brats("fit", "--run_dir", "run", "--trainer.max_epochs", 3).assert_success().err
    assert Path("run/split.csv").read_bytes() == split


def test_a_job_that_was_still_caching_does_not_overwrite_a_finished_run(train, monkeypatch):
    load_data, finished = BratsDataModule.load, {}

    def finish_another_job_first(data, *args, **kwargs):
        monkeypatch.setattr(BratsDataModule, "load", load_data)
        train("run", "--model.network.width", 4).assert_success()
        finished.update(snapshot(Path("run")))
        load_data(data, *args, **kwargs)

    monkeypatch.setattr(BratsDataModule, "load", finish_another_job_first)
    train("run").assert_error("Another job wrote")
    assert snapshot(Path("run")) == finished


def test_a_run_without_its_last_checkpoint_is_not_overwritten(train):
    train("run").assert_success()
    run = RunDirectory(Path("run"))
    run.update_state(finished=False)
    run.last.unlink()
    before = snapshot(run.path)
    train("run", "--model.network.width", 4).assert_error("width was 8")
    train("run").assert_error("last.ckpt is missing")
    assert snapshot(run.path) == before


@pytest.mark.slow
def test_a_lock_left_behind_without_flock_names_the_cause_and_the_cure(train, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    Path("run").mkdir()
    Path("run/.lock").write_text("1234\nanother-node\n")
    train("run").assert_error("no flock", "delete run/.lock")
    Path("run/.lock").unlink()
    train("run").assert_success()


def test_an_unfinished_run_is_named_with_its_step(train, brats):
    train("run", *trigger_at_step(1, "SIGTERM"))
    assert "unfinished: best.ckpt is from step 3" in brats("test", "--ckpt_path", "run/checkpoints/best.ckpt").err


def test_overwriting_leaves_nothing_stale_and_keeps_the_users_columns(trained, brats):
    files = [write_case(Path("data"), f"BraTS2021_{seed:05}", seed) for seed in (77, 78, 79)]
    predict = ["predict", "--ckpt_path", trained.best, "--data.root", "data", "--output", "out"]
    brats(*predict, "--probabilities", "--previews").assert_success()
    table = Path("out/volumes.csv")
    notes = ["My Note,dose_ml", "check,5", ",", "fine,"]
    table.write_text("".join(f"{a},{b}\n" for a, b in zip(table.read_text().splitlines(), notes, strict=True)))
    for case_files in files[:2]:
        case_files[0].write_bytes(b"")
    brats(*predict, "--overwrite").assert_error("BraTS2021_00077", "BraTS2021_00078")
    assert [path.name for path in Path("out").rglob("BraTS*")] == ["BraTS2021_00079.nii.gz"]
    rows = [(row["case"][-2:], bool(row["wt_ml"]), row["My Note"], row["dose_ml"]) for row in read_csv_rows(table)]
    assert rows == [("77", False, "check", "5"), ("79", True, "fine", "")]


def test_volume_changes_follow_a_patients_time_points(trained, brats):
    for seed, name in enumerate(["sub-1_ses-10", "sub-1_ses-9", "sub-2_ses-1"], start=77):
        write_case(Path("data"), name, seed, labelled=False)
    brats("predict", "--ckpt_path", trained.best, "--data.root", "data", "--output", "out").assert_success()
    later, earlier, other = read_csv_rows("out/volumes.csv")
    assert [row["previous_case"] for row in (later, earlier, other)] == ["sub-1_ses-9", "", ""]
    assert float(later["wt_change_ml"]) == pytest.approx(float(later["wt_ml"]) - float(earlier["wt_ml"]))


def test_an_output_option_replaces_only_its_own_unedited_kind(trained, brats, dataset):
    test = ["test", "--ckpt_path", trained.best, "--output", "s.csv"]
    brats(*test).assert_success()
    brats(*test).assert_success()
    Path("s.csv").write_text(Path("s.csv").read_text().replace("\n", ",note\n"))
    Path("out").mkdir()
    for name in ("page.html", "model.onnx", "out/index.html"):
        Path(name).write_text("mine")
    before = snapshot(Path())
    brats(*test).assert_error("s.csv")
    brats("report", trained.path, "--output", "page.html").assert_error("page.html")
    brats("export", "--ckpt_path", trained.best, "--output", "model.onnx").assert_error("model.onnx")
    predict = ["predict", "--ckpt_path", trained.best, "--data.root", dataset, "--output", "out", "--overwrite"]
    brats(*predict, "--previews").assert_error("index.html")
    assert snapshot(Path()) == before


def test_the_cache_keeps_one_entry_a_case(brats, dataset):
    shutil.copytree(dataset, "data")
    brats("prepare", "data", "--cache_dir", "cache").assert_success()
    for path in Path("data").glob("*/*"):
        path.chmod(0o444)
    brats("prepare", "data", "--cache_dir", "cache").assert_success()
    assert len(os.listdir("cache")) == 10
    Path("data").rename("moved")
    brats("prepare", "moved", "--cache_dir", "cache").assert_success()
    assert len(os.listdir("cache")) == 10
    args = ["--data.root", "moved", "--data.cache_dir", "cache", "--data.preprocessing.modalities", "[flair]"]
    build(["--config", str(TINY), *args]).datamodule.load()
    assert len(os.listdir("cache")) == 10


GLOBAL_STATE_SCRIPT = """
import ctypes, logging, os, random, signal, sys, warnings
import lightning, numpy, torch, torchio, wandb

def read_state():
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_size_t
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
        "large blocks are mapped": malloc(2**28) % 4096 == 16,
        "import path": [path for path in sys.path if path == os.getcwd()],
        "cudnn": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "loggers": [logging.getLogger(name).level for name in ("", "nibabel.global", "lightning.pytorch")],
    }

before = read_state()
import brats_lightning as b
b.check(sys.argv[2])
data = {"root": sys.argv[2], "exclude": "BraTS2021_00004"}
run = b.fit(sys.argv[1], data=data, trainer={"benchmark": True}, run_dir="run")
b.test(run.best)
after = read_state()
print("Changed:", [name for name in before | after if before.get(name) != after.get(name)])
"""


@pytest.mark.slow
def test_a_notebook_keeps_its_global_state_and_wandb_gets_nothing_about_the_machine(dataset, tmp_path):
    environment = os.environ | {"WANDB_MODE": "offline", "SLURM_JOB_ACCOUNT": "private-account"}
    args = ["-c", GLOBAL_STATE_SCRIPT, TINY, dataset]
    assert (
        "Changed: []" in run_process(*args, prefix=[sys.executable], cwd=tmp_path, env=environment).assert_success().out
    )
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    sent = [record for record in records(log) if not record.HasField("artifact")]
    text = "".join(map(str, sent)) + "".join(path.read_text() for path in log.parent.glob("files/*.*"))
    assert "learning_rate" in text
    for secret in (socket.gethostname(), "private-account", dataset, tmp_path, sys.executable, "BraTS2021_00004"):
        assert not re.search(rf"(?<!\w){re.escape(str(secret))}(?!\w)", text), secret
