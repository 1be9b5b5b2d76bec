"""The optimiser and the schedule of a `SegmentationModule`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from brats_lightning.training.factories import OptimizerFactory, select_arguments, unpack_factory
from brats_lightning.training.schedule import WarmupDecayLR
from brats_lightning.utils.errors import BratsError

DEFAULT_WARMUP, DEFAULT_DECAY = 0.03, 0.97


@dataclass
class Optimization:
    optimizer: OptimizerFactory
    learning_rate: float
    weight_decay: float
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None
    warmup: float
    decay: float

    def __post_init__(self) -> None:
        if self.learning_rate <= 0 or self.weight_decay < 0 or not (0 <= self.warmup <= 1 and 0 <= self.decay <= 1):
            raise BratsError("--model.learning_rate must be positive, and warmup and decay fractions from 0 to 1.")
        if self.lr_scheduler and (self.warmup not in (0, DEFAULT_WARMUP) or self.decay not in (0, DEFAULT_DECAY)):
            raise BratsError("--model.lr_scheduler replaces --model.warmup and --model.decay. Set only one of them.")

    @property
    def needs_limit(self) -> bool:
        return self.lr_scheduler is None and bool(self.warmup or self.decay)

    def create_optimizer(self, weights: Sequence[Tensor]) -> Optimizer:
        arguments = select_arguments(self.optimizer, lr=self.learning_rate, weight_decay=self.weight_decay)
        target, bound = unpack_factory(self.optimizer)
        # A fused step is one kernel, and under fp16 it spares the GradScaler from reading the device.
        if "fused" in inspect.signature(target).parameters and not bound.get("foreach"):
            arguments |= select_arguments(self.optimizer, fused=True)
        try:
            return self.optimizer(weights, **arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BratsError(f"--model.optimizer is invalid: {error}") from error

    def create_scheduler(self, optimizer: Optimizer, get_fraction: Callable[[], float]) -> LRScheduler:
        if self.lr_scheduler is None:
            return WarmupDecayLR(optimizer, get_fraction, self.warmup, self.decay)
        try:
            scheduler = self.lr_scheduler(optimizer)
        except (TypeError, ValueError) as error:
            raise BratsError(f"--model.lr_scheduler is invalid: {error}") from error
        if isinstance(scheduler, ReduceLROnPlateau):
            raise BratsError("--model.lr_scheduler is stepped after every step, so it can't follow a validation score.")
        return scheduler

    def align_stored_state(self, optimizer_state: dict[str, Any], weights: Sequence[Tensor]) -> None:
        """Loading a state replaces the optimiser's options, but its choice of kernels was made by its constructor."""
        defaults = self.create_optimizer(weights).defaults
        for group in optimizer_state["param_groups"]:
            group.update({name: defaults[name] for name in ("fused", "foreach") if name in defaults})
