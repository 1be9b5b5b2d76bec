"""Shared by the workers, some of which run where brats-lightning isn't installed."""

import time
from collections.abc import Iterable
from pathlib import Path

MODALITIES = ("t1", "t1ce", "t2", "flair")


def print_rate(batch_sizes: Iterable[int], seconds: float = 8, warmup_steps: int = 4) -> None:
    """Patches per second, from an infinite iterator of batch sizes."""
    patch_count, start_time = 0, 0.0
    for index, size in enumerate(batch_sizes):
        if index <= warmup_steps:
            start_time = time.perf_counter()
            continue
        patch_count += size
        if time.perf_counter() - start_time > seconds:
            break
    print(patch_count / (time.perf_counter() - start_time))


def find_case_files(root: str) -> list[dict]:
    labels = sorted(Path(root).rglob("*_seg.nii.gz"))
    return [{"image": [str(p).replace("_seg.", f"_{name}.") for name in MODALITIES], "label": str(p)} for p in labels]
