"""Pictures of the validation cases for W&B."""

import itertools
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from brats_lightning.datasets.labels import PARTIAL
from brats_lightning.imaging.planes import Planes
from brats_lightning.inference.pipeline import gather_lists
from brats_lightning.task import BACKGROUND_CLASS, IGNORE


class OverlayLogger(Callback):
    """At each validation, logs an axial slice of the first `case_count` cases, with truth and prediction."""

    def __init__(self, case_count: int = 3) -> None:
        self.case_count = case_count
        self._overlays: list[tuple[Any, ...]] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if outputs is None or batch.index >= self.case_count or trainer.sanity_checking:
            return
        volume, prediction = batch.volume, outputs["prediction"]
        metadata, labels = volume.metadata, prediction.to_volume_labels(prediction.raw_labels)
        scan = list(volume.get_scans().values())[-1]
        target = volume.labels % PARTIAL * (volume.labels != IGNORE)
        planes = Planes(scan, target != 0, (1, 1, 1))
        masks = {"truth": planes.extract(target)[0], "prediction": planes.extract(labels)[0]}
        self._class_labels = dict(enumerate([BACKGROUND_CLASS, *prediction.task.classes]))
        self._overlays.append((batch.index, metadata.case.id, planes.render_scan(scan)[0], masks))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        overlays, self._overlays = gather_lists(self._overlays), []
        loggers = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero]
        step = max(trainer.global_step - 1, 0)  # Lightning logs a step's curves under its index.
        # One key a case, because W&B needs the images under a key to have one size.
        for logger, (index, case_id, image, masks) in itertools.product(loggers, overlays):
            layers = {name: {"mask_data": mask, "class_labels": self._class_labels} for name, mask in masks.items()}
            logger.log_image(f"overlays/{index}", [image], step, caption=[case_id], masks=[layers])
