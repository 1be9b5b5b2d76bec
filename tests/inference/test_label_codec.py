import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from brats_lightning import Task
from brats_lightning.datasets.labels import create_label_table
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.losses import CrossEntropyLoss, HybridLoss
from brats_lightning.presets.tasks import PRESETS, merge_tasks
from brats_lightning.task import IGNORE

OVERLAPPING = Task.from_dict({"modalities": ["m"], "classes": list("abcde"), "regions": {"L": [1, 2, 3], "R": [3, 4]}})
MERGED = merge_tasks([PRESETS["gli-post"], PRESETS["ped"]])


@pytest.mark.parametrize("outputs", ["regions", "classes"])
@pytest.mark.parametrize("task", [*dict.fromkeys(PRESETS.values()), OVERLAPPING, MERGED])
def test_every_class_survives_encoding_and_decoding(task, outputs):
    codec, labels = LabelCodec(task, outputs), torch.arange(len(task.classes) + 1)[None]
    probabilities = codec.compute_probabilities(codec.encode_targets(labels) * 20 - 10)
    assert codec.decode_labels(probabilities).tolist() == labels.tolist()


def test_nested_regions_give_the_innermost_one_above_a_half():
    bits = torch.tensor(list(itertools.product([0.4, 0.6], repeat=3))).T[None]
    assert LabelCodec(PRESETS["gli"], "regions").decode_labels(bits).tolist() == [[0, 3, 2, 3, 1, 3, 2, 3]]


def test_doubt_between_two_classes_leaves_no_hole_in_the_tumour():
    probabilities = {"WT": 0.99, "TC": 0.95, "ET": 0.45, "RC": 0.01, "NETC": 0.4, "SNFH": 0.05}
    task = PRESETS["gli-post"]
    voxel = torch.tensor([[[probabilities[name]] for name in task.region_names]])
    assert LabelCodec(task, "regions").decode_labels(voxel).item() == task.get_label("enhancing")


@pytest.mark.parametrize("loss", [HybridLoss(bce_weight=0), HybridLoss(dice_weight=0), CrossEntropyLoss()])
def test_ignored_voxels_are_left_out_of_the_loss(loss):
    torch.manual_seed(0)
    codec, labels = LabelCodec(OVERLAPPING, loss.outputs), torch.randint(6, (1, 40), dtype=torch.uint8)
    logits = torch.randn(1, codec.channel_count, 40, requires_grad=True)
    expected = loss(logits[..., :30], codec.encode_targets(labels[:, :30]))
    labels[:, 30:] = IGNORE
    actual = loss(*codec.mask_unknown_voxels(logits, labels))
    is_mean_over_voxels = getattr(loss, "dice_weight", 0) == 0
    assert actual.item() == pytest.approx(expected.item() * (0.75 if is_mean_over_voxels else 1))
    assert not torch.autograd.grad(actual, logits)[0][..., 30:].any()


def test_a_class_that_an_edition_lacks_is_not_taught_as_absent():
    """Background, oedema, necrosis and enhancing tumour, from an edition without cavities or cysts."""
    labels = torch.from_numpy(create_label_table(PRESETS["gli"], MERGED, mark_partial=True)[np.arange(4)])[None]
    logits = torch.randn(1, len(MERGED.regions), 4, requires_grad=True)
    loss = HybridLoss()(*LabelCodec(MERGED, "regions").mask_unknown_voxels(logits, labels))
    is_taught = torch.autograd.grad(loss, logits)[0][0] != 0
    untaught = {(MERGED.region_names[region], voxel) for region, voxel in (~is_taught).nonzero().tolist()}
    assert untaught == {("RC", 0), ("NETC", 2), ("CC", 2)}

    logits = torch.randn(1, 6, 4)
    allowed_labels = [[0, 4], [1], [2, 5], [3]]
    likelihoods = [
        functional.softmax(logits[0, :, voxel], 0)[allowed].sum() for voxel, allowed in enumerate(allowed_labels)
    ]
    actual = CrossEntropyLoss()(*LabelCodec(MERGED, "classes").mask_unknown_voxels(logits, labels))
    torch.testing.assert_close(actual, -torch.stack(likelihoods).log().mean())
