"""Three planes through a volume, in radiological orientation."""

import numpy as np

from brats_lightning.imaging.boxes import find_bounding_box

# Each plane's name, and the directions at its left, right, top and bottom.
PLANES = {"axial": "RLAP", "coronal": "RLSI", "sagittal": "APSI"}


class Planes:
    """The `PLANES` in which the mask `focus` is largest, cropped to `scan`'s foreground. Arrays are canonical."""

    def __init__(self, scan: np.ndarray, focus: np.ndarray, spacing_mm: tuple[float, ...]) -> None:
        self._box = find_bounding_box(scan, margin=4)
        focus = focus[self._box] if focus[self._box].any() else scan[self._box] != 0
        self._indices = [int(focus.sum(axis=other_axes).argmax()) for other_axes in ((1, 2), (0, 2), (0, 1))]
        height, depth, width = np.multiply(focus.shape, spacing_mm).tolist()
        self.sizes_mm = [(width, depth), (width, height), (depth, height)]

    def extract(self, array: np.ndarray) -> list[np.ndarray]:
        (slice_index, row, column), crop = self._indices, array[self._box]
        return [crop[slice_index].copy(), crop[::-1, row].copy(), crop[::-1, :, column].copy()]

    def render_scan(self, scan: np.ndarray) -> list[np.ndarray]:
        """The planes in 8-bit grey."""
        planes = self.extract(scan)
        values = np.concatenate([plane[plane != 0] for plane in planes] + [np.zeros(1)])
        darkest, brightest = np.percentile(values, [0, 99.8])
        return [(np.interp(p, [darkest, brightest], [0, 255]) * (p != 0)).astype(np.uint8) for p in planes]
