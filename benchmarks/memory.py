"""A training step's memory, counted without a GPU."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.harness import REPO, Harness, Row
from brats_lightning.commands.fit import build
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.runtime.process_state import quiet_lightning

CHECKPOINTING = ("--model.network.checkpointing", "true")
SETTINGS = {
    "unet3d.yaml": [(), ("--data.batch_size", "1"), CHECKPOINTING],
    "unet2d.yaml": [(), CHECKPOINTING],
    "fast.yaml": [()],
    "paper/unet3d.yaml": [(), CHECKPOINTING],
    "paper/unet2d.yaml": [()],
}


def step_bytes(config: Path, *options: str) -> int:
    """The peak of live tensors in a bf16 training step, counted on the meta device, with the optimiser's state.

    It leaves out cuDNN's workspace and allocator fragmentation.
    """
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    storage_sizes: dict[StorageWeakRef, int] = {}
    peak_bytes = 0

    class MemoryCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # noqa: ANN001, ANN204
            nonlocal peak_bytes
            result = function(*args, **(kwargs or {}))
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    storage_sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            peak_bytes = max(peak_bytes, sum(size for storage, size in storage_sizes.items() if not storage.expired()))
            return result

    with quiet_lightning():
        cli = build(["--config", str(config), "--data.task", "gli", *options])
    model, data = cli.model, cli.datamodule
    codec = LabelCodec(data.task, model.outputs)
    model.to("meta", torch.bfloat16)  # Autocast doesn't work on the meta device.
    with MemoryCounter(), torch.device("meta"):
        image = torch.zeros(data.batch_size, *data.input_shape)
        labels = torch.zeros(data.batch_size, *data.input_shape[1:], dtype=torch.uint8)
        model.loss(model.network(image.bfloat16()), codec.encode_targets(labels)).backward()
    return peak_bytes + 16 * sum(weight.numel() for weight in model.parameters())


def measure_step_memory(harness: Harness) -> Iterator[Row]:
    print("\n| Config | With | Tensors at the peak of a step |\n|---|---|---|")
    for config, variants in SETTINGS.items():
        for options in variants:
            size = step_bytes(REPO / "configs" / config, *options)
            yield [f"`{config}`", f"`{' '.join(options)}`" if options else "", f"{size / 1e9:.1f} GB"]
