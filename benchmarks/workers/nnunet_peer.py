"""nnU-Net's own loader and network. This runs in nnU-Net's environment."""

import json
import os
import shutil
from pathlib import Path

import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from benchmarks.workers.timing import print_rate

PATCH_SIZE = (128, 128, 128)


def _read_plans(directory: str) -> PlansManager:
    return PlansManager(str(Path(directory, "nnUNetPlans.json")))


def measure_patch_rate(directory: str, mode: str, worker_count: str) -> None:
    """Only the transforms of `Augmentation`, at its probabilities and interpolation, and no enlarged first crop."""
    nearest = {"mode_image": "nearest", "mode_seg": "nearest"}
    spatial = SpatialTransform(
        PATCH_SIZE, 0, False, p_rotation=1, rotation=(-0.44, 0.44), p_scaling=1, scaling=(0.8, 1.25), **nearest
    )
    equivalent_transforms = [
        MirrorTransform((0, 1, 2)),
        RandomTransform(spatial, 0.3),
        RandomTransform(GammaTransform((0.7, 1.5), 0, False, 1, 0), 0.2),
        MultiplicativeBrightnessTransform((0.85, 1.15), False),
        RandomTransform(GaussianNoiseTransform((0, 0.1), 1, True), 0.1),
    ]
    labels = _read_plans(directory).get_label_manager(json.loads(Path(directory, "dataset.json").read_text()))
    dataset = nnUNetDatasetBlosc2(str(Path(directory, "nnUNetPlans_3d_fullres")))
    transforms = ComposeTransforms(equivalent_transforms) if mode == "augmented" else None
    loader = nnUNetDataLoader(dataset, 2, PATCH_SIZE, PATCH_SIZE, labels, 0.5, transforms=transforms)
    if int(worker_count):
        loader = NonDetMultiThreadedAugmenter(loader, None, int(worker_count), num_cached=6, wait_time=0.002)
    print_rate((len(batch["data"]) for batch in loader), warmup_steps=10)


def write_untrained_model(directory: str, output: str) -> None:
    """A model directory for the planned network. Its speed doesn't depend on its weights."""
    plans = _read_plans(directory)
    network = nnUNetTrainer.build_network_architecture(plans, plans.get_configuration("3d_fullres"), 4, 3, False)
    Path(output, "fold_0").mkdir(parents=True)
    shutil.copy(Path(directory, "dataset.json"), output)
    shutil.copy(Path(directory, "nnUNetPlans.json"), Path(output, "plans.json"))
    checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_fullres"}}
    torch.save(checkpoint | {"network_weights": network.state_dict()}, Path(output, "fold_0", "checkpoint_final.pth"))


def measure_training(dataset: str, seconds: str) -> None:
    """The steps of `nnUNetv2_train` with its defaults: its planned network, compiled, and its own augmentation."""
    from nnunetv2.run.run_training import get_trainer_from_args

    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(dataset, "3d_fullres", "all")
    trainer.on_train_start()
    trainer.on_train_epoch_start()

    def run_step(batch: dict) -> int:
        trainer.train_step(batch)  # It reads the loss, which synchronises the device.
        return len(batch["data"])

    # The warm-up empties the queue that the workers filled during compilation.
    print_rate(map(run_step, iter(trainer.dataloader_train.__next__, None)), float(seconds), warmup_steps=15)
