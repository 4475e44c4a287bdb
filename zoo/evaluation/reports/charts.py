"""The charts of the reports, TensorBoard and `lr_find`. Each `plot_*` function returns an SVG or PNG file."""

import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

BLUE, ORANGE, GRAY = "#2563a8", "#d9730d", "#8a919c"
RC_PARAMS: Any = {
    "text.parse_math": False,  # dollar signs in class names are not mathtext
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}
MAX_SCATTER_POINTS = 1500
TRIAL_STYLES: dict[str, dict[str, Any]] = {
    "completed": {"ls": "", "marker": "o", "color": BLUE, "alpha": 0.7},
    "pruned": {"ls": "", "marker": "o", "color": GRAY, "fillstyle": "none"},
    "no score": {"ls": "", "marker": "x", "color": GRAY},
    "recipe": {"ls": "", "marker": "*", "color": ORANGE, "markersize": 12},
}


def _create_axes(x_label: str, y_label: str, size: tuple[float, float] = (4.7, 3.2)) -> Any:
    return Figure(size, layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def _render_axes(axes: Any, format: str = "svg") -> bytes:
    """Return the figure of `axes` as an image file, with a legend if anything in it has a label."""
    if axes.get_legend_handles_labels()[0] and not axes.get_legend():
        axes.legend()
    with BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes.figure.savefig(file, format=format, dpi=120)
        return file.getvalue()


@matplotlib.rc_context(RC_PARAMS)
def plot_curves(x_label: str, y_label: str, curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> bytes:
    """Plot one or two named curves, each given as (x values, y values)."""
    axes = _create_axes(x_label, y_label)
    for (name, (xs, ys)), color in zip(curves.items(), (BLUE, ORANGE), strict=False):
        axes.plot(xs, ys, marker="o" if len(xs) < 25 else "", ms=3, color=color, label=name)
    return _render_axes(axes)


@matplotlib.rc_context(RC_PARAMS)
def plot_forecast(history: np.ndarray, targets: np.ndarray, forecast: Sequence[np.ndarray], level: float) -> bytes:
    """Plot a series around an origin, with a `forecast` of (lower bound, median, upper bound) at coverage `level`."""
    axes = _create_axes("steps from the origin", "")
    steps, (low, median, high) = 1 + np.arange(len(targets)), forecast
    axes.plot(
        np.arange(1 - len(history), 1 + len(targets)),
        np.append(history, targets),
        ".-",
        color=GRAY,
        lw=1,
        ms=2,
        label="observed",
    )
    axes.plot(steps, median, ".-", color=BLUE, ms=3, label="forecast")
    axes.fill_between(steps, low, high, color=BLUE, alpha=0.2, label=f"{level:.0%} interval")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=0.8)
    return _render_axes(axes)


@matplotlib.rc_context(RC_PARAMS)
def plot_reliability_diagram(probabilities: np.ndarray, frequencies: np.ndarray, counts: np.ndarray) -> bytes:
    """Plot each bin's observed frequency against its mean predicted probability."""
    axes = _create_axes("predicted probability", "observed frequency")
    axes.plot([0, 1], [0, 1], "--", color=GRAY, label="perfect calibration")
    axes.plot(probabilities, frequencies, color=BLUE, lw=1)
    axes.scatter(probabilities, frequencies, 12 + 160 * counts / counts.max(), BLUE, label="model (area: samples)")
    return _render_axes(axes)


@matplotlib.rc_context(RC_PARAMS)
def plot_scatter(x_label: str, y_label: str, xs: np.ndarray, ys: np.ndarray, slope: float) -> bytes:
    """Plot points, and the line through the origin with `slope`, on which a perfect model's would lie."""
    axes = _create_axes(x_label, y_label)
    stride = 1 + len(xs) // MAX_SCATTER_POINTS
    axes.plot(xs[::stride], ys[::stride], ".", color=BLUE, alpha=0.35, mew=0)
    x_limits = np.array([xs.min(), xs.max()])
    axes.plot(x_limits, slope * x_limits, "--", color=GRAY)
    axes.locator_params(nbins=5)
    return _render_axes(axes)


@matplotlib.rc_context(RC_PARAMS)
def plot_trials(
    name: str, metric: str, points: Sequence[tuple[str, Any, float | None]], recipe_value: Any, is_log: bool
) -> bytes:
    """Plot (kind, value, score) points, whose kinds are keys of TRIAL_STYLES.

    Values are all strings or all numbers. `recipe_value` is None if it is not on that axis.
    """
    axes = _create_axes(name, metric, (4.7, 3.6))
    visible_points = [point for point in points if point[1] is not None]
    transform = axes.get_xaxis_transform()  # x in data units, y from 0 to 1
    if is_log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # the default formatters write mathtext
        axes.xaxis.set_minor_formatter("")
        values = [value for _, value, _ in visible_points]
        axes.set_xticks(sorted({float(f"{tick:.2g}") for tick in np.geomspace(min(values), max(values), 4)}))
    if recipe_value is not None:
        axes.plot([recipe_value] * 2, [0, 1], ":", color=ORANGE, transform=transform)
    for label, style in TRIAL_STYLES.items():
        values = [value for kind, value, _ in visible_points if kind == label]
        if values and label == "no score":
            axes.plot(values, [0.03] * len(values), transform=transform, label=label, **style)
        elif values:
            axes.plot(values, [score for kind, _, score in visible_points if kind == label], label=label, **style)
    for kind, value, score in points:
        if kind == "recipe" and value is None:
            axes.axhline(score or 0, ls=":", color=ORANGE, label="recipe")
    axes.margins(0.08, 0.12)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=0.8, handletextpad=0.2)
    return _render_axes(axes)


@matplotlib.rc_context(RC_PARAMS)
def plot_confusion_matrix(matrix: np.ndarray, names: Sequence[str]) -> bytes:
    """Plot `matrix` as a heatmap, with each row normalized."""
    axes = _create_axes("predicted", "true", (5.5, 5))
    axes.imshow(matrix / matrix.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
    if len(names) <= 30:
        axes.set_xticks(range(len(names)), [name[:20] for name in names], rotation=90)
        axes.set_yticks(range(len(names)), [name[:20] for name in names])
    return _render_axes(axes, "png")


@matplotlib.rc_context(RC_PARAMS)
def plot_lr_sweep(learning_rates: np.ndarray, losses: np.ndarray, suggestion: float) -> bytes:
    """Plot the loss against the learning rate, and mark the suggested rate."""
    axes = _create_axes("log10(learning rate)", "smoothed training loss", (6, 4))
    axes.plot(np.log10(learning_rates), losses, color=BLUE)
    axes.axvline(np.log10(suggestion), ls="--", color=ORANGE, label=f"suggested: {suggestion:g}")
    return _render_axes(axes, "png")
