"""What a network's channels mean for a task: regions with a sigmoid each, or classes under a softmax."""

import functools
import itertools
import operator

import torch
from torch import Tensor

from brats_lightning.datasets.labels import PARTIAL
from brats_lightning.presets.tasks import PARENT_CLASSES
from brats_lightning.task import BACKGROUND, BACKGROUND_CLASS, IGNORE, Outputs, Task

# A sigmoid or softmax of this logit is 0 for any loss, and it fits in float16.
_EXCLUDED_LOGIT = -1e4


class LabelCodec:
    """Labels are (batch, *space), and all else is (batch, channel, *space). It holds no tensors, so it compiles."""

    def __init__(self, task: Task, outputs: Outputs) -> None:
        self.task, self.outputs, self.channel_count = task, outputs, task.count_channels(outputs)
        self._region_labels = [sorted(map(task.get_label, region.classes)) for region in task.output_regions]
        class_labels = [[label] for label in range(len(task.classes) + 1)]
        self._channel_labels = self._region_labels if outputs == "regions" else class_labels
        self._children: dict[int, list[int]] = {}
        for name, parent in PARENT_CLASSES.items():
            if name in task.classes and parent in (BACKGROUND_CLASS, *task.classes):
                self._children.setdefault(task.get_label(parent), []).append(task.get_label(name))
        self.nested_order = _find_nested_order(self._region_labels)

    def encode_targets(self, labels: Tensor) -> Tensor:
        """Zeros and ones."""
        return torch.stack([_is_any_of(labels, values) for values in self._channel_labels], dim=1).float()

    def mask_unknown_voxels(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and targets from which any loss learns nothing about what ignored or partial labels leave open."""
        targets, is_ignored = self.encode_targets(_strip_labels(labels)), labels == IGNORE
        channels = list(logits.float().unbind(1))
        if self.outputs == "regions":
            for index, members in enumerate(self._region_labels):
                open_parents = [
                    PARTIAL + parent
                    for parent, children in self._children.items()
                    if any((child in members) != (parent in members) for child in children)
                ]
                is_unknown = _is_any_of(labels, [IGNORE, *open_parents])
                channels[index] = channels[index].masked_fill(is_unknown, _EXCLUDED_LOGIT)
                targets[:, index].masked_fill_(is_unknown, 0)
            return torch.stack(channels, dim=1), targets
        for parent, children in self._children.items():  # The parent's probability becomes that of the whole set.
            is_partial = labels == PARTIAL + parent
            merged = torch.stack([channels[label] for label in (parent, *children)]).logsumexp(dim=0)
            channels[parent] = torch.where(is_partial, merged, channels[parent])
            for child in children:
                channels[child] = channels[child].masked_fill(is_partial, _EXCLUDED_LOGIT)
        channels = [c.masked_fill(is_ignored, _EXCLUDED_LOGIT * (label > 0)) for label, c in enumerate(channels)]
        return torch.stack(channels, dim=1), targets

    def resolve_unknown_voxels(self, prediction: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Both as plain labels that agree wherever `labels` allows the prediction, and are 0 where it is ignored."""
        target = _strip_labels(labels)
        for parent, children in self._children.items():
            target = torch.where((labels == PARTIAL + parent) & _is_any_of(prediction, children), prediction, target)
        return prediction.masked_fill(labels == IGNORE, BACKGROUND), target

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Those of `task.output_regions`."""
        if self.outputs == "regions":
            return logits.float().sigmoid()
        classes = logits.float().softmax(dim=1).unbind(dim=1)
        sums = [functools.reduce(operator.add, [classes[label] for label in labels]) for labels in self._region_labels]
        return torch.stack(sums, dim=1)

    def decode_labels(self, probabilities: Tensor) -> Tensor:
        """For nested regions, the innermost one above 0.5. Otherwise, the class that makes them most likely."""
        labels = torch.zeros_like(probabilities[:, 0], dtype=torch.uint8)
        if self.nested_order:
            for channel, label in self.nested_order:
                labels.masked_fill_(probabilities[:, channel] > 0.5, label)
            return labels
        log_odds = probabilities.logit(eps=1e-7).unbind(dim=1)
        best_score = torch.zeros_like(log_odds[0])  # The background's.
        for label in range(1, len(self.task.classes) + 1):
            terms = [odds for odds, members in zip(log_odds, self._region_labels, strict=True) if label in members]
            score = functools.reduce(operator.add, terms)
            labels.masked_fill_(score > best_score, label)
            best_score = torch.maximum(best_score, score)
        return labels


def _is_any_of(labels: Tensor, values: list[int]) -> Tensor:
    return functools.reduce(operator.or_, [labels == value for value in values])


def _strip_labels(labels: Tensor) -> Tensor:
    """Partial labels as their parent class, and ignored ones as the background."""
    return (labels % PARTIAL).masked_fill(labels == IGNORE, BACKGROUND)


def _find_nested_order(region_labels: list[list[int]]) -> list[tuple[int, int]]:
    """From the outermost region inwards, each channel and the label that no inner region has. Empty unless nested."""
    channels = sorted(range(len(region_labels)), key=lambda channel: -len(region_labels[channel]))
    pairs = list(itertools.pairwise([*(set(region_labels[channel]) for channel in channels), set()]))
    if not all(inner < outer for outer, inner in pairs):
        return []
    return [(channel, min(outer - inner)) for channel, (outer, inner) in zip(channels, pairs, strict=True)]
