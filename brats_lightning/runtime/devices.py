"""Precision, memory layout and memory limits of a device."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from brats_lightning.utils.errors import BratsError

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16, "32-true": None}
_SPELLINGS = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true"}


def choose_precision(device_type: str, requested: str | int | None = None) -> str:
    """bf16 where the hardware has it. Otherwise fp16 on a GPU, and fp32 on a CPU, where emulating is far slower."""
    if requested is not None:
        precision = _SPELLINGS.get(str(requested), str(requested))
        if precision not in _AUTOCAST:
            raise BratsError(f"--trainer.precision {requested} is not supported. Choose from {', '.join(_AUTOCAST)}.")
        return precision
    if device_type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    dtype = _AUTOCAST[precision]
    return torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext()


def use_channels_last(network: nn.Module) -> None:
    """The layout that tensor cores and oneDNN work in, and that the cache already has."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in network.parameters():
        if weight.ndim in formats:
            weight.data = weight.data.to(memory_format=formats[weight.ndim])


def get_free_memory(device: torch.device) -> int:
    """The bytes that this process can still reserve on a CUDA device."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return min(free_bytes, allowed_bytes - torch.cuda.memory_reserved(device))


@contextlib.contextmanager
def disable_kernel_search() -> Iterator[None]:
    """For inputs of varying shape, each of which would make cuDNN benchmark its kernels again."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def allocate_host_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised. NumPy asks the kernel for huge pages, without which page faults take longer than filling it."""
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)
