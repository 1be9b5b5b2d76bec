"""Pass blank patches through a network, to learn what it needs before any time is spent on data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brats_lightning.inference.sliding_window import MIN_MULTIPLE, WHOLE_BRAIN_SIZE, SlidingWindowInferer
from brats_lightning.networks.base import UNet, get_heads
from brats_lightning.task import Outputs, Task
from brats_lightning.utils.errors import BratsError

# These normalise over the window, so their output depends on its size.
_PER_WINDOW_NORMS = nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm
_SHAPE_ERRORS = RuntimeError, ValueError, IndexError, AssertionError

THIN_CONVOLUTION_MESSAGE = (
    "On a CPU, torch's bf16 gradients are wrong for a 3D convolution over as few slices as this network's deepest "
    "level gets. Use --trainer.precision 32, a larger --data.patch_size or a shallower network."
)


class NetworkProbe(NamedTuple):
    """What a blank patch has shown.

    Attributes:
        shape: A small (channel, *space) input shape that the network accepts.
        has_thin_convolution: Whether a 3D convolution gets fewer slices than its kernel spans.
    """

    shape: tuple[int, ...]
    has_thin_convolution: bool


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training


def probe_network(network: nn.Module, input_shape: tuple[int, ...], task: Task, outputs: Outputs) -> NetworkProbe:
    """Raise unless the network maps patches of `input_shape` to the logits of `outputs`."""
    # For speed, first a small patch whose sides have the same remainders.
    sides = (side if side <= 64 else (side - 1) % 64 + 1 + 64 * ((side - 1) % 64 < 31) for side in input_shape[1:])
    name = type(network).__name__
    for shape in dict.fromkeys([(input_shape[0], *sides), input_shape]):
        try:
            logits, has_thin_convolution = _trace_convolutions(network, shape, input_shape[1] / shape[1])
            break
        except _SHAPE_ERRORS as error:
            cause = str(error).partition("\n")[0]
    else:
        raise BratsError(
            f"The network {name} can't take patches of shape {(1, *input_shape)}. Check its dimensions and channels "
            f"against --data.patch_size and --data.preprocessing.modalities. It raised: {cause}"
        )
    if logits.shape != (expected := (1, task.count_channels(outputs), *shape[1:])):
        raise BratsError(
            f"The network {name} must return logits of shape {expected} for the task's {outputs}, "
            f"got {tuple(logits.shape)}. It needs {expected[1]} output channels, at the size of its input."
        )
    return NetworkProbe(shape, has_thin_convolution)


def resolve_windows(
    windows: SlidingWindowInferer, network: nn.Module, input_shape: tuple[int, ...]
) -> SlidingWindowInferer:
    """`windows`, with the size and multiple that suit the network where they are unset."""
    multiple = windows.multiple or _find_multiple(network, input_shape)
    has_per_window_norm = any(isinstance(layer, _PER_WINDOW_NORMS) for layer in network.modules())
    if windows.size is None and (has_per_window_norm or multiple is None):
        slices, rows, columns = (1, *input_shape[1:])[-3:]
        windows = replace(windows, size=(slices, rows, columns), pad_to_size=True)
    return replace(windows, size=windows.size or WHOLE_BRAIN_SIZE, multiple=multiple or MIN_MULTIPLE)


def compute_logits(network: nn.Module, image: Tensor) -> Tensor:
    with evaluation_mode(network):
        return get_heads(network(image.to(next(network.parameters(), image).device)), image.ndim)[0].cpu()


def _find_multiple(network: nn.Module, input_shape: Sequence[int]) -> int | None:
    """The smallest side that the network accepts. None if it takes only its patch size."""
    if isinstance(network, UNet):  # It pads its input itself.
        return MIN_MULTIPLE
    for side in (MIN_MULTIPLE * 2**exponent for exponent in range(4)):
        space = [side] * (len(input_shape) - 1)
        try:
            # An axis of three times the side shows that the size isn't fixed.
            for shape in (space, [*space[:-1], 3 * side]):
                if list(compute_logits(network, torch.zeros(1, input_shape[0], *shape)).shape[2:]) != shape:
                    break
            else:
                return side
        except _SHAPE_ERRORS:
            continue
    return None


def _trace_convolutions(network: nn.Module, shape: Sequence[int], slice_ratio: float) -> tuple[Tensor, bool]:
    is_thin: list[bool] = []

    def record_thickness(layer: nn.Conv3d | nn.ConvTranspose3d, inputs: tuple[Tensor, ...]) -> None:
        kernel, stride, slice_count = layer.kernel_size[0], layer.stride[0], int(inputs[0].shape[2] * slice_ratio)
        is_thin.append(kernel > stride and slice_count < layer.dilation[0] * (kernel - 1) + 2 * stride - 1)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                hooks.enter_context(layer.register_forward_pre_hook(record_thickness))
        return compute_logits(network, torch.zeros(1, *shape)), any(is_thin)
