import os
import random
import resource
import signal
import subprocess
import time

import pytest
import torch

from brats_lightning.runs.directory import RunDirectory
from tests.helpers import (
    TINY,
    add_callback,
    assert_same_run,
    get_forked_brats,
    read_csv_rows,
    run_process,
    snapshot,
    trigger_at_step,
    weights,
)

pytestmark = pytest.mark.slow
# Dropout, so that torch's own generator has to resume too.
DROPOUT = ["--model.network", "brats_lightning.networks.UNet2D", "--data.patch_size", "[16,16]"]


@pytest.mark.parametrize("rank_count", [1, 2])
def test_kills_at_random_times_resume_to_the_uninterrupted_run(dataset, tmp_path, rank_count):
    kill_count = int(os.environ.get("BRATS_KILLS", 3))
    args = ["fit", "--config", TINY, *DROPOUT, "--data.root", dataset, "--trainer.devices", rank_count]
    args += ["--trainer.max_epochs", 4 * kill_count, "--run_dir"]
    run_process(*args, tmp_path / "uninterrupted").assert_success()
    times = [row["seconds"] for row in RunDirectory(tmp_path / "uninterrupted").read_history()]
    epoch_seconds = (times[-1] - times[0]) / (len(times) - 1)
    run, rng = RunDirectory(tmp_path / "run"), random.Random(rank_count)
    for _ in range(kill_count):
        command = [*get_forked_brats(), *map(str, args), run.path]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
            line_prefix = rng.choice(["epoch", "epoch", "epoch", "UNet2D"])
            assert any(line.startswith(line_prefix) for line in job.stderr)
            time.sleep(rng.uniform(0, 1.5 * epoch_seconds))
            os.killpg(job.pid, signal.SIGKILL)
            job.stderr.read()  # Until every rank has exited.
        if run.last.exists():
            assert len(run.read_history()) - (torch.load(run.last, weights_only=True)["epoch"] + 1) in (0, 1)
    run_process(*args, run.path).assert_success()
    assert_same_run(run.path, tmp_path / "uninterrupted")
    assert not list(run.path.rglob("*.partial"))


@pytest.mark.parametrize(("event", "steps"), [("SIGINT", 3), ("SIGTERM", 6), ("SIGUSR1", 6)])
@pytest.mark.parametrize("limit", ["--trainer.max_epochs=4", "--trainer.max_steps=11"])
def test_a_signal_stops_the_run_and_the_printed_command_resumes_it(
    train, train_reference, brats, tmp_path, event, steps, limit
):
    length = ["--trainer.max_epochs=null", limit]
    interrupt = signal.getsignal(signal.SIGINT)
    result = train(tmp_path / "run", *length, *trigger_at_step(4, event))
    assert signal.getsignal(signal.SIGINT) == interrupt
    assert result.code == 128 + getattr(signal, event)
    assert read_csv_rows(tmp_path / "run" / "metrics.csv")[-1]["step"] == str(steps)
    brats(*result.err.splitlines()[-1].split()[1:], "--trainer.callbacks", "[]").assert_success()
    assert_same_run(tmp_path / "run", train_reference(*length))


@pytest.mark.parametrize(("event", "advice"), [("nan", "NaN"), ("memory", "--data.batch_size")])
def test_a_failure_gives_advice_and_leaves_finite_checkpoints(train, tmp_path, event, advice):
    train(tmp_path / "run", *trigger_at_step(4, event)).assert_error(advice)
    for name in ("best", "last"):
        assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run", name).values())
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == 1


def test_a_write_that_fails_halfway_loses_one_epoch_at_most(train, train_reference, tmp_path):
    assert train(tmp_path / "run", *trigger_at_step(1, "SIGTERM")).code
    before = snapshot(tmp_path / "run" / "checkpoints")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    resume = ["fit", "--run_dir", tmp_path / "run"]
    run_process(*resume, preexec_fn=limit_file_size).assert_error(".ckpt could not be written")
    assert snapshot(tmp_path / "run" / "checkpoints") == before
    train(tmp_path / "run").assert_success()
    assert_same_run(tmp_path / "run", train_reference())


def test_a_run_killed_while_scoring_only_scores(train, tmp_path):
    early_stopping = add_callback("EarlyStopping", monitor="val/dice", min_delta=9, patience=1)
    args = ["--trainer.max_epochs", 50, *early_stopping]
    train(tmp_path / "run", *args).assert_success()
    run = RunDirectory(tmp_path / "run")
    scores, last = run.get_scores_path("test").read_bytes(), run.last.read_bytes()
    run.get_scores_path("test").unlink()
    run.update_state(finished=False)
    train(run.path, *args).assert_success()
    assert (run.get_scores_path("test").read_bytes(), run.last.read_bytes(), len(run.read_history())) == (
        scores,
        last,
        2,
    )


def test_two_jobs_cannot_write_to_one_directory(dataset, tmp_path):
    with RunDirectory(tmp_path / "run").lock():
        run_process("fit", "--config", TINY, "--data.root", dataset, "--run_dir", tmp_path / "run").assert_error(
            "Another job"
        )
    assert not snapshot(tmp_path / "run")


def test_a_slurm_job_that_is_terminated_while_starting_saves_an_epoch(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NAME", "interactive")  # Nothing is asked to requeue it.
    args = ["--run_dir", tmp_path / "run", "--trainer.callbacks", "tests.plugins.TerminateDuringStartup"]
    assert run_process("fit", "--config", TINY, "--data.root", dataset, *args).code == 143
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == 1
