"""Errors that the user can correct. The command line prints them without a traceback."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_MAX_LISTED_ERRORS = 20


class BratsError(Exception):
    """Invalid input or an invalid setting. The message names it and gives the cause."""


class RunStopped(Exception):
    """A run was told to stop, and can be resumed. `signal` is 0 if it will resume by itself."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@dataclass
class DataError(BratsError):
    """What is wrong with one file or directory of a dataset."""

    path: Path
    message: str
    case: str | None = None

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DataError, (self.path, self.message, self.case)


def raise_data_errors(errors: Sequence[DataError], advice: str = "") -> None:
    """Raise one error for all of `errors`, if there are any."""
    if not errors:
        return
    lines = [str(error) for error in errors[:_MAX_LISTED_ERRORS]]
    if len(errors) > len(lines):
        lines.append(f"... and {len(errors) - len(lines)} more: `brats check` lists them all.")
    if len(errors) > 1:
        lines.insert(0, f"{len(errors)} problems:")
    if advice and any(error.case for error in errors):
        lines.append(advice)
    raise BratsError("\n".join(lines))
