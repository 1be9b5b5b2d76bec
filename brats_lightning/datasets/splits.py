"""Divide patients among training, validation and test."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.layouts.manifest import read_case_table
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.text import format_names

SUBSETS = ("train", "val", "test")
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


def parse_subset(text: str) -> str:
    subset = _SPELLINGS.get(text.lower(), text.lower())
    if subset not in SUBSETS:
        raise BratsError(f"the subset is {text!r}, but must be train, val or test.")
    return subset


def read_split(path: Path) -> dict[str, str]:
    """Each listed case's subset."""
    subsets: dict[str, str] = {}
    rows = read_case_table(path, ["case", "subset"])
    for line, cells in rows:
        try:
            subset = parse_subset(cells["subset"])
            if not cells["case"]:
                raise BratsError("the case has no name.")
            if subsets.setdefault(cells["case"], subset) != subset:
                raise BratsError(f"{cells['case']} is in both {subsets[cells['case']]} and {subset}.")
        except BratsError as error:
            raise DataError(path, f"line {line}: {error}") from None
    return subsets


def apply_split(path: Path, cases: Sequence[Case], excluded: Collection[str]) -> dict[str, str]:
    """A split file's subsets, under the ids that the data has."""
    ids = {case.id.casefold(): case.id for case in cases}
    skipped = {name.casefold() for name in excluded}
    listed = {name: subset for name, subset in read_split(path).items() if name.casefold() not in skipped}
    if unknown := [name for name in listed if name.casefold() not in ids]:
        raise DataError(path, f"lists {format_names(unknown)}, but the data has no such labelled case.")
    subsets = {ids[name.casefold()]: subset for name, subset in listed.items()}
    if conflicting := [name for name, subset in listed.items() if subsets[ids[name.casefold()]] != subset]:
        raise DataError(path, f"lists {format_names(conflicting)} in two subsets.")
    return subsets


def get_manifest_split(cases: Sequence[Case]) -> dict[str, str]:
    """The subsets that a manifest gives. It must give one for every case or for none."""
    if not any(case.subset for case in cases):
        return {}
    subsets = {}
    for case in cases:
        try:
            subsets[case.id] = parse_subset(case.subset)
        except BratsError as error:
            raise BratsError(f"The manifest gives subsets, but for case {case.id} {error}") from None
    return subsets


def validate_split(subsets: Mapping[str, str], patient_of: Mapping[str, str], seen: Collection[str]) -> None:
    """Refuse a split that leaks a patient, or that can't train. `seen` are cases that earlier training has used."""
    first_case: dict[str, str] = {}
    for case, subset in subsets.items():
        other = first_case.setdefault(patient_of[case], case)
        if subsets[other] != subset:
            raise BratsError(f"The split puts one patient in {subsets[other]} ({other}) and in {subset} ({case}).")
    if leaked := sorted(case for case in seen if subsets[case] != "train"):
        raise BratsError(f"The split holds out {format_names(leaked)}, whose patients the starting weights have seen.")
    for subset in ("train", "val"):
        if subset not in subsets.values():
            raise BratsError(f"The split has no {subset} cases. Training needs train and val; test may be empty.")


def draw_split(
    cases: Sequence[Case],
    patient_of: Mapping[str, str],
    shares: Sequence[float],
    seed: int,
    fold: int | str | None = None,
    folds: int = 5,
    seen: Collection[str] = (),
) -> dict[str, str]:
    """A seeded split by patient, stratified by grade. The patients of `seen` cases always train.

    With a `fold`, that fold is the test set (`all` has none), and validation patients come from the other folds.
    """
    training_patients = {patient_of[case] for case in seen}
    grades: dict[str, str] = {}
    for case in cases:
        if (patient := patient_of[case.id]) not in training_patients:
            grades[patient] = max(case.grade, grades.get(patient, ""))
    # Hashing, unlike a random generator, gives the same order in every version of every library.
    shuffled = sorted(grades, key=lambda patient: hashlib.sha256(f"{seed} {patient.casefold()}".encode()).digest())
    strata = [[patient for patient in shuffled if grades[patient] == grade] for grade in sorted(set(grades.values()))]
    val_size, test_size = (max(round(len(grades) * share / sum(shares)), share > 0) for share in shares[1:])

    if isinstance(fold, int):
        if len(grades) < folds:
            raise BratsError(f"{folds} folds need as many patients, but there are {len(grades)}. Lower --data.folds.")
        # Folds are consecutive ranges, so a new patient moves only those at their boundaries.
        test = set(_interleave_strata(strata)[fold * len(grades) // folds : (fold + 1) * len(grades) // folds])
    else:
        test = set() if fold == "all" else set(_interleave_strata(strata)[:test_size])
    remaining = [[patient for patient in stratum if patient not in test] for stratum in strata]
    val = set(_interleave_strata(remaining)[:val_size])
    if not val or len(val | test) == len(grades) + len(training_patients):
        raise BratsError(
            f"Too few patients to split: {len(grades)} that no network has seen. "
            "Add cases, or choose the subsets with --data.split."
        )
    subset_of = dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
    return {case.id: subset_of.get(patient_of[case.id], "train") for case in cases}


def _interleave_strata(strata: Sequence[Sequence[str]]) -> list[str]:
    """An order in which every range holds each stratum in proportion."""
    ranked = sorted(((index + 0.5) / len(stratum), name) for stratum in strata for index, name in enumerate(stratum))
    return [name for _, name in ranked]
