"""The brats-lightning side of the GPU benchmarks. Each function prints its figures as one line of JSON."""

import json
import os
import statistics
from typing import Any

import torch
from lightning.pytorch import Callback
from torch.profiler import ProfilerActivity, profile

from benchmarks.workers.brats import BareLoop
from brats_lightning.commands import fit

_COMMON_OPTIONS = ["--trainer.devices", "1", "--wandb.mode", "disabled", "--model.cleanup", "false"]
_CONTEXT_BYTES = 0.6e9  # The GPU memory of the CUDA context.
_PROFILED_STEP_COUNT = 20
_results: dict[str, Any] = {}


class MemoryMonitor(Callback):
    """From the second step on. Before it, cuDNN's kernel search tries workspaces as large as the free memory."""

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        if trainer.global_step == 1:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer: Any, model: Any) -> None:
        pool = trainer.train_dataloader.pool
        pool_bytes = pool.images.nbytes + pool.labels.nbytes if pool else 0
        _results.update(
            total=torch.cuda.max_memory_reserved() / 1e9, pool=pool_bytes / 1e9, is_compiled=model.is_compiled
        )


class KernelProfiler(Callback):
    """Profiles the first steps of the last epoch, whose rate is not used."""

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch < trainer.max_epochs - 1 or batch_idx not in (0, _PROFILED_STEP_COUNT):
            return
        torch.cuda.synchronize()
        if batch_idx == 0:
            self.profiler = profile(activities=[ProfilerActivity.CUDA])
            self.profiler.start()
            return
        self.profiler.stop()
        kernels = [
            (event.key, event.count // _PROFILED_STEP_COUNT, event.device_time_total / 1000 / _PROFILED_STEP_COUNT)
            for event in self.profiler.key_averages()
            if not event.key.startswith("Memcpy HtoD")  # The pool loads on its own stream.
        ]
        kernels.sort(key=lambda kernel: -kernel[2])
        _results.update(kernels=kernels[:10], kernel_ms=sum(kernel[2] for kernel in kernels))


def measure_memory(limit_gigabytes: str, *args: str) -> None:
    if int(limit_gigabytes):
        limit = int(limit_gigabytes) * 2**30 - _CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.get_device_properties().total_memory, 1.0))
    callbacks = f"[{__name__}.MemoryMonitor]"
    fit.main(
        [
            *args,
            *_COMMON_OPTIONS,
            "--data.shares",
            "[38,1,1]",
            "--trainer.max_steps",
            "6",
            "--trainer.callbacks",
            callbacks,
        ]
    )
    print(json.dumps(_results))


def measure_speed(*args: str) -> None:
    """On four cores, with a pool smaller than the dataset, so that volumes are loaded throughout."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    torch.set_num_threads(4)
    callbacks = f"[{__name__}.KernelProfiler, benchmarks.workers.brats.BareLoop]"
    options = ["--data.pool_size", "12", "--trainer.max_epochs", "4", "--trainer.callbacks", callbacks]
    rows = fit.main([*args, *_COMMON_OPTIONS, *options]).read_history()[1:-1]
    _results["rate"] = statistics.harmonic_mean(row["speed/patches_per_second"] for row in rows)
    _results["wait_share"] = statistics.mean(row["speed/data_wait_share"] for row in rows)
    print(json.dumps(_results | {"bare_rate": statistics.harmonic_mean(BareLoop.rates[1:3])}))
