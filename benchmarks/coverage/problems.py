"""Stress-test data generators. Each samples training rows and test rows.

A generator's name determines its seeds and is its key in results/coverage.csv, so do not rename it.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

TEST_ROW_COUNT = 500


@dataclasses.dataclass(frozen=True)
class Sample:
    X: np.ndarray | pd.DataFrame
    y: np.ndarray
    X_test: np.ndarray | pd.DataFrame
    y_test: np.ndarray
    fit_arguments: dict = dataclasses.field(default_factory=dict)
    forest_parameters: dict = dataclasses.field(default_factory=dict)
    conformal_parameters: dict = dataclasses.field(default_factory=dict)


Problem = Callable[[np.random.Generator, int], Sample]


def _sample_features(
    generator: np.random.Generator, row_count: int, feature_count: int = 6
) -> np.ndarray:
    return generator.normal(size=(row_count + TEST_ROW_COUNT, feature_count))


def _compute_signal(X: np.ndarray) -> np.ndarray:
    return 3 * np.sin(2 * X[:, 0]) + 2 * (X[:, 1] > 0) + X[:, 2]


def _split_rows(X: np.ndarray | pd.DataFrame, y: np.ndarray, **options: dict) -> Sample:
    return Sample(
        X[:-TEST_ROW_COUNT],
        y[:-TEST_ROW_COUNT],
        X[-TEST_ROW_COUNT:],
        y[-TEST_ROW_COUNT:],
        **options,
    )


def _corrupt_one_target(generator: np.random.Generator, y: np.ndarray, value: float) -> None:
    """Corrupt one training target, which split calibration may hold out or train on."""
    y[generator.integers(len(y) - TEST_ROW_COUNT)] = value


def mistyped_target(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count)
    y = _compute_signal(X) + generator.normal(size=len(X))
    _corrupt_one_target(generator, y, 1e4)
    return _split_rows(X, y)


def small_slip(generator: np.random.Generator, row_count: int) -> Sample:
    """A nearly noise-free target with one corrupted value inside its range."""
    X = _sample_features(generator, row_count, 3)
    y = X @ [3, 2, 1] + 0.01 * generator.normal(size=len(X))
    _corrupt_one_target(generator, y, 0.0)
    return _split_rows(X, y)


def outlying_features(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count)
    y = _compute_signal(X) + generator.normal(size=len(X))
    return _split_rows(np.where(generator.random(X.shape) < 0.005, 1e6, X), y)


def cauchy_noise(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count)
    return _split_rows(X, _compute_signal(X) + generator.standard_cauchy(len(X)))


def mostly_zeros(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count)
    is_nonzero = generator.random(len(X)) < 0.02 + 0.25 * (X[:, 0] > 0.5)
    return _split_rows(X, is_nonzero * generator.lognormal(7 + X[:, 1] / 2))


def counts(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count)
    return _split_rows(X, np.float64(generator.poisson(np.exp(1.5 * X[:, 0] + X[:, 1] / 2))))


def repeated_rows(generator: np.random.Generator, row_count: int) -> Sample:
    """Features and targets on a small grid, so that whole rows repeat by chance."""
    X = np.float64(generator.integers(5, size=(row_count + TEST_ROW_COUNT, 3)))
    return _split_rows(X, X[:, 0] * X[:, 1] + generator.binomial(2, 0.2, len(X)))


def exact_steps(generator: np.random.Generator, row_count: int) -> Sample:
    """A noise-free target that most trees predict exactly."""
    sample = easy_classes(generator, row_count)
    return dataclasses.replace(sample, y=np.sqrt(sample.y), y_test=np.sqrt(sample.y_test))


def heavy_weights(generator: np.random.Generator, row_count: int) -> Sample:
    """The noisiest 10% of the rows have weight 30, and another 10% have weight 0."""
    X = _sample_features(generator, row_count)
    is_noisy = X[:, 3] > 1.28
    y = _compute_signal(X) + (1 + 5 * is_noisy) * generator.normal(size=len(X))
    weights = np.where(is_noisy, 30.0, X[:, 4] < 1.28)[:row_count]
    return _split_rows(X, y, fit_arguments={"sample_weight": weights})


def unequal_groups(generator: np.random.Generator, row_count: int) -> Sample:
    """One group has half the rows, and the others one to three. Each test row is a new group."""
    small_groups = np.repeat(np.arange(1, row_count), np.resize([1, 2, 3], row_count - 1))[
        : row_count - row_count // 2
    ]
    training_groups = np.r_[np.zeros(row_count // 2, int), small_groups]
    groups = np.r_[training_groups, row_count + np.arange(TEST_ROW_COUNT)]
    group_effects = generator.normal(size=(groups.max() + 1, 4))[groups]
    X = np.column_stack([group_effects[:, :3], generator.normal(size=(len(groups), 3))])
    y = _compute_signal(X) + 3 * group_effects[:, 3] + 0.5 * generator.normal(size=len(X))
    return _split_rows(X, y, fit_arguments={"groups": training_groups})


def more_features_than_rows(generator: np.random.Generator, row_count: int) -> Sample:
    X = _sample_features(generator, row_count, 2 * row_count)
    y = X[:, 0] + X[:, 1] + generator.normal(size=len(X))
    return _split_rows(X, y, forest_parameters={"max_features": "sqrt"})


def rare_labels(generator: np.random.Generator, row_count: int) -> Sample:
    """A third of the rows have a label that occurs once, and four times the noise."""
    X = _sample_features(generator, row_count, 3)
    is_rare = generator.random(len(X)) < 1 / 3
    codes = generator.integers(np.where(is_rare, 10**9, 4))
    y = _compute_signal(X) + np.where(is_rare, 4, 1) * generator.normal(size=len(X))
    labels = pd.Categorical([f"{code:09}" for code in codes])
    return _split_rows(pd.DataFrame(X, columns=["a", "b", "c"]).assign(label=labels), y)


def missing_only_later(generator: np.random.Generator, row_count: int) -> Sample:
    """Training rows are complete. All test rows lack the main feature, and half lack another."""
    X = _sample_features(generator, row_count, 4)
    y = X @ [6, 3, 1, 0] + generator.normal(size=len(X))
    X[row_count:, 0] = X[row_count::2, 1] = np.nan
    return _split_rows(X, y)


def classes_missing_only_later(generator: np.random.Generator, row_count: int) -> Sample:
    sample, edges = missing_only_later(generator, row_count), [-3, 3]
    return dataclasses.replace(
        sample, y=np.digitize(sample.y, edges), y_test=np.digitize(sample.y_test, edges)
    )


def rare_class(generator: np.random.Generator, row_count: int) -> Sample:
    """A class with frequency 5%, which `class_weight="balanced"` upweights."""
    X = _sample_features(generator, row_count, 4)
    y = np.int64(X[:, 0] + generator.normal(size=len(X)) > 2.33)
    return _split_rows(X, y, forest_parameters={"class_weight": "balanced"})


def oversampled_class(generator: np.random.Generator, row_count: int) -> Sample:
    """Each row of a 20% class is repeated five times. Coverage is measured on that class only."""
    X = _sample_features(generator, row_count, 4)
    y = np.int64(X[:, 0] + generator.normal(size=len(X)) > 1.19)
    sample = _split_rows(X, y, conformal_parameters={"class_conditional": True})
    indices, is_rare = np.repeat(np.arange(row_count), 1 + 4 * sample.y), sample.y_test == 1
    return dataclasses.replace(
        sample,
        X=X[indices],
        y=y[indices],
        X_test=sample.X_test[is_rare],
        y_test=sample.y_test[is_rare],
    )


def easy_classes(generator: np.random.Generator, row_count: int) -> Sample:
    """Most trees are unanimous."""
    X = _sample_features(generator, row_count, 3)
    X[:, 0] = np.digitize(X[:, 0], [-0.5, 0.5])
    return _split_rows(X, np.int64(X[:, 0]), forest_parameters={"max_features": 2})


def grouped_classes(generator: np.random.Generator, row_count: int) -> Sample:
    sample = unequal_groups(generator, row_count)
    return dataclasses.replace(
        sample, y=np.digitize(sample.y, [-1, 3]), y_test=np.digitize(sample.y_test, [-1, 3])
    )


REGRESSION_PROBLEMS: tuple[Problem, ...] = (
    mistyped_target,
    small_slip,
    outlying_features,
    cauchy_noise,
    mostly_zeros,
    counts,
    repeated_rows,
    exact_steps,
    heavy_weights,
    unequal_groups,
    more_features_than_rows,
)
CLASSIFICATION_PROBLEMS: tuple[Problem, ...] = (
    rare_class,
    oversampled_class,
    easy_classes,
    grouped_classes,
)
