"""One `brats fit` run: lock its directory, resume or start, train, and score."""

import shlex
import signal
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from brats_lightning.datasets.patients import PatientFingerprint
from brats_lightning.inference.loading import check_same_channels, load_weights, warn_if_unfinished
from brats_lightning.runs.checkpoint import METADATA_KEY, get_seen_patients, read_checkpoint
from brats_lightning.runs.config import find_defining_changes
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime import cluster
from brats_lightning.training.checkpointing import EpochCheckpoint
from brats_lightning.training.data.datamodule import BratsDataModule
from brats_lightning.training.finishing import finish_run
from brats_lightning.training.module import SegmentationModule
from brats_lightning.training.wandb_logger import RunWandbLogger
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import BratsError, RunStopped
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count

_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Set --model.network.checkpointing true, or lower --data.batch_size or "
    "--data.patch_size. If it happened in validation, lower --model.windows.size."
)


@dataclass
class Runner:
    """Trains what `FitCLI` has built.

    Attributes:
        settings: The plain form of the other fields, as `config.yaml` stores it.
        stored_settings: Those of the run that the directory holds, in the same form.
        revision: The directory's, from before `stored_settings` were read.
        weights: The checkpoint to fine-tune.
    """

    run: RunDirectory
    settings: dict[str, Any]
    stored_settings: dict[str, Any] | None
    revision: list[Any]
    model: SegmentationModule
    data: BratsDataModule
    trainer: Trainer
    weights: Path | None = None

    def fit(self) -> RunDirectory:
        trainer, is_global_zero = self.trainer, get_process_rank() == 0
        epoch_checkpoint = next(c for c in trainer.checkpoint_callbacks if isinstance(c, EpochCheckpoint))
        stop_controller = epoch_checkpoint.stop_controller
        self.run.check_is_usable()
        resumed = self._read_last_checkpoint()
        inherited = resumed[METADATA_KEY]["inherited"] if resumed else self._load_starting_weights()
        self.data.stored_split = self.run.split if resumed else None
        self.data.load(inherited, outputs={"--run_dir": self.run.path})
        if resumed:
            stop_controller.load_state_dict(resumed["callbacks"][stop_controller.state_key])
        has_ended = bool(resumed and stop_controller.has_ended(trainer, resumed["epoch"] + 1, resumed["global_step"]))
        if has_ended and self.run.read_state()["finished"]:
            raise BratsError(f"The run in {self.run.path} has finished. Choose another --run_dir, or a longer run.")

        with ExitStack() as stack:
            if is_global_zero:
                stack.enter_context(self.run.lock())
                # Caching can take long, and all that was decided above holds only if no other job has written since.
                if self.run.get_revision() != self.revision:
                    raise BratsError(f"Another job wrote to {self.run.path} while this one was starting.")
                self.run.start(self.settings, self.data.get_split_rows(), self._describe_hardware())
                self._log_start(bool(resumed))
                self._start_loggers(stack)
            try:
                if not has_ended:
                    self._train(bool(resumed))
                elif not trainer.is_global_zero:
                    return self.run  # With nothing to train the ranks never connect, and rank 0 scores alone.
                if not stop_controller.stop_signal:
                    finish_run(epoch_checkpoint.run, trainer, self.model, self.data)
            except KeyboardInterrupt:
                raise RunStopped(f"Interrupted. {self._describe_resuming()}", signal.SIGINT) from None
            except torch.OutOfMemoryError:
                raise BratsError(_OUT_OF_MEMORY) from None
        if stop_signal := stop_controller.stop_signal:
            if is_global_zero and cluster.requeue_job(stop_signal):
                raise RunStopped("Stopped at the end of an epoch. The job will go on from there.", 0)
            message = f"Stopped at the end of an epoch. {self._describe_resuming()}"
            raise RunStopped(message, stop_signal if is_global_zero else 0)
        return epoch_checkpoint.run

    def _train(self, should_resume: bool) -> None:
        trainer, profiler = self.trainer, self.trainer.profiler  # type: ignore[attr-defined]
        if is_profiling := not isinstance(profiler, PassThroughProfiler):
            profiler.filename = profiler.filename or "profile"  # Without a file, its report goes to a silenced log.
        try:
            trainer.fit(self.model, self.data, ckpt_path=self.run.last if should_resume else None, weights_only=True)
        except SystemExit:
            if trainer.interrupted:  # Lightning turns Ctrl-C into an exit.
                raise KeyboardInterrupt from None
            raise
        except BaseException as error:
            if trainer.strategy.launcher:  # The ranks that it started would wait for this one for ever.
                trainer.strategy.launcher.kill(signal.SIGKILL)
            if isinstance(error, MisconfigurationException | ValueError) and _is_raised_by_lightning(error):
                raise create_options_error(error) from None
            raise
        if is_profiling:
            logger.info(f"The profile is in {Path(profiler.dirpath, f'fit-{profiler.filename}*.txt')}")

    def _start_loggers(self, stack: ExitStack) -> None:
        for run_logger in self.trainer.loggers:
            if isinstance(run_logger, RunWandbLogger):
                run_logger.start(self.run, self.settings)
                stack.push(
                    lambda error_type, *_, finish=run_logger.finish: finish(error_type not in (None, RunStopped))
                )

    def _read_last_checkpoint(self) -> dict[str, Any] | None:
        """The last checkpoint, if there is one and these settings continue it."""
        if self.stored_settings and (changes := find_defining_changes(self.stored_settings, self.settings)):
            raise BratsError(
                f"{self.run.path} holds a run with other settings: {'; '.join(changes)}. Choose another --run_dir."
            )
        if self.stored_settings and self.run.last.exists():
            return read_checkpoint(self.run.last)
        if self.run.read_state()["finished"]:
            raise BratsError(f"The run in {self.run.path} has finished. Choose another --run_dir.")
        # A kill can leave the first epoch's row without last.ckpt, but no later one.
        if get_process_rank() == 0 and len(self.run.read_history()) > 1:
            raise BratsError(f"{self.run.last} is missing, so the run can't be resumed. Choose another --run_dir.")
        return None

    def _load_starting_weights(self) -> list[PatientFingerprint]:
        """For fine-tuning. Returns the patients that those weights have seen."""
        if self.weights is None:
            return []
        checkpoint = read_checkpoint(self.weights)
        warn_if_unfinished(self.weights, checkpoint)
        check_same_channels(checkpoint[METADATA_KEY], self.data.task, self.data.preprocessing, str(self.weights))
        load_weights(self.model.network, checkpoint, self.weights)
        return get_seen_patients(checkpoint[METADATA_KEY])

    def _log_start(self, is_resuming: bool) -> None:
        network, task = self.model.network, self.data.task
        sizes = ", ".join(f"{len(entries)} {name}" for name, entries in self.data.subsets.items())
        weight_count = sum(weight.numel() for weight in network.parameters())
        logger.info(f"{'Resuming' if is_resuming else 'Starting'} {self.run.path}. Cases: {sizes}.")
        logger.info(f"Classes: {', '.join(task.classes)}. Regions: {', '.join(task.region_names)}.")
        logger.info(f"{type(network).__name__}, {weight_count / 1e6:.2f} M weights, on {self._describe_hardware()}.")

    def _describe_hardware(self) -> str:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        return f"{format_count(trainer.world_size, 'GPU' if name else 'CPU rank')}{name}, {trainer.precision}"

    def _describe_resuming(self) -> str:
        return f"To resume:\n  brats fit --run_dir {shlex.quote(str(self.run.path))}"


def create_options_error(error: Exception) -> BratsError:
    return BratsError(f"The --trainer options are invalid: {error}")


def _is_raised_by_lightning(error: BaseException) -> bool:
    """An error in the user's own code keeps its traceback."""
    return "lightning" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts
