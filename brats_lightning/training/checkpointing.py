"""At each epoch's end, write its row and checkpoints, in an order that stays consistent after a kill at any moment."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from brats_lightning.runs.checkpoint import write_checkpoint
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.training.history_logger import HistoryLogger
from brats_lightning.training.stopping import StopController
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the temporary directory first, and moving from there is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)


class EpochCheckpoint(Checkpoint):
    """As a `Checkpoint`, it runs after every other callback, and so stores their final state."""

    def __init__(self, run: RunDirectory, stop_controller: StopController, history: HistoryLogger) -> None:
        self.run, self.stop_controller, self.history = run, stop_controller, history
        self.best_dice = -1.0

    def state_dict(self) -> dict[str, Any]:
        return {"best_dice": self.best_dice}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_dice = state_dict["best_dice"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = RunDirectory(trainer.strategy.broadcast(self.run.path))  # Its default name holds rank 0's time.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.history.load_rows(trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and (dice := float(trainer.callback_metrics["val/dice"])) > self.best_dice:
            self.best_dice = dice
            trainer.save_checkpoint(self.run.best, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop_controller.resolve_stop_reason(trainer)
        if not torch.stack([weight.isfinite().all() for weight in pl_module.parameters()]).all():
            raise BratsError("The weights became NaN. The earlier checkpoints are unchanged.")
        # Lightning passes an epoch's own values to the loggers only after this hook.
        values = {name: float(value) for name, value in trainer.callback_metrics.items() if not name.startswith("val/")}
        row = self.history.write_row(trainer.current_epoch, trainer.global_step, values)
        if self.best_dice < 0:  # Nothing has been validated yet.
            trainer.save_checkpoint(self.run.best, weights_only=True)
        trainer.save_checkpoint(self.run.last, weights_only=False)
        validation = f"  val Dice {row['val/dice']:.4f} (best {self.best_dice:.4f})" if "val/dice" in row else ""
        logger.info(
            f"epoch {trainer.current_epoch + 1:>3}  step {trainer.global_step:>6}  loss {row['train/loss']:.4f}"
            f"{validation}  {row['speed/patches_per_second']:.1f} patches/s"
        )
