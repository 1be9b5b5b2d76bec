"""A case: where its files are and how to read them."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from brats_lightning.datasets.editions import Edition
from brats_lightning.utils.errors import DataError


class Scan(NamedTuple):
    """One modality: a 3D file, or one channel of a 4D file."""

    path: Path
    channel: int | None = None


@dataclass
class Case:
    """One time point of one patient.

    Attributes:
        scans: The modalities that are on disk.
        candidate_editions: The label schemes that the files allow, if they contradict each other.
        attributes: The manifest's other columns.
    """

    id: str
    patient: str
    scans: dict[str, Scan]
    label: Path | None = None
    edition: Edition | None = None
    grade: str = ""
    subset: str = ""
    brain_mask: Path | None = None
    candidate_editions: tuple[Edition, ...] = ()
    attributes: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # An accent can be encoded in two ways, which would make one patient two.
        self.patient = unicodedata.normalize("NFC", self.patient)

    @property
    def reference_path(self) -> Path:
        """The scan on whose grid predictions are written."""
        return next(iter(self.scans.values())).path

    @property
    def files(self) -> list[Path]:
        paths = [*(scan.path for scan in self.scans.values()), self.brain_mask, self.label]
        return list(dict.fromkeys(filter(None, paths)))


@dataclass
class DiscoveryResult:
    """The cases that a search found, its errors, and notes on what it skipped."""

    cases: list[Case] = field(default_factory=list)
    errors: list[DataError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def extend(self, other: DiscoveryResult) -> None:
        self.cases += other.cases
        self.errors += other.errors
        self.notes += other.notes
