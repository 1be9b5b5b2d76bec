"""The augmentation's options, its table of parameters, and the formulas that every device applies to that table."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from brats_lightning.runtime.devices import allocate_host_tensor
from brats_lightning.utils.errors import BratsError

# Coordinates are fixed-point integers, so every device rounds them to the same voxel.
FRACTION_BITS = 16
_UNIT = 1 << FRACTION_BITS
_NOISE_OFFSET_COUNT = 1 << 20
_MAX_ZOOM = 10
_DEFAULT_LOW_RESOLUTION = 0.25
_SLICE_THICKNESS_RANGE = 2, 7
# Most thick-slice scans are axial.
_THICK_AXIS_PROBABILITIES = 0.7, 0.15, 0.15


class PatchTable(NamedTuple):
    """One row of parameters for each patch, as NumPy arrays or as tensors.

    Attributes:
        volume_indices: (patch,) The case's index in the training set or, in a `VolumePool`, its slot.
        volume_shapes: (patch, 3)
        affines: (patch, 3, 4) Fixed-point matrices from a patch's voxel indices to the volume's.
        statistics: (patch, modality, 4) The `Intensities` of each cached modality.
        intensities: (patch, 4, channel) The gamma, scale, shift and noise deviation of each input channel.
        noise_offsets: (patch,) The index at which the patch's noise starts in `create_noise`'s result.
        resolutions: (patch, 3, 2) Along each axis, the simulated slice thickness in voxels and the slices' offset.
    """

    volume_indices: Any
    volume_shapes: Any
    affines: Any
    statistics: Any
    intensities: Any
    noise_offsets: Any
    resolutions: Any

    def split(self, batch_size: int) -> list[PatchTable]:
        starts = range(0, len(self.affines), batch_size)
        return [PatchTable(*(column[start : start + batch_size] for column in self)) for start in starts]

    def to_tensors(self, pin_memory: bool) -> PatchTable:
        tensors = map(torch.from_numpy, self)
        return PatchTable(*(tensor.pin_memory() if pin_memory else tensor for tensor in tensors))


@dataclass
class Augmentation:
    """The probability and strength of each transform of a patch.

    Args:
        flip: The flip probability, for each axis.
        affine: The probability of rotating and scaling.
        degrees: The largest rotation about each axis.
        zoom: The largest relative change of scale.
        intensity: The probability of scaling and shifting each modality.
        contrast: The largest relative scaling, and the largest shift.
        gamma: The probability of a gamma curve, between 0.7 and 1.5.
        noise: The probability of Gaussian noise, with a deviation of up to 0.3.
        low_resolution: The probability of simulating slices 2 to 7 voxels thick. By default 0.25, or 0 if `affine`,
            `intensity`, `gamma` and `noise` are all 0.
        modality_dropout: The probability that a patch lacks some modalities. Above 0, the model accepts cases with
            missing modalities, in training too.
    """

    flip: float = 0.5
    affine: float = 0.3
    degrees: float = 25.0
    zoom: float = 0.25
    intensity: float = 1.0
    contrast: float = 0.15
    gamma: float = 0.2
    noise: float = 0.1
    low_resolution: float | None = None
    modality_dropout: float = 0.0

    def __post_init__(self) -> None:
        probabilities = "flip", "affine", "intensity", "gamma", "noise", "low_resolution", "modality_dropout"
        for name, limit in (dict.fromkeys(probabilities, 1) | {"zoom": _MAX_ZOOM}).items():
            if not 0 <= (value := getattr(self, name) or 0) <= limit:
                raise BratsError(f"--model.augmentation.{name} must be from 0 to {limit}, got {value}.")

    @property
    def low_resolution_probability(self) -> float:
        if self.low_resolution is not None:
            return self.low_resolution
        return _DEFAULT_LOW_RESOLUTION * any((self.affine, self.intensity, self.gamma, self.noise))

    def draw_affines(self, origins: np.ndarray, patch_size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """`PatchTable.affines` for patches that start at `origins` and are transformed about their centres."""
        patch_count = len(origins)
        is_warped = rng.random((patch_count, 1)) < self.affine
        angles = rng.uniform(-self.degrees, self.degrees, (patch_count, 3)) * is_warped
        if patch_size[0] == 1:  # A slice rotates only in its plane.
            angles[:, 1:] = 0
        scales = (1 + self.zoom) ** (rng.uniform(-1, 1, (patch_count, 1)) * is_warped)
        signs = np.where(rng.random((patch_count, 3)) < self.flip, -1, 1)
        rotations = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        matrices = np.rint(rotations * (scales * signs)[:, None] * _UNIT)
        centre = (np.array(patch_size) - 1) / 2
        # The half voxel turns the later truncation into rounding.
        translations = np.rint((origins + centre + 0.5) * _UNIT - matrices @ centre)
        return np.concatenate([matrices, translations[..., None]], axis=2).astype(np.int32)

    def draw_intensities(self, is_present: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`PatchTable.intensities` and `PatchTable.noise_offsets`. `is_present` is (patch, channel)."""
        shape, patch_count = is_present.shape, len(is_present)
        has_gamma, has_jitter, has_noise = (
            rng.random((patch_count, 1)) < probability for probability in (self.gamma, self.intensity, self.noise)
        )
        columns = [
            np.where(has_gamma, rng.uniform(0.7, 1.5, shape), 1),
            rng.uniform(-self.contrast, self.contrast, shape) * has_jitter + 1,
            rng.uniform(-self.contrast, self.contrast, shape) * has_jitter,
            rng.uniform(0, 0.3, shape) * has_noise,
        ]
        intensities = np.stack(columns, axis=1).astype(np.float32)
        if self.modality_dropout:
            # One modality is dropped most often, each further one a third as often, and never the last.
            dropped_counts = np.minimum(rng.geometric(0.67, patch_count), is_present.sum(axis=1) - 1)
            dropped_counts *= rng.random(patch_count) < self.modality_dropout
            ranks = (rng.random(shape) + ~is_present).argsort(axis=1).argsort(axis=1)
            intensities[:, 1:] *= (ranks >= dropped_counts[:, None])[:, None]
        return intensities, rng.integers(_NOISE_OFFSET_COUNT, size=patch_count)

    def draw_resolutions(self, patch_count: int, patch_size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """`PatchTable.resolutions`."""
        axes = rng.choice(3, (patch_count, 1), p=_THICK_AXIS_PROBABILITIES)
        is_drawn = rng.random((patch_count, 1)) < self.low_resolution_probability
        is_thick = is_drawn & (axes == np.arange(3)) & (np.array(patch_size) > 1)
        thicknesses = np.where(is_thick, rng.uniform(*_SLICE_THICKNESS_RANGE, (patch_count, 1)), 1)
        return np.stack([thicknesses, is_thick * rng.random((patch_count, 1))], axis=2).astype(np.float32)


def compute_source_indices(affines: Any, volume_shapes: Any, axes: Sequence[Any]) -> tuple[Any, Any]:
    """For each patch voxel, the flat index of the nearest voxel in its volume, and whether that lies inside it.

    Nearest-neighbour sampling keeps image and labels aligned, and blurs nothing. `axes` holds the int32 voxel
    indices along each axis. It works on NumPy arrays and on tensors.
    """
    a, b, c, translation = (affines[:, :, column, None] for column in range(4))
    slice_terms = (translation + a * axes[0])[..., None]
    # Rows and columns share one axis, which keeps NumPy's inner loops long.
    plane_terms = ((b * axes[1])[..., None] + (c * axes[2])[:, :, None]).reshape(len(affines), 3, 1, -1)
    indices: Any = 0
    is_inside: Any = True
    for axis in range(3):
        coordinates = (slice_terms[:, axis] + plane_terms[:, axis]) >> FRACTION_BITS
        side = volume_shapes[:, axis, None, None]
        is_valid = (coordinates >= 0) & (coordinates < side)
        indices, is_inside = (indices * side + coordinates, is_inside & is_valid) if axis else (coordinates, is_valid)
    shape = len(affines), *map(len, axes)
    return (indices * is_inside).reshape(shape), is_inside.reshape(shape)


@functools.lru_cache(maxsize=1)
def create_noise(element_count: int) -> Tensor:
    """Gaussian noise for patches of `element_count` values. Unlike a device's generator, it is the same everywhere."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(element_count + _NOISE_OFFSET_COUNT, np.float32))


def apply_low_resolution(image: Tensor, resolutions: Tensor, is_sparse: bool) -> Tensor:
    """Average a (patch, channel, *space) image over thick slices, and interpolate back. Zeros stay zero."""
    channels_last = image.movedim(1, -1)
    for axis, size in enumerate(image.shape[2:]):
        if size == 1:
            continue
        indices: Any = np.flatnonzero(resolutions[:, axis, 0].numpy() > 1).tolist() if is_sparse else slice(None)
        if not indices:
            continue
        patches = channels_last[indices]
        matrices = _compute_slice_matrices(resolutions[indices, axis], size)
        result = matrices[:, None] @ patches.reshape(len(patches), math.prod(patches.shape[1 : axis + 1]), size, -1)
        result = result.view_as(patches) * (patches != 0)
        if is_sparse:
            channels_last[indices] = result
        else:
            channels_last = result
    return channels_last.movedim(-1, 1)


def _compute_slice_matrices(resolutions: Tensor, size: int) -> Tensor:
    """(patch, size, size). A thickness of 1 without an offset gives the identity."""
    thickness, offset = resolutions[:, :, None, None].unbind(1)
    slices, voxels = (
        torch.arange(-1, size + 1, device=resolutions.device),
        torch.arange(size, device=resolutions.device),
    )
    distances = ((slices[:, None] + offset) * thickness - voxels).abs()
    averaging = ((thickness + 1) / 2 - distances).clamp(0, 1)
    matrices = (1 - distances / thickness).clamp(min=0).mT @ averaging
    return matrices / matrices.sum(dim=2, keepdim=True)


def apply_intensity(image: Tensor, table: PatchTable, noise: Tensor, is_sparse: bool) -> Tensor:
    """Transform a (patch, channel, *space) image, channels last in memory, which it may overwrite. Zeros stay zero.

    With `is_sparse`, a transform runs only on the patches that drew it. That suits a CPU, but reads the table.
    """
    channels_last = image.movedim(1, -1)
    # The parameters are repeated along whole rows, because a CPU can't vectorise a loop over a few channels.
    rows = channels_last.reshape(len(image), -1, image.shape[-1] * image.shape[1])
    gamma, scale, shift, deviation = table.intensities.repeat(1, 1, image.shape[-1])[:, :, None].unbind(1)
    # A CPU converts booleans slowly.
    is_foreground = torch.ne(rows, 0, out=allocate_host_tensor(rows.shape, rows.dtype)) if is_sparse else rows != 0
    element_count = rows[0].numel()
    if is_sparse:
        parameters, offsets = table.intensities.numpy(), table.noise_offsets.numpy()
        for index in np.flatnonzero((parameters[:, 0] != 1).any(axis=1)).tolist():
            _apply_gamma(rows[index], gamma[index])
        torch.addcmul(shift, rows, scale, out=rows)
        for index in np.flatnonzero(parameters[:, 3].any(axis=1)).tolist():
            rows[index].addcmul_(noise[int(offsets[index]) :][:element_count].view_as(rows[index]), deviation[index])
    else:
        noise_indices = table.noise_offsets[:, None] + torch.arange(element_count, device=image.device)
        rows = torch.addcmul(shift, torch.where(gamma == 1, rows, _apply_gamma(rows.clone(), gamma)), scale)
        rows.addcmul_(noise[noise_indices].view_as(rows), deviation)
    return rows.mul_(is_foreground).view_as(channels_last).movedim(-1, 1)


def _apply_gamma(z_scores: Tensor, gamma: Tensor) -> Tensor:
    # In place: ((z / 3 + 1) ** gamma - 1) * 3. Brain intensities reach down to about three deviations below the mean.
    return z_scores.div_(3).add_(1).clamp_(min=1e-3).log_().mul_(gamma).exp_().sub_(1).mul_(3)
