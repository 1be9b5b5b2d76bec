import pytest
import torch

from brats_lightning import SegmentationModule
from brats_lightning.losses import CrossEntropyLoss
from brats_lightning.networks import FastUNet, UNet2D, UNet3D

NETWORKS = {
    "unet3d": (lambda **options: UNet3D(4, 3, width=4, depth=3, **options), (13, 9, 22)),
    "attention": (lambda **options: UNet3D(4, 3, width=4, depth=3, attention=True, **options), (13, 9, 22)),
    "fast": (lambda **options: FastUNet(4, 3, width=4, depth=3, **options), (13, 1, 22)),
    "unet2d": (lambda **options: UNet2D(4, 3, width=4, depth=3, **options), (13, 22)),
}


@pytest.mark.parametrize(("create_network", "space"), NETWORKS.values(), ids=NETWORKS)
def test_any_size_trains_every_weight_and_checkpointing_changes_no_gradient(create_network, space):
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        network = create_network(checkpointing=checkpointing)
        logits = network(torch.randn(2, 4, *space))
        assert logits.shape == (2, 3, *space)
        logits.square().mean().backward()
        gradients.append([weight.grad for weight in network.parameters()])
    assert all(gradient is not None for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


def test_the_2d_network_has_the_papers_size():
    assert sum(weight.numel() for weight in UNet2D().parameters()) == pytest.approx(7.76e6, rel=1e-3)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.slow
def test_checkpointing_updates_batch_norm_statistics_once(backend):
    states = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        network = FastUNet(width=4, depth=2, checkpointing=checkpointing)
        forward = torch.compile(network, backend=backend, fullgraph=True) if backend else network
        forward(torch.randn(2, 4, 8, 8, 8) + 1).square().mean().backward()
        states.append(network.state_dict())
    torch.testing.assert_close(*states)


def test_only_a_softmax_starts_with_a_background_channel():
    assert UNet2D(out_channels=4, width=2).head.bias.tolist() == [-3] * 4
    module = SegmentationModule(UNet2D(out_channels=4, width=2), CrossEntropyLoss())
    assert module.network.head.bias.tolist() == [0, -3, -3, -3]
    torch.nn.init.ones_(module.network.head.bias)
    assert SegmentationModule(module.network, CrossEntropyLoss()).network.head.bias.tolist() == [1] * 4
