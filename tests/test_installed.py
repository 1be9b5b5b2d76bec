"""The installed product: from a wheel, outside any checkout, with the commands in the docs."""

import itertools
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from brats_lightning.commands.fit_cli import FitCLI
from brats_lightning.datasets.phantoms import write_phantoms
from tests.helpers import BRATS, REPO, read_csv_rows, run_process, write_case

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]

pytestmark = pytest.mark.slow


def shrink_config(config):
    """One step of a small network on small inputs."""
    trainer, data, network = config.trainer, config.data, config.model.network
    is_resumed = config.run_dir and (config.run_dir / "checkpoints").exists()
    trainer.max_steps, trainer.accelerator, trainer.devices = 2 if is_resumed else 1, "cpu", 1
    data.batch_size, data.patch_size = 2, (16,) * len(data.patch_size)
    if network.class_path.startswith("brats_lightning."):
        network.init_args.width = network.init_args.depth = 2
    if data.sampling == "tiles":
        data.preprocessing.field_of_view, data.preprocessing.first_slice = (16, 32, 32), None
        data.preprocessing.resize = data.preprocessing.resize and (16, 16)
        data.patch_size, config.model.windows.size = (16, 32, 32)[-len(data.patch_size) :], 32


def test_a_wheel_inits_and_runs_the_demo(tmp_path):
    run_process(
        "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPO, prefix=[sys.executable]
    ).assert_success()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "home" / "configs").mkdir(parents=True)
    (tmp_path / "home" / "configs" / "fast.yaml").write_text("mine")
    options = {"cwd": tmp_path / "home", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    location = run_process("-c", "import brats_lightning as b; print(b.__file__)", prefix=[sys.executable], **options)
    assert str(tmp_path / "site") in location.out
    run_process("init", prefix=BRATS, **options).assert_success()
    assert (tmp_path / "home" / "configs" / "fast.yaml").read_text() == "mine"
    for name in ("configs/paper/unet2d.yaml", "slurm/train.sbatch"):
        assert (tmp_path / "home" / name).read_bytes() == (REPO / name).read_bytes()
    demo = run_process("demo", prefix=BRATS, **options).assert_success()
    report = Path(demo.err.splitlines()[-1].removeprefix("Report: "))
    assert "Worst" in report.read_text()
    assert (
        np.mean([float(row["dice"]) for row in read_csv_rows(report.parent / "unet3d" / "scores" / "test.csv")]) > 0.8
    )
    assert "warning" not in demo.err.lower()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_commands_run(page, brats, monkeypatch):
    """Each page's `brats` lines, Python and named files, in order, on phantoms and with shortened training."""
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    write_phantoms(Path("data"), 10, (30, 34, 26))
    write_phantoms(Path("other"), 4, (30, 34, 26), first_seed=20)
    for seed, name in enumerate(["p1", "p1b", "p2", "p3"], start=40):
        write_case(Path("scans"), name, seed)
    brats("init").assert_success()
    complete_config = FitCLI.before_instantiate_classes
    monkeypatch.setattr(
        FitCLI, "before_instantiate_classes", lambda cli: shrink_config(cli.config) or complete_config(cli)
    )
    for language, name, block in re.findall(r'```(\w+)(?: title="(.+?)")?\n(.*?)```', text, re.DOTALL):
        if name:
            Path(name).write_text(block)
        elif language == "python":
            exec(block, {})
        elif language == "bash":
            for line in block.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if words[:1] == ["brats"] and words[1] not in ("download", "demo"):  # They have tests of their own.
                    expanded = (sorted(Path().glob(word)) if "*" in word else [word] for word in words[1:])
                    brats(*itertools.chain.from_iterable(expanded)).assert_success()
