"""`brats init`."""

from pathlib import Path

from brats_lightning.utils.files import write_file
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count, format_names


def get_starter_directory() -> Path:
    """The directory with `configs/` and `slurm/`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "starter" if (package / "starter").is_dir() else package.parent


def init(directory: Path = Path()) -> None:
    """Write the configs and SLURM scripts. Files that are already there stay as they are.

    Args:
        directory: Where to put `configs/` and `slurm/`.
    """
    source = get_starter_directory()
    names = [p.relative_to(source) for part in ("configs", "slurm") for p in (source / part).rglob("*") if p.is_file()]
    existing = sorted(str(name) for name in names if (directory / name).exists())
    for name in names:
        if str(name) not in existing:
            write_file(directory / name, (source / name).read_bytes())
    count = format_count(len(names) - len(existing), "file")
    logger.info(f"Written: {count} in {directory / 'configs'} and {directory / 'slurm'}")
    if existing:
        logger.info(f"Kept your own {format_names(existing)}.")
