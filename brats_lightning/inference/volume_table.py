"""`volumes.csv`: what `predict` measured in each case, and how far to trust it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.labels import convert_labels
from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.imaging.components import label_components
from brats_lightning.inference.prediction import Prediction
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.utils.tables import read_table, write_table

VolumeRow = dict[str, Any]

_CASE_COLUMNS = (
    "confidence",
    "spacing_mm",
    "missing_modalities",
    "unreliable_regions",
    "removed_components",
    "removed_ml",
    "input_checks",
    "previous_case",
)


def measure_prediction(segmenter: Segmenter, prediction: Prediction) -> VolumeRow:
    case, grid, task, cleaned = prediction.metadata.case, prediction.metadata.grid, segmenter.task, prediction.cleaned
    # Only what the mask holds counts, and its edition may lack one of the model's classes.
    written_task, labels = segmenter.get_output_edition(case).task, cleaned.labels[find_bounding_box(cleaned.labels)]
    labels = convert_labels(convert_labels(labels, task, written_task), written_task, task)
    masks = {region.name.lower(): task.compute_mask(labels, region) for region in task.regions}
    missing = [modality for modality in segmenter.modalities if modality not in case.scans]
    return {
        "case": case.id,
        **{f"{name}_ml": np.count_nonzero(mask) * grid.voxel_mm3 / 1000 for name, mask in masks.items()},
        **{f"{name}_lesions": _count_components(mask) for name, mask in masks.items()},
        "confidence": round(prediction.compute_confidence(), 4),
        "spacing_mm": grid.describe_spacing(),
        "missing_modalities": " ".join(missing),
        "unreliable_regions": " ".join(region.name for region in task.regions if region.modality in missing),
        "removed_components": cleaned.removed_component_count,
        "removed_ml": cleaned.removed_volume_mm3 / 1000,
        "input_checks": "passed" if segmenter.input_checks else "off",
    }


def add_volume_changes(rows: Sequence[VolumeRow], cases: Sequence[Case]) -> None:
    """Compare each case with its patient's previous one, in the order of the numbers in their names."""
    patients = {case.id: case.patient.casefold() for case in cases}

    def get_order(row: VolumeRow) -> tuple[Any, ...]:
        parts = re.split(r"(\d+)", re.sub(r"pre.?op|baseline", "!", row["case"].casefold()))
        return patients[row["case"]], [int(part) if index % 2 else part for index, part in enumerate(parts)]

    for previous, row in itertools.pairwise(sorted(rows, key=get_order)):
        if patients[previous["case"]] == patients[row["case"]]:
            names = [name.removesuffix("_lesions") for name in row if name.endswith("_lesions")]
            row["previous_case"] = previous["case"]
            row |= {f"{name}_change_ml": row[f"{name}_ml"] - previous[f"{name}_ml"] for name in names}


class VolumeTable:
    """Keeps the rows of other cases, and the columns that a user has added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rows = (
            read_table(path, ["case"], lambda name: "case" if name.lower() == "case" else name) if path.exists() else []
        )
        self.rows: dict[str, VolumeRow] = {row.cells["case"]: dict(row.cells) for row in rows}
        columns = dict.fromkeys(name for row in self.rows.values() for name in row)
        self._user_columns = [name for name in columns if name != "case" and not _is_own_column(name, columns)]

    def remove_measurements(self, case_ids: Sequence[str]) -> None:
        for case_id in filter(self.rows.__contains__, case_ids):
            notes = {name: self.rows[case_id].get(name, "") for name in self._user_columns}
            self.rows[case_id] = {"case": case_id, **notes}
            if not any(notes.values()):
                del self.rows[case_id]

    def write(self, new_rows: Sequence[VolumeRow] = ()) -> None:
        for row in new_rows:
            self.rows[row["case"]] = self.rows.get(row["case"], {}) | row
        names = dict.fromkeys(name for row in (*new_rows, *self.rows.values()) for name in row)
        own_columns = [name for name in names if name not in ("case", *self._user_columns)]
        write_table(self.path, ["case", *own_columns, *self._user_columns], self.rows.values())


def _is_own_column(name: str, columns: Mapping[str, Any]) -> bool:
    region = re.fullmatch(r"(.+?)_(change_ml|ml|lesions)", name)
    # Format 1 wrote no lesion counts: its volumes are the three columns after `case`.
    has_counts = any(column.endswith("_lesions") for column in columns)
    is_measurement = region and (f"{region[1]}_lesions" in columns if has_counts else name in list(columns)[1:4])
    return name in _CASE_COLUMNS or bool(is_measurement and f"{region[1]}_ml" in columns)  # type: ignore[index]


def _count_components(mask: np.ndarray) -> int:
    return label_components(mask[find_bounding_box(mask)])[1]
