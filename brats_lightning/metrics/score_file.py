"""The CSV file with one row of scores for each case and region."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from brats_lightning.metrics.columns import KEY_COLUMNS, SCORE_COLUMNS, TEXT_COLUMNS, ScoreColumn
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.presets.rules import CUSTOM_COHORT
from brats_lightning.presets.tasks import PRESETS
from brats_lightning.utils.errors import DataError
from brats_lightning.utils.tables import Row, read_table, write_table

_REQUIRED_COLUMNS = (*KEY_COLUMNS, "dice")
_KNOWN_COLUMNS = (*KEY_COLUMNS, *SCORE_COLUMNS, *TEXT_COLUMNS)
# The only rules that existed before files had a `rules` column.
_IMPLIED_RULES = "2023"
_PRESET_REGIONS = {name.casefold(): name for task in PRESETS.values() for name in task.region_names}


def get_columns(rows: Iterable[ScoreRow]) -> list[str]:
    """The keys, the scores that occur in `rows`, `rules`, and then any other keys of the rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    return list(dict.fromkeys([*KEY_COLUMNS, *(name for name in SCORE_COLUMNS if name in names), "rules", *names]))


def write_scores(path: Path, rows: Sequence[ScoreRow]) -> None:
    """A cell is empty if the row's rules don't define its column, and `nan` if they leave the value undefined."""
    write_table(path, get_columns(rows), rows)


def read_scores(path: Path) -> list[ScoreRow]:
    """The rows of a score file of any version, also after a spreadsheet has saved it. Unknown columns are ignored."""
    table = read_table(path, _REQUIRED_COLUMNS)
    if not table:
        raise DataError(path, "holds no scores.")
    rows: dict[tuple[str, str], ScoreRow] = {}
    spellings: dict[str, str] = {}
    for table_row in table:
        row = _parse_row(path, table_row)
        folded = row["region"].casefold()
        preset_spelling = None if row["rules"].endswith(CUSTOM_COHORT) else _PRESET_REGIONS.get(folded)
        row["region"] = spellings.setdefault(folded, preset_spelling or row["region"])
        if rows.setdefault((row["case"], row["region"]), row) is not row:
            raise DataError(path, f"line {table_row.line} repeats the region {row['region']} of case {row['case']}.")
    _validate_complete(path, [line for line, _ in table], list(rows.values()))
    return list(rows.values())


def is_score_file(path: Path) -> bool:
    """Whether `path` holds only what some version of `write_scores` wrote, so that replacing it loses no edits."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header, *lines = filter(None, csv.reader(stream))
        if header != [name for name in _KNOWN_COLUMNS if name in header]:
            return False
        return all(len(cells) == len(header) for cells in lines) and len(read_scores(path)) == len(lines)
    except OSError, ValueError, csv.Error, DataError:
        return False


def _parse_row(path: Path, table_row: Row) -> ScoreRow:
    line, cells = table_row
    if empty := [name for name in (*_REQUIRED_COLUMNS, "rules") if cells.get(name) == ""]:
        raise DataError(path, f"line {line} has no value for {empty[0]}.")
    row: ScoreRow = {name: cells[name] for name in KEY_COLUMNS}
    row |= {name: _parse_value(path, table_row, column) for name, column in SCORE_COLUMNS.items() if cells.get(name)}
    row |= {"rules": _IMPLIED_RULES} | {name: cells[name] for name in TEXT_COLUMNS if cells.get(name)}
    if not re.fullmatch(r"\d{4}( .+)?", row["rules"]):
        raise DataError(path, f"line {line}: rules must start with a year, got {row['rules']!r}.")
    return row


def _parse_value(path: Path, table_row: Row, column: ScoreColumn) -> float:
    text = table_row.cells[column.name]
    try:
        value = float(text.replace(",", "."))  # Scores rarely reach a thousand, so a comma is a decimal one.
        if column.is_valid(value):
            return int(value) if column.kind == "count" and value.is_integer() else value
    except ValueError:
        pass
    raise DataError(path, f"line {table_row.line}: {column.name} is {text!r}, which is not a possible score.")


def _validate_complete(path: Path, lines: Sequence[int], rows: Sequence[ScoreRow]) -> None:
    """Rows under the same rules have the same scores."""
    names_by_rules: dict[str, set[str]] = {}
    for row in rows:
        names_by_rules.setdefault(row["rules"], set()).update(row)
    for line, row in zip(lines, rows, strict=True):
        if missing := [name for name in SCORE_COLUMNS if name in names_by_rules[row["rules"]] and name not in row]:
            raise DataError(path, f"line {line} has no value for {missing[0]}.")
