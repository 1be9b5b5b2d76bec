"""Read and write NIfTI files. nibabel parses the header; ISA-L inflates the voxels, several times faster than zlib."""

import math
import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from brats_lightning.imaging.grid import Grid, get_shared_grid
from brats_lightning.utils.errors import DataError
from brats_lightning.utils.files import write_file

MAX_VOXELS = 2**28
_BLOCK_SIZE = 2**18
_MIN_SPACING_MM, _MAX_SPACING_MM = 0.02, 50
_MM_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}  # NIfTI's codes for metres and micrometres.
_READ_ERRORS: Any = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    ImageFileError,
    HeaderDataError,
    zlib.error,
    isal_zlib.error,
)


def open_image(path: Path) -> Any:
    """The nibabel image, with only its header read."""
    try:
        if not path.stat().st_size:
            raise DataError(path, "is empty.")
        image = nib.load(path)
    except FileNotFoundError:
        raise DataError(path, "is a link to nothing." if path.is_symlink() else "does not exist.") from None
    except _READ_ERRORS as error:
        raise DataError(path, f"is not a readable NIfTI file ({error}).") from None
    if not isinstance(image, nib.Nifti1Image):
        raise DataError(path, "is not a NIfTI file.")
    if len(image.shape) < 3 or min(image.shape) < 1:
        raise DataError(path, f"has the shape {image.shape}, which is not a volume.")
    if math.prod(map(int, image.shape)) > MAX_VOXELS:
        raise DataError(path, f"declares the shape {image.shape}, more than the limit of {MAX_VOXELS:,} voxels.")
    if image.get_data_dtype().kind not in "iuf":
        raise DataError(path, f"holds values of type {image.get_data_dtype()}, not real numbers.")
    return image


def read_image(path: Path) -> tuple[np.ndarray, Grid]:
    """The voxels as (x, y, z, channel), in the file's own type unless it scales them, and their grid."""
    image = open_image(path)
    stored = image.dataobj
    try:
        grid = get_shared_grid(image.shape[:3], _get_affine_in_mm(image))
    except ValueError as error:
        raise DataError(path, str(error)) from None
    voxels = np.empty(math.prod(image.shape), stored.dtype)
    buffer = voxels.view(np.uint8).data
    try:
        with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            stream.seek(stored.offset)
            # By blocks, which stay in the processor's cache between inflating and copying.
            offsets = range(0, len(buffer), _BLOCK_SIZE)
            size = sum(stream.readinto(buffer[offset : offset + _BLOCK_SIZE]) for offset in offsets)
            if size < len(buffer):
                raise EOFError(f"it has {size:,} of {len(buffer):,} bytes")
            stream.read(_BLOCK_SIZE)  # Reaching the end verifies gzip's checksum.
    except _READ_ERRORS as error:
        raise DataError(path, f"is truncated or damaged ({error}).") from None
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    if (stored.slope, stored.inter) != (1, 0):
        voxels = voxels * np.float32(stored.slope) + np.float32(stored.inter)
    return voxels.reshape((*grid.shape, -1), order="F"), grid


def read_3d_image(path: Path) -> tuple[np.ndarray, Grid]:
    """A file that must hold a single volume, as (x, y, z)."""
    voxels, grid = read_image(path)
    if voxels.shape[3] != 1:
        raise DataError(path, f"holds {voxels.shape[3]} volumes, where one is expected.")
    return voxels[..., 0], grid


def create_image_like(voxels: np.ndarray, reference: Path) -> nib.Nifti1Image:
    """An image with exactly the qform and sform of `reference`, and none of its free text."""
    source = open_image(reference)
    header = type(source.header)()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    for name in ("qform_code", "sform_code", "xyzt_units"):
        header[name] = source.header[name]
    for name in ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"):
        header[name] = source.header[name]
    for name in ("srow_x", "srow_y", "srow_z"):
        header[name] = source.header[name]
    header["pixdim"][:4] = source.header["pixdim"][:4]
    return type(source)(voxels, source.affine, header)


def write_image(path: Path, image: nib.Nifti1Image) -> None:
    content = image.to_bytes()
    write_file(path, igzip.compress(content, compresslevel=1, mtime=0) if path.suffix == ".gz" else content)


def _get_affine_in_mm(image: nib.Nifti1Image) -> np.ndarray:
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    # Some writers declare metres, but store millimetres.
    for scale in (_MM_BY_UNIT_CODE.get(int(image.header["xyzt_units"]) & 7, 1), 1):
        if scale * spacing.min() >= _MIN_SPACING_MM and scale * spacing.max() <= _MAX_SPACING_MM:
            return np.diag([scale, scale, scale, 1]) @ image.affine
    raise ValueError(
        f"has the voxel size {spacing.tolist()}, but each side must be from {_MIN_SPACING_MM} to {_MAX_SPACING_MM} mm. "
        "Check its affine and xyzt_units."
    )
