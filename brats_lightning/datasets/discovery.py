"""Find the cases under the paths that a user gives."""

import filecmp
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case, DiscoveryResult
from brats_lightning.datasets.edition_detection import assign_editions
from brats_lightning.datasets.editions import Edition, get_edition, parse_case_id
from brats_lightning.datasets.layouts import decathlon, manifest, suffixes
from brats_lightning.presets.tasks import MODALITY_SPELLINGS
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.tables import WORKBOOK_SUFFIXES
from brats_lightning.utils.text import format_count, format_names

_DICOM_ADVICE = "Convert each series to NIfTI with dcm2niix, then co-register and skull-strip the scans."


def discover_cases(
    roots: Sequence[Path],
    edition: str | int | None = None,
    exclude: Sequence[str] = (),
    task: Task | None = None,
    preferred_edition: Edition | None = None,
) -> DiscoveryResult:
    """Every case under `roots`, sorted by id, and every error that names alone reveal.

    `preferred_edition` decides between the editions of unlabelled cases whose names fit several.
    """
    result = DiscoveryResult()
    for root in roots:
        result.extend(_search_root(root, task, needs_scans=True))
    return _finalize(result, edition, exclude, task, preferred_edition)


def discover_labels(
    root: Path, edition: str | int | None = None, exclude: Sequence[str] = (), task: Task | None = None
) -> DiscoveryResult:
    """The labelled cases of a dataset, or of a flat directory of label maps."""
    result = _search_root(root, task, needs_scans=False)
    if root.is_dir() and not any(case.scans for case in result.cases):
        known_ids = {case.id for case in result.cases}
        result.cases += [case for case in suffixes.find_label_maps(root) if case.id not in known_ids]
        if decathlon.has_description(parent := root.resolve().parent):
            described = decathlon.read_description(parent / decathlon.DESCRIPTION_NAME, task)[1]
            for case in result.cases:
                decathlon.assign_described_edition(case, described)
    result.cases = [case for case in result.cases if case.label]
    if not result.cases and not result.errors:
        result.errors.append(DataError(root, "holds no label maps."))
    return _finalize(result, edition, exclude, task, None)


def _search_root(root: Path, task: Task | None, needs_scans: bool) -> DiscoveryResult:
    try:
        if not root.exists():
            raise DataError(root, "does not exist. Give the directory that you unpacked, or a manifest.")
        if root.is_dir():
            result = _walk_directory(root, task)
        elif root.suffix.lower() in (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES):
            result = manifest.find_cases_in_manifest(root, task.modalities if task else ())
        else:
            raise DataError(root, _describe_unsupported_file(root))
    except DataError as error:
        return DiscoveryResult(errors=[error])
    _attach_separate_labels(result)
    if needs_scans:
        # A label map without scans is a broken case in a directory of its own name, and a stray file elsewhere.
        strays = {case.label for case in result.cases if not case.scans and case.files[0].parent.name != case.id}
        if strays:
            example = min(map(str, strays))
            result.notes.append(f"Skipping {format_count(len(strays), 'label map')} without scans, such as {example}.")
            result.cases = [case for case in result.cases if case.label not in strays]
        if not result.cases and not result.errors:
            result.errors.append(DataError(root, _describe_empty_root(root, task)))
    return result


def _describe_unsupported_file(path: Path) -> str:
    if _is_dicom(path):
        return f"is a DICOM file. {_DICOM_ADVICE}"
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".xlsb"):
        return "is a workbook format that can't be read. Save it as .xlsx or CSV."
    if suffixes.NIFTI_NAME.fullmatch(path.name):
        return "is a single scan. Give its case's directory, or a manifest."
    return "is neither a directory nor a CSV or .xlsx manifest. Unpack an archive first."


def _describe_empty_root(root: Path, task: Task | None) -> str:
    if root.is_file():
        return "lists no cases."
    paths = (Path(directory, name) for directory, _, names in os.walk(root) for name in names[:3])
    if dicom_path := next(filter(_is_dicom, itertools.islice(paths, 200)), None):
        return f"holds DICOM files, such as {dicom_path}. {_DICOM_ADVICE}"
    modality = (task.modalities if task else list(MODALITY_SPELLINGS))[-1]
    return f"holds no cases. Expected files such as <case>_{modality}.nii.gz, or a dataset.json beside imagesTr."


def _is_dicom(path: Path) -> bool:
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"


def _walk_directory(root: Path, task: Task | None) -> DiscoveryResult:
    result = DiscoveryResult()
    visited: set[str] = set()

    def record_error(error: OSError) -> None:
        result.errors.append(DataError(Path(error.filename), f"can't be listed: {error.strerror}."))

    for name, children, files in os.walk(root, onerror=record_error, followlinks=True):
        directory, real_path = Path(name), os.path.realpath(name)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        if real_path in visited:
            children.clear()
            continue
        visited.add(real_path)
        if decathlon.DESCRIPTION_NAME in files and decathlon.has_description(directory):
            children[:] = [child for child in children if not child.startswith(("imagesT", "labelsT"))]
            try:
                result.extend(decathlon.find_cases_in_dataset(directory, task))
            except DataError as error:
                result.errors.append(error)
            continue
        visible_files = sorted(file for file in files if not file.startswith("."))
        result.extend(suffixes.find_cases_in_directory(directory, visible_files, task.modalities if task else ()))
        for file in files:  # os.walk lists a broken link to a case's directory among the files.
            if "." not in file and parse_case_id(file)[0] and not (directory / file).exists():
                result.errors.append(DataError(directory / file, "is a link to nothing.", file))
    return result


def _attach_separate_labels(result: DiscoveryResult) -> None:
    """BIDS and UPENN-GBM keep label maps apart from the scans. One anywhere else may be a prediction."""
    unlabelled = {case.id: case for case in result.cases if not case.label}
    labels_by_id: dict[str, list[Case]] = {}
    for case in result.cases:
        if not case.scans and case.id in unlabelled and {"derivatives", "images_segm"} & set(case.files[0].parts):
            labels_by_id.setdefault(case.id, []).append(case)
    for case_id, (first, *others) in labels_by_id.items():
        unlabelled[case_id].label = first.label
        if others:
            message = f"and {others[0].label} both claim to be the label map."
            result.errors.append(DataError(first.files[0], message, case_id))
    result.cases = [case for case in result.cases if case.scans or case.id not in labels_by_id]


def _finalize(
    result: DiscoveryResult,
    edition: str | int | None,
    exclude: Sequence[str],
    task: Task | None,
    preferred_edition: Edition | None,
) -> DiscoveryResult:
    _remove_excluded(result, exclude)
    _merge_copies(result)
    broken_ids = {error.case for error in result.errors}
    result.cases = sorted((case for case in result.cases if case.id not in broken_ids), key=lambda case: case.id)
    assign_editions(result, None if edition is None else get_edition(edition), task, preferred_edition)
    order = [*(task.modalities if task else ()), *MODALITY_SPELLINGS]
    for case in result.cases:  # The first scan is the reference.
        case.scans = {name: case.scans[name] for name in (*order, *case.scans) if name in case.scans}
    return result


def _remove_excluded(result: DiscoveryResult, exclude: Sequence[str]) -> None:
    names = {name.casefold() for name in exclude}
    known = {case.id.casefold() for case in result.cases} | {e.case.casefold() for e in result.errors if e.case}
    if known and (unknown := [name for name in exclude if name.casefold() not in known]):
        raise BratsError(f"The cases to exclude include {format_names(unknown)}, but the data has no such case.")
    result.cases = [case for case in result.cases if case.id.casefold() not in names]
    result.errors = [error for error in result.errors if (error.case or "").casefold() not in names]
    if names:
        result.notes.append(f"Excluding {format_count(len(names), 'case')}: {format_names(exclude)}.")


def _merge_copies(result: DiscoveryResult) -> None:
    """Keep one of a case that was unpacked twice. Two different cases with one id are an error."""
    cases_by_id: dict[str, Case] = {}
    for case in sorted(result.cases, key=lambda case: -len(case.files)):
        first = cases_by_id.setdefault(case.id.casefold(), case)
        if first is case:
            continue
        pairs = [(scan.path, first.scans.get(modality, [None])[0]) for modality, scan in case.scans.items()]
        pairs += [(case.label, first.label)] if case.label else []
        if all(b and a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs):
            result.notes.append(f"{case.id} is there twice with the same content. Using {first.files[0].parent}.")
        else:
            message = f"and {first.files[0]} belong to different cases that are both named {case.id}."
            result.errors.append(DataError(case.files[0], message, first.id))
    result.cases = list(cases_by_id.values())
