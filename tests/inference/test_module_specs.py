"""A checkpoint is data: it builds modules, and nothing else."""

import enum
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import nn

from brats_lightning import BratsError, SegmentationModule
from brats_lightning.inference.module_specs import build_module, get_class_path
from tests.helpers import REPO

STORED = REPO / "tests" / "stored" / "format1"
LOCAL_MODULE = """
from pathlib import Path
from brats_lightning.networks import FastUNet
Path("imported").touch()
class Net(FastUNet): pass
"""


class Mode(enum.Enum):
    FIRST = 1


class Configurable(nn.Module):
    def __init__(self, create_layer: Callable[..., nn.Module], mode: Mode = Mode.FIRST, size: tuple[int, int] = (1, 1)):
        super().__init__()
        self.layer, self.mode, self.size = create_layer(), mode, size


def describe(**init_args):
    return {"class_path": get_class_path(Configurable), "init_args": init_args}


def test_dumped_arguments_get_their_types_back():
    module = build_module(describe(create_layer="torch.nn.ReLU", mode="FIRST", size=[2, 3]))
    assert (type(module.layer), module.mode, module.size) == (nn.ReLU, Mode.FIRST, (2, 3))
    nested = {"class_path": "torch.nn.LeakyReLU", "init_args": {"negative_slope": 0.3}}
    assert build_module(describe(create_layer=nested)).layer.negative_slope == 0.3


@pytest.mark.parametrize(
    "spec",
    [
        {"class_path": "logging.FileHandler", "init_args": {"filename": "created", "mode": "w"}},
        describe(create_layer={"class_path": "logging.FileHandler", "init_args": {"filename": "created"}}),
        describe(create_layer="torch.os.getcwd"),
        describe(create_layer='{"class_path": "logging.FileHandler", "init_args": {"filename": "created"}}'),
        {"class_path": "torch.nn.Identity", "dict_kwargs": {"x": [{"class_path": "torch.Tensor"}]}},
        {"class_path": "this.Net"},
        {"class_path": "pip.__main__.Net"},
    ],
)
def test_nothing_but_a_module_is_built_or_run(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BratsError):
        build_module(spec)
    assert not list(tmp_path.iterdir())
    assert not {"this", "pip.__main__"} & sys.modules.keys()


def test_a_local_module_is_imported_only_if_the_runs_config_names_it(brats, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # As in a notebook.
    Path("local_network.py").write_text(LOCAL_MODULE)
    shutil.copytree(STORED / "run", "run")
    checkpoint = torch.load("run/checkpoints/best.ckpt")
    checkpoint["brats"]["network"]["class_path"] = "local_network.Net"
    torch.save(checkpoint, "run/checkpoints/best.ckpt")
    args = ["predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.root", STORED / "data", "--output", "out"]
    brats(*args).assert_error("local_network", "PYTHONPATH=.")
    with pytest.raises(BratsError, match="working directory"):
        SegmentationModule.load_from_checkpoint("run/checkpoints/best.ckpt")
    assert not Path("imported").exists()
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("brats_lightning.networks.FastUNet", "local_network.Net"))
    brats(*args).assert_success()
    assert sys.modules.pop("local_network")


def test_a_checkpoint_with_any_key_missing_is_refused(brats):
    checkpoint = torch.load(STORED / "run" / "checkpoints" / "best.ckpt")
    args = ["predict", "--ckpt_path", "edited.ckpt", "--data.root", STORED / "data", "--output", "out"]
    metadata = checkpoint["brats"]
    variants = [{name: value for name, value in metadata.items() if name != key} for key in metadata]
    for variant in [*variants, metadata | {"network": {}}, metadata | {"windows": {"other": 1}}, None]:
        torch.save(checkpoint | {"brats": variant}, "edited.ckpt")
        brats(*args).assert_error("edited.ckpt", "damaged")
    torch.save({"brats": metadata}, "edited.ckpt")
    brats(*args).assert_error("edited.ckpt", "state_dict")
