"""`brats export`."""

import json
import logging
import math
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from brats_lightning.commands.launching import Checkpoints
from brats_lightning.inference.predictor import Predictor
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.inference.sliding_window import MIN_MULTIPLE
from brats_lightning.networks.base import crop_to, get_heads, pad_to_multiple
from brats_lightning.runs.outputs import check_output_file
from brats_lightning.runtime.process_state import quiet_loggers, restore_process_state
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import write_file
from brats_lightning.utils.logging import logger

_NESTED_DECISION = "the label of the last region whose probability is above 0.5, or 0"
_GENERAL_DECISION = "the class whose regions have the largest sum of log odds, or 0 if no sum is positive"


class _ExportedNetwork(nn.Module):
    """The network, padded as inference pads it, with region probabilities out whatever its loss was."""

    def __init__(self, member: Predictor) -> None:
        super().__init__()
        self.network, self.codec = member.network, member.codec
        self.multiple = member.windows.multiple or MIN_MULTIPLE

    def forward(self, image: Tensor) -> Tensor:
        logits = get_heads(self.network(pad_to_multiple(image, self.multiple)), image.ndim)[0]
        return self.codec.compute_probabilities(crop_to(logits, image.shape[2:]))


def export(ckpt_path: Checkpoints, *, output: Path) -> Path:
    """Write a checkpoint's network as ONNX, with free sizes. Its metadata says how to prepare and read the arrays.

    Args:
        ckpt_path: The checkpoint.
        output: The file to write.
    """
    output = Path(output)
    check_output_file(output, ".onnx", "an export", lambda path: b"cleanup_mm3" in path.read_bytes())
    if not find_spec("onnxscript"):
        raise BratsError("Export needs two more packages: pip install onnx onnxscript")
    segmenter = Segmenter(ckpt_path, device="cpu")
    if len(segmenter.members) > 1:
        raise BratsError("export takes one checkpoint. Export each member of an ensemble, and average their outputs.")
    member = segmenter.members[0]
    axes = ["slices", "rows", "columns"][-member.dimensions :]
    example = torch.zeros(2, len(member.modalities), *[70, 90, 100][-member.dimensions :])
    with (
        quiet_loggers("torch.onnx", level=logging.ERROR),
        warnings.catch_warnings(action="ignore"),
        restore_process_state(),
    ):
        try:
            program = torch.onnx.export(
                _ExportedNetwork(member).eval(),
                (example,),
                input_names=["image"],
                output_names=["probabilities"],
                dynamic_shapes=[{0: "batch", **dict(enumerate(axes, start=2))}],
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise BratsError(f"torch can't export this network: {str(error.__cause__).splitlines()[0]}") from None
    assert program is not None
    task, regions = member.task, member.task.output_regions
    values = dict(zip(task.classes, member.edition.values_by_label[1:], strict=True))
    own_labels = {
        regions[channel].name: values[task.classes[label - 1]] for channel, label in member.codec.nested_order
    }
    is_ordered = list(own_labels) == [region.name for region in regions]
    metadata = {
        "axes": ["batch", "modality", *axes],
        "grid": f"{task.voxel_size_mm:g} mm voxels; slices run superior, rows posterior and columns left; "
        "cropped to the non-zero voxels",
        "preprocessing": member.metadata["preprocessing"],
        "zscore": "each scan over its own non-zero voxels; zeros stay 0; rounded to float16, passed as float32",
        "windows": member.metadata["windows"],
        "regions": [region.name for region in regions],
        "region_classes": {region.name: region.classes for region in regions},
        "class_labels": values,
        "labels": own_labels,
        "decision": _GENERAL_DECISION
        if not own_labels
        else _NESTED_DECISION.replace("last", "last" if is_ordered else "smallest"),
        "cleanup_mm3": {name: v for name, v in (member.metadata["postprocessing"] or {}).items() if v != math.inf},
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():  # They hold stack traces, with this machine's paths.
        node.metadata_props.clear()
    write_file(output, program.model_proto.SerializeToString())
    logger.info(f"Written: {output}")
    return output
