"""Many cases through a segmenter: shared among ranks, with reading and writing kept off the network's thread."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import distributed

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.volume import Volume
from brats_lightning.inference.prediction import Prediction
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.utils.console import track_progress
from brats_lightning.utils.errors import DataError
from brats_lightning.utils.parallel import count_usable_cores, map_with_prefetch, partition_errors, return_data_errors

VolumeReader = Callable[[Case], Volume]


def map_predictions[T](
    segmenter: Segmenter,
    cases: Sequence[Case],
    read_volume: VolumeReader,
    process: Callable[[Prediction], T],
    description: str,
    keep_probabilities: bool = False,
) -> tuple[list[T], list[DataError]]:
    """`process` of each case's prediction, in order and on every rank, and the errors of the cases that have none."""
    is_distributed = distributed.is_initialized()
    rank, world_size = (distributed.get_rank(), distributed.get_world_size()) if is_distributed else (0, 1)
    local_cases, workers = cases[rank::world_size], min(max(count_usable_cores() // 2, 1), 4)
    volumes = map_with_prefetch(return_data_errors(read_volume), local_cases, workers)
    predictions = (v if isinstance(v, DataError) else segmenter.predict(v, keep_probabilities) for v in volumes)
    results = map_with_prefetch(return_data_errors(process), predictions, workers)
    results_by_rank = gather_lists([list(track_progress(results, len(local_cases), description))])
    return partition_errors([results_by_rank[index % world_size][index // world_size] for index in range(len(cases))])


def gather_lists[T](items: list[T]) -> list[T]:
    """Every rank's `items`, in rank order, on every rank."""
    if not distributed.is_initialized():
        return items
    lists: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(lists, items)
    return [item for rank_items in lists for item in rank_items]
