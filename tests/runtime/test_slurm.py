"""The shipped scripts on a real two-node SLURM cluster, in a network namespace of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from brats_lightning.runs.directory import RunDirectory
from tests.helpers import REPO, TINY, add_callback, assert_same_run, read_csv_rows, run_process, start_fork_server

pytestmark = pytest.mark.slow
# A job's signals also reach its descendants, such as W&B's service, so a job that gets one can't be a forked process.
BRATS_SCRIPT = """#!/bin/sh
if [ -n "$NEW_INTERPRETER" ] && [ -z "$SLURM_RESTART_COUNT" ]; then exec {executable} "$@"; fi
exec {forked_python} -m brats_lightning "$@"
"""
NEW_INTERPRETER = "--export=ALL,NEW_INTERPRETER=1"
WAIT_FOR_SIGNAL = add_callback("tests.plugins.WaitForStopSignal")


class Cluster:
    def __init__(self, prefix, environment):
        self.prefix, self.environment = prefix, environment

    def run_command(self, *args):
        return run_process(*args, prefix=self.prefix, env=self.environment).assert_success().out

    def submit_job(self, *args):
        return self.run_command("sbatch", "--parsable", *args).strip()

    def wait_until(self, condition, job):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, self.read_log(job)
            time.sleep(0.2)

    def wait_for_exit(self, job):
        """The job's final states, one for each task of an array."""
        self.wait_until(lambda: not self.run_command("squeue", "--noheader", "--jobs", job), job)
        return re.findall(r"JobState=(\w+)", self.run_command("scontrol", "show", "job", job))

    def read_log(self, job):
        return "".join(path.read_text() for path in Path().glob(f"slurm-{job}[._]*"))


@pytest.fixture(scope="module")
def daemons():
    if os.geteuid() or not shutil.which("sbatch"):
        (pytest.fail if os.environ.get("BRATS_REQUIRE_SLURM") else pytest.skip)("needs root and SLURM")
    namespace, tool = f"brats-test-{os.getpid()}", REPO / "tests" / "tools" / "local-slurm.sh"
    prefix = ["ip", "netns", "exec", namespace]
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # Short, for its sockets.
        Path(directory).chmod(0o755)
        environment = os.environ | {
            "LOCAL_SLURM_NODES": "2",
            "SLURM_CONF": f"{directory}/slurm.conf",
            "WANDB_MODE": "offline",
        }
        environment["PATH"] = f"{directory}/bin:{environment['PATH']}"
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        try:
            subprocess.run([*prefix, "ip", "link", "set", "lo", "up"], check=True)
            subprocess.run([*prefix, "ip", "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            subprocess.run(
                [*prefix, "bash", tool, "start", directory], env=environment, check=True, stdout=subprocess.DEVNULL
            )
            with start_fork_server(prefix) as forked_python:
                executable, script = (
                    shlex.quote(str(Path(sys.executable).with_name("brats"))),
                    Path(directory, "bin", "brats"),
                )
                script.parent.mkdir()
                script.write_text(BRATS_SCRIPT.format(executable=executable, forked_python=shlex.join(forked_python)))
                script.chmod(0o755)
                yield Cluster(prefix, environment)
        finally:
            subprocess.run([*prefix, "bash", tool, "stop", directory], env=environment)
            subprocess.run(["ip", "netns", "delete", namespace])


@pytest.fixture
def cluster(daemons, brats):
    brats("init").assert_success()
    return daemons


def test_two_nodes_are_signalled_requeue_and_end_with_the_uninterrupted_weights(cluster, dataset, tmp_path):
    args = ["--config", TINY, "--data.root", dataset, "--trainer.max_epochs", 4]
    staging = ["--data.stage_dir", tmp_path / "node"]
    job = cluster.submit_job("--nodes=2", NEW_INTERPRETER, "slurm/train.sbatch", *args, *staging, *WAIT_FOR_SIGNAL)
    run = RunDirectory(Path(f"runs/tiny-job{job}"))
    cluster.wait_until(run.last.exists, job)
    cluster.run_command("scancel", "--signal=USR1", job)
    assert cluster.wait_for_exit(job) == ["COMPLETED"], cluster.read_log(job)
    assert "Restarts=1" in cluster.run_command("scontrol", "show", "job", job)
    assert "Resuming" in cluster.read_log(job)
    assert "2 CPU ranks" in cluster.read_log(job)
    assert [path.name.split("-")[-1] for path in run.path.glob("wandb/offline-run-*")] == [run.read_state()["id"]] * 2

    reference_job = cluster.submit_job("--ntasks-per-node=2", "--gpus-per-node=2", "slurm/train.sbatch", *args)
    assert cluster.wait_for_exit(reference_job) == ["COMPLETED"], cluster.read_log(reference_job)
    uninterrupted = RunDirectory(Path(f"runs/tiny-job{reference_job}"))
    assert uninterrupted.read_state()["id"] != run.read_state()["id"]
    assert_same_run(run.path, uninterrupted.path)


def test_a_cancelled_job_stays_cancelled(cluster, dataset):
    job = cluster.submit_job(
        "slurm/train.sbatch", "--config", TINY, "--data.root", dataset, "--trainer.max_epochs", 10**5
    )
    cluster.wait_until(Path(f"runs/tiny-job{job}/checkpoints/last.ckpt").exists, job)
    cluster.run_command("scancel", job)
    assert cluster.wait_for_exit(job) == ["CANCELLED"]
    assert "Requeueing" not in cluster.read_log(job)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        (["--ntasks-per-node=2"], ["--trainer.devices", 4], "2 task(s) on each of 1 node(s)"),
        ([], ["--trainer.accelerator", "auto"], "The job has GPUs, but torch"),
    ],
)
def test_a_mismatch_is_an_error_not_a_hang(cluster, dataset, options, args, message):
    job = cluster.submit_job(*options, "slurm/train.sbatch", "--config", TINY, "--data.root", dataset, *args)
    assert cluster.wait_for_exit(job) == ["FAILED"]
    assert message in cluster.read_log(job)
    assert "Traceback" not in cluster.read_log(job)


def test_prepare_then_folds_as_an_array_with_a_pre_emption_then_a_pooled_report(cluster, dataset, brats):
    job = cluster.submit_job("slurm/prepare.sbatch", dataset, "--cache_dir", "cache")
    assert cluster.wait_for_exit(job) == ["COMPLETED"]
    args = ["--config", TINY, "--data.root", dataset, "--data.folds", 2, "--data.cache_dir", "cache"]
    args += ["--trainer.max_epochs", 4, *WAIT_FOR_SIGNAL]
    node = "--nodelist=127.0.0.1"
    job = cluster.submit_job("--array=0-1", node, NEW_INTERPRETER, "slurm/folds.sbatch", *args)
    cluster.wait_until(lambda: len(list(Path("runs").glob("*/checkpoints/last.ckpt"))) == 2, job)
    cluster.submit_job(node, "--partition=urgent", "--exclusive", "--wrap=true")
    assert cluster.wait_for_exit(job) == ["COMPLETED"] * 2, cluster.read_log(job)
    log = cluster.read_log(job)
    assert (log.count("Requeueing"), log.count("Resuming"), log.count("Caching")) == (2, 2, 0), log
    assert re.findall(r"^epoch +(\d+)", log, re.MULTILINE) == ["1", "2", "3", "4"] * 2
    runs = sorted(Path("runs").iterdir())
    assert all(RunDirectory(run).read_state()["finished"] for run in runs)
    assert len({row["case"] for run in runs for row in read_csv_rows(run / "scores" / "test.csv")}) == 10
    brats("report", *runs).assert_success()
    assert "n = 10 (held-out folds, 2 of 2)" in Path("report.html").read_text()
