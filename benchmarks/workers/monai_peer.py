"""MONAI pipelines, set up as its guide to fast training advises."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import benchmarks.monai_shim  # noqa: F401

# isort: split
import torch
from monai import data, inferers, losses
from monai import transforms as mt

from benchmarks.workers.timing import find_case_files, print_rate
from brats_lightning.runtime.devices import autocast, choose_precision

KEYS = ["image", "label"]


def _iterate_batches(
    root: str, size: Sequence[int], is_augmented: bool, worker_count: int, device: str = "cpu"
) -> Iterator[dict]:
    steps = [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.CropForegroundd(KEYS, source_key="image"),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        mt.SpatialPadd(KEYS, size),
        mt.FgBgToIndicesd("label"),
        mt.EnsureTyped(KEYS, dtype=[torch.float32, torch.uint8], device=device, track_meta=False),
        mt.RandCropByPosNegLabeld(
            KEYS, "label", size, fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"
        ),
        mt.SelectItemsd(KEYS),
    ]
    if is_augmented:  # The probabilities and the interpolation of `Augmentation`.
        steps += [
            *(mt.RandFlipd(KEYS, 0.5, axis) for axis in range(3)),
            mt.RandAffined(
                KEYS,
                size,
                0.3,
                [0.44] * 3,
                scale_range=[0.25] * 3,
                mode="nearest",
                padding_mode="zeros",
                cache_grid=True,
                device=device,
            ),
            mt.RandAdjustContrastd("image", 0.2, (0.7, 1.5)),
            mt.RandScaleIntensityd("image", 0.15, 1.0),
            mt.RandShiftIntensityd("image", 0.15, prob=1.0),
            mt.RandGaussianNoised("image", 0.1, std=0.3),
        ]
    cached = data.CacheDataset(
        find_case_files(root), mt.Compose(steps), num_workers=None, copy_cache=False, progress=False
    )
    data.set_track_meta(False)
    loader = data.ThreadDataLoader(
        cached,
        batch_size=2,
        shuffle=True,
        drop_last=True,
        num_workers=worker_count,
        use_thread_workers=worker_count > 0,
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def measure_patch_rate(root: str, mode: str, worker_count: str) -> None:
    print_rate(
        len(batch["image"]) for batch in _iterate_batches(root, [128] * 3, mode == "augmented", int(worker_count))
    )


def measure_training(config: str, root: str, steps: str) -> None:
    from brats_lightning.commands.fit import build

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    cli, device = (
        build(["--config", config, "--data.task", "gli"]),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    )
    torch.backends.cudnn.benchmark = True
    network = cli.model.network.to(device, memory_format=torch.contiguous_format)
    optimizer, loss_function = torch.optim.AdamW(network.parameters()), losses.DiceCELoss(sigmoid=True, batch=True)
    precision = choose_precision(device.type)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "16-mixed")

    def run_step(batch: dict) -> int:
        labels = batch["label"]
        regions = torch.cat([labels > 0, (labels == 1) | (labels == 4), labels == 4], dim=1).float()
        with autocast(device, precision):
            loss = loss_function(network(batch["image"]), regions)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        return len(labels)

    print_rate(map(run_step, _iterate_batches(root, cli.datamodule.patch_size, True, 0, str(device))), 15, int(steps))


def predict_cases(checkpoint: str, root: str, output: str, window: str) -> None:
    from brats_lightning import Segmenter

    segmenter = Segmenter(checkpoint)
    prepare = mt.Compose(
        [
            mt.LoadImaged("image", ensure_channel_first=True),
            mt.CropForegroundd("image", source_key="image"),
            mt.DivisiblePadd("image", 16, method="end"),
        ]
    )
    # Under another key, or inverting would undo it on the mask.
    z_scores = mt.NormalizeIntensity(nonzero=True, channel_wise=True)
    read = mt.Compose([prepare, lambda case: case | {"input": z_scores(case["image"].as_tensor())}])
    invert = mt.Invertd("mask", prepare, "image")
    save = mt.SaveImage(output_dtype="uint8", resample=False, print_log=False)
    cases = find_case_files(root)
    Path(output).mkdir()
    for case, batch in zip(cases, data.ThreadDataLoader(data.Dataset(cases, read)), strict=True):
        image = batch.pop("input").as_tensor().permute(0, 1, 4, 3, 2).to(segmenter.device)
        size = [min(int(window), side) for side in image.shape[2:]]
        with torch.inference_mode(), autocast(segmenter.device, segmenter.precision):
            whole, core, enhancing = (
                inferers.sliding_window_inference(image, size, 1, segmenter.members[0].network)[0] > 0
            )
        labels = torch.where(enhancing, 4, torch.where(core, 1, whole * 2)).permute(2, 1, 0)[None]
        (item,) = data.decollate_batch(batch)
        item["mask"] = data.MetaTensor(labels.cpu().float()).copy_meta_from(item["image"])
        save(invert(item)["mask"], filename=str(Path(output, Path(case["label"]).name.removesuffix("_seg.nii.gz"))))
