"""What a user might plug in by `class_path`."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from brats_lightning.runtime import signals


class Pointwise(nn.Module):
    def __init__(self, in_channels: int, out_channels: int):
        super().__init__()
        self.layer = nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, image):
        return self.layer(image)


class TriggerAtStep(Callback):
    """Injects NaN, an out-of-memory error or a signal at one step, on the last rank."""

    def __init__(self, step: int, event: str):
        self.step, self.event = step, event

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step != self.step or trainer.global_rank != trainer.world_size - 1:
            return
        if self.event == "nan":
            batch.image.fill_(float("nan"))
        elif self.event == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        else:
            os.kill(os.getpid(), getattr(signal, self.event))


class RecordBatches(Callback):
    def __init__(self, directory: str):
        self.directory, self.batches = directory, []

    def on_train_epoch_start(self, trainer, pl_module):
        fills = trainer.train_dataloader.queue.open_epoch(trainer.current_epoch)
        self.case_indices = [index for fill in fills for index in fill[:, 0].tolist()]

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch.image.clone(), self.case_indices))

    def on_train_end(self, trainer, pl_module):
        torch.save(
            (self.batches, dict(pl_module.named_parameters())), Path(self.directory, f"rank{trainer.global_rank}.pt")
        )


class ForbidHostReads(Callback):
    """Makes CUDA raise on a synchronisation, except in an epoch's first steps, its last, and logging steps."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        is_logging_step = (trainer.global_step + 1) % trainer.log_every_n_steps == 0
        is_allowed = batch_idx < 6 or trainer.is_last_batch or is_logging_step
        torch.cuda.set_sync_debug_mode("default" if is_allowed else "error")


class CountHostReads(Callback):
    """Saves the step of every operator call that reads a value, as it would wait for a GPU."""

    def __init__(self, directory: str):
        self.directory, self.steps = directory, []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        steps = self.steps

        class Counter(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
                    steps.append(trainer.global_step)
                return function(*args, **(kwargs or {}))

        if batch_idx == 0:
            self.counter = Counter().__enter__()

    def on_validation_start(self, trainer, pl_module):
        self.counter.__exit__(None, None, None)
        torch.save(self.steps, Path(self.directory, f"rank{trainer.global_rank}.pt"))


class ForbidRecompiles(Callback):
    """After the first step. Saves the number of graphs and the graph breaks."""

    def __init__(self, directory: str):
        self.directory = directory

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        torch._dynamo.config.error_on_recompile = True
        counters = torch._dynamo.utils.counters
        result = counters["stats"]["unique_graphs"], dict(counters["graph_break"])
        torch.save(result, Path(self.directory, f"rank{trainer.global_rank}.pt"))


class FailsOnWholeCases(Pointwise):
    def forward(self, image):
        if image.shape[2] > 16:
            raise KeyError("only patches")
        return super().forward(image)


class FixedSize(Pointwise):
    def forward(self, image):
        return super().forward(image + torch.zeros(8, 12, 40))


class FailsInTraining(Pointwise):
    def forward(self, image):
        return super().forward(image)[:, :1] if self.training else super().forward(image)


class DiffersWhenCompiled(Pointwise):
    def forward(self, image):
        return super().forward(image) + 3 * torch.compiler.is_compiling()


class TerminateDuringStartup(Callback):
    def on_fit_start(self, trainer, pl_module):
        os.kill(os.getpid(), signal.SIGTERM)


class WaitForStopSignal(Callback):
    """Blocks a SLURM job's second epoch until a signal arrives, so that a short run can't finish first."""

    def on_train_epoch_start(self, trainer, pl_module):
        while trainer.current_epoch == 1 and "SLURM_RESTART_COUNT" not in os.environ and not signals.received_signals:
            time.sleep(0.05)
