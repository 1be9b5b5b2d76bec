"""Whole volumes on the training device, loaded ahead of the steps that sample them."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.training.data.augmentation import PatchTable


class VolumePool:
    """Equal slots for the volumes of two queue fills: the one in use and the next. The least recently used is evicted.

    Attributes:
        images: (slot, voxel, modality) in float16.
        labels: (slot, voxel) in uint8.
    """

    def __init__(self, entries: Sequence[CacheEntry], slot_count: int, device: torch.device, worker_count: int) -> None:
        self.entries, self.device = entries, device
        shape = _get_pool_shape(entries, slot_count)
        self.images = torch.zeros(shape, dtype=torch.float16, device=device)
        self.labels = torch.zeros(shape[:2], dtype=torch.uint8, device=device)
        self._slots: dict[int, int] = {}  # By case index, least recently used first.
        self._loads: list[Future[None]] = []
        self._executor = ThreadPoolExecutor(worker_count)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @staticmethod
    def count_bytes(entries: Sequence[CacheEntry], slot_count: int) -> int:
        slot_count, voxel_count, modality_count = _get_pool_shape(entries, slot_count)
        return slot_count * voxel_count * (2 * modality_count + 1)

    def prefetch(self, table: PatchTable) -> Callable[[], PatchTable]:
        """Start loading a table's volumes. The result waits for them, and returns the table as tensors of slots."""
        self._wait_for_loads()
        if self._stream:  # Steps that the device hasn't run yet may still read the evicted slots.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        case_indices, inverse = np.unique(table.volume_indices, return_inverse=True)
        for case_index in sorted(case_indices.tolist(), key=lambda index: index not in self._slots):
            if case_index in self._slots:
                slot = self._slots.pop(case_index)
            else:
                is_full = len(self._slots) == len(self.images)
                slot = self._slots.pop(next(iter(self._slots))) if is_full else len(self._slots)
                self._loads.append(self._executor.submit(self._load_volume, self.entries[case_index], slot))
            self._slots[case_index] = slot
        slots = np.array([self._slots[case_index] for case_index in case_indices.tolist()])[inverse]

        def wait_for_table() -> PatchTable:
            self._wait_for_loads()
            tensors = table._replace(volume_indices=slots).to_tensors(pin_memory=self._stream is not None)
            return PatchTable(*(tensor.to(self.device, non_blocking=True) for tensor in tensors))

        return wait_for_table

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _wait_for_loads(self) -> None:
        while self._loads:
            self._loads.pop().result()

    def _load_volume(self, entry: CacheEntry, slot: int) -> None:
        volume, voxel_count = entry.read_volume(), math.prod(entry.shape)
        pairs = (self.images[slot, :voxel_count], volume.image), (self.labels[slot, :voxel_count], volume.labels)
        if self._stream is None:
            for destination, array in pairs:
                _copy_array(destination, array)
            return
        torch.cuda.set_device(self.device)  # Pinning would otherwise open a context on GPU 0.
        with torch.cuda.stream(self._stream):
            for destination, array in pairs:
                staging = torch.empty_like(destination, device="cpu", pin_memory=True)
                destination.copy_(_copy_array(staging, array), non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record()
        copied.synchronize()


def _get_pool_shape(entries: Sequence[CacheEntry], slot_count: int) -> tuple[int, int, int]:
    voxel_count = max(math.prod(entry.shape) for entry in entries)
    return min(slot_count, len(entries)), voxel_count, len(entries[0].metadata.intensities)


def _copy_array(destination: Tensor, array: np.ndarray | None) -> Tensor:
    assert array is not None
    np.copyto(destination.numpy(), array.reshape(destination.shape))
    return destination
