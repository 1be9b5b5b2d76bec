"""A command as a Python call. This module imports nothing that the call would not."""

import json
import time
from pathlib import Path

import brats_lightning


def measure_python_call(name: str, arguments: str) -> None:
    """`arguments` is the JSON of `commands.Call`'s positional arguments and options."""
    positional, options = json.loads(arguments)
    if root := options.pop("data.root", None):
        options["data"] = brats_lightning.DataSource(Path(root))
    function, start_time = getattr(brats_lightning, name), time.perf_counter()
    function(*positional, **options)
    print(time.perf_counter() - start_time)
