"""What each BraTS edition calls its cases, and what its label values mean. A new edition is a new row."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from brats_lightning.presets import tasks
from brats_lightning.task import BACKGROUND, BACKGROUND_CLASS, IGNORE_CLASS, Task
from brats_lightning.utils.errors import BratsError

CUSTOM_COHORT = "custom"


@dataclass(frozen=True)
class Edition:
    """A label scheme, and the task that it is scored on.

    Attributes:
        class_names: The class of each non-zero value in the label files.
        case_pattern: Matches the case ids that imply this edition. Its groups name the patient.
        cohort: Selects the scoring rules, with a year whose default is `rules_year`.
        may_have_skull: Whether some of its scans are distributed without skull-stripping.
    """

    name: str
    class_names: Mapping[int, str] = field(hash=False)
    task: Task = field(default=tasks.GLIOMA, hash=False)
    case_pattern: str | None = None
    cohort: str = "GLI"
    rules_year: int = 2023
    may_have_skull: bool = False

    @property
    def has_small_lesions(self) -> bool:
        """Whether lesions of a few voxels are expected or, in a user's own task, can't be ruled out."""
        return self.cohort in ("MET", CUSTOM_COHORT)

    @property
    def labels_by_value(self) -> dict[int, int]:
        return {0: BACKGROUND} | {value: self.task.get_label(name) for value, name in self.class_names.items()}

    @property
    def values_by_label(self) -> list[int]:
        """The value that is written for each label: the lowest, where several mean the same."""
        values = {label: value for value, label in sorted(self.labels_by_value.items(), reverse=True)}
        return [values.get(label, 0) for label in range(len(self.task.classes) + 1)]

    def describe_values(self, classes: Collection[str] | None = None) -> str:
        items = sorted(self.class_names.items())
        return ", ".join(f"{value} {name}" for value, name in items if classes is None or name in classes)

    def restrict_to(self, task: Task) -> Edition:
        """This scheme for a user's task on some of its classes. The others become their parent or background."""
        class_names = {value: find_nearest_class(name, task) for value, name in self.class_names.items()}
        return replace(self, class_names=class_names, task=task)


def find_nearest_class(name: str, task: Task) -> str:
    """What a class is labelled as in `task`."""
    candidates = name, tasks.PARENT_CLASSES.get(name)
    return next((str(c) for c in candidates if c in (*task.classes, IGNORE_CLASS)), BACKGROUND_CLASS)


def create_custom_edition(name: str, task: Task, class_names: Mapping[int, str] | None = None) -> Edition:
    class_names = class_names or dict(task.label_values or enumerate(task.classes, start=1))
    return Edition(name, class_names, task, cohort=CUSTOM_COHORT, may_have_skull=True)


_UP_TO_2021 = {1: "necrosis", 2: "oedema", 4: "enhancing"}
_FROM_2023 = {1: "necrosis", 2: "oedema", 3: "enhancing"}
_WITH_CAVITY = _FROM_2023 | {4: "cavity"}
_PAEDIATRIC = {1: "enhancing", 2: "necrosis", 3: "cyst", 4: "oedema"}
# 2018 renamed TCIA_231 to TCIA01_231, so the site's number is no part of the patient.
_SITE_AND_NUMBER = r"_(?:(tcia)\d*|([a-z0-9]+))_([a-z0-9]+)_\d+"
_TCIA_PATTERN = r"(tcga-\w\w-\w{4})(?:_.+)?|(upenn-gbm-\d+)(?:_\d+)?|(ucsf-pdgm-)0*(\d+)(?:_fu\w*)?"
# Time points in names of no edition: BIDS sessions, and the usual suffixes.
_TIME_POINT = re.compile(
    r"(.+?)[_-](?:ses-[a-z0-9]+|(?:fu|follow.?up|tp|time.?point|visit|session|week)[_-]?\d*|baseline|(?:pre|post).?op)",
    re.IGNORECASE,
)

EDITIONS = {
    edition.name: edition
    for edition in (
        Edition("2017", _UP_TO_2021, case_pattern="brats17" + _SITE_AND_NUMBER),
        Edition("2018", _UP_TO_2021, case_pattern="brats18" + _SITE_AND_NUMBER),
        Edition("2019", _UP_TO_2021, case_pattern="brats19" + _SITE_AND_NUMBER),
        Edition("2020", _UP_TO_2021, case_pattern=r"brats20_(?:training|validation|testing)_\d+"),
        Edition("2021", _UP_TO_2021, case_pattern=r"brats2021_\d+"),
        Edition("tcia", _UP_TO_2021, case_pattern=_TCIA_PATTERN),
        Edition("2023", _FROM_2023, case_pattern=r"(brats-gli-\d+)-0\d\d"),
        Edition("ssa", _FROM_2023, case_pattern=r"(brats-ssa-\d+)-\d+", cohort="SSA"),
        Edition("goat", _FROM_2023, case_pattern=r"brats-goat-\d+", cohort="GoAT", rules_year=2024),
        Edition("2023-men", _FROM_2023, case_pattern=r"(brats-men-\d+)-\d+", cohort="MEN"),
        Edition("2023-ped", _FROM_2023, tasks.GLIOMA, r"(brats-ped-\d+)-\d+", "PED", 2023, may_have_skull=True),
        Edition("2024", _WITH_CAVITY, tasks.POST_TREATMENT, r"(brats-gli-\d+)-[1-9]\d\d", "GLI", 2024),
        Edition("2024-ped", _PAEDIATRIC, tasks.PAEDIATRIC, r"(brats-ped-\d+)-\d+", "PED", 2024, may_have_skull=True),
        # Later releases only added the cavity, so one row serves every year.
        Edition("met", _WITH_CAVITY, tasks.METASTASES, r"(brats-met-\d+)-\d+", "MET", 2025, may_have_skull=True),
        Edition("men-rt", {1: "target"}, tasks.RADIOTHERAPY, r"(brats-men-rt-\d+)-\d+", "MEN-RT", 2024, True),
        Edition("msd", {1: "oedema", 2: "necrosis", 3: "enhancing"}, case_pattern=r"brats_\d{3}"),
    )
}
DEFAULT_EDITION = EDITIONS["2023"]


def get_edition(name: str | int) -> Edition:
    key = str(name).lower().removesuffix(".0")  # A spreadsheet saves a year as 2021.0.
    if key not in EDITIONS:
        raise BratsError(f"There is no edition {name!r}. {describe_editions()}")
    return EDITIONS[key]


def describe_editions() -> str:
    names_by_scheme: dict[str, list[str]] = {}
    for edition in EDITIONS.values():
        names_by_scheme.setdefault(edition.describe_values(), []).append(edition.name)
    return "The choices are:" + "".join(f"\n  {', '.join(names)}: {text}" for text, names in names_by_scheme.items())


def parse_case_id(case_id: str) -> tuple[list[Edition], str]:
    """The editions that name their cases like this, and the patient that the name stands for."""
    time_point = _TIME_POINT.fullmatch(case_id)
    editions, patient = [], time_point[1] if time_point else case_id
    for edition in EDITIONS.values():
        if edition.case_pattern and (match := re.fullmatch(edition.case_pattern, case_id, re.IGNORECASE)):
            editions.append(edition)
            patient = "_".join(filter(None, match.groups())).replace("-_", "-") or case_id
    return editions, patient
