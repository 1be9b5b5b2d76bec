"""What `predict --previews` writes: a picture of each case, and a page that lists the least confident first."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from brats_lightning.imaging.planes import PLANES
from brats_lightning.report.pictures import PICTURE_SIZE, CaseRenderer, draw_text, get_class_colours
from brats_lightning.report.templating import has_title, render_template
from brats_lightning.task import Task
from brats_lightning.utils.files import atomic_write, write_file

_TITLE = "Review of predicted masks"
# The suffixes of a region's columns, and their formats.
_REGION_FORMATS = {"ml": ".2f", "lesions": ".0f", "change_ml": "+.2f"}
_WARNING_TITLES = {"missing_modalities": "Missing modalities", "unreliable_regions": "Unreliable regions"}
_FACT_TITLES = {"previous_case": "Previous case", "spacing_mm": "Spacing (mm)"}


def write_preview(
    path: Path, scans: Mapping[str, np.ndarray], labels: np.ndarray, task: Task, spacing_mm: tuple[float, ...]
) -> None:
    """A PNG with a row for each displayed modality, and a column for each plane. Arrays are canonical."""
    renderer = CaseRenderer(scans, labels, task, spacing_mm)
    sheet = Image.new("RGB", (len(PLANES) * PICTURE_SIZE, len(renderer.modalities) * PICTURE_SIZE))
    for row, modality in enumerate(renderer.modalities):
        for column, picture in enumerate(renderer.render_planes(modality, labels)):
            left, top = ((PICTURE_SIZE - side) // 2 for side in picture.size)
            sheet.paste(picture, (column * PICTURE_SIZE + left, row * PICTURE_SIZE + top))
        draw_text(sheet, (4, row * PICTURE_SIZE + 2), modality, "la")
    with atomic_write(path) as stream:
        sheet.save(stream, "PNG", compress_level=1)


def write_review_page(
    path: Path, rows: Sequence[Mapping[str, object]], task: Task, refused: Sequence[tuple[str, str]]
) -> None:
    """`rows` are those of `volumes.csv`, and `refused` holds the name and the error of each case without a mask."""
    refused_cases = {case for case, _ in refused}
    entries = [_create_entry(row, task, path.parent) for row in rows if row.get("case") not in refused_cases]
    entries.sort(key=lambda entry: (math.inf if entry["confidence"] is None else entry["confidence"], entry["case"]))
    colours = get_class_colours(task)
    write_file(path, render_template("review.html", title=_TITLE, entries=entries, refused=refused, colours=colours))


def is_review_page(path: Path) -> bool:
    return has_title(path, _TITLE)


def _create_entry(row: Mapping[str, object], task: Task, directory: Path) -> dict[str, Any]:
    """Each known column is popped, so that the rest are the user's."""
    cells = {name: str(value) for name, value in row.items() if value is not None and str(value).strip()}
    case, confidence = cells.pop("case", ""), _parse_number(cells.pop("confidence", ""))
    regions = {
        name: [_format_number(cells.pop(f"{name.lower()}_{end}", ""), spec) for end, spec in _REGION_FORMATS.items()]
        for name in task.region_names
    }
    warnings = [f"{title}: {cells.pop(name)}." for name, title in _WARNING_TITLES.items() if name in cells]
    if cells.pop("input_checks", "") == "off":
        warnings.append("The input checks were off.")
    if all(_parse_number(values[0]) == 0 for values in regions.values()):
        warnings.append("Every region's volume is 0.00 ml.")
    facts = [(title, cells.pop(name)) for name, title in _FACT_TITLES.items() if name in cells]
    removed_count, removed_ml = cells.pop("removed_components", ""), cells.pop("removed_ml", "")
    if _parse_number(removed_count):
        volume = f" ({_format_number(removed_ml, '.2f')} ml)" if removed_ml else ""
        facts.append(("Removed components", _format_number(removed_count, ".0f") + volume))
    has_picture = os.path.isfile(directory / "previews" / f"{case}.png")
    return {
        "case": case,
        "confidence": confidence,
        "picture": f"previews/{quote(os.fsencode(case), safe='')}.png" if has_picture else None,
        "regions": {name: values for name, values in regions.items() if any(values)},
        "warnings": warnings,
        "facts": [*facts, *cells.items()],
    }


def _parse_number(text: str) -> float | None:
    try:
        number = float(text.replace(",", "."))  # A spreadsheet may have saved decimal commas.
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _format_number(text: str, spec: str) -> str:
    return text if (number := _parse_number(text)) is None else format(number, spec)
