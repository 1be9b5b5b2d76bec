"""Each epoch's speed."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from brats_lightning.training.progress import log_epoch_values


class ThroughputMonitor(Callback):
    """It must follow `TrainingProgress`, which waits for the device after an epoch's last step."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = self._end_time = time.perf_counter()
        self._patch_count = 0
        self._initial_wait_seconds = _get_wait_seconds(trainer)

    on_train_start = on_train_epoch_start  # Lightning can skip the other hook when it resumes.

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._patch_count += len(batch.labels) * trainer.world_size
        self._end_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:  # Validation doesn't count as training time.
            now = time.perf_counter()
            self._start_time, self._end_time = self._start_time + now - self._end_time, now

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._patch_count:
            duration = self._end_time - self._start_time
            wait_share = (_get_wait_seconds(trainer) - self._initial_wait_seconds) / duration
            values = {"speed/patches_per_second": self._patch_count / duration, "speed/data_wait_share": wait_share}
            log_epoch_values(pl_module, values)


def _get_wait_seconds(trainer: Trainer) -> float:
    return trainer.train_dataloader.wait_seconds  # type: ignore[union-attr]
