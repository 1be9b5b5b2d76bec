"""One progress bar for the whole run. It shows no loss, which would read the device at every step."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from brats_lightning.training.progress import TrainingProgress
from brats_lightning.utils.console import create_progress_bar


class RunProgressBar(Callback):
    def __init__(self, progress: TrainingProgress) -> None:
        self.progress = progress
        self.bar = create_progress_bar()
        self.task = self.bar.add_task("Training", total=1)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(self.task, completed=self.progress.get_fraction(trainer), description="Training")

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar.update(self.task, description="Validating")

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar.stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.bar.stop()
