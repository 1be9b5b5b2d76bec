"""A `SegmentationModule`'s arguments as plain data, so that a checkpoint rebuilds it without unpickling code."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from brats_lightning.inference.module_specs import (
    ModuleSpec,
    build_module,
    get_class_path,
    infer_module_spec,
    is_plain,
    resolve_class,
)
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.factories import unpack_factory
from brats_lightning.training.network_probe import compute_logits
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger

if TYPE_CHECKING:
    from brats_lightning.training.module import SegmentationModule


_FACTORY_BASES = {"optimizer": Optimizer, "lr_scheduler": LRScheduler}


def infer_specs(module: SegmentationModule, probe_shape: tuple[int, ...]) -> None:
    """Set the `network_spec` and `loss_spec` that are unset."""
    generator = torch.Generator().manual_seed(0)
    if module.network_spec is None:
        image = torch.randn(1, *probe_shape, generator=generator)
        module.network_spec = _describe_module(
            module.network,
            lambda network: compute_logits(network, image),
            in_channels=probe_shape[0],
            out_channels=module.codec.channel_count,
        )
    if module.network_spec.get("is_incomplete"):
        logger.info(
            f"The arguments of {type(module.network).__name__} can't be inferred from its attributes, so Segmenter "
            "won't open its checkpoints. Set the module's `network_spec` to its class_path and init_args."
        )
    if module.loss_spec is None:
        logits = torch.randn(2, module.codec.channel_count, *[8] * len(probe_shape[1:]), generator=generator)
        expected = module.codec.encode_targets(logits.argmax(dim=1))
        module.loss_spec = _describe_module(module.loss, lambda loss: loss(logits, expected))


def describe_arguments(module: SegmentationModule) -> dict[str, Any]:
    """The arguments that the checkpoint's metadata doesn't hold."""
    optimization = vars(module.optimization)
    return optimization | {
        **{name: _describe_factory(optimization[name]) for name in _FACTORY_BASES},
        "loss": module.loss_spec,
        "augmentation": asdict(module.augmentation),
        "cleanup": module.cleanup,
        "compile": module.should_compile,
    }


def _describe_module(module: nn.Module, evaluate: Callable[[nn.Module], Tensor], **known_args: Any) -> ModuleSpec:
    """The module's spec. It has `is_incomplete` unless a module that is built from it gives the same result."""
    spec = infer_module_spec(module, **known_args)
    try:
        with torch.random.fork_rng(devices=[]):
            rebuilt = build_module(spec)
        rebuilt.load_state_dict(module.state_dict())
        torch.testing.assert_close(evaluate(rebuilt), evaluate(module), rtol=1e-2, atol=1e-3)
    except Exception:  # The arguments were guessed, so a user's class may raise anything.
        return {"class_path": spec["class_path"], "is_incomplete": True}
    return spec


def _describe_factory(factory: Callable[..., Any] | None) -> dict[str, Any] | None:
    if factory is None:
        return None
    target, bound = unpack_factory(factory)
    if inspect.isclass(target) and is_plain(bound):
        return {"class_path": get_class_path(target), "init_args": bound}
    return {"is_incomplete": True}


def restore_arguments(
    hyperparameters: dict[str, Any], local_modules: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """The constructor's arguments, and the names of those that the checkpoint couldn't hold."""
    stored: dict[str, Any] = {"loss": {"is_incomplete": True}} | hyperparameters
    missing = [name for name, value in stored.items() if isinstance(value, dict) and value.get("is_incomplete")]
    arguments = {name: value for name, value in stored.items() if name not in missing}
    if "augmentation" in arguments:
        arguments["augmentation"] = Augmentation(**arguments["augmentation"])
    for name in [name for name in ("loss", *_FACTORY_BASES) if arguments.get(name)]:
        try:
            if name == "loss":
                arguments[name] = build_module(stored[name], local_modules)
            else:
                cls = resolve_class(stored[name]["class_path"], _FACTORY_BASES[name], local_modules)
                arguments[name] = functools.partial(cls, **stored[name]["init_args"])
        except BratsError, ImportError, AttributeError:  # Such as a class that this machine lacks.
            del arguments[name]
            missing.append(name)
    return arguments, missing
