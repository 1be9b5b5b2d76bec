"""`brats download`."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import requests

from brats_lightning.utils.console import create_progress_bar, track_progress
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_size

_URL = "https://msd-for-monai.s3-us-west-2.amazonaws.com/Task01_BrainTumour.tar"
_MD5 = "240a19d752f0d9e9101544901065d872"
_NAME = "Task01_BrainTumour"


def download(directory: Path, *, url: str = _URL, md5: str = _MD5) -> Path:
    """Fetch and unpack Decathlon Task01: 484 labelled cases, 7.6 GB, CC BY-SA 4.0. Run it again to resume.

    Args:
        directory: Where to put `Task01_BrainTumour`. It needs twice the archive's size while it unpacks.
        url: The archive's address, if you use a mirror.
        md5: The archive's checksum.
    """
    target, archive = Path(directory, _NAME), Path(directory, f"{_NAME}.tar.part")
    if target.exists():
        raise BratsError(f"{target} already exists. Check it with: brats check {target}")
    archive.parent.mkdir(parents=True, exist_ok=True)
    try:
        _fetch_archive(url, archive)
    except requests.RequestException as error:
        raise BratsError(f"The download from {url} failed: {error}\nRun the command again to resume.") from None
    logger.info("Verifying the checksum.")
    with archive.open("rb") as stream:
        checksum = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if checksum != md5.lower():
        archive.unlink()
        raise BratsError(f"The download's MD5 is {checksum}, not {md5}, so it was deleted. Run the command again.")
    _extract_archive(archive, target)
    archive.unlink()
    logger.info(f"Written: {target}\nNext: brats fit --config configs/fast.yaml --data.root {target}")
    return target


def _fetch_archive(url: str, archive: Path) -> None:
    offset = archive.stat().st_size if archive.exists() else 0
    headers = {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return  # Nothing is left to fetch.
        response.raise_for_status()
        offset = offset if response.status_code == requests.codes.partial_content else 0
        size = offset + int(response.headers.get("Content-Length", 0))
        if (needed := 2 * size - offset) > (free := shutil.disk_usage(archive.parent).free):
            raise BratsError(
                f"Unpacking needs {format_size(needed)}, but {archive.parent} has {format_size(free)} free."
            )
        with archive.open("ab" if offset else "wb") as stream, create_progress_bar() as bar:
            task = bar.add_task(f"Downloading {format_size(size)}", total=size or None, completed=offset)
            for block in response.iter_content(2**16):
                bar.advance(task, stream.write(block))


def _extract_archive(archive: Path, target: Path) -> None:
    """Into a hidden directory first, so that half a dataset is never taken for a whole one."""
    staging = target.with_name(f".{_NAME}.unpacking")
    try:
        with tarfile.open(archive) as tar:
            members = tar.getmembers()
            tar.extractall(staging, track_progress(members, len(members), "Unpacking"), filter="data")
        (staging / _NAME if (staging / _NAME).is_dir() else staging).rename(target)
    except tarfile.TarError as error:
        raise BratsError(f"{archive} can't be unpacked safely: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
