import pytest
import torch
from monai.losses import DeepSupervisionLoss, DiceLoss
from torch.nn import functional

from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.losses import CrossEntropyLoss, HybridLoss, compute_supervised_loss
from brats_lightning.networks.base import get_heads
from brats_lightning.presets.tasks import GLIOMA


def encode_targets(labels, outputs):
    return LabelCodec(GLIOMA, outputs).encode_targets(labels)


def test_losses_equal_monai_and_torch():
    torch.manual_seed(0)
    labels, logits = torch.randint(4, (2, 5, 6, 7)), torch.randn(2, 4, 5, 6, 7)
    regions = torch.stack([labels >= 1, labels >= 2, labels == 3], dim=1).float()
    assert torch.equal(encode_targets(labels, "regions"), regions)
    bce = 0.5 * functional.binary_cross_entropy(logits[:, :3].sigmoid(), regions)
    by_batch = DiceLoss(sigmoid=True, batch=True)(logits[:, :3], regions)
    by_sample = DiceLoss(sigmoid=True)(logits[:, :3].reshape(2, 1, -1), regions.reshape(2, 1, -1))
    torch.testing.assert_close(HybridLoss()(logits[:, :3], regions), bce + by_batch)
    torch.testing.assert_close(HybridLoss(dice_over="sample")(logits[:, :3], regions), bce + by_sample)
    torch.testing.assert_close(
        CrossEntropyLoss()(logits, encode_targets(labels, "classes")), functional.cross_entropy(logits, labels)
    )


@pytest.mark.parametrize("loss", [HybridLoss(), HybridLoss(dice_over="sample"), CrossEntropyLoss()])
@pytest.mark.parametrize("label", [0, 3])
def test_half_precision_does_not_overflow(loss, label):
    targets = encode_targets(torch.full((1, 64, 64, 64), label), loss.outputs).half()
    logits = torch.full_like(targets, 20).requires_grad_()
    value = loss(logits, targets)
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("outputs", ["regions", "classes"])
def test_confident_logits_decode_to_their_labels(outputs):
    labels = torch.arange(4).view(1, 4)
    codec = LabelCodec(GLIOMA, outputs)
    probabilities = codec.compute_probabilities(codec.encode_targets(labels) * 20 - 10)
    assert codec.decode_labels(probabilities).tolist() == labels.tolist()


def test_deep_supervision_equals_monais_loss():
    torch.manual_seed(0)
    labels = torch.randint(4, (2, 8, 8, 8))
    heads, loss = [torch.randn(2, 3, side, side, side) for side in (8, 4, 2)], DiceLoss(sigmoid=True)
    expected = DeepSupervisionLoss(loss, weight_mode="exp")(heads, encode_targets(labels, "regions")) / 1.75
    actual = compute_supervised_loss(
        lambda logits, resized: loss(logits, encode_targets(resized, "regions")), get_heads(heads[::-1], 5), labels
    )
    torch.testing.assert_close(actual, expected)
