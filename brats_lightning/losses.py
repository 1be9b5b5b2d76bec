"""Losses take logits and targets of one shape, (batch, channel, *space), and reduce in float32."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from brats_lightning.task import Outputs


class HybridLoss(nn.Module):
    """Binary cross-entropy plus Dice loss, on the regions.

    Args:
        bce_weight: The weight of the cross-entropy.
        dice_weight: The weight of the Dice loss.
        dice_over: `batch` takes a Dice for each region over the whole batch, so small regions count fully.
            `sample` takes one for each sample, with the regions flattened together, as the 3D paper does.
        smoothing: Added to the numerator and denominator of the Dice ratio.
    """

    outputs: Outputs = "regions"

    def __init__(
        self,
        bce_weight: float = 0.5,
        dice_weight: float = 1.0,
        dice_over: Literal["batch", "sample"] = "batch",
        smoothing: float = 1e-5,
    ) -> None:
        super().__init__()
        self.bce_weight, self.dice_weight = bce_weight, dice_weight
        self.dice_over, self.smoothing = dice_over, smoothing

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, targets = logits.contiguous().float(), targets.float()
        probabilities = logits.sigmoid()
        axes = [0 if self.dice_over == "batch" else 1, *range(2, logits.ndim)]
        intersection = (probabilities * targets).sum(axes)
        dice = (2 * intersection + self.smoothing) / (probabilities.sum(axes) + targets.sum(axes) + self.smoothing)
        bce = functional.binary_cross_entropy_with_logits(logits, targets)
        return self.bce_weight * bce + self.dice_weight * (1 - dice.mean())


class CrossEntropyLoss(nn.Module):
    """Cross-entropy on the background and the classes."""

    outputs: Outputs = "classes"

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.contiguous().float(), targets.float())


def compute_supervised_loss(
    compute_loss: Callable[[Tensor, Tensor], Tensor], heads: Sequence[Tensor], labels: Tensor
) -> Tensor:
    """The weighted mean of the loss over deep-supervision heads. Each counts half as much as the one before."""
    if len(heads) == 1:
        return compute_loss(heads[0], labels)
    resized = (functional.interpolate(labels[:, None].float(), h.shape[2:], mode="nearest-exact") for h in heads)
    losses = [compute_loss(head, sized[:, 0].to(labels.dtype)) for head, sized in zip(heads, resized, strict=True)]
    weights = [0.5**index for index in range(len(heads))]
    return torch.stack([weight * value for weight, value in zip(weights, losses, strict=True)]).sum() / sum(weights)
