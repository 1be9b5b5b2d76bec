"""Whether this torch build can use the machine's NVIDIA cards, and which build can if not."""

import os
import subprocess
import warnings
from typing import NamedTuple

import torch

from brats_lightning.utils.errors import BratsError

# What torch's default build (CUDA 13) and its cu126 build need.
_DEFAULT_MIN_DRIVER, _DEFAULT_MIN_CAPABILITY = 580, 7.5
_CU126_MIN_DRIVER, _CU126_CAPABILITIES = 525, (5.0, 9.0)


class Card(NamedTuple):
    name: str
    driver_version: str
    capability: float


def is_cuda_usable() -> bool:
    """False on a machine without a visible NVIDIA card. A card that torch can't use is an error, not a slow CPU run."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # The last is SLURM's.
        return False
    cause = _find_cuda_failure()
    if cause is None:
        return True
    if cards := _query_cards():
        card = min(cards, key=lambda card: card.capability)
        raise BratsError(
            f"torch {torch.__version__} can't use the {card.name} (compute capability {card.capability}, driver "
            f"{card.driver_version}): {cause}\n{_describe_remedy(card)}\n"
            "CUDA_VISIBLE_DEVICES hides a card, and --trainer.accelerator cpu uses the CPU."
        )
    return False


def _find_cuda_failure() -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # Lightning makes `is_available()` ask NVML, which succeeds even where CUDA can't start.
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().splitlines()[0]
    architectures = torch.cuda.get_arch_list() if torch.version.cuda else []
    for major, minor in map(torch.cuda.get_device_capability, range(torch.cuda.device_count())):
        if architectures and not any(_can_run(architecture, major, minor) for architecture in architectures):
            return f"this build has no kernels for compute capability {major}.{minor}."
    return None


def _can_run(architecture: str, major: int, minor: int) -> bool:
    """Machine code (`sm_86`) runs on later minor versions, and PTX (`compute_86`) on all later versions."""
    built_major, built_minor = divmod(int("".join(filter(str.isdigit, architecture))), 10)
    return (built_major, built_minor) <= (major, minor) and (architecture.startswith("compute") or built_major == major)


def _query_cards() -> list[Card]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        return [Card(name, driver, float(capability)) for name, driver, capability in (s.split(", ") for s in lines)]
    except OSError, subprocess.SubprocessError, ValueError:
        return []


def _describe_remedy(card: Card) -> str:
    driver = int(card.driver_version.split(".")[0])
    install = f"pip install --force-reinstall torch=={torch.__version__.split('+')[0]} --index-url"
    index = "https://download.pytorch.org/whl"
    if card.capability < _CU126_CAPABILITIES[0]:
        return "No current torch build supports this card."
    if driver >= _DEFAULT_MIN_DRIVER and card.capability >= _DEFAULT_MIN_CAPABILITY:
        return f"Install the CUDA 13 build:\n  {install} {index}/cu130"
    if card.capability > _CU126_CAPABILITIES[1]:
        return f"Upgrade the NVIDIA driver to {_DEFAULT_MIN_DRIVER} or later, then run:\n  {install} {index}/cu130"
    upgrade = f"Upgrade the NVIDIA driver to {_CU126_MIN_DRIVER} or later. " if driver < _CU126_MIN_DRIVER else ""
    return f"{upgrade}Install the CUDA 12.6 build:\n  {install} {index}/cu126"
