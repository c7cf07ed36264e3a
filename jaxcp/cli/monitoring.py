"""Measures a fitted model's coverage on new rows, and tests them for drift."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxcp.estimators.drift import DriftReport, drift_test
from jaxcp.estimators.stream_checks import encode_known_classes
from jaxcp.evaluation.backtesting import StreamOutputs
from jaxcp.evaluation.reports.diagnostics import Problem
from jaxcp.evaluation.reports.formatting import format_percent, format_time, format_value
from jaxcp.evaluation.reports.results import CoverageEstimate
from jaxcp.tables.table import LoadedTable, format_names

MAX_PERIOD_COUNT = 6
MIN_ROWS_PER_PERIOD = 50


@dataclasses.dataclass(frozen=True)
class MonitoringResult:
    table: LoadedTable
    """The rows that determine the alarm. If there is a target column, only the labeled rows."""
    confidence: float
    drift: DriftReport
    drifted_features: tuple | None
    """Tested on all rows. None if the model cannot test its features."""
    outputs: StreamOutputs
    """Without a target, `covered` is meaningless."""

    @property
    def has_alarm(self) -> bool:
        return self.drift.alarm is not None

    def describe_outcome(self) -> str:
        table, index = self.table, self.drift.alarm
        tested = "columns" if table.y is None else "errors"
        if index is None:
            return f"No alarm: these rows give no clear evidence that the {tested} have changed."
        location = f"data row {table.X.index[index] + 1:,}"
        location += "" if table.times is None else f" ({format_time(table.times[index])})"
        return f"Alarm at {location}: the {tested} differ from those of the calibration rows."

    def describe_statistics(self) -> str:
        p_value = "below 1e-12" if self.drift.p_value < 1e-12 else format_value(self.drift.p_value)
        test = f"The drift test's p-value is {p_value}."
        if self.table.y is None:
            return f"{test} Without --target, the coverage cannot be measured."
        kind = "sets" if self.outputs.are_sets else "intervals"
        return (
            f"The {format_percent(self.confidence)} prediction {kind} covered the true value in "
            f"{self.outputs.covered.mean():.1%} of {len(self.table.X):,} rows. {test}"
        )

    def find_problems(self) -> Iterator[Problem]:
        if self.has_alarm and self.table.y is not None:
            covered = self.outputs.covered
            coverage = CoverageEstimate(covered.mean(), self.confidence, len(covered))
            yield Problem(
                "The coverage is no longer guaranteed."
                if coverage.is_too_low(self.drift.false_alarm_rate)
                else "The coverage of all these rows together is not clearly too low. But their "
                "errors have changed or are correlated over time, so it is no longer guaranteed.",
                "Run `jaxcp fit` on recent rows, or adapt to the drift with `jaxcp.Online`.",
            )
        if self.drifted_features:
            message = "Columns have drifted or are correlated over time, the clearest first"
            hint = "That need not reduce the coverage, but check how they are recorded."
            yield Problem(f"{message}: {format_names(self.drifted_features)}.", hint)

    def summarize_periods(self) -> pd.DataFrame:
        """Return one row for each period of consecutive rows, and one for the whole table."""
        rows = np.arange(len(self.table.X))
        times = self.table.X.index + 1 if self.table.times is None else self.table.times
        period_count = np.clip(len(rows) // MIN_ROWS_PER_PERIOD, 1, MAX_PERIOD_COUNT)
        periods = np.array_split(rows, period_count) if period_count > 1 else []
        names = [" to ".join(format_time(times[i]) for i in period[[0, -1]]) for period in periods]
        return pd.DataFrame(map(self._summarize_period, [*names, "all"], [*periods, rows]))

    def _summarize_period(self, name: str, rows: np.ndarray) -> dict[str, object]:
        record: dict[str, object] = {"period": name, "rows": len(rows)}
        if self.table.y is not None:
            record["coverage"] = self.outputs.covered[rows].mean()
        return record | {f"mean {self.outputs.size_name}": float(self.outputs.sizes[rows].mean())}


def monitor_model(
    model: Any, table: LoadedTable, confidence: float, false_alarm_rate: float
) -> MonitoringResult:
    def test_drift(rows: LoadedTable, y: np.ndarray | None) -> DriftReport:
        options: dict[str, Any] = {"false_alarm_rate": false_alarm_rate, **rows.metadata}
        return drift_test(model, rows.X, y, **options)

    hint = "They count only in the drift test of the columns."
    tested = table if table.y is None else table.drop_unlabeled_rows(hint)
    drift = test_drift(tested, tested.y)
    has_unlabeled = len(tested.X) < len(table.X) and drift.features is not None
    features = test_drift(table, None).features if has_unlabeled else drift.features
    outputs = _predict_outputs(model, tested, confidence)
    return MonitoringResult(tested, confidence, drift, features, outputs)


def _predict_outputs(model: Any, table: LoadedTable, confidence: float) -> StreamOutputs:
    categories = table.metadata.get("categories")
    if hasattr(model, "classes_"):
        sets = model.predict_set(table.X, confidence, categories=categories)
        if table.y is None:
            return StreamOutputs(sets, np.zeros(len(sets), bool), sets.sum(axis=1))
        return StreamOutputs.from_sets(sets, encode_known_classes(table.y, model.classes_))
    intervals = model.predict_interval(table.X, confidence, categories=categories)
    y = np.zeros(len(intervals)) if table.y is None else table.y
    return StreamOutputs.from_intervals(intervals, y)
