"""Each option of `brats fit` takes effect, or is refused with the reason."""

from pathlib import Path

import numpy as np
import pytest
import torch

from brats_lightning import Segmenter
from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.runs.directory import RunDirectory
from tests.helpers import (
    TINY,
    add_callback,
    assert_same_run,
    read_csv_rows,
    trigger_at_step,
    use_class,
    weights,
)

SGD = ["--model.optimizer", "torch.optim.SGD", "--model.optimizer.momentum", 0.99]
POLYNOMIAL = ["--model.lr_scheduler", "torch.optim.lr_scheduler.PolynomialLR", "--model.lr_scheduler.total_iters", 12]


def read_checkpoint(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--trainer.val_check_interval", 1], ["val_check_interval", "steps_per_epoch"]),
        (["--trainer.enable_checkpointing", "false"], ["enable_checkpointing", "resumed"]),
        (["--trainer.limit_test_batches", 1], ["limit_test_batches"]),
        (["--trainer.barebones", "true"], ["barebones"]),
        (["--trainer.strategy", "ddp_spawn"], ["--trainer.strategy"]),
        (["--trainer.default_root_dir", "elsewhere"], ["default_root_dir", "--run_dir"]),
        (["--seed_everything", "true"], ["seed_everything"]),
        (["--trainer.logger", "false", "--wandb.overlays", 1], ["replaces W&B"]),
        (add_callback("StochasticWeightAveraging", swa_lrs=0.01), ["EMAWeightAveraging"]),
        (add_callback("ModelCheckpoint", save_last=True), ["last.ckpt"]),
        ([*SGD, "--model.optimizer.lr", 0.1], ["lr"]),
        ([*SGD, "--model.optimizer.momentum", -1], ["--model.optimizer", "momentum"]),
        ([*POLYNOMIAL, "--model.warmup", 0.5], ["--model.warmup"]),
        (["--model.lr_scheduler", "torch.optim.lr_scheduler.ReduceLROnPlateau"], ["validation score"]),
        (["--model.network", "tests.plugins.FailsInTraining"], ["A training step failed"]),
        (["--model.network", "tests.plugins.FailsOnWholeCases"], ["only patches"]),
        (["--data.steps_per_epoch", 10**9], ["steps_per_epoch", "1,000,000"]),
        (["--ckpt_path", TINY], ["--ckpt_path", "--weights"]),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(train, tmp_path, args, words):
    train(tmp_path / "run", *args).assert_error(*words)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_help_is_short_and_starts_with_the_data(brats, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = brats("fit", "--help").assert_success().out.splitlines()
    groups = [line.split()[0].split(".")[0] for line in lines if line.startswith("  --") and "." in line.split()[0]]
    assert len(lines) < 700
    assert list(dict.fromkeys(groups)) == ["--data", "--model", "--wandb", "--trainer"]


@pytest.mark.slow
def test_optimizer_and_scheduler_arguments_apply_and_ckpt_path_resumes(train, brats, tmp_path):
    args = [*SGD, *POLYNOMIAL, "--trainer.gradient_clip_val", 12, "--trainer.max_epochs", 3]
    train(tmp_path / "uninterrupted", *args).assert_success()
    uninterrupted = RunDirectory(tmp_path / "uninterrupted")
    assert [row["learning_rate"] for row in uninterrupted.read_history()] == pytest.approx(
        [0.03 * (1 - n / 12) for n in (2, 5, 8)]
    )
    (group,) = read_checkpoint(uninterrupted.last)["optimizer_states"][0]["param_groups"]
    assert (group["momentum"], group["weight_decay"]) == (0.99, 0.01)
    assert train(tmp_path / "run", *args, *trigger_at_step(1, "SIGTERM")).code == 143
    resume = ["fit", "--ckpt_path", tmp_path / "run/checkpoints/last.ckpt", "--trainer.callbacks", "[]"]
    brats(*resume, "--model.optimizer.momentum", 0.5).assert_error("momentum was 0.99")
    brats(*resume, "--model.lr_scheduler", "null").assert_error("lr_scheduler")
    brats(*resume, "--run_dir", "other").assert_error("--run_dir")
    brats(*resume).assert_success()
    assert_same_run(tmp_path / "run", uninterrupted.path)


@pytest.mark.slow
def test_gradient_clipping_bounds_the_step(train, tmp_path):
    args = ["--model.optimizer", "torch.optim.SGD", "--model.weight_decay", 0, "--model.warmup", 0, "--model.decay", 0]
    args += ["--model.network", "tests.plugins.Pointwise", "--trainer.gradient_clip_val", 0.01, "--trainer.max_steps"]
    vectors = []
    for step_count in (1, 2):
        train(tmp_path / "run", *args, step_count).assert_success()
        vectors.append(torch.cat([weight.flatten() for weight in weights(tmp_path / "run").values()]))
    assert (vectors[1] - vectors[0]).norm() == pytest.approx(0.03 * 0.01, rel=1e-2)


@pytest.mark.slow
def test_the_averaged_weights_are_saved_scored_and_resumed(train, brats, tmp_path):
    args = [*add_callback("EMAWeightAveraging", decay=0.9), "--data.steps_per_epoch", 15, "--model.cleanup", "false"]
    train(tmp_path / "uninterrupted", *args).assert_success()
    run = RunDirectory(tmp_path / "uninterrupted")
    scored = np.mean([float(row["dice"]) for row in read_csv_rows(run.get_scores_path("val"))])
    assert scored == pytest.approx(max(row["val/dice"] for row in run.read_history()), abs=1e-6)
    raw = read_checkpoint(run.last)["current_model_state"]
    assert not torch.equal(raw["network.head.weight"], weights(run.path, "best")["network.head.weight"])
    assert train(tmp_path / "run", *trigger_at_step(1, "SIGTERM"), *args).code == 143
    train(tmp_path / "run", *args).assert_success()
    assert_same_run(tmp_path / "run", run.path)


@pytest.mark.slow
def test_stock_callbacks_work_and_every_checkpoint_holds_the_same_cleanup(train, tmp_path):
    args = [*add_callback("LearningRateMonitor"), *add_callback("RichProgressBar"), "--trainer.max_epochs", 4]
    args += ["--trainer.log_every_n_steps", 1]
    train(
        tmp_path / "run", *args, *add_callback("ModelCheckpoint", monitor="train/loss", save_top_k=3)
    ).assert_success()
    run = RunDirectory(tmp_path / "run")
    assert len({row["lr-AdamW"] for row in run.read_history()}) == 4
    assert [Segmenter(path).postprocessing for path in run.best.parent.iterdir()] == [PostProcessing()] * 5
    (state,) = (state for key, state in read_checkpoint(run.last)["callbacks"].items() if "ModelCheckpoint" in key)
    lowest = sorted(row["train/loss"] for row in run.read_history())[:3]
    assert sorted(map(float, state["best_k_models"].values())) == pytest.approx(lowest)


def test_a_users_logger_gets_the_loss_every_n_steps(train, tmp_path):
    logger = use_class("--trainer.logger", "CSVLogger", save_dir=str(tmp_path / "logs"))
    train(tmp_path / "run", *logger, "--trainer.log_every_n_steps", 2).assert_success()
    rows = read_csv_rows(next(tmp_path.glob("logs/**/metrics.csv")))
    assert [row["step"] for row in rows if row["train/loss_step"]] == ["1", "3", "5"]
    assert [row["step"] for row in rows if row["val/dice"]] == ["2", "5"]
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == 2


def test_the_profile_is_written_under_default_root_dir(brats, dataset):
    args = ["--trainer.profiler", "simple", "--trainer.default_root_dir", "elsewhere"]
    assert "The profile is in" in brats("fit", "--config", TINY, "--data.root", dataset, *args).assert_success().err
    (profile,) = Path("elsewhere").glob("tiny-*/fit-profile.txt")
    assert "training_step" in profile.read_text()


def test_overfit_batches_repeats_the_same_batches(train, tmp_path):
    recorder = add_callback("tests.plugins.RecordBatches", directory=str(tmp_path))
    train(tmp_path / "run", *recorder, "--trainer.overfit_batches", 2).assert_success()
    images = [image for _, image, _ in torch.load(tmp_path / "rank0.pt")[0]]
    torch.testing.assert_close(images[:2], images[2:])


@pytest.mark.slow
def test_min_epochs_delays_early_stopping_but_not_a_signal(train, tmp_path):
    args = ["--trainer.max_epochs", 9, "--trainer.min_epochs", 4]
    stop_early = add_callback("EarlyStopping", monitor="val/dice", min_delta=9, patience=1)
    assert train(tmp_path / "run", *args, *trigger_at_step(7, "SIGTERM"), *stop_early).code == 143
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == 3
    train(tmp_path / "run", *args, *stop_early).assert_success()
    assert len(read_csv_rows(tmp_path / "run" / "metrics.csv")) == 4


@pytest.mark.slow
def test_a_sampler_is_configured_and_defines_the_run(train, tmp_path):
    args = ["--data.sampler", "torchio.LabelSampler", "--data.sampler.label_probabilities", "{0: 1, 3: 2}"]
    train(tmp_path / "run", *args).assert_success()
    train(tmp_path / "run", "--trainer.max_epochs", 3).assert_error("data.sampler")
    train(tmp_path / "run", *args, "--trainer.max_epochs", 3).assert_success()
    train(tmp_path / "grid", "--data.sampler", "torchio.GridSampler").assert_success()


@pytest.mark.slow
def test_each_trial_of_a_sweep_in_one_job_has_its_own_run(brats, dataset, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "agent", "WANDB_SWEEP_ID": "sweep"}.items():
        monkeypatch.setenv(name, value)
    for trial in ("first", "second"):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        brats("fit", "--config", TINY, "--data.root", dataset).assert_success()
    assert sorted(path.name for path in Path("runs").iterdir()) == ["tiny-trial-first", "tiny-trial-second"]


def test_fit_restores_torchs_global_flags(train, tmp_path):
    train(tmp_path / "run", "--trainer.benchmark", "true", "--trainer.deterministic", "warn").assert_success()
    assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


DYNUNET = {"spatial_dims": 3, "kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3}


@pytest.mark.parametrize(
    ("name", "init_args", "windows"),
    [
        ("DynUNet", DYNUNET | {"filters": [8] * 4, "deep_supervision": True, "deep_supr_num": 2}, ([16] * 3, 16)),
        ("SegResNetDS", {"init_filters": 8, "blocks_down": [1, 1, 1], "dsdepth": 2}, (256, 16)),
        ("SegResNetDS", {"init_filters": 2, "blocks_down": [1] * 6, "dsdepth": 1}, (256, 32)),
        ("SwinUNETR", {"feature_size": 12, "depths": [1] * 4, "spatial_dims": 2}, ([1, 64, 64], 64)),
    ],
)
@pytest.mark.slow
def test_monais_networks_train_and_get_suitable_windows(train, tmp_path, name, init_args, windows):
    patch_size = {16: "[16,16,16]", 32: "[32,32,32]", 64: "[64,64]"}[windows[1]]
    network = use_class("--model.network", f"monai.networks.nets.{name}", **init_args)
    train(tmp_path / "run", *network, "--data.patch_size", patch_size, "--model.learning_rate", 0.01).assert_success()
    run = RunDirectory(tmp_path / "run")
    stored = Segmenter(run.best).members[0].windows
    assert (np.asarray(stored.size).tolist(), stored.multiple) == windows
    first, last = run.read_history()
    assert last["train/loss"] < first["train/loss"]


def test_a_network_of_fixed_size_gets_windows_of_that_size(train, tmp_path):
    train(
        tmp_path / "run", "--model.network", "tests.plugins.FixedSize", "--data.patch_size", "[8,12,40]"
    ).assert_success()
    assert Segmenter(tmp_path / "run/checkpoints/best.ckpt").members[0].windows.size == (8, 12, 40)


def test_a_checkpoint_builds_only_modules(trained, brats, dataset, tmp_path):
    (tmp_path / "notes.txt").write_text("kept")
    handler = {"class_path": "logging.FileHandler", "init_args": {"filename": str(tmp_path / "notes.txt"), "mode": "w"}}
    checkpoint = read_checkpoint(trained.best)
    checkpoint["brats"]["network"] = {"class_path": "torch.nn.Identity", "dict_kwargs": {"argument": handler}}
    torch.save(checkpoint, "edited.ckpt")
    brats("predict", "--ckpt_path", "edited.ckpt", "--data.root", dataset, "--output", "out").assert_error(
        "not an nn.Module"
    )
    assert (tmp_path / "notes.txt").read_text() == "kept"
