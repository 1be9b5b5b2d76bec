import functools
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import benchmarks.monai_shim  # noqa: F401
from brats_lightning import fit
from brats_lightning.cli import main
from tests.helpers import REPO, TINY, CommandResult, write_case

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("XDG_CACHE_HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        os.environ[name] = str(home / name)
    os.environ.pop("WANDB_API_KEY", None)
    os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPO)}
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.


@pytest.fixture
def brats(capsys, tmp_path, monkeypatch):
    """Runs the real command in this process, from an empty directory."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run_command(*args):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return CommandResult(code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Ten phantoms, as BraTS 2021. Tests must not change them."""
    root = tmp_path_factory.mktemp("brats2021")
    for seed in range(10):
        write_case(root, f"BraTS2021_{seed:05}", seed)
    return root


@pytest.fixture
def train(brats, dataset):
    return lambda run, *args: brats("fit", "--config", TINY, "--data.root", dataset, "--run_dir", run, *args)


@pytest.fixture(scope="session")
def train_reference(dataset, tmp_path_factory, private_home):
    """Returns the directory of a finished run, which tests with the same arguments share and must not change."""

    @functools.cache
    def train_once(*args):
        run_directory = tmp_path_factory.mktemp("reference") / "run"
        main(list(map(str, ["fit", "--config", TINY, "--data.root", dataset, "--run_dir", run_directory, *args])))
        return run_directory

    return train_once


@pytest.fixture(scope="session")
def trained(dataset, tmp_path_factory, private_home):
    """A 3D run that has learnt the phantoms."""
    return fit(TINY, run_dir=tmp_path_factory.mktemp("runs") / "in3d", data={"root": dataset, "steps_per_epoch": 150})


@pytest.fixture(scope="session")
def trained2d(dataset, tmp_path_factory, private_home):
    model = {
        "network": {"class_path": "brats_lightning.networks.UNet2D", "init_args": {"width": 8, "depth": 2}},
        "loss": "brats_lightning.losses.CrossEntropyLoss",
        "learning_rate": 0.01,
    }
    data = {"root": dataset, "patch_size": [24, 24], "batch_size": 8, "steps_per_epoch": 150}
    data["preprocessing"] = {"modalities": ["flair", "t1ce"]}
    return fit(TINY, run_dir=tmp_path_factory.mktemp("runs") / "in2d", data=data, model=model)


@pytest.fixture(scope="session")
def real():
    if "BRATS_TEST_DATA" not in os.environ:
        pytest.skip("BRATS_TEST_DATA names no directory of real cases")
    return Path(os.environ["BRATS_TEST_DATA"])
