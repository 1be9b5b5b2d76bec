"""Cover the same field of view with another number of voxels, one axis at a time."""

from collections.abc import Sequence

import numpy as np

from brats_lightning.imaging.components import label_components

_NEGLIGIBLE_WEIGHT = 0.05


def compute_linear_weights(source_size: int, target_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each target voxel, the indices of its two source neighbours and the weight of the second."""
    positions = ((np.arange(target_size) + 0.5) * (source_size / target_size) - 0.5).clip(0, source_size - 1)
    lower = positions.astype(np.intp)
    return lower, np.minimum(lower + 1, source_size - 1), (positions - lower).astype(np.float32)


def resample_scan(scan: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Linearly. A voxel that would mix in the zero background becomes 0, since a dark rim would shift the z-scores."""
    # Axes that shrink go first, which leaves less work for the others.
    for axis in np.argsort(np.divide(shape, scan.shape)).tolist():
        if scan.shape[axis] != shape[axis]:
            lower, upper, weights = compute_linear_weights(scan.shape[axis], shape[axis])
            first, second, weights = (
                scan.take(lower, axis),
                scan.take(upper, axis),
                weights.reshape(-1, *[1] * (2 - axis)),
            )
            scan = np.multiply(first, 1 - weights, dtype=np.float32)
            scan += np.multiply(second, weights, dtype=np.float32)
            scan *= ((first != 0) | (weights > 1 - _NEGLIGIBLE_WEIGHT)) & (
                (second != 0) | (weights < _NEGLIGIBLE_WEIGHT)
            )
    return scan


def resample_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """By nearest neighbour. A lesion that falls between the new voxels keeps the one nearest to it."""
    ratios = np.divide(labels.shape, shape)
    indices = [((np.arange(size) + 0.5) * ratio).astype(np.intp) for size, ratio in zip(shape, ratios, strict=True)]
    result = np.ascontiguousarray(labels[np.ix_(*indices)])
    if ratios.max() > 1 and labels.any():
        components, component_count = label_components(labels != 0)
        is_lost = np.bincount(components[np.ix_(*indices)].ravel(), minlength=component_count + 1) == 0
        if is_lost[1:].any():
            positions = np.argwhere(is_lost[components] & (labels != 0))
            result[tuple(((positions + 0.5) / ratios).astype(np.intp).T)] = labels[tuple(positions.T)]
    return result
