"""The iterables that the data module gives Lightning."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torchio as tio

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.volume import Volume
from brats_lightning.runtime.devices import allocate_host_tensor, get_free_memory
from brats_lightning.training.data.augmentation import Augmentation, PatchTable
from brats_lightning.training.data.batches import HostBatch, PoolBatch
from brats_lightning.training.data.host_patches import ImageAndLabels, copy_patch
from brats_lightning.training.data.patch_queue import PatchQueue
from brats_lightning.training.data.transforms import PatchTransformer
from brats_lightning.training.data.volume_pool import VolumePool
from brats_lightning.utils.errors import DataError
from brats_lightning.utils.parallel import map_with_prefetch

PoolLocation = Literal["auto", "device", "host"]


@dataclass
class CaseBatch:
    """One whole case and its index in the loader's cases. A padding batch and a refused case have no `volume`."""

    index: int
    volume: Volume | None
    error: DataError | None = None


@dataclass
class CaseLoader:
    """One rank's share of `cases`, padded so that all ranks take equally many steps."""

    cases: Sequence[Case]
    read_volume: Callable[[Case], Volume]
    rank: int
    world_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.cases) / self.world_size)

    def __iter__(self) -> Iterator[CaseBatch]:
        return map_with_prefetch(
            self._load_case, range(self.rank, len(self) * self.world_size, self.world_size), workers=1
        )

    def _load_case(self, index: int) -> CaseBatch:
        try:
            return CaseBatch(index, self.read_volume(self.cases[index]) if index < len(self.cases) else None)
        except DataError as error:
            return CaseBatch(index, None, DataError(error.path, error.message, error.case))


class _PrefetchedEpoch(NamedTuple):
    epoch: int
    wait_for_table: Callable[[], PatchTable]
    remaining_tables: Iterator[PatchTable]


@dataclass
class PatchLoader:
    """An epoch's training batches. They are the same wherever the pool is.

    Attributes:
        get_position: Returns the current epoch, and how many of its steps are already done.
        wait_seconds: The total time that `next()` has taken.
    """

    queue: PatchQueue
    augmentation: Augmentation
    get_position: Callable[[], tuple[int, int]]
    device: torch.device
    pool_location: PoolLocation
    worker_count: int
    transforms: Sequence[tio.Transform] = ()
    wait_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.patch_size = tuple(self.queue.sampler.size.tolist())
        self.pool: VolumePool | None = None
        self._slot_count = 2 * self.queue.volumes_per_fill
        self._prefetched: _PrefetchedEpoch | None = None
        # On the host, the pool is the set of open memory maps.
        self._map_volume = functools.lru_cache(self._slot_count)(lambda index: self.queue.entries[index].read_volume())

    def __len__(self) -> int:
        return self.queue.steps_per_epoch

    def __iter__(self) -> Iterator[HostBatch | PoolBatch]:
        # A generator starts at the first `next()`. A resuming Lightning calls `iter()` before it knows the epoch.
        start_time = time.perf_counter()
        epoch, completed_step_count = self.get_position()
        if self.pool is None and self._should_pool_on_device():
            self.pool = VolumePool(self.queue.entries, self._slot_count, self.device, self.worker_count)
        batches: Iterator[Any] = (
            self._iter_pool_batches(self.pool, epoch) if self.pool else self._iter_host_batches(epoch)
        )
        for batch in itertools.islice(batches, completed_step_count, None):
            self.wait_seconds += time.perf_counter() - start_time
            yield batch
            start_time = time.perf_counter()

    def load_example(self) -> HostBatch:
        """The first batch of epoch 0, without allocating a pool."""
        return self._load_host_batch(next(self.open_tables(0)).split(self.queue.batch_size)[0])

    def open_tables(self, epoch: int) -> Iterator[PatchTable]:
        """The parameters of each queue fill."""
        rng = np.random.default_rng([self.queue.seed, epoch, self.queue.rank, 1])
        return (self._draw_table(fill, rng) for fill in self.queue.open_epoch(epoch))

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = self._prefetched = None
        self._map_volume.cache_clear()

    def _draw_table(self, fill: np.ndarray, rng: np.random.Generator) -> PatchTable:
        case_indices, inverse = np.unique(fill[:, 0], return_inverse=True)
        entries = [self.queue.entries[index] for index in case_indices]
        modalities = self.queue.sampler.preprocessing.modalities or ()
        is_present = np.array([[name in entry.metadata.case.scans for name in modalities] for entry in entries])
        return PatchTable(
            case_indices[inverse],
            np.array([entry.shape for entry in entries], np.int32)[inverse],
            self.augmentation.draw_affines(fill[:, 1:], self.patch_size, rng),
            np.array([entry.metadata.intensities for entry in entries], np.float32)[inverse],
            *self.augmentation.draw_intensities(is_present[inverse], rng),
            self.augmentation.draw_resolutions(len(fill), self.patch_size, rng),
        )

    def _should_pool_on_device(self) -> bool:
        if self.pool_location == "auto":
            # The start-up check has run, so the memory of a step and of a validation is already reserved.
            pool_bytes = VolumePool.count_bytes(self.queue.entries, self._slot_count)
            fits = self.device.type == "cuda" and pool_bytes < get_free_memory(self.device) / 2
            self.pool_location = "device" if fits and not self.transforms else "host"
        return self.pool_location == "device"

    def _iter_pool_batches(self, pool: VolumePool, epoch: int) -> Iterator[PoolBatch]:
        current, self._prefetched = self._prefetched, None
        if current is None or current.epoch != epoch:
            tables = self.open_tables(epoch)
            current = _PrefetchedEpoch(epoch, pool.prefetch(next(tables)), tables)
        wait_for_table, next_epoch_tables = current.wait_for_table, self.open_tables(epoch + 1)
        for next_table in itertools.chain(current.remaining_tables, [None]):
            table = wait_for_table()
            wait_for_table = pool.prefetch(next_table or next(next_epoch_tables))
            if next_table is None:
                self._prefetched = _PrefetchedEpoch(epoch + 1, wait_for_table, next_epoch_tables)
            for rows in table.split(self.queue.batch_size):
                yield PoolBatch(pool.images, pool.labels, rows)

    def _iter_host_batches(self, epoch: int) -> Iterator[HostBatch]:
        tables = (rows for table in self.open_tables(epoch) for rows in table.split(self.queue.batch_size))
        if not self.transforms:
            return map_with_prefetch(self._load_host_batch, tables, self.worker_count)
        table_list = list(tables)
        transformer = PatchTransformer(self.queue.entries, self.patch_size, self.transforms)
        pairs = zip(table_list, transformer.iter_batches(table_list, self.worker_count), strict=True)
        return itertools.starmap(self._load_host_batch, pairs)

    def _load_host_batch(self, table: PatchTable, transformed: ImageAndLabels | None = None) -> HostBatch:
        if pin_memory := self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Pinning would otherwise open a context on GPU 0.
        shape = (len(table.affines), *self.patch_size)
        allocate = functools.partial(torch.empty, pin_memory=True) if pin_memory else allocate_host_tensor
        z_scores = allocate((*shape, table.statistics.shape[1]), dtype=torch.float16)
        labels = allocate(shape, dtype=torch.uint8)
        image_array, label_array = z_scores.numpy(), labels.numpy()
        if transformed:
            image_array[:], label_array[:] = transformed
        else:
            for index, case_index in enumerate(table.volume_indices.tolist()):
                volume = self._map_volume(case_index)
                assert volume.labels is not None
                copy_patch(
                    (volume.image, volume.labels), table.affines[index], (image_array[index], label_array[index])
                )
        return HostBatch(z_scores, labels, table.to_tensors(pin_memory))
