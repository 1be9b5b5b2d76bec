"""Layouts that end a file's name with its role: `<case>_<modality>.nii.gz` as in the challenge, and BIDS."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from brats_lightning.datasets.case import Case, DiscoveryResult, Scan
from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.presets.tasks import CONTRAST_ENHANCED, LABEL_SUFFIXES, MODALITY_SPELLINGS, find_modality
from brats_lightning.utils.errors import DataError

NIFTI_NAME = re.compile(r"(.+)\.nii(?:\.gz)?", re.IGNORECASE)
# By precedence: TCGA has an automatic label map beside its corrected one.
_PRIMARY_LABELS = ("seg", "segm", "dseg", "tumor_segmentation", "glistrboost_manuallycorrected", *LABEL_SUFFIXES)
_SECONDARY_LABELS = ("glistrboost", "segmentation", "label", "labels", "automated_approx_segm")
_LABEL_STEM = re.compile(rf"(?:(.+?)[_-])??({'|'.join(_PRIMARY_LABELS + _SECONDARY_LABELS)})", re.IGNORECASE)
_BIDS_PREFIX = re.compile(r"(sub-[a-zA-Z0-9]+(?:_ses-[a-zA-Z0-9]+)?)((?:_[a-z]+-[a-zA-Z0-9]+)*)")


def find_cases_in_directory(directory: Path, names: Sequence[str], own_modalities: tuple[str, ...]) -> DiscoveryResult:
    """The cases that the files `names` of one directory make up, complete or not."""
    result = DiscoveryResult()
    groups: dict[str, dict[str | int, Path]] = {}  # A label file's role is its precedence.
    unused_names = []
    for name in names:
        if parsed := _parse_file_name(name, own_modalities):
            case_id, role = parsed[0] or directory.absolute().name, parsed[1]
            first = groups.setdefault(case_id, {}).setdefault(role, directory / name)
            if first.name != name:
                message = f"and {first.name} both claim to be the {role if isinstance(role, str) else 'label map'}."
                result.errors.append(DataError(directory / name, message, case_id))
        elif NIFTI_NAME.fullmatch(name):
            unused_names.append(name)
    # Kaggle's copy of 2020 names the labels of case 355 `W39_1998.09.19_Segm.nii`.
    misnamed = [key for key, files in groups.items() if list(files) == [0] and "_segm." in files[0].name.lower()]
    if len(groups) == 2 and len(misnamed) == 1:
        path = groups.pop(misnamed[0])[0]
        if next(iter(groups.values())).setdefault(0, path) == path:
            result.notes.append(f"Using {path.name} as the labels of {next(iter(groups))}.")
    grade = next((part.upper() for part in directory.parts[-2:] if part.upper() in ("HGG", "LGG")), "")
    for case_id, files in groups.items():
        scans = {role: Scan(path) for role, path in files.items() if isinstance(role, str)}
        label = files.get(0) or files.get(1)
        result.cases.append(Case(case_id, parse_case_id(case_id)[1], scans, label, grade=grade))
        if not label and unused_names and len(groups) == 1:
            result.notes.append(f"{case_id} has no label map. {unused_names[0]} is not named like one (*_seg.nii.gz).")
    if not groups and parse_case_id(directory.name)[0] and not any(path.is_dir() for path in directory.iterdir()):
        result.errors.append(DataError(directory, "is named like a case but holds no scans.", directory.name))
    return result


def find_label_maps(directory: Path) -> list[Case]:
    """A flat directory of label maps, `<case>.nii.gz` or `<case>_seg.nii.gz`, as cases without scans."""
    paths = (path for path in sorted(directory.iterdir()) if not path.name.startswith("."))
    pairs = ((get_label_case_id(path), path) for path in paths)
    return [Case(case_id, parse_case_id(case_id)[1], {}, path) for case_id, path in pairs if case_id]


def get_label_case_id(path: Path) -> str | None:
    if not (name := NIFTI_NAME.fullmatch(path.name)):
        return None
    label = _LABEL_STEM.fullmatch(name[1])
    return (label[1] or path.absolute().parent.name) if label else name[1]


def _parse_file_name(name: str, own_modalities: tuple[str, ...]) -> tuple[str | None, str | int] | None:
    """The case id, if the name holds one, and the modality or the label file's precedence."""
    if not (nifti := NIFTI_NAME.fullmatch(name)):
        return None
    role: str | int
    if match := _compile_scan_pattern(own_modalities).fullmatch(nifti[1]):
        role = str(find_modality(match[2], own_modalities))
    elif match := _LABEL_STEM.fullmatch(nifti[1]):
        role = int(match[2].lower() in _SECONDARY_LABELS)
    else:
        return None
    if bids := _BIDS_PREFIX.fullmatch(match[1] or ""):
        has_contrast = isinstance(role, str) and re.search(r"_ce-(?!none\b|no\b)", bids[2].replace("_", " _"))
        return bids[1], CONTRAST_ENHANCED.get(str(role), role) if has_contrast else role
    return match[1], role


@cache
def _compile_scan_pattern(own_modalities: tuple[str, ...]) -> re.Pattern[str]:
    spellings = [*own_modalities, *(name for names in MODALITY_SPELLINGS.values() for name in names)]
    return re.compile(rf"(?:(.+?)[_-])??({'|'.join(map(re.escape, spellings))})", re.IGNORECASE)
