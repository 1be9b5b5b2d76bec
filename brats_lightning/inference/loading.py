"""From a checkpoint to a network."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from brats_lightning.inference.module_specs import build_module
from brats_lightning.inference.predictor import Predictor
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.runs.checkpoint import METADATA_KEY, CheckpointMetadata, create_damage_error, read_checkpoint
from brats_lightning.runs.config import flatten
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime.devices import use_channels_last
from brats_lightning.task import Task
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger


def load_predictor(path: Path, should_warn: bool = True) -> Predictor:
    checkpoint = read_checkpoint(path)
    try:
        network = build_network(checkpoint[METADATA_KEY], path)
        load_weights(network, checkpoint, path)
        use_channels_last(network)
        predictor = Predictor(network.eval(), checkpoint[METADATA_KEY])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise create_damage_error(path, error) from None
    if should_warn:
        warn_if_unfinished(path, checkpoint)
    return predictor


def warn_if_unfinished(path: Path, checkpoint: dict[str, Any]) -> None:
    run = RunDirectory.find_by_checkpoint(path)
    if run and not run.read_state()["finished"]:
        logger.warning(
            f"The run in {run.path} is unfinished: {path.name} is from step {checkpoint.get('global_step')}. "
            f"To finish it: brats fit --run_dir {run.path}"
        )


def build_network(metadata: CheckpointMetadata, path: Path) -> nn.Module:
    spec = metadata["network"]
    if spec.get("is_incomplete"):
        raise BratsError(
            f"{path} doesn't hold the arguments of its network {spec['class_path']}. "
            "Open it with SegmentationModule.load_from_checkpoint(path, network=...)."
        )
    try:
        with torch.random.fork_rng(devices=[]):  # The initial weights are replaced, so they need no random draws.
            return build_module(spec, find_configured_modules(path))
    except BratsError as error:
        raise BratsError(f"{path} needs the network {spec['class_path']}, which can't be built here. {error}") from None


def find_configured_modules(path: Path) -> set[str]:
    """The top-level modules that the config of the checkpoint's run names, as the user did when starting it."""
    run = RunDirectory.find_by_checkpoint(path)
    if run is None or Path.cwd().is_relative_to(run.path.resolve()):  # Code inside a run came with the checkpoint.
        return set()
    settings = flatten(run.read_settings().get("model", {}))
    return {str(value).split(".")[0] for key, value in settings.items() if key.endswith("class_path")}


def load_weights(network: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    state = checkpoint["state_dict"]
    weights = {name.removeprefix("network."): value for name, value in state.items() if name.startswith("network.")}
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        stored = checkpoint[METADATA_KEY]["network"]
        raise BratsError(
            f"The weights in {path} don't fit this network. They are for {stored['class_path']} "
            f"with {stored.get('init_args', {})}."
        ) from None


def check_same_channels(metadata: CheckpointMetadata, task: Task, preprocessing: Preprocessing, source: str) -> None:
    """Weights can continue training only on the inputs and outputs that they have learnt."""
    for name in ("modalities", "normalisation"):
        if (stored := metadata["preprocessing"][name]) != (given := asdict(preprocessing)[name]):
            raise BratsError(f"{source} needs --data.preprocessing.{name} {stored}, got {given}.")
    stored_task = Task.from_dict(metadata["task"])
    if not stored_task.has_outputs_of(task):
        raise BratsError(
            f"{source} has the classes {list(stored_task.classes)} and the regions {stored_task.region_names}, "
            f"but --data.task has {list(task.classes)} and {task.region_names}."
        )
