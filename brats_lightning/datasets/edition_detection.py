"""Decide each case's label scheme: from its files, its name, its label values, or the user's options."""

from collections.abc import Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case, DiscoveryResult
from brats_lightning.datasets.editions import (
    CUSTOM_COHORT,
    Edition,
    create_custom_edition,
    describe_editions,
    parse_case_id,
)
from brats_lightning.imaging.nifti import read_image
from brats_lightning.presets.tasks import GLIOMA, is_preset
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.text import format_names

_OPTION = "--data.edition (--edition for check, prepare and evaluate)"


def assign_editions(
    result: DiscoveryResult, chosen: Edition | None, task: Task | None, preferred: Edition | None
) -> None:
    undecided: dict[tuple[Path, tuple[Edition, ...]], list[Case]] = {}
    for case in result.cases:
        candidates = [case.edition] if case.edition else case.candidate_editions or parse_case_id(case.id)[0]
        if len(candidates) == 1:
            case.edition = candidates[0]
        else:
            undecided.setdefault((case.files[0].parent.parent, tuple(candidates)), []).append(case)
    if chosen and not undecided:
        _override_editions(result.cases, chosen)
    custom_task = task if task and not is_preset(task) else None
    reported = set()
    for (_, editions), cases in undecided.items():
        has_labels = any(case.label for case in cases)
        edition = chosen or (_infer_from_labels(cases, editions) if has_labels else None)
        if not edition and not has_labels and preferred:
            edition = next((candidate for candidate in editions if candidate.name == preferred.name), None)
        for case in cases:
            case.edition = edition
        is_numbered_by_task = custom_task and (custom_task.label_values or not editions)
        # Unlabelled scans of no edition need no scheme to be read.
        if edition is None and (editions or has_labels) and not is_numbered_by_task and editions not in reported:
            reported.add(editions)
            result.errors.append(DataError(cases[0].files[0].parent, _describe_ambiguity(cases)))
    if custom_task:
        _apply_custom_task(result, custom_task, chosen)


def _describe_ambiguity(cases: Sequence[Case]) -> str:
    names = format_names([case.id for case in cases], 2)
    if cases[0].candidate_editions:
        named, described = cases[0].candidate_editions
        return (
            f"dataset.json says {described.describe_values()} ({described.name}), but the name {names} says "
            f"{named.describe_values()} ({named.name}). Say which is meant with {_OPTION}."
        )
    return (
        f"the files don't say what the label values of {names} mean. Name the scheme with {_OPTION}, "
        f"or your own classes with --data.task. {describe_editions()}"
    )


def _apply_custom_task(result: DiscoveryResult, task: Task, chosen: Edition | None) -> None:
    """An edition that has all of the task's classes supplies their values. Otherwise the task does."""
    own_edition = create_custom_edition("task", task)
    restricted: dict[Edition, Edition] = {}
    for case in result.cases:
        edition = case.edition
        if edition and not task.label_values and set(task.classes) <= set(edition.task.classes):
            case.edition = restricted.setdefault(edition, edition.restrict_to(task))
        elif chosen:
            raise BratsError(f"The edition {chosen.name} conflicts with the task's own classes. Leave the option out.")
        elif edition and case.label and not task.label_values and set(task.classes) & set(edition.task.classes):
            raise BratsError(
                f"{case.id} is labelled {edition.describe_values()}, but the task has the classes "
                f"{list(task.classes)}. Give the task's classes with their values, as in {{1: {task.classes[0]}}}."
            )
        else:
            case.edition = own_edition if case.label else None
    for edition in restricted:
        if dropped := edition.describe_values(set(edition.task.classes) - set(task.classes)):
            result.notes.append(f"The task has no class for these labels of {edition.name}: {dropped}.")


def _override_editions(cases: Sequence[Case], chosen: Edition) -> None:
    """The user's edition replaces the names', as for renumbered labels, unless no check could catch a mistake."""
    for case in cases:
        if case.edition and case.edition.cohort != CUSTOM_COHORT:
            named, given = case.edition.class_names, chosen.class_names
            if named.keys() == given.keys() and named != given:
                raise BratsError(
                    f"The edition given is {chosen.name}, but {case.id} belongs to {case.edition.name}, "
                    "where the same values mean other classes. Leave the option out."
                )
            if named == given and (case.edition.task.has_outputs_of(GLIOMA) or case.edition.name == chosen.name):
                continue
        case.edition = chosen


def _infer_from_labels(cases: Sequence[Case], candidates: Sequence[Edition]) -> Edition | None:
    """The one candidate left once the values in the dataset's label maps have ruled out the others."""
    if len({max(edition.class_names) for edition in candidates}) < 2:
        return None
    for case in cases:
        try:
            highest_value = round(float(read_image(case.label)[0].max()), 0) if case.label else 0
        except DataError:
            continue  # It is reported when the case is read.
        possible = [edition for edition in candidates if highest_value in edition.labels_by_value]
        if len(possible) == 1:
            return possible[0]
    return None
