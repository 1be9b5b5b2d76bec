import functools
import gc
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
import torchio as tio

from brats_lightning import BratsError
from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.datasets.phantoms import create_phantom, write_phantoms
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.data.volume_pool import VolumePool
from tests.helpers import SHAPE, load, write_case
from tests.training.helpers import NO_TRANSFORMS, create_loader, iter_built_batches

ALL_TRANSFORMS = Augmentation(affine=0.5, intensity=0.7, gamma=0.5, noise=0.5, low_resolution=0.5, modality_dropout=0.5)


@pytest.fixture(scope="module")
def many_cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    write_phantoms(root, 50, (20, 22, 18))
    return root


@pytest.mark.parametrize("patch_size", [(8, 10, 12), (40, 40, 40), (16, 20)])
def test_patches_are_the_files_voxels(dataset, patch_size):
    _, loader = create_loader(dataset, patch_size=patch_size)
    positions = np.concatenate(list(loader.queue.open_epoch(0)))
    patches = [patch for batch in loader for patch in zip(batch.z_scores, batch.labels, strict=True)]
    for (case_index, *origin), (image, labels) in zip(positions, patches, strict=True):
        metadata = loader.queue.entries[case_index].metadata
        start = np.add(origin, metadata.origin) + 40
        box = tuple(slice(offset, offset + side) for offset, side in zip(start, labels.shape, strict=True))
        np.testing.assert_array_equal(np.array([0, 2, 1, 4])[labels], np.pad(load(metadata.case.label).T, 40)[box])
        flair = load(metadata.case.scans["flair"].path).T
        expected = np.where(flair != 0, (flair - flair[flair != 0].mean()) / flair[flair != 0].std(), 0)
        np.testing.assert_allclose(image[..., 3], np.pad(expected, 40)[box], atol=5e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"patch_size": (9, 12, 40)},
        {"patch_size": (16, 21), "preprocessing": Preprocessing(["flair", "t1ce"])},
        {"patch_size": (30, 30), "preprocessing": Preprocessing(["t2"], "minmax", (8, 30, 30), resize=(16, 16))},
    ],
)
def test_the_device_pool_and_the_host_give_the_same_patches(dataset, options):
    """Four slots for eight cases, so volumes are evicted throughout."""
    create_batches = functools.partial(iter_built_batches, dataset, ALL_TRANSFORMS, pool_size=2, **options)
    for pooled, expected in zip(create_batches(pool="device"), create_batches(pool="host"), strict=True):
        assert torch.equal(pooled.labels, expected.labels)
        torch.testing.assert_close(pooled.image, expected.image)
        assert pooled.image.stride() == expected.image.stride()


@pytest.mark.parametrize("option", ["low_resolution", "modality_dropout"])
def test_an_augmentation_reaches_the_batch_and_leaves_the_labels_unchanged(dataset, option):
    augmented, plain = (next(iter_built_batches(dataset, Augmentation(**NO_TRANSFORMS, **{option: p}))) for p in (1, 0))
    assert torch.equal(augmented.labels, plain.labels)
    assert (augmented.image != plain.image).flatten(1).any(dim=1).all()


def compute_tumour_fraction(dataset, **options):
    _, loader = create_loader(dataset, **{"patch_size": (4, 4, 4), "steps_per_epoch": 200, **options})
    return np.mean([bool(labels.any()) for batch in loader for labels in batch.labels])


def test_tumour_share_is_the_fraction_of_patches_with_tumour(dataset):
    assert compute_tumour_fraction(dataset, tumour_share=1) == 1
    assert compute_tumour_fraction(dataset, tumour_share=0) < 0.3
    assert 0.45 < compute_tumour_fraction(dataset, tumour_share=0.5) < 0.7


@pytest.mark.parametrize("patch_size", [(3, 5, 9), (40, 48, 40), (9, 5)])
def test_a_label_sampler_centres_patches_on_its_label(dataset, patch_size):
    sampler = functools.partial(tio.LabelSampler, label_probabilities={3: 1})
    _, loader = create_loader(dataset, patch_size=patch_size, sampler=sampler)
    centres = [labels[tuple(side // 2 for side in labels.shape)] for batch in loader for labels in batch.labels]
    assert centres == [3] * 40


class TumourRejectingSampler(tio.UniformSampler):
    def _generate_patches(self, subject, num_patches=None):
        return (patch for patch in super()._generate_patches(subject) if not patch["label"].data.any())


def test_other_torchio_samplers(dataset):
    weighted = functools.partial(tio.WeightedSampler, probability_map="label")
    assert compute_tumour_fraction(dataset, sampler=weighted) == 1
    assert 0 < compute_tumour_fraction(dataset, sampler=tio.UniformSampler) < 0.3
    assert 0 < compute_tumour_fraction(dataset, sampler=tio.GridSampler) < 0.3
    assert compute_tumour_fraction(dataset, sampler=TumourRejectingSampler, steps_per_epoch=30) == 0
    with pytest.raises(BratsError, match=r"--data.sampler failed on case BraTS2021.*weights"):
        compute_tumour_fraction(dataset, sampler=functools.partial(tio.WeightedSampler, probability_map="weights"))


def test_a_stock_sampler_repeats_and_preserves_the_global_generator(dataset):
    epochs = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        epochs.append([batch.labels for batch in create_loader(dataset, sampler=tio.LabelSampler)[1]])
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*epochs)


def test_a_label_sampler_accepts_a_case_without_tumour(tmp_path):
    for seed in range(3):
        image, labels = create_phantom(seed, SHAPE)
        write_case(tmp_path / "data", f"BraTS2021_{seed:05}", arrays=(image, labels * 0))
    batches = list(create_loader(tmp_path / "data", sampler=tio.LabelSampler)[1])
    assert len({batch.z_scores.numpy().tobytes() for batch in batches}) == 20


@pytest.mark.parametrize(("batch_size", "pool_size", "patch_count"), [(4, 32, 32), (2, 3, 32), (3, 4, 33)])
def test_tiles_cover_each_case_and_fill_the_last_batch(dataset, batch_size, pool_size, patch_count):
    options = {"patch_size": (8, 34, 30), "preprocessing": Preprocessing(field_of_view=(32, 34, 30))}
    data, loader = create_loader(dataset, sampling="tiles", batch_size=batch_size, pool_size=pool_size, **options)
    positions = np.concatenate(list(loader.queue.open_epoch(0)))
    labels = torch.cat([batch.labels for batch in loader])
    _, first_indices = np.unique(positions, axis=0, return_index=True)
    assert (len(labels), len(first_indices)) == (patch_count, 8 * 4)
    assert labels[first_indices].count_nonzero() == sum(
        entry.metadata.region_voxel_counts["WT"] for entry in data.subsets["train"]
    )


def test_epochs_visit_every_case_equally_and_a_fill_holds_few_volumes(many_cases):
    _, loader = create_loader(many_cases, steps_per_epoch=32, pool_size=3)
    fills = [fill[:, 0] for epoch in range(5) for fill in loader.queue.open_epoch(epoch)]
    assert max(len(set(fill)) for fill in fills) == 3
    assert Counter(np.concatenate(fills).tolist()) == dict.fromkeys(range(40), 8)


@pytest.mark.parametrize("pool", ["device", "host"])
def test_a_volume_is_read_once_for_all_its_patches(many_cases, monkeypatch, pool):
    _, loader = create_loader(many_cases, steps_per_epoch=160, pool_size=4, pool=pool, workers=1)
    reads, read_volume = [], CacheEntry.read_volume
    monkeypatch.setattr(CacheEntry, "read_volume", lambda entry: reads.append(entry.path) or read_volume(entry))
    assert sum(len(batch.table.affines) for batch in loader) == 320
    loader.close()
    assert 40 <= len(reads) <= 44  # The device pool also starts on the next epoch.


def test_the_pools_size_does_not_follow_the_dataset(many_cases):
    data, loader = create_loader(many_cases, pool_size=4, pool="device")
    next(iter(loader))
    pool_bytes = loader.pool.images.nbytes + loader.pool.labels.nbytes
    assert pool_bytes == VolumePool.count_bytes(data.subsets["train"], 8) <= 8 * 20 * 22 * 18 * 9


@pytest.mark.parametrize("pool", ["device", "host"])
@pytest.mark.slow
def test_memory_and_open_files_stay_bounded(many_cases, pool):
    _, loader = create_loader(many_cases, patch_size=(48, 48, 48), pool=pool, pool_size=2)
    process, readings = psutil.Process(), []
    for epoch in range(12):
        loader.get_position = lambda epoch=epoch: (epoch, 0)
        assert sum(1 for _ in loader) == 20
        gc.collect()
        readings.append((process.memory_info().rss, process.num_fds()))
    assert readings[-1][0] - readings[4][0] < 30e6  # One epoch's patches are 40 MB.
    assert readings[-1][1] <= readings[4][1] + 2  # A load may be in progress.


@pytest.mark.slow
def test_torchio_transforms_apply_and_repeat(dataset):
    def load_epoch(*args, **options):
        return list(create_loader(dataset, *args, **options)[1])

    plain = load_epoch()
    for batch, mirrored in zip(plain, load_epoch(transforms=[tio.RandomFlip("LR", 1)]), strict=True):
        assert torch.equal(mirrored.z_scores, batch.z_scores.flip(3))
        assert torch.equal(mirrored.labels, batch.labels.flip(3))
    flips = Augmentation(**NO_TRANSFORMS | {"flip": 0.5})
    for batch, unchanged in zip(load_epoch(flips), load_epoch(flips, transforms=[tio.RandomNoise(p=0)]), strict=True):
        assert torch.equal(unchanged.z_scores, batch.z_scores)
    first, second = (load_epoch(transforms=[tio.RandomNoise()], workers=workers) for workers in (1, 2))
    assert all(torch.equal(a.z_scores, b.z_scores) for a, b in zip(first, second, strict=True))
    assert not torch.equal(first[0].z_scores, plain[0].z_scores)
    with pytest.raises(BratsError, match="shape"):
        load_epoch(transforms=[tio.Pad(1)])


def test_minmax_and_modality_order(dataset):
    preprocessing = Preprocessing(["flair", "t1ce"], "minmax", field_of_view=(40, 48, 48))
    data, loader = create_loader(dataset, patch_size=(40, 48, 48), batch_size=1, preprocessing=preprocessing)
    source = next(iter(loader))
    case = data.subsets["train"][source.table.volume_indices[0]].metadata.case
    for channel, modality in zip(data.batch_builder.build(source, False).image[0], ["flair", "t1ce"], strict=True):
        raw = load(case.scans[modality].path)
        np.testing.assert_allclose(channel[channel != 0], raw.T[raw.T != 0] / raw.max(), atol=1e-3)
