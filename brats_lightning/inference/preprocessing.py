"""From cached z-scores to what one network takes. Training and inference share it, and the checkpoint stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from brats_lightning.datasets.volume import CaseMetadata
from brats_lightning.presets.tasks import find_modality
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError


@dataclass
class Preprocessing:
    """What the network sees of a case.

    Args:
        modalities: The input channels, in this order. By default, all of the task's. Only these must be on disk.
        normalisation: `zscore` over the brain, or `minmax` to the range 0 to 1. Each scan has its own.
        field_of_view: Slices, rows and columns to take from the centre of the grid. By default, the whole brain.
            Whatever lies outside is predicted as background.
        first_slice: Start the field of view at this slice instead of centring it.
        resize: Rows and columns to resize each slice to.
    """

    modalities: list[str] | None = None
    normalisation: Literal["zscore", "minmax"] = "zscore"
    field_of_view: tuple[int, int, int] | None = None
    first_slice: int | None = None
    resize: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.modalities is not None and not 0 < len(self.modalities) == len(set(self.modalities)):
            raise BratsError("--data.preprocessing.modalities must name at least one modality, and each once.")
        if self.field_of_view is None and (self.resize or self.first_slice is not None):
            raise BratsError("--data.preprocessing.resize and first_slice need a field_of_view.")
        if min((*(self.field_of_view or ()), *(self.resize or ()), 1)) < 1:
            raise BratsError("--data.preprocessing.field_of_view and resize must be positive.")

    def resolve(self, task: Task) -> Preprocessing:
        """With `modalities` named as the task names them."""
        modalities = [find_modality(name, task.modalities) or name for name in self.modalities or task.modalities]
        if unknown := [name for name in modalities if name not in task.modalities]:
            raise BratsError(
                f"--data.preprocessing.modalities names {unknown[0]}, but the task has {list(task.modalities)}."
            )
        return replace(self, modalities=modalities)

    def get_field_of_view(self, metadata: CaseMetadata, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """Its origin and size, in a cropped volume of `shape`."""
        if self.field_of_view is None:
            return [0, 0, 0], list(shape)
        origin = [(full - size) // 2 for full, size in zip(metadata.working_shape, self.field_of_view, strict=True)]
        if self.first_slice is not None:
            origin[0] = self.first_slice
        return [a - b for a, b in zip(origin, metadata.origin, strict=True)], list(self.field_of_view)

    def get_channels(self, stored_modalities: Sequence[str]) -> list[int]:
        """The index of each input channel among a volume's."""
        return [stored_modalities.index(modality) for modality in self.modalities or stored_modalities]

    def transform_image(self, z_scores: Tensor, intensities: Tensor, stored_modalities: Sequence[str]) -> Tensor:
        """(batch, *space, modality) from the cache as (batch, channel, *space) in float32, channels last in memory.

        `intensities` is (batch, modality, 4), each row an `Intensities`.
        """
        if (channels := self.get_channels(stored_modalities)) != list(range(len(stored_modalities))):
            z_scores = torch.stack([z_scores[..., channel].float() for channel in channels], dim=-1)
            intensities = torch.stack([intensities[:, channel] for channel in channels], dim=1)
        image = z_scores.float().movedim(-1, 1)
        if self.normalisation == "minmax":
            mean, deviation, minimum, maximum = intensities[:, :, None, None, None].unbind(-1)
            image = (image * deviation + mean - minimum) / (maximum - minimum) * (image != 0)
        image = resize_slices(image, self.resize) if self.resize else image
        return image.movedim(1, -1).contiguous().movedim(-1, 1)

    def transform_labels(self, labels: Tensor) -> Tensor:
        """(batch, *space) labels at the size of `transform_image`'s result."""
        return functional.interpolate(labels, self.resize, mode="nearest-exact") if self.resize else labels


def resize_slices(tensor: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(tensor, (tensor.shape[2], *size), mode="trilinear")
