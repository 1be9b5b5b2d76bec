"""A run's directory: what is in it, and who may write to it."""

import json
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from brats_lightning import __version__
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.source import DataSource, parse_names
from brats_lightning.datasets.splits import read_split
from brats_lightning.runs.migrations import FORMAT, migrate_settings
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import PARTIAL_SUFFIX, write_file
from brats_lightning.utils.tables import read_table, write_table


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.split = path / "split.csv"
        self.metrics = path / "metrics.csv"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self._state = path / "run.json"

    @classmethod
    def find_by_checkpoint(cls, checkpoint: Path) -> Self | None:
        """The run that a checkpoint lies in, if it hasn't been moved."""
        run = cls(checkpoint.absolute().parent.parent)
        return run if run.is_run and run.best.parent == checkpoint.absolute().parent else None

    @property
    def is_run(self) -> bool:
        return self._state.is_file() and self.config.is_file()

    @property
    def has_results(self) -> bool:
        return self.is_run and any(path.exists() for path in (self.metrics, self.best, self.last))

    def get_scores_path(self, subset: str) -> Path:
        return self.path / "scores" / f"{subset}.csv"

    def get_masks_directory(self, subset: str) -> Path:
        return self.path / "masks" / subset

    def read_settings(self) -> dict[str, Any]:
        """In the current format."""
        try:
            return migrate_settings(dict(yaml.safe_load(self.config.read_bytes())))
        except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
            raise BratsError(f"{self.config} is damaged: {error}") from None

    def read_task(self) -> Task:
        return Task.from_dict(self.read_settings()["data"]["task"])

    def resolve_data_source(self, given: DataSource) -> DataSource:
        """The run's own data, where `given` names no other. A copy of it keeps the run's edition and exclusions."""
        data = self.read_settings()["data"]
        own = DataSource(data["root"], data["edition"], data["exclude"], given.cache_dir or data["cache_dir"])
        exclude = parse_names(own.exclude)
        if given.root and {root.resolve() for root in given.roots} != {root.resolve() for root in own.roots}:
            own = replace(own, root=given.root)
            if not (exclude or own.edition):
                return replace(given, cache_dir=own.cache_dir)
            result = discover_cases(own.roots, task=self.read_task())
            ids = {str(name).casefold() for name in (*(c.id for c in result.cases), *(e.case for e in result.errors))}
            split_ids = {name.casefold() for name in read_split(self.split)}
            if len(ids & split_ids) <= len(split_ids) / 2:
                return replace(given, cache_dir=own.cache_dir)
            exclude = [name for name in exclude if name.casefold() in ids]
        exclude = list(dict.fromkeys(exclude + parse_names(given.exclude)))
        return replace(own, edition=given.edition or own.edition, exclude=exclude)

    def read_state(self) -> dict[str, Any]:
        """The format, the id that W&B knows the run by, whether it has finished, and its hardware if recorded."""
        if not self._state.exists():
            return {"format": FORMAT, "id": uuid.uuid4().hex[:12], "finished": False}
        try:
            state = json.loads(self._state.read_bytes())
            if state["format"] > FORMAT:
                raise BratsError(f"{self.path} was written by a later brats-lightning. Upgrade to use it.")
            return state | {"id": state["id"], "finished": state["finished"]}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BratsError(f"{self._state} is damaged: {error!r}") from None

    def update_state(self, **values: Any) -> None:
        write_file(self._state, json.dumps(self.read_state() | values) + "\n", durable=True)

    def get_revision(self) -> list[Any]:
        """A value that changes whenever a job writes to the run."""
        paths = self._state, self.config, self.metrics, self.last
        return [path.exists() and (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths]

    def check_is_usable(self) -> None:
        """Refuse a directory that holds anything but a run. Hidden files and SLURM's logs don't count."""
        if self.path.exists() and not self._state.exists():
            others = [p.name for p in self.path.glob("[!.]*") if p.suffix not in (".out", ".err", ".log")]
            if others or not self.path.is_dir():
                raise BratsError(f"--run_dir {self.path} exists and is not a run. Choose a new or empty directory.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """With `flock`, the operating system releases the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            # filelock reports its fallback to a marker file only by a warning.
            with warnings.catch_warnings(record=True, action="always") as caught:
                lock.acquire(timeout=2)
        except Timeout:
            if any("flock" in str(warning.message) for warning in caught):
                raise BratsError(
                    f"{self.path} is locked. Its file system has no flock, so a job that was killed on another node "
                    f"leaves the lock behind. If no job is using the run, delete {lock.lock_file} and start again."
                ) from None
            raise BratsError(f"Another job is writing to {self.path}. Stop it, or choose another --run_dir.") from None
        try:
            for partial_file in self.path.glob(f"**/.*{PARTIAL_SUFFIX}"):
                partial_file.unlink()
            yield
        finally:
            lock.release()

    def start(self, settings: Mapping[str, Any], split: Sequence[Mapping[str, str]], hardware: str) -> None:
        self.update_state(format=FORMAT, finished=False, hardware=hardware)
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "torchio"))
        text = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
        write_file(self.config, f"# brats-lightning {__version__}, {libraries}\n{text}", durable=True)
        if not self.last.exists():  # A resumed run keeps its split file.
            write_table(self.split, ("case", "patient", "subset"), split)

    def read_history(self) -> list[dict[str, float]]:
        if not self.metrics.exists():
            return []
        rows = read_table(self.metrics, ["epoch", "step"], rename=str)
        try:
            return [{name: float(cell) for name, cell in row.cells.items() if cell} for row in rows]
        except ValueError as error:
            raise BratsError(f"{self.metrics} is damaged: {error}") from None

    def write_history(self, rows: Sequence[Mapping[str, float]]) -> None:
        write_table(self.metrics, list(dict.fromkeys(["epoch", "step", *(name for row in rows for name in row)])), rows)
