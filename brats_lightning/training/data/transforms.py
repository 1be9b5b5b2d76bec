"""Users' TorchIO transforms, applied to each patch in worker processes."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchio as tio
from torch.utils.data import DataLoader

from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.training.data.augmentation import FRACTION_BITS, PatchTable
from brats_lightning.training.data.host_patches import ImageAndLabels, copy_patch
from brats_lightning.training.data.patch_queue import LPS_AFFINE
from brats_lightning.utils.errors import BratsError


@dataclass
class PatchTransformer:
    """Crops a patch, applies `transforms` to it, then flips and rotates the result as the table says."""

    entries: Sequence[CacheEntry]
    patch_size: tuple[int, ...]
    transforms: Sequence[tio.Transform]

    def iter_batches(self, tables: list[PatchTable], worker_count: int) -> Iterator[ImageAndLabels]:
        # Transforms draw from torch's global generator, so only separate processes keep them repeatable.
        loader: DataLoader[Any] = DataLoader(
            tables,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=self._transform_batch,
            num_workers=worker_count,
            # Python's default start method would import torch each epoch, and run a user's script again.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),
        )
        for result in loader:
            if isinstance(result, BratsError):
                raise result
            yield result

    def _transform_batch(self, table: Any) -> ImageAndLabels | BratsError:
        """Returns arrays, which travel through a pipe. Tensors would need /dev/shm, which containers keep small."""
        shape = (len(table.affines), *self.patch_size)
        images, labels = np.empty((*shape, table.statistics.shape[1]), np.float16), np.empty(shape, np.uint8)
        torch.default_generator.manual_seed(hash(tuple(table.noise_offsets.tolist())))
        centre = (np.array(self.patch_size) - 1) / 2
        try:
            for index, affine in enumerate(table.affines.copy()):
                patch = images[index], labels[index]
                volume = self.entries[table.volume_indices[index]].read_volume()
                origin = np.rint(affine @ [*centre, 1] / 2**FRACTION_BITS - centre - 0.5).astype(np.int32)
                crop_affine = np.column_stack([np.eye(3, dtype=np.int32), origin]) << FRACTION_BITS
                assert volume.labels is not None
                copy_patch((volume.image, volume.labels), crop_affine, patch)
                affine[:, 3] -= crop_affine[:, 3]
                copy_patch(self._transform_patch(*patch), affine, patch)
        except BratsError as error:
            return error
        return images, labels

    def _transform_patch(self, image: np.ndarray, labels: np.ndarray) -> ImageAndLabels:
        subject: Any = tio.Subject(
            image=tio.ScalarImage(tensor=torch.from_numpy(image.T.astype(np.float32)), affine=LPS_AFFINE),
            label=tio.LabelMap(tensor=torch.from_numpy(labels.T[None].copy()), affine=LPS_AFFINE),
        )
        for transform in self.transforms:
            subject = transform(subject)
        if (shape := subject["image"].numpy().T.shape) != image.shape:
            raise BratsError(f"--data.transforms must keep a patch's shape {image.shape}, but made it {shape}.")
        return subject["image"].numpy().T.astype(np.float16, "C"), subject["label"].numpy()[0].T.astype(np.uint8, "C")
