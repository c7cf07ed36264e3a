"""Measure the coverage of several methods on independent samples of one problem."""

import contextlib
import dataclasses
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.coverage.problems import (
    CLASSIFICATION_PROBLEMS,
    Problem,
    Sample,
    classes_missing_only_later,
)
from jaxcp.training.folds import CrossFitHoldout
from jaxcp.training.trainers import forests

LEVELS = [0.5, 0.8, 0.9, 0.95, 0.99]
UNSUPPORTED_METHODS = {
    "oob": (),
    "split": ("jackknife+",),
    "cross": ("spread", "quantile"),
    "frozen": ("jackknife+", "spread", "quantile"),
    "stored": ("jackknife+", "spread", "quantile"),
}
PREFIT_CALIBRATIONS = "frozen", "stored"  # Split calibration of a model trained on another sample.


class Setting(NamedTuple):
    """The field names are columns of results/coverage.csv."""

    problem: Problem
    rows: int
    trees: int
    calibration: str

    @property
    def is_classification(self) -> bool:
        return self.problem in (*CLASSIFICATION_PROBLEMS, classes_missing_only_later)

    def list_methods(self) -> list[str]:
        if self.is_classification:
            return ["lac", "aps"]
        unsupported = UNSUPPORTED_METHODS[self.calibration]
        return [name for name in jaxcp.methods.METHODS if name not in unsupported]


class Outcomes(NamedTuple):
    """Both have shape (trials, methods, levels)."""

    coverage: np.ndarray
    unbounded: np.ndarray
    """The fraction of intervals that are infinite, or of sets that contain every class."""


def simulate_coverage(setting: Setting, methods: Sequence[str], seeds: Iterable[int]) -> Outcomes:
    results = []
    with warnings.catch_warnings(action="ignore"):  # Some levels need more calibration rows.
        for seed in seeds:
            problem_seed = zlib.crc32(setting.problem.__name__.encode())
            generator = np.random.default_rng([problem_seed, setting.rows, seed])
            sample = setting.problem(generator, setting.rows)
            estimator = _make_estimator(setting, sample)
            if setting.calibration in PREFIT_CALIBRATIONS:
                estimator, sample = _prefit_estimator(setting, estimator, sample, generator)
            with _cache_fold_models() if setting.calibration == "cross" else _cache_forest():
                results.append(
                    [
                        _measure_coverage(setting, estimator, method, sample, seed)
                        for method in methods
                    ]
                )
    return Outcomes(*np.moveaxis(results, 2, 0))


def compute_undercoverage_z_scores(coverage: np.ndarray) -> np.ndarray:
    """Return by how many standard errors the mean over axis 0 is below each of `LEVELS`."""
    standard_error = coverage.std(axis=0, ddof=1) / np.sqrt(len(coverage))
    return (LEVELS - coverage.mean(axis=0)) / np.maximum(standard_error, 1e-9)


def _make_estimator(setting: Setting, sample: Sample) -> Any:
    """Cross-fitting uses overfitted boosted trees, which maximises variation between folds."""
    if setting.calibration in ("cross", *PREFIT_CALIBRATIONS):
        import lightgbm

        model_class = (
            lightgbm.LGBMClassifier if setting.is_classification else lightgbm.LGBMRegressor
        )
        weights = {"class_weight": sample.forest_parameters.get("class_weight")}
        overfitting = {"learning_rate": 0.3, "min_child_samples": 2, "min_data_in_bin": 1}
        return model_class(n_estimators=setting.trees, verbose=-1, **overfitting, **weights)
    if setting.is_classification:
        return RandomForestClassifier(setting.trees, **sample.forest_parameters)
    return RandomForestRegressor(
        setting.trees, **{"max_features": 1 / 3} | sample.forest_parameters
    )


def _prefit_estimator(
    setting: Setting, estimator: Any, sample: Sample, generator: np.random.Generator
) -> tuple[Any, Sample]:
    """Train on another sample, then freeze the estimator or store its predictions in a column."""
    training = setting.problem(generator, setting.rows)
    estimator.fit(training.X, training.y)
    if setting.calibration == "frozen":
        return FrozenEstimator(estimator), sample
    X, X_test = (
        pd.DataFrame(rows).assign(stored=estimator.predict(rows))
        for rows in (sample.X, sample.X_test)
    )
    return jaxcp.StoredPredictions("stored"), dataclasses.replace(sample, X=X, X_test=X_test)


def _measure_coverage(
    setting: Setting, estimator: Any, method: str, sample: Sample, seed: int
) -> list[np.ndarray]:
    calibration = "split" if setting.calibration in PREFIT_CALIBRATIONS else setting.calibration
    parameters = {"method": method, "calibration": calibration, "n_jobs": 1, "random_state": seed}
    if setting.is_classification:
        model = jaxcp.ConformalClassifier(estimator, **parameters, **sample.conformal_parameters)
        model.fit(sample.X, sample.y, **sample.fit_arguments)
        sets = model.predict_set(sample.X_test, LEVELS)
        # A class absent from the training rows is in no set.
        is_covered = (sets & (model.classes_ == sample.y_test[:, None])).any(axis=2)
        return [is_covered.mean(axis=1), sets.all(axis=2).mean(axis=1)]
    model = jaxcp.ConformalRegressor(estimator, **parameters, **sample.conformal_parameters)
    model.fit(sample.X, sample.y, **sample.fit_arguments)
    bounds = model.predict_interval(sample.X_test, LEVELS)
    is_covered = (bounds[..., 0] <= sample.y_test) & (sample.y_test <= bounds[..., 1])
    return [is_covered.mean(axis=1), np.isinf(bounds).any(axis=2).mean(axis=1)]


@contextlib.contextmanager
def _cache_forest() -> Iterator[None]:
    """The methods of one trial have the same seed, so fit and convert their forest only once."""
    fit_forest, convert_forest = forests.fit_forest, jaxcp.Forest.from_sklearn
    fitted_attributes, converted = {}, []

    def fit_once(forest: Any, *rows: Any) -> None:
        if not fitted_attributes:
            fit_forest(forest, *rows)
            fitted_attributes.update(vars(forest))
            converted.append(convert_forest(forest))
        vars(forest).update(fitted_attributes)

    with (
        mock.patch.object(forests, "fit_forest", fit_once),
        mock.patch.object(jaxcp.Forest, "from_sklearn", lambda _: converted[0]),
    ):
        yield


@contextlib.contextmanager
def _cache_fold_models() -> Iterator[None]:
    """The methods of one trial have the same seed, so fit their fold models only once."""
    fit_and_split, splits = CrossFitHoldout.fit_and_split, []

    def split_once(*arguments: Any) -> Any:
        if not splits:
            splits.append(fit_and_split(*arguments))
        return splits[0]

    with mock.patch.object(CrossFitHoldout, "fit_and_split", split_once):
        yield
