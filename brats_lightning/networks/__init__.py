"""Plain `nn.Module`s from (batch, modality, *space) to logits of the same spatial size."""

from brats_lightning.networks.fast import FastUNet
from brats_lightning.networks.unet2d import UNet2D
from brats_lightning.networks.unet3d import UNet3D

__all__ = ["FastUNet", "UNet2D", "UNet3D"]
