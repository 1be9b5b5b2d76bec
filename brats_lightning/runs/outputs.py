"""Guard the files that an `--output` option would replace."""

from collections.abc import Callable
from pathlib import Path

from brats_lightning.metrics.score_file import is_score_file
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.utils.errors import BratsError


def check_output_file(path: Path, suffix: str, kind: str, is_replaceable: Callable[[Path], bool]) -> None:
    """Refuse to replace any file but an unedited earlier output of the same `kind`."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise BratsError(f"--output {path} must name a file that ends in {suffix}.")
    if path.exists() and not is_replaceable(path):
        raise BratsError(f"--output {path} exists and is not {kind} as we write it. Choose another name.")


def check_score_output(path: Path) -> None:
    run = RunDirectory(path.resolve().parent.parent)
    if run.is_run and path.resolve() in map(run.get_scores_path, ("val", "test")):
        raise BratsError(f"--output {path} is a run's own record. Choose another name.")
    check_output_file(path, ".csv", "a score file", is_score_file)
