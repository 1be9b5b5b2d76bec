"""Directories that a `dataset.json` describes: the Medical Segmentation Decathlon and nnU-Net raw."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from brats_lightning.datasets.case import Case, DiscoveryResult, Scan
from brats_lightning.datasets.editions import CUSTOM_COHORT, EDITIONS, Edition, create_custom_edition, parse_case_id
from brats_lightning.datasets.layouts.suffixes import NIFTI_NAME, find_label_maps
from brats_lightning.presets import tasks
from brats_lightning.task import IGNORE_CLASS, Region, Task
from brats_lightning.utils.errors import BratsError, DataError

DESCRIPTION_NAME = "dataset.json"


def has_description(directory: Path) -> bool:
    has_images = any((directory / name).is_dir() for name in ("imagesTr", "imagesTs"))
    return has_images and (directory / DESCRIPTION_NAME).is_file()


def find_cases_in_dataset(directory: Path, task: Task | None) -> DiscoveryResult:
    result = DiscoveryResult()
    channels, edition = read_description(directory / DESCRIPTION_NAME, task)
    for part in ("Tr", "Ts"):
        cases: dict[str, Case] = {}
        for path in sorted((directory / f"images{part}").glob("[!.]*")):
            if not (match := NIFTI_NAME.fullmatch(path.name)):
                continue
            numbered = re.fullmatch(r"(.+)_(00[01]\d)", match[1])
            case_id = numbered[1] if numbered else match[1]
            case = cases.setdefault(case_id, Case(case_id, parse_case_id(case_id)[1], {}))
            for index, modality in channels.items():
                if numbered and index != int(numbered[2]):
                    continue
                if modality in case.scans:
                    message = f"and {case.scans[modality].path.name} both claim to be the {modality}."
                    result.errors.append(DataError(path, message, case_id))
                case.scans[modality] = Scan(path, None if numbered else index)
        label_directory = directory / f"labels{part}"
        for labelled in find_label_maps(label_directory) if label_directory.is_dir() else []:
            case = cases.get(labelled.id, labelled)
            if case.label:
                fault = "has no scans" if case is labelled else "has two label maps"
                result.errors.append(DataError(labelled.files[0], f"case {case.id} {fault}.", case.id))
            case.label = labelled.label
        result.cases += [case for case in cases.values() if case.files]
    for case in result.cases:
        assign_described_edition(case, edition)
    return result


def assign_described_edition(case: Case, described: Edition | None) -> None:
    """The description decides, unless the case's name gives the same values other classes."""
    case.edition = described
    for named in parse_case_id(case.id)[0] if described and described.cohort != CUSTOM_COHORT else ():
        assert described is not None
        if named.class_names == described.class_names:
            case.edition, case.candidate_editions = replace(named, task=described.task), ()
            return
        if named.class_names.keys() == described.class_names.keys():
            case.edition, case.candidate_editions = None, (named, described)


def read_description(path: Path, task: Task | None) -> tuple[dict[int, str], Edition | None]:
    """Each channel's modality, and the label scheme if there are labels."""
    try:
        description = json.loads(path.read_bytes())
        channels = _parse_channels(description.get("channel_names") or description["modality"], task)
        known_modalities = [name for name in tasks.MODALITY_SPELLINGS if name in channels.values()]
        modalities = tuple(dict.fromkeys([*known_modalities, *channels.values()]))
        values_by_name = _parse_labels(description.get("labels", {}))
        is_preset_requested = task is not None and tasks.is_preset(task)
        edition = _match_preset(values_by_name, modalities, is_preset_requested)
        if values_by_name and not edition:
            edition = _create_edition(values_by_name, modalities)
    except (ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError, BratsError) as error:
        raise DataError(path, f"is not a Decathlon or nnU-Net description ({type(error).__name__}: {error}).") from None
    if not NIFTI_NAME.fullmatch("case" + str(description.get("file_ending", ".nii"))):
        raise DataError(path, f"has the file ending {description['file_ending']}, but only NIfTI files are read.")
    return channels, edition


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w .+*()-]|^\W", "_", name.strip())[:60]


def _parse_channels(names: dict[str, str], task: Task | None) -> dict[int, str]:
    own_modalities = task.modalities if task else ()
    channels = {int(key): tasks.find_modality(n, own_modalities) or _sanitize_name(n) for key, n in names.items()}
    # nnU-Net's channel names choose a normalisation, so they may repeat.
    all_names = list(channels.values())
    return {index: f"{name}_{index}" if all_names.count(name) > 1 else name for index, name in channels.items()}


def _parse_labels(labels: dict[str, Any]) -> dict[str, list[int]]:
    """The non-zero values of each class or region."""
    values_by_name: dict[str, list[int]] = {}
    for key, entry in labels.items():
        name, values = (entry, key) if key.isdigit() and isinstance(entry, str) else (key, entry)
        values = [int(value) for value in (values if isinstance(values, list) else [values]) if int(value)]
        if not all(0 < value < 256 for value in values):
            raise ValueError(f"the values of {name} must be from 0 to 255, got {values}")
        if values:
            values_by_name.setdefault(_sanitize_name(name), []).extend(values)
    return values_by_name


def _match_preset(values_by_name: dict[str, list[int]], modalities: tuple[str, ...], may_merge: bool) -> Edition | None:
    """An edition with a preset's task, if the names are those of its classes or regions."""
    class_names: dict[int, str] = {}
    # A value belongs to the smallest region that lists it.
    for name, values in sorted(values_by_name.items(), key=lambda item: -len(item[1])):
        text = name.lower().replace("_", " ")
        matches = (match for pattern, match in tasks.CLASS_PATTERNS.items() if re.search(pattern, text))
        if not (class_name := IGNORE_CLASS if name == IGNORE_CLASS else next(matches, None)):
            return None
        class_names |= dict.fromkeys(values, class_name)
    classes = set(class_names.values()) - {IGNORE_CLASS}
    candidates = [EDITIONS[name] for name in ("2023", "2021", "msd", "2024", "2024-ped")]
    candidates = [edition for edition in candidates if set(edition.task.classes) == classes]
    if not candidates:
        return None
    preset_regions = [set(region.classes) for region in candidates[0].task.regions]
    regions = [{class_names[value] for value in values} for values in values_by_name.values() if len(values) > 1]
    has_distinct_classes = len(set(class_names.values())) == len(class_names)
    if not may_merge and not (has_distinct_classes and all(region in preset_regions for region in regions)):
        return None
    described = replace(candidates[0], name=DESCRIPTION_NAME, class_names=class_names, case_pattern=None)
    edition = next((edition for edition in candidates if edition.class_names == class_names), described)
    return replace(edition, task=replace(edition.task, modalities=modalities))


def _create_edition(values_by_name: dict[str, list[int]], modalities: tuple[str, ...]) -> Edition:
    class_names = {value: f"label {value}" for values in values_by_name.values() for value in values}
    class_names |= {values[0]: name for name, values in values_by_name.items() if len(values) == 1}
    class_names = dict(sorted(class_names.items()))
    regions = tuple(
        Region(name, tuple(class_names[value] for value in values))
        for name, values in values_by_name.items()
        if name != IGNORE_CLASS
    )
    classes = tuple(name for name in class_names.values() if name != IGNORE_CLASS)
    return create_custom_edition(DESCRIPTION_NAME, Task(modalities, classes, regions), class_names)
