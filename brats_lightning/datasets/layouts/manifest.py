"""A table that lists anyone's own scans, one case a row."""

import re
from collections.abc import Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case, DiscoveryResult, Scan
from brats_lightning.datasets.editions import get_edition, parse_case_id
from brats_lightning.datasets.layouts.suffixes import NIFTI_NAME
from brats_lightning.presets.tasks import LABEL_SUFFIXES, MODALITY_DESCRIPTIONS, MODALITY_SPELLINGS, find_modality
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.tables import Row, normalize_column_name, read_table

# Each column's spellings, without separators.
_SYNONYMS = {
    "case": r"(case|scan|study|exam)(id|name|number|no)?",
    "patient": r"(patient|subject|participant|person|pat|subj|sub)(id|name|number|no|code)?|pid|mrn",
    "subset": r"(data)?(subset|split|set|partition)(name)?|traintest|trainvaltest",
    "label": "|".join([r"labels?|labelmap|seg|segmentation|(tumou?r|lesion)?mask|gt|groundtruth", *LABEL_SUFFIXES]),
    "brain_mask": r"brainmask",
    "grade": r"(who|tumou?r)?grade",
    "edition": r"edition",
}


def read_case_table(path: Path, required: Sequence[str], own_modalities: Sequence[str] = ()) -> list[Row]:
    """The rows under standard column names. Without a case column, the id or the patient names the case."""

    def rename(text: str) -> str:
        name = re.sub(r"_(path|file|filename|image)$", "", normalize_column_name(text))
        key, patterns = re.sub(r"[_()]", "", name), _SYNONYMS | MODALITY_DESCRIPTIONS
        standard_names = (column for column, pattern in patterns.items() if re.fullmatch(pattern, key))
        if modality := find_modality(name, own_modalities):
            return modality
        column = next(standard_names, normalize_column_name(text))
        return find_modality(column, own_modalities) or column

    try:
        return read_table(path, required, rename)
    except DataError as error:
        for substitute in ("id", "patient") if "no column named case" in error.message else ():
            try:
                rows = read_table(path, [substitute if name == "case" else name for name in required], rename)
            except DataError:
                continue
            return [
                Row(line, {"case": cells.pop("id") if substitute == "id" else cells["patient"], **cells})
                for line, cells in rows
            ]
        raise


def find_cases_in_manifest(path: Path, own_modalities: tuple[str, ...]) -> DiscoveryResult:
    result, rows = DiscoveryResult(), read_case_table(path, ["case"], own_modalities)
    columns = list(rows[0].cells) if rows else []
    modalities = [name for name in columns if find_modality(name, own_modalities)]
    expected = ", ".join(own_modalities or MODALITY_SPELLINGS)
    if rows and not modalities:
        raise DataError(path, f"has no column of scans. Expected some of {expected}, or a --data.task with others.")
    unused = [name for name in columns if name and name not in (*modalities, *_SYNONYMS)]
    unread = [name for name in unused if any(NIFTI_NAME.fullmatch(row.cells[name]) for row in rows)]
    if unread:
        result.notes.append(
            f"{path} lists images that are not read, in {', '.join(unread)}. The modality columns are {expected}."
        )
    if attributes := [name for name in unused if name not in unread]:
        result.notes.append(f"{path} has columns that only `report --group_by` uses: {', '.join(attributes)}.")
    lines: dict[str, int] = {}
    for line, cells in rows:
        case_id = cells["case"]
        try:
            if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", case_id):
                raise BratsError(f"the case name {case_id!r} can't be a file name.")
            if (first_line := lines.setdefault(case_id.casefold(), line)) != line:
                raise BratsError(f"case {case_id} is on line {first_line} too.")
            result.cases.append(_create_case(path.parent, cells, modalities, unused))
        except BratsError as error:
            result.errors.append(DataError(path, f"line {line}: {error}", case_id or None))
    return result


def _create_case(directory: Path, cells: dict[str, str], modalities: list[str], other_columns: list[str]) -> Case:
    roles = [
        role
        for role in (*modalities, "label", "brain_mask")
        if cells.get(role, "").lower() not in ("", "-", "na", "n/a", "nan", "none", "missing")
    ]
    files = {role: directory / expand_home(cells[role].replace("\\", "/")) for role in roles}
    scans = {modality: Scan(files[modality]) for modality in modalities if modality in files}
    if not scans or cells.get("patient") == "":
        raise BratsError(f"case {cells['case']} has no {'patient' if scans else 'scans'}.")
    if len(set(files.values())) < len(files):
        raise BratsError(f"case {cells['case']} names one file in two columns.")
    return Case(
        id=cells["case"],
        patient=parse_case_id(cells.get("patient") or cells["case"])[1],
        scans=scans,
        label=files.get("label"),
        edition=get_edition(cells["edition"]) if cells.get("edition") else None,
        grade=cells.get("grade", "").upper(),
        subset=cells.get("subset", ""),
        brain_mask=files.get("brain_mask"),
        attributes={name: cells[name] for name in other_columns},
    )
