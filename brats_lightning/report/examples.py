"""The best, median and worst cases of a report, in three planes."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.labels import read_labels
from brats_lightning.datasets.volume import check_same_grid, read_scans
from brats_lightning.imaging.planes import PLANES
from brats_lightning.report.methods import Method
from brats_lightning.report.pictures import CaseRenderer, get_class_colours, select_modalities
from brats_lightning.report.score_tables import compute_case_means
from brats_lightning.utils.errors import BratsError


@dataclass
class Example:
    """For each modality, `columns` holds pairs of a caption and a JPEG of each plane."""

    rank: str
    case: str
    class_colours: dict[str, str]
    columns: dict[str, list[tuple[str, dict[str, bytes]]]]


def create_examples(methods: Sequence[Method], cases: Mapping[str, Case]) -> list[Example]:
    """Ranked by the first trained method's mean Dice, among the cases that all have, if there are any."""
    trained = [method for method in methods if method.results[0].run]
    if not trained:
        raise BratsError("Score files hold no masks.")
    dice = dict(zip(trained[0].cases, compute_case_means(trained[0], "dice").tolist(), strict=True))
    shared = set.intersection(*(set(method.cases) for method in trained))
    ranked = sorted(shared or dice, key=lambda case_id: (-dice[case_id], case_id))
    ranks = {ranked[len(ranked) // 2]: "Median", ranked[-1]: "Worst", ranked[0]: "Best"}
    if absent := [name for name in ranks if name not in cases or not (cases[name].label and cases[name].edition)]:
        raise BratsError(f"The scans and labels of {absent[0]} were not found. Give their directory with --data.root.")
    return [_create_example(ranks[name], cases[name], trained) for name in ranked if name in ranks]


def _create_example(rank: str, case: Case, methods: Sequence[Method]) -> Example:
    edition, run = case.edition, methods[0].results[0].run
    assert case.label and edition and run
    task = replace(edition.task, modalities=run.read_task().modalities)
    scans, grid = read_scans(case, list(select_modalities(task, case.scans)))

    def read_canonical_labels(path: Path) -> np.ndarray:
        labels, label_grid = read_labels(path, edition)
        check_same_grid(path, label_grid, case.reference_path, grid)
        return label_grid.to_canonical(labels)

    layers = [("Truth", read_canonical_labels(case.label))]
    for method in methods:
        masks = ((result, path) for result in method.results if (path := result.find_mask(case.id)))
        if first_mask := next(masks, None):
            dice = np.mean([row["dice"] for row in first_mask[0].rows if row["case"] == case.id])
            layers.append((f"{method.name}: Dice {dice:.3f}", read_canonical_labels(first_mask[1])))
    focus = next((labels for _, labels in layers if labels.any()), layers[0][1])
    renderer = CaseRenderer(scans, focus, task, grid.canonical_spacing)
    columns = {
        modality: [
            (caption, dict(zip(PLANES, map(_encode_jpeg, renderer.render_planes(modality, labels)), strict=True)))
            for caption, labels in [(modality, None), *layers]
        ]
        for modality in renderer.modalities
    }
    return Example(rank, case.id, get_class_colours(task), columns)


def _encode_jpeg(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)  # Subsampling would blur the outlines.
    return content.getvalue()
