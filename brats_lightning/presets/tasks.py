"""The tasks of the BraTS challenges, and how their modalities and classes are spelt and related."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from brats_lightning.task import BACKGROUND_CLASS, Region, Task
from brats_lightning.utils.errors import BratsError

MODALITY_SPELLINGS = {
    "t1": ("t1", "t1n", "t1w"),
    "t1ce": ("t1ce", "t1c", "t1gd", "t1wce", "t1post"),
    "t2": ("t2", "t2w"),
    "flair": ("flair", "t2f", "t2flair"),
}
# How a spreadsheet's header describes them, without separators.
_T1, _CONTRAST = "t1(w|weighted)?", "(c|ce|gd|gad|gado|gadolinium|contrast)"
MODALITY_DESCRIPTIONS = {
    "t1": rf"{_T1}(native|pre|(pre|non|no|without){_CONTRAST})?|(native|pre{_CONTRAST}?){_T1}",
    "t1ce": rf"{_T1}(post|(post|with|\+)?{_CONTRAST}(enhanced)?)|(post|(post)?{_CONTRAST}(enhanced)?){_T1}",
    "t2": r"t2(w|weighted)?",
    "flair": r"(t2(w|weighted)?)?flair",
}
# BIDS marks contrast enhancement with a `ce-` entity on the plain scan's suffix.
CONTRAST_ENHANCED = {"t1": "t1ce"}
# The modalities of a format-1 scan signature.
SIGNATURE_MODALITIES = ("t1", "flair")
# Label files that are named after their region.
LABEL_SUFFIXES = ("gtv",)

_MODALITIES, _TISSUES = tuple(MODALITY_SPELLINGS), ("oedema", "necrosis", "enhancing")
_WT, _TC, _ET = Region("WT", _TISSUES), Region("TC", _TISSUES[1:], "t1ce"), Region("ET", ("enhancing",), "t1ce")
_NETC, _RC = Region("NETC", ("necrosis",), "t1ce"), Region("RC", ("cavity",))

GLIOMA = Task(_MODALITIES, _TISSUES, (_WT, _TC, _ET))
METASTASES = Task(_MODALITIES, (*_TISSUES, "cavity"), (_WT, _TC, _ET, _RC))
POST_TREATMENT = replace(METASTASES, regions=(*METASTASES.regions, _NETC, Region("SNFH", ("oedema",))))
PAEDIATRIC = Task(
    _MODALITIES,
    (*_TISSUES, "cyst"),
    (
        *(replace(region, classes=(*region.classes, "cyst")) for region in (_WT, _TC)),
        *(_ET, Region("CC", ("cyst",)), _NETC, Region("ED", ("oedema",))),
    ),
)
RADIOTHERAPY = Task(("t1ce",), ("target",), (Region("GTV", ("target",)),))

PRESETS = {
    **dict.fromkeys(("gli", "men", "ssa", "goat"), GLIOMA),
    "gli-post": POST_TREATMENT,
    "met": METASTASES,
    "ped": PAEDIATRIC,
    "men-rt": RADIOTHERAPY,
}
# What an edition without the class labels its voxels as.
PARENT_CLASSES = {"cyst": "necrosis", "cavity": BACKGROUND_CLASS}
# The first three are the 3D paper's.
CLASS_COLOURS = {
    "necrosis": "#ff2020",
    "oedema": "#20d020",
    "enhancing": "#ffee00",
    "cavity": "#3090ff",
    "cyst": "#ff60ff",
}
# Patterns for the label names in a dataset.json. The first match wins: "non-enhancing tumor core" is not a region.
CLASS_PATTERNS = {
    r"cyst|\bcc\b": "cyst",
    r"necro|non.?enh|\b(ncr|net|netc)\b": "necrosis",
    r"edema|flair|\b(ed|snfh)\b": "oedema",
    r"cavity|\brc\b": "cavity",
    r"enhanc|\bet\b": "enhancing",
    r"core|\btc\b": "necrosis",
    r"whole|\bwt\b": "oedema",
}

_MERGEABLE_TASKS = GLIOMA, METASTASES, POST_TREATMENT, PAEDIATRIC


def find_modality(text: str, own_modalities: Iterable[str] = ()) -> str | None:
    """The modality that `text` spells: one of `own_modalities` if possible, and otherwise a preset's."""
    own_by_key = {_normalize_modality(name): name for name in own_modalities}
    key = _normalize_modality(text)
    return own_by_key.get(key, key if key in MODALITY_SPELLINGS else None)


def _normalize_modality(text: str) -> str:
    key = re.sub(r"[\s_-]", "", text.lower())
    return next((modality for modality, spellings in MODALITY_SPELLINGS.items() if key in spellings), key)


def merge_tasks(tasks: Sequence[Task]) -> Task:
    """One task with the classes and regions of all `tasks`. Regions of one name are united."""
    first, *others = dict.fromkeys(tasks)
    modalities = tuple(dict.fromkeys(name for task in tasks for name in task.modalities))
    if all(first.has_outputs_of(other) for other in others):
        return replace(first, modalities=modalities)
    presets = [preset for preset in _MERGEABLE_TASKS if any(map(preset.has_outputs_of, (first, *others)))]
    if not all(any(map(task.has_outputs_of, presets)) for task in (first, *others)):
        classes = " and ".join(dict.fromkeys(str(list(task.classes)) for task in (first, *others)))
        raise BratsError(f"The datasets have unrelated classes, {classes}, so one model can't learn both.")
    regions: dict[str, Region] = {}
    for region in (region for preset in presets for region in preset.regions):
        earlier_classes = regions.get(region.name, region).classes
        regions[region.name] = replace(region, classes=tuple(dict.fromkeys(earlier_classes + region.classes)))
    class_names = dict.fromkeys(name for preset in presets for name in preset.classes)
    return Task(modalities, tuple(class_names), tuple(regions.values()))


def is_preset(task: Task) -> bool:
    """Whether `task` has the classes and regions of a preset, or of several merged, and leaves values to editions."""
    return not task.label_values and any(map(task.has_outputs_of, _list_preset_tasks()))


@cache
def _list_preset_tasks() -> list[Task]:
    subsets = (itertools.combinations(_MERGEABLE_TASKS, size + 1) for size in range(len(_MERGEABLE_TASKS)))
    return [RADIOTHERAPY, *map(merge_tasks, itertools.chain.from_iterable(subsets))]
