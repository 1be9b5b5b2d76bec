import re
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image, ImageColor

from brats_lightning.imaging.grid import Grid
from brats_lightning.presets.tasks import CLASS_COLOURS, GLIOMA
from brats_lightning.report.pictures import PICTURE_SIZE, get_class_colours
from brats_lightning.report.previews import is_review_page, write_preview, write_review_page
from brats_lightning.task import Task
from tests.report.helpers import MARKUP, Page


def render_tiles(path, labels, modalities=GLIOMA.modalities, task=GLIOMA, spacing_mm=(1, 1, 1)):
    """The preview as (modality, plane, y, x, channel)."""
    image = np.random.default_rng(0).normal(size=(*labels.shape, len(modalities))).astype(np.float16)
    write_preview(path, {name: image[..., index] for index, name in enumerate(modalities)}, labels, task, spacing_mm)
    return np.asarray(Image.open(path)).reshape(-1, PICTURE_SIZE, 3, PICTURE_SIZE, 3).swapaxes(1, 2)


def find_colour(tile, colour):
    return np.argwhere((tile == ImageColor.getrgb(colour)).all(axis=-1))


def test_planes_are_radiological_and_to_scale(tmp_path):
    grid, labels = Grid((40, 40, 10), np.diag([1.0, 1, 4, 1])), np.zeros((40, 40, 10), np.uint8)
    labels[28:36, 28:36, 7:9] = GLIOMA.get_label("enhancing")  # An 8 mm cube, right, anterior and superior.
    tiles = render_tiles(tmp_path / "a.png", grid.to_canonical(labels), spacing_mm=grid.canonical_spacing)
    for tile in tiles[0]:  # Right or anterior is on the left, and anterior or superior on top.
        pixels = find_colour(tile, CLASS_COLOURS["enhancing"]) * 40 / PICTURE_SIZE
        assert [*pixels.min(axis=0), *pixels.max(axis=0)] == pytest.approx([4, 4, 12, 12], abs=0.3)


def test_a_required_modality_shows_the_classes_of_its_regions(tmp_path):
    labels = np.zeros((20, 20, 20), np.uint8)
    labels[4:16, 4:16, 4:16], labels[4:16, 8:12, 8:12] = GLIOMA.get_label("oedema"), GLIOMA.get_label("enhancing")
    axial_tiles = render_tiles(tmp_path / "a.png", labels)[:, 0]
    classes = [[name for name in GLIOMA.classes if len(find_colour(tile, CLASS_COLOURS[name]))] for tile in axial_tiles]
    assert classes == [["oedema", "enhancing"], ["enhancing"]]


def test_an_empty_mask_on_missing_modalities_shows_the_scan(tmp_path):
    (tiles,) = render_tiles(tmp_path / "a.png", np.zeros((20, 20, 20), np.uint8), ["t1", "t2"])
    assert (tiles == tiles[..., :1]).all()
    assert tiles.mean() > 50


def test_any_tasks_classes_get_distinct_colours(tmp_path):
    task = Task.from_dict({"modalities": ["ct"], "classes": [f"organ{index}" for index in range(30)]})
    colours = get_class_colours(task)
    assert len(set(colours.values())) == 30
    tiles = render_tiles(tmp_path / "a.png", np.pad(np.full((4, 4, 4), 30, np.uint8), 4), ["ct"], task)
    assert len(find_colour(tiles[0, 0], colours["organ29"]))


def test_refused_cases_come_first_and_then_the_least_confident(tmp_path):
    rows = [
        {"case": "case-high", "confidence": 0.9, "wt_ml": 12.3456, "wt_lesions": 2, "wt_change_ml": "1,5"},
        {"case": "case-unmeasured", "confidence": "", "wt_ml": "", "reader": "check again"},
        {"case": "case-refused", "reader": "moved"},
        {"case": "case-low", "confidence": "0.25", "missing_modalities": "t1ce", "input_checks": "off"},
        {"case": "case-zero", "confidence": 0.0},
    ]
    write_review_page(tmp_path / "index.html", rows, GLIOMA, [("case-refused", "has a skull")])
    page = Page(tmp_path / "index.html")
    assert re.findall(r"case-(\w+)", page.text) == ["refused", "zero", "low", "high", "unmeasured"]
    assert page.tables == [[["", "WT"], ["Volume (ml)", "12.35"], ["Lesions", "2"], ["Change (ml)", "+1.50"]]]
    for text in ("has a skull", "check again", "Missing modalities: t1ce", "input checks were off"):
        assert text in page.text


def test_names_stay_text_and_absent_pictures_are_not_linked(tmp_path):
    case = f'{MARKUP} "#?é'
    (tmp_path / "previews").mkdir()
    (tmp_path / "previews" / f"{case}.png").touch()
    rows = [{"case": case, MARKUP: MARKUP, "wt_ml": MARKUP}, {"case": "absent"}]
    write_review_page(tmp_path / "index.html", rows, GLIOMA, [(MARKUP, MARKUP)])
    page = Page(tmp_path / "index.html")
    (image,) = page.get_attributes("img")
    assert re.fullmatch(r"previews/[\w%.-]+", image["src"], re.ASCII)
    assert (unquote(image["src"]), image["loading"]) == (f"previews/{case}.png", "lazy")
    assert page.text.count(MARKUP) == 6


def test_only_a_review_page_is_recognised(tmp_path):
    write_review_page(tmp_path / "index.html", [], GLIOMA, [])
    (tmp_path / "mine.html").write_text("<title>My review</title>")
    assert [is_review_page(tmp_path / name) for name in ("index.html", "mine.html", "absent", "")] == [1, 0, 0, 0]
