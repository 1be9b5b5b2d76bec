"""The default learning-rate schedule."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupDecayLR(LRScheduler):
    """Rises linearly over the fraction `warmup` of training, and falls linearly to 0 over the last fraction `decay`.

    `get_fraction` says how much of training is complete, so the schedule can follow a time limit and has no state.
    """

    def __init__(self, optimizer: Optimizer, get_fraction: Callable[[], float], warmup: float, decay: float) -> None:
        self.get_fraction, self.warmup, self.decay = get_fraction, warmup, decay
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        fraction = self.get_fraction()
        rising = fraction / self.warmup + 0.01 if self.warmup else 1
        falling = (1 - fraction) / self.decay if self.decay else 1
        return [base_lr * max(min(rising, falling, 1), 0) for base_lr in self.base_lrs]

    def apply_learning_rates(self) -> None:
        for group, learning_rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return {}
