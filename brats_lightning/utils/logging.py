"""The package's logger. It writes to stderr, and but for errors only on a job's first process."""

import logging
from typing import Any

from rich.logging import RichHandler

from brats_lightning.utils.console import get_process_rank, stderr_console


class _MessageHandler(RichHandler):
    def render(self, *, message_renderable: Any, **_: Any) -> Any:
        """The message alone. RichHandler's table would wrap the paths and commands that users copy."""
        return message_renderable


logger = logging.getLogger("brats_lightning")
logger.addHandler(_MessageHandler(console=stderr_console, highlighter=lambda text: text, keywords=[]))  # type: ignore[arg-type]
logger.addFilter(lambda record: get_process_rank() == 0 or record.levelno >= logging.ERROR)
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
