"""`brats demo`."""

import time
from pathlib import Path

from brats_lightning.commands.fit import fit
from brats_lightning.commands.init import get_starter_directory
from brats_lightning.commands.report import write_report
from brats_lightning.datasets.phantoms import write_phantoms
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger


def demo(directory: Path | None = None) -> Path:
    """Generate phantoms, train a small 3D U-Net on them, score it and write a report.

    Args:
        directory: A new directory for all of it. By default, `runs/demo-<time>`.
    """
    directory = directory or Path("runs", f"demo-{time.strftime('%Y%m%d-%H%M%S')}")
    if directory.exists() and any(directory.iterdir()):
        raise BratsError(f"{directory} is not empty. Give the demo a new directory.")
    logger.info(f"Making 24 phantoms in {directory / 'data'}")
    write_phantoms(directory / "data", 24)
    run = fit(
        get_starter_directory() / "configs" / "demo.yaml",
        run_dir=directory / "unet3d",
        data={"root": directory / "data", "cache_dir": directory / "cache"},
    )
    return write_report(run.path, output=directory / "report.html")
