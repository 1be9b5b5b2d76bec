"""Remove the connected components that the network is unsure of."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.imaging.components import label_components
from brats_lightning.task import BACKGROUND_CLASS, Task

_SMALL_LESION_CONFIDENCE, _SMALL_LESION_VOLUME_MM3 = 0.6, 2.0


class CleanedLabels(NamedTuple):
    labels: np.ndarray
    removed_component_count: int = 0
    removed_volume_mm3: float = 0.0


@dataclass(frozen=True)
class PostProcessing:
    """Thresholds for the components of each region. A region's largest component is exempt from the first four.

    Attributes:
        min_confidence: A component whose mean probability is lower is uncertain, and is removed.
        min_inner_confidence: The same for a region inside another, whose pieces are thin and so score lower.
        min_component_volume_mm3: A smaller component is removed whatever its probability.
        max_component_volume_mm3: No component of this size or more is removed.
        max_region_volume_mm3: An innermost region that is smaller in all, and uncertain, joins the one around it.
    """

    min_confidence: float = 0.8
    min_inner_confidence: float = 0.75
    min_component_volume_mm3: float = 50.0
    max_component_volume_mm3: float = math.inf
    max_region_volume_mm3: float = 0.0

    def keep_small_lesions(self) -> PostProcessing:
        """A lesion of a few voxels is all border, where probabilities are low."""
        return replace(
            self,
            min_confidence=min(self.min_confidence, _SMALL_LESION_CONFIDENCE),
            min_inner_confidence=min(self.min_inner_confidence, _SMALL_LESION_CONFIDENCE),
            min_component_volume_mm3=min(self.min_component_volume_mm3, _SMALL_LESION_VOLUME_MM3),
            max_region_volume_mm3=0.0,
        )

    def apply(self, labels: np.ndarray, probabilities: np.ndarray, task: Task, voxel_mm3: float) -> CleanedLabels:
        """`probabilities` is (region, voxel), for the non-zero voxels of `labels` in C order."""
        cleaned = labels.copy()
        crop = cleaned[find_bounding_box(labels)]
        is_foreground = crop != 0
        voxel_labels, removed_count = crop[is_foreground], 0
        for index, replacements, is_inner in _list_cleaned_regions(task):
            mask = task.compute_mask(crop, task.regions[index])
            if not (is_member := mask[is_foreground]).any():
                continue
            mask = mask[find_bounding_box(mask)]
            components = label_components(mask)[0][mask] - 1
            counts, member_probabilities = np.bincount(components), probabilities[index, is_member]
            min_confidence = self.min_inner_confidence if is_inner else self.min_confidence
            is_uncertain = np.bincount(components, member_probabilities) < min_confidence * counts
            volumes = counts * voxel_mm3
            is_removed = is_uncertain | (volumes < self.min_component_volume_mm3)
            is_removed &= volumes < min(self.max_component_volume_mm3, volumes.max())
            is_innermost = is_inner and len(task.regions[index].classes) == 1
            if is_innermost and volumes[~is_removed].sum() < self.max_region_volume_mm3:
                is_removed |= is_uncertain
            removed_count += int(is_removed.sum())
            current = crop[is_foreground]
            current[is_member] = np.where(is_removed[components], replacements[current[is_member]], current[is_member])
            crop[is_foreground] = current
        changed_count = np.count_nonzero(crop[is_foreground] != voxel_labels)
        return CleanedLabels(cleaned, removed_count, float(changed_count * voxel_mm3))


@cache
def _list_cleaned_regions(task: Task) -> list[tuple[int, np.ndarray, bool]]:
    """Each region's index, what its labels become when removed from it, and whether it lies inside another.

    A region that the earlier ones already determine, such as the difference of two, is skipped.
    """
    names = (BACKGROUND_CLASS, *task.classes)
    membership = np.array([[name in region.classes for region in task.regions] for name in names])
    result = []
    used: list[int] = []
    for index in range(len(task.regions)):
        group_counts = [len({row[columns].tobytes() for row in membership}) for columns in (used, [*used, index])]
        if group_counts[0] == group_counts[1]:
            continue
        # The nearest class outside the region keeps the voxel in as many of the earlier regions as possible.
        distances = (membership[:, used][:, None] != membership[:, used]).sum(axis=2) + 1000 * membership[:, index]
        replacements = distances.argmin(axis=1).astype(np.uint8)
        result.append((index, replacements, bool(replacements[membership[:, index]].all())))
        used.append(index)
    return result
