"""`brats predict --submission`: only `<case>.nii.gz` files, in a directory or a zip archive."""

import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import atomic_write
from brats_lightning.utils.text import format_names


def check_submission(
    output: Path, cases: Sequence[Case], is_archive: bool, overwrite: bool, has_other_outputs: bool
) -> None:
    """Refuse now what the validator would refuse after the upload."""
    if has_other_outputs:
        raise BratsError("A --submission holds only masks, so it excludes --probabilities and --previews.")
    if unknown_ids := [case.id for case in cases if not parse_case_id(case.id)[0]]:
        raise BratsError(f"A --submission needs the challenge's own case names, got {format_names(unknown_ids)}.")
    if get_process_rank() != 0 or not output.exists():
        return
    if is_archive:
        if not overwrite:
            raise BratsError(f"{output} already exists. Choose another --output, or pass --overwrite.")
        if not _is_submission_archive(output):
            raise BratsError(f"--output {output} exists and is not a submission. Choose another name.")
    elif not output.is_dir():
        raise BratsError(f"--output {output} must be a directory or a .zip file.")
    elif others := sorted({path.name for path in output.glob("[!.]*")} - {f"{case.id}.nii.gz" for case in cases}):
        raise BratsError(
            f"{output} holds {format_names(others)}, which the validator refuses. Choose an empty --output."
        )


def get_staging_directory(archive: Path) -> Path:
    """Beside the archive, where every rank can write."""
    return archive.with_name(f".{archive.name}.masks")


def write_archive(archive: Path, mask_paths: Sequence[Path]) -> None:
    """Without `mask_paths`, it leaves no archive."""
    if mask_paths:
        with atomic_write(archive) as stream, zipfile.ZipFile(stream, "w") as content:
            for path in mask_paths:
                content.write(path, path.name)
    else:
        archive.unlink(missing_ok=True)
    shutil.rmtree(get_staging_directory(archive), ignore_errors=True)


def _is_submission_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as content:
        return all(name.endswith(".nii.gz") and "/" not in name for name in content.namelist())
