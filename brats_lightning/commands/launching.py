"""What `validate`, `test` and `predict` share: a segmenter on each device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.runtime.cluster import DeviceConfig, create_lightning_environment
from brats_lightning.runtime.process_state import quiet_lightning, restore_process_state
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import expand_home

Checkpoints = str | Path | Sequence[str | Path]


def to_checkpoint_paths(checkpoints: Checkpoints) -> list[Path]:
    return [expand_home(path) for path in ([checkpoints] if isinstance(checkpoints, str | Path) else checkpoints)]


@contextmanager
def launch_on_devices(segmenter: Segmenter, config: DeviceConfig) -> Iterator[None]:
    """Move the segmenter to this process's device. Lightning is imported only if there are other ranks to start."""
    with restore_process_state():
        segmenter.to(_launch_ranks(config.resolve()), config.precision)
        try:
            yield
        except torch.OutOfMemoryError:
            raise BratsError("The GPU ran out of memory. Use smaller windows: --window 128.") from None


def _launch_ranks(options: dict[str, Any]) -> torch.device:
    devices = options["devices"] if isinstance(options["devices"], list) else list(range(options["devices"]))
    if len(devices) * options["num_nodes"] == 1:
        return torch.device("cuda", devices[0]) if options["accelerator"] == "cuda" else torch.device("cpu")
    from lightning.fabric import Fabric

    with quiet_lightning():
        fabric = Fabric(**options, plugins=[create_lightning_environment()])
        fabric.launch()
    return fabric.device
