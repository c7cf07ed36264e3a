"""Decisions of a classifier whose probabilities are distorted by class weights or resampling."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import jaxcp
from benchmarks.class_weights import Population, simulate_decisions
from tests.support.classification import IdentityClassifier

POPULATION = Population.create([0.8, 0.15, 0.05], separation=1.5, weight_exponent=1)


def sample_rows(row_count, seed):
    """Return the weighted model's probabilities, used as features, and the classes."""
    indices, classes = POPULATION.draw_sample(row_count, np.random.default_rng(seed))
    return POPULATION.model_probabilities[indices], classes


X, y = sample_rows(1000, seed=1)
X_new, y_new = sample_rows(1000, seed=2)


@pytest.fixture(scope="module")
def model():
    frozen = FrozenEstimator(IdentityClassifier().fit(X, y))
    conformal = jaxcp.ConformalClassifier(frozen, calibration="split")
    return conformal.fit(X, y, groups=np.arange(len(y)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_exponent", "min_calibrated_rate", "max_calibrated_rate"),
    [(0, 0, 0.03), (0.5, 0.1, 0.9), (1, 0.97, 1)],
)
@pytest.mark.usefixtures("unchecked")
def test_error_rate_holds_with_any_class_weights(
    weight_exponent, min_calibrated_rate, max_calibrated_rate
):
    population = Population.create([0.89, 0.11], 0.8, weight_exponent)
    means = simulate_decisions(population, max_error=0.08, row_count=1500, trial_count=150)
    assert 0.01 < means["fails"] < 0.13
    assert means["accepts"] > 0.9 * means["accepts with true probabilities"] > 0.7
    assert min_calibrated_rate <= means["is calibrated"] <= max_calibrated_rate


def test_decide_accepts_most_rows_with_balanced_class_weights():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(4000, 3))
    probabilities = softmax(np.outer(features[:, 1] - 2.5, [0, 1]), axis=1)[:, 1]
    labels = np.where(generator.random(4000) < probabilities, "rare", "common")
    weighted = jaxcp.ConformalClassifier(
        LogisticRegression(class_weight="balanced"), random_state=0
    )
    weighted.fit(features[:2000], labels[:2000])
    predicted, accepted = weighted.decide(features[2000:], max_error=0.08)
    error_probabilities = np.where(
        predicted == "rare", 1 - probabilities[2000:], probabilities[2000:]
    )
    assert accepted.mean() > 0.7 and 0.05 < error_probabilities[accepted].mean() < 0.08
    assert weighted.decide(features[2000:], max_error=0.15).accepted.all()


def test_per_label_error_thresholds_reproduce_decide(model):
    labels, accepted = model.decide(X_new, 0.08)
    thresholds = np.array([model.error_threshold(0.08, label=label) for label in model.classes_])
    probabilities = model.predict_proba(X_new)[np.arange(len(labels)), labels]
    np.testing.assert_array_equal(accepted, probabilities >= thresholds[labels])
    assert accepted.mean() > 0.7 and thresholds[0] < thresholds[1] < thresholds[2]


def test_error_threshold_without_label_applies_to_max_probability(model):
    accepted = model.predict_proba(X_new).max(axis=1) >= model.error_threshold(0.15)
    assert 0.08 < np.mean((model.predict(X_new) != y_new)[accepted]) < 0.16


def test_flag_surprises_detects_rows_mislabeled_as_rare_class(model):
    is_corrupt = (np.arange(1000) < 100) & (y_new == 0)
    labels = np.where(is_corrupt, 2, y_new)
    flagged = model.flag_surprises(X_new, labels, false_share=0.2)
    assert flagged[is_corrupt].mean() > 0.6 and 0.03 < np.mean(~is_corrupt[flagged]) < 0.3
    unknown_labels = np.where(is_corrupt, 9, y_new)
    assert model.flag_surprises(X_new, unknown_labels, false_share=0.2)[flagged].all()
