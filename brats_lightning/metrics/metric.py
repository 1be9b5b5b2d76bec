"""The torchmetrics Metric over the overlap scores."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from brats_lightning.metrics.overlap import compute_overlap_scores
from brats_lightning.task import IGNORE, Task


def count_overlap(prediction: Tensor, target: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """The voxel counts of two label maps, and the number of voxels in which they differ.

    The counts have a row for each region: voxels in both masks, in the prediction's, in the target's, and ignored.
    """
    is_scored = target != IGNORE
    ignored_count = (~is_scored).sum()
    counts = []
    for region in task.regions:
        prediction_mask = task.compute_mask(prediction, region) & is_scored
        target_mask = task.compute_mask(target, region)
        sizes = [mask.sum() for mask in (prediction_mask & target_mask, prediction_mask, target_mask)]
        counts.append(torch.stack([*sizes, ignored_count]))
    return torch.stack(counts), ((prediction != target) & is_scored).sum()


class RegionOverlap(Metric):
    """Dice, precision, sensitivity, specificity and IoU of a task's regions: for each case, then averaged.

    It counts on the device, and never waits for it before `compute`. Each case has a row of its own, so the result
    doesn't depend on how ranks shared the cases. Updates of one row pool their voxels.
    """

    full_state_update = False
    counts: Tensor
    voxels: Tensor

    def __init__(self, task: Task, case_count: int) -> None:
        super().__init__()
        self.region_names = task.region_names
        self.add_state("counts", torch.zeros(case_count, len(task.regions), 4, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("voxels", torch.zeros(case_count, 2, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, overlap: tuple[Tensor, Tensor], voxel_count: int, row: int = 0) -> None:
        """Add a result of `count_overlap`. `voxel_count` is the size of the whole image, even for cropped maps."""
        counts, mismatch_count = overlap
        self.counts[row] += counts
        self.voxels[row, 0] += voxel_count
        self.voxels[row, 1] += mismatch_count

    def compute(self) -> dict[str, float]:
        """`dice_<region>` and so on, `dice` for the mean of the regions, and `accuracy` over voxels."""
        scores, accuracies = [], []
        for counts, (voxel_count, mismatch_count) in zip(self.counts.tolist(), self.voxels.tolist(), strict=True):
            if voxel_count:
                scored_count = voxel_count - counts[0][3]
                scores.append([compute_overlap_scores(row[0], row[1], row[2], scored_count) for row in counts])
                accuracies.append(1 - mismatch_count / max(scored_count, 1))
        if not scores:
            raise RuntimeError("RegionOverlap.compute was called before any update.")
        result = {"accuracy": float(np.mean(accuracies))}
        for name in scores[0][0]:
            means = np.mean([[region[name] for region in case] for case in scores], axis=0)
            result[name] = float(means.mean())
            result |= {f"{name}_{region}": float(mean) for region, mean in zip(self.region_names, means, strict=True)}
        return result
