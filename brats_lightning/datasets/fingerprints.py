"""Recognise a scan after it was renamed, rescaled, shifted, mirrored, resampled, slightly rotated or partly cropped.

A modality's fingerprint compares the magnitudes of 1,024 low spatial frequencies with those of their neighbours.
Magnitudes don't depend on translation, and no image can be recovered from one bit each, without phases. Checkpoints
store fingerprints, so their definition is part of the checkpoint format.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

ScanFingerprint = dict[str, str]

_BYTE_COUNT = 128
# Half-integers, so that no frequency is its own mirror image.
_FREQUENCIES = np.arange(-8.5, 9)
_SUPERIOR_START = 8  # The spectrum of a real image is symmetric, so this axis starts at -0.5.
_MIN_FREQUENCY = 3  # Lower frequencies describe the anatomy that all patients share.
_PERIOD_PER_WIDTH = 1.15  # Gives wavelengths of 19 to 50 mm in an adult brain.
_CLIPPED_FRACTION = 0.15  # At each end, so that neither a lesion nor the brain's dark rim dominates.
_MIN_LATTICE_SIZE = 44  # A stride of 3 mm in an adult brain. At 4 mm, aliasing makes near-copies differ.
_MIN_VOXEL_COUNT = 1000
_MAX_ASPECT_RATIO = 3

# For 0, 1, 2 and more shared modalities. benchmarks/fingerprints.py measures the margins.
_MIN_SIMILARITIES = np.array([np.inf, 0.42, 0.38, 0.35], np.float32)
_SCREENING_TOLERANCE = 0.12
_BLOCK_SIZE = 256


def compute_fingerprint(scans: Mapping[str, np.ndarray]) -> ScanFingerprint:
    """A hex string for each modality in `scans`, except constant ones, which identify no patient.

    The arrays are 0 outside the anatomy and cropped to it, with isotropic voxels and axes (superior, posterior, left).
    """
    return {modality: code.hex() for modality, scan in scans.items() if (code := _encode_scan(scan))}


def _encode_scan(scan: np.ndarray) -> bytes:
    stride = max(int(math.cbrt(scan.size) / _MIN_LATTICE_SIZE), 1)
    lattice = scan[::stride, ::stride, ::stride].astype(np.float32, order="C")
    foreground = lattice != 0
    step = 1 + (lattice.size > 50_000)  # A subsample is enough for the quantiles and the mean.
    samples = np.sort(lattice[::step, ::step, ::step], axis=None)
    samples = samples[samples != 0]
    clipped_count = int(samples.size * _CLIPPED_FRACTION)
    if samples.size < _MIN_VOXEL_COUNT or max(scan.shape) > _MAX_ASPECT_RATIO * min(scan.shape):
        return _hash_scan(scan)
    low, high = samples[clipped_count], samples[-1 - clipped_count]
    if low == high:
        return _hash_scan(scan)
    lattice.clip(low, high, out=lattice)
    lattice -= samples.clip(low, high).mean()
    lattice *= foreground
    # The axial projection's area is unchanged by missing slices at the top or bottom.
    width = math.sqrt(np.count_nonzero(foreground.any(axis=0)))
    spectrum = np.log(_compute_magnitudes(lattice, width * _PERIOD_PER_WIDTH) / (high - low) + 1e-6)
    sums = spectrum[:-2] + spectrum[1:-1] + spectrum[2:]
    sums = sums[:, :-2] + sums[:, 1:-1] + sums[:, 2:]
    sums = sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:]
    left, right = (spectrum[1:-1, 1:-1, 1:-1] - sums / 27).take(_select_frequencies())
    # Mirroring leaves the first half of the bits unchanged, and inverts the second.
    return np.packbits([left + right > 0, left > right]).tobytes()


def _hash_scan(scan: np.ndarray) -> bytes:
    """A digest of the voxels' positions and ranks, for scans too small, thin or uniform to differ in their spectra."""
    positions = np.argwhere(scan)
    levels, ranks = np.unique(scan[scan != 0], return_inverse=True)
    if levels.size < 2:
        return b""
    return hashlib.shake_128(np.c_[positions - positions[0], ranks].astype("<i4").tobytes()).digest(_BYTE_COUNT)


def _compute_magnitudes(lattice: np.ndarray, period: float) -> np.ndarray:
    """The magnitude of the Fourier transform at _FREQUENCIES, in cycles per `period` voxels."""
    slice_count, row_count, column_count = lattice.shape
    angles = np.outer(_FREQUENCIES * (2 * math.pi / period), np.arange(max(lattice.shape))).astype(np.float32)
    parts = np.array([np.cos(angles), np.sin(angles)])
    basis = parts[0] + 1j * parts[1]
    real, imaginary = parts[:, _SUPERIOR_START:, :slice_count] @ lattice.reshape(slice_count, -1)
    planes = np.empty(real.shape, np.complex64)
    planes.real, planes.imag = real, imaginary
    columns = planes.reshape(-1, column_count) @ basis[:, :column_count].T
    return np.abs(basis[:, :row_count] @ columns.reshape(len(planes), row_count, -1))


@cache
def _select_frequencies() -> np.ndarray:
    """Flat indices into the spectrum's interior: the lowest frequencies with left > 0, and their mirror images."""
    axis = _FREQUENCIES[1:-1]
    superior, posterior, left = np.meshgrid(axis[_SUPERIOR_START:], axis, axis, indexing="ij")
    squared_norms = superior**2 + posterior**2 + left**2
    indices = np.flatnonzero((left > 0) & (squared_norms > _MIN_FREQUENCY**2))
    indices = indices[np.argsort(squared_norms.take(indices), kind="stable")[: _BYTE_COUNT * 4]]
    return np.array([indices, indices - (2 * left.take(indices)).astype(int)])


def find_matches(first: Sequence[ScanFingerprint], second: Sequence[ScanFingerprint]) -> Iterator[tuple[int, int]]:
    """The index pairs of fingerprints that come from one scan, judged by the modalities that both have."""
    modalities = sorted(set().union(*first) & set().union(*second))
    if not modalities:
        return
    first_codes, first_present = _decode_fingerprints(first, modalities)
    second_codes, second_present = _decode_fingerprints(second, modalities)
    second_signs = _extract_screening_signs(second_codes, second_present)
    counts = np.arange(len(modalities) + 1)
    thresholds = _MIN_SIMILARITIES.take(counts, mode="clip")
    min_products = (thresholds - _SCREENING_TOLERANCE) * counts.clip(1) * (second_signs.shape[1] // len(modalities))
    for start in range(0, len(first), _BLOCK_SIZE):
        codes, present = first_codes[start : start + _BLOCK_SIZE], first_present[start : start + _BLOCK_SIZE]
        shared_counts = (present.astype(np.float32) @ second_present.T).astype(np.uint8)
        # A quarter of the bits rules out nearly all pairs.
        candidates = _extract_screening_signs(codes, present) @ second_signs.T >= min_products[shared_counts]
        for row in np.flatnonzero(candidates.any(axis=1)).tolist():
            columns = np.flatnonzero(candidates[row])
            similarities = _compare_codes(codes[row], second_codes[columns], present[row] & second_present[columns])
            for column in columns[similarities >= thresholds[shared_counts[row, columns]]].tolist():
                yield start + row, column


def compute_similarities(fingerprint: ScanFingerprint, others: Sequence[ScanFingerprint]) -> np.ndarray:
    """The correlation of `fingerprint`'s bits with each of `others`: 1 for a copy, and near 0 for another patient."""
    codes, present = _decode_fingerprints([fingerprint, *others], list(fingerprint))
    return _compare_codes(codes[0], codes[1:], present[1:])


def _decode_fingerprints(
    fingerprints: Sequence[ScanFingerprint], modalities: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The (fingerprint, modality, half, word) codes, and the (fingerprint, modality) mask of those that exist."""
    missing = "00" * _BYTE_COUNT
    data = b"".join(bytes.fromhex(entry.get(name, missing)) for entry in fingerprints for name in modalities)
    codes = np.frombuffer(data, np.uint64).reshape(len(fingerprints), len(modalities), 2, _BYTE_COUNT // 16)
    return codes, np.array([[name in entry for name in modalities] for entry in fingerprints], bool)


def _extract_screening_signs(codes: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Every other byte of the mirror-invariant half as -1 and 1, with 0 for missing modalities."""
    bits = np.unpackbits(codes.view(np.uint8)[:, :, 0, ::2], axis=-1).view(np.int8)
    return ((bits * 2 - 1) * present[..., None]).reshape(len(codes), -1).astype(np.float32)


def _compare_codes(code: np.ndarray, others: np.ndarray, shared: np.ndarray) -> np.ndarray:
    correlations = 1 - np.bitwise_count(code ^ others).sum(axis=-1) / (_BYTE_COUNT * 2)
    symmetric, antisymmetric = (correlations * shared[..., None]).sum(axis=1).T
    return (symmetric + np.abs(antisymmetric)) / (2 * shared.sum(axis=1).clip(1))
