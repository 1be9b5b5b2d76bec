"""A machine whose `nvidia-smi` shows a card that torch can't start."""

from contextlib import nullcontext

import pytest
import torch

from brats_lightning import BratsError
from brats_lightning.runtime.drivers import is_cuda_usable

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA can't start")


@pytest.fixture
def install_card(tmp_path, monkeypatch):
    def install(description):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{description}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return install


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ("Tesla V100-SXM2-32GB, 580.65.06, 7.0", ["V100", "pip install", "/cu126"]),
        ("NVIDIA GeForce RTX 4090, 550.54.14, 8.9", ["550.54.14", "/cu126"]),
        ("NVIDIA GeForce RTX 3090, 510.47.03, 8.6", ["driver to 525", "/cu126"]),
        ("NVIDIA GeForce RTX 5090, 570.86.10, 12.0", ["driver to 580", "/cu130"]),
        ("NVIDIA GeForce RTX 4090, 590.10, 8.9", ["/cu130"]),
    ],
)
def test_an_unusable_card_is_an_error_that_names_the_remedy(train, tmp_path, install_card, description, words):
    install_card(description)
    train(tmp_path / "run", "--trainer.accelerator", "auto").assert_error(*words, "--trainer.accelerator cpu")


def test_a_hidden_card_is_no_error(train, tmp_path, install_card, monkeypatch):
    install_card("Tesla V100-SXM2-32GB, 580.65.06, 7.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "1 CPU rank" in train(tmp_path / "run", "--trainer.accelerator", "auto").assert_success().err


@pytest.mark.parametrize(("capability", "is_usable"), [((7, 0), False), ((8, 9), True), ((12, 0), False)])
def test_a_card_needs_kernels_for_its_architecture(install_card, monkeypatch, capability, is_usable):
    install_card("Card, 580.65.06, {}.{}".format(*capability))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return_values = {"init": None, "get_arch_list": ["sm_75", "sm_86", "sm_90"], "device_count": 1}
    for name, value in (return_values | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with nullcontext() if is_usable else pytest.raises(BratsError, match="no kernels"):
        assert is_cuda_usable()
