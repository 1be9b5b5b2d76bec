"""Train, score and apply brain-tumour segmentation networks on BraTS MRI."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the commands without a network never load torch.
_LAZY_IMPORTS = {
    "BratsDataModule": "training.data.datamodule",
    "BratsError": "utils.errors",
    "DataSource": "datasets.source",
    "Region": "task",
    "SegmentationModule": "training.module",
    "Segmenter": "inference.segmenter",
    "Task": "task",
    "check": "commands.check",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "fit": "commands.fit",
    "predict": "commands.predict",
    "prepare": "commands.prepare",
    "test": "commands.score",
    "validate": "commands.score",
    "write_report": "commands.report",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
