"""Write files whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from brats_lightning.utils.errors import BratsError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a stream that replaces `path` once it is complete. A `durable` one also survives a power cut."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as stream:
                yield stream
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise BratsError(f"{path} could not be written: {error.strerror or error}.") from error


def write_file(path: Path, content: bytes | str, durable: bool = False) -> None:
    with atomic_write(path, durable) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def expand_home(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it leaves a name such as `~$cases.xlsx` as it is."""
    return Path(os.path.expanduser(path))
