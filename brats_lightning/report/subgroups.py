"""Divide the scored cases by grade, edition or a manifest column."""

import re
from collections.abc import Collection

import numpy as np

from brats_lightning.datasets.case import Case
from brats_lightning.report.sources import Datasets
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.tables import normalize_column_name
from brats_lightning.utils.text import format_names

MAX_SUBGROUP_COUNT = 20
_MAX_NUMERIC_LEVELS = 8
_NO_VALUE = "(no value)"


def create_subgroups(case_ids: Collection[str], datasets: Datasets, column: str) -> dict[str, list[str]]:
    """The cases with each value of `column`. A number with many values, such as an age, is divided at its quartiles."""
    if absent := sorted(set(case_ids) - set(datasets.cases)):
        cause = f" {datasets.errors[0]}" if datasets.errors else ""
        raise BratsError(
            f"--group_by needs the dataset or its manifest as --data.root, but {format_names(absent)} "
            f"could not be found.{cause}"
        )
    attributes = {case_id: _get_attributes(datasets.cases[case_id]) for case_id in case_ids}
    values = {case_id: cells.get(normalize_column_name(column), "") for case_id, cells in attributes.items()}
    levels = set(values.values()) - {""}
    if not levels:
        choices = dict.fromkeys(name for cells in attributes.values() for name, value in cells.items() if value)
        raise BratsError(f"--group_by {column}: no scored case has such a value. The choices are {', '.join(choices)}.")
    is_numeric = all(re.fullmatch(r"[+-]?\d{1,15}(\.\d+)?", level) for level in levels)
    if is_numeric and len(levels) > _MAX_NUMERIC_LEVELS:
        subgroups = _divide_at_quartiles({case_id: float(value) for case_id, value in values.items() if value})
    elif len(levels) > MAX_SUBGROUP_COUNT:
        raise BratsError(f"--group_by {column} gives {len(levels)} subgroups, but the limit is {MAX_SUBGROUP_COUNT}.")
    else:
        ordered = sorted(levels, key=float) if is_numeric else sorted(levels)
        subgroups = {level: [case_id for case_id, value in values.items() if value == level] for level in ordered}
    if without_value := [case_id for case_id, value in values.items() if not value]:
        subgroups[_NO_VALUE] = subgroups.get(_NO_VALUE, []) + without_value
    return subgroups


def _get_attributes(case: Case) -> dict[str, str]:
    edition = case.edition.name if case.edition else ""
    return {"grade": case.grade, "edition": edition, "subset": case.subset, "patient": case.patient} | case.attributes


def _divide_at_quartiles(values: dict[str, float]) -> dict[str, list[str]]:
    case_ids, numbers = np.array(list(values)), np.array(list(values.values()))
    quartiles = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    masks = (quartiles == quartile for quartile in np.unique(quartiles))
    return {f"{numbers[mask].min():.15g} to {numbers[mask].max():.15g}": case_ids[mask].tolist() for mask in masks}
