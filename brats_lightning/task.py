"""What a model reads, labels and is scored on."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from brats_lightning.utils.errors import BratsError

# A label is 0 for the background, or 1 plus a class's index in `Task.classes`.
BACKGROUND, IGNORE = 0, 255
BACKGROUND_CLASS, IGNORE_CLASS = "background", "ignore"
MAX_CLASS_COUNT, MAX_MODALITY_COUNT = 100, 16

Outputs = Literal["regions", "classes"]


@dataclass(frozen=True)
class Region:
    """A set of classes that is scored as one mask. `modality` names a scan without which it can't be seen."""

    name: str
    classes: tuple[str, ...]
    modality: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))


@dataclass(frozen=True)
class Task:
    """Modalities, classes, and regions that are any sets of those classes.

    Attributes:
        voxel_size_mm: Cases are resampled to this isotropic size for the network.
        label_values: Pairs of a value in the label files and its class. They take precedence over any edition's.
    """

    modalities: tuple[str, ...]
    classes: tuple[str, ...]
    regions: tuple[Region, ...]
    voxel_size_mm: float = 1.0
    label_values: tuple[tuple[int, str], ...] = ()

    def __post_init__(self) -> None:
        for name in ("modalities", "classes", "regions", "label_values"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        _validate_names("modalities", self.modalities, MAX_MODALITY_COUNT)
        _validate_names("classes", self.classes, MAX_CLASS_COUNT)
        _validate_names("regions", self.region_names, MAX_CLASS_COUNT)
        if reserved := {BACKGROUND_CLASS, IGNORE_CLASS} & set(self.classes):
            raise BratsError(f"The class name {reserved.pop()!r} is reserved.")
        for region in self.regions:
            if not region.classes or not set(region.classes) <= set(self.classes):
                raise BratsError(
                    f"The region {region.name} must list some of the classes {list(self.classes)}, "
                    f"got {list(region.classes)}."
                )
        if not 0.1 <= self.voxel_size_mm <= 10:
            raise BratsError(f"voxel_size_mm must be from 0.1 to 10, got {self.voxel_size_mm}.")

    @property
    def region_names(self) -> list[str]:
        return [region.name for region in self.regions]

    @cached_property
    def output_regions(self) -> tuple[Region, ...]:
        """A network's sigmoid channels: the regions, then each class that the regions can't tell from another."""
        seen_memberships, extra_regions = {(False,) * len(self.regions)}, []
        for name in self.classes:
            membership = tuple(name in region.classes for region in self.regions)
            if membership in seen_memberships:
                extra_regions.append(Region(name, (name,)))
            seen_memberships.add(membership)
        return (*self.regions, *extra_regions)

    def count_channels(self, outputs: Outputs) -> int:
        return len(self.output_regions) if outputs == "regions" else len(self.classes) + 1

    def get_label(self, class_name: str) -> int:
        reserved = {BACKGROUND_CLASS: BACKGROUND, IGNORE_CLASS: IGNORE}
        return reserved[class_name] if class_name in reserved else self.classes.index(class_name) + 1

    def compute_mask(self, labels: Any, region: Region) -> Any:
        """Where `labels`, an array or a tensor, lies in `region`."""
        return functools.reduce(operator.or_, (labels == self.get_label(name) for name in region.classes))

    def has_outputs_of(self, other: Task) -> bool:
        """Whether a network's channels mean the same in both tasks."""
        regions = ([(region.name, set(region.classes)) for region in task.regions] for task in (self, other))
        return self.classes == other.classes and operator.eq(*regions)

    def to_dict(self) -> dict[str, Any]:
        """The form of a task's YAML file."""
        values = {"label_values": dict(self.label_values)} if self.label_values else {}
        required_modalities = {region.name: region.modality for region in self.regions if region.modality}
        return {
            "modalities": list(self.modalities),
            "classes": list(self.classes),
            "regions": [{region.name: list(region.classes)} for region in self.regions],
            "required_modalities": required_modalities,
            "voxel_size_mm": self.voxel_size_mm,
        } | values

    @classmethod
    def from_dict(cls, definition: Any) -> Self:
        keys = ("modalities", "classes", "regions", "required_modalities", "voxel_size_mm", "label_values")
        if not isinstance(definition, Mapping) or not set(keys[:2]) <= set(definition) <= set(keys):
            found = list(definition) if isinstance(definition, Mapping) else type(definition).__name__
            raise BratsError(f"A task needs modalities and classes, and may have {', '.join(keys[2:])}. Got {found}.")
        try:
            classes, label_values = _parse_classes(definition["classes"])
            label_values = label_values or _parse_classes(definition.get("label_values") or [])[1]
            if unknown := set(label_values.values()) - {*classes, IGNORE_CLASS, BACKGROUND_CLASS}:
                raise BratsError(f"label_values names {unknown.pop()!r}, which is not among the classes.")
            required_modalities = dict(definition.get("required_modalities") or {})
            regions = []
            for name, members in _list_items(definition.get("regions") or {name: name for name in classes}):
                # A member is a class's name, or its value in the files.
                names_by_value = label_values or dict(enumerate(classes, start=1))
                names = [str(names_by_value.get(member, member)) for member in _to_list(members)]
                regions.append(Region(str(name), tuple(names), required_modalities.pop(name, None)))
            if required_modalities:
                raise BratsError(f"required_modalities names {next(iter(required_modalities))}, which is no region.")
            modalities = tuple(map(str, _to_list(definition["modalities"])))
            voxel_size_mm = float(definition.get("voxel_size_mm", 1))
            return cls(modalities, tuple(classes), tuple(regions), voxel_size_mm, tuple(label_values.items()))
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise BratsError(f"The task is malformed: {error}") from None


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _list_items(value: Any) -> list[tuple[Any, Any]]:
    """The items of a mapping, or of a list of mappings, whose order survives any YAML writer."""
    return [item for mapping in _to_list(value) for item in mapping.items()]


def _parse_classes(definition: Any) -> tuple[list[str], dict[int, str]]:
    """The class names, and the file values if `definition` maps values to names or names to values."""
    if isinstance(definition, Mapping):
        pairs = ((key, value) if str(key).isdigit() else (value, key) for key, value in definition.items())
        label_values = {int(value): str(name) for value, name in pairs}
        if len(label_values) < len(definition) or not all(0 <= value <= 255 for value in label_values):
            raise BratsError(f"The classes' values must be distinct and from 0 to 255, got {dict(definition)}.")
        if (name := label_values.pop(0, BACKGROUND_CLASS)).lower() != BACKGROUND_CLASS:
            raise BratsError(f"The value 0 is the background, so it can't be the class {name!r}.")
        label_values = dict(sorted(label_values.items()))
        names = list(dict.fromkeys(label_values.values()))
    else:
        names = [str(name) for name in _to_list(definition) if name != BACKGROUND_CLASS]
        label_values = dict(enumerate(names, start=1)) if IGNORE_CLASS in names else {}
    return [name for name in names if name not in (BACKGROUND_CLASS, IGNORE_CLASS)], label_values


def _validate_names(field: str, names: Sequence[str], limit: int) -> None:
    if not 1 <= len(names) <= limit or len({name.casefold() for name in names}) < len(names):
        raise BratsError(f"A task needs from 1 to {limit} distinct {field}, got {list(names)}.")
    # Names become parts of column names, logger keys and plot labels.
    if invalid := [name for name in names if not re.fullmatch(r"\w[\w .+*()-]{0,63}", name)]:
        raise BratsError(f"The name {invalid[0]!r} in {field} must be letters, digits, spaces or _.+*()- only.")
