"""A file's voxel grid, and its canonical orientation.

*File* arrays are (x, y, z), as stored. *Canonical* arrays are (slice, row, column), running superior, posterior and
left, at the file's voxel size. *Working* arrays are canonical, with the task's isotropic voxel size.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from nibabel import orientations
from numpy.typing import ArrayLike

MAX_EXTENT_MM = 640
_LPS = orientations.axcodes2ornt("LPS")


class Grid:
    def __init__(self, shape: tuple[int, ...], affine: np.ndarray) -> None:
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) < 1e-9:
            raise ValueError("has no usable affine: its voxels have no size or position.")
        self.shape = shape
        self.affine = affine
        self.spacing = tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
        orientation = orientations.io_orientation(affine)
        self._to_lps = orientations.ornt_transform(orientation, _LPS)
        self._from_lps = orientations.ornt_transform(_LPS, orientation)
        axes = np.argsort(self._to_lps[:, 0])[::-1]
        self.canonical_shape = tuple(shape[axis] for axis in axes)
        self.canonical_spacing = tuple(self.spacing[axis] for axis in axes)
        if (extent_mm := max(self.get_working_shape(1))) > MAX_EXTENT_MM:
            raise ValueError(f"declares a side of {extent_mm:,} mm; the limit is {MAX_EXTENT_MM} mm.")

    def get_working_shape(self, voxel_size_mm: float) -> tuple[int, ...]:
        return tuple(
            size if abs(mm / voxel_size_mm - 1) < 0.01 else max(round(size * mm / voxel_size_mm), 1)
            for size, mm in zip(self.canonical_shape, self.canonical_spacing, strict=True)
        )

    @property
    def voxel_mm3(self) -> float:
        return float(np.prod(self.spacing))

    def to_canonical(self, array: np.ndarray) -> np.ndarray:
        """A view of a file array. Axes after the third stay as they are."""
        return orientations.apply_orientation(array, self._to_lps).swapaxes(0, 2)

    def from_canonical(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `to_canonical`."""
        return orientations.apply_orientation(array.swapaxes(0, 2), self._from_lps)

    def coincides(self, other: Grid) -> bool:
        """Whether both have the same voxels in the same places, to a tenth of a voxel, in whatever order."""
        if self is other:
            return True
        if self.canonical_shape != other.canonical_shape:
            return False
        return bool(np.abs(self._compute_corners() - other._compute_corners()).max() <= 0.1 * min(self.spacing))

    def _compute_corners(self) -> np.ndarray:
        affine = self.affine @ orientations.inv_ornt_aff(self._to_lps, self.shape)
        corners = np.array(list(itertools.product(*[(0, size) for size in self.canonical_shape[::-1]])))
        return corners @ affine[:3, :3].T + affine[:3, 3]

    def describe_spacing(self) -> str:
        return "x".join(f"{mm:.3g}" for mm in self.spacing)

    def describe(self, with_origin: bool = False) -> str:
        axis_codes = "".join(orientations.aff2axcodes(self.affine))
        text = f"{'x'.join(map(str, self.shape))} at {self.describe_spacing()} mm, {axis_codes}"
        return f"{text}, origin ({', '.join(f'{mm + 0:.1f}' for mm in self.affine[:3, 3])})" if with_origin else text


def get_shared_grid(shape: Sequence[int], affine: ArrayLike) -> Grid:
    """Most files of a dataset have one grid, and computing its orientation takes as long as opening a file."""
    return _create_grid(tuple(map(int, shape)), np.asarray(affine, float).tobytes())


@lru_cache(maxsize=64)
def _create_grid(shape: tuple[int, ...], affine: bytes) -> Grid:
    return Grid(shape, np.frombuffer(affine).reshape(4, 4))
