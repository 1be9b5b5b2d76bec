import pytest
import torch
from torch import nn

from brats_lightning.inference.sliding_window import SlidingWindowInferer


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize(
    "windows",
    [
        SlidingWindowInferer(),
        SlidingWindowInferer(8, 0.5, 4),
        SlidingWindowInferer((4, 12, 7), 0, 1),
        SlidingWindowInferer(16, 0.25),
    ],
)
def test_windows_write_every_voxel_at_its_own_index(dimensions, windows):
    image, layer = torch.randn(1, 2, 11, 19, 23), nn.Conv3d(2, 3, 1)
    network = layer if dimensions == 3 else lambda slices: layer(slices[:, :, None])[:, :, 0]
    with torch.no_grad():
        torch.testing.assert_close(windows.apply(network, image, dimensions), layer(image))


def test_the_3d_papers_chunks_are_five_and_do_not_overlap():
    chunks = []
    image = torch.arange(160.0).view(1, 1, 160, 1, 1).expand(1, 1, 160, 160, 160)
    SlidingWindowInferer((32, 160, 160), overlap=0).apply(lambda batch: chunks.extend(batch) or batch, image, 3)
    assert [(tuple(chunk.shape), chunk.min()) for chunk in chunks] == [((1, 32, 160, 160), 32 * n) for n in range(5)]
