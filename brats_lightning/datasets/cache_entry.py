"""A cached case: one memory-mappable `.npy` record of its arrays and its metadata."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.volume import CaseMetadata, Intensities, Volume, VolumeFormat
from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.imaging.components import label_components
from brats_lightning.imaging.grid import get_shared_grid
from brats_lightning.task import IGNORE
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import atomic_write

_POINTS_PER_CLASS = 512
_ARRAY_NAMES = ("image", "labels", "points")
_PLAIN_FIELDS = ("region_voxel_counts", "statistics", "fingerprint", "signature")


@dataclass
class CacheEntry:
    """It holds no open file, so any number of entries cost no memory.

    Attributes:
        label_table: Converts the labels to the training task's, if that is not the edition's.
    """

    path: Path
    metadata: CaseMetadata
    layout: np.dtype
    offset: int
    inode: int
    label_table: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout["labels"].shape

    def read_volume(self) -> Volume:
        record = self._map_record()
        labels = record["labels"] if self.label_table is None else self.label_table.take(record["labels"])
        return Volume(self.metadata, record["image"], labels)

    def read_foreground_points(self) -> np.ndarray:
        """(n, 3) positions in the volume, as many from each class that it has."""
        return self._map_record()["points"]

    def _map_record(self) -> np.ndarray:
        try:
            if self.path.stat().st_ino != self.inode:  # Another job has rebuilt the entry.
                current = open_entry(self.path, self.metadata.case, self.metadata.format, None, verify=False)
                if not current or (current.shape, current.metadata.intensities) != (
                    self.shape,
                    self.metadata.intensities,
                ):
                    raise ValueError
                self.layout, self.offset, self.inode = current.layout, current.offset, current.inode
            return np.asarray(np.memmap(self.path, self.layout, "r", self.offset, ()))
        except FileNotFoundError, ValueError:
            raise BratsError(
                f"The cache entry {self.path} was removed or changed while in use. Run the command again."
            ) from None


def write_entry(path: Path, volume: Volume, sources: list[Any]) -> None:
    assert volume.labels is not None
    metadata, arrays = volume.metadata, [volume.image, volume.labels, _draw_foreground_points(volume.labels)]
    write_time = int(time.time()) - 2
    fields = {
        "sources": sources,
        "write_time": write_time,
        "shape": metadata.grid.shape,
        "affine": metadata.grid.affine.tolist(),
        **{name: getattr(metadata, name) for name in ("origin", "intensities", *_PLAIN_FIELDS)},
    }
    footer = json.dumps([fields, _compute_checksum(arrays, fields)]).encode()
    columns = [(name, array.dtype.str, array.shape) for name, array in zip(_ARRAY_NAMES, arrays, strict=True)]
    header = {"descr": [*columns, ("metadata", f"S{len(footer)}")], "fortran_order": False, "shape": ()}
    with atomic_write(path) as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for array in arrays:
            stream.write(array.reshape(-1).view(np.uint8).data)
        stream.write(footer)
        stream.flush()
        os.utime(stream.name, (time.time(), write_time))


def open_entry(
    path: Path, case: Case, volume_format: VolumeFormat, sources: list[Any] | None, verify: bool
) -> CacheEntry | None:
    """The entry at `path`, or None if it is missing, damaged, or not made from `sources`.

    Checksums of a whole dataset take minutes, so without `verify` only a file modified since its writing gets one.
    """
    try:
        status, record = path.stat(), np.load(path, mmap_mode="r")
        fields, checksum = json.loads(record["metadata"].item())
        if sources is not None and fields["sources"] != sources:
            return None
        is_modified = int(status.st_mtime) != fields["write_time"]
        if (verify or is_modified) and _compute_checksum([record[name] for name in _ARRAY_NAMES], fields) != checksum:
            return None
        grid = get_shared_grid(fields["shape"], fields["affine"])
        intensities = [Intensities(*values) for values in fields["intensities"]]
        plain_fields = {name: fields[name] for name in _PLAIN_FIELDS}
        metadata = CaseMetadata(case, volume_format, grid, tuple(fields["origin"]), intensities, **plain_fields)
    except Exception:  # Damage can make NumPy's header parser raise anything, and the remedy is always to rebuild.
        return None
    return CacheEntry(path, metadata, record.dtype, record.offset, status.st_ino)


def read_source_paths(path: Path) -> list[Path] | None:
    """The files that an entry was made from. None if it is damaged or of an earlier version."""
    try:
        return [Path(source[0]) for source in json.loads(np.load(path, mmap_mode="r")["metadata"].item())[0]["sources"]]
    except Exception:
        return None


def _compute_checksum(arrays: Sequence[np.ndarray], fields: object) -> int:
    checksum = isal_zlib.crc32(json.dumps(fields).encode())
    for array in arrays:
        checksum = isal_zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _draw_foreground_points(labels: np.ndarray) -> np.ndarray:
    """A lesion is drawn in proportion to its diameter, not its volume, so that one of a few voxels is found too."""
    box = find_bounding_box(labels)
    crop = np.ascontiguousarray(labels[box])
    is_lesion = (crop != 0) & (crop != IGNORE)
    if not (indices := np.flatnonzero(is_lesion)).size:
        return np.empty((0, 3), np.int16)
    components, classes = label_components(is_lesion)[0].take(indices), crop.take(indices)
    voxel_weights = np.bincount(components).clip(1) ** (-2 / 3)
    drawn = []
    for label in np.flatnonzero(np.bincount(classes)):
        is_in_class = classes == label
        cumulative_weights = voxel_weights[components[is_in_class]].cumsum()
        positions = np.random.default_rng(0).random(_POINTS_PER_CLASS) * cumulative_weights[-1]
        drawn.append(indices[is_in_class][cumulative_weights.searchsorted(positions)])
    points = np.column_stack(np.unravel_index(np.concatenate(drawn), crop.shape))
    return (points + [side.start for side in box]).astype(np.int16)
