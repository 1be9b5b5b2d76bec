"""The `brats` command. It imports only the command that is asked for, so that the light ones start at once."""

import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from brats_lightning import __version__
from brats_lightning.runtime import signals
from brats_lightning.utils.errors import BratsError, RunStopped

# Each command's module in `commands`, its function, and its line in the help.
COMMANDS = {
    "fit": ("fit", "main", "Train a network, or resume a run"),
    "validate": ("score", "validate", "Score a checkpoint on its validation cases"),
    "test": ("score", "test", "Score checkpoints on the patients that they have never seen"),
    "predict": ("predict", "predict", "Write a label map for every case"),
    "evaluate": ("evaluate", "evaluate", "Score anyone's label maps against the truth"),
    "report": ("report", "write_report", "Write one HTML page that shows and compares runs"),
    "check": ("check", "main", "Audit a download"),
    "prepare": ("prepare", "prepare", "Fill the cache ahead of a GPU job"),
    "cache": ("prepare", "manage_cache", "Show or clear the cache"),
    "download": ("download", "download", "Fetch the Decathlon set, which needs no registration"),
    "export": ("export", "export", "Write a checkpoint's network as ONNX"),
    "init": ("init", "init", "Write the configs and SLURM scripts into a directory"),
    "demo": ("demo", "demo", "Train, score and report on generated phantoms"),
}
USAGE = (
    "usage: brats COMMAND [options]\n\nTrain, score and apply brain-tumour segmentation networks on BraTS MRI.\n\n"
    + "".join(f"  {name:<10}{line}\n" for name, (_, _, line) in COMMANDS.items())
    + "\n`brats COMMAND --help` lists a command's options. To begin: brats demo"
)


def main(args: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"brats-lightning {__version__}" if command == "--version" else USAGE)
        return
    if command == "fit" and args is None:  # Before the slow imports.
        signals.listen_during_startup()
    if args is None:  # This process is ours alone.
        _configure_process()
    try:
        _run_command(command, rest)
    except RunStopped as stop:
        from brats_lightning.utils.logging import logger

        logger.info(str(stop))
        sys.exit(stop.signal and 128 + stop.signal)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        sys.exit(141)
    except (BratsError, OSError) as error:
        from brats_lightning.utils.console import get_process_rank

        if (
            get_process_rank()
        ):  # Rank 0 usually has the same error, and its exit ends the job before the others repeat it.
            time.sleep(3)
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def _configure_process() -> None:
    import logging

    from brats_lightning.runtime.allocator import configure_allocator

    configure_allocator()
    # Cases are read on threads, and after each small product OpenBLAS's own would spin on their cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # It logs every header field that it repairs.


def _run_command(command: str, args: list[str]) -> None:
    if command not in COMMANDS:
        raise BratsError(f"There is no command {command!r}. The commands are {', '.join(COMMANDS)}.")
    from brats_lightning.commands.parsing import call_with_args

    module, name, _ = COMMANDS[command]
    function = getattr(import_module(f"brats_lightning.commands.{module}"), name)
    if command == "fit":
        function(args)
    else:
        call_with_args(function, command, args)
