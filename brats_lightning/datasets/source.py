"""The `--data.*` options that say which cases a command works on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.editions import Edition
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError, DataError, raise_data_errors
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count, format_names

EXCLUDE_ADVICE = "Repair these cases, or leave them out with --data.exclude (--exclude for prepare and evaluate)."


@dataclass
class DataSource:
    """Where the cases are.

    Args:
        root: The directory that you unpacked, a CSV or .xlsx manifest, or a list of them.
        edition: The label scheme, where the files don't decide it.
        exclude: Cases to leave out.
        cache_dir: Where decompressed cases are kept. By default, in your cache directory.
    """

    root: list[Path] | Path | None = None
    edition: str | int | None = None
    exclude: list[str] | str = field(default_factory=list)
    cache_dir: Path | None = None

    @property
    def roots(self) -> list[Path]:
        return list(map(expand_home, self.root if isinstance(self.root, list | tuple) else [self.root or "data"]))

    def find_cases(self, task: Task | None = None, preferred_edition: Edition | None = None) -> list[Case]:
        """Every case, or one error with all that is wrong."""
        result = discover_cases(self.roots, self.edition, parse_names(self.exclude), task, preferred_edition)
        raise_data_errors(result.errors, EXCLUDE_ADVICE)
        log_notes(result.notes)
        if not result.cases:
            raise BratsError("Every case is excluded.")
        return result.cases

    def check_output_outside_dataset(self, cases: Sequence[Case], output: Path, option: str) -> None:
        directories = {root for root in self.roots if root.is_dir()} | {f.parent for case in cases for f in case.files}
        target = output.resolve()
        ancestors = {target, *target.parents}
        if enclosing := sorted(directory for directory in directories if directory.resolve() in ancestors):
            raise BratsError(f"{option} {output} lies inside the dataset {enclosing[0]}. Choose a path outside it.")
        if target in {root.resolve() for root in self.roots}:
            raise BratsError(f"{option} {output} is the dataset's manifest. Choose another path.")


def log_notes(notes: Sequence[str], limit: int = 10) -> None:
    for note in notes[:limit]:
        logger.info(note)
    if len(notes) > limit:
        logger.info(f"... and {len(notes) - limit} more such notes.")


def parse_names(names: Sequence[str] | str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)


def select_labelled_cases(cases: Sequence[Case]) -> list[Case]:
    unlabelled = [case.id for case in cases if not case.label]
    if len(unlabelled) == len(cases):
        raise BratsError(f"No case has a label map, such as {cases[0].id} in {cases[0].files[0].parent}.")
    if unlabelled:
        logger.info(f"Leaving out {format_count(len(unlabelled), 'case')} without labels: {format_names(unlabelled)}.")
    return [case for case in cases if case.label]


def find_missing_modalities(case: Case, modalities: Sequence[str], accepts_subset: bool = False) -> DataError | None:
    """An error if the case lacks any of `modalities` or, with `accepts_subset`, all of them."""
    missing = [modality for modality in modalities if modality not in case.scans]
    if not missing or (accepts_subset and len(missing) < len(modalities)):
        return None
    return DataError(case.files[0].parent, f"case {case.id} has no {', '.join(missing)} scan.", case.id)
