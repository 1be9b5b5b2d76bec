"""Batches as the network gets them, without a Trainer."""

import torch
from lightning.pytorch.utilities import move_data_to_device

from brats_lightning import BratsDataModule
from brats_lightning.training.data.augmentation import Augmentation

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
NO_TRANSFORMS = {"flip": 0, "affine": 0, "intensity": 0, "gamma": 0, "noise": 0}


def create_loader(dataset, augmentation=None, device="cpu", **options):
    data = BratsDataModule(dataset, **{"steps_per_epoch": 20, "patch_size": (8, 10, 12), **options})
    data.seed, data.augmentation = 0, augmentation or Augmentation(**NO_TRANSFORMS)
    data.load()
    loader = data.train_dataloader()
    loader.device = torch.device(device, 0 if device == "cuda" else None)
    return data, loader


def iter_built_batches(dataset, augmentation=None, device="cpu", should_compile=False, **options):
    """Two epochs."""
    data, loader = create_loader(dataset, augmentation, device, **options)
    for epoch in range(2):
        loader.get_position = lambda epoch=epoch: (epoch, 0)
        for source in loader:
            yield data.batch_builder.build(move_data_to_device(source, loader.device), should_compile)
