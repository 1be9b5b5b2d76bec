"""The `cpu/` recipes and MONAI's SegResNet at equal time, three seeds each: `python -m benchmarks.recipes DATA`.

Fold 0 of three chose the settings, so this tests on another. Runs that have finished are not repeated.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jsonargparse import auto_cli

from benchmarks.harness import BRATS, REPO, Harness
from brats_lightning import write_report
from brats_lightning.runs.directory import RunDirectory

CONFIGS = {
    **{name: REPO / "configs" / "cpu" / f"{name}.yaml" for name in ("fast", "unet2d", "unet3d")},
    "segresnet": REPO / "benchmarks" / "segresnet.yaml",
}
SEEDS = range(3)


def main(data: Path, seconds: int = 100, fold: int = 1, work: Path = Path("benchmarks/.work/recipes")) -> None:
    """Train each run on one core, and write `report.html` and `figures/` into `work`."""
    os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled"}
    harness = Harness(work.absolute(), None, 1)
    harness.run_command([*BRATS, "prepare", data.absolute()])
    # Validating only at the end leaves all of the time to training.
    options = ["--trainer.max_time", f"00:00:{seconds // 60:02}:{seconds % 60:02}", "--trainer.max_epochs", -1]
    options += ["--trainer.check_val_every_n_epoch", 10**6]
    options += ["--data.root", data.absolute(), "--data.folds", 3, "--data.fold", fold]

    def train_recipe(name: str, seed: int) -> Path:
        run = RunDirectory(harness.work_directory / f"{name}-seed{seed}")
        if not run.read_state()["finished"]:
            arguments = ["--config", CONFIGS[name], "--seed_everything", seed, "--run_dir", run.path]
            harness.run_command([*BRATS, "fit", *arguments, *options])
        return run.path

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        runs = list(executor.map(lambda job: train_recipe(*job), itertools.product(CONFIGS, SEEDS)))
    write_report(*runs, output=work / "report.html", figures=work / "figures")


if __name__ == "__main__":
    auto_cli(main)
