"""Clean-up, confidence, thick slices and missing modalities, on the test patients of a method's folds.

`python -m benchmarks.robustness RUN ...`
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from jsonargparse import auto_cli
from scipy import stats

from brats_lightning import DataSource, Segmenter
from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.case import Case, Scan
from brats_lightning.datasets.labels import read_labels
from brats_lightning.datasets.splits import read_split
from brats_lightning.datasets.volume import read_case
from brats_lightning.imaging.components import label_components
from brats_lightning.imaging.nifti import read_3d_image
from brats_lightning.inference.prediction import Prediction
from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import get_rules
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime.allocator import configure_allocator

SLICE_THICKNESS, MIN_LESION_MM3 = 5, 250


def write_thick_slices(case: Case, directory: Path) -> Case:
    """Scans averaged over slabs, and the labels of each slab's middle slice."""

    def write_file(path: Path) -> Path:
        voxels, grid = read_3d_image(path)
        slabs = voxels[..., : voxels.shape[2] // SLICE_THICKNESS * SLICE_THICKNESS]
        slabs = slabs.reshape(*voxels.shape[:2], -1, SLICE_THICKNESS)
        thick = slabs[..., SLICE_THICKNESS // 2] if path == case.label else slabs.mean(axis=3).astype(voxels.dtype)
        transform = nib.affines.from_matvec(np.diag([1, 1, SLICE_THICKNESS]), [0, 0, SLICE_THICKNESS // 2])
        nib.save(nib.Nifti1Image(thick, grid.affine @ transform), output := directory / path.stem)
        return output

    scans = {modality: Scan(write_file(scan.path)) for modality, scan in case.scans.items()}
    return replace(case, scans=scans, label=write_file(case.label))


def score(prediction: Prediction) -> list[list[float]]:
    """Dice and lesion-wise Dice of each region."""
    case = prediction.metadata.case
    target, grid = read_labels(case.label, case.edition)
    labels, rules = prediction.to_file_array(prediction.cleaned.labels), get_rules("GLI", 2023)
    rows = score_case(case.id, labels, target, grid.spacing, prediction.task, rules)
    return [[row["dice"], row["lesion_dice"]] for row in rows]


def find_deleted_lesions(prediction: Prediction) -> list[tuple[str, int]]:
    """True lesions of which the network found more than half, and of which clean-up leaves less than a quarter."""
    task, deleted = prediction.task, []
    for region in task.regions:
        lesions = label_components(task.compute_mask(prediction.volume.labels, region))[0]
        sizes = np.bincount(lesions[lesions > 0], minlength=1)
        before, after = (
            np.bincount(lesions[task.compute_mask(labels, region)], minlength=len(sizes))
            for labels in (prediction.raw_labels, prediction.cleaned.labels)
        )
        is_deleted = (sizes > MIN_LESION_MM3) & (before > sizes / 2) & (after < sizes / 4)
        deleted += [(region.name, int(size)) for size in sizes[is_deleted]]
    return deleted


def main(runs: list[Path], thick_slices: bool = True, missing_modalities: bool = True) -> None:
    """Print a row for each kind of input. `runs` are the folds of one method, on 1 mm cases."""
    configure_allocator()
    scores, confidences, deleted = defaultdict(list), [], []
    for run in map(RunDirectory, runs):
        segmenter, subset_of = Segmenter(run.best, input_checks=False), read_split(run.split)
        cases = [c for c in segmenter.find_cases(run.resolve_data_source(DataSource())) if subset_of[c.id] == "test"]
        volume_format = segmenter.get_volume_format(cases)
        for case in cases:
            volume = Cache().read_volume(case, volume_format)
            prediction = segmenter.predict(volume)
            scores["without clean-up"].append(score(replace(prediction, postprocessing=None)))
            scores["complete"].append(score(prediction))
            confidences.append(prediction.compute_confidence())
            deleted += find_deleted_lesions(prediction)
            with tempfile.TemporaryDirectory() as directory:
                if thick_slices:
                    thick_volume = read_case(write_thick_slices(case, Path(directory)), volume_format)
                    scores[f"{SLICE_THICKNESS} mm slices"].append(score(segmenter.predict(thick_volume)))
            for channel, modality in enumerate(volume_format.modalities if missing_modalities else ()):
                image = volume.image.copy()
                image[..., channel] = 0  # This is how a missing scan is read.
                scores[f"without {modality}"].append(score(segmenter.predict(replace(volume, image=image))))
    print(f"| Input, {len(confidences)} cases | Dice | {' | '.join(segmenter.task.region_names)} | Lesion-wise |")
    for name, values in scores.items():
        dice, lesion_dice = np.mean(values, axis=0).T
        print(f"| {name} | " + " | ".join(f"{value:.3f}" for value in (dice.mean(), *dice, lesion_dice.mean())) + " |")
    correlation = stats.spearmanr(confidences, np.mean(scores["complete"], axis=1)[:, 0]).statistic
    print(f"Deleted lesions above {MIN_LESION_MM3} mm3: {deleted}\nSpearman, confidence and Dice: {correlation:.2f}")


if __name__ == "__main__":
    auto_cli(main)
