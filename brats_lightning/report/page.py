"""Assemble the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_lightning.datasets.case import Case
from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.report import descriptions, score_tables
from brats_lightning.report.examples import create_examples
from brats_lightning.report.figures import render_svg
from brats_lightning.report.methods import Method
from brats_lightning.report.plots import Plot, get_method_colour
from brats_lightning.report.templating import has_title, render_template
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger

_TITLE = "Segmentation report"


def is_report(path: Path) -> bool:
    return has_title(path, _TITLE)


def render_report(
    methods: Sequence[Method],
    patients: Mapping[str, str],
    plots: Sequence[Plot],
    cases: Mapping[str, Case],
    group_by: str | None,
    subgroups: score_tables.Subgroups | None,
) -> bytes:
    try:
        examples, examples_error = create_examples(methods, cases), ""
    except BratsError as error:
        examples, examples_error = [], f"The report has no pictures of cases. {error}"
        logger.info(examples_error)
    for warning in (warnings := descriptions.list_warnings(methods)):
        logger.warning(warning)
    primary_scores, other_scores = (score_tables.list_scores(methods, is_primary) for is_primary in (True, False))
    figures: dict[str, list[tuple[str, bytes]]] = {}
    for plot in plots:
        figures.setdefault(plot.section, []).append((plot.title, render_svg(plot)))
    return render_template(
        "report.html",
        title=f"{_TITLE}: {methods[0].name}",
        methods=[
            {
                "name": method.name,
                "colour": get_method_colour(index),
                "mean_dice": score_tables.format_mean_dice(method),
                "case_count": len(method.cases),
                "scored_cases": descriptions.describe_scored_cases(method),
                "patient_count": len({patients[case] for case in method.cases}),
                "seed_count": len(method.replicates),
                "facts": descriptions.describe_method(method),
            }
            for index, method in enumerate(methods)
        ],
        warnings=warnings,
        settings=descriptions.create_settings_table(methods),
        means=score_tables.create_means_table(methods, primary_scores),
        other_means=other_scores and score_tables.create_means_table(methods, other_scores),
        intervals=score_tables.create_intervals_table(methods, patients),
        comparisons=score_tables.compare_methods(methods, patients),
        group_by=group_by,
        subgroup_means=subgroups and score_tables.create_means_table(methods, primary_scores, subgroups),
        subgroup_comparisons=subgroups and score_tables.compare_methods(methods, patients, subgroups),
        figures=figures,
        case_tables={
            SCORE_COLUMNS[score].title: score_tables.create_case_table(methods, score, subgroups)
            for score in primary_scores
        },
        examples=examples,
        examples_error=examples_error,
    )
