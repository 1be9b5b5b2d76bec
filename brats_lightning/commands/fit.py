"""`brats fit`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brats_lightning.commands.fit_cli import FitCLI
from brats_lightning.runs.config import flatten
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime import signals
from brats_lightning.runtime.process_state import quiet_lightning, restore_process_state
from brats_lightning.task import Task
from brats_lightning.training.runner import Runner
from brats_lightning.utils.errors import BratsError


def _find_run_to_resume(checkpoint_path: Path, run_directories: Sequence[str]) -> RunDirectory:
    run = RunDirectory.find_by_checkpoint(checkpoint_path)
    if run is None or checkpoint_path.name != run.last.name or not checkpoint_path.is_file():
        raise BratsError(
            f"--ckpt_path resumes from a run's checkpoints/last.ckpt, but {checkpoint_path} is not one. "
            "To start a new run from a checkpoint's weights, use --weights."
        )
    if any(Path(path).resolve() != run.path.resolve() for path in run_directories):
        raise BratsError(f"--ckpt_path resumes the run in {run.path}, so --run_dir can't name another.")
    return run


def build(args: Sequence[str]) -> FitCLI:
    """Parse `args`, and build the model, the data module and the Trainer."""
    # These options decide which config the main parser starts from.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--ckpt_path", type=Path)
    for names in (("-c", "--config"), ("--run_dir",)):
        parser.add_argument(*names, action="append", default=[])
    try:
        options, other_args = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise BratsError(str(error)) from None
    if options.ckpt_path:
        options.run_dir.append(str(_find_run_to_resume(options.ckpt_path, options.run_dir).path))
        args = [*args, "--run_dir", options.run_dir[-1]]
    if not (options.config or options.help or any(".help" in arg for arg in other_args)):
        if not options.run_dir or not (run := RunDirectory(Path(options.run_dir[-1]))).is_run:
            raise BratsError("Give a --config, such as configs/unet3d.yaml, or the --run_dir of a run to resume.")
        args = ["--config", str(run.config), *args]
    return FitCLI(list(args), Path(next(iter(options.config), "run")).stem)


def main(args: Sequence[str]) -> RunDirectory:
    with signals.listen_for_stop_signals(), quiet_lightning(), restore_process_state():
        sys.path.append(os.getcwd())  # So that a class_path finds the user's own module.
        cli = build(args)
        settings = cli.settings, cli.stored_settings, cli.revision
        return Runner(cli.run, *settings, cli.model, cli.datamodule, cli.trainer, cli.config.weights).fit()


def fit(*configs: str | Path, **options: Any) -> RunDirectory:
    """Train as `brats fit` does, and return the run's directory.

    Example:
        >>> run = fit("configs/fast.yaml", data={"root": "BraTS2021"}, trainer={"max_epochs": 10})
        >>> run.best
    """
    args = [f"--config={config}" for config in configs]
    if isinstance(task := options.get("data", {}).get("task"), Task | dict):  # One value, not nested options.
        options["data"] = options["data"] | {"task": json.dumps(task.to_dict() if isinstance(task, Task) else task)}
    for key, value in flatten(options).items():
        # A class_path is given as the value of its own option.
        text = str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)
        args.append(f"--{key.removesuffix('.class_path')}={text}")
    return main(args)
