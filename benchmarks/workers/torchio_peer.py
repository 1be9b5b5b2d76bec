"""A stock `torchio.Queue` on the NIfTI files, and nibabel alone."""

import itertools
import time

import nibabel as nib
import numpy as np
import torch
import torchio as tio

from benchmarks.workers.timing import find_case_files, print_rate


def measure_reading(root: str) -> None:
    cases, start_time = find_case_files(root), time.perf_counter()
    for case in cases:
        for path in (*case["image"], case["label"]):
            np.asanyarray(nib.load(path).dataobj)
    print((time.perf_counter() - start_time) / len(cases) * 1000)


def _compute_brain_mask(image: torch.Tensor) -> torch.Tensor:
    return image != 0


def measure_patch_rate(root: str, mode: str, worker_count: str) -> None:
    """Many patches per case, which favours the queue. Only `equivalent` normalises and samples by label."""
    size, patches_per_case, batch_size = ((128, 128, 1), 64, 32) if mode == "slices" else (128, 8, 2)
    subjects = [
        tio.Subject(image=tio.ScalarImage(c["image"]), label=tio.LabelMap(c["label"])) for c in find_case_files(root)
    ]
    transform, sampler = None, tio.UniformSampler(size)
    if mode == "equivalent":
        transform = tio.ZNormalization(masking_method=_compute_brain_mask)
        sampler = tio.LabelSampler(size, label_probabilities={0: 3, 1: 1, 2: 1, 4: 1})
    queue = tio.Queue(
        tio.SubjectsDataset(subjects, transform),
        patches_per_case,
        patches_per_case,
        sampler,
        num_workers=int(worker_count),
    )
    batches = itertools.chain.from_iterable(itertools.repeat(tio.SubjectsLoader(queue, batch_size=batch_size)))
    print_rate(len(batch["image"][tio.DATA]) for batch in batches)
