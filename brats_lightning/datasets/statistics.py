"""Cheap statistics of a case's scans, and their aggregates over a training set. Input checks compare the two."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import TypedDict

import numpy as np

from brats_lightning.imaging.boxes import Box

QUANTILE_LEVELS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.995)
_MIN_VOXEL_COUNT, _MIN_STENCIL_COUNT = 1000, 50
# Four corners of a cube. Their signed sums are an isotropic gradient.
_STENCIL = (0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)
_GRADIENT_WEIGHTS = 2 * np.array(_STENCIL, np.float32).T - 1
# How a flip of each axis changes the edge features.
_MIRROR_SIGNS = np.array([(-1, -1, 1, 1, 1), (-1, 1, -1, 1, 1), (1, -1, -1, 1, 1)], np.float32)
# Scans whose edges agree at least this well are aligned, which spares them the search for a better alignment.
_ALIGNED_AGREEMENT = 0.13
_MIN_SHIFT_MM = 4.0


class Misalignment(TypedDict):
    """The edges of `modalities` agree with those of `anchors` much better after a shift, or a flip and a shift."""

    modalities: list[str]
    anchors: list[str]
    mirror_axis: int | None
    shift_mm: list[float]
    agreement: float
    corrected_agreement: float


class CaseStatistics(TypedDict):
    """Keyed by modality, or by `format_pair`. Scans that are tiny or have no texture are left out.

    Attributes:
        foreground_ml: The volume that is non-zero in any scan, counted on a lattice.
        skull_scores: The fraction of rays from the centre that cross a dark layer just below a bright surface.
        profiles: The foreground's z-scores at `QUANTILE_LEVELS`, then two texture values: the skewness of local
            detail, and the correlation of local contrast with intensity. Thin bright structures raise both.
        detail_correlations: Correlations of local detail, which neither a bias field nor a large lesion changes.
        edge_agreements: The correlation of two scans' edge orientations: 0 if unrelated, and 1 for a copy.
    """

    foreground_ml: float
    volumes_ml: dict[str, float]
    skull_scores: dict[str, float]
    profiles: dict[str, list[float]]
    correlations: dict[str, float]
    detail_correlations: dict[str, float]
    edge_agreements: dict[str, float]
    misalignments: list[Misalignment]


class TrainingStatistics(TypedDict):
    """Medians over the training cases, keyed as in `CaseStatistics`. A spread is a robust standard deviation.

    Attributes:
        case_counts: How many cases have each modality.
        skull_score_ranges: The lowest and highest score, without the few most extreme cases.
    """

    case_counts: dict[str, int]
    volumes_ml: dict[str, float]
    skull_score_ranges: dict[str, list[float]]
    profiles: dict[str, list[float]]
    profile_spreads: dict[str, list[float]]
    correlations: dict[str, float]
    detail_correlations: dict[str, float]
    detail_spreads: dict[str, float]


def format_pair(first: str, second: str) -> str:
    return f"{first}/{second}" if first < second else f"{second}/{first}"


def compute_statistics(scans: Mapping[str, np.ndarray], voxel_size_mm: float) -> CaseStatistics:
    """`scans` are raw intensities on a zero background, cropped to the foreground, on one isotropic grid."""
    statistics = CaseStatistics(
        foreground_ml=0.0,
        volumes_ml={},
        skull_scores={},
        profiles={},
        correlations={},
        detail_correlations={},
        edge_agreements={},
        misalignments=[],
    )
    arrays, voxel_ml = list(scans.values()), voxel_size_mm**3 / 1000
    if not arrays:
        return statistics
    # Sample counts grow with the square root of the voxel count. A brain at 1 mm is sampled every 5 mm.
    stride = max(round((math.sqrt(arrays[0].size) / 20) ** (1 / 3)), 1)
    lattice = tuple(slice(min(stride, size) // 2, None, stride) for size in arrays[0].shape)
    samples = np.array([scan[lattice] for scan in arrays], np.float32).reshape(len(arrays), -1)
    is_foreground, sample_ml = samples != 0, stride**3 * voxel_ml
    statistics["foreground_ml"] = int(np.count_nonzero(is_foreground.any(axis=0))) * sample_ml
    if statistics["foreground_ml"] < _MIN_VOXEL_COUNT * voxel_ml:  # The lattice may miss so few voxels.
        statistics["foreground_ml"] = int(np.count_nonzero(np.any(arrays, axis=0))) * voxel_ml
        return statistics
    if min(arrays[0].shape) < 8:
        return statistics

    textured_scans, levels = [], []
    for name, scan, row, mask in zip(scans, arrays, samples, is_foreground, strict=True):
        values = row[mask]
        values.sort()
        if values.size * stride**3 < _MIN_VOXEL_COUNT or not math.isfinite(float(values[0]) + float(values[-1])):
            continue
        quantiles = values[[int(level * values.size) for level in QUANTILE_LEVELS]].tolist()
        if not quantiles[2] < quantiles[3] < quantiles[4]:
            continue
        residuals = values.astype(np.float64)
        residuals -= (mean := float(residuals.sum()) / values.size)
        deviation = math.sqrt(residuals @ residuals / values.size)
        statistics["volumes_ml"][name] = values.size * sample_ml
        statistics["profiles"][name] = [(value - mean) / deviation for value in quantiles]
        textured_scans.append(scan)
        levels.append((mean, deviation, min(quantiles[0], 0)))
    if not textured_scans:
        return statistics

    names = list(statistics["profiles"])
    means, deviations, black_levels = np.array(levels, np.float32).T[..., None, None]
    core = _sample_core(textured_scans, stride + 1)
    core_medians = np.sort(core[:, :1], axis=2)[..., core.shape[2] // 2, None]
    skull_scores = _compute_skull_scores(textured_scans, black_levels, core_medians)
    statistics["skull_scores"] = dict(zip(names, skull_scores, strict=True))

    # Masks agree between any two scans, so only stencils inside the foreground count.
    is_interior = ((core != 0) & np.isfinite(core)).all(axis=1)
    scores = np.where(is_interior[:, None], (core - means) / deviations, 0)
    correlations = _correlate_pairwise(scores, is_interior).tolist()
    features = _compute_edge_features(_GRADIENT_WEIGHTS @ scores, is_interior).reshape(len(names), -1)
    agreements = (features @ features.T).tolist()
    textures, detail_correlations = _compute_textures(scores, is_interior)
    for name, texture in zip(names, textures, strict=True):
        statistics["profiles"][name] += texture
    # Masks of equal volume that don't coincide call for a closer look, because a mirrored scan still agrees a little.
    volumes = statistics["volumes_ml"].values()
    masks_differ = 1.02 * max(volumes) < statistics["foreground_ml"] and max(volumes) < 1.03 * min(volumes)
    links, min_agreement = [], _ALIGNED_AGREEMENT * (2 if masks_differ else 1)
    for i, j in itertools.combinations(range(len(names)), 2):
        if math.isfinite(correlations[i][j]):
            pair = format_pair(names[i], names[j])
            statistics["correlations"][pair] = correlations[i][j]
            statistics["detail_correlations"][pair] = detail_correlations[i][j]
            statistics["edge_agreements"][pair] = agreements[i][j]
            if agreements[i][j] > min_agreement:
                links.append((i, j))
    if len(groups := _group_connected(len(names), links)) > 1:
        statistics["misalignments"] = _find_misalignments(scans, [[names[i] for i in g] for g in groups], voxel_size_mm)
    return statistics


def _sample_core(scans: Sequence[np.ndarray], stride: int) -> np.ndarray:
    """(scan, stencil corner, point) intensities in the box's central ellipsoid, away from a skull or a mask's edge."""
    sides = [
        (slice(side.start, side.stop - 2, stride), slice(side.start + 2, side.stop, stride))
        for side in _get_core_box(scans[0].shape)
    ]
    boxes = [(sides[0][i], sides[1][j], sides[2][k]) for i, j, k in _STENCIL]
    samples = np.array([[scan[box] for box in boxes] for scan in scans], np.float32)
    return samples.reshape(len(scans), 4, -1).take(_get_ellipsoid_indices(samples.shape[2:]), axis=2)


def _get_core_box(shape: Sequence[int]) -> Box:
    return tuple(slice(size // 10, size - size // 10) for size in shape)


@lru_cache(maxsize=256)
def _get_ellipsoid_indices(shape: tuple[int, ...]) -> np.ndarray:
    x, y, z = (np.square((np.arange(size) + 0.5) * (2 / size) - 1) for size in shape)
    return np.flatnonzero(x[:, None, None] + y[:, None] + z <= 1)


def _correlate_pairwise(scores: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Correlations of the stencils' means, where both scans are valid. NaN if they share too few points."""
    weights = is_valid.astype(np.float64)
    values = scores.sum(axis=1) * weights
    counts = weights @ weights.T
    with np.errstate(divide="ignore", invalid="ignore"):
        means = values @ weights.T / counts
        variances = np.square(values) @ weights.T / counts - means**2
        correlations = (values @ values.T / counts - means * means.T) / np.sqrt(variances * variances.T)
    return np.where((counts >= _MIN_STENCIL_COUNT) & (np.minimum(variances, variances.T) > 1e-6), correlations, np.nan)


def _compute_textures(scores: np.ndarray, is_valid: np.ndarray) -> tuple[list[list[float]], list[list[float]]]:
    """Each scan's two texture values, and the correlation matrix of the deviations from the stencils' means."""
    counts = is_valid.sum(axis=1, dtype=np.float32) + 1e-9
    means = scores.sum(axis=1) / 4
    details = scores - means[:, None]
    squares = np.square(details)
    contrasts = np.sqrt(squares.sum(axis=1) / 4)
    deviations = np.sqrt(np.vecdot(contrasts, contrasts) / counts) + 1e-9
    skewnesses = np.einsum("ijk,ijk->i", squares, details) / (4 * counts * deviations**3)
    centred = np.array([means, contrasts])
    centred -= (centred.sum(axis=2) / counts)[..., None] * is_valid
    slopes = np.vecdot(*centred) / (np.sqrt(np.vecdot(centred, centred)).prod(axis=0) + 1e-9)
    # Both are compressed, so that a few vessels do not dominate.
    textures = np.array([np.tanh(skewnesses), slopes]).T
    details = np.tanh(details.reshape(len(scores), -1) / deviations[:, None])
    details /= np.sqrt(np.vecdot(details, details))[:, None] + 1e-9
    return textures.tolist(), (details @ details.T).tolist()


def _compute_edge_features(gradients: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """(scan, 5, point) edge orientations, centred and of unit norm. They ignore the sign and size of the contrast."""
    x, y, z = gradients.transpose(1, 0, 2)
    xx, yy, zz = x * x, y * y, z * z
    energy = (xx + yy + zz) * is_valid
    counts = is_valid.sum(axis=1, keepdims=True, dtype=np.float32) + 1e-9
    # The mean energy in the denominator suppresses weak gradients, whose direction is noise.
    weights = is_valid / (energy + energy.sum(axis=1, keepdims=True) / counts + 1e-30)
    features = np.stack([x * y, x * z, y * z, (xx - yy) / 2, (xx + yy - 2 * zz) / math.sqrt(12)], axis=1)
    features *= weights[:, None]
    features -= (features.sum(axis=2) / counts)[..., None] * is_valid[:, None]
    features /= np.sqrt(np.einsum("ijk,ijk->i", features, features))[:, None, None] + 1e-30
    return features


def _group_connected(node_count: int, links: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The connected components of a graph, largest first."""
    labels = list(range(node_count))
    for i, j in links:
        labels = [labels[i] if label == labels[j] else label for label in labels]
    groups = [[node for node in range(node_count) if labels[node] == label] for label in dict.fromkeys(labels)]
    return sorted(groups, key=len, reverse=True)


def _compute_edge_field(scan: np.ndarray, stride: int) -> np.ndarray:
    """(5, x, y, z) edge features of the central box, averaged over blocks of `stride` voxels a side."""
    blocks = scan[_get_core_box(scan.shape)]
    is_valid = blocks != 0
    for axis in range(3):
        stop = blocks.shape[axis] // stride * stride
        phases = [(slice(None),) * axis + (slice(start, stop, stride),) for start in range(stride)]
        blocks = reduce(np.add, (blocks[phase].astype(np.float32) for phase in phases))
        is_valid = reduce(np.logical_and, (is_valid[phase] for phase in phases))
    is_valid = is_valid & np.isfinite(blocks)
    blocks = np.where(is_valid, blocks, 0)
    blocks /= np.abs(blocks).max() + 1e-30
    # All eight corners, because a flip must map the stencil onto itself.
    corners = list(itertools.product((slice(-1), slice(1, None)), repeat=3))
    weights = np.array(list(itertools.product((-1, 1), repeat=3)), np.float32).T
    gradients = weights @ np.array([blocks[corner] for corner in corners]).reshape(1, 8, -1)
    is_valid = np.all([is_valid[corner] for corner in corners], axis=0)
    return _compute_edge_features(gradients, is_valid.reshape(1, -1)).reshape(-1, *is_valid.shape)


def _find_misalignments(
    scans: Mapping[str, np.ndarray], groups: Sequence[list[str]], voxel_size_mm: float
) -> list[Misalignment]:
    """Search all shifts and flips between `groups` of aligned scans. The largest aligned set is taken as right."""
    from scipy import fft

    shape = next(iter(scans.values())).shape
    stride = min(max(round(math.prod(shape) ** (1 / 3) / 48), 1), min(shape) // 4)
    fields = [np.sum([_compute_edge_field(scans[name], stride) for name in group], axis=0) for group in groups]
    fields = [field / (np.linalg.norm(field) + 1e-30) for field in fields]
    fft_shape = [fft.next_fast_len(size, real=True) for size in fields[0].shape[1:]]

    @cache
    def compute_spectrum(index: int, mirror_axis: int | None) -> np.ndarray:
        field = fields[index]
        if mirror_axis is not None:
            field = np.flip(field, mirror_axis + 1) * _MIRROR_SIGNS[mirror_axis][:, None, None, None]
        return fft.rfftn(field, fft_shape)

    def correlate(i: int, j: int, mirror_axis: int | None) -> np.ndarray:
        """The agreement at every shift."""
        return fft.irfftn((compute_spectrum(i, None).conj() * compute_spectrum(j, mirror_axis)).sum(axis=0), fft_shape)

    links, evidence = [], {}
    # Three anchors suffice to find the majority, and keep the cost linear in the modality count.
    for i, j in [pair for pair in itertools.combinations(range(len(groups)), 2) if pair[0] < 3]:
        best = correlate(i, j, None)
        agreement, noise, mirror_axis = float(best[0, 0, 0]), float(best.std()), None
        is_aligned = agreement > max(0.6 * best.max(), 5 * noise)
        # The hemispheres are similar, so even a mirrored scan agrees a little.
        for axis in range(3):
            mirrored = correlate(i, j, axis)
            if mirrored.max() > max(2 * agreement, best.max() * (1.5 if mirror_axis is None else 1)):
                best, mirror_axis = mirrored, axis
        peak = np.array(np.unravel_index(best.argmax(), best.shape))
        shift_mm = np.where(2 * peak > fft_shape, peak - fft_shape, peak) * stride * voxel_size_mm
        is_displaced = mirror_axis is not None or np.linalg.norm(shift_mm) >= _MIN_SHIFT_MM
        if is_displaced and best.max() > max(2 * agreement, 8 * noise):
            evidence[i, j] = mirror_axis, shift_mm, agreement, float(best.max())
            evidence[j, i] = mirror_axis, -shift_mm, agreement, float(best.max())
        elif is_aligned or not is_displaced:
            links.append((i, j))

    merged_groups = _group_connected(len(groups), links)
    anchors, *others = sorted(merged_groups, key=lambda members: -sum(len(groups[index]) for index in members))
    misalignments = []
    for members in others:
        if matches := [evidence[pair] for pair in itertools.product(anchors, members) if pair in evidence]:
            mirror_axis, shift_mm, agreement, corrected_agreement = max(matches, key=lambda match: match[3])
            misalignments.append(
                Misalignment(
                    modalities=[name for index in members for name in groups[index]],
                    anchors=[name for index in anchors for name in groups[index]],
                    mirror_axis=mirror_axis,
                    shift_mm=shift_mm.tolist(),
                    agreement=agreement,
                    corrected_agreement=corrected_agreement,
                )
            )
    return misalignments


@cache
def _get_ray_points() -> np.ndarray:
    """(axis, ray, step) coordinates from 0 to 1, on rays from the outer surface of a box towards its centre."""
    indices = np.arange(48)
    # A Fibonacci lattice, without the lowest directions, where the neck is.
    heights, angles = 1 - 1.3 * (indices + 0.5) / len(indices), indices * math.pi * (3 - math.sqrt(5))
    directions = np.stack([heights, *(np.sqrt(1 - heights**2) * [np.cos(angles), np.sin(angles)])])
    directions /= np.abs(directions).max(axis=0)
    return (0.5 + 0.5 * directions[..., None] * np.linspace(0.999, 0.35, 48)).astype(np.float32)


def _compute_skull_scores(scans: Sequence[np.ndarray], black: np.ndarray, median: np.ndarray) -> list[float]:
    """`black` and `median` are each scan's intensities of air and of tissue."""
    points = tuple((_get_ray_points() * np.array(scans[0].shape, np.float32)[:, None, None]).astype(np.intp))
    rays = np.array([scan[points] for scan in scans])
    is_foreground = rays != 0
    is_bright = (rays > black + 0.7 * (median - black)) & is_foreground
    is_dark = rays < black + 0.45 * (median - black)
    steps, surface = np.arange(rays.shape[2], dtype=np.int8), is_bright.argmax(axis=2, keepdims=True).astype(np.int8)
    has_bone_under_scalp = ((is_dark | ~is_foreground) & (steps > surface) & (steps <= surface + 14)).any(axis=2)
    # Where the field of view cuts off the scalp, the dark layer is outermost, and thicker than a blurred edge.
    has_dark_rim = (is_dark & is_foreground & (steps < surface)).sum(axis=2) > 11
    return ((has_bone_under_scalp | has_dark_rim) & is_bright.any(axis=2)).mean(axis=1).tolist()


def aggregate_statistics(cases: Sequence[CaseStatistics]) -> TrainingStatistics:
    volumes, skull_scores, profiles, correlations, details = (
        _collect_values(case[key] for case in cases)  # type: ignore[literal-required]
        for key in ("volumes_ml", "skull_scores", "profiles", "correlations", "detail_correlations")
    )
    ranges = {}
    for name, scores in skull_scores.items():
        # A fixed count and not a percentile, because a small part of a large training set may have skulls.
        outlier_count = min(len(scores) // 5, 4)
        ranges[name] = np.sort(scores)[[outlier_count, -1 - outlier_count]].tolist()
    return TrainingStatistics(
        case_counts={name: len(values) for name, values in volumes.items()},
        volumes_ml={name: float(np.median(values)) for name, values in volumes.items()},
        skull_score_ranges=ranges,
        profiles={name: np.median(values, axis=0).tolist() for name, values in profiles.items()},
        profile_spreads={name: _compute_spread(values).tolist() for name, values in profiles.items()},
        correlations={pair: float(np.median(values)) for pair, values in correlations.items()},
        detail_correlations={pair: float(np.median(values)) for pair, values in details.items()},
        detail_spreads={pair: float(_compute_spread(values)) for pair, values in details.items()},
    )


def _collect_values(mappings: Iterable[Mapping[str, object]]) -> dict[str, np.ndarray]:
    values: dict[str, list[object]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            values.setdefault(key, []).append(value)
    return {key: np.array(items) for key, items in values.items()}


def _compute_spread(values: np.ndarray) -> np.ndarray:
    return 1.4826 * np.median(np.abs(values - np.median(values, axis=0)), axis=0)
