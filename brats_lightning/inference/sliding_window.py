"""Run a network over a volume, whole or in overlapping windows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from brats_lightning.networks.base import crop_to, pad_to_multiple, pad_to_shape
from brats_lightning.utils.errors import BratsError

WHOLE_BRAIN_SIZE, MIN_MULTIPLE = 256, 16
_BATCH_VOXEL_COUNTS = {"cpu": 2**19, "cuda": 2**23}


@dataclass
class SlidingWindowInferer:
    """How a network is applied to a whole volume.

    Args:
        size: The largest window, as slices, rows and columns, or one number for all. By default it is the patch
            size for a network with instance or group norm, and otherwise 256, which holds a whole brain.
        overlap: The minimum fraction of a window that its neighbour covers too.
        multiple: Pad the volume's sides to a multiple of this. By default, what the network needs.
        pad_to_size: Pad a volume that is smaller than the window. It is set if `size` follows the patch size.
    """

    size: int | tuple[int, int, int] | None = None
    overlap: float = 0.5
    multiple: int | None = None
    pad_to_size: bool = False

    def __post_init__(self) -> None:
        if (
            np.min(self.size if self.size is not None else 1) < 1
            or (self.multiple is not None and self.multiple < 1)
            or not 0 <= self.overlap < 1
        ):
            raise BratsError("--model.windows needs a positive size and multiple, and an overlap from 0 to below 1.")

    def apply(self, network: Callable[[Tensor], Tensor], image: Tensor, dimensions: int) -> Tensor:
        """Logits for a (1, channel, slice, row, column) image. Where windows overlap, centres count most."""
        space = image.shape[2:]
        if dimensions == 2:  # Slices stand in for the batch, which needs no padding.
            image = image[0].transpose(0, 1)
        largest = np.broadcast_to(self.size or WHOLE_BRAIN_SIZE, 3)[-dimensions:]
        if self.pad_to_size:
            image = pad_to_shape(image, np.maximum(largest, image.shape[2:]).tolist())
        else:
            image = pad_to_multiple(image, self.multiple or MIN_MULTIPLE)
        size = np.minimum(largest, image.shape[2:]).tolist()
        starts = [self._compute_starts(length, side) for length, side in zip(image.shape[2:], size, strict=True)]
        boxes = [
            (..., *(slice(start, start + side) for start, side in zip(origin, size, strict=True)))
            for origin in itertools.product(*starts)
        ]
        batch_size = max(_BATCH_VOXEL_COUNTS.get(image.device.type, 1) // math.prod(size), 1)
        if len(boxes) == 1:
            parts = [network(part) for part in image.split(batch_size)]
            logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        else:
            logits = _aggregate_windows(
                network, image, boxes, _compute_gaussian_weights(size, image.device), batch_size
            )
        return crop_to(logits.transpose(0, 1)[None] if dimensions == 2 else logits, space)

    def _compute_starts(self, length: int, side: int) -> list[int]:
        steps = math.ceil((length - side) / max(side * (1 - self.overlap), 1))
        return np.linspace(0, length - side, steps + 1).round().astype(int).tolist()


def _aggregate_windows(
    network: Callable[[Tensor], Tensor], image: Tensor, boxes: list, weight: Tensor, batch_size: int
) -> Tensor:
    total: Tensor | None = None
    weights = weight.new_zeros(image.shape[2:])
    group_size = max(batch_size // len(image), 1)
    for first in range(0, len(boxes), group_size):
        group = boxes[first : first + group_size]
        logits = torch.cat([network(part) for part in torch.cat([image[box] for box in group]).split(batch_size)])
        if total is None:
            total = weight.new_zeros((len(image), logits.shape[1], *image.shape[2:]))
        for box, window in zip(group, logits.split(len(image)), strict=True):
            total[box].addcmul_(window, weight)
            weights[box] += weight
    assert total is not None
    return total / weights


def _compute_gaussian_weights(size: Sequence[int], device: torch.device) -> Tensor:
    weight = torch.ones((), device=device)
    for side in size:
        weight = weight[..., None] * torch.exp(-4 * torch.linspace(-1, 1, side, device=device) ** 2)
    return weight
