"""Start-up, discovery and cache reads on large datasets."""

import itertools
from collections.abc import Iterator

from benchmarks.commands import FIT_OPTIONS, SMALL_SHAPE
from benchmarks.harness import BRATS, REPO, Harness, Row, build_worker_command, format_comparison


def measure_first_step(harness: Harness) -> Iterator[Row]:
    root = harness.create_phantoms(1251, SMALL_SHAPE, edition="2023")
    harness.run_command([*BRATS, "prepare", root])
    run = ["--data.root", root, "--run_dir", harness.clear_directory("run"), "--data.shares", "[98,1,1]"]
    for name, epochs in (("`fit`", 1), ("a resumed `fit`", 2)):
        measurement = harness.measure_command(
            build_worker_command(
                "brats",
                "measure_first_step",
                *FIT_OPTIONS,
                "--data.steps_per_epoch",
                20,
                *run,
                "--trainer.max_epochs",
                epochs,
            ),
            "s",
            repeats=1,
        )
        yield from format_comparison(f"Imports' end to the first step of {name}, 1,251 cached cases", measurement, {})


def measure_many_cases(harness: Harness) -> Iterator[Row]:
    print("\n| Small phantoms | 1,200 | 12,000 |\n|---|---|---|")
    roots = [harness.create_phantoms(case_count, (20, 22, 18)) for case_count in (1200, 12000)]
    yield [
        "Discovery",
        *(
            str(harness.measure_command(build_worker_command("brats", "measure_discovery", root), "s", repeats=1))
            for root in roots
        ),
    ]
    yield ["`brats check`", *(str(harness.measure_command([*BRATS, "check", root], repeats=1)) for root in roots)]


def measure_cache_reads(harness: Harness) -> Iterator[Row]:
    print("\n| `fast.yaml`'s loader, two epochs | Pool | Cache read a patch | Peak memory |\n|---|---|---|---|")
    for case_count, pool in itertools.product((100, 1000), ("device", "host")):
        command = build_worker_command(
            "brats", "count_cache_reads", REPO / "configs/fast.yaml", harness.cases_directory, case_count, pool
        )
        _, peak, output = harness.run_command(command)
        yield [f"{case_count:,} cases", pool, f"{float(output.split()[-1]):.2f} MB", f"{peak / 1e9:.2f} GB"]
