"""Padding, deep-supervision heads, and the base class of our U-Nets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from brats_lightning.utils.errors import BratsError

_FOREGROUND_BIAS = -3.0


def pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """Append background to each spatial axis of a (batch, channel, *space) tensor."""
    # Rounding up, unlike a remainder, gives sizes that an ONNX export can prove divisible.
    return pad_to_shape(image, [(size + multiple - 1) // multiple * multiple for size in image.shape[2:]])


def pad_to_shape(image: Tensor, space: Sequence[int]) -> Tensor:
    extra = [padded - size for padded, size in zip(space, image.shape[2:], strict=True)]
    if not torch.compiler.is_exporting() and not any(extra):
        return image
    return functional.pad(image, [amount for size in reversed(extra) for amount in (0, size)])


def crop_to(tensor: Tensor, space: Sequence[int]) -> Tensor:
    return tensor[(slice(None), slice(None), *(slice(0, size) for size in space))]


def get_heads(output: Any, image_ndim: int) -> list[Tensor]:
    """A network's logits, largest first. With deep supervision it returns a sequence, or heads stacked on axis 1."""
    if isinstance(output, Tensor):
        return list(output.unbind(1)) if output.ndim == image_ndim + 1 else [output]
    if not isinstance(output, list | tuple) or not output or not all(isinstance(head, Tensor) for head in output):
        raise BratsError(f"The network must return a tensor of logits or a list of them, got {type(output).__name__}.")
    return sorted(output, key=lambda head: -head.numel())


def initialize_foreground_bias(head: nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d) -> None:
    """Tumour is rare, so a head that starts by predicting none wastes no steps on learning that."""
    assert head.bias is not None
    nn.init.constant_(head.bias, _FOREGROUND_BIAS)


class UNet(nn.Module):
    """Takes any input size, by padding to what the levels can halve.

    Each constructor argument is kept as an attribute, from which a checkpoint describes the network.
    """

    head: nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d

    def __init__(
        self, in_channels: int, out_channels: int, width: int, depth: int, downsampling_count: int, checkpointing: bool
    ) -> None:
        super().__init__()
        if width < 1 or not 2 <= depth <= 7:
            raise BratsError(f"A network needs a width of 1 or more and a depth of 2 to 7, not {width} and {depth}.")
        self.in_channels, self.out_channels, self.width, self.depth = in_channels, out_channels, width, depth
        self.multiple = 2**downsampling_count
        self.checkpointing = checkpointing

    def initialize_background_class(self) -> None:
        """For a softmax, whose first channel is the background. A trained head is left as it is."""
        assert self.head.bias is not None
        if (self.head.bias == _FOREGROUND_BIAS).all():
            nn.init.zeros_(self.head.bias[:1])

    def forward(self, image: Tensor) -> Tensor:
        return crop_to(self.compute_logits(pad_to_multiple(image, self.multiple)), image.shape[2:])

    def compute_logits(self, image: Tensor) -> Tensor:
        raise NotImplementedError

    def run_block(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        """Call a block. With checkpointing, its activations are recomputed in the backward pass instead of kept."""
        if not (self.checkpointing and self.training):
            return block(*inputs)
        if torch.compiler.is_compiling():  # A compiled graph updates the buffers once by itself.
            return checkpoint(block, *inputs, use_reentrant=False)
        return checkpoint(
            block, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _discard_buffer_updates(block))
        )


@contextmanager
def _discard_buffer_updates(block: nn.Module) -> Iterator[None]:
    """The recomputation would otherwise update the batch-norm statistics a second time."""
    originals = [
        (layer, name, buffer) for layer in block.modules() for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer.clone())
        yield
    finally:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer)
