"""The scan signatures that format-1 checkpoints store. Their definition is part of that format, and can't change.

A signature is the signs of random projections of two modalities, sampled on a lattice. The fraction of bits in which
two differ is the angle between the scans over pi. No image can be recovered from it.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from brats_lightning.imaging.boxes import intersect_window

_BIT_COUNT = 512
_LATTICE_SHAPE = (48, 48, 48, 2)
# 12% of the bits is a correlation of 0.93. Different patients reach 0.65, which is 27%.
_MAX_DIFFERENT_FRACTION = 0.12
_BLOCK_SIZE = 512


def compute_signature(
    image: np.ndarray, channels: Sequence[int], origin: Sequence[int], working_shape: Sequence[int]
) -> str:
    """The hex signature of `image`, a (slice, row, column, modality) crop of z-scores at `origin` in `working_shape`.

    `channels` are the indices of SIGNATURE_MODALITIES. The first half's lattice is centred on the grid, which is
    invariant to skull-stripping. The second's is centred on the crop, which is invariant to cropping and padding.
    """
    stride = min(max(min(image.shape[:3]) // 16, 1), 4)
    grid_centre = [size // 2 - start for size, start in zip(working_shape, origin, strict=True)]
    crop_centre = [size // 2 for size in image.shape[:3]]
    return "".join(_project_lattice(image, channels, centre, stride) for centre in (grid_centre, crop_centre))


def _project_lattice(image: np.ndarray, channels: Sequence[int], centre: Sequence[int], stride: int) -> str:
    lattice = image[tuple(slice(index % stride, None, stride) for index in centre)]
    origin = [index // stride - _LATTICE_SHAPE[0] // 2 for index in centre]
    lattice_box, window_box = intersect_window(origin, _LATTICE_SHAPE[:3], lattice.shape[:3])
    values = np.stack([lattice[lattice_box][..., channel] for channel in channels], axis=-1, dtype=np.float32)
    positions, signs = _create_projection()
    terms = np.zeros(positions.size, np.float32)
    terms[positions[window_box]] = values.clip(-3, 3) * signs[window_box]
    sums = terms.reshape(-1, _BIT_COUNT).sum(axis=0)
    bits = sums > 0
    if not sums.all():  # An empty sum takes a bit from the scan's content, so that tiny scans don't agree by default.
        samples = np.zeros(_LATTICE_SHAPE, np.float32)  # The padding determines the rounding of the sum.
        samples[window_box] = np.abs(values)
        filler = np.random.RandomState(int(samples.sum() * 8) % 2**32).randint(2, size=_BIT_COUNT)
        bits = np.where(sums == 0, filler, bits)
    return np.packbits(bits).tobytes().hex()


@cache
def _create_projection() -> tuple[np.ndarray, np.ndarray]:
    """The position among the summed terms, and the sign, of each lattice point."""
    random = np.random.RandomState(0)  # NumPy guarantees that this generator's stream never changes.
    size = int(np.prod(_LATTICE_SHAPE))
    positions = np.empty(_LATTICE_SHAPE, np.intp)
    positions.ravel()[random.permutation(size)] = np.arange(size)
    return positions, (random.randint(2, size=size).astype(np.float32) * 2 - 1)[positions]


def find_signature_matches(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The index pairs of signatures that come from one scan."""
    if not first or not second:
        return
    second_signs = _decode_signs(second).transpose(0, 2, 1)
    for start in range(0, len(first), _BLOCK_SIZE):
        agreement = _decode_signs(first[start : start + _BLOCK_SIZE]) @ second_signs
        rows, columns = (agreement.max(axis=0) >= _BIT_COUNT * (1 - 2 * _MAX_DIFFERENT_FRACTION)).nonzero()
        yield from zip((rows + start).tolist(), columns.tolist(), strict=True)


def _decode_signs(signatures: Sequence[str]) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(bytes.fromhex("".join(signatures)), np.uint8))
    return np.ascontiguousarray(bits.reshape(len(signatures), 2, _BIT_COUNT).transpose(1, 0, 2), np.float32) * 2 - 1
