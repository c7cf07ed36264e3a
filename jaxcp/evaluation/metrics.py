"""Metrics of a regressor's intervals and distributions on held-out targets.

`intervals` is the result of `predict_interval`. Shape (rows, 2) gives one number, and shape
(levels, rows, 2) gives one for each level. A target that equals a bound is covered.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from jaxcp.conformal.ranks import Confidence, Level, parse_level, parse_levels
from jaxcp.data.arrays import Vector, validate_numeric_vector, validate_targets, validate_vector
from jaxcp.data.frames import Frame, Table, convert_to_pandas, is_frame
from jaxcp.data.multioutput import TargetNames
from jaxcp.estimators.multioutput import get_targets
from jaxcp.estimators.regressor import ConformalRegressor

PerLevel: TypeAlias = Float[np.ndarray, " *levels"]


def coverage(y: Vector, intervals: ArrayLike) -> PerLevel:
    """The fraction of targets that lie inside their interval: one number, or one per level.

    Args:
        y: the true target of each row. With a column for each of several targets, a row counts
            only if all of them are inside.
        intervals: lower and upper bounds, as `predict_interval` returns them.

    Example:
        >>> print(coverage([1, 5], [[0, 2], [0, 4]]))
        0.5
    """
    targets = TargetNames.from_table(y)
    if targets is None:
        return (compute_miss_distances(y, intervals) == 0).mean(axis=-1)
    bounds = np.asarray(intervals)
    if bounds.ndim < 3 or bounds.shape[-2] != len(targets.names):
        raise ValueError(
            f"y has {len(targets.names)} targets, but intervals has shape {bounds.shape}. Pass "
            "bounds of shape (rows, targets, 2), or a single target."
        )
    distances = map(compute_miss_distances, targets.split_columns(y), np.moveaxis(bounds, -2, 0))
    return (np.max(list(distances), axis=0) == 0).mean(axis=-1)


def mean_width(intervals: ArrayLike) -> PerLevel:
    """The mean of upper minus lower; infinite if any interval is unbounded.

    Example:
        >>> print(mean_width([[0, 2], [0, 4]]))
        3.0
    """
    return _compute_widths(intervals).mean(axis=-1)


def interval_score(y: Vector, intervals: ArrayLike, confidence: Confidence) -> PerLevel:
    """The mean of the width plus `2 / (1 - confidence)` times the distance by which `y` is missed.

    Lower is better. Unlike the width, it cannot be improved by undercovering difficult rows.

    Args:
        y: the true target of each row.
        intervals: as for `coverage`.
        confidence: the level, or the levels, at which the intervals were predicted.

    Example:
        >>> print(interval_score([1, 5], [[0, 2], [0, 4]], confidence=0.5))
        5.0
    """
    mean_distance = compute_miss_distances(y, intervals).mean(axis=-1)
    return mean_width(intervals) + 2 / (1 - validate_levels(confidence, intervals)) * mean_distance


def coverage_by_group(y: Vector, intervals: ArrayLike, groups: Vector) -> pd.DataFrame:
    """`rows`, `coverage` and `mean_width` for each label in `groups`, including a missing one.

    Example:
        >>> coverage_by_group([1, 5], [[0, 2], [0, 4]], ["a", "b"])["coverage"].to_dict()
        {'a': 1.0, 'b': 0.0}
    """
    check_single_level(intervals)
    is_covered = compute_miss_distances(y, intervals) == 0
    rows = pd.DataFrame({"covered": is_covered, "width": _compute_widths(intervals)})
    rows["group"] = validate_vector(groups, len(rows), "groups")
    return rows.groupby("group", dropna=False).agg(
        rows=("covered", "size"), coverage=("covered", "mean"), mean_width=("width", "mean")
    )


def coverage_by_width(y: Vector, intervals: ArrayLike, *, bins: int = 5) -> pd.DataFrame:
    """`coverage_by_group` for bins of about equal size, numbered from the narrowest intervals.

    Widths that differ only by rounding are in one bin, so there may be fewer than `bins`.
    """
    return coverage_by_group(y, intervals, _assign_width_bins(intervals, bins)).rename_axis("bin")


class WorstBin(NamedTuple):
    """The bin with the lowest coverage.

    Attributes:
        coverage: the fraction of its rows that are covered.
        score: the name of the score that was binned.
        bin: its index, from 0 for the lowest scores.
        rows: its number of rows.
    """

    coverage: float
    score: Hashable
    bin: int
    rows: int


def coverage_by_score(
    y: Vector, intervals: ArrayLike, score: Vector, *, bins: int = 10
) -> pd.DataFrame:
    """`coverage_by_group` for each quantile bin of `score`.

    Args:
        y: the true target of each row.
        intervals: lower and upper bounds, of shape (rows, 2).
        score: a number for each row that is known before its target, such as its prediction.
        bins: the number of bins. Tied scores are in one bin, and missing ones in an extra last bin.

    Returns:
        The `lowest` and `highest` score of each bin, with its `rows`, `coverage` and `mean_width`.

    Example:
        >>> table = coverage_by_score([1, 5], [[0, 2], [0, 4]], score=[7, 3], bins=2)
        >>> table[["lowest", "coverage"]].to_numpy().tolist()
        [[3.0, 0.0], [7.0, 1.0]]
    """
    check_integer("bins", bins)
    values = validate_numeric_vector(score, split_bounds(intervals)[0].shape[-1], "score")
    present, levels = values[~np.isnan(values)], np.arange(1, bins) / bins
    edges = np.quantile(present, levels, method="inverted_cdf") if len(present) else present
    bin_indices = np.where(np.isnan(values), bins, np.searchsorted(edges, values))
    bin_indices = np.unique(bin_indices, return_inverse=True)[1]
    ranges = pd.Series(values).groupby(bin_indices).agg(lowest="min", highest="max")
    return ranges.join(coverage_by_group(y, intervals, bin_indices)).rename_axis("bin")


def worst_coverage(
    y: Vector, intervals: ArrayLike, scores: Frame | Mapping | None = None, *, bins: int = 10
) -> WorstBin:
    """The quantile bin with the lowest coverage, among those of the width and of all `scores`.

    The worst of many bins lies below the confidence by chance alone: at 90%, with 20 bins of 400
    rows, by about three points.

    Args:
        y: the true target of each row.
        intervals: lower and upper bounds, of shape (rows, 2).
        scores: a dict or a frame with a number for each row under each name, such as
            `{"prediction": model.predict(X)}`.
        bins: as for `coverage_by_score`.

    Example:
        >>> worst_coverage([1, 5], [[0, 4], [0, 4]], {"age": [30, 70]}, bins=2)
        WorstBin(coverage=0.0, score='age', bin=1, rows=1)
    """
    check_single_level(intervals)
    if not (scores is None or is_frame(scores) or isinstance(scores, Mapping)):
        raise TypeError(
            "scores needs names. Pass a frame, or a dict such as {'prediction': values}."
        )
    named_scores = convert_to_pandas(scores) if is_frame(scores) else scores or {}
    tables = [("width", coverage_by_group(y, intervals, _assign_width_bins(intervals, bins)))]
    for name, score in named_scores.items():
        values = validate_numeric_vector(score, np.shape(intervals)[0], f"The score {name!r}")
        tables.append((name, coverage_by_score(y, intervals, values, bins=bins)))
    name, table = min(tables, key=lambda pair: pair[1]["coverage"].min())
    index = table["coverage"].idxmin()
    return WorstBin(float(table["coverage"][index]), name, int(index), int(table["rows"][index]))


def crps(y: Vector, forecasts: ArrayLike, levels: Confidence | None = None) -> float:
    """The mean continuous ranked probability score, in the target's units. Lower is better.

    It generalizes the mean absolute error to distributions. It is a proper scoring rule: the true
    distribution has the lowest expected score.

    Args:
        y: the true target of each row.
        forecasts: each row's quantiles or random draws, of shape (rows, count).
        levels: the quantiles' levels, or None for draws. Each quantile approximates all the levels
            nearest to it, so pass many, such as every percentile.

    Returns:
        One number, which is infinite if any quantile is.

    Example:
        >>> crps([3.0], [[1.0, 5.0]])
        1.0
        >>> crps([3.0], [[1.0, 5.0]], levels=[0.25, 0.75])
        1.0
    """
    values = np.asarray(forecasts, float)
    if values.ndim != 2 or not values.size or np.isnan(values).any():
        raise ValueError(
            f"forecasts has shape {values.shape} or holds NaN. Pass one target's quantiles or "
            "draws for at least one row, with shape (rows, count)."
        )
    # Each of a row's sorted values represents the levels between two edges.
    edges = np.linspace(0, 1, values.shape[1] + 1)
    if levels is not None:
        unique = np.unique(np.array(parse_levels(levels, "levels"), float))
        if not len(unique) == np.size(levels) == values.shape[1]:
            raise ValueError(
                f"There are {values.shape[1]} quantiles for {len(unique)} distinct levels. Pass "
                "the levels that were passed to predict_quantiles, each once."
            )
        edges[1:-1] = (unique[:-1] + unique[1:]) / 2
    midpoints = (edges[:-1] + edges[1:]) / 2
    errors = validate_targets(y, len(values))[:, None] - np.sort(values, axis=1)
    pinball = np.maximum(midpoints * errors, (midpoints - 1) * errors)
    return float(2 * pinball.mean(axis=0) @ np.diff(edges))


def interval_scorer(confidence: Level = 0.9) -> Callable[[Any, Table, Vector], float]:
    """A `scoring` for `GridSearchCV` and `cross_val_score`: minus the `interval_score`.

    The score is negated because scikit-learn maximizes it. For several targets, it is the mean of
    the per-target scores.

    Args:
        confidence: the level of the intervals that are scored.

    Returns:
        A scorer for a `ConformalRegressor`, or for a pipeline or a fitted search that ends in one.

    Example:
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> from sklearn.model_selection import cross_val_score
        >>> X, y = make_friedman1(200, random_state=0)
        >>> model = ConformalRegressor(RandomForestRegressor(30), method="absolute")
        >>> (cross_val_score(model, X, y, scoring=interval_scorer(0.9), cv=2) < 0).tolist()
        [True, True]
    """
    level = float(parse_level(confidence, "confidence"))
    return functools.partial(_score_intervals, confidence=level)  # a closure could not be pickled


def compute_miss_distances(y: Vector, intervals: ArrayLike) -> Float[np.ndarray, "*levels rows"]:
    """Return each target's distance from its interval, which is 0 if it is covered."""
    if TargetNames.from_table(y) is not None:
        raise ValueError(
            "This metric supports one target, but y has several. Pass one column of y with "
            "its intervals, such as intervals[:, 0]."
        )
    lower, upper = split_bounds(intervals)
    targets = validate_targets(y, lower.shape[-1])
    return np.maximum(np.maximum(lower - targets, targets - upper), 0)


def split_bounds(intervals: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Validate `intervals`, and return the lower and the upper bounds."""
    intervals = np.asarray(intervals, float)
    if intervals.ndim not in (2, 3) or intervals.shape[-1] != 2 or not intervals.size:
        raise ValueError(
            f"intervals has shape {intervals.shape}. Pass lower and upper bounds for at least one "
            "row, with shape (rows, 2) or (levels, rows, 2)."
        )
    lower, upper = intervals[..., 0], intervals[..., 1]
    if not (lower <= upper).all():
        raise ValueError("Some intervals hold NaN or end before they start. Pass (lower, upper).")
    return lower, upper


def validate_levels(confidence: Confidence, intervals: ArrayLike) -> np.ndarray:
    """Return `confidence` as an array with one entry for each level of `intervals`."""
    levels, shape = np.array(parse_levels(confidence), float), np.shape(intervals)
    if len(levels) != np.prod(shape[:-2]):
        raise ValueError(
            f"confidence has {len(levels)} level(s) and intervals has shape {shape}. "
            "Pass the confidence that was passed to predict_interval."
        )
    return levels.reshape(shape[:-2])


def check_integer(name: str, value: object, min_value: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < min_value:
        raise ValueError(f"{name} is {value!r}. Pass a whole number of at least {min_value}.")


def check_single_level(intervals: ArrayLike) -> None:
    if np.ndim(intervals) == 3:
        raise ValueError("intervals holds several levels. Pass one of them, with shape (rows, 2).")


def unwrap_estimator(estimator: Any, X: Table) -> tuple[Any, Table]:
    """Return the final estimator of a pipeline or a fitted search, and its input for `X`."""
    if isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return unwrap_estimator(estimator[-1], X)
    if isinstance(estimator, FrozenEstimator):
        return unwrap_estimator(estimator.estimator, X)
    if hasattr(estimator, "best_estimator_"):
        return unwrap_estimator(estimator.best_estimator_, X)
    return estimator, X


def _compute_widths(intervals: ArrayLike) -> np.ndarray:
    lower, upper = split_bounds(intervals)
    return upper - lower


def _assign_width_bins(intervals: ArrayLike, bins: int) -> Int[np.ndarray, " rows"]:
    check_integer("bins", bins)
    check_single_level(intervals)
    widths = _compute_widths(intervals)
    edges = np.quantile(widths, np.arange(1, bins) / bins, method="inverted_cdf")
    return np.unique(np.searchsorted(edges * (1 + 1e-3), widths), return_inverse=True)[1]


def _score_intervals(estimator: Any, X: Table, y: Vector, *, confidence: float) -> float:
    estimator, X = unwrap_estimator(estimator, X)
    if not isinstance(estimator, ConformalRegressor):
        raise TypeError(
            f"{type(estimator).__name__} gives no intervals to score. Search over a "
            "ConformalRegressor that wraps it, or over a pipeline that ends in one."
        )
    targets = get_targets(estimator)
    scores = [
        interval_score(column, regressor.predict_interval(X, confidence), confidence)
        for regressor, column in zip(targets.estimators, targets.split_targets(y), strict=True)
    ]
    return -float(np.mean(scores))
