"""Weights & Biases. It needs no account to start, and none of its failures stops a run."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from brats_lightning.metrics.score_file import get_columns
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.metrics.summary import compute_mean_dice
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.utils.logging import logger

_INIT_TIMEOUT_SECONDS, _FINISH_TIMEOUT_SECONDS = 20, 60
# By default the client also sends the host, the command line, paths, the git remote, SLURM's variables and more.
_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "host": "unknown",
    "x_save_requirements": False,
    **dict.fromkeys(
        ("disable_code", "disable_git", "x_disable_meta", "x_disable_machine_info", "x_disable_stats"), True
    ),
}
_PRIVATE_KEYS = ("root", "exclude", "split", "weights", "cache_dir", "stage_dir", "save_dir", "dirpath")


@dataclass
class WandbOptions:
    """Weights & Biases.

    Args:
        mode: `auto` follows WANDB_MODE, and otherwise is online if you have logged in and offline if not.
        project: The project to log to. By default WANDB_PROJECT, or brats-lightning.
        entity: The team or user that owns it.
        overlays: At each validation, log a slice of this many cases with their masks. These are medical images.
        artifact: Log the best checkpoint.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    overlays: int = 0
    artifact: bool = False

    def resolve_mode(self) -> str:
        return os.environ.get("WANDB_MODE", "auto") if self.mode == "auto" else self.mode


class RunWandbLogger(WandbLogger):
    """Logs nothing until `start`, which only rank 0 calls.

    Args:
        options: The run's `--wandb` options.
        arguments: Those of a user's own `WandbLogger`, which take precedence.
    """

    def __init__(self, options: WandbOptions, **arguments: Any) -> None:
        arguments = {name: value for name, value in arguments.items() if value is not None}
        self.mode = "offline" if arguments.pop("offline", False) else arguments.pop("mode", options.resolve_mode())
        self.should_log_checkpoint = options.artifact or bool(arguments.get("log_model"))
        defaults = {"project": options.project or os.environ.get("WANDB_PROJECT", "brats-lightning")}
        super().__init__(**{"entity": options.entity, **defaults, **arguments})

    @property
    def experiment(self) -> Any:
        return self._experiment

    @rank_zero_only
    def start(self, run: RunDirectory, settings: Mapping[str, Any]) -> None:
        if self._save_dir == ".":
            self._save_dir = str(run.path)
        if self.mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        with _catch_wandb_errors("W&B could not start, so this run logs to metrics.csv alone"):
            import wandb

            try:
                if self.mode not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False):
                    self._init_run(run, settings, "online")
                    logger.info(f"W&B: {self.experiment.url}")
                    return
            except Exception as error:
                logger.info(f"W&B can't be reached, so this run logs offline: {error}")
                wandb.teardown()  # The failed attempt keeps the run's id, and would swallow the offline log.
            self._init_run(run, settings, "offline")
            runs = shlex.quote(str(Path(self._save_dir, "wandb")))  # type: ignore[arg-type]
            logger.info(f"W&B is offline. To upload later: wandb login && wandb sync {runs}/offline-run-*")

    def log_hyperparams(self, params: Any) -> None:
        """`start` has sent the settings."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.experiment:
            with _catch_wandb_errors():
                super().log_metrics(metrics, step)

    def log_results(self, rows_by_subset: Mapping[str, Sequence[ScoreRow]], checkpoint_path: Path) -> None:
        if not self.experiment:
            return
        with _catch_wandb_errors():
            for subset, rows in rows_by_subset.items():
                self.experiment.summary[f"final/{subset}_dice"] = compute_mean_dice(rows)
                columns = [name for name in get_columns(rows) if not name.endswith("_ml")]  # Volumes are medical data.
                self.log_table(f"scores/{subset}", columns, [[row.get(name) for name in columns] for row in rows])
            if self.should_log_checkpoint:
                name = self._checkpoint_name or f"model-{self.experiment.id}"
                self.experiment.log_artifact(str(checkpoint_path), name=name, type="model")

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self.experiment:
            with _catch_wandb_errors():
                super().after_save_checkpoint(checkpoint_callback)

    def finish(self, has_failed: bool) -> None:
        experiment, self._experiment = self.experiment, None
        if experiment:
            command = f"wandb sync {shlex.quote(str(Path(experiment.dir).parent))}"
            with _catch_wandb_errors(f"W&B didn't receive the whole run. To upload the rest: {command}\nThe cause"):
                experiment.finish(exit_code=int(has_failed))

    def _init_run(self, run: RunDirectory, settings: Mapping[str, Any], mode: str) -> None:
        import wandb

        defaults: dict[str, Any] = {
            "id": os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else run.read_state()["id"],
            "name": run.path.absolute().name,
            "config": _remove_private_values(settings),
            "reinit": "create_new",  # A notebook's own run stays open.
            "settings": wandb.Settings(
                **_PRIVACY_SETTINGS,
                init_timeout=_INIT_TIMEOUT_SECONDS,
                finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", _FINISH_TIMEOUT_SECONDS)),
                finish_timeout_raises=True,
            ),
        }
        given = {name: value for name, value in self._wandb_init.items() if value is not None}
        arguments: dict[str, Any] = defaults | given | {"dir": self._save_dir, "mode": mode}
        self._experiment = wandb.init(**arguments)
        self._experiment.define_metric("*", step_metric="trainer/global_step")


def _remove_private_values(value: Any) -> Any:
    """The settings without paths and case names."""
    if isinstance(value, Mapping):
        return {key: _remove_private_values(item) for key, item in value.items() if key not in _PRIVATE_KEYS}
    if isinstance(value, list):
        return list(map(_remove_private_values, value))
    return "(path)" if isinstance(value, str) and value.startswith(("/", "~", "./", "../")) else value


@contextmanager
def _catch_wandb_errors(message: str = "W&B failed, but the run directory has everything") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.info(f"{message}: {error}")
