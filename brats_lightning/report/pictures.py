"""Draw a label map over three planes of a case's scans."""

import colorsys
from collections.abc import Collection, Mapping

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from brats_lightning.imaging.planes import PLANES, Planes
from brats_lightning.presets.tasks import CLASS_COLOURS
from brats_lightning.task import IGNORE, Task

PICTURE_SIZE = 256
_FILL_OPACITY = 0.25
_PALETTE = ("#00e0e0", "#ff9000", "#b080ff", "#ff60a0", "#a0ff60", "#4070ff", "#ffe0a0", "#00a070")


def get_class_colours(task: Task) -> dict[str, str]:
    colours = {}
    for index, name in enumerate(name for name in task.classes if name not in CLASS_COLOURS):
        # Steps of the golden ratio keep any number of further hues apart.
        channels = colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 255)
        colours[name] = _PALETTE[index] if index < len(_PALETTE) else "#" + bytes(map(int, channels)).hex()
    return {name: (CLASS_COLOURS | colours)[name] for name in task.classes}


def select_modalities(task: Task, available: Collection[str]) -> dict[str, set[str]]:
    """The modalities to display, and the classes to draw on each.

    The task's last available modality has every class. One that regions require has the classes of those regions.
    """
    required: dict[str, set[str]] = {}
    for region in task.regions:
        if region.modality and region.modality in available:
            required.setdefault(region.modality, set()).update(region.classes)
    last = ([name for name in task.modalities if name in available] or list(available))[-1]
    return {last: set(task.classes)} | {name: classes for name, classes in required.items() if name != last}


class CaseRenderer:
    """Renders the `PLANES` in which `focus_labels` has the largest area, all at one scale. Arrays are canonical."""

    def __init__(
        self, scans: Mapping[str, np.ndarray], focus_labels: np.ndarray, task: Task, spacing_mm: tuple[float, ...]
    ) -> None:
        self.task, self.modalities = task, select_modalities(task, scans)
        focus = (focus_labels != 0) & (focus_labels != IGNORE)
        self._planes = Planes(_compute_foreground(scans[next(iter(self.modalities))]) | focus, focus, spacing_mm)
        scale = PICTURE_SIZE / np.max(self._planes.sizes_mm)
        self._sizes = [(max(round(w * scale), 1), max(round(h * scale), 1)) for w, h in self._planes.sizes_mm]
        self._greys = {name: self._planes.render_scan(scans[name]) for name in self.modalities}

    def render_planes(self, modality: str, labels: np.ndarray | None = None) -> list[Image.Image]:
        """An RGB picture of each plane, with orientation letters."""
        pictures = [
            Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR).convert("RGB")
            for grey, size in zip(self._greys[modality], self._sizes, strict=True)
        ]
        if labels is not None:
            colours = get_class_colours(self.task)
            label_colours = {self.task.get_label(name): colours[name] for name in self.modalities[modality]}
            for picture, plane in zip(pictures, self._planes.extract(labels), strict=True):
                _draw_labels(picture, plane, label_colours)
        for picture, letters in zip(pictures, PLANES.values(), strict=True):
            width, height = picture.size
            positions = (7, height / 2), (width - 7, height / 2), (width / 2, 8), (width / 2, height - 8)
            for letter, position in zip(letters, positions, strict=True):
                draw_text(picture, position, letter, "mm")
        return pictures


def draw_text(picture: Image.Image, position: tuple[float, float], text: str, anchor: str) -> None:
    font = ImageFont.load_default(13)  # Not cached, because a FreeType face is not thread-safe.
    ImageDraw.Draw(picture).text(position, text, "white", font, anchor, stroke_width=1, stroke_fill="black")


def _compute_foreground(scan: np.ndarray) -> np.ndarray:
    if scan.dtype != np.float16:
        return (scan != 0) if scan.any() else np.ones(scan.shape, bool)
    # Comparing float16 is slow. The mask drops the sign bit, because a background of z-scores holds -0.0.
    foreground = (scan.view(np.uint16) & 0x7FFF) != 0
    return foreground if foreground.any() else ~foreground


def _draw_labels(picture: Image.Image, plane: np.ndarray, colours: Mapping[int, str]) -> None:
    """An opaque outline and a translucent fill, so that the tissue stays visible."""
    labels = np.asarray(Image.fromarray(plane.astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST))
    padded = np.pad(labels, 1)
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    is_border = np.any([neighbour != labels for neighbour in neighbours], axis=0)
    opacity = np.where(is_border, 255, round(255 * _FILL_OPACITY)).astype(np.uint8)
    for label in colours.keys() & np.unique(labels).tolist():
        picture.paste(ImageColor.getrgb(colours[label]), mask=Image.fromarray(opacity * (labels == label)))
