"""Every score of a case."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.metrics.distances import SurfaceDistances
from brats_lightning.metrics.groups import GroupedMask
from brats_lightning.metrics.lesion_scores import score_lesions
from brats_lightning.metrics.lesions import LesionExtractor
from brats_lightning.metrics.overlap import compute_overlap_scores
from brats_lightning.presets.rules import RuleSet
from brats_lightning.task import Task

# The diagonal of a 240x240x155 image, which BraTS charges when one mask is empty.
EMPTY_HD95 = 373.13
NSD_TOLERANCE_MM = 1.0

ScoreRow = dict[str, Any]


def score_case(
    case_id: str,
    prediction: np.ndarray,
    target: np.ndarray,
    spacing: Sequence[float],
    task: Task,
    rules: RuleSet,
) -> list[ScoreRow]:
    """One row for each of the task's regions, for two whole label maps in the file's axis order."""
    spacing = tuple(map(float, spacing))
    extractor = LesionExtractor(prediction, target, spacing, task, rules)
    voxel_ml, rows = math.prod(spacing) / 1000, []
    for region in task.regions:
        lesions = extractor.extract_lesions(region)
        masks = lesions[0].grouped, lesions[1].grouped
        scores = _score_overlap(*masks, target.size - extractor.ignored_count)
        scores |= score_lesions(*lesions, spacing, target.shape, region.name, rules)
        scores |= {"predicted_ml": len(masks[0].voxels) * voxel_ml, "true_ml": len(masks[1].voxels) * voxel_ml}
        scores |= _score_borders(*masks, spacing)
        ordered_scores = {name: scores[name] for name in SCORE_COLUMNS if name in scores}
        rows.append({"case": case_id, "region": region.name, **ordered_scores, "rules": rules.name})
    return rows


def _score_overlap(prediction: GroupedMask, target: GroupedMask, voxel_count: int) -> dict[str, float]:
    true_positives = int(np.count_nonzero(prediction.mask.take(target.voxels)))
    return compute_overlap_scores(true_positives, len(prediction.voxels), len(target.voxels), voxel_count)


def _score_borders(prediction: GroupedMask, target: GroupedMask, spacing: Sequence[float]) -> dict[str, float]:
    if not prediction.group_count and not target.group_count:
        return {"hd95": 0.0, "nsd": 1.0}
    if not prediction.group_count or not target.group_count:
        return {"hd95": EMPTY_HD95, "nsd": 0.0}
    borders = [mask.border._replace(groups=np.ones_like(mask.border.groups, np.uint8)) for mask in (prediction, target)]
    distances = SurfaceDistances(borders[0], borders[1], 1, spacing)
    return {"nsd": distances.compute_nsd(NSD_TOLERANCE_MM).item(), "hd95": distances.compute_pooled_hd95().item()}
