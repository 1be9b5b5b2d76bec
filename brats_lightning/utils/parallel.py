"""Work on many cases at once. Threads suffice, because decompression and array operations release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from brats_lightning.utils.console import track_progress
from brats_lightning.utils.errors import DataError


def count_usable_cores() -> int:
    """The cores that this process may use, which follows a SLURM allocation."""
    core_count = os.process_cpu_count() or 1
    return min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", core_count)))


def map_with_prefetch[T, R](function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    """`map` on threads. It keeps the order, and runs only a few items ahead so that memory stays constant."""
    workers = workers or min(count_usable_cores(), 16)
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(function, items, buffersize=workers + 1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def return_data_errors[T, R](function: Callable[[T], R]) -> Callable[[T | DataError], R | DataError]:
    """Make `function` return its `DataError`, and pass on an earlier stage's, so that one file hides no other."""

    def call(item: T | DataError) -> R | DataError:
        try:
            return item if isinstance(item, DataError) else function(item)
        except DataError as error:
            # A copy, because the traceback would keep the case's arrays alive.
            return DataError(error.path, error.message, error.case)

    return call


def partition_errors[R](results: Sequence[R | DataError]) -> tuple[list[R], list[DataError]]:
    return [r for r in results if not isinstance(r, DataError)], [r for r in results if isinstance(r, DataError)]


def map_collecting_errors[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str, workers: int | None = None
) -> tuple[list[R], list[DataError]]:
    """Apply `function` to every item, with a progress bar. Returns the results and the errors."""
    results = map_with_prefetch(return_data_errors(function), items, workers)
    return partition_errors(list(track_progress(results, len(items), description)))
