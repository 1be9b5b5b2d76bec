"""The rules, step by step on whole arrays with SciPy, medpy and surface-distance, and inputs to compare them on."""

import numpy as np
import surface_distance
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage, optimize

SHAPE = (22, 17, 13)
NEIGHBOURS_18, NEIGHBOURS_26 = (ndimage.generate_binary_structure(3, rank) for rank in (2, 3))
spacings = st.sampled_from([(1, 1, 1), (0.5, 1.25, 3), (4, 0.9, 2.2), (0.25, 0.5, 0.25)])


@st.composite
def draw_masks(draw):
    """Boxes, which may be single voxels or lie on the image's edge, with holes and single voxels. It may be empty."""
    mask = np.zeros(SHAPE, bool)
    for _ in range(draw(st.integers(0, 4))):
        starts = [draw(st.integers(0, side - 1)) for side in SHAPE]
        mask[tuple(slice(start, start + draw(st.integers(1, 9))) for start in starts)] = True
    return mask ^ (np.random.default_rng(draw(st.integers(0, 99))).random(SHAPE) < draw(st.sampled_from([0, 0, 0.01])))


def compute_nsd(prediction, target, spacing, tolerance):
    borders = [mask & ~ndimage.binary_erosion(mask) for mask in (prediction, target)]
    distances = [ndimage.distance_transform_edt(~borders[1 - index], spacing)[borders[index]] for index in (0, 1)]
    return np.mean([np.mean(direction <= tolerance) for direction in distances])


def dilate(mask, step_count):
    return ndimage.binary_dilation(mask, NEIGHBOURS_18, step_count) if step_count else mask


def group_voxels(mask, dilation):
    groups, group_count = ndimage.label(dilate(mask, dilation), NEIGHBOURS_26)
    return [mask & (groups == number) for number in range(1, group_count + 1)]


def join_lesions(lesions, neighbours):
    joined = {}
    for index, lesion in enumerate(lesions):
        surroundings = dilate(lesion, 1)
        key = next((number for number, group in enumerate(neighbours) if (surroundings & group).any()), -1 - index)
        joined[key] = joined.get(key, False) | lesion
    return list(joined.values())


def score_union_matches(predictions, targets, spacing, dilation, size_threshold, penalty):
    """The scores of 2023 to 2025, for lists of lesion masks."""
    used, results, miss_count = set(), [], 0
    for lesion in targets:
        surroundings = dilate(lesion, dilation)
        matched = [index for index, group in enumerate(predictions) if (group & surroundings).any()]
        used.update(matched)
        if lesion.sum() * np.prod(spacing) <= size_threshold:
            continue
        if not matched:
            miss_count += 1
            continue
        union = np.any([predictions[index] for index in matched], axis=0)
        distances = surface_distance.compute_surface_distances(lesion, union, spacing)
        hd95 = surface_distance.compute_robust_hausdorff(distances, 95)
        results.append((binary.dc(union, lesion), hd95, *(compute_nsd(union, lesion, spacing, t) for t in (1, 0.5))))
    counts = {"lesion_tp": len(results), "lesion_fp": len(predictions) - len(used), "lesion_fn": miss_count}
    results += [(0, penalty, 0, 0)] * (counts["lesion_fp"] + miss_count)
    means = np.mean(results, axis=0) if results else (1, 0, 1, 1)
    return dict(zip(("lesion_dice", "lesion_hd95", "lesion_nsd", "lesion_nsd05"), means, strict=True)) | counts


def score_one_to_one_matches(prediction, target, spacing):
    """The scores of 2026 outside MET, for two masks that overlap."""
    predictions, targets = group_voxels(prediction, 0), group_voxels(target, 0)
    dice = np.array([[binary.dc(p, t) for t in targets] for p in predictions])
    indices = zip(*optimize.linear_sum_assignment(dice, maximize=True), strict=True)
    pairs = [(predictions[row], targets[column]) for row, column in indices if dice[row, column]]
    return {
        "lesion_dice": np.mean([binary.dc(*pair) for pair in pairs]),
        "lesion_hd95": np.mean([binary.hd95(*pair, spacing[::-1]) for pair in pairs]),
        "lesion_nsd": np.mean([compute_nsd(*pair, spacing[::-1], min(spacing)) for pair in pairs]),
        "lesion_tp": len(pairs),
        "lesion_fp": len(predictions) - len(pairs),
        "lesion_fn": len(targets) - len(pairs),
        "lesion_f1": 2 * len(pairs) / (len(predictions) + len(targets)),
    }
