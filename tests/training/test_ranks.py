import numpy as np
import pytest
import torch

from brats_lightning.runs.directory import RunDirectory
from tests.helpers import (
    TINY,
    add_callback,
    get_forked_brats,
    get_forked_python,
    read_csv_rows,
    run_process,
    trigger_at_step,
)

pytestmark = pytest.mark.slow
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29517"]


@pytest.mark.parametrize("validation_count", [3, 1])
def test_two_ranks_see_different_patches_and_give_one_ranks_scores(dataset, tmp_path, brats, validation_count):
    recorder = add_callback("tests.plugins.RecordBatches", directory=tmp_path)
    args = [
        "fit",
        "--config",
        TINY,
        "--data.root",
        dataset,
        "--data.steps_per_epoch",
        20,
        *recorder,
    ]
    args += ["--data.shares", f"[{9 - validation_count},{validation_count},1]"]
    if validation_count == 3:
        result = run_process(*args, "--trainer.devices", 2).assert_success()
        assert "Warning" not in result.err
    else:
        run_process(
            *args, prefix=[*get_forked_python(), *TORCHRUN, "--no-python", *get_forked_brats()]
        ).assert_success()
    (run,) = map(RunDirectory, (tmp_path / "cwd" / "runs").iterdir())

    (first, first_weights), (second, second_weights) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert len(first) == len(second) == 40
    assert len({batch.numpy().tobytes() for _, batch, _ in first + second}) == 80
    for epoch in (0, 1):
        cases = [
            {case for batch_epoch, _, indices in batches if batch_epoch == epoch for case in indices}
            for batches in (first, second)
        ]
        assert not cases[0] & cases[1]
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)

    validate = ["validate", "--ckpt_path", run.best, "--trainer.precision", 32, "--output"]
    brats(*validate, "one.csv").assert_success()
    run_process(*validate, "two.csv", "--trainer.devices", 2).assert_success()
    assert read_csv_rows("one.csv") == read_csv_rows("two.csv") == read_csv_rows(run.get_scores_path("val"))
    brats(*validate, "raw.csv", "--cleanup=false").assert_success()
    single_rank_dice = np.mean([float(row["dice"]) for row in read_csv_rows("raw.csv")])
    assert max(row["val/dice"] for row in run.read_history()) == pytest.approx(single_rank_dice, abs=1e-6)


@pytest.mark.parametrize(("event", "code"), [("SIGTERM", 143), ("nan", 1)])
def test_a_signal_or_failure_on_one_rank_stops_both(dataset, tmp_path, event, code):
    args = [
        "--trainer.devices",
        2,
        "--trainer.max_epochs",
        9,
        "--run_dir",
        tmp_path / "run",
        *trigger_at_step(4, event),
    ]
    result = run_process("fit", "--config", TINY, "--data.root", dataset, *args)
    assert result.code == code, result.err
    assert "Traceback" not in result.err
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == {"SIGTERM": 2, "nan": 1}[event]


def test_ranks_share_one_clock_for_max_time(dataset, tmp_path):
    recorder = add_callback("tests.plugins.RecordBatches", directory=tmp_path)
    args = ["--trainer.devices", 2, "--trainer.max_epochs", 10**6, "--trainer.max_time", "00:00:00:02"]
    args += ["--data.steps_per_epoch", 50, *recorder, "--run_dir", tmp_path / "run"]
    run_process("fit", "--config", TINY, "--data.root", dataset, *args).assert_success()
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank{rank}.pt")[1] for rank in (0, 1)), rtol=0, atol=0)
