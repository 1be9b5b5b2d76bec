"""An `nn.Module` as plain data: its `class_path` and `init_args`.

A spec may come from someone else's checkpoint, so it can name only modules, and values that are plain data.
"""

import collections.abc
import enum
import functools
import importlib.util
import inspect
import os
import pkgutil
import sys
import typing
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from brats_lightning.utils.errors import BratsError

ModuleSpec = dict[str, Any]


def get_class_path(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, [*value, *value.values()]))
    return value is None or type(value) in (bool, int, float, str)


def infer_module_spec(module: nn.Module, **known_args: Any) -> ModuleSpec:
    """Read each constructor argument from `known_args` or the attribute of its name. The caller must verify it."""
    names = inspect.signature(type(module)).parameters
    init_args = {
        name: value for name, value in (vars(module) | known_args).items() if name in names and is_plain(value)
    }
    return {"class_path": get_class_path(type(module)), "init_args": init_args}


def build_module(spec: ModuleSpec, local_modules: Collection[str] = ()) -> nn.Module:
    """Raises `BratsError` with the cause alone. Only `local_modules` may be imported from the working directory."""
    try:
        return _create_factory(spec, local_modules)()
    except BratsError:
        raise
    except Exception as error:  # A constructor may raise anything for arguments that don't suit it.
        raise BratsError(f"{type(error).__name__}: {error}") from None


def resolve_class(class_path: str, base: type, local_modules: Collection[str] = ()) -> type:
    cls = _import_object(class_path, local_modules)
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise BratsError(f"{class_path} is not an {'nn.Module' if base is nn.Module else base.__name__}.")
    return cls


def _import_object(path: str, local_modules: Collection[str]) -> Any:
    package, *parts = path.split(".")
    if package != "__main__" and package in sys.stdlib_module_names or any(p.startswith("__") for p in parts):  # noqa: RUF021
        raise BratsError(f"{path} is not an nn.Module.")  # Importing some of these runs a program.
    if package in sys.modules or not _is_in_working_directory(package):
        return pkgutil.resolve_name(path)
    if package not in local_modules:
        raise BratsError(
            f"It would run the code of `{package}` in the working directory. If you trust that code, "
            "set PYTHONPATH=. or import it first."
        )
    with mock.patch.object(sys, "path", [*sys.path, os.getcwd()]):
        return pkgutil.resolve_name(path)


def _is_in_working_directory(package: str) -> bool:
    requested_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    local_spec = PathFinder.find_spec(package, [os.getcwd()])
    if local_spec is None or Path.cwd() in (Path(path).resolve() for path in requested_paths):
        return False
    spec = importlib.util.find_spec(package)
    return spec is None or spec.origin == local_spec.origin


def _create_factory(spec: ModuleSpec, local_modules: Collection[str]) -> functools.partial[nn.Module]:
    cls = resolve_class(spec["class_path"], nn.Module, local_modules)
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        with suppress(NameError, TypeError):  # An annotation may name what only a type checker imports.
            annotations |= typing.get_type_hints(base.__init__)  # type: ignore[misc]
    arguments = (spec.get("init_args") or {}) | (spec.get("dict_kwargs") or {})
    values = {name: _convert_value(value, annotations.get(name), local_modules) for name, value in arguments.items()}
    return functools.partial(cls, **values)


def _convert_value(value: Any, annotation: Any, local_modules: Collection[str]) -> Any:
    """Undo what jsonargparse's dump did to a value. jsonargparse itself would import any name that it is given."""
    types = list(_iter_types(annotation))
    is_factory = bool({type, collections.abc.Callable} & set(types))
    if isinstance(value, dict):
        if "class_path" not in value:
            return {key: _convert_value(item, annotation, local_modules) for key, item in value.items()}
        factory = _create_factory(value, local_modules)
        return factory if is_factory else factory()
    if isinstance(value, list | tuple):
        items = [_convert_value(item, annotation, local_modules) for item in value]
        return tuple(items) if isinstance(value, tuple) or (tuple in types and list not in types) else items
    if not isinstance(value, str):
        return value
    for candidate in filter(inspect.isclass, types):
        if issubclass(candidate, enum.Enum) and value in candidate.__members__:
            return candidate[value]
    if (is_factory or torch.dtype in types) and "." in value:
        target = _import_object(value, local_modules)
        is_activation = any(target is function for function in vars(nn.functional).values())
        if is_activation or isinstance(target, torch.dtype):
            return target
        return resolve_class(value, nn.Module, local_modules)
    return Path(value) if Path in types and str not in types else value


def _iter_types(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation) or annotation
    if inspect.isclass(origin):
        yield origin
    for argument in () if origin is collections.abc.Callable else typing.get_args(annotation):
        yield from _iter_types(argument)
