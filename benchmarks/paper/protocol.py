"""Experiment parameters, cross-validation folds and the output type of a setup."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.model_selection import KFold

LEVELS = (0.9, 0.95, 0.99)
DEFAULT_LEVEL = 0.95

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Protocol:
    """All parameters that affect a fold's results. The defaults are the paper's Experiment 1."""

    folds: int = 10
    trees: int = 500
    leaf_size: int = 1
    seed: int = 0
    scale_targets: bool = True
    beta: float = 0.01
    gamma: float = 1.0
    rho: float = 1.0

    def as_experiment_2(self) -> "Protocol":
        return dataclasses.replace(self, scale_targets=False, beta=0.5, gamma=0.5, rho=0.5)


class Dataset(NamedTuple):
    name: str
    X: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Fold:
    """The input of a setup: shuffled training rows, and test rows without their targets."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    protocol: Protocol
    seed: int
    cache: dict = dataclasses.field(default_factory=dict)

    @property
    def proper_rows(self) -> slice:
        """The proper training rows of a split conformal setup."""
        return slice(count_calibration_rows(len(self.y)), None)

    @property
    def calibration_rows(self) -> slice:
        """The calibration rows of a split conformal setup."""
        return slice(count_calibration_rows(len(self.y)))


class SetupOutput(NamedTuple):
    """A setup's predictions for the test rows, and its intervals of shape (levels, rows, 2)."""

    prediction: np.ndarray
    intervals: np.ndarray
    levels: tuple[float, ...] = LEVELS


Setup = Callable[[Fold], SetupOutput]


def cache_per_fold(fit: Callable[..., T]) -> Callable[..., T]:
    """Memoize `fit(fold, *arguments)` in `fold.cache`, so that setups share the result."""

    @functools.wraps(fit)
    def fit_cached(fold: Fold, *arguments: Any) -> T:
        if (fit, arguments) not in fold.cache:
            fold.cache[fit, arguments] = fit(fold, *arguments)
        return fold.cache[fit, arguments]

    return fit_cached


def count_calibration_rows(row_count: int) -> int:
    """Apply the paper's formula. It is undefined below 400 rows, where 25% are held out."""
    return 100 * (row_count // 400) - 1 if row_count >= 400 else row_count // 4


def make_fold(
    dataset: Dataset, protocol: Protocol, repeat: int, fold_index: int
) -> tuple[Fold, np.ndarray]:
    """Return one fold and its test targets, independently of what else the study runs."""
    name, X, y = dataset
    if protocol.scale_targets:
        y = (y - y.min()) / np.ptp(y)
    generator = np.random.default_rng([protocol.seed, zlib.crc32(name.encode()), repeat])
    order = generator.permutation(len(y))
    train, test = (order[rows] for rows in list(KFold(protocol.folds).split(order))[fold_index])
    seed = int(generator.integers(2**31, size=protocol.folds)[fold_index])
    return Fold(X[train], y[train], X[test], protocol, seed), y[test]
