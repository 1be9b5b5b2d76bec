"""When a `brats fit` run stops: at a limit, or at the end of an epoch after a signal to any rank."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from brats_lightning.runtime import signals
from brats_lightning.training.progress import TrainingProgress


class StopController(TrainingProgress):
    """Enforces `max_steps` and `max_time`, which the Trainer doesn't get.

    With `max_steps`, Lightning resumes inside the finished epoch. Its Timer synchronises the ranks at every step.
    """

    def __init__(self, max_steps: int, max_seconds: float | None) -> None:
        super().__init__()
        self.max_steps, self.max_seconds = max_steps, max_seconds
        self.stop_signal = 0
        self.stopped_early = False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stopped_early": self.stopped_early}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.stopped_early = state_dict["stopped_early"]

    def read_limits(self, trainer: Trainer) -> None:
        """They are the constructor's arguments."""

    def has_ended(self, trainer: Trainer, epoch_count: int, step_count: int) -> bool:
        """Whether a checkpoint after that many epochs and steps leaves nothing to train."""
        is_out_of_time = self.max_seconds is not None and self.seconds >= self.max_seconds
        is_out_of_steps = 0 <= (trainer.max_epochs or 0) <= epoch_count or 0 <= self.max_steps <= step_count
        return self.stopped_early or is_out_of_time or is_out_of_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        signals.install_handlers(*signals.STOP_SIGNALS)  # Replaces Lightning's handler, which calls a collective.
        # Lightning's own flag is therefore never set. Its broadcast reads the device before every batch.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        super().on_train_batch_end(trainer, *args)
        if self.get_fraction(trainer) >= 1:
            _force_stop(trainer)
            trainer.check_val_every_n_epoch = 1  # The last state is always validated.

    def resolve_stop_reason(self, trainer: Trainer) -> None:
        """Call just before an epoch's checkpoint, when other callbacks have decided whether to stop."""
        is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
        self.stopped_early = is_stopping and self.get_fraction(trainer) < 1
        if is_stopping:
            self.stop_signal = 0  # Only scoring is left.
        elif self.stop_signal:
            _force_stop(trainer)

    def _synchronize_ranks(self, trainer: Trainer, flags: Sequence[bool] = ()) -> list[float]:
        signal_counts = super()._synchronize_ranks(
            trainer, [n in signals.received_signals for n in signals.STOP_SIGNALS]
        )
        self.stop_signal = next((n for n, count in zip(signals.STOP_SIGNALS, signal_counts, strict=True) if count), 0)
        return signal_counts


def _force_stop(trainer: Trainer) -> None:
    """`min_epochs` and `min_steps` hold back early stopping, but not a limit or a signal."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
