"""Splits the evaluated rows into subgroups, and measures the coverage of each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxcp.data.columns import Column
from jaxcp.evaluation.reports.formatting import format_time, format_value
from jaxcp.evaluation.reports.hints import DRIFT_HINT, Hints
from jaxcp.evaluation.reports.results import CoverageEstimate, EvaluationResult

MIN_SUBGROUP_ROW_COUNT = 20
MAX_UNBINNED_VALUE_COUNT = 10
BIN_COUNT = 4


class Subgroup(NamedTuple):
    label: str
    row_count: int
    coverage: CoverageEstimate
    mean_size: float


class Breakdown(NamedTuple):
    """The rows, split by one column, by the prediction or by the true class."""

    name: str
    subgroups: list[Subgroup]
    explained_variance: float
    """The fraction of the variance of the widths or set sizes that is between subgroups."""
    hint: str
    """How to obtain the coverage guarantee within each subgroup."""

    def sort_by_size(self) -> list[Subgroup]:
        """Sort by increasing `mean_size`, without the classes that are too rare to estimate it."""
        common = [group for group in self.subgroups if group.row_count >= MIN_SUBGROUP_ROW_COUNT]
        return sorted(common if len(common) > 1 else self.subgroups, key=lambda s: s.mean_size)


def compute_breakdowns(results: EvaluationResult, hints: Hints) -> Iterator[Breakdown]:
    if results.times is not None:
        labels = _bin_values(pd.Series(results.times), format_time)
        yield _create_breakdown(results, "time", labels, DRIFT_HINT)
    if results.classes is not None:
        hint = hints.suggest_option("class_conditional", True)
        yield _create_breakdown(results, "true class", pd.Series(results.y), hint, min_row_count=1)
    else:
        labels = _bin_values(pd.Series(results.predictions))
        yield _create_breakdown(
            results, "prediction", labels, hints.suggest_option("bins", BIN_COUNT)
        )
    for name, values in _collect_columns(results).items():
        if values.dtype != "category" and values.nunique() > MAX_UNBINNED_VALUE_COUNT:
            values, hint = _bin_values(values), hints.suggest_category_column("labels such ranges")
        elif results.categories is None:
            hint = hints.suggest_option("category", name)
        else:
            hint = hints.suggest_category_column(f"combines it with {results.categories.name}")
        yield _create_breakdown(results, name, values, hint)


def infer_column_kinds(X: pd.DataFrame) -> dict[str, str]:
    return {name: Column.from_series(name, values).kind for name, values in X.items()}


def _collect_columns(results: EvaluationResult) -> dict[str, pd.Series]:
    """Return the features, except lists, and the categories. Labels become categorical."""
    columns = {
        name: results.X[name].astype("category") if kind == "text" else results.X[name]
        for name, kind in infer_column_kinds(results.X).items()
        if kind != "list"
    }
    if results.categories is not None:
        columns.setdefault(results.categories.name, results.categories.astype("category"))
    return columns


def _bin_values(values: pd.Series, formatter: Callable[[object], str] = format_value) -> pd.Series:
    """Return the label of each value's quantile bin."""
    bin_indices = np.ceil(values.rank(pct=True).astype(float) * BIN_COUNT)
    labels = {
        index: formatter(low) if low == high else f"{formatter(low)} to {formatter(high)}"
        for index, low, high in values.groupby(bin_indices).agg(["min", "max"]).itertuples()
    }
    return bin_indices.map(labels)


def _create_breakdown(
    results: EvaluationResult,
    name: str,
    labels: pd.Series,
    hint: str,
    min_row_count: int = MIN_SUBGROUP_ROW_COUNT,
) -> Breakdown:
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    sizes, subgroups = results.level_sizes, []
    for code in np.flatnonzero(np.bincount(codes) >= min_row_count):
        rows, label = np.flatnonzero(codes == code), format_value(distinct[code])
        coverage = results.estimate_coverage(rows)
        subgroups.append(Subgroup(label, len(rows), coverage, sizes[rows].mean()))
    return Breakdown(name, subgroups, _compute_explained_variance(subgroups, sizes), hint)


def _compute_explained_variance(subgroups: list[Subgroup], sizes: np.ndarray) -> float:
    if len(subgroups) < 2 or not np.isfinite(sizes).all() or np.ptp(sizes) <= 1e-4 * sizes.mean():
        return 0.0
    between = sum(group.row_count * (group.mean_size - sizes.mean()) ** 2 for group in subgroups)
    expected_by_chance = len(subgroups) - 1
    return (between / sizes.var() - expected_by_chance) / len(sizes)
