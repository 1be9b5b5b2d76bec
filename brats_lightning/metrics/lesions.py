"""Split the regions of two label maps into lesions: group, filter and join."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brats_lightning.imaging.boxes import find_bounding_box, unite_boxes
from brats_lightning.metrics.groups import GroupedMask
from brats_lightning.metrics.morphology import get_strides
from brats_lightning.presets.rules import RuleSet
from brats_lightning.task import BACKGROUND, IGNORE, Region, Task

_TOUCHING_OFFSETS = np.array([offset for offset in itertools.product((-1, 0, 1), repeat=3) if not all(offset)])


class Lesions(NamedTuple):
    """`numbers[group]` is the lesion of each group of `grouped`, from 1, or 0 for a deleted group."""

    grouped: GroupedMask
    numbers: np.ndarray

    def compute_sizes(self) -> np.ndarray:
        """The voxel count of each lesion: index 0 is lesion 1."""
        return np.bincount(self.numbers, self.grouped.sizes)[1:]


class LesionExtractor:
    """The lesions of one case's whole label maps. Ignored voxels are background in both."""

    def __init__(
        self, prediction: np.ndarray, target: np.ndarray, spacing: Sequence[float], task: Task, rules: RuleSet
    ) -> None:
        if prediction.shape != target.shape:
            raise ValueError(f"prediction has shape {prediction.shape}, but target has {target.shape}.")
        self._task, self._rules, self._voxel_mm3 = task, rules, math.prod(spacing)
        all_rules = [rules.default, *rules.regions.values()]
        self._neighbour_names = {region.name for row in all_rules for region in row.neighbours}
        self._cache: dict[tuple[str, tuple[str, ...]], tuple[Lesions, Lesions]] = {}
        # Groups are numbered by their dilated masks, so a crop must leave room for the dilation.
        margin = max(row.dilation for row in all_rules)
        box = unite_boxes(find_bounding_box(labels, margin) for labels in (prediction, target))
        self._prediction, self._target = np.ascontiguousarray(prediction[box]), np.ascontiguousarray(target[box])
        is_ignored = self._target == IGNORE
        self.ignored_count = int(np.count_nonzero(is_ignored))
        if self.ignored_count:
            self._prediction = np.where(is_ignored, BACKGROUND, self._prediction)

    def extract_lesions(self, region: Region) -> tuple[Lesions, Lesions]:
        """The predicted and the true lesions of `region`, in arrays of one shape."""
        lesions = list(self._group_region(region))
        for neighbour in self._rules.get_region_rules(region.name).neighbours:
            if set(neighbour.classes) <= set(self._task.classes):
                for index, own in enumerate(lesions):
                    if own.numbers.max() > 1:
                        lesions[index] = _join_lesions(own, self._group_region(neighbour)[index])
        return lesions[0], lesions[1]

    def _group_region(self, region: Region) -> tuple[Lesions, Lesions]:
        """The lesions before joining."""
        if (key := (region.name, region.classes)) in self._cache:
            return self._cache[key]
        dilation, size_threshold, _ = self._rules.get_region_rules(region.name)
        size_unit = self._rules.prediction_size_unit
        masks = [self._task.compute_mask(labels, region) for labels in (self._prediction, self._target)]
        box = find_bounding_box(masks[0] | masks[1], dilation)
        origin = [axis.start for axis in box]
        prediction = GroupedMask(masks[0][box], dilation if size_unit else 0, origin)
        target = GroupedMask(masks[1][box], dilation, origin)
        sizes = prediction.sizes * (self._voxel_mm3 if size_unit == "mm3" else 1)
        is_kept = sizes > (size_threshold if size_unit else 0)
        lesions = Lesions(prediction, np.cumsum(is_kept) * is_kept), Lesions(target, np.arange(target.group_count + 1))
        if region.name in self._neighbour_names:
            self._cache[key] = lesions
        return lesions


def _join_lesions(lesions: Lesions, neighbours: Lesions) -> Lesions:
    """Assign each lesion to the lowest-numbered neighbour that it touches, and merge those with the same one."""
    own, other = lesions.grouped, neighbours.grouped
    if not (neighbour_count := int(neighbours.numbers.max())):
        return lesions
    positions = np.array(np.unravel_index(other.voxels, other.mask.shape)) + (other.origin - own.origin)[:, None]
    is_inside = ((positions >= 0) & (positions < np.array(own.mask.shape)[:, None])).all(axis=0)
    strides = get_strides(own.mask.shape)
    neighbour_volume = np.zeros(own.mask.size, np.min_scalar_type(neighbour_count))
    neighbour_volume[(strides @ positions)[is_inside]] = neighbours.numbers[other.voxel_groups[is_inside]]

    # A lesion that touches no neighbour keeps a key of its own, above the neighbours' numbers.
    keys = np.arange(lesions.numbers.max() + 1) + neighbour_count
    for offset in _TOUCHING_OFFSETS @ strides:
        touched = neighbour_volume.take(own.voxels + offset)
        contacts = np.flatnonzero(touched != 0)
        np.minimum.at(keys, lesions.numbers[own.voxel_groups[contacts]], touched[contacts].astype(keys.dtype))
    keys[0] = 0
    return Lesions(own, np.unique(keys, return_inverse=True)[1][lesions.numbers])
