"""Separate the anatomy from a background that is not exactly 0: a constant, NaN, interpolation ringing or noise."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brats_lightning.imaging.boxes import find_bounding_box

# Thresholds, as fractions of the anatomy's typical intensity. Ringing stays below the last.
_FAINT_THRESHOLD, _NOISE_THRESHOLD, _RINGING_THRESHOLD = 0.15, 0.12, 0.3
_MIN_LINE_COUNT = 8


class _Background(NamedTuple):
    """`level` is the background's value. Unless `is_exact`, the background varies around it.

    Attributes:
        scale: The anatomy's typical distance from `level`.
        is_signed: Whether much of the anatomy lies below `level`.
    """

    level: float
    is_exact: bool = True
    scale: float = 1.0
    is_signed: bool = False


def zero_background(scans: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A case's co-registered 3D scans, with 0 outside the anatomy and non-zero values inside it.

    A scan whose background is already 0, or which has none, is returned as the same object. NaN inside the anatomy
    is kept. No input is modified.
    """
    results = list(scans)
    backgrounds = [_estimate_background(scan) for scan in scans]
    nan_indices = [index for index, background in enumerate(backgrounds) if math.isnan(background.level)]
    if nan_indices:
        for index, scan in zip(nan_indices, _zero_nan_background([scans[i] for i in nan_indices]), strict=True):
            results[index], backgrounds[index] = scan, _estimate_background(scan)
    for index, background in enumerate(backgrounds):
        if background.is_exact and background.level != 0 and math.isfinite(background.level):
            results[index] = _zero_constant_background(results[index], background.level)

    exact_scans = [scan for scan, background in zip(results, backgrounds, strict=True) if background.is_exact]
    pending = []
    for index, background in enumerate(backgrounds):
        if not background.is_exact:
            donor = next((scan for scan in exact_scans if _has_same_anatomy(results[index], background, scan)), None)
            if donor is None:
                pending.append(index)
            else:
                results[index] = _apply_mask(results[index], donor != 0)
    if pending:
        mask = _estimate_mask([results[i] for i in pending], [backgrounds[i] for i in pending])
        for index in pending if mask.any() else ():
            results[index] = _apply_mask(results[index], mask, backgrounds[index].level)
    return results


def _estimate_background(scan: np.ndarray) -> _Background:
    """Classify the background from the corners and from a few lines of voxels along each axis."""
    if not scan.size:
        return _Background(0)
    corners = scan[tuple(slice(None, None, max(size - 1, 1)) for size in scan.shape)].ravel().tolist()
    if 2 * sum(map(math.isnan, corners)) >= len(corners):
        return _Background(math.nan)
    # A neck or a tight crop may fill up to half of the corners.
    corners = sorted(value for value in corners if not math.isnan(value))
    level = float(max(corners[(len(corners) - 1) // 2], corners[len(corners) // 2], key=corners.count))
    is_constant = 2 * corners.count(level) >= len(corners)
    if math.isinf(level):
        return _Background(level)

    # The second pass is for anatomy that is off centre, or that nearly fills the field of view.
    for line_count, spacing in ((4, 7), (24, 24)):
        lines = _sample_lines(scan, line_count, spacing)
        if scan.dtype.kind == "f":
            lines[~np.isfinite(lines)] = level
        lines -= level
        magnitudes = np.abs(lines)
        scale = float(np.vdot(magnitudes, magnitudes) / (magnitudes.sum() or 1))
        # Each line's first voxel of anatomy. It is 0 if there is no anatomy, or no background before it.
        surfaces = (magnitudes > _FAINT_THRESHOLD * scale).argmax(axis=1) * (magnitudes.max(axis=1) > scale / 2)
        # A blurred edge rises monotonically from the background to the anatomy, whereas ringing and noise oscillate.
        is_outside = np.arange(1, lines.shape[1]) < surfaces[:, None]
        oscillating_count = np.count_nonzero(((lines[:, 1:] < lines[:, :-1]) & is_outside).any(axis=1))
        if (crossing_count := np.count_nonzero(surfaces > 2)) >= 2 * _MIN_LINE_COUNT:
            break

    if oscillating_count > max(crossing_count / 2, _MIN_LINE_COUNT):
        tissue, background = lines[magnitudes > _FAINT_THRESHOLD * scale], magnitudes[:, 1:][is_outside]
        is_dark_margin = abs(level) < 0.2 * scale and (surfaces > 1).mean() > 0.15
        # Otherwise it is homogeneous tissue around a lesion, or an image of noise.
        if is_dark_margin or np.median(background) < 0.01 * scale:
            return _Background(level, False, scale, bool((tissue < 0).mean() > 0.1))
    if is_constant and level != 0 and scale > 0 and (scan[::2, ::2, ::2] == level).mean() > 0.15:
        return _Background(level)
    return _Background(0)


def _sample_lines(scan: np.ndarray, count: int, spacing: int) -> np.ndarray:
    """`count` squared lines along each axis, `1 / spacing` of the size apart. Shorter ones repeat their last value."""
    steps = [max(size // spacing, 1) for size in scan.shape]
    x, y, z = (
        slice(start := max(size - step * (count - 1), 0) // 2, start + step * count, step)
        for size, step in zip(scan.shape, steps, strict=True)
    )
    views = scan[x, y], scan[x, :, z].transpose(0, 2, 1), scan[:, y, z].transpose(1, 2, 0)
    blocks = [view.reshape(-1, view.shape[2]) for view in views]
    lines = np.empty((sum(map(len, blocks)), max(scan.shape)))
    start = 0
    for block in blocks:
        rows = lines[start : (start := start + len(block))]
        rows[:, : block.shape[1]], rows[:, block.shape[1] :] = block, block[:, -1:]
    return lines


def _zero_nan_background(scans: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = []
    for scan in scans:
        is_nan = np.isnan(scan)
        result = np.where(is_nan, 0, scan)
        holes = _label_holes(~is_nan)
        points = np.unravel_index(np.flatnonzero(holes), scan.shape)
        if points[0].size:
            # Zeros that became NaN with the background are holes in every scan's mask, or were clipped in dark tissue.
            was_zero = np.all([np.isnan(other[points]) for other in scans], axis=0) & (len(scans) > 1)
            threshold = _FAINT_THRESHOLD * np.abs(result[::2, ::2, ::2][~is_nan[::2, ::2, ::2]]).mean()
            for offset in itertools.product((-1, 0, 1), repeat=3):
                neighbours = scan[tuple(indices + step for indices, step in zip(points, offset, strict=True))]
                was_zero |= (neighbours > 0) & (neighbours < threshold)
            result[points] = np.where(np.isin(holes[points], holes[points][was_zero]), 0, np.nan)
        results.append(result if not is_nan.all() else scan)
    return results


def _label_holes(mask: np.ndarray) -> np.ndarray:
    """Label the components outside `mask` that touch no face of its bounding box. All else is 0."""
    import cc3d

    holes, box = np.zeros(mask.shape, np.uint32), find_bounding_box(mask)
    if mask[box].size:
        labels = cc3d.connected_components(np.pad(~mask[box], 1, constant_values=True).view(np.uint8), connectivity=26)
        labels[labels == labels[0, 0, 0]] = 0
        holes[box] = labels[1:-1, 1:-1, 1:-1]
    return holes


def _zero_constant_background(scan: np.ndarray, level: float) -> np.ndarray:
    mask = scan != level
    if scan.min() < level < scan.max():  # Then tissue can have the background's value.
        mask |= _label_holes(mask) != 0
    return _apply_mask(scan, mask)


def _compute_contrast(scan: np.ndarray, background: _Background) -> np.ndarray:
    """Each voxel's distance from the background: about 1 in typical tissue. Non-finite voxels count as background."""
    contrast = np.subtract(scan, background.level, dtype=np.float32)
    contrast *= 1 / background.scale
    if scan.dtype.kind == "f":
        contrast[~np.isfinite(contrast)] = 0
    return np.abs(contrast, out=contrast) if background.is_signed else contrast


def _has_same_anatomy(scan: np.ndarray, background: _Background, clean_scan: np.ndarray) -> bool:
    """Whether the mask of `clean_scan` fits `scan`. Another field of view, or a skull in only one, prevents that."""
    lattice = tuple(slice(None, None, max(size // 32, 1)) for size in scan.shape)
    contrast, mask = _compute_contrast(scan[lattice], background), clean_scan[lattice] != 0
    is_bright = contrast > 0.5
    return bool(
        np.count_nonzero(is_bright & mask) > 0.97 * np.count_nonzero(is_bright)
        and np.count_nonzero(mask & (np.abs(contrast) > 0.05)) > 0.85 * np.count_nonzero(mask)
    )


def _estimate_mask(scans: Sequence[np.ndarray], backgrounds: Sequence[_Background]) -> np.ndarray:
    import cc3d

    def compute_mean_contrast(box: tuple[slice, ...]) -> np.ndarray:
        # Averaged, because tissue that is dark in one modality is often bright in another.
        total = _compute_contrast(scans[0][box], backgrounds[0])
        for scan, background in zip(scans[1:], backgrounds[1:], strict=True):
            total += _compute_contrast(scan[box], background)
        return total / len(scans)

    # Noise reaches the corners, and needs a lower threshold than ringing, which is strong only beside the anatomy.
    corners = map(compute_mean_contrast, itertools.product((slice(4), slice(-4, None)), repeat=3))
    noise_ceiling = float(np.median([np.abs(corner).max() for corner in corners]))
    threshold = _RINGING_THRESHOLD
    if noise_ceiling > 0.003:
        threshold = min(max(1.5 * noise_ceiling, _NOISE_THRESHOLD), threshold)

    mask = np.empty(scans[0].shape, bool)
    for start in range(0, len(mask), 8):  # In slabs, which stay in the CPU cache.
        mask[start : start + 8] = compute_mean_contrast((slice(start, start + 8),)) > threshold
    if not mask.any():
        return mask
    box = find_bounding_box(mask)
    labels = cc3d.connected_components(mask[box].view(np.uint8), connectivity=6)
    sizes = cc3d.statistics(labels, no_slice_conversion=True)["voxel_counts"]
    sizes[0] = 0
    tissue = (sizes > 0.01 * sizes.max())[labels]
    # Bone, sinuses and fluid are dark, and may open to the outside, but tissue encloses them along every axis.
    mask[box] = _fill_between(tissue, 0) & _fill_between(tissue, 1) & _fill_between(tissue, 2)
    return mask


def _fill_between(mask: np.ndarray, axis: int) -> np.ndarray:
    """Where `mask` is true on both sides along `axis`."""
    first = mask.argmax(axis, keepdims=True)
    stop = (mask.shape[axis] - np.flip(mask, axis).argmax(axis, keepdims=True)) * mask.any(axis, keepdims=True)
    indices = np.arange(mask.shape[axis], dtype=np.int32).reshape([-1 if i == axis else 1 for i in range(3)])
    return (indices >= first.astype(np.int32)) & (indices < stop.astype(np.int32))


def _apply_mask(scan: np.ndarray, mask: np.ndarray, missing_value: float | None = None) -> np.ndarray:
    """Zero `scan` outside `mask`. Zeros inside it become a negligible value, and so stay in the foreground."""
    if missing_value is not None:
        mask = mask & (scan != missing_value)
    result = np.where(mask, scan, 0)
    is_zero = mask & (result == 0)
    if is_zero.any():
        result = result.astype(np.float32, copy=False)
        result[is_zero] = 1e-6 * np.abs(result[::2, ::2, ::2]).max(initial=1e-6)
    return result
