import numpy as np
import pytest
import torch

from brats_lightning.metrics.metric import RegionOverlap, count_overlap
from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import get_rules
from brats_lightning.presets.tasks import GLIOMA, POST_TREATMENT
from brats_lightning.task import IGNORE


def test_the_metric_averages_cases_counts_empty_masks_and_ignores_cropping():
    target, metric = torch.zeros(20, 20, 20, dtype=torch.uint8), RegionOverlap(GLIOMA, case_count=3)
    target[2:14, 2:14, 2:14], target[5:11, 5:11, 5:11] = 1, 2
    metric.update(count_overlap(target, target, GLIOMA), target.numel(), row=0)
    metric.update(count_overlap(target.roll(3, 0)[:18], target[:18], GLIOMA), target.numel(), row=2)
    result = metric.compute()
    assert result["dice_WT"] == pytest.approx((1 + 9 / 12) / 2)
    assert result["dice_TC"] == pytest.approx((1 + 3 / 6) / 2)
    assert result["dice_ET"] == 1
    assert result["specificity_WT"] == pytest.approx(1 - 3 * 12**2 / (20**3 - 12**3) / 2)


def test_the_compiled_counts_leave_out_ignored_voxels_as_score_case_does():
    prediction, target = np.random.default_rng(0).integers(5, size=(2, 8, 9, 10), dtype=np.uint8)
    target[5:] = IGNORE
    metric, count = RegionOverlap(POST_TREATMENT, 1), torch.compile(count_overlap, fullgraph=True, backend="eager")
    metric.update(count(torch.from_numpy(prediction), torch.from_numpy(target), POST_TREATMENT), target.size)
    rows = score_case("c", prediction[:5], target[:5], (1, 1, 1), POST_TREATMENT, get_rules("GLI", 2024))
    expected = {f"{name}_{row['region']}": row[name] for row in rows for name in ("dice", "specificity")}
    expected["accuracy"] = np.mean(prediction[:5] == target[:5])
    assert {name: metric.compute()[name] for name in expected} == pytest.approx(expected)
