"""A model's result for one case, back at the voxel size of its files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from brats_lightning.datasets.volume import CaseMetadata, Volume
from brats_lightning.imaging.boxes import copy_crop, pad_crop
from brats_lightning.imaging.resampling import compute_linear_weights, resample_labels
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.inference.postprocessing import CleanedLabels, PostProcessing
from brats_lightning.task import Task

# A native grid can have 100 million voxels, so it is decoded in slabs of this many.
_SLAB_VOXEL_COUNT = 2**23


@dataclass
class Prediction:
    """Canonical arrays, cropped to the foreground. The slow remainder can run on another thread.

    Attributes:
        origin: The position of the crop in the canonical grid.
        raw_labels: Before clean-up.
        lesion_probabilities: (region, voxel), for the non-zero voxels of `raw_labels`.
        probabilities: (*space, region), if they were requested.
    """

    volume: Volume
    task: Task
    origin: tuple[int, ...]
    raw_labels: np.ndarray
    lesion_probabilities: np.ndarray
    probabilities: np.ndarray | None = None
    postprocessing: PostProcessing | None = None
    paper2d_scores: dict[str, float] = field(default_factory=dict)

    @property
    def metadata(self) -> CaseMetadata:
        return self.volume.metadata

    @cached_property
    def cleaned(self) -> CleanedLabels:
        if self.postprocessing is None:
            return CleanedLabels(self.raw_labels)
        voxel_mm3 = self.metadata.grid.voxel_mm3
        return self.postprocessing.apply(self.raw_labels, self.lesion_probabilities, self.task, voxel_mm3)

    def to_file_array(self, crop: np.ndarray) -> np.ndarray:
        grid = self.metadata.grid
        return grid.from_canonical(pad_crop(crop, self.origin, grid.canonical_shape))

    def to_volume_labels(self, labels: np.ndarray) -> np.ndarray:
        """Cropped canonical labels at the size of `volume.image`."""
        metadata = self.metadata
        if not metadata.is_resampled:
            return labels
        resampled = resample_labels(
            pad_crop(labels, self.origin, metadata.grid.canonical_shape), metadata.working_shape
        )
        return copy_crop(np.zeros(self.volume.image.shape[:3], np.uint8), resampled, metadata.origin)

    def compute_confidence(self) -> float:
        """The mean over regions of the mean probability in their masks. An empty mask counts as undecided."""
        labels = self.cleaned.labels[self.raw_labels != 0]
        masks = [self.task.compute_mask(labels, region) for region in self.task.regions]
        pairs = zip(self.lesion_probabilities, masks, strict=True)
        return float(np.mean([probabilities[mask].mean() if mask.any() else 0.5 for probabilities, mask in pairs]))


def decode_prediction(
    probabilities: Tensor, volume: Volume, codec: LabelCodec, keep_probabilities: bool = False
) -> Prediction:
    """From the (region, *space) probabilities of a cropped working volume."""
    region_count = len(codec.task.regions)
    origin, slabs = _resample_to_file(probabilities, volume.metadata)
    labels, lesion_probabilities, kept = [], [], []
    for slab in slabs:
        slab_labels, regions = codec.decode_labels(slab[None])[0], slab[:region_count]
        labels.append(slab_labels.cpu().numpy())
        indices = torch.from_numpy(np.flatnonzero(labels[-1] != 0)).to(slab.device)
        lesion_probabilities.append(regions.flatten(1)[:, indices].cpu().numpy())
        if keep_probabilities:
            kept.append(regions.movedim(0, -1).cpu().numpy())
    arrays = np.concatenate(labels), np.concatenate(lesion_probabilities, axis=1)
    return Prediction(volume, codec.task, origin, *arrays, np.concatenate(kept) if kept else None)


def _resample_to_file(probabilities: Tensor, metadata: CaseMetadata) -> tuple[tuple[int, ...], Iterator[Tensor]]:
    """The origin of the crop in the canonical grid, and its consecutive slabs."""
    if not metadata.is_resampled:
        return metadata.origin, iter([probabilities])
    origin, axes = [], []
    sizes = zip(metadata.working_shape, metadata.grid.canonical_shape, strict=True)
    for start, length, (working_size, file_size) in zip(metadata.origin, probabilities.shape[1:], sizes, strict=True):
        lower, upper, weights = compute_linear_weights(working_size, file_size)
        is_covered = (upper >= start) & (lower < start + length)
        origin.append(int(is_covered.argmax()))
        columns = lower - start + 1, upper - start + 1, weights  # The crop is padded by one voxel.
        axes.append([torch.from_numpy(column[is_covered]).to(probabilities.device) for column in columns])
    padded = functional.pad(probabilities, (1,) * 6)
    slab_size = max(_SLAB_VOXEL_COUNT // (len(axes[1][0]) * len(axes[2][0])), 1)

    def interpolate_slab(start: int) -> Tensor:
        slab, slab_axes = padded, [[column[start : start + slab_size] for column in axes[0]], *axes[1:]]
        for axis, (lower, upper, weights) in enumerate(slab_axes, start=1):
            weights = weights.view(-1, *[1] * (3 - axis))
            slab = slab.index_select(axis, lower).lerp_(slab.index_select(axis, upper), weights)
        return slab

    return tuple(origin), map(interpolate_slab, range(0, len(axes[0][0]), slab_size))
