"""Every command on phantoms, from the shell and from Python, for a three-region and a six-region task."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import BRATS, REPO, Harness, Measurement, Row, build_worker_command

FULL_SHAPE, SMALL_SHAPE = (240, 240, 155), (45, 53, 39)
EDITIONS = {"three regions": "2023", "six regions": "2024"}
FIT_OPTIONS = ["--config", REPO / "configs/cpu/fast.yaml"]


class Call(NamedTuple):
    """A command's name and arguments, which the Python function of that name takes too."""

    command: str
    positional: Sequence[object]
    options: dict[str, object]

    def measure(self, harness: Harness, from_python: bool) -> Measurement:
        if from_python:
            function = "write_report" if self.command == "report" else self.command
            arguments = json.dumps([self.positional, self.options], default=str)
            worker = build_worker_command("python_api", "measure_python_call", function, arguments)
            return harness.measure_command(worker, "s", repeats=1)
        options = [f"--{name}={value}" for name, value in self.options.items()]
        return harness.measure_command([*BRATS, self.command, *self.positional, *options], repeats=1)


def _train_model(harness: Harness, shape: Sequence[int], edition: str) -> Path:
    """A model whose masks resemble the labels, since the time of scoring depends on that."""
    run = harness.clear_directory("model")
    data = ["--data.root", harness.create_phantoms(6, shape, 5000, edition), "--data.shares", "[5,1,0]"]
    harness.run_command([*BRATS, "fit", *FIT_OPTIONS, *data, "--run_dir", run, "--trainer.max_steps", 250])
    return run / "checkpoints" / "best.ckpt"


def _measure_calls(harness: Harness, root: Path, checkpoint: Path, from_python: bool) -> dict[str, Measurement]:
    harness.clear_directory("cache")
    masks, results = harness.clear_directory("masks"), harness.clear_directory("results")
    # The input statistics are computed but not compared: six training cases are too few to admit every phantom.
    model = {"ckpt_path": checkpoint, "data.root": root, "input_checks": False}
    calls = {
        "check": Call("check", [root], {"input_checks": False}),
        "prepare": Call("prepare", [root], {}),
        "test": Call("test", [], model | {"output": results / "scores.csv"}),
        "predict --previews": Call("predict", [], model | {"output": masks, "previews": True}),
        "evaluate": Call("evaluate", [masks, root], {}),
        "report": Call("report", [results / "scores.csv"], {"output": results / "report.html"}),
    }
    return {name: call.measure(harness, from_python) for name, call in calls.items()}


def _format_columns(title: str, columns: dict[str, dict[str, Measurement]]) -> Iterator[Row]:
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in next(iter(columns.values())):
        yield [f"`{name}`", *(str(column[name]) for column in columns.values())]


def measure_full_size(harness: Harness) -> Iterator[Row]:
    for title, edition in EDITIONS.items():
        checkpoint, columns = _train_model(harness, FULL_SHAPE, edition), {}
        for case_count in (1, harness.full_size_case_count):
            root = harness.create_phantoms(case_count, FULL_SHAPE, edition=edition)
            for interface in ("shell", "Python"):
                columns[f"{case_count:,}, {interface}"] = _measure_calls(
                    harness, root, checkpoint, interface != "shell"
                )
        yield from _format_columns(f"Full-size cases, {title}", columns)


def measure_growth(harness: Harness) -> Iterator[Row]:
    checkpoint = _train_model(harness, SMALL_SHAPE, "2023")
    roots = {f"{count:,}": harness.create_phantoms(count, SMALL_SHAPE, edition="2023") for count in (125, 1251)}
    columns = {name: _measure_calls(harness, root, checkpoint, from_python=False) for name, root in roots.items()}
    yield from _format_columns("Small cases", columns)
