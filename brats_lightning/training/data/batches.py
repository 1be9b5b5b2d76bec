"""From what the loader yields to the network's input, on the training device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.runtime.devices import allocate_host_tensor
from brats_lightning.training.compilation import compile_verified
from brats_lightning.training.data.augmentation import (
    PatchTable,
    apply_intensity,
    apply_low_resolution,
    compute_source_indices,
    create_noise,
)


class Batch(NamedTuple):
    """What `training_step` and callbacks receive.

    Attributes:
        image: (batch, channel, *space) in float32, augmented.
        labels: (batch, *space) in uint8.
    """

    image: Tensor
    labels: Tensor


class HostBatch(NamedTuple):
    """Patches that the host has cropped, flipped and rotated: (batch, *size, modality) and (batch, *size)."""

    z_scores: Tensor
    labels: Tensor
    table: PatchTable


class PoolBatch(NamedTuple):
    """The buffers of a `VolumePool`, and the table that selects patches from them."""

    z_scores: Tensor
    labels: Tensor
    table: PatchTable


class BatchBuilder:
    """Gathers, normalises and augments a batch. Compiled, that is one pass over its voxels."""

    def __init__(
        self,
        patch_size: tuple[int, ...],
        input_shape: tuple[int, ...],
        preprocessing: Preprocessing,
        stored_modalities: tuple[str, ...],
        has_low_resolution: bool,
    ) -> None:
        self.patch_size, self.input_shape, self.preprocessing = patch_size, input_shape, preprocessing
        self.stored_modalities, self.has_low_resolution = stored_modalities, has_low_resolution
        self._noise: Tensor | None = None
        self._compiled: Callable[..., Batch] | None = None

    def build(self, source: HostBatch | PoolBatch, should_compile: bool) -> Batch:
        device = source.labels.device
        if self._noise is None or self._noise.device != device:
            self._noise = create_noise(math.prod(self.input_shape)).to(device)
        arguments = source.z_scores, source.labels, source.table, self._noise
        if isinstance(source, HostBatch) and device.type == "cpu":
            z_scores = allocate_host_tensor(source.z_scores.shape, torch.float32).copy_(source.z_scores)
            return self._augment(z_scores, *arguments[1:], is_sparse=True)
        function = self._gather_and_augment if isinstance(source, PoolBatch) else self._augment
        if should_compile and self._compiled is None:
            self._compiled = compile_verified(function, "augmentation", lambda f: f(*arguments), tolerances=(1e-3, 0))
        return (self._compiled or function)(*arguments)

    def _gather_and_augment(self, z_scores: Tensor, labels: Tensor, table: PatchTable, noise: Tensor) -> Batch:
        axes = [torch.arange(side, dtype=torch.int32, device=labels.device) for side in self.patch_size]
        indices, is_inside = compute_source_indices(table.affines, table.volume_shapes, axes)
        slots = table.volume_indices[:, None, None, None]
        z_scores, labels = z_scores[slots, indices] * is_inside[..., None], labels[slots, indices] * is_inside
        return self._augment(z_scores, labels, table, noise)

    def _augment(
        self, z_scores: Tensor, labels: Tensor, table: PatchTable, noise: Tensor, is_sparse: bool = False
    ) -> Batch:
        image = self.preprocessing.transform_image(z_scores, table.statistics, self.stored_modalities)
        if self.has_low_resolution:
            image = apply_low_resolution(image, table.resolutions, is_sparse)
        image, labels = apply_intensity(image, table, noise, is_sparse), self.preprocessing.transform_labels(labels)
        return Batch(image[:, :, 0], labels[:, 0]) if len(self.input_shape) == 3 else Batch(image, labels)
