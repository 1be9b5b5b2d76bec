"""What each method is, and what limits a comparison of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from brats_lightning.metrics.summary import describe_rules
from brats_lightning.report.methods import Method, get_defining_settings
from brats_lightning.report.results import Result
from brats_lightning.report.tables import Table
from brats_lightning.utils.text import format_count, format_names

_NOT_RECORDED = "not recorded"


def describe_method(method: Method) -> dict[str, str]:
    """Facts by their titles."""
    first, results, rules = method.results[0], method.results, describe_rules(method.rows)
    if first.run is None:
        return {"Score file": str(first.path), "Rules": rules}
    runs = [result.run for result in results if result.run]
    roots = first.settings.get("data.root") or "data"
    split_sizes = ", ".join(f"{n} {name}" for name, n in Counter(row["subset"] for row in first.split).most_common())
    seconds = [max((row.get("seconds", 0) for row in run.read_history()), default=0) for run in runs]
    training_time = _format_duration(fmean(seconds)) + f" a run, {_format_duration(sum(seconds))} in all" * (
        len(runs) > 1
    )
    return {
        "Runs": ", ".join(str(result.path) for result in results),
        "Seeds": _join_distinct(result.settings.get("seed_everything") for result in results),
        "Network": _describe_component(first, "model.network"),
        "Data": _join_distinct(roots if isinstance(roots, list) else [roots]),
        "Split": split_sizes + f" (fold {first.settings.get('data.fold')})" * first.is_fold or _NOT_RECORDED,
        "Rules": rules,
        "Clean-up": _describe_component(first, "model.cleanup"),
        "Hardware": _join_distinct((run.read_state().get("hardware") or _NOT_RECORDED for run in runs), "; "),
        "Training time": training_time if all(seconds) else _NOT_RECORDED,
    }


def create_settings_table(methods: Sequence[Method]) -> Table:
    """The settings in which the methods' runs differ."""
    settings = {method.name: get_defining_settings(method.results[0]) for method in methods if method.results[0].run}
    keys = dict.fromkeys(key for values in settings.values() for key in values)
    rows = [[key, *(str(values.get(key, "-")) for values in settings.values())] for key in keys]
    differing_rows = [[key.replace(".init_args", ""), *cells] for key, *cells in rows if len(set(cells)) > 1]
    return Table(["Setting", *settings], differing_rows, len(settings) + 1)


def list_warnings(methods: Sequence[Method]) -> list[str]:
    def name_methods(predicate: Callable[[Method], Any]) -> str:
        return format_names([method.name for method in methods if predicate(method)])

    warnings = []
    if _have_different_rules(methods):
        rules = "; ".join(f"{method.name}: {describe_rules(method.rows)}" for method in methods)
        warnings.append(f"The results follow different rules, so their lesion-wise scores are not comparable. {rules}.")
    if names := name_methods(lambda method: any(row.get("input_checks") == "off" for row in method.rows)):
        warnings.append(f"Scored with input_checks off, so implausible scans were not refused: {names}.")
    if names := name_methods(lambda method: method.results[0].subset == "val"):
        warnings.append(f"Scored on the validation cases, which chose the checkpoint: {names}.")
    if any(method.cases != methods[0].cases for method in methods):
        warnings.append("The methods were scored on different cases, so compare them by their paired differences.")
    warnings += [
        f"{method.name} leaves out {format_count(method.omitted_case_count, 'case')} that only some seeds scored."
        for method in methods
        if method.omitted_case_count
    ]
    return warnings


def _have_different_rules(methods: Sequence[Method]) -> bool:
    """One result may mix cohorts and years, and older files name no cohort."""
    names_by_case = defaultdict(set)
    for row in (row for method in methods for row in method.rows):
        names_by_case[row["case"]].add(row["rules"])
    years_by_method = {frozenset(row["rules"][:4] for row in method.rows) for method in methods}
    return len(years_by_method) > 1 or any(
        len({name[:4] for name in names}) > 1 or len({name[5:] for name in names} - {""}) > 1
        for names in names_by_case.values()
    )


def describe_scored_cases(method: Method) -> str:
    first = method.results[0]
    if not first.is_fold:
        return {"test": "test cases", "val": "validation cases", "": "score file"}[first.subset]
    return f"held-out folds, {min(map(len, method.replicates))} of {first.settings.get('data.folds')}"


def _describe_component(result: Result, key: str) -> str:
    """A switch, or a class with its arguments."""
    if isinstance(value := result.settings.get(key), bool):
        return "on" if value else "off"
    arguments = {name.rpartition(".")[2]: v for name, v in result.settings.items() if name.startswith(f"{key}.")}
    class_name = str(arguments.pop("class_path", value or "")).rpartition(".")[2]
    text = ", ".join(f"{name}={argument}" for name, argument in arguments.items())
    return f"{class_name}({text})" if class_name and text else class_name or text or _NOT_RECORDED


def _join_distinct(values: Iterable[object], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(map(str, values)))


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
