"""The network of `configs/fast.yaml`: a 3D U-Net that never convolves at full resolution."""

import itertools

from torch import Tensor, nn

from brats_lightning.networks.base import UNet, initialize_foreground_bias


def _create_convolution(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, width, 3, stride, padding=1, bias=False), nn.BatchNorm3d(width), nn.ReLU(inplace=True)
    )


class FastUNet(UNet):
    """Halves the resolution in its first convolution and restores it in its last.

    The head sees each 2x2x2 block's own voxels beside the decoder's features, which keeps borders sharp.

    Args:
        in_channels: Modalities. Follows `data.preprocessing.modalities`.
        out_channels: Regions, or the background and the classes. Follows the task and the loss.
        width: Channels of the first level, and the one setting for the network's size.
        depth: Levels.
        checkpointing: Recompute activations in the backward pass, to save memory.
    """

    def __init__(
        self, in_channels: int = 4, out_channels: int = 3, width: int = 16, depth: int = 4, checkpointing: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels, width, depth, depth, checkpointing)
        widths = [width * max(2 * level, 1) for level in range(depth)]
        self.encoders = nn.ModuleList(
            nn.Sequential(_create_convolution(inputs, outputs, stride=2), _create_convolution(outputs, outputs))
            for inputs, outputs in itertools.pairwise([in_channels, *widths])
        )
        self.ups = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, stride=2) for pair in itertools.pairwise(widths[::-1]))
        self.decoders = nn.ModuleList(_create_convolution(channels, channels) for channels in widths[-2::-1])
        self.context = nn.Conv3d(width, 2 * width, 1)
        self.detail = nn.Conv3d(in_channels, 2 * width, 2, stride=2)
        self.head = nn.ConvTranspose3d(2 * width, out_channels, 2, stride=2)
        initialize_foreground_bias(self.head)

    def compute_logits(self, image: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for encoder in self.encoders:
            skips.append(self.run_block(encoder, skips[-1] if skips else image))
        features = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            features = self.run_block(decoder, up(features) + skips.pop())
        return self.head((self.context(features) + self.detail(image)).relu_())
