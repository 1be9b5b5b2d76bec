"""A run's `metrics.csv`. Unlike Lightning's CSVLogger, it keeps one row an epoch and survives a restart."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from brats_lightning.runs.directory import RunDirectory

_LEADING_COLUMNS = ("epoch", "step", "seconds", "learning_rate", "train/loss")


class HistoryLogger(Logger):
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self._rows: list[dict[str, float]] = []
        self._latest_values: dict[str, float] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.run.path)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The run's `config.yaml` holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._latest_values |= metrics

    @rank_zero_only
    def load_rows(self, step: int) -> None:
        """Drops a row that a kill left ahead of the checkpoint at `step`."""
        self._rows = [row for row in self.run.read_history() if row["step"] <= step]

    def write_row(self, epoch: int, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Append the values that were logged since the last row, and `values`."""
        merged = self._latest_values | dict(values) | {"epoch": epoch, "step": step}
        row = {name: merged[name] for name in (*_LEADING_COLUMNS, *merged) if name != "train/loss_step"}
        self._latest_values = {}
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            self._rows.append(row)
            self.run.write_history(self._rows)
        return row
