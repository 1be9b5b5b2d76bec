"""CPU benchmarks that compare with a peer."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.harness import BRATS, REPO, Harness, Measurement, Row, build_worker_command, format_comparison
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.imaging.nifti import write_image
from brats_lightning.metrics.score_file import read_scores
from brats_lightning.metrics.summary import compute_mean_dice
from brats_lightning.presets.tasks import GLIOMA

CORE_COUNT = os.cpu_count()


def _write_renumbered_labels(source: Path, target: Path, noise_voxel_count: int = 0) -> None:
    """nnU-Net and BraTS_evaluation need enhancing tumour to be 3."""
    image = nib.load(source)
    labels = np.minimum(np.asarray(image.dataobj), 3).astype(np.uint8)
    positions = np.random.default_rng(0).uniform(0.2, 0.8, (noise_voxel_count, 3)) * labels.shape
    labels[tuple(positions.astype(int).T)] = 3
    target.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(labels, image.affine), target)


def _write_nnunet_dataset(harness: Harness, copy_count: int) -> Path:
    """The cases in nnU-Net's layout, which both sides then read. Converting them is not timed."""
    directory = harness.work_directory / "nnunet" / "raw" / f"Dataset{copy_count:03}_BraTS"
    if (directory / "dataset.json").exists():
        return directory
    cases = discover_cases([harness.cases_directory]).cases
    (directory / "imagesTr").mkdir(parents=True, exist_ok=True)
    for case in cases:
        _write_renumbered_labels(case.label, directory / "labelsTr" / f"{case.id}-0.nii.gz")
        for copy_index in range(copy_count):
            if copy_index:
                shutil.copy(
                    directory / "labelsTr" / f"{case.id}-0.nii.gz",
                    directory / "labelsTr" / f"{case.id}-{copy_index}.nii.gz",
                )
            for channel, modality in enumerate(GLIOMA.modalities):
                shutil.copyfile(
                    case.scans[modality].path, directory / "imagesTr" / f"{case.id}-{copy_index}_{channel:04}.nii.gz"
                )
    description = {
        "channel_names": dict(enumerate(GLIOMA.modalities)),
        "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": [3]},
        "regions_class_order": [2, 1, 3],
        "numTraining": len(cases) * copy_count,
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


def _build_preprocess_command(harness: Harness, copy_count: int) -> list[object]:
    """One configuration, because `brats prepare` builds one cache, and one process per core."""
    options = ["-d", copy_count, "-c", "3d_fullres", "-np", CORE_COUNT, "-npfp", CORE_COUNT, "--clean"]
    return [
        *build_worker_command("nnunet_commands", "plan_and_preprocess", python=harness.find_peer_python("nnunet")),
        *options,
    ]


def preprocess_for_nnunet(harness: Harness) -> Path:
    directory = harness.work_directory / "nnunet" / "preprocessed" / _write_nnunet_dataset(harness, 1).name
    if not (directory / "gt_segmentations").exists():
        harness.run_command(_build_preprocess_command(harness, 1))
    return directory


def measure_prepare(harness: Harness) -> Iterator[Row]:
    for copy_count in (1, 4):
        raw, repeats = _write_nnunet_dataset(harness, copy_count), None if copy_count == 1 else 1
        command = [*BRATS, "prepare", raw, "--cache_dir", harness.work_directory / "cold"]
        measurement = harness.measure_command(command, setup=lambda: harness.clear_directory("cold"), repeats=repeats)
        harness.clear_directory("cold")
        peer = harness.measure_command(_build_preprocess_command(harness, copy_count), repeats=repeats)
        yield from format_comparison(
            f"`brats prepare`, {19 * copy_count} cases", measurement, {"`nnUNetv2_plan_and_preprocess`": peer}
        )
    harness.clear_directory("nnunet/preprocessed/Dataset004_BraTS")


def measure_caching(harness: Harness) -> Iterator[Row]:
    measurement = harness.measure_command(
        build_worker_command("brats", "measure_caching", harness.cases_directory, harness.work_directory / "cold"),
        "ms",
        lambda: harness.clear_directory("cold"),
    )
    peer = harness.measure_command(
        build_worker_command("torchio_peer", "measure_reading", harness.cases_directory), "ms"
    )
    yield from format_comparison("Caching a case, one thread", measurement, {"nibabel, only reading it": peer})


def _measure_brats_rate(harness: Harness, mode: str) -> Measurement:
    return harness.measure_command(
        build_worker_command("brats", "measure_patch_rate", harness.cases_directory, mode), "patches/s"
    )


def _measure_peer_rate(harness: Harness, module: str, *args: object, **options: object) -> Measurement:
    """The peer's rate at its best worker count."""
    commands = [
        build_worker_command(module, "measure_patch_rate", *args, worker_count, **options)
        for worker_count in (0, CORE_COUNT)
    ]
    return max((harness.measure_command(command, "patches/s") for command in commands), key=lambda rate: rate.value)


def measure_loading(harness: Harness) -> Iterator[Row]:
    python = harness.find_peer_python("nnunet")
    for mode, workload in (("plain", "128³ patches"), ("augmented", "128³ patches, augmented")):
        measurement = _measure_brats_rate(harness, mode)
        peers = {
            "MONAI `CacheDataset`": _measure_peer_rate(harness, "monai_peer", harness.cases_directory, mode),
            "nnU-Net's loader": _measure_peer_rate(
                harness, "nnunet_peer", preprocess_for_nnunet(harness), mode, python=python
            ),
        }
        yield from format_comparison(workload, measurement, peers)


def measure_queue(harness: Harness) -> Iterator[Row]:
    modes = {"z-scored, sampled by label": "equivalent", "raw, uniform": "plain"}
    peers = {
        f"Stock `torchio.Queue`, {name}": _measure_peer_rate(harness, "torchio_peer", harness.cases_directory, mode)
        for name, mode in modes.items()
    }
    yield from format_comparison("128³ patches", _measure_brats_rate(harness, "plain"), peers)


def measure_slices(harness: Harness) -> Iterator[Row]:
    peer = _measure_peer_rate(harness, "torchio_peer", harness.cases_directory, "slices")
    yield from format_comparison(
        "128² slices", _measure_brats_rate(harness, "slices"), {"Stock `torchio.Queue`, raw, uniform": peer}
    )


def _compare_scoring(harness: Harness, workload: str, directory: Path, peer_config: str, *options: object) -> list[Row]:
    predicted, truth, summary = directory / "predicted", directory / "truth", directory / "summary.json"
    measurement = harness.measure_command([*BRATS, "evaluate", predicted, truth, *options])
    paths = ["--ref_path", truth, "--pred_path", predicted, "--summary_json", summary]
    peer = harness.measure_command(
        [harness.install_peer("evaluation") / "brats-evaluate", "--config", peer_config, *paths], repeats=1
    )
    case_scores, pair_count = json.loads(summary.read_text())["metrics"], len(list(truth.iterdir()))
    assert len(case_scores) == pair_count and not any("error" in case for case in case_scores)
    return format_comparison(f"`brats evaluate`, {pair_count} {workload}", measurement, {"`brats-evaluate`": peer})


def measure_evaluate(harness: Harness) -> Iterator[Row]:
    if harness.data_directory:
        parts = (sorted((harness.data_directory / "pairs" / part).iterdir()) for part in ("predicted", "truth"))
        pairs = list(zip(*parts, strict=True))
    else:
        pairs = list(itertools.pairwise(case.label for case in discover_cases([harness.cases_directory]).cases))
    for workload, speck_count, pair_count in (("pairs", 0, 10), ("pairs with 3,000 isolated voxels", 3000, 3)):
        directory = harness.clear_directory("pairs")
        for index, (predicted, truth) in enumerate(pairs[:pair_count]):
            name = f"BraTS-GLI-{index:05}-000.nii.gz"
            _write_renumbered_labels(predicted, directory / "predicted" / name, speck_count)
            _write_renumbered_labels(truth, directory / "truth" / name)
        yield from _compare_scoring(harness, workload, directory, "GoAT", "--predicted_edition", 2023)

    directory = harness.clear_directory("pairs")
    for case in discover_cases([harness.create_phantoms(5, (182, 218, 182), edition="2024")]).cases:
        image = nib.load(case.label)
        for part, shift in (("truth", 0), ("predicted", 2)):
            labels = np.roll(np.asarray(image.dataobj), shift, axis=(0, 1, 2))
            write_image(directory / part / f"{case.id}.nii.gz", nib.Nifti1Image(labels, image.affine))
    yield from _compare_scoring(harness, "six-region phantom pairs", directory, "gli", "--rules", 2026)


def _build_fit_command(harness: Harness, config: str, *options: object) -> list[object]:
    path = REPO / "configs" / "cpu" / f"{config}.yaml"
    return [
        *BRATS,
        "fit",
        "--config",
        path,
        "--data.root",
        harness.cases_directory,
        "--run_dir",
        harness.work_directory / "run",
        *options,
    ]


def measure_predict(harness: Harness) -> Iterator[Row]:
    harness.clear_directory("run")
    harness.run_command(_build_fit_command(harness, "fast", "--trainer.max_steps", 300, "--model.cleanup", "false"))
    checkpoint, masks = harness.work_directory / "run" / "checkpoints" / "best.ckpt", harness.work_directory / "masks"
    scores = harness.work_directory / "predicted.csv"

    def measure_and_score(command: list[object], repeats: int | None = None) -> tuple[Measurement, str]:
        timing = harness.measure_command(command, setup=lambda: harness.clear_directory("masks"), repeats=repeats)
        harness.run_command([*BRATS, "evaluate", masks, harness.cases_directory, "--output", scores])
        return timing, f"Dice {compute_mean_dice(read_scores(scores)):.3f}"

    predict = [*BRATS, "predict", "--ckpt_path", checkpoint, "--output", masks, "--data.root"]
    measurement, dice = measure_and_score([*predict, harness.cases_directory])
    for window in (128, 256):
        peer, peer_dice = measure_and_score(
            [*build_worker_command("monai_peer", "predict_cases", checkpoint, harness.cases_directory, masks, window)],
            repeats=1,
        )
        yield from format_comparison(
            f"`brats predict`, 19 cases ({dice})",
            measurement,
            {f"MONAI, windows of {window} ({peer_dice})": peer},
        )

    case, inputs = discover_cases([harness.cases_directory]).cases[0], harness.clear_directory("one")
    inputs.mkdir()
    for channel, modality in enumerate(GLIOMA.modalities):
        shutil.copyfile(case.scans[modality].path, inputs / f"case_{channel:04}.nii.gz")
    model, bin_directory = harness.clear_directory("nnunet/model"), harness.install_peer("nnunet")
    harness.run_command(
        build_worker_command(
            "nnunet_peer",
            "write_untrained_model",
            preprocess_for_nnunet(harness),
            model,
            python=bin_directory / "python",
        )
    )
    options = ["-i", inputs, "-o", masks, "-m", model, "-f", 0, "-device", "cpu", "--disable_tta", "-npp", 1, "-nps", 1]
    measurement = harness.measure_command(
        [*predict, case.files[0].parent], setup=lambda: harness.clear_directory("masks")
    )
    peer = harness.measure_command(
        [bin_directory / "nnUNetv2_predict_from_modelfolder", *options],
        setup=lambda: harness.clear_directory("masks"),
        repeats=1,
    )
    yield from format_comparison("`brats predict`, one case", measurement, {"nnU-Net's own network, no flips": peer})


def measure_fit(harness: Harness) -> Iterator[Row]:
    for config, steps in (("unet3d", 25), ("unet2d", 40), ("fast", 100)):
        command = build_worker_command(
            "brats",
            "measure_fit_and_bare_loop",
            REPO / "configs/cpu" / f"{config}.yaml",
            harness.cases_directory,
            harness.clear_directory("run"),
            steps,
        )
        _, peak, output = harness.run_command(command)
        measurement, bare = (Measurement(float(rate), "patches/s", peak) for rate in output.split()[-2:])
        yield from format_comparison(
            f"`brats fit`, `cpu/{config}.yaml`", measurement, {"A bare loop on one batch": bare}
        )


def measure_startup(harness: Harness) -> Iterator[Row]:
    yield from format_comparison("`brats --help`", harness.measure_command([*BRATS, "--help"]), {})
    case = discover_cases([harness.cases_directory]).cases[0].files[0].parent
    yield from format_comparison("`brats check`, one case", harness.measure_command([*BRATS, "check", case]), {})


GROUPS = {
    "prepare": measure_prepare,
    "caching": measure_caching,
    "loading": measure_loading,
    "queue": measure_queue,
    "slices": measure_slices,
    "evaluate": measure_evaluate,
    "predict": measure_predict,
    "fit": measure_fit,
    "start": measure_startup,
}
