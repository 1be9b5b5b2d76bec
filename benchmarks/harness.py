"""Measuring processes, and the inputs and environments that benchmarks share."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import psutil

from brats_lightning.datasets.phantoms import write_phantoms

REPO = Path(__file__).parents[1]
BRATS = [sys.executable, "-m", "brats_lightning"]
# Each peer's requirement and interpreter. BraTS_evaluation pins a NumPy that has no build for a later Python.
PEERS = {"nnunet": ("nnunetv2==2.8.1", sys.executable), "evaluation": ("BraTS_evaluation==0.0.10", "3.12")}

Command = Sequence[object]
Row = list[str]


@dataclass
class Measurement:
    value: float
    unit: str
    peak_bytes: float

    def __str__(self) -> str:
        decimals = 0 if self.value >= 100 else 1 if self.value >= 10 else 2
        return f"{self.value:,.{decimals}f} {self.unit}, {self.peak_bytes / 1e9:.2f} GB"


def format_comparison(workload: str, measurement: Measurement, peers: Mapping[str, Measurement]) -> list[Row]:
    """One row for each peer, with the speed-up of `measurement` over it."""
    rows = []
    for name, peer in peers.items():
        ratio = measurement.value / peer.value if "/s" in measurement.unit else peer.value / measurement.value
        rows.append([workload, str(measurement), name, str(peer), f"{ratio:.2f}x"])
    return rows or [[workload, str(measurement), "", "", ""]]


def build_worker_command(module: str, function: str, *args: object, python: object = sys.executable) -> Command:
    call = f"from benchmarks.workers.{module} import {function}; {function}(*{[str(arg) for arg in args]!r})"
    return [python, "-c", call]


@dataclass
class Harness:
    work_directory: Path
    data_directory: Path | None
    repeats: int
    full_size_case_count: int = 20

    def measure_command(
        self, command: Command, unit: str = "", setup: Callable[[], object] | None = None, repeats: int | None = None
    ) -> Measurement:
        """The command's time, or with a `unit`, the last number that it prints."""
        values, peaks = [], []
        for _ in range(repeats or self.repeats):
            if setup:
                setup()
            seconds, peak_bytes, output = self.run_command(command)
            values.append(float(output.split()[-1]) if unit else seconds)
            peaks.append(peak_bytes)
        return Measurement(statistics.median(values), unit or "s", max(peaks))

    def run_command(self, command: Command, source_directory: Path = REPO) -> tuple[float, int, str]:
        """Seconds, the peak resident memory of the process and its children, and its standard output."""
        nnunet_directories = {
            f"nnUNet_{name}": str(self.work_directory / "nnunet" / name) for name in ("raw", "preprocessed", "results")
        }
        python_path = os.pathsep.join(filter(None, [str(source_directory), os.environ.get("PYTHONPATH")]))
        overrides = {
            "PYTHONPATH": python_path,
            "XDG_CACHE_HOME": str(self.work_directory / "cache"),
            "WANDB_MODE": os.environ.get("WANDB_MODE", "offline"),
        }
        self.work_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            start_time, peak_bytes = time.perf_counter(), 0
            arguments, environment = list(map(str, command)), os.environ | nnunet_directories | overrides
            process = psutil.Popen(arguments, stdout=stdout, stderr=stderr, env=environment, cwd=self.work_directory)
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak_bytes = max(
                        peak_bytes, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
                    )
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(0.05)
                    break
            seconds = time.perf_counter() - start_time
            stdout.seek(0), stderr.seek(0)
            if process.wait():
                raise RuntimeError(f"{arguments} failed:\n{stderr.read()[-3000:]}")
            return seconds, peak_bytes, stdout.read()

    def clear_directory(self, name: str) -> Path:
        """Remove `name` from the work directory, and return its path."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return self.work_directory / name

    def install_peer(self, name: str) -> Path:
        """Return the `bin` directory of the peer's virtual environment."""
        directory = self.work_directory / "environments" / name
        if not (directory / ".installed").exists():
            uv, (requirement, python) = [sys.executable, "-m", "uv", "--quiet"], PEERS[name]
            subprocess.run([*uv, "venv", "--clear", "--python", python, directory], check=True)
            subprocess.run([*uv, "pip", "install", "--python", directory, requirement], check=True)
            (directory / ".installed").touch()
        return directory / "bin"

    def find_peer_python(self, name: str) -> Path:
        """This interpreter if it already has the peer, as on a machine without a package index."""
        is_installed = find_spec(PEERS[name][0].partition("==")[0])
        return Path(sys.executable) if is_installed else self.install_peer(name) / "python"

    def create_phantoms(
        self, case_count: int, shape: Sequence[int], first_seed: int = 0, edition: str = "2021"
    ) -> Path:
        directory = self.work_directory / f"phantoms-{case_count}-{'x'.join(map(str, shape))}-{first_seed}-{edition}"
        if not (directory / ".complete").exists():
            write_phantoms(directory, case_count, shape, first_seed, edition)
            (directory / ".complete").touch()
        return directory

    @cached_property
    def cases_directory(self) -> Path:
        return self.data_directory / "brats2018" if self.data_directory else self.create_phantoms(19, (176, 208, 160))
