"""Turn plots into SVG for the page, and into PDF and PNG files for a paper."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from brats_lightning.report.methods import Method
from brats_lightning.report.plots import Plot, get_method_colour
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import write_file

COLUMN_WIDTH_INCHES = 3.5
_HEIGHT_INCHES, _LEGEND_ROW_INCHES, _LEGEND_ROW_CHARACTERS = 2.6, 0.17, 52
_CREATOR = "brats-lightning"
_METADATA = {"pdf": {"Creator": _CREATOR, "CreationDate": None}, "png": {"Software": _CREATOR}}
_STYLE = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 8,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": _CREATOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


def render_svg(plot: Plot) -> bytes:
    with _use_style():
        figure, content = _create_figure(plot, _HEIGHT_INCHES), io.BytesIO()
        # A layout engine would draw the figure twice.
        is_rotated = any(label.get_rotation() for label in figure.axes[0].get_xticklabels())
        figure.subplots_adjust(left=0.16, right=0.97, bottom=0.3 if is_rotated else 0.16, top=0.9)
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return content.getvalue()


def check_figure_directory(directory: Path, plots: Sequence[Plot]) -> None:
    """Refuse to replace any file but a figure of an earlier report."""
    if directory.exists() and not directory.is_dir():
        raise BratsError(f"--figures {directory} must be a directory.")
    for path in (directory / f"{plot.name}.{suffix}" for plot in plots for suffix in _METADATA):
        if path.exists() and not (path.is_file() and _CREATOR.encode() in path.read_bytes()):
            raise BratsError(
                f"--figures would replace {path}, which is not a figure of ours. Choose another directory."
            )


def write_figures(directory: Path, plots: Sequence[Plot], methods: Sequence[Method]) -> None:
    """Each plot as PDF and PNG, with a legend if there are several methods."""
    names = [method.name for method in methods] if len(methods) > 1 else []
    column_count = max(min(_LEGEND_ROW_CHARACTERS // (max(map(len, names), default=0) + 6), len(names)), 1)
    legend_inches = _LEGEND_ROW_INCHES * -(-len(names) // column_count)
    with _use_style():
        for plot in plots:
            figure = _create_figure(plot, _HEIGHT_INCHES + legend_inches)
            figure.set_layout_engine("constrained")
            if names:
                handles = [Patch(color=get_method_colour(index)) for index in range(len(names))]
                labels = [name if len(name) <= 46 else f"...{name[-43:]}" for name in names]
                figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
            for suffix, metadata in _METADATA.items():
                figure.savefig(content := io.BytesIO(), format=suffix, dpi=300, metadata=metadata)
                write_file(directory / f"{plot.name}.{suffix}", content.getvalue())
                figure.set_layout_engine("none")  # The next format keeps this layout.


@contextmanager
def _use_style() -> Iterator[None]:
    """Matplotlib's defaults come first, because a user's `text.usetex` would run names through LaTeX."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+")
        yield


def _create_figure(plot: Plot, height_inches: float) -> Figure:
    figure = Figure(figsize=(COLUMN_WIDTH_INCHES, height_inches))
    axes = figure.add_subplot(axisbelow=True)
    axes.set_title(plot.title, y=1)
    axes.grid(axis="y", alpha=0.25)
    plot.draw(axes)
    return figure
