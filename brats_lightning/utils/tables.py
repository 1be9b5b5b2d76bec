"""Tables, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from brats_lightning.utils.errors import DataError
from brats_lightning.utils.files import write_file

# A spreadsheet would run a cell that starts like this, so it is written behind an apostrophe.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MAX_TITLE_ROWS = 50

_RawRows = list[tuple[int, list[str]]]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


def normalize_column_name(text: str) -> str:
    name = re.sub(r"[\s_-]+", "_", text.strip().lower())
    return re.sub(r"^(case|patient)_?id$", r"\1", name)


def read_table(path: Path, required: Sequence[str], rename: Callable[[str], str] = normalize_column_name) -> list[Row]:
    """The rows below the first line that names every required column, from a CSV file or an .xlsx workbook."""
    missing = list(required)
    try:
        for rows in _iter_sheets(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else _iter_csv_dialects(path):
            for index, (_, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
                header = [rename(cell) for cell in cells]
                absent = [name for name in required if name not in header]
                if not absent:
                    return _parse_rows(path, header, rows[index + 1 :], cells)
                missing = min(missing, absent, key=len)
    except OSError as error:
        raise DataError(path, f"can't be read: {error.strerror}.") from None
    raise DataError(path, f"has no column named {', '.join(missing)}. Its header must name {', '.join(required)}.")


def _iter_csv_dialects(path: Path) -> Iterator[_RawRows]:
    """The file's rows under each possible delimiter."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            yield [(reader.line_num, [_unescape(cell.strip()) for cell in cells]) for cells in reader]
    except UnicodeDecodeError:
        raise DataError(path, "is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise DataError(path, f"is not a CSV file: {error}.") from None


def _iter_sheets(path: Path) -> Iterator[_RawRows]:
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    try:
        for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # type: ignore[union-attr]  # Some writers store a wrong size.
            rows = enumerate(sheet.iter_rows(values_only=True), start=1)
            yield [(line, ["" if cell is None else str(cell).strip() for cell in cells]) for line, cells in rows]
    except Exception as error:  # A damaged workbook raises the errors of the zip and XML parsers, among others.
        raise DataError(path, f"is not a readable .xlsx workbook ({error}).") from None


def _parse_rows(path: Path, header: list[str], raw_rows: _RawRows, raw_header: list[str]) -> list[Row]:
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise DataError(path, f"has more than one column for {', '.join(repeated)}.")
    rows = []
    for line, cells in raw_rows:
        if not any(cells) or cells == raw_header:
            continue
        if any(cells[len(header) :]):
            raise DataError(path, f"line {line} has {len(cells)} cells, but the header has {len(header)}.")
        rows.append(Row(line, dict(zip(header, cells + [""] * len(header), strict=False))))
    return rows


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_format_cell(row.get(column, "")) for column in columns] for row in rows)
    write_file(path, text.getvalue(), durable=True)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}"
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
