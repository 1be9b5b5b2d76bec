"""How far training has come, agreed between ranks. It drives the schedule and seeds each epoch."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from brats_lightning.training.schedule import WarmupDecayLR
from brats_lightning.utils.errors import BratsError


def log_epoch_values(module: LightningModule, values: dict[str, float], **options: Any) -> None:
    """Log values that need no averaging between ranks. Unlike a mean, their maximum is exact."""
    module.log_dict(values, sync_dist=True, reduce_fx="max", batch_size=1, **options)


class TrainingProgress(Callback):
    """Reads the device only on logging steps and at an epoch's end."""

    def __init__(self) -> None:
        self.max_steps = -1
        self.max_seconds: float | None = None
        self.seconds = 0.0
        self.mean_loss = math.nan
        self._epoch_position = 0.0
        self._seeded_epoch = -1

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]

    def read_limits(self, trainer: Trainer) -> None:
        self.max_steps = trainer.max_steps
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
                self.max_seconds = remaining + timer.time_elapsed()

    def has_limit(self, trainer: Trainer) -> bool:
        return self.max_steps > 0 or self.max_seconds is not None or trainer.max_epochs != -1

    def get_fraction(self, trainer: Trainer) -> float:
        """From 0 to 1, over whichever of epochs, steps and time ends training first."""
        return max(
            self.seconds / self.max_seconds if self.max_seconds else 0.0,
            trainer.global_step / self.max_steps,
            self._epoch_position / (trainer.max_epochs or -1),
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock_origin = time.monotonic() - self.seconds
        self._seeded_epoch = -1
        self._synchronized_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch != self._seeded_epoch:  # Lightning can skip `on_train_epoch_start` when it resumes.
            self._start_epoch(trainer, pl_module, batch_idx)
        self._learning_rate = trainer.optimizers[0].param_groups[0]["lr"]
        self._epoch_position = trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._loss_sum.add_(outputs["loss"], alpha=trainer.accumulate_grad_batches)
        self._batch_count += 1
        if trainer.world_size == 1:
            self.seconds = time.monotonic() - self._clock_origin
        interval, step = trainer.log_every_n_steps, trainer.global_step  # type: ignore[attr-defined]
        is_logging_step = interval > 0 and step % interval == 0 and step != self._synchronized_step
        if is_logging_step or trainer.is_last_batch or self.get_fraction(trainer) >= 1:
            self._synchronize_ranks(trainer)
            loss = outputs["loss"] * trainer.accumulate_grad_batches
            pl_module.log_dict({"train/loss_step": loss, "learning_rate": self._learning_rate}, batch_size=1)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and math.isfinite(self.mean_loss):  # For a ModelCheckpoint that runs now.
            log_epoch_values(pl_module, {"train/loss": self.mean_loss}, logger=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch != self._seeded_epoch:  # Lightning replays the end of an epoch when it resumes.
            return
        seconds_at_last_step = self.seconds
        self._synchronize_ranks(trainer)
        if self.max_seconds and seconds_at_last_step < self.max_seconds <= self.seconds:
            self.seconds = seconds_at_last_step  # A limit that passed during validation ends the next epoch.
        values = {"seconds": self.seconds, "learning_rate": self._learning_rate, "train/loss": self.mean_loss}
        log_epoch_values(pl_module, values)

    def _start_epoch(self, trainer: Trainer, pl_module: Any, batch_idx: int) -> None:
        is_first_epoch, self._seeded_epoch = self._seeded_epoch < 0, trainer.current_epoch
        self._loss_sum, self._batch_count = torch.zeros((), device=pl_module.device), 0
        entropy = [trainer.datamodule.seed, trainer.current_epoch, trainer.global_rank, 3]  # type: ignore[attr-defined]
        torch.manual_seed(np.random.default_rng(entropy).integers(2**62))
        self._epoch_position = trainer.current_epoch + batch_idx / trainer.num_training_batches
        for config in trainer.lr_scheduler_configs if is_first_epoch else ():
            if isinstance(config.scheduler, WarmupDecayLR):  # A resumed run may have another length.
                config.scheduler.apply_learning_rates()

    def _synchronize_ranks(self, trainer: Trainer, flags: Sequence[bool] = ()) -> list[float]:
        """Agree on rank 0's clock and the mean loss. Returns how many ranks have set each of `flags`."""
        clock = time.monotonic() - self._clock_origin if trainer.is_global_zero else 0.0
        local_values = [clock, self._loss_sum.item(), *flags]
        tensor = torch.tensor(local_values, dtype=torch.float64, device=self._loss_sum.device)
        self.seconds, loss_sum, *flag_counts = trainer.strategy.reduce(tensor, reduce_op="sum").tolist()
        self.mean_loss = loss_sum / self._batch_count / trainer.world_size
        self._synchronized_step = trainer.global_step
        if not math.isfinite(loss_sum):
            raise BratsError(
                f"The loss became NaN or infinite by step {trainer.global_step}. The earlier checkpoints are "
                "unchanged. Start a new run with a lower --model.learning_rate, or with --trainer.precision 32."
            )
        return flag_counts
