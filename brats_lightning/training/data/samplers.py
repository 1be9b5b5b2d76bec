"""Samplers for `torchio.Queue` that yield each patch's position instead of its voxels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torchio as tio

from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.training.factories import SamplerFactory, select_arguments, unpack_factory
from brats_lightning.utils.errors import BratsError

_DRAW_SIZE = 64


class OriginSampler(tio.data.PatchSampler):
    """Yields `(case index, slice, row, column)` for each patch's first voxel. A slice is a patch one voxel thick."""

    def __init__(self, size: Sequence[int], preprocessing: Preprocessing) -> None:
        super().__init__(tuple(size))  # type: ignore[arg-type]
        self.size, self.preprocessing = np.array(size), preprocessing

    def __call__(self, subject: Any, num_patches: int | None = None) -> Any:
        case_index = subject["case_index"]
        return ((case_index, *origin) for origin in self.iter_origins(subject, subject["get_entry"](), subject["rng"]))

    def get_origin_bounds(self, entry: CacheEntry) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest origin of a patch."""
        origin, extent = map(np.array, self.preprocessing.get_field_of_view(entry.metadata, entry.shape))
        # A patch may overhang the brain's bounding box, whose edges would otherwise hardly be sampled.
        margin = self.size // 8 if self.preprocessing.field_of_view is None else 0
        ends = origin, origin + extent - self.size
        return np.minimum(*ends) - margin, np.maximum(*ends) + margin

    def iter_origins(self, subject: Any, entry: CacheEntry, rng: np.random.Generator) -> Iterator[Sequence[int]]:
        raise NotImplementedError


class TumourSampler(OriginSampler):
    """Random patches, of which the fraction `tumour_share` contains tumour, each of its tissues equally often."""

    def __init__(self, size: Sequence[int], preprocessing: Preprocessing, tumour_share: float) -> None:
        super().__init__(size, preprocessing)
        self.tumour_share = tumour_share

    def iter_origins(self, subject: Any, entry: CacheEntry, rng: np.random.Generator) -> Iterator[Sequence[int]]:
        points = entry.read_foreground_points()
        low, high = self.get_origin_bounds(entry)
        while True:
            fractions = rng.random((_DRAW_SIZE, 3))
            origins = low + np.floor((high - low + 1) * fractions)
            if len(points):
                near_tumour = rng.choice(points, _DRAW_SIZE) - np.floor(self.size * (0.1 + 0.8 * fractions))
                origins = np.where(
                    rng.random((_DRAW_SIZE, 1)) < self.tumour_share, near_tumour.clip(low, high), origins
                )
            yield from origins.astype(int).tolist()


class TileSampler(OriginSampler):
    """Every tile of the field of view, in order."""

    def count_tiles(self) -> int:
        return math.prod(-(-np.array(self.preprocessing.field_of_view) // self.size))

    def iter_origins(self, subject: Any, entry: CacheEntry, rng: np.random.Generator) -> Iterator[Sequence[int]]:
        origin, extent = self.preprocessing.get_field_of_view(entry.metadata, entry.shape)
        return itertools.product(
            *(range(*axis) for axis in zip(origin, np.add(origin, extent), self.size, strict=True))
        )


class TorchioSampler(TumourSampler):
    """The positions that any TorchIO sampler chooses. TorchIO's axes are the reverse of the cache's."""

    def __init__(self, size: Sequence[int], preprocessing: Preprocessing, factory: SamplerFactory) -> None:
        super().__init__(size, preprocessing, tumour_share=0)
        self.factory, self.sampler_class = factory, unpack_factory(factory)[0]

    def get_origin_bounds(self, entry: CacheEntry) -> tuple[np.ndarray, np.ndarray]:
        if not (isinstance(self.sampler_class, type) and issubclass(self.sampler_class, tio.WeightedSampler)):
            return super().get_origin_bounds(entry)
        # These choose a patch's centre, and would never choose tumour within half a patch of the border.
        origin, extent = map(np.array, self.preprocessing.get_field_of_view(entry.metadata, entry.shape))
        return origin - self.size // 2, origin + extent - 1 - self.size // 2

    def iter_origins(self, subject: Any, entry: CacheEntry, rng: np.random.Generator) -> Iterator[Sequence[int]]:
        low, _ = self.get_origin_bounds(entry)
        try:
            for location in self._iter_locations(subject, rng):
                yield (low + np.asarray(location)[2::-1]).tolist()
        except (RuntimeError, KeyError, TypeError, ValueError) as error:
            if not str(error).startswith("Empty probability map"):
                raise BratsError(f"--data.sampler failed on case {entry.metadata.case.id}: {error}") from error
        # The case has none of the labels that the sampler seeks, so its patches are uniform.
        yield from super().iter_origins(subject, entry, rng)

    def _iter_locations(self, subject: Any, rng: np.random.Generator) -> Iterator[Any]:
        arguments = select_arguments(self.factory, patch_size=tuple(self.size[::-1].tolist()), subject=subject)
        sampler: Any = self.factory(**arguments)
        if isinstance(sampler, tio.GridSampler):  # The queue takes only the first few, so they are shuffled.
            border = sampler.patch_overlap // 2 if sampler.padding_mode is not None else 0
            yield from itertools.cycle(rng.permutation(sampler.locations[:, :3] - border))
        if type(sampler).__module__.startswith("torchio."):  # Their crop copies the whole subject for each patch.
            sampler.crop = lambda subject, index_ini, patch_size: {tio.LOCATION: index_ini}
        yield from itertools.cycle(patch[tio.LOCATION] for patch in sampler(subject))
