"""Draw the report's plots. A method has one colour in all of them."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from brats_lightning.metrics.columns import SCORE_COLUMNS
from brats_lightning.report.methods import Method
from brats_lightning.report.score_tables import list_regions, list_scores
from brats_lightning.report.statistics import compute_nan_mean

_CURVE_TITLES = {"loss": "Loss", "dice": "Dice", "iou": "IoU", "accuracy": "Voxel accuracy"}

_History = list[dict[str, float]]


class Plot(NamedTuple):
    """`name` is the stem of its files."""

    section: str
    name: str
    title: str
    draw: Callable[[Axes], None]


def get_method_colour(index: int) -> str:
    return colors.to_hex(colormaps["tab20"](index % 10 * 2 + index // 10 % 2))


def list_plots(methods: Sequence[Method]) -> list[Plot]:
    """Those for which there is data."""
    plots = [
        Plot("distributions", score, SCORE_COLUMNS[score].title, partial(_draw_distribution, methods, score))
        for score in list_scores(methods, is_primary=True)
    ]
    regions = list_regions(methods)
    stems = [re.sub(r"[^\w-]", "_", region)[:64] for region in regions]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{index}_{stem}" for index, stem in enumerate(stems, start=1)]
    for region, stem in zip(regions, stems, strict=True):
        if not all(np.isnan(method.get_values("true_ml", region)).all() for method in methods):
            plots.append(Plot("volumes", f"volume_{stem}", region, partial(_draw_volumes, methods, region)))
            plots.append(Plot("sizes", f"dice_by_size_{stem}", region, partial(_draw_dice_by_size, methods, region)))
    histories = [[result.run.read_history() for result in method.results if result.run] for method in methods]
    keys = {key for method_histories in histories for history in method_histories for row in history for key in row}
    for name, title in _CURVE_TITLES.items():
        if keys & {f"train/{name}", f"val/{name}"}:
            plots.append(Plot("curves", f"training_{name}", title, partial(_draw_curves, histories, name)))
    return plots


def _draw_distribution(methods: Sequence[Method], score: str, axes: Axes) -> None:
    """A box for each method and region, with every case as a dot."""
    regions, width, random = list_regions(methods), 0.8 / len(methods), np.random.default_rng(0)
    points = []
    for index, method in enumerate(methods):
        samples = [_get_case_values(method, score, region) for region in regions]
        samples = [sample[np.isfinite(sample)] for sample in samples]
        positions = np.arange(len(regions)) - 0.4 + width * (index + 0.5)
        axes.boxplot(
            samples,
            positions=positions,
            widths=0.7 * width,
            showfliers=False,
            manage_ticks=False,
            medianprops={"color": "black"},
        )
        values = np.concatenate(samples)
        jitter = random.uniform(-0.25, 0.25, len(values)) * width
        points.append((np.repeat(positions, list(map(len, samples))) + jitter, values))
    _draw_dots(axes, points)
    is_crowded = sum(map(len, regions)) + 2 * len(regions) > 36
    rotation: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(len(regions)), regions, **rotation)
    axes.set_xlim(-0.5, len(regions) - 0.5)
    if SCORE_COLUMNS[score].valid_range[1] > 1:  # The penalty for one missed region would flatten all other distances.
        _set_log_scale(axes, "y", max(values.max(initial=0) for _, values in points), linear_below=1)


def _draw_volumes(methods: Sequence[Method], region: str, axes: Axes) -> None:
    pairs = [[_get_case_values(method, name, region) for name in ("true_ml", "predicted_ml")] for method in methods]
    _draw_dots(axes, pairs)
    largest = float(np.nanmax(np.concatenate(pairs, axis=1)))
    axes.plot([0, 2 * largest + 1], [0, 2 * largest + 1], color="black", linewidth=0.6)
    for axis in "xy":
        _set_log_scale(axes, axis, largest, linear_below=0.1)
    axes.set(xlabel="True volume (ml)", ylabel="Predicted volume (ml)")


def _draw_dice_by_size(methods: Sequence[Method], region: str, axes: Axes) -> None:
    pairs = [[_get_case_values(method, name, region) for name in ("true_ml", "dice")] for method in methods]
    _draw_dots(axes, pairs)
    _set_log_scale(axes, "x", float(np.nanmax(np.concatenate(pairs, axis=1)[0])), linear_below=0.1)
    axes.set(xlabel="True volume (ml)", ylabel="Dice", ylim=(-0.04, 1.04))


def _draw_curves(histories: Sequence[Sequence[_History]], name: str, axes: Axes) -> None:
    for index, method_histories in enumerate(histories):
        for history in method_histories:
            for key, style in ((f"train/{name}", "--"), (f"val/{name}", "-")):
                points = np.array([(row.get("epoch", np.nan) + 1, row[key]) for row in history if key in row])
                marker = "." if len(points) < 20 else ""
                axes.plot(*points.reshape(-1, 2).T, style, marker=marker, color=get_method_colour(index), linewidth=1)
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _get_case_values(method: Method, score: str, region: str) -> np.ndarray:
    return compute_nan_mean(method.get_values(score, region), 0)


def _draw_dots(axes: Axes, points: Sequence[Sequence[np.ndarray]]) -> None:
    """`points` holds each method's x and y. They are drawn in random order, so that no method hides another."""
    counts = [len(x) for x, _ in points]
    colours = colors.to_rgba_array([get_method_colour(index) for index in range(len(points))]).repeat(counts, axis=0)
    order, is_dense = np.random.default_rng(0).permutation(sum(counts)), sum(counts) > 400
    x, y = np.concatenate(points, axis=1)[:, order]
    # As vectors, thousands of dots would make the page slow to open.
    axes.scatter(x, y, 3 if is_dense else 14, colours[order], alpha=0.6, linewidths=0, rasterized=is_dense)


def _set_log_scale(axes: Axes, axis: str, largest: float, linear_below: float) -> None:
    """With a linear part that holds 0, and with plain labels, since Matplotlib's need mathtext."""
    limit = 1.4 * max(largest, 10 * linear_below)
    ticks = [0.0, *(linear_below * 10.0 ** np.arange(int(np.log10(limit / linear_below)) + 1))]
    getattr(axes, f"set_{axis}scale")("symlog", linthresh=linear_below, linscale=0.4)
    getattr(axes, f"set_{axis}ticks")(ticks, [f"{tick:g}" for tick in ticks])
    getattr(axes, f"{axis}axis").set_minor_locator(NullLocator())
    axes.set(**{f"{axis}lim": (-0.3 * linear_below, limit)})
