"""The U-Net of "Brain Tumor Segmentation using Enhanced U-Net Model with Empirical Analysis" (arXiv:2210.13336)."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from brats_lightning.networks.base import UNet, initialize_foreground_bias


def _create_double_convolution(inputs: int, width: int, batch_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (inputs, width):
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=not batch_norm)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers.extend([convolution, nn.BatchNorm2d(width) if batch_norm else nn.Identity(), nn.ReLU(inplace=True)])
    return layers


class UNet2D(UNet):
    """The 2D paper's U-Net.

    Args:
        in_channels: Modalities. Follows `data.preprocessing.modalities`.
        out_channels: Regions, or the background and the classes. Follows the task and the loss.
        width: Channels of the first level. Each further level doubles them.
        depth: Levels.
        dropout: The fraction of the deepest level's features that training drops.
        batch_norm: Normalise after each convolution, which the paper doesn't.
        checkpointing: Recompute activations in the backward pass, to save memory.
    """

    def __init__(
        self,
        in_channels: int = 2,
        out_channels: int = 4,
        width: int = 32,
        depth: int = 5,
        dropout: float = 0.2,
        batch_norm: bool = False,
        checkpointing: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, width, depth, depth - 1, checkpointing)
        self.dropout, self.batch_norm = dropout, batch_norm
        widths = [width * 2**level for level in range(depth)]
        width_pairs = list(itertools.pairwise(widths[::-1]))
        self.encoders = nn.ModuleList(
            _create_double_convolution(*pair, batch_norm) for pair in itertools.pairwise([in_channels, *widths])
        )
        self.ups = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in width_pairs)
        self.decoders = nn.ModuleList(_create_double_convolution(*pair, batch_norm) for pair in width_pairs)
        self.head = nn.Conv2d(width, out_channels, 1)
        initialize_foreground_bias(self.head)

    def compute_logits(self, image: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for encoder in self.encoders:
            skips.append(self.run_block(encoder, functional.max_pool2d(skips[-1], 2) if skips else image))
        features = functional.dropout(skips.pop(), self.dropout, self.training)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            features = self.run_block(decoder, torch.cat([up(features), skips.pop()], dim=1))
        return self.head(features)
