"""MONAI's SegResNet, as the peer in recipes.py."""

import benchmarks.monai_shim  # noqa: F401

# isort: split
import torch
from monai.networks import nets


class SegResNet(nets.SegResNet):
    """Runs in its faster layout: on a CPU, the default channels-last one helps in fp32 but slows it in bf16."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if not self.convInit.conv.weight.is_contiguous():
            with torch.inference_mode(False):
                self.to(memory_format=torch.contiguous_format)
        return super().forward(x.contiguous())
