"""Import this before MONAI 1.6, whose import needs a TorchScript decorator that torch 2.16 no longer has."""

import torch

vars(torch.jit).setdefault("interface", lambda cls: cls)
