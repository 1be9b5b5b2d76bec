"""Choose an epoch's patches with `torchio.Queue`: several from each volume, and a bounded number of volumes at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torchio as tio

from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.imaging.boxes import copy_crop
from brats_lightning.training.data.samplers import OriginSampler, TileSampler

LPS_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])
# By default, one volume is read for this many steps.
_STEPS_PER_VOLUME = 4


@dataclass
class PatchQueue:
    """One rank's patches, as a function of the seed and the epoch.

    The queue fills with the patches of `volumes_per_fill` volumes, and is drained before it reads others.
    """

    entries: Sequence[CacheEntry]
    sampler: OriginSampler
    batch_size: int
    steps_per_epoch: int
    requested_patches_per_volume: int | None
    pool_size: int
    seed: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        local_case_count = math.ceil(len(self.entries) / self.world_size)
        if isinstance(self.sampler, TileSampler):
            self.patches_per_volume = self.sampler.count_tiles()
            self.visit_count = local_case_count
            self.steps_per_epoch = math.ceil(local_case_count * self.patches_per_volume / self.batch_size)
        else:
            patch_count = self.steps_per_epoch * self.batch_size
            default = _STEPS_PER_VOLUME * self.batch_size
            if local_case_count <= self.pool_size:  # No volume is read twice, so every epoch can visit them all.
                default = min(default, max(patch_count // local_case_count, 1))
            self.patches_per_volume = self.requested_patches_per_volume or default
            self.visit_count = math.ceil(patch_count / self.patches_per_volume)
        # A fill holds whole batches, so a batch never needs the volumes of two fills.
        multiple = self.batch_size // math.gcd(self.batch_size, self.patches_per_volume)
        self.volumes_per_fill = max(self.pool_size // multiple, 1) * multiple

    def open_epoch(self, epoch: int) -> Iterator[np.ndarray]:
        """Each fill, as rows of `(case index, slice, row, column)`. A new queue carries nothing over from before."""
        rng = np.random.default_rng([self.seed, epoch, self.rank, 2])
        subjects = _LazySubjects(self.entries, self.sampler, rng)
        with torch.random.fork_rng(devices=[]):  # The queue's DataLoader draws from the global generator.
            queue = tio.Queue(
                subjects,
                max_length=self.volumes_per_fill * self.patches_per_volume,
                samples_per_volume=self.patches_per_volume,
                sampler=self.sampler,
                subject_sampler=self._draw_case_order(epoch),  # type: ignore[arg-type]
                shuffle_subjects=False,
                shuffle_patches=False,
            )
        return self._iter_fills(queue, rng)

    def _iter_fills(self, queue: tio.Queue, rng: np.random.Generator) -> Iterator[np.ndarray]:
        is_one_case_per_batch = isinstance(self.sampler, TileSampler) and self.patches_per_volume == self.batch_size
        for start in range(0, self.steps_per_epoch * self.batch_size, queue.max_length):
            queued_count = min(queue.max_length, self.visit_count * self.patches_per_volume - start)
            with torch.random.fork_rng(devices=[]):  # Stock samplers draw from the global generator.
                torch.default_generator.manual_seed(int(rng.integers(2**62)))
                patches = np.array([queue[index] for index in range(queued_count)])
            if not is_one_case_per_batch:
                patches = rng.permutation(patches)
            # Every batch has one shape, so an incomplete last batch of tiles repeats some.
            yield np.resize(patches, (min(queue.max_length, self.steps_per_epoch * self.batch_size - start), 4))

    def _draw_case_order(self, epoch: int) -> list[int]:
        """Successive epochs continue through one permutation. Ranks share no case, unless there are too few cases."""
        epochs_per_pass = max(len(self.entries) // (self.visit_count * self.world_size), 1)
        pass_index, epoch_in_pass = divmod(epoch, epochs_per_pass)
        permutation = np.random.default_rng([self.seed, pass_index]).permutation(len(self.entries))
        local_cases = np.resize(permutation, max(len(permutation), self.world_size))[self.rank :: self.world_size]
        return np.resize(local_cases[epoch_in_pass * self.visit_count :], self.visit_count).tolist()


class _LazySubjects(tio.SubjectsDataset):
    """Creates each subject on request. Its `image` and `label` are read only if the sampler uses them."""

    def __init__(self, entries: Sequence[CacheEntry], sampler: OriginSampler, rng: np.random.Generator) -> None:
        self.entries, self.sampler, self.rng = entries, sampler, rng

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tio.Subject:
        entry = self.entries[index]

        def read_array(name: str) -> tuple[np.ndarray, np.ndarray]:
            """The region that patches may cover, as (channel, x, y, z)."""
            array = getattr(entry.read_volume(), name).reshape(*entry.shape, -1)
            low, high = self.sampler.get_origin_bounds(entry)
            padded = np.zeros((*(high - low + self.sampler.size), array.shape[-1]), array.dtype)
            return copy_crop(padded, array, low.tolist()).T, LPS_AFFINE

        return tio.Subject(
            image=tio.ScalarImage(entry.path, reader=lambda _: read_array("image"), verify_path=False),
            label=tio.LabelMap(entry.path, reader=lambda _: read_array("labels"), verify_path=False),
            case_index=index,
            get_entry=lambda: entry,  # TorchIO deep-copies a subject's values, but not its functions.
            rng=self.rng,
        )
