"""Find the scans and attributes of the cases that were scored."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.source import DataSource
from brats_lightning.report.methods import Method
from brats_lightning.task import Task
from brats_lightning.utils.errors import DataError


class Datasets:
    """The datasets of the methods' runs, or the `given` one in their place. Any of them may be missing.

    Attributes:
        cases: The valid cases, by id.
        errors: What discovery found wrong.
    """

    def __init__(self, methods: Sequence[Method], given: DataSource, needs_cases: bool) -> None:
        self.cases: dict[str, Case] = {}
        self.errors: list[DataError] = []
        self._sources = [given]
        searches: list[tuple[DataSource, Task | None]] = []
        for run in filter(None, (method.results[0].run for method in methods)):
            self._sources.append(run.resolve_data_source(DataSource()))
            # An exclusion only hides cases that were not scored, and is an error if the case has since been deleted.
            if (search := (replace(run.resolve_data_source(given), exclude=[]), run.read_task())) not in searches:
                searches.append(search)
        if not searches and (given.root or needs_cases):
            searches.append((given, None))
        for source, task in searches:
            result = discover_cases(source.roots, source.edition, task=task)
            self.cases = {case.id: case for case in result.cases} | self.cases
            self.errors += result.errors

    def check_output_outside(self, output: Path, option: str) -> None:
        roots = [root for source in self._sources for root in source.roots]
        DataSource(roots).check_output_outside_dataset(list(self.cases.values()), output, option)
