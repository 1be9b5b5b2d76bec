"""`make gpu`: the GPU tests, then speed and memory against nnU-Net and MONAI, written to a Markdown file."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli

from benchmarks.harness import BRATS, REPO, Harness, build_worker_command
from benchmarks.memory import CHECKPOINTING
from benchmarks.peer_comparisons import preprocess_for_nnunet

CONFIGS = REPO / "configs"
PHANTOM_SHAPE = (176, 208, 160)
PEER_CASE_COUNT, TRAINING_CASE_COUNT = 16, 40
# The config, its extra options, and the GPU memory in GB that the process is limited to.
MEMORY_RUNS = [
    ("fast.yaml", (), 0),
    ("unet3d.yaml", (), 0),
    ("unet2d.yaml", (), 0),
    ("paper/unet3d.yaml", (), 0),
    ("unet3d.yaml", CHECKPOINTING, 8),
    ("paper/unet3d.yaml", CHECKPOINTING, 12),
    ("paper/unet3d_baseline2d.yaml", (), 0),
    ("paper/unet2d.yaml", (), 0),
]
STEPS_PER_EPOCH = {"fast.yaml": 500, "unet3d.yaml": 100, "unet2d.yaml": 250}


class GpuBenchmark:
    def __init__(self, harness: Harness, baseline: Path | None) -> None:
        self.harness, self.baseline = harness, baseline
        harness.cases_directory = harness.create_phantoms(PEER_CASE_COUNT, PHANTOM_SHAPE)
        more_cases = harness.create_phantoms(TRAINING_CASE_COUNT - PEER_CASE_COUNT, PHANTOM_SHAPE, PEER_CASE_COUNT)
        harness.run_command([*BRATS, "prepare", harness.cases_directory, more_cases])
        self.roots = json.dumps([str(harness.cases_directory), str(more_cases)])
        self.kernel_tables: list[str] = []

    def run_tests(self) -> str:
        command = [sys.executable, "-m", "pytest", "-q", "tests/training/test_gpu.py", "--numprocesses", "3"]
        result = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout[-20000:] + result.stderr[-2000:])
        return f"Tests: {result.stdout.splitlines()[-1]}"

    def measure_memory(self, config: str, options: tuple[str, ...], limit_gigabytes: int) -> str:
        run = self.harness.clear_directory(f"memory-{config.replace('/', '-')}-{limit_gigabytes}")
        args = ["--config", CONFIGS / config, *options, "--data.root", self.roots, "--run_dir", run]
        result = self._run_worker("gpu_fit", "measure_memory", limit_gigabytes, *args)
        limit = f"{limit_gigabytes} GB" if limit_gigabytes else ""
        return (
            f"| `{config}` | {'yes' if options else ''} | {limit} | {result['total']:.1f} GB | {result['pool']:.1f} GB "
            f"| {'yes' if result['is_compiled'] else 'no'} |"
        )

    def train_nnunet(self, seconds: int) -> float:
        dataset = preprocess_for_nnunet(self.harness).name
        python = self.harness.find_peer_python("nnunet")
        return self._run_worker("nnunet_peer", "measure_training", dataset, seconds, python=python)

    def measure_training(self, config: str) -> Iterator[str]:
        args = ["--config", CONFIGS / config, "--data.root", self.roots, "--data.shares", "[38,1,1]"]
        args += ["--data.steps_per_epoch", STEPS_PER_EPOCH[config]]
        result = self._run_worker(
            "gpu_fit", "measure_speed", *args, "--run_dir", self.harness.clear_directory(Path(config).stem)
        )
        rows = "".join(f"| {ms:.2f} | {calls} | `{name[:110]}` |\n" for name, calls, ms in result["kernels"])
        self.kernel_tables.append(
            f"`{config}`: {result['kernel_ms']:.2f} ms in all kernels a step\n\n"
            f"| ms | Calls | Kernel |\n|---|---|---|\n{rows}"
        )

        def format_row(name: str, rate: float, target: str = "") -> str:
            workload = f"`{config}`, patches/s; waits for data {result['wait_share']:.1%}"
            return (
                f"| {workload} | {result['rate']:.1f} | {name} | {rate:.1f} | {result['rate'] / rate:.2f}x | {target} |"
            )

        yield format_row("A bare compiled loop", result["bare_rate"], "0.95x")
        if config != "unet2d.yaml":
            rate = self._run_worker(
                "monai_peer", "measure_training", CONFIGS / config, self.harness.cases_directory, 10
            )
            yield format_row("MONAI, the same network", rate, "2x")
        if config == "unet3d.yaml":
            yield format_row("nnU-Net's trainer, its own network", self.train_nnunet(8))
        if config == "fast.yaml" and self.baseline:
            run = self.harness.clear_directory("baseline")
            # The baseline's own worker and config. The worker prints the rate, then two other numbers.
            path = self.baseline / "configs" / config
            command = build_worker_command(
                "ours", "fit_on_four_cores", path, self.harness.cases_directory, run, 200, "false"
            )
            output = self.harness.run_command(command, source_directory=self.baseline)[2]
            yield format_row("The baseline checkout", float(output.split()[-3]), "3x")

    def measure_prediction(self) -> Iterator[str]:
        harness, python = self.harness, self.harness.find_peer_python("nnunet")
        preprocessed, model = preprocess_for_nnunet(harness), harness.clear_directory("nnunet/model")
        harness.run_command(
            build_worker_command("nnunet_peer", "write_untrained_model", preprocessed, model, python=python)
        )
        inputs = harness.work_directory / "nnunet" / "raw" / preprocessed.name / "imagesTr"
        options = ["-i", inputs, "-o", harness.clear_directory("peer-masks"), "-m", model, "-f", 0, "--disable_tta"]
        peer_seconds = harness.run_command(
            [*build_worker_command("nnunet_commands", "predict", python=python), *options]
        )[0]
        checkpoint = harness.work_directory / "unet3d" / "checkpoints" / "best.ckpt"
        options = [
            "--ckpt_path",
            checkpoint,
            "--data.root",
            harness.cases_directory,
            "--output",
            harness.clear_directory("masks"),
        ]
        # An undertrained network can exceed the lesion volume limit. The input statistics are still computed.
        seconds = harness.run_command([*BRATS, "predict", *options, "--input_checks", "false"])[0]
        yield (
            f"| `brats predict`, `unet3d.yaml`, {PEER_CASE_COUNT} cases, seconds | {seconds:.1f} | nnU-Net, its own "
            f"network, no flips | {peer_seconds:.1f} | {peer_seconds / seconds:.2f}x | 5x |"
        )

    def _run_worker(self, module: str, function: str, *args: object, python: object = sys.executable) -> Any:
        return json.loads(
            self.harness.run_command(build_worker_command(module, function, *args, python=python))[2].splitlines()[-1]
        )


def main(
    output: Path = Path("benchmarks/.work/gpu.md"),
    baseline: Path | None = None,
    work: Path = Path("benchmarks/.work/gpu"),
) -> None:
    """Run the GPU tests and benchmarks on an otherwise idle machine.

    Args:
        output: The table to write. It is rewritten after each row.
        baseline: A checkout of commit 9cfa428, whose rate on `fast.yaml` is measured too.
        work: The directory for peer environments and generated files.
    """
    if not torch.cuda.is_available():
        sys.exit("There is no GPU, so nothing was measured.")
    start_time, gpu = time.perf_counter(), torch.cuda.get_device_properties()
    core_count = os.process_cpu_count() or 1
    lines, errors = (
        [f"{gpu.name}, {core_count} cores, torch {torch.__version__}, Python {sys.version.split()[0]}\n"],
        [],
    )

    def write_line(line: str) -> None:
        lines.append(line)
        print(f"[{time.perf_counter() - start_time:3.0f} s] {line}", flush=True)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text("\n".join(lines) + "\n")

    def run_catching_errors(action: Callable[[], object]) -> Any:
        """Record a failure, so that the other rows are still measured."""
        try:
            return action()
        except RuntimeError as error:
            errors.append(error)
            print(error, file=sys.stderr, flush=True)
            return "Failed: see the log."

    shutil.rmtree(work / "nnunet" / "results", ignore_errors=True)
    benchmark = GpuBenchmark(Harness(work.absolute(), None, 1), baseline and baseline.absolute())
    # Nothing here is timed, so it shares the GPU. It also fills the compiler's cache for the timed runs.
    with ThreadPoolExecutor(max(min(core_count // 2, gpu.total_memory // (13 * 10**9)), 1)) as executor:
        tests = executor.submit(run_catching_errors, benchmark.run_tests)
        executor.submit(run_catching_errors, partial(benchmark.train_nnunet, 0))
        rows = executor.map(run_catching_errors, [partial(benchmark.measure_memory, *run) for run in MEMORY_RUNS])
        write_line(
            "| Config | Checkpointing | Card limit | Memory reserved | Of that, the pool | Compiled |\n"
            + "|---" * 6
            + "|"
        )
        for row in rows:
            write_line(row)
        write_line(f"\n{tests.result()}\n")
    write_line("| Work | Ours | Beside | Peer | Ratio | Target |\n" + "|---" * 6 + "|")
    for measurements in (*map(benchmark.measure_training, STEPS_PER_EPOCH), benchmark.measure_prediction()):
        run_catching_errors(lambda measurements=measurements: [write_line(row) for row in measurements])
    for table in benchmark.kernel_tables:
        write_line(f"\n{table}")
    write_line(f"In all, {time.perf_counter() - start_time:.0f} s.")
    sys.exit(bool(errors))


if __name__ == "__main__":
    auto_cli(main)
