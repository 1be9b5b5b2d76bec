"""Progress goes to stderr, and results to stdout. Only a job's first process prints."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress

# Case names and paths are shown as they are.
_PLAIN_TEXT: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
stderr_console = Console(stderr=True, soft_wrap=True, **_PLAIN_TEXT)


def get_process_rank() -> int:
    """This process's rank under torchrun, Lightning's launcher or srun, known before they connect."""
    return next((int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ), 0)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Column, Table

    if get_process_rank() != 0:
        return
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_header=any(header))
    for row in rows:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 160, **_PLAIN_TEXT)
    console.print(title, soft_wrap=True)
    console.print(table)


def create_progress_bar() -> Progress:
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        refresh_per_second=2,
        disable=get_process_rank() != 0 or not stderr_console.is_terminal,
    )


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    with create_progress_bar() as bar:
        task = bar.add_task(description, total=total)
        for item in items:
            yield item
            bar.advance(task)
