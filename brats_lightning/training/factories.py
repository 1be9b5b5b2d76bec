"""Classes that a config names, and whose remaining arguments are known only when training starts."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torchio.data import PatchSampler


# jsonargparse omits the parameters of `__call__` from the config, and binds the others with `functools.partial`.
class OptimizerFactory(Protocol):
    def __call__(self, params: Iterable[Tensor], /, *, lr: float, weight_decay: float) -> Optimizer: ...


class SamplerFactory(Protocol):
    def __call__(self, *, patch_size: tuple[int, ...], subject: Any) -> PatchSampler: ...


def unpack_factory(factory: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or function behind `factory`, and the keyword arguments that are bound to it."""
    if not isinstance(factory, functools.partial):
        return factory, {}
    # jsonargparse binds the class as an argument of its own instantiator.
    return next(filter(inspect.isclass, (factory.func, *factory.args)), factory.func), factory.keywords


def select_arguments(factory: Callable[..., Any], **candidates: Any) -> dict[str, Any]:
    """The `candidates` that `factory` accepts and has no bound value for."""
    target, bound = unpack_factory(factory)
    parameters = inspect.signature(target).parameters
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {
        name: value
        for name, value in candidates.items()
        if (accepts_any or name in parameters) and bound.get(name) is None
    }
