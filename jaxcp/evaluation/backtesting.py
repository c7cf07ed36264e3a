"""`backtest` and its report, which compare a static model with `Online` on a recorded stream."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxcp.data.arrays import Vector, validate_vector
from jaxcp.data.frames import Table
from jaxcp.estimators.stream_checks import check_later_targets
from jaxcp.evaluation import metrics
from jaxcp.evaluation.plots import choose_window, plot_over_time
from jaxcp.online.backtesting import replay_stream
from jaxcp.online.estimator import Online

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class StreamOutputs:
    """The intervals or sets of a stream's rows, with their coverage and sizes."""

    answers: np.ndarray
    """Shape (rows, 2) or (rows, classes)."""
    covered: np.ndarray
    sizes: np.ndarray
    """Widths, or numbers of classes."""

    @property
    def are_sets(self) -> bool:
        return self.answers.dtype == bool

    @property
    def size_name(self) -> str:
        return "set size" if self.are_sets else "width"

    @classmethod
    def from_intervals(cls, intervals: np.ndarray, y: np.ndarray) -> StreamOutputs:
        is_covered = metrics.compute_miss_distances(y, intervals) == 0
        return cls(intervals, is_covered, intervals[:, 1] - intervals[:, 0])

    @classmethod
    def from_sets(cls, sets: np.ndarray, classes: np.ndarray) -> StreamOutputs:
        return cls(sets, sets[np.arange(len(sets)), classes], sets.sum(axis=1))


@dataclasses.dataclass(frozen=True)
class Backtest:
    """The result of `backtest`.

    Attributes:
        static: the static model's intervals or sets (`answers`), with `covered` and `sizes`.
        online: the same for `Online`.
    """

    y: np.ndarray
    confidence: float
    static: StreamOutputs
    online: StreamOutputs

    def summary(self, periods: int = 12) -> pd.DataFrame:
        """Tabulate the overall coverage, that of the worst of `periods` parts, and the size."""
        by_period = self.by_period(periods)
        rows = {}
        for name, run in self._runs.items():
            row = {
                "coverage": run.covered.mean(),
                "worst period": by_period[f"{name} coverage"].min(),
                f"mean {run.size_name}": run.sizes.mean(),
            }
            if not run.are_sets:
                row["interval score"] = metrics.interval_score(self.y, run.answers, self.confidence)
            rows[name] = row
        return pd.DataFrame.from_dict(rows, orient="index")

    def by_period(self, periods: int = 12) -> pd.DataFrame:
        """Tabulate coverage and mean size in each of `periods` equal parts, numbered from 1."""
        metrics.check_integer("periods", periods)
        row_count = len(self.y)
        period_numbers = 1 + np.arange(row_count) * min(periods, row_count) // row_count
        columns = {f"{name} coverage": run.covered for name, run in self._runs.items()}
        columns |= {f"{name} {run.size_name}": run.sizes for name, run in self._runs.items()}
        return pd.DataFrame(columns).groupby(period_numbers).mean().rename_axis("period")

    def plot(
        self,
        times: Vector | None = None,
        *,
        window: int | None = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Plot rolling means of coverage and size over `window` rows. Requires matplotlib.

        Args:
            times: each row's time, for the axis. None uses the row index.
            window: None is about a twentieth of the rows.
            figure: an empty figure to draw on. None creates one.
        """
        row_count = len(self.y)
        window = choose_window(row_count) if window is None else window
        metrics.check_integer("window", window)
        index = None if times is None else pd.Index(validate_vector(times, row_count, "times"))
        covered = pd.DataFrame({name: run.covered for name, run in self._runs.items()}, index)
        sizes = pd.DataFrame({name: run.sizes for name, run in self._runs.items()}, index)
        size_name = self.online.size_name
        return plot_over_time(covered, sizes, size_name, self.confidence, window, figure)

    @property
    def _runs(self) -> dict[str, StreamOutputs]:
        return {"static": self.static, "online": self.online}


def backtest(
    model: object,
    X: Table,
    y: Vector,
    confidence: float = 0.9,
    *,
    batch: int = 1,
    delay: int = 0,
    categories: Vector | None = None,
) -> Backtest:
    """Predict later rows in time order, both with the static model and with `Online`.

    A prediction uses only the labels that would have arrived before it.

    Args:
        model: a conformal regressor or classifier that was fitted on earlier rows.
        X: the later rows, the oldest first.
        y: their labels.
        confidence: one level between 0 and 1.
        batch: the number of rows predicted before their labels arrive, such as 24 hourly rows.
        delay: the number of further batches predicted before those labels arrive.
        categories: each row's category, if the model was calibrated per category.

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(1200, noise=1, random_state=0)
        >>> model = jaxcp.ConformalRegressor(RandomForestRegressor(30), method="absolute")
        >>> result = backtest(model.fit(X[:200], y[:200]), X[200:], y[200:] + 20, batch=10)
        >>> result.summary()["coverage"].round(1).to_dict()
        {'static': 0.0, 'online': 0.9}
    """
    metrics.check_integer("batch", batch)
    metrics.check_integer("delay", delay, min_value=0)
    online = Online(model, confidence)
    adapter = online.stream
    X, categories = adapter.select_inputs(X, categories)
    if not X.shape[0]:
        raise ValueError("X is empty. Pass the rows that came after the model's training rows.")
    y = check_later_targets(adapter.model, X, y)
    targets = adapter.targets(y)
    labels = None if categories is None else validate_vector(categories, len(y), "categories")

    def evaluate_outputs(outputs: np.ndarray) -> StreamOutputs:
        if outputs.dtype == bool:
            return StreamOutputs.from_sets(outputs, targets)
        return StreamOutputs.from_intervals(outputs[:, :2], y)

    outputs = replay_stream(adapter, online.state, X, targets, labels, batch, delay)
    return Backtest(y, online.confidence, *map(evaluate_outputs, outputs))
