"""What only a CUDA device can show."""

import copy
import functools

import pytest
import torch
from lightning.pytorch import Trainer

from brats_lightning import BratsDataModule, SegmentationModule
from brats_lightning.losses import HybridLoss
from brats_lightning.networks import FastUNet
from brats_lightning.optimizers import Muon
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.training.data import loaders
from brats_lightning.training.data.augmentation import Augmentation
from tests.helpers import read_csv_rows
from tests.training.helpers import QUIET, iter_built_batches

pytestmark = pytest.mark.gpu
ON_GPU = ["--trainer.accelerator", "gpu", "--trainer.devices", 1, "--trainer.precision", "null"]
MUON = ["--model.optimizer", "brats_lightning.optimizers.Muon", "--model.learning_rate", 0.01]


@pytest.mark.parametrize(
    ("options", "is_compiled"),
    [
        (MUON, True),
        ([*MUON, "--trainer.strategy", "ddp", "--data.pool", "host"], True),
        ([*MUON, "--trainer.precision", "16-mixed", "--trainer.gradient_clip_val", 12], True),
        (["--trainer.precision", "16-mixed", "--model.compile", "false"], False),
        (["--trainer.accumulate_grad_batches", 2], True),
    ],
)
def test_a_gpu_learns_without_host_reads_and_scores_alike_on_the_cpu(train, brats, tmp_path, options, is_compiled):
    guard = ["--trainer.callbacks", "[tests.plugins.ForbidHostReads]", "--data.pool_size", 2]
    try:
        result = train(tmp_path / "run", *ON_GPU, *options, *guard, "--data.steps_per_epoch", 150).assert_success()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert ("Compiling" in result.err, "uncompiled" in result.err) == (is_compiled, False), result.err
    assert not torch.backends.cudnn.benchmark
    run = RunDirectory(tmp_path / "run")
    assert run.read_history()[-1]["val/dice"] > 0.6
    brats("test", "--ckpt_path", run.best, "--trainer.accelerator", "cpu", "--output", "cpu.csv").assert_success()
    dice = [[float(row["dice"]) for row in read_csv_rows(path)] for path in ("cpu.csv", run.get_scores_path("test"))]
    assert dice[0] == pytest.approx(dice[1], abs=0.03)
    brats("fit", "--run_dir", run.path, "--trainer.max_epochs", 3, "--trainer.strategy", "auto").assert_success()
    assert run.read_history()[-1]["val/dice"] > 0.6


@pytest.mark.parametrize("patch_size", [(16, 20, 24), (24, 20)])
def test_the_compiled_gpu_pool_gives_the_cpus_patches(dataset, patch_size):
    augmentation = Augmentation(affine=0.5, gamma=0.5, noise=0.5, low_resolution=0.5, modality_dropout=0.5)
    create_batches = functools.partial(iter_built_batches, dataset, augmentation, patch_size=patch_size, pool_size=2)
    on_gpu = create_batches(pool="device", device="cuda", should_compile=True)
    for batch, expected in zip(on_gpu, create_batches(), strict=True):
        assert torch.equal(batch.labels.cpu(), expected.labels)
        torch.testing.assert_close(batch.image.cpu(), expected.image, atol=1e-4, rtol=1e-4)


def test_graphed_muon_equals_the_cpus():
    torch.manual_seed(0)
    on_cpu = FastUNet(width=8, depth=3)
    initial, on_gpu = copy.deepcopy(on_cpu), copy.deepcopy(on_cpu).cuda()
    optimizers = [Muon(network.parameters(), lr=0.01, weight_decay=0.1) for network in (on_cpu, on_gpu)]
    for step in range(6):
        for weight, gpu_weight in zip(on_cpu.parameters(), on_gpu.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            gpu_weight.grad = weight.grad.cuda()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
            optimizer.step()
    for start, expected, actual in zip(initial.parameters(), on_cpu.parameters(), on_gpu.parameters(), strict=True):
        assert (actual.cpu() - expected).norm() < 0.05 * (expected - start).norm()


@pytest.mark.parametrize(("free_bytes", "expected"), [(10**9, "device"), (10**5, "host")])
def test_the_pool_is_on_the_card_only_if_it_fits(dataset, monkeypatch, free_bytes, expected):
    assert 0 < loaders.get_free_memory(torch.device("cuda", 0)) < torch.cuda.get_device_properties().total_memory
    monkeypatch.setattr(loaders, "get_free_memory", lambda device: free_bytes)
    module = SegmentationModule(FastUNet(width=8, depth=2), HybridLoss(), compile=False)
    trainer = Trainer(**QUIET | {"accelerator": "gpu", "devices": 1, "max_epochs": 1})
    trainer.fit(module, datamodule=BratsDataModule(dataset, patch_size=(16, 16, 16), steps_per_epoch=3))
    assert trainer.train_dataloader.pool_location == expected
