"""From the `--trainer` options of `brats fit` to the Trainer's arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, StochasticWeightAveraging, Timer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime import cluster
from brats_lightning.runtime.devices import choose_precision
from brats_lightning.training.checkpointing import AtomicCheckpointIO, EpochCheckpoint
from brats_lightning.training.history_logger import HistoryLogger
from brats_lightning.training.overlays import OverlayLogger
from brats_lightning.training.progress_bar import RunProgressBar
from brats_lightning.training.stopping import StopController
from brats_lightning.training.throughput import ThroughputMonitor
from brats_lightning.training.wandb_logger import RunWandbLogger, WandbOptions
from brats_lightning.utils.errors import BratsError

# Each option's accepted values, and why no other is.
UNSUPPORTED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "val_check_interval": (
        (None, 1.0),
        "validation and checkpoints follow epochs. Lower --data.steps_per_epoch instead",
    ),
    "enable_checkpointing": ((None, True), "a run is scored from its best checkpoint and resumed from its last"),
    "limit_test_batches": ((None, 1.0), "the final scores cover every test case. Lower its share in --data.shares"),
    "limit_predict_batches": ((None, 1.0), "fit doesn't predict"),
    "barebones": ((False,), "a run needs its checkpoints and its log"),
    "model_registry": ((None,), "checkpoints stay in the run directory. --wandb.artifact true uploads the best"),
    "use_distributed_sampler": ((True,), "the data module always divides the cases among the ranks"),
    "inference_mode": ((True,), "it doesn't apply to fit"),
}
_UNSUPPORTED_CALLBACKS = {
    StochasticWeightAveraging: "its average exists only after the last validation, so it could never be the best "
    "checkpoint. Use EMAWeightAveraging or WeightAveraging",
    Timer: "use --trainer.max_time, which the schedule follows",
}


def resolve_trainer_options(
    given: dict[str, Any], run: RunDirectory, wandb: WandbOptions, has_thin_convolution: bool
) -> dict[str, Any]:
    options = dict(given)
    _require_supported(options)
    if options["fast_dev_run"]:
        step_count = int(options["fast_dev_run"])
        options |= {"fast_dev_run": False, "max_steps": step_count, "limit_val_batches": step_count}
    if options["max_epochs"] in (None, -1) and options["max_steps"] == -1 and options["max_time"] is None:
        raise BratsError("One of --trainer.max_epochs, max_steps or max_time is required.")
    if 0 in (options["max_epochs"], options["limit_train_batches"]) or not (
        options["max_steps"] > 0 or options["max_steps"] == -1
    ):
        raise BratsError("--trainer.max_epochs, max_steps and limit_train_batches must be positive.")

    device_options = cluster.DeviceConfig(options["accelerator"], options["devices"], options["num_nodes"]).resolve()
    is_cuda = device_options["accelerator"] == "cuda"
    precision = choose_precision(device_options["accelerator"], options["precision"])
    if has_thin_convolution and not is_cuda and options["precision"] is None:
        precision = "32-true"

    stop_controller = StopController(options["max_steps"], _parse_max_time(options["max_time"]))
    history, loggers = HistoryLogger(run), _resolve_loggers(options["logger"], wandb)
    callbacks = _to_list(options["callbacks"])
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint):
            _configure_model_checkpoint(callback, run)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options["enable_progress_bar"] is not False and not has_own_bar:
        callbacks.append(RunProgressBar(stop_controller))
    if wandb.overlays and any(isinstance(logger, WandbLogger) for logger in loggers):
        callbacks.append(OverlayLogger(wandb.overlays))
    return options | {
        **device_options,
        "precision": precision,
        "callbacks": [stop_controller, ThroughputMonitor(), *callbacks, EpochCheckpoint(run, stop_controller, history)],
        "logger": [*loggers, history],
        "plugins": [cluster.create_lightning_environment(), AtomicCheckpointIO(), *_to_list(options["plugins"])],
        "sync_batchnorm": options["sync_batchnorm"]
        and is_cuda
        and (device_options["devices"], device_options["num_nodes"]) != (1, 1),
        "benchmark": is_cuda and not options["deterministic"] if options["benchmark"] is None else options["benchmark"],
        "max_epochs": options["max_epochs"] or -1,
        "max_steps": -1,
        "max_time": None,
        "default_root_dir": run.path,
        "enable_progress_bar": has_own_bar and options["enable_progress_bar"] is not False,
        "use_distributed_sampler": False,
    }


def require_supported_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if not (
        isinstance(strategy, SingleDeviceStrategy)
        or (isinstance(strategy, DDPStrategy) and strategy._start_method == "popen")
    ):
        raise BratsError("--trainer.strategy must be auto or a ddp strategy that neither spawns nor forks.")


def _require_supported(options: dict[str, Any]) -> None:
    for name, (accepted, reason) in UNSUPPORTED_OPTIONS.items():
        # To Lightning, 1 is a count and 1.0 a fraction.
        if repr(options[name]) not in map(repr, accepted):
            raise BratsError(f"--trainer.{name} {options[name]} is not supported: {reason}.")
    for callback in _to_list(options["callbacks"]):
        for callback_class, reason in _UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, callback_class):
                raise BratsError(f"The callback {callback_class.__name__} is not supported: {reason}.")


def _resolve_loggers(given: Any, wandb: WandbOptions) -> list[Logger]:
    if given is None or given is True:
        return [] if wandb.resolve_mode() == "disabled" else [RunWandbLogger(wandb)]
    loggers = _to_list(given)
    uses_wandb_options = wandb.project or wandb.entity or wandb.overlays or wandb.artifact
    if (uses_wandb_options or wandb.mode in ("online", "offline")) and not any(
        isinstance(x, RunWandbLogger) for x in loggers
    ):
        raise BratsError(
            "--trainer.logger replaces W&B, so the --wandb options would have no effect. Remove one of them."
        )
    return loggers


def _configure_model_checkpoint(callback: ModelCheckpoint, run: RunDirectory) -> None:
    callback.dirpath = callback.dirpath or str(run.best.parent.absolute())
    is_in_run_directory = Path(callback.dirpath).resolve() == run.best.parent.resolve()
    if is_in_run_directory and (callback.save_last or callback.filename in (run.best.stem, run.last.stem)):
        raise BratsError(
            "A run writes best.ckpt and last.ckpt itself. Give ModelCheckpoint another filename or dirpath."
        )


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] if value else []


def _parse_max_time(max_time: Any) -> float | None:
    try:
        seconds = Timer(max_time).time_remaining()
    except MisconfigurationException, TypeError:
        raise BratsError(
            f"--trainer.max_time must look like DD:HH:MM:SS, such as 00:08:00:00, got {max_time}."
        ) from None
    if seconds is not None and seconds <= 0:
        raise BratsError(f"--trainer.max_time must be positive, got {max_time}.")
    return seconds
