"""One network with all that it needs to turn a volume into probabilities."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from brats_lightning.datasets.editions import Edition
from brats_lightning.datasets.volume import Volume
from brats_lightning.imaging.boxes import copy_crop
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.inference.preprocessing import Preprocessing, resize_slices
from brats_lightning.inference.sliding_window import SlidingWindowInferer
from brats_lightning.networks.base import get_heads
from brats_lightning.runs.checkpoint import CheckpointMetadata
from brats_lightning.runtime.devices import disable_kernel_search
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError


class Predictor:
    def __init__(self, network: nn.Module, metadata: CheckpointMetadata) -> None:
        self.network, self.metadata, self.dimensions = network, metadata, metadata["dimensions"]
        self.task = Task.from_dict(metadata["task"])
        self.codec = LabelCodec(self.task, metadata["outputs"])
        self.preprocessing = Preprocessing(**metadata["preprocessing"]).resolve(self.task)
        self.modalities: list[str] = self.preprocessing.modalities or []
        self.windows = SlidingWindowInferer(**metadata["windows"])
        self.edition = Edition(task=self.task, **metadata["edition"])
        thresholds = metadata["postprocessing"]
        self.postprocessing = None if thresholds is None else PostProcessing(**thresholds)

    def compute_logits(self, volume: Volume, device: torch.device, flips: bool = False) -> Tensor:
        """(1, channel, *space) over the field of view, at the size that the network sees."""
        intensities = torch.tensor([volume.metadata.intensities], device=device)
        z_scores = self._crop_field_of_view(volume, volume.image, device)
        image = self.preprocessing.transform_image(z_scores, intensities, volume.metadata.format.modalities)
        logits = self._apply_windows(image)
        if flips:
            axes = range(-self.dimensions, 0)
            axis_sets = [subset for size in range(self.dimensions) for subset in itertools.combinations(axes, size + 1)]
            logits = logits.float()
            for flipped_axes in axis_sets:
                logits = logits + self._apply_windows(image.flip(flipped_axes)).flip(flipped_axes)
            logits = logits / (len(axis_sets) + 1)
        # One layout for what follows: arithmetic over a few interleaved channels can't be vectorised.
        logits = logits.contiguous().float()
        if not logits.sum().isfinite():
            raise BratsError(
                f"The network's output for {volume.metadata.case.id} is NaN or infinite. "
                "Its weights have diverged, or it needs --trainer.precision 32."
            )
        return logits

    def crop_labels(self, volume: Volume, device: torch.device) -> Tensor:
        """The (1, *space) labels that go with `compute_logits`."""
        assert volume.labels is not None
        return self.preprocessing.transform_labels(self._crop_field_of_view(volume, volume.labels, device))

    def compute_probabilities(self, logits: Tensor, volume: Volume) -> Tensor:
        """(region, *space) over the cropped volume."""
        probabilities = self.codec.compute_probabilities(logits)
        if self.preprocessing.field_of_view is None:
            return probabilities[0]
        origin, size = self.preprocessing.get_field_of_view(volume.metadata, volume.image.shape[:3])
        if self.preprocessing.resize:
            probabilities = resize_slices(probabilities, size[1:])
        return _pad_crop(probabilities[0], origin, volume.image.shape[:3])

    def _apply_windows(self, image: Tensor) -> Tensor:
        with disable_kernel_search():
            return self.windows.apply(lambda part: get_heads(self.network(part), part.ndim)[0], image, self.dimensions)

    def _crop_field_of_view(self, volume: Volume, array: np.ndarray, device: torch.device) -> Tensor:
        origin, size = self.preprocessing.get_field_of_view(volume.metadata, array.shape[:3])
        crop = copy_crop(np.zeros((*size, *array.shape[3:]), array.dtype), array, origin)
        return torch.from_numpy(crop)[None].to(device)


def _pad_crop(crop: Tensor, origin: Sequence[int], shape: Sequence[int]) -> Tensor:
    padded = crop.new_zeros((len(crop), *shape))
    copy_crop(padded.movedim(0, -1), crop.movedim(0, -1), [-start for start in origin])
    return padded
