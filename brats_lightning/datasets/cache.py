"""Decompress each case once, into a directory that all ranks and jobs share."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from brats_lightning.datasets.cache_entry import CacheEntry, open_entry, read_source_paths, write_entry
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.source import EXCLUDE_ADVICE
from brats_lightning.datasets.volume import Volume, VolumeFormat, read_case
from brats_lightning.imaging.nifti import open_image
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import BratsError, DataError, raise_data_errors
from brats_lightning.utils.files import PARTIAL_SUFFIX, atomic_write, expand_home
from brats_lightning.utils.logging import logger
from brats_lightning.utils.parallel import map_collecting_errors
from brats_lightning.utils.text import format_count, format_size

_VERSION = 2
_FILE_NAME = re.compile(rf"[0-9a-f]{{32}}\.npy|\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
_MAX_ORPHAN_AGE_SECONDS = 7 * 24 * 3600


class Cache:
    def __init__(self, directory: Path | None = None) -> None:
        self.directory = expand_home(directory) if directory else user_cache_path("brats-lightning")

    def fill(
        self, cases: Sequence[Case], volume_format: VolumeFormat, verify: bool = False, workers: int | None = None
    ) -> list[CacheEntry]:
        """An entry for each labelled case, built where it is missing, stale or damaged."""
        locations = {case.id: self._locate_entry(case, volume_format) for case in cases}
        # Opening an entry is all Python, which threads only slow.
        entries = {} if verify else {c.id: open_entry(*locations[c.id], verify=False) for c in cases}
        pending = [case for case in cases if not entries.get(case.id)]
        if missing := [case for case in pending if not locations[case.id][0].exists()]:
            self._remove_orphans(missing, {path for path, *_ in locations.values()})
            self._check_free_space(missing, volume_format)
        # Ranks start at different cases, so they share the work without communicating.
        start = int(get_process_rank() * 0.618 % 1 * len(pending))
        built, errors = map_collecting_errors(
            lambda case: _open_or_build(*locations[case.id], verify),
            pending[start:] + pending[:start],
            "Caching",
            workers,
        )
        raise_data_errors(errors, EXCLUDE_ADVICE)
        built_by_id = {entry.metadata.case.id: entry for entry in built}
        return [entries.get(case.id) or built_by_id[case.id] for case in cases]

    def read_volume(self, case: Case, volume_format: VolumeFormat) -> Volume:
        """The case from the cache if it is there, and otherwise from its files, without storing it."""
        entry = open_entry(*self._locate_entry(case, volume_format), verify=False)
        return entry.read_volume() if entry else read_case(case, volume_format)

    def list_files(self) -> list[Path]:
        return [path for path in self.directory.glob("*") if _FILE_NAME.fullmatch(path.name)]

    def stage(self, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
        """Copies of another cache's entries in this one, as on a node's own disk."""

        def copy_entry(entry: CacheEntry) -> CacheEntry:
            location = self._locate_entry(entry.metadata.case, entry.metadata.format)
            if staged := open_entry(*location, verify=False):
                return staged
            with entry.path.open("rb") as source, atomic_write(location[0]) as stream:
                shutil.copyfileobj(source, stream)
            shutil.copystat(entry.path, location[0])
            return _open_or_build(*location, verify=False)

        staged, errors = map_collecting_errors(copy_entry, entries, "Staging")
        raise_data_errors(errors)
        return staged

    def _locate_entry(self, case: Case, volume_format: VolumeFormat) -> tuple[Path, Case, VolumeFormat, list[Any]]:
        """The arguments of `open_entry`. The name doesn't depend on the files' state, so a rebuild replaces it."""
        sources = []
        for path in case.files:
            try:
                status = path.stat()
                sources.append([os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
            except OSError:
                sources.append([str(path)])  # Reading the case will say what is wrong.
        channels = [(modality, scan.channel) for modality, scan in case.scans.items()]
        scheme = case.edition and [sorted(case.edition.labels_by_value.items()), case.edition.task.to_dict()["regions"]]
        key = json.dumps([_VERSION, [source[0] for source in sources], channels, scheme, volume_format])
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy", case, volume_format, sources

    def _remove_orphans(self, new_cases: Sequence[Case], used_paths: set[Path]) -> None:
        """Entries of an earlier version, and those whose files have moved here or have long been gone."""
        new_names = {path.name for case in new_cases for path in case.files}
        for path in set(self.list_files()) - used_paths if get_process_rank() == 0 else ():
            with suppress(OSError):  # Other jobs work here too.
                is_unused = time.time() - path.stat().st_atime > _MAX_ORPHAN_AGE_SECONDS
                if (sources := read_source_paths(path)) is None:
                    is_orphan = is_unused or path.suffix == ".npy"
                else:
                    is_orphan = not sources[0].exists() and (is_unused or sources[0].name in new_names)
                if is_orphan:
                    path.unlink()

    def _check_free_space(self, cases: Sequence[Case], volume_format: VolumeFormat) -> None:
        sample = cases[:: max(len(cases) // 16, 1)]
        needed_bytes = sum(_estimate_bytes(case, volume_format) for case in sample) * len(cases) // len(sample)
        existing = next(path for path in (self.directory, *self.directory.absolute().parents) if path.exists())
        free_bytes, count = shutil.disk_usage(existing).free, format_count(len(cases), "case")
        if needed_bytes > free_bytes:
            raise BratsError(
                f"Caching {count} takes about {format_size(needed_bytes)}, but {self.directory} has only "
                f"{format_size(free_bytes)} free. Move it with --data.cache_dir (--cache_dir for prepare), "
                "or empty it with `brats cache --clear`."
            )
        logger.info(f"Caching {count} (about {format_size(needed_bytes)}) in {self.directory}")


def _open_or_build(path: Path, case: Case, volume_format: VolumeFormat, sources: list[Any], verify: bool) -> CacheEntry:
    if entry := open_entry(path, case, volume_format, sources, verify):
        return entry
    write_entry(path, read_case(case, volume_format), sources)
    if entry := open_entry(path, case, volume_format, sources, verify=False):
        return entry
    raise BratsError(f"The cache entry {path} can't be read back. Choose another cache directory.")


def _estimate_bytes(case: Case, volume_format: VolumeFormat) -> int:
    try:
        image = open_image(case.files[0])
    except DataError:
        return 0
    # The foreground's box is about 40% of the image, and no larger than a head.
    box_mm3 = min(0.4 * np.prod(image.shape[:3] * np.abs(image.header["pixdim"][1:4])), 6e6)
    return int(np.nan_to_num(box_mm3) / volume_format.voxel_size_mm**3 * (2 * len(volume_format.modalities) + 1))
