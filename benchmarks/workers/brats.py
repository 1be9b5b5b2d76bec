"""The brats-lightning side of each benchmark."""

import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback

from benchmarks.workers.timing import print_rate
from brats_lightning.commands import fit
from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.volume import VolumeFormat
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.data.batches import Batch
from brats_lightning.training.data.datamodule import BratsDataModule


def measure_caching(root: str, directory: str) -> None:
    cases, start_time = discover_cases([Path(root)]).cases, time.perf_counter()
    Cache(Path(directory)).fill(cases, VolumeFormat.for_cases(cases), workers=1)
    print((time.perf_counter() - start_time) / len(cases) * 1000)


def measure_discovery(root: str) -> None:
    start_time = time.perf_counter()
    assert discover_cases([Path(root)]).cases
    print(time.perf_counter() - start_time)


def measure_patch_rate(root: str, mode: str) -> None:
    size, batch_size = ((128, 128), 32) if mode == "slices" else ((128, 128, 128), 2)
    data = BratsDataModule(Path(root), patch_size=size, batch_size=batch_size)
    if mode == "augmented":  # The peers have no low-resolution transform.
        data.augmentation = Augmentation(low_resolution=0)
    else:
        data.augmentation = Augmentation(flip=0, affine=0, intensity=0, gamma=0, noise=0)
    data.load()
    data.subsets["train"] += data.subsets["val"] + data.subsets["test"]
    loader = data.train_dataloader()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    print_rate(
        len((data.batch_builder.build(batch, False) if mode == "augmented" else batch).labels) for batch in batches
    )


class BareLoop(Callback):
    """After each epoch, times as many steps of a bare loop. Interleaving cancels drift in the machine's speed."""

    rates: list[float] = []  # noqa: RUF012

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        if not hasattr(self, "batch"):
            self.batch, self.targets = batch, model.codec.encode_targets(batch.labels)
            # A copy keeps the run's own weights from overfitting this batch. A compiled step is bound to the originals.
            originals = model.network, trainer.optimizers[0]
            self.network, self.optimizer = originals if model.is_compiled else copy.deepcopy(originals)

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        optimizer, start_time = self.optimizer, time.perf_counter()
        for _ in range(trainer.num_training_batches):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            with trainer.precision_plugin.train_step_context():
                if model.is_compiled:
                    loss, _ = model._compiled_loss(*self.batch, True)
                else:
                    loss = model.loss(self.network(self.batch.image), self.targets)
            loss.backward()
            optimizer.step()
        torch.get_device_module(model.device).synchronize()
        self.rates.append(len(self.targets) * trainer.num_training_batches / (time.perf_counter() - start_time))


def _fit_and_read_history(
    config: str, root: str, run: str, steps: str, epochs: int, *options: str
) -> list[dict[str, float]]:
    args = ["--config", config, "--data.root", root, "--run_dir", run, "--data.steps_per_epoch", steps, *options]
    args += ["--trainer.max_epochs", str(epochs), "--trainer.check_val_every_n_epoch", str(epochs)]
    return fit.main([*args, "--model.cleanup", "false"]).read_history()[1:]


def measure_fit_and_bare_loop(config: str, root: str, run: str, steps: str, *options: str) -> None:
    history = _fit_and_read_history(
        config, root, run, steps, 5, "--trainer.callbacks", f"{__name__}.BareLoop", *options
    )
    rates = [row["speed/patches_per_second"] for row in history]
    print(statistics.harmonic_mean(rates), statistics.harmonic_mean(BareLoop.rates[1:]))


def count_cache_reads(config: str, root: str, case_count: str, pool: str) -> None:
    """Megabytes per patch through `Trainer.fit`, counting every opened volume as read whole.

    The loader does all of its work, but a tiny network trains on one tiny batch, so that a CPU can run it.
    """
    args = ["--config", config, "--data.root", root, "--data.pool", pool, "--trainer.accelerator", "cpu"]
    args += ["--model.network", f"{__name__}.TinyNetwork", "--trainer.max_epochs", "2", "--wandb.mode", "disabled"]
    cli = fit.build([*args, "--run_dir", tempfile.mkdtemp(dir=".")])
    data, sizes = cli.datamodule, []
    data.load()
    # The loader can't tell these from distinct cases: each has its own index and memory map.
    data.subsets["train"] = list(itertools.islice(itertools.cycle(data.subsets["train"]), int(case_count)))
    data.batch_builder.build = lambda *_, **__: Batch(torch.ones(1, 4, 2, 2, 2), torch.ones(1, 2, 2, 2).byte())
    read_volume = CacheEntry.read_volume
    with mock.patch.object(
        CacheEntry, "read_volume", lambda entry: sizes.append(entry.path.stat().st_size) or read_volume(entry)
    ):
        cli.trainer.fit(cli.model, data)
    print(sum(sizes) / (cli.trainer.global_step * data.batch_size) / 1e6)


class TinyNetwork(torch.nn.Conv3d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)


class StepTimer(Callback):
    end_times: list[float] = []  # noqa: RUF012

    def on_train_batch_end(self, *_: Any) -> None:
        self.end_times.append(time.perf_counter())


def measure_first_step(*args: str) -> None:
    start_time = time.perf_counter()
    fit.main([*args, "--trainer.callbacks", f"{__name__}.StepTimer"])
    print(StepTimer.end_times[0] - start_time)
