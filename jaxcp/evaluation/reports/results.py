"""A model's outputs on held-out rows, and their summary statistics."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.estimators.stream_checks import WARNING_FILTER_LOCK
from jaxcp.evaluation import metrics

DEFAULT_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
MISS_RATE_TOLERANCE = 0.1  # relative to `1 - confidence`


class CoverageEstimate(NamedTuple):
    fraction: float
    confidence: float
    sample_size: int
    """The number of independent rows or groups."""

    def is_too_low(self, false_alarm_rate: float) -> bool:
        """Whether the shortfall is both significant and larger than `MISS_RATE_TOLERANCE`."""
        min_coverage = 1 - (1 - self.confidence) * (1 + MISS_RATE_TOLERANCE)
        return self.fraction < min_coverage and self.p_value < false_alarm_rate

    @property
    def p_value(self) -> float:
        """The probability of a coverage this low, if the true coverage equals `confidence`."""
        covered_count = round(self.fraction * self.sample_size)
        return float(scipy.stats.binom.cdf(covered_count, self.sample_size, self.confidence))


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    confidence: float
    levels: list[float]
    """`DEFAULT_LEVELS` and `confidence`, sorted."""
    X: pd.DataFrame
    """The columns that define subgroups."""
    y: np.ndarray
    groups: np.ndarray
    """Each row's group index. Without groups, each row is a separate group."""
    predictions: np.ndarray
    regions: np.ndarray
    """Intervals of shape (levels, rows, 2), or sets of shape (levels, rows, classes)."""
    classes: np.ndarray | None
    probabilities: np.ndarray | None = None
    """A classifier's `predict_proba`, shape (rows, classes)."""
    categories: pd.Series | None = None
    """Each row's category, named after its column."""
    times: pd.Index | None = None
    """Each row's time, if the rows are in time order."""
    has_limits: bool = False
    is_cross_validated: bool = False

    @property
    def level_index(self) -> int:
        return self.levels.index(self.confidence)

    @property
    def size_name(self) -> str:
        return "width" if self.classes is None else "set size"

    @functools.cached_property
    def covered(self) -> np.ndarray:
        """Whether each interval or set contains the target, shape (levels, rows)."""
        if self.classes is None:
            return metrics.compute_miss_distances(self.y, self.regions) == 0
        return self.regions[:, np.arange(len(self.y)), np.searchsorted(self.classes, self.y)]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Each interval's width or each set's number of classes, shape (levels, rows)."""
        if self.classes is None:
            return self.regions[..., 1] - self.regions[..., 0]
        return self.regions.sum(axis=2)

    @property
    def level_sizes(self) -> np.ndarray:
        """The `sizes` at `confidence`."""
        return self.sizes[self.level_index]

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """The guarantee is for a row of a new group, so all groups have equal weight."""
        return 1 / np.bincount(self.groups)[self.groups]

    def estimate_coverage(self, rows: np.ndarray | slice = slice(None)) -> CoverageEstimate:
        """Estimate the coverage of `rows` at `confidence`."""
        fraction = np.average(self.covered[self.level_index, rows], weights=self.weights[rows])
        return CoverageEstimate(float(fraction), self.confidence, len(np.unique(self.groups[rows])))

    def summarize_levels(self) -> pd.DataFrame:
        coverage = np.average(self.covered, axis=1, weights=self.weights)
        columns = {"confidence": self.levels, "coverage": coverage}
        columns[f"mean {self.size_name}"] = self.sizes.mean(axis=1)
        if self.classes is None:
            columns["interval score"] = metrics.interval_score(self.y, self.regions, self.levels)
        else:
            columns["empty sets"] = (self.sizes == 0).mean(axis=1)
        return pd.DataFrame(columns)

    def summarize_classes(self) -> pd.DataFrame:
        """Return each class's metrics against all other classes, with NaN where undefined."""
        assert self.classes is not None and self.probabilities is not None
        indices = np.arange(len(self.classes))
        actual, predicted = (np.searchsorted(self.classes, y) for y in (self.y, self.predictions))
        precision, recall, _, counts = precision_recall_fscore_support(
            actual, predicted, labels=indices, zero_division=np.nan
        )
        auc = np.full(len(indices), np.nan)
        for index in indices[(counts > 0) & (counts < len(actual))]:
            auc[index] = roc_auc_score(actual == index, self.probabilities[:, index])
        columns = {"precision": precision, "recall": recall, "AUC": auc}
        return pd.DataFrame({"class": self.classes, "rows": counts.astype(int)} | columns)


class Outputs(NamedTuple):
    """The fields of `EvaluationResult` that a model predicts."""

    predictions: np.ndarray
    regions: np.ndarray
    probabilities: np.ndarray | None


def list_levels(confidence: float) -> list[float]:
    return sorted({*DEFAULT_LEVELS, confidence})


def predict_outputs(
    model: Any, X: Table, levels: list[float], categories: Vector | None, classes: np.ndarray | None
) -> Outputs:
    """Those of `classes` that the model lacks have probability 0, and are in no set."""
    with WARNING_FILTER_LOCK, warnings.catch_warnings():
        # The diagnostics report unbounded intervals, and only at the user's confidence.
        warnings.filterwarnings("ignore", ".*unbounded")
        if classes is None:
            intervals = model.predict_interval(X, levels, categories=categories)
            return Outputs(model.predict(X), intervals, None)
        predictions, members = model.predict_with_set(X, levels, categories=categories)
    sets = np.zeros((len(levels), len(predictions), len(classes)), bool)
    probabilities, indices = np.zeros(sets.shape[1:]), np.searchsorted(classes, model.classes_)
    sets[..., indices], probabilities[:, indices] = members, model.predict_proba(X)
    return Outputs(predictions, sets, probabilities)
