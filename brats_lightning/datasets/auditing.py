"""Questions about a dataset as a whole: its task, and which of its cases are implausible."""

from collections.abc import Sequence

from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.input_checks import check_dataset
from brats_lightning.datasets.source import EXCLUDE_ADVICE, DataSource, parse_names
from brats_lightning.datasets.volume import CaseMetadata
from brats_lightning.presets.tasks import GLIOMA, merge_tasks
from brats_lightning.task import Task
from brats_lightning.utils.errors import DataError, raise_data_errors


def detect_task(source: DataSource) -> Task:
    """The task of the labelled cases' editions, merged."""
    result = discover_cases(source.roots, source.edition, parse_names(source.exclude))
    raise_data_errors(result.errors, EXCLUDE_ADVICE)
    tasks = dict.fromkeys(case.edition.task for case in result.cases if case.edition and case.label)
    return merge_tasks(list(tasks) or [GLIOMA])


def find_implausible_cases(cases: Sequence[CaseMetadata], modalities: Sequence[str]) -> list[DataError]:
    """The errors of the input checks, for the scans of `modalities`."""
    paths = [{name: scan.path for name, scan in m.case.scans.items() if name in modalities} for m in cases]
    may_have_skull = [bool(metadata.case.edition and metadata.case.edition.may_have_skull) for metadata in cases]
    errors = check_dataset([metadata.statistics for metadata in cases], paths, may_have_skull)
    return [DataError(e.path, e.message, metadata.case.id) for metadata, e in zip(cases, errors, strict=True) if e]
