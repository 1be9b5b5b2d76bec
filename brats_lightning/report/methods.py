"""A method: the runs that differ only in seed or fold, or one score file."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.metrics.summary import get_regions, get_score_names
from brats_lightning.report.results import Result, load_result
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.text import format_names

# Besides the seed and the fold, the settings that say where a run executes and what it logs.
_NON_DEFINING_KEY = re.compile(
    r"seed_everything|wandb\..*|data\.(fold|cache_dir|stage_dir|workers)|trainer\.(devices|num_nodes|default_root_dir)"
    r"|trainer\.(logger|profiler|log_every_n_steps|enable_progress_bar|enable_model_summary)(\..*)?"
)


class Method:
    """Scores by seed and case.

    Attributes:
        replicates: For each seed, its results, which have no case in common.
        cases: Those that every seed scored, so that seeds differ by training alone.
        omitted_case_count: The number of other cases.
    """

    def __init__(self, name: str, results: Sequence[Result]) -> None:
        self.name, self.results, self.replicates = name, list(results), _group_replicates(results)
        case_sets = [_unite_cases(replicate) for replicate in self.replicates]
        self.cases = sorted(set.intersection(*case_sets))
        if not self.cases:
            raise BratsError(f"No case was scored with every seed of {name}. Give the same folds for each seed.")
        self.omitted_case_count = len(set.union(*case_sets)) - len(self.cases)
        self.rows = [row for result in results for row in result.rows]
        self.regions, self.scores = get_regions(self.rows), get_score_names(self.rows)
        self._case_indices = {case: index for index, case in enumerate(self.cases)}
        # The extra last case stays NaN, and stands for any case that the method lacks.
        shape = len(self.replicates), len(self.cases) + 1, len(self.scores)
        self._values = {region: np.full(shape, np.nan) for region in self.regions}
        for seed_index, replicate in enumerate(self.replicates):
            for row in (row for result in replicate for row in result.rows if row["case"] in self._case_indices):
                values = [row.get(score, math.nan) for score in self.scores]
                self._values[row["region"]][seed_index, self._case_indices[row["case"]]] = values

    def get_values(self, score: str, region: str, cases: Sequence[str] | None = None) -> np.ndarray:
        """A (seed, case) array, with NaN where the score is undefined or absent."""
        indices = [self._case_indices.get(case, -1) for case in (self.cases if cases is None else cases)]
        if region not in self.regions or score not in self.scores:
            return np.full((len(self.replicates), len(indices)), np.nan)
        return self._values[region][:, indices, self.scores.index(score)]


def load_methods(paths: Sequence[Path]) -> list[Method]:
    if not paths:
        raise BratsError("Give at least one run directory or score file.")
    groups: list[list[Result]] = []
    for result in map(load_result, {path.resolve(): path for path in paths}.values()):
        if group := next((group for group in groups if _belongs_to(result, group)), None):
            group.append(result)
        else:
            groups.append([result])
    names = [_create_name(group) for group in groups]
    counts = Counter(names)
    return [
        Method(name if counts[name] == 1 else _append_count(str(group[0].path), group), group)
        for name, group in zip(names, groups, strict=True)
    ]


def get_defining_settings(result: Result) -> dict[str, Any]:
    items = result.settings.items()
    return {key: value for key, value in items if value is not None and not _NON_DEFINING_KEY.fullmatch(key)}


def get_patients(methods: Sequence[Method]) -> dict[str, str]:
    """Each scored case's patient: from the first split file that lists the case, or else from its name."""
    rows = [row for method in methods for result in method.results for row in result.split]
    listed = {row["case"]: row.get("patient") for row in reversed(rows)}
    cases = dict.fromkeys(case for method in methods for case in method.cases)
    return {case: (listed.get(case) or parse_case_id(case)[1]).casefold() for case in cases}


def _belongs_to(result: Result, group: Sequence[Result]) -> bool:
    first = group[0]
    if not result.run or (result.subset, result.is_fold) != (first.subset, first.is_fold):
        return False
    if get_defining_settings(result) != get_defining_settings(first):
        return False
    for other in group:
        if _get_seed(other) == _get_seed(result) and (repeated := sorted(other.cases & result.cases)):
            if result.is_fold:
                names = format_names(repeated)
                raise BratsError(
                    f"{other.path} and {result.path} are folds of one experiment, but both test on {names}."
                )
            return False  # A repeat of a seed would understate the variation between seeds.
    return True


def _get_seed(result: Result) -> object:
    """An unseeded run is a seed of its own."""
    seed = result.settings.get("seed_everything")
    return seed if type(seed) is int else result.path


def _group_replicates(results: Sequence[Result]) -> list[list[Result]]:
    """By seed. Seeds with no case in common, such as folds that each had their own, form one replicate."""
    results_by_seed: dict[object, list[Result]] = {}
    for result in results:
        results_by_seed.setdefault(_get_seed(result), []).append(result)
    replicates: list[list[Result]] = []
    for seed_results in results_by_seed.values():
        cases = _unite_cases(seed_results)
        if replicate := next((other for other in replicates if cases.isdisjoint(_unite_cases(other))), None):
            replicate += seed_results
        else:
            replicates.append(seed_results)
    return replicates


def _unite_cases(results: Sequence[Result]) -> set[str]:
    return set().union(*(result.cases for result in results))


def _create_name(results: Sequence[Result]) -> str:
    """`unet` for `unet-seed0` and `unet-seed1`, or for `unet/fold0` and `unet/fold1`."""
    paths = [Path(os.path.abspath(result.path)) for result in results]
    if len(paths) == 1:
        return paths[0].name if results[0].run else paths[0].stem
    for names in ([path.name for path in paths], [path.parent.name for path in paths]):
        stems = {re.sub(r"(?i)((^|[-_. ])(seed|fold|s|f)[-_=]?\d+)+$|[-_. ]?\d+$", "", name) for name in names}
        if len(stems) > 1:
            break
        if (stem := stems.pop()) not in ("", "runs"):
            return stem
    return _append_count(paths[0].name, results)


def _append_count(name: str, results: Sequence[Result]) -> str:
    return f"{name} and {len(results) - 1} more" if len(results) > 1 else name
