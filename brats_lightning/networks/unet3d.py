"""The U-Net of "A Multi Brain Tumor Region Segmentation Model Based on 3D U-Net" (doi:10.3390/app13169282)."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from brats_lightning.networks.base import UNet, initialize_foreground_bias


def _create_unit(inputs: int, narrowed: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, narrowed, 1, bias=False),
        nn.Conv3d(narrowed, outputs, 3, padding=1, bias=False),
        nn.BatchNorm3d(outputs),
        nn.ReLU(inplace=True),
    )


class EncodingModule(nn.Sequential):
    def __init__(self, inputs: int, width: int, narrowing: int) -> None:
        units = [_create_unit(width, max(width // narrowing, 1), width) for _ in range(3)]
        super().__init__(nn.Conv3d(inputs, width, 3, padding=1), *units)


class AttentionGate(nn.Module):
    """Weighs each voxel of a skip by what the decoder has found there (Oktay et al., arXiv:1804.03999)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 2, 1)
        self.from_skip = nn.Conv3d(width, hidden, 1, bias=False)
        self.from_decoder = nn.Conv3d(width, hidden, 1)
        self.weigh = nn.Conv3d(hidden, 1, 1)

    def forward(self, skip: Tensor, decoded: Tensor) -> Tensor:
        return skip * self.weigh((self.from_skip(skip) + self.from_decoder(decoded)).relu()).sigmoid()


class DecodingModule(nn.Module):
    def __init__(self, inputs: int, width: int, attention: bool) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(inputs, width, 3, stride=2, padding=1, output_padding=1)
        self.gate = AttentionGate(width) if attention else None
        self.fuse = _create_unit(2 * width, width, width)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        features = self.up(features)
        return self.fuse(torch.cat([features, self.gate(skip, features) if self.gate else skip], dim=1))


class UNet3D(UNet):
    """The 3D paper's U-Net.

    Args:
        in_channels: Modalities. Follows `data.preprocessing.modalities`.
        out_channels: Regions, or the background and the classes. Follows the task and the loss.
        width: Channels of the first level. Each further level doubles them.
        depth: Levels.
        narrowing: The factor by which the encoder's 1x1x1 convolutions narrow the channels.
        attention: Put attention gates on the skips.
        checkpointing: Recompute activations in the backward pass, to save memory.
    """

    def __init__(
        self,
        in_channels: int = 4,
        out_channels: int = 3,
        width: int = 32,
        depth: int = 4,
        narrowing: int = 2,
        attention: bool = False,
        checkpointing: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, width, depth, depth - 1, checkpointing)
        self.narrowing, self.attention = narrowing, attention
        widths = [width * 2**level for level in range(depth)]
        self.encoders = nn.ModuleList(
            EncodingModule(*pair, max(narrowing, 1)) for pair in itertools.pairwise([in_channels, *widths])
        )
        self.decoders = nn.ModuleList(DecodingModule(*pair, attention) for pair in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv3d(width, out_channels, 1)
        initialize_foreground_bias(self.head)

    def compute_logits(self, image: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for encoder in self.encoders:
            skips.append(self.run_block(encoder, functional.max_pool3d(skips[-1], 2) if skips else image))
        features = skips.pop()
        for decoder in self.decoders:
            features = self.run_block(decoder, features, skips.pop())
        return self.head(features)
