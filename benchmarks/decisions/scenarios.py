"""Simulated scenarios with known class probabilities, and decision metrics for one trial."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import jaxcp

ASSURANCE, FDR, CONFIDENCE, PRECISION, RECALL = 0.9, 0.2, 0.9, 0.7, 0.8
GROUP_SIZE = 4


class Setting(NamedTuple):
    calibration: str
    row_count: int
    tree_count: int
    test_row_count: int
    method: str = "spread"
    """Used by the regressor only."""


class Scenario(NamedTuple):
    probability: Callable[[np.ndarray], np.ndarray]
    """The probability of class 1, given the mean of the first two features."""
    max_error: float
    level_count: int | None = None
    """The number of distinct values per feature, or None for continuous features."""
    is_grouped: bool = False
    """Whether each training row has near duplicates with the same target."""

    def sample_features(self, row_count: int, generator: np.random.Generator) -> np.ndarray:
        X = generator.random((row_count, 3))
        if self.level_count is None:
            return X
        return (np.floor(X * self.level_count) + 0.5) / self.level_count

    def fit_model(self, model, X: np.ndarray, y: np.ndarray, generator: np.random.Generator):
        groups = np.arange(len(y))
        if self.is_grouped:
            groups = groups // GROUP_SIZE
            X = X[groups] + generator.normal(0, 1e-3, X.shape)
        return model.fit(X, y[groups], groups=groups)


SCENARIOS = {
    "balanced": Scenario(lambda x: expit(16 * (x - 0.5)), 0.08),
    "2% class": Scenario(lambda x: expit(70 * (x - 0.903)), 0.006),
    "ties": Scenario(lambda x: expit(16 * (x - 0.5)), 0.08, level_count=6),
    "noiseless": Scenario(lambda x: (x > 0.5).astype(float), 0.01),
    "groups": Scenario(lambda x: expit(16 * (x - 0.5)), 0.08, is_grouped=True),
}


def run_classification_trial(scenario: Scenario, setting: Setting, seed: int) -> dict[str, float]:
    """Rates are expectations over the test labels, which removes most of their variance."""
    generator = np.random.default_rng(seed)
    X = scenario.sample_features(setting.row_count, generator)
    X_test = scenario.sample_features(setting.test_row_count, generator)
    y = generator.random(len(X)) < scenario.probability(X[:, :2].mean(axis=1))
    probability = scenario.probability(X_test[:, :2].mean(axis=1))
    model = jaxcp.ConformalClassifier(
        RandomForestClassifier(setting.tree_count, max_features=2),
        calibration=setting.calibration,
        n_jobs=1,
        random_state=seed,
    )
    scenario.fit_model(model, X, y.astype(int), generator)
    raw = model.predict_proba(X_test)[:, 1]
    calibrated = model.predict_calibrated_proba(X_test)[:, 1]
    labels, accepted = model.decide(X_test, scenario.max_error, assurance=ASSURANCE)
    above_precision_threshold = raw >= model.precision_threshold(1, PRECISION, assurance=ASSURANCE)
    above_recall_threshold = raw >= model.recall_threshold(1, RECALL, assurance=ASSURANCE)
    selected = model.select(X_test, 1, false_share=FDR)
    class_probabilities = np.stack([1 - probability, probability], axis=1)
    assured_sets = model.predict_set(X_test, CONFIDENCE, assurance=ASSURANCE)
    randomised_sets = model.predict_set(X_test, CONFIDENCE, random_state=seed)
    assured = (assured_sets * class_probabilities).sum(axis=1)
    randomised = (randomised_sets * class_probabilities).sum(axis=1)
    accepted_error_rate = _compute_weighted_mean(np.abs(labels - probability), accepted)
    false_positive_fraction = _compute_weighted_mean(1 - probability, above_precision_threshold)
    return {
        "decide fails": accepted_error_rate > scenario.max_error,
        "decide accepts": accepted.mean(),
        "precision fails": false_positive_fraction > 1 - PRECISION,
        "precision power": _compute_weighted_mean(above_precision_threshold, probability),
        "recall fails": _compute_weighted_mean(above_recall_threshold, probability) < RECALL,
        "recall specificity": _compute_weighted_mean(~above_recall_threshold, 1 - probability),
        "select FDR": _compute_weighted_mean(1 - probability, selected),
        "select power": _compute_weighted_mean(selected, probability),
        "assurance fails": assured.mean() < CONFIDENCE,
        "assured coverage": assured.mean(),
        "randomised coverage": randomised.mean(),
        "raw ECE": _compute_calibration_error(raw, probability),
        "Venn-Abers ECE": _compute_calibration_error(calibrated, probability),
    }


def run_regression_trial(scenario: Scenario, setting: Setting, seed: int) -> dict[str, float]:
    """P(y > 0) is the scenario's probability. With discrete features, y is an integer."""
    generator = np.random.default_rng(seed)
    X = scenario.sample_features(setting.row_count, generator)
    X_test = scenario.sample_features(setting.test_row_count, generator)
    y, y_test = (_sample_targets(scenario, rows, generator) for rows in (X, X_test))
    model = jaxcp.ConformalRegressor(
        RandomForestRegressor(setting.tree_count, max_features=2),
        method=setting.method,
        calibration=setting.calibration,
        n_jobs=1,
        random_state=seed,
    )
    scenario.fit_model(model, X, y, generator)
    selected = model.select(X_test, above=0, false_share=FDR)
    is_outlier = generator.random(len(y_test)) < 0.1
    flagged = model.flag_surprises(X_test, y_test + 10 * is_outlier, false_share=FDR)
    lower, upper = model.predict_interval(X_test, CONFIDENCE, assurance=ASSURANCE).T
    coverage = np.mean((lower <= y_test) & (y_test <= upper))
    return {
        "select FDR": _compute_weighted_mean(y_test <= 0, selected),
        "select power": _compute_weighted_mean(selected, y_test > 0),
        "flag FDR": _compute_weighted_mean(~is_outlier, flagged),
        "flag power": _compute_weighted_mean(flagged, is_outlier),
        "assurance fails": coverage < CONFIDENCE,
        "assured coverage": coverage,
    }


def run_trials(
    run_trial: Callable, scenario: Scenario, setting: Setting, trial_count: int
) -> pd.DataFrame:
    """Return one row of metrics per trial, each with an independent training set."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(calibration (rows|groups)|drawn by every tree)")
        return pd.DataFrame(
            [run_trial(scenario, setting, seed) for seed in range(trial_count)], dtype=float
        )


def _sample_targets(
    scenario: Scenario, X: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    mean = ndtri(scenario.probability(X[:, :2].mean(axis=1)))
    if np.isinf(mean).all():
        return (mean > 0).astype(float)
    y = mean + generator.normal(size=len(X))
    return y if scenario.level_count is None else np.ceil(y)


def _compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> float:
    """Return 0 if all weights are 0, as the false discovery proportion of no discoveries is."""
    return float(np.average(values, weights=weights)) if weights.any() else 0.0


def _compute_calibration_error(predicted: np.ndarray, probability: np.ndarray) -> float:
    bins = np.minimum(predicted * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, predicted - probability)).sum() / len(probability))
