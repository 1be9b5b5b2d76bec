"""`python -m benchmarks`: print the tables of docs/benchmarks.md."""

import os
from pathlib import Path

import torch
from jsonargparse import auto_cli

from benchmarks import commands, memory, peer_comparisons, scaling
from benchmarks.harness import Harness

GROUPS = {
    **peer_comparisons.GROUPS,
    "first_step": scaling.measure_first_step,
    "memory": memory.measure_step_memory,
    "cache_reads": scaling.measure_cache_reads,
    "commands": commands.measure_full_size,
    "scaling": commands.measure_growth,
    "many": scaling.measure_many_cases,
}


def main(
    data: Path | None = None, only: str = "", repeats: int = 3, cases: int = 20, work: Path = Path("benchmarks/.work")
) -> None:
    """Run the benchmarks on an otherwise idle machine.

    Args:
        data: A directory with `brats2018/` and `pairs/`. By default BRATS_TEST_DATA, and without that, phantoms.
        only: Groups to run, separated by commas. docs/benchmarks.md lists them.
        repeats: Runs of each side. The median is shown.
        cases: The number of full-size phantoms in the `commands` group.
        work: The directory for peer environments and generated files.
    """
    data = data or (Path(os.environ["BRATS_TEST_DATA"]) if "BRATS_TEST_DATA" in os.environ else None)
    harness = Harness(work.absolute(), data and data.absolute(), repeats, cases)
    print(f"{os.cpu_count()} cores, torch {torch.__version__}, {data or 'phantoms'}, median of {repeats}\n")
    print("| Work | Ours | Beside | Peer | Ratio |\n|---|---|---|---|---|")
    for name in only.split(",") if only else GROUPS:
        for row in GROUPS[name](harness):
            print(f"| {' | '.join(row)} |", flush=True)


auto_cli(main)
