import pytest
import torch
from torchmetrics.functional import classification

from brats_lightning.metrics.paper2d import compute_table_v
from brats_lightning.presets.tasks import GLIOMA, RADIOTHERAPY
from brats_lightning.task import IGNORE


def generate_case(channel_count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(channel_count, (1, 5, 6, 7), generator=generator)
    one_hot = torch.nn.functional.one_hot(labels).movedim(-1, 1)
    return torch.randn(one_hot.shape, generator=generator) + 2 * one_hot, labels, one_hot


def test_table_v_equals_torchmetrics():
    logits, labels, one_hot = generate_case(4)
    scores, probabilities = compute_table_v(logits, labels, GLIOMA), logits.softmax(1)
    oedema = probabilities[:, 1]
    expected = {
        "loss": torch.nn.functional.cross_entropy(logits, labels),
        "voxel_accuracy": classification.multiclass_accuracy(logits, labels, 4, average="micro"),
        "class_mean_iou": classification.multiclass_jaccard_index(logits, labels, 4),
        "pooled_precision": classification.binary_precision(probabilities, one_hot),
        "pooled_sensitivity": classification.binary_recall(probabilities, one_hot),
        "pooled_specificity": classification.binary_specificity(probabilities, one_hot),
        "soft_dice_oedema": 2 * oedema[labels == 1].sum() / ((oedema**2).sum() + (labels == 1).sum()),
    }
    assert [scores[f"paper2d_{name}"] for name in expected] == pytest.approx(list(map(float, expected.values())))
    assert list(scores)[7:] == [f"paper2d_soft_dice_{name}" for name in ("necrosis", "oedema", "enhancing")]


def test_table_v_follows_the_task_and_leaves_out_ignored_voxels():
    logits, labels, _ = generate_case(2)
    labels[:, 3:] = IGNORE
    scores = compute_table_v(logits, labels.byte(), RADIOTHERAPY)
    assert scores == pytest.approx(compute_table_v(logits[:, :, :3], labels[:, :3], RADIOTHERAPY))
    assert list(scores)[7:] == ["paper2d_soft_dice_target"]
