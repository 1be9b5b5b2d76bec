"""The scores of one run or of one score file."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from brats_lightning.metrics.score_file import read_scores
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.runs.config import flatten
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.tables import read_table


@dataclass(eq=False)
class Result:
    """A score file has only `path` and `rows`.

    Attributes:
        subset: The part of the run's split that `rows` score.
        settings: The run's config, flattened.
        split: The rows of the run's split file.
    """

    path: Path
    rows: list[ScoreRow]
    run: RunDirectory | None = None
    subset: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    split: list[dict[str, str]] = field(default_factory=list)

    @cached_property
    def cases(self) -> set[str]:
        return {row["case"] for row in self.rows}

    @property
    def is_fold(self) -> bool:
        return isinstance(self.settings.get("data.fold"), int)

    def find_mask(self, case_id: str) -> Path | None:
        if self.run is None or case_id not in self.cases:
            return None
        path = self.run.get_masks_directory(self.subset) / f"{case_id}.nii.gz"
        return path if path.is_file() else None


def load_result(path: Path) -> Result:
    if path.is_file():
        return Result(path, read_scores(path))
    run = RunDirectory(path)
    if not run.is_run:
        reason = "is neither a run directory nor a score file" if path.exists() else "does not exist"
        raise BratsError(f"{path} {reason}.")
    if not run.read_state()["finished"]:
        raise BratsError(f"The run in {path} has not finished. Resume it with: brats fit --run_dir {path}")
    subset = "test" if run.get_scores_path("test").exists() else "val"
    split = [row.cells for row in read_table(run.split, ["case", "subset"])] if run.split.exists() else []
    return Result(path, read_scores(run.get_scores_path(subset)), run, subset, flatten(run.read_settings()), split)
