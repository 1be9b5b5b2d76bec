"""`brats check`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np

from brats_lightning.datasets.auditing import find_implausible_cases
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.patients import find_duplicates, group_patients
from brats_lightning.datasets.source import find_missing_modalities, log_notes
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.datasets.volume import CaseMetadata, VolumeFormat, read_case
from brats_lightning.utils.console import print_table
from brats_lightning.utils.errors import DataError
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.parallel import map_collecting_errors
from brats_lightning.utils.text import format_count, format_names

_MAX_LISTED_VALUES = 12


@dataclass
class CheckResult:
    cases: list[CaseMetadata]
    patient_of: dict[str, str]
    problems: list[DataError]
    input_checks: bool

    def to_dict(self) -> dict[str, Any]:
        cases = [
            {
                "id": metadata.case.id,
                "patient": self.patient_of[metadata.case.id],
                "edition": metadata.case.edition and metadata.case.edition.name,
                "modalities": list(metadata.case.scans),
                "voxels": metadata.region_voxel_counts,
            }
            for metadata in self.cases
        ]
        problems = [{"path": str(error.path), "message": error.message} for error in self.problems]
        return {"cases": cases, "problems": problems, "input_checks": self.input_checks}


def check(
    *roots: Path | str, edition: str | int | None = None, task: str | None = None, input_checks: bool = True
) -> CheckResult:
    """Read every case, and return what was found and every problem. Nothing is written."""
    own_task = load_task(task)
    result = discover_cases(list(map(expand_home, roots)), edition, task=own_task)
    log_notes(result.notes)
    volume_format = VolumeFormat.for_cases(result.cases, own_task)
    errors = result.errors + _find_incomplete_cases(result.cases, volume_format.modalities)
    refused_ids = {error.case for error in errors}
    complete = [case for case in result.cases if case.id not in refused_ids]
    cases, read_errors = map_collecting_errors(lambda c: read_case(c, volume_format).metadata, complete, "Checking")
    implausible = find_implausible_cases(cases, volume_format.modalities) if input_checks and cases else []
    return CheckResult(cases, group_patients(cases), errors + read_errors + implausible, input_checks)


def main(
    *roots: Path,
    edition: str | int | None = None,
    task: str | None = None,
    input_checks: bool = True,
    json: bool = False,
) -> None:
    """Read every case, and list what was found and every problem. It exits with 1 if there are problems.

    Args:
        roots: Dataset directories or manifests.
        edition: The label scheme, where the files don't decide it.
        task: A preset's name or a YAML file, for modalities and classes of your own.
        input_checks: Report implausible cases: a skull, or swapped, copied or misregistered modalities.
        json: Print the cases and problems as JSON.
    """
    result = check(*roots, edition=edition, task=task, input_checks=input_checks)
    if json:
        print(dumps(result.to_dict(), indent=1))
    else:
        if result.cases:
            print_table("Found", ["", ""], _summarize_dataset(result))
        print(f"{format_count(len(result.problems), 'problem')}:" if result.problems else "No problems.")
        for error in result.problems:
            print(f"  {error}")
    if result.problems:
        sys.exit(1)


def _find_incomplete_cases(cases: Sequence[Case], modalities: Sequence[str]) -> list[DataError]:
    """Those that lack a modality of their task which other cases have."""
    expected = ([m for m in modalities if not case.edition or m in case.edition.task.modalities] for case in cases)
    errors = [error for pair in zip(cases, expected, strict=True) if (error := find_missing_modalities(*pair))]
    for error in errors:
        error.message += " A model that reads it must have been trained with modality_dropout."
    return errors


def _summarize_dataset(result: CheckResult) -> Iterable[list[str]]:
    cases = result.cases
    volumes_ml: dict[str, dict[str, float]] = defaultdict(dict)
    for metadata in cases:
        for region, voxel_count in (metadata.region_voxel_counts or {}).items():
            volumes_ml[region][metadata.case.id] = voxel_count * metadata.grid.voxel_mm3 / 1000
    yield ["cases", f"{len(cases):,} ({sum(bool(m.case.label) for m in cases):,} labelled)"]
    yield ["patients", f"{len(set(result.patient_of.values())):,}"]
    yield ["editions", _count_values(m.case.edition.name if m.case.edition else "none" for m in cases)]
    yield ["modalities", _count_values(", ".join(metadata.case.scans) for metadata in cases)]
    yield ["grids", _count_values(metadata.grid.describe() for metadata in cases)]
    yield ["input checks", "on" if result.input_checks else "off"]
    groups = {"without labels": [metadata.case.id for metadata in cases if not metadata.case.label]}
    for region, volumes in volumes_ml.items():
        minimum, median, maximum = np.percentile(list(volumes.values()), [0, 50, 100])
        yield [f"{region} volume", f"median {median:.1f} ml, from {minimum:.1f} to {maximum:.1f}"]
        if not minimum:
            groups[f"without {region}"] = [case_id for case_id, volume in volumes.items() if not volume]
    groups["same scan twice"] = [" = ".join(cases[index].case.id for index in pair) for pair in find_duplicates(cases)]
    for title, names in groups.items():
        yield [title, f"{len(names):,}: {format_names(names)}" if names else "0"]


def _count_values(values: Iterable[str]) -> str:
    counts = Counter(values)
    lines = [f"{value} ({format_count(count, 'case')})" for value, count in counts.most_common(_MAX_LISTED_VALUES)]
    return "\n".join(lines + [f"and {len(counts) - len(lines)} more"] * (len(counts) > len(lines)))
