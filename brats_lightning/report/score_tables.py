"""The report's tables of scores."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.metrics.summary import Estimate, estimate_means, format_score
from brats_lightning.report import statistics
from brats_lightning.report.methods import Method
from brats_lightning.report.statistics import compute_nan_mean
from brats_lightning.report.tables import Table

# Beyond this, all pairs would be too many to read, and the correction would leave little power.
MAX_METHODS_FOR_ALL_PAIRS = 4

# The cases of each subgroup, by its name.
Subgroups = Mapping[str, Sequence[str]]


@dataclass
class Comparison:
    """`method` minus `baseline`."""

    baseline: Method
    method: Method
    shared_case_count: int
    table: Table


def list_regions(methods: Sequence[Method]) -> list[str]:
    return list(dict.fromkeys(region for method in methods for region in method.regions))


def list_scores(methods: Sequence[Method], is_primary: bool) -> list[str]:
    names = {score for method in methods for score in method.scores}
    return [name for name, column in SCORE_COLUMNS.items() if name in names and column.is_primary == is_primary]


def compute_case_means(method: Method, score: str, cases: Sequence[str] | None = None) -> np.ndarray:
    """For each case, the mean over regions of the mean over seeds."""
    return compute_nan_mean([compute_nan_mean(method.get_values(score, r, cases), 0) for r in method.regions], 0)


def format_mean_dice(method: Method) -> str:
    region_means = [compute_nan_mean(method.get_values("dice", region), 1) for region in method.regions]
    return _format_spread(compute_nan_mean(region_means, 0), "dice")


def create_means_table(methods: Sequence[Method], scores: Sequence[str], subgroups: Subgroups | None = None) -> Table:
    """The mean and deviation over seeds of the mean over cases."""
    rows = []
    for (prefix, cases), method in itertools.product(_list_case_sets(subgroups), methods):
        for region in method.regions:
            if case_count := np.count_nonzero(~np.isnan(method.get_values("dice", region, cases)[0])):
                cells = [_format_spread(compute_nan_mean(method.get_values(s, region, cases), 1), s) for s in scores]
                rows.append([*prefix, method.name, region, str(case_count), *cells])
    keys = ["Subgroup"] * bool(subgroups) + ["Method", "Region"]
    return Table([*keys, "Cases", *(SCORE_COLUMNS[score].title for score in scores)], rows, len(keys))


def create_intervals_table(methods: Sequence[Method], patients: Mapping[str, str]) -> Table:
    """By patient. One seed gets the bootstrap that `brats test` prints, and several get a t interval."""
    arrays = {}
    for score, method in itertools.product(list_scores(methods, is_primary=True), methods):
        case_patients = [patients[case] for case in method.cases]
        for region in method.regions if score in method.scores else ():
            (array,) = statistics.average_by_patient([method.get_values(score, region)], case_patients)
            arrays[score, method.name, region] = array
    single_seed_keys = [key for key, array in arrays.items() if len(array) == 1]
    bootstraps = dict(zip(single_seed_keys, estimate_means(arrays[key][0] for key in single_seed_keys), strict=True))
    rows = []
    for (score, name, region), array in arrays.items():
        mean, median, low, high = bootstraps.get((score, name, region)) or _estimate_over_seeds(array, score)
        cells = format_score(mean, score), _format_interval(low, high, score), format_score(median, score)
        rows.append([SCORE_COLUMNS[score].title, name, region, str(array.shape[1]), *cells])
    return Table(["Score", "Method", "Region", "Patients", "Mean", "95% interval", "Median"], rows, 3)


def compare_methods(
    methods: Sequence[Method], patients: Mapping[str, str], subgroups: Subgroups | None = None
) -> list[Comparison]:
    """Paired differences by patient. All the tests of one call are one family for Holm's correction."""
    pairs = list(itertools.combinations(methods, 2))
    comparisons, tested_rows = [], []
    for baseline, method in pairs if len(methods) <= MAX_METHODS_FOR_ALL_PAIRS else pairs[: len(methods) - 1]:
        shared_cases = set(baseline.cases) & set(method.cases)
        # A signed-rank test can't include the variation between seeds, so with seeds it would overstate the evidence.
        has_wilcoxon = len(baseline.replicates) == len(method.replicates) == 1
        keys = ["Subgroup"] * bool(subgroups) + ["Score", "Region"]
        header = [*keys, "Patients", "Mean difference", "95% interval", "p", *["Wilcoxon p"] * has_wilcoxon, "Holm p"]
        table = Table(header, [], len(keys))
        for prefix, subgroup_cases in _list_case_sets(subgroups):
            cases = sorted(shared_cases.intersection(subgroup_cases or shared_cases))
            case_patients = [patients[case] for case in cases]
            for score, region in itertools.product(list_scores(methods, is_primary=True), baseline.regions):
                values = [compared.get_values(score, region, cases) for compared in (baseline, method)]
                before, after = statistics.average_by_patient(values, case_patients)
                if not before.size:
                    continue
                test = statistics.compute_t_test(after, -before)
                row = [*prefix, SCORE_COLUMNS[score].title, region, str(before.shape[1])]
                row += [format_score(test.mean, score, "+"), _format_interval(test.low, test.high, score, "+")]
                row.append(_format_p_value(test.p_value))
                if has_wilcoxon:
                    is_testable = not math.isnan(test.p_value)
                    p_value = statistics.compute_wilcoxon_p_value((after - before)[0]) if is_testable else math.nan
                    row.append(_format_p_value(p_value))
                table.rows.append(row)
                tested_rows.append((row, test.p_value))
        comparisons.append(Comparison(baseline, method, len(shared_cases), table))
    for (row, _), p_value in zip(tested_rows, statistics.adjust_holm([p for _, p in tested_rows]), strict=True):
        row.append(_format_p_value(p_value))
    return comparisons


def create_case_table(methods: Sequence[Method], score: str, subgroups: Subgroups | None = None) -> Table:
    """One row for each case, with means over seeds."""
    cases = sorted({case for method in methods for case in method.cases})
    columns = [("Case", cases)]
    if subgroups:
        subgroup_names = {case: name for name, members in subgroups.items() for case in members}
        columns.append(("Subgroup", [subgroup_names[case] for case in cases]))
    text_column_count = len(columns)

    def add_column(title: str, values: np.ndarray, column: str = score, sign: str = "") -> None:
        if not np.isnan(values).all():
            columns.append((title, [format_score(value, column, sign) for value in values.tolist()]))

    for method in methods:
        prefix = f"{method.name}\n" * (len(methods) > 1)
        means = compute_case_means(method, score, cases)
        if len(method.regions) > 1:
            add_column(f"{prefix}Mean", means)
        for region in method.regions:
            add_column(prefix + region, compute_nan_mean(method.get_values(score, region, cases), 0))
        if method is not methods[0] and set(method.regions) == set(methods[0].regions):
            with np.errstate(invalid="ignore"):
                add_column(f"{prefix}Difference", means - compute_case_means(methods[0], score, cases), sign="+")
    for region in list_regions(methods):
        volumes = np.concatenate([method.get_values("true_ml", region, cases) for method in methods])
        add_column(f"True ml\n{region}", compute_nan_mean(volumes, 0), "true_ml")
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return Table([title for title, _ in columns], rows, text_column_count)


def _list_case_sets(subgroups: Subgroups | None) -> list[tuple[list[str], Sequence[str] | None]]:
    """The leading cells and the cases of each part of a table. None stands for all cases."""
    return [([name], cases) for name, cases in subgroups.items()] if subgroups else [([], None)]


def _estimate_over_seeds(array: np.ndarray, score: str) -> Estimate:
    test = statistics.compute_t_test(array)
    median = float(np.median(array.mean(axis=0))) if array.size else math.nan
    return Estimate(test.mean, median, *np.clip([test.low, test.high], *SCORE_COLUMNS[score].valid_range))


def _format_spread(seed_means: np.ndarray, score: str) -> str:
    mean, defined = format_score(float(compute_nan_mean(seed_means, 0)), score), seed_means[~np.isnan(seed_means)]
    has_spread = len(defined) > 1 and np.isfinite(defined).all()
    return f"{mean} ± {format_score(defined.std(ddof=1), score)}" if has_spread else mean


def _format_interval(low: float, high: float, score: str, sign: str = "") -> str:
    return "n/a" if math.isnan(low) else f"{format_score(low, score, sign)} to {format_score(high, score, sign)}"


def _format_p_value(p_value: float) -> str:
    return "n/a" if math.isnan(p_value) else f"{p_value:.3g}"
