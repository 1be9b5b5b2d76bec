"""`brats report`."""

from pathlib import Path

from brats_lightning.datasets.source import DataSource
from brats_lightning.report.figures import check_figure_directory, write_figures
from brats_lightning.report.methods import get_patients, load_methods
from brats_lightning.report.page import is_report, render_report
from brats_lightning.report.plots import list_plots
from brats_lightning.report.sources import Datasets
from brats_lightning.report.subgroups import create_subgroups
from brats_lightning.runs.outputs import check_output_file
from brats_lightning.utils.files import expand_home, write_file
from brats_lightning.utils.logging import logger


def write_report(
    *runs: Path,
    output: Path = Path("report.html"),
    group_by: str | None = None,
    figures: Path | None = None,
    data: DataSource = DataSource(),  # noqa: B008
) -> Path:
    """Write one HTML page that works offline. Runs that differ only in seed or fold are one method.

    Args:
        runs: Run directories, or score files from `evaluate` or `test`. The first is the baseline.
        output: The page to write.
        group_by: Add subgroups by `grade`, `edition` or any column of the manifest.
        figures: A directory in which to write each plot as PDF and PNG, at column width.
        data: The dataset, if it has moved since the runs, or for subgroups of score files.
    """
    output, figures = expand_home(output), expand_home(figures) if figures else None
    check_output_file(output, ".html", "a report", is_report)
    methods = load_methods([expand_home(run) for run in runs])
    datasets = Datasets(methods, data, needs_cases=bool(group_by))
    datasets.check_output_outside(output, "--output")
    patients, plots = get_patients(methods), list_plots(methods)
    if figures:
        datasets.check_output_outside(figures, "--figures")
        check_figure_directory(figures, plots)
    subgroups = create_subgroups(patients.keys(), datasets, group_by) if group_by else None
    write_file(output, render_report(methods, patients, plots, datasets.cases, group_by, subgroups))
    if figures:
        write_figures(figures, plots, methods)
        logger.info(f"Figures: {figures.absolute()}")
    logger.info(f"Report: {output.absolute()}")
    return output
