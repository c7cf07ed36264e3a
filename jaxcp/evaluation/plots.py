"""Plots of intervals and probabilities. Each draws on `ax` or on a new figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxcp.conformal.ranks import Confidence
from jaxcp.data.arrays import Vector, validate_targets
from jaxcp.evaluation.metrics import (
    check_integer,
    check_single_level,
    compute_miss_distances,
    coverage,
    split_bounds,
    validate_levels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INTERVAL_COLOR, LINE_COLOR, MISS_COLOR = "#9ecae1", "#3182bd", "#d95f02"
TREND_POINT_COUNT = 101
TREND_BANDWIDTH = 0.04


def plot_intervals(
    y: Vector,
    intervals: ArrayLike,
    predictions: Vector | None = None,
    *,
    max_rows: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """Each row's interval and target, in order of the prediction, with the misses marked.

    Without `predictions`, rows are ordered by their interval's midpoint. At most `max_rows` rows
    are drawn, evenly spaced in this order. Unbounded intervals extend to the edge of the plot.
    """
    check_single_level(intervals)
    check_integer("max_rows", max_rows)
    missed = compute_miss_distances(y, intervals) > 0
    targets, bounds = validate_targets(y, len(missed)), np.array(split_bounds(intervals))
    finite = np.append(bounds[np.isfinite(bounds)], targets)
    lower, upper = bounds.clip(finite.min(), finite.max())
    centers = (lower + upper) / 2
    if predictions is not None:
        centers = validate_targets(predictions, len(targets))
    sampled = np.linspace(0, len(targets) - 1, min(max_rows, len(targets))).round().astype(int)
    indices = np.argsort(centers, kind="stable")[sampled]
    x, missed, targets = np.arange(len(indices)), missed[indices], targets[indices]

    ax = _get_or_create_axes(ax)
    ax.vlines(x, lower[indices], upper[indices], color=INTERVAL_COLOR, label="interval")
    if predictions is not None:
        ax.plot(x, centers[indices], color=LINE_COLOR, linewidth=1, label="prediction")
    ax.plot(x[~missed], targets[~missed], ".", color="0.2", markersize=3, label="inside")
    ax.plot(x[missed], targets[missed], "x", color=MISS_COLOR, markersize=5, label="missed")
    order = "midpoint" if predictions is None else "prediction"
    ax.set(xlabel=f"rows, by {order}", ylabel="target")
    ax.legend()
    return ax


def plot_coverage(
    y: Vector,
    intervals: ArrayLike,
    confidence: Confidence,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coverage against confidence, for intervals of shape (levels, rows, 2).

    The grey band spans two binomial standard errors around the diagonal. To compare methods, draw
    each on the same `ax` with its `label`.
    """
    covered = np.atleast_1d(coverage(y, intervals))
    levels = np.atleast_1d(validate_levels(confidence, intervals))
    order = np.argsort(levels)
    levels, covered = levels[order], covered[order]

    ax = _get_or_create_axes(ax)
    if not ax.has_data():
        margin = 2 * np.sqrt(levels * (1 - levels) / len(y))
        ax.fill_between(levels, levels - margin, np.minimum(levels + margin, 1), color="0.9")
        ax.plot(levels, levels, "--", color="0.5", linewidth=1, label="nominal")
    ax.plot(levels, covered, "o-", markersize=4, label=label or "measured")
    ax.set(xlabel="confidence", ylabel="coverage")
    _add_legend(ax)
    return ax


def plot_reliability(
    table: pd.DataFrame, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The observed fraction against the predicted probability, from the table of `reliability`.

    Each bar spans two standard errors of a perfectly calibrated bin. To compare models, draw
    each on the same `ax` with its `label`.
    """
    if not {"rows", "predicted", "observed"} <= set(getattr(table, "columns", ())):
        raise ValueError("table lacks rows, predicted or observed. Pass a table from reliability.")
    predicted, observed = table["predicted"], table["observed"]
    margin = 2 * np.sqrt(predicted * (1 - predicted) / table["rows"])

    ax = _get_or_create_axes(ax)
    if not ax.has_data():
        ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="calibrated")
    ax.errorbar(predicted, observed, margin, fmt="o-", markersize=4, label=label or "measured")
    ax.set(xlabel="predicted probability", ylabel="observed fraction", ylim=(-0.03, 1.03))
    _add_legend(ax)
    return ax


def plot_standard_errors(
    probabilities: Vector, standard_errors: Vector, correct: Vector, *, ax: Axes | None = None
) -> Axes:
    """Each row's predicted probability of one class against its standard error, with a trend.

    `correct` marks the correctly classified rows, which are drawn in a different color.
    """
    x, y = np.asarray(probabilities, float), np.asarray(standard_errors, float)
    correct = np.asarray(correct)
    if x.ndim != 1 or not x.size or not x.shape == y.shape == correct.shape:
        raise ValueError(
            f"The arguments have shapes {x.shape}, {y.shape} and {correct.shape}. Pass one value "
            "for each row: the column of one class, such as probabilities[:, 1]."
        )
    if correct.dtype != bool:
        raise ValueError("correct must be True or False. Pass model.predict(X) == y.")
    if not ((x >= 0) & (x <= 1) & np.isfinite(y)).all():
        raise ValueError("Pass probabilities from 0 to 1, and then finite standard errors.")

    ax = _get_or_create_axes(ax)
    ax.plot(x[correct], y[correct], ".", color=LINE_COLOR, markersize=4, alpha=0.4, label="right")
    ax.plot(x[~correct], y[~correct], "x", color=MISS_COLOR, markersize=5, label="wrong")
    ax.plot(*_fit_trend(x, y), color="0.2", linewidth=1.5, label="trend")
    ax.set(xlabel="predicted probability", ylabel="standard error", xlim=(-0.02, 1.02))
    ax.legend()
    return ax


def plot_over_time(
    covered: pd.DataFrame,
    sizes: pd.DataFrame,
    size_name: str,
    confidence: float,
    window: int,
    figure: Figure | None = None,
) -> Figure:
    """Plot rolling means. Each frame has one column per run, and is indexed by time or by row."""
    figure = _create_figure() if figure is None else figure
    window = min(window, len(covered))
    upper, lower = figure.subplots(2, sharex=True)
    for name in covered:
        style = {"color": MISS_COLOR if name == "static" else LINE_COLOR, "linewidth": 1.2}
        upper.plot(100 * covered[name].rolling(window).mean(), label=name, **style)
        lower.plot(sizes[name].rolling(window).mean(), **style)
    upper.axhline(100 * confidence, color="0.3", linestyle="--", linewidth=1, label="nominal")
    upper.set(ylabel="coverage (%)")
    upper.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    lower.set(ylabel=size_name, ylim=(0, None))
    label_time_axis(lower, covered.index, f"; each point is the mean of the last {window:,} rows")
    return figure


def choose_window(row_count: int) -> int:
    """Return 5% of the rows, or more if that is too few to estimate a coverage."""
    return max(row_count // 20, min(row_count // 2, 50), 1)


def label_time_axis(ax: Axes, index: pd.Index, suffix: str = "") -> None:
    from matplotlib.dates import ConciseDateFormatter

    ax.set_xlabel(("row" if isinstance(index, pd.RangeIndex) else "time") + suffix)
    if isinstance(index, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _fit_trend(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a local linear regression, with equal weight for each non-empty 1% bin of `x`.

    With equal weight per row, the many rows at 0 and 1 would bias the interior downwards.
    """
    rounded = np.round(x * (TREND_POINT_COUNT - 1))
    _, bins, counts = np.unique(rounded, return_inverse=True, return_counts=True)
    x, y = (np.bincount(bins, values) / counts for values in (x, y))
    grid = np.linspace(x.min(), x.max(), TREND_POINT_COUNT)
    weights = np.exp(-0.5 * np.square((grid[:, None] - x) / TREND_BANDWIDTH))
    weights /= weights.sum(axis=1, keepdims=True)
    centers = weights @ x
    offsets = x - centers[:, None]
    slopes = (weights * offsets) @ y / ((weights * offsets**2).sum(axis=1) + 1e-4)
    return grid, np.maximum(weights @ y + slopes * (grid - centers), 0)


def _add_legend(ax: Axes) -> None:
    """Disable math text, so that dollar signs in a user's label are shown literally."""
    for text in ax.legend().get_texts():
        text.set_parse_math(False)


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return _create_figure().subplots() if ax is None else ax


def _create_figure() -> Figure:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run: pip install 'jaxcp[plot]'") from error
    return plt.figure(layout="constrained")
