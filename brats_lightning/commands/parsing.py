"""Make a command of a plain function: its signature gives the options, and its docstring the help."""

import difflib
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile, ArgumentParser

from brats_lightning.utils.errors import BratsError


class Parser(ArgumentParser):
    """Raises one message where argparse would print pages of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        unknown = re.search(r"(?:[Uu]nrecognized arguments: --|Option '|[Kk]ey ')([\w.]+)", message)
        if unknown:
            options = [name for name in self._option_string_actions if not name.endswith(("+", ".help"))]
            close = difflib.get_close_matches(f"--{unknown[1]}", options, n=1, cutoff=0.8)
            message += f"\nDid you mean {close[0]}?" if close and close[0] != f"--{unknown[1]}" else ""
        command = self.prog if self.prog.startswith("brats ") else "brats fit"  # jsonargparse nests parsers.
        raise BratsError(f"{message}\n`{command} --help` lists the options.") from None


def _expand_flag(flag: str, args: Sequence[str]) -> list[str]:
    """argparse would take the path in `--json DIR` for the flag's value."""
    return [
        f"{flag}=true" if word == flag and following.lower() not in ("true", "false", "yes", "no") else word
        for word, following in itertools.pairwise([*args, ""])
    ]


def call_with_args(function: Callable[..., Any], command: str, args: Sequence[str]) -> None:
    """Parameters before a `*` are positional. A `*paths` parameter takes one or more; a `bool = False` is a flag."""
    parser = Parser(prog=f"brats {command}", description=(inspect.getdoc(function) or "").split("\n\nArgs:")[0])
    parameters = inspect.signature(function).parameters
    if "ckpt_path" in parameters:
        parser.add_argument("--config", action=ActionConfigFile, help="A YAML file of these options.")
    manual_names = {
        name
        for name, p in parameters.items()
        if p.kind != p.KEYWORD_ONLY or p.annotation is bool or name == "ckpt_path"
    }
    helps = dict(re.findall(r"^    \*?(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(function) or "", re.MULTILINE))
    for name, parameter in parameters.items():
        if name not in manual_names:
            continue
        settings: dict[str, Any] = {"help": helps.get(name), "type": Path}
        if name == "ckpt_path":
            parser.add_argument(f"--{name}", required=True, nargs="+", **settings)
        elif parameter.annotation is bool:
            settings |= {"type": bool, "default": parameter.default}
            parser.add_argument(f"--{name}", nargs="?", const=True, **settings)
            args = _expand_flag(f"--{name}", args)
        elif parameter.kind == parameter.VAR_POSITIONAL:
            parser.add_argument(name, nargs="+", **settings)
        elif parameter.default is parameter.empty:
            parser.add_argument(name, **settings)
        else:
            parser.add_argument(name, nargs="?", default=parameter.default, **settings)
    parser.add_function_arguments(function, skip=set(manual_names), as_group=False)
    values = parser.instantiate(parser.parse_args(list(args)))
    positional_paths = [path for name, p in parameters.items() if p.kind == p.VAR_POSITIONAL for path in values[name]]
    function(*positional_paths, **{name: values[name] for name, p in parameters.items() if p.kind != p.VAR_POSITIONAL})
