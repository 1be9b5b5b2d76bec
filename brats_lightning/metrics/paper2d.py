"""The columns of the 2D paper's Table V. They are not BraTS scores: docs/papers.md says how they differ."""

import torch
from torch import Tensor

from brats_lightning.task import IGNORE, Task

_PAPER_CLASS_ORDER = ("necrosis", "oedema", "enhancing")


def compute_table_v(logits: Tensor, labels: Tensor, task: Task) -> dict[str, float]:
    """For one case's (1, class, *space) logits and (1, *space) labels, as the network saw them."""
    logits, labels = logits[0].flatten(1), labels.flatten()
    if not (is_scored := labels != IGNORE).all():
        logits, labels = logits[:, is_scored], labels[is_scored]
    class_labels = torch.arange(len(logits), device=labels.device)[:, None]
    target = (labels == class_labels).double()
    log_probabilities = logits.double().log_softmax(dim=0)
    probabilities = log_probabilities.exp()
    prediction = (probabilities.argmax(dim=0) == class_labels).double()
    thresholded = (probabilities > 0.5).double()

    target_sizes, true_positives = target.sum(dim=1), (prediction * target).sum(dim=1)
    soft_overlap = (probabilities * target).sum(dim=1)
    union = prediction.sum(dim=1) + target_sizes - true_positives
    squared_dice = 2 * soft_overlap / (probabilities.square().sum(dim=1) + target_sizes + 1e-6)
    class_names = [name for name in dict.fromkeys(_PAPER_CLASS_ORDER + task.classes) if name in task.classes]
    scores = {
        "loss": -(log_probabilities * target).sum(dim=0).mean(),
        "voxel_accuracy": true_positives.sum() / target.sum(),
        "class_mean_iou": (true_positives / union)[union > 0].mean(),
        "pooled_precision": (thresholded * target).sum() / thresholded.sum().clamp(min=1),
        "pooled_sensitivity": (thresholded * target).sum() / target.sum(),
        "pooled_specificity": ((1 - thresholded) * (1 - target)).sum() / (1 - target).sum(),
        "soft_dice_with_background": ((2 * soft_overlap + 1) / (probabilities.sum(dim=1) + target_sizes + 1)).mean(),
        **{f"soft_dice_{name}": squared_dice[task.get_label(name)] for name in class_names},
    }
    return {f"paper2d_{name}": float(value) for name, value in scores.items()}
