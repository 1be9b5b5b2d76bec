import gzip
import json
import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from brats_lightning.runs.directory import RunDirectory
from tests.helpers import TINY, get_forked_python, run_process, trigger_at_step
from tests.tools.read_wandb_run import read_run, records

pytestmark = pytest.mark.slow


def run_fit(dataset, run, *args, prefix=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"} | variables
    command = ["fit", "--config", TINY, "--data.root", dataset, "--run_dir", run, *args]
    return run_process(*command, prefix=prefix, env=environment, stdin=subprocess.DEVNULL)


def test_without_a_key_it_logs_offline_under_one_id_and_without_images(dataset, tmp_path):
    assert run_fit(dataset, tmp_path / "run", *trigger_at_step(1, "SIGTERM")).code == 143
    assert "wandb sync" in run_fit(dataset, tmp_path / "run").assert_success().err
    run = RunDirectory(tmp_path / "run")
    directories = sorted((run.path / "wandb").glob("offline-run-*"))
    assert [directory.name.split("-")[-1] for directory in directories] == [run.read_state()["id"]] * 2
    # With this flag, `wandb sync` continues the run's steps instead of sending them again.
    assert all(record.run.resume for record in records(next(directories[1].glob("*.wandb"))) if record.HasField("run"))
    (config, first), (_, second) = map(read_run, directories)
    assert config["model"]["learning_rate"] == 0.03
    curves = [row for row in first + second if "val/dice" in row]
    assert [row["trainer/global_step"] for row in curves] == [2, 5]
    assert {f"val/{s}_{r}" for s in ("dice", "precision", "sensitivity") for r in ("WT", "TC", "ET")} < set(curves[0])
    epochs = [row for row in first + second if "train/loss" in row]
    assert [row["trainer/global_step"] for row in epochs] == [2, 5]
    assert {"learning_rate", "speed/patches_per_second", "speed/data_wait_share"} < set(epochs[0])
    assert [row["scores/test"]["nrows"] for row in second if "scores/test" in row] == [6]
    assert not list(run.path.rglob("*.png"))


def test_overlays_and_the_artifact_when_switched_on_from_one_rank(dataset, tmp_path):
    result = run_fit(
        dataset, tmp_path / "run", "--wandb.overlays", 2, "--wandb.artifact", "true", "--trainer.devices", 2
    ).assert_success()
    assert "W&B failed" not in result.err
    (directory,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    overlays = [
        (key, value) for row in read_run(directory)[1] for key, value in row.items() if key.startswith("overlays")
    ]
    assert [key for key, _ in overlays] == ["overlays/0", "overlays/1"] * 2  # At each of two validations.
    assert all(set(value["all_masks"][0]) == {"truth", "prediction"} for _, value in overlays)
    assert b"best.ckpt" in next(directory.glob("*.wandb")).read_bytes()


def test_a_notebooks_own_run_stays_open_through_fit(dataset, tmp_path):
    program = (
        "import sys, wandb, brats_lightning; own = wandb.init(dir='own'); "
        "brats_lightning.fit(sys.argv[1], data={'root': sys.argv[2]}); own.log({'after': 1}); own.finish()"
    )
    environment = os.environ | {"WANDB_MODE": "offline"}
    run_process(
        "-c", program, TINY, dataset, prefix=get_forked_python(), cwd=tmp_path, env=environment
    ).assert_success()
    (directory,) = (tmp_path / "own" / "wandb").glob("offline-run-*")
    assert [row["after"] for row in read_run(directory)[1]] == [1]


def test_an_outage_does_not_stop_training(dataset, tmp_path):
    program = (
        "from brats_lightning import cli; from brats_lightning.training import wandb_logger; "
        "wandb_logger._INIT_TIMEOUT_SECONDS = 5; cli.main()"
    )
    prefix = [*get_forked_python(), "-c", program]
    with socket.socket() as closed:  # Ours, and bound but not listening, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run_fit(
            dataset, tmp_path / "run", prefix=prefix, WANDB_API_KEY="a" * 40, WANDB_BASE_URL=address
        ).assert_success()
    assert "logs offline" in result.err
    (directory,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    assert any("val/dice" in row for row in read_run(directory)[1])


def test_a_users_wandb_logger_gets_its_project_each_row_once_and_the_model(dataset, tmp_path):
    logger = [
        "--trainer.logger",
        "WandbLogger",
        "--trainer.logger.project",
        "mine",
        "--trainer.logger.log_model",
        "true",
    ]
    run_fit(dataset, tmp_path / "run", *logger, "--trainer.log_every_n_steps", 2).assert_success()
    (directory,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    history, path = read_run(directory)[1], next(directory.glob("*.wandb"))
    assert [row["trainer/global_step"] for row in history if "val/dice" in row] == [2, 5]
    assert [row["trainer/global_step"] for row in history if "train/loss_step" in row] == [1, 3, 5]
    assert {record.run.project for record in records(path) if record.HasField("run")} == {"mine"}
    assert b"best.ckpt" in path.read_bytes()


class FailsAfterStartup(BaseHTTPRequestHandler):
    """Answers the GraphQL calls that create a run, and fails every other request."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.endswith("/graphql"):
            return self.send_error(503)
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        # wandb-core crashes on a successful response that lacks the fields of its query.
        if not re.search("RunResumeStatus|UpsertBucket|ServerFeatures|Organization", request["query"]):
            return self.send_error(503)
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}
        bucket = {"id": "1", "name": (request.get("variables") or {}).get("name"), "project": project}
        data = {"viewer": {"id": "1", "entity": "team"}, "upsertBucket": {"bucket": bucket, "inserted": True}}
        data["model"] = project | {"bucket": None}  # There is no run to resume.
        content = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


def test_an_outage_after_startup_is_reported_with_the_command_that_uploads_the_run(dataset, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FailsAfterStartup) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"WANDB_API_KEY": "a" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        result = run_fit(
            dataset, tmp_path / "run", **variables, WANDB_FINISH_TIMEOUT="2", WANDB_HTTP_TIMEOUT="2"
        ).assert_success()
        server.shutdown()
    (directory,) = (tmp_path / "run" / "wandb").glob("run-*")
    assert f"To upload the rest: wandb sync {directory}" in result.err
    assert any("val/dice" in row for row in read_run(directory)[1])
