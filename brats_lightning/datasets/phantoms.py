"""Synthetic cases that resemble BraTS ones: a textured brain with ventricles, and a tumour of irregular layers."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from brats_lightning.datasets.editions import EDITIONS
from brats_lightning.imaging.nifti import write_image
from brats_lightning.presets import phantoms as tissues
from brats_lightning.presets.tasks import GLIOMA
from brats_lightning.task import Task
from brats_lightning.utils.parallel import map_collecting_errors

# Case names in each edition's own pattern. The numbers start at 90000, which no real case has.
_CASE_NAMES = {
    "2021": "BraTS2021_{}",
    "2023": "BraTS-GLI-{}-000",
    "2024": "BraTS-GLI-{}-100",
    "2023-men": "BraTS-MEN-{}-000",
    "men-rt": "BraTS-MEN-RT-{}-1",
    "met": "BraTS-MET-{}-000",
    "2024-ped": "BraTS-PED-{}-000",
    "ssa": "BraTS-SSA-{}-000",
    "goat": "BraTS-GoAT-{}",
}


def create_phantom(
    seed: int, shape: Sequence[int] = (80, 96, 72), task: Task = GLIOMA, has_skull: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """(modality, x, y, z) intensities in int16, and (x, y, z) labels, for a preset's `task`."""
    rng = np.random.default_rng(seed)
    axes = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij", sparse=True)

    def draw_smooth_noise(cell_count: int) -> np.ndarray:
        field = rng.standard_normal((cell_count,) * 3, np.float32)
        for axis, size in enumerate(shape):  # Splines, one axis at a time.
            weights = ndimage.zoom(np.eye(cell_count, dtype=np.float32), (size / cell_count, 1), mode="nearest")
            field = np.moveaxis(np.tensordot(weights, field, (1, axis)), 0, axis)
        return field

    def compute_distance(centre: Sequence[float] | np.ndarray, radii: Sequence[float] | np.ndarray) -> np.ndarray:
        squares = (((axis - offset) / radius) ** 2 for axis, offset, radius in zip(axes, centre, radii, strict=True))
        return np.sqrt(np.asarray(sum(squares)))

    centre_distance = compute_distance((0, 0, 0), rng.uniform(0.72, 0.88, 3))
    brain_distance = centre_distance + 0.03 * draw_smooth_noise(5)
    is_brain = brain_distance < 1
    is_ventricle = np.minimum(*(compute_distance((side, 0, 0.1), (0.08, 0.32, 0.13)) for side in (-0.12, 0.12))) < 1
    tissue = np.where(is_ventricle, 2, draw_smooth_noise(18) + 2 * centre_distance > 1.5)
    image = np.array([tissues.WHITE_MATTER, tissues.GREY_MATTER, tissues.FLUID], np.float32)[tissue]
    if has_skull:
        image[~is_brain], image[brain_distance > 1.08] = tissues.SKULL, tissues.SCALP

    tumour_centre = rng.uniform(-0.36, 0.36, 3)
    depth = compute_distance(tumour_centre, rng.uniform(0.27, 0.42, 3)) + 0.08 * draw_smooth_noise(8)
    masks = {name: depth < (rng.uniform(*r) if r[0] < r[1] else r[0]) for name, r in tissues.TUMOUR_LAYERS.items()}
    for index, name in enumerate(tissues.SEPARATE_CLASSES):
        offset = -0.33 * np.sign(tumour_centre) * np.eye(3)[index]
        masks[name] = compute_distance(tumour_centre + offset, (0.2,) * 3) < 1 if name in task.classes else depth < -9
    labels = np.zeros(shape, np.uint8)
    for name, mask in (dict.fromkeys(task.classes, depth < 0.8) if len(task.classes) == 1 else masks).items():
        if name in task.classes:
            labels[is_brain & mask], image[is_brain & mask] = task.get_label(name), tissues.CLASSES[name]

    image *= 1 + 0.05 * draw_smooth_noise(3)[..., None]
    image += 0.06 * rng.standard_normal(image.shape, np.float32)
    is_foreground = brain_distance < 1.16 if has_skull else is_brain
    image = image.clip(0.01) * rng.uniform(300, 1500, len(tissues.MODALITIES)) * is_foreground[..., None]
    channels = [tissues.MODALITIES.index(modality) for modality in task.modalities]
    return np.moveaxis(image.astype(np.int16), -1, 0)[channels], labels


def write_phantoms(
    directory: Path, count: int, shape: Sequence[int] = (80, 96, 72), first_seed: int = 0, edition: str = "2021"
) -> None:
    """Cases with the names and label values of `edition`."""
    affine, task = np.diag([-1.0, -1.0, 1.0, 1.0]), EDITIONS[edition].task
    values = np.array(EDITIONS[edition].values_by_label, np.uint8)

    def write_phantom(seed: int) -> None:
        case_id = _CASE_NAMES[edition].format(90000 + seed)
        image, labels = create_phantom(seed, shape, task)
        for name, voxels in zip((*task.modalities, "seg"), (*image, values[labels]), strict=True):
            write_image(directory / case_id / f"{case_id}_{name}.nii.gz", nib.Nifti1Image(voxels, affine))

    map_collecting_errors(write_phantom, range(first_seed, first_seed + count), "Making phantoms")
