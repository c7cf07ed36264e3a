"""Parity with MAPIE and venn-abers on the same probabilities, if installed."""

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.conformal.class_scores import RAPS
from jaxcp.decisions.risk_control import ErrorCurve, ErrorRateTarget
from tests.support.classification import IdentityClassifier

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Fixed sequence")


def make_binary_data(row_count, seed, decimals=6):
    generator = np.random.default_rng(seed)
    probability = np.float32(generator.beta(0.5, 0.5, row_count).round(decimals)).astype(float)
    return np.stack([1 - probability, probability], axis=1), (
        generator.random(row_count) < probability
    ).astype(int)


def fit_split_classifier(X, y, **settings):
    frozen = FrozenEstimator(IdentityClassifier().fit(X, y))
    model = jaxcp.ConformalClassifier(frozen, calibration="split", **settings)
    return model.fit(X, y, groups=np.arange(len(y)))


def fit_mapie_controller(X, y, risk, level, thresholds):
    risk_control = pytest.importorskip("mapie.risk_control")
    return risk_control.BinaryClassificationController(
        lambda X: X, risk, level, 0.9, list_predict_params=thresholds, fwer_method="fixed_sequence"
    ).calibrate(X, y)


@pytest.mark.parametrize("decimals", [1, 6])
def test_venn_abers_matches_reference_package(decimals):
    venn_abers = pytest.importorskip("venn_abers")
    (X, y), (X_new, _) = make_binary_data(500, 0, decimals), make_binary_data(1000, 1, decimals)
    probabilities, intervals = venn_abers.VennAbers().fit(X, y).predict_proba(X_new)
    model = fit_split_classifier(X, y)
    np.testing.assert_allclose(model.predict_calibrated_proba(X_new), probabilities, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba_interval(X_new)[:, 1], intervals, atol=1e-6)


def test_recall_threshold_matches_mapie():
    X, y = make_binary_data(500, 0)
    reference = fit_mapie_controller(X, y, "recall", 0.9, np.unique(X[y == 1, 1]))
    actual = fit_split_classifier(X, y).recall_threshold(1, 0.9, assurance=0.9)
    assert actual == pytest.approx(reference.valid_predict_params.max(), rel=1e-5)


def test_single_fixed_sequence_for_precision_matches_mapie():
    class SingleSequenceTarget(ErrorRateTarget):
        def compute_start_ranks(self, rows):
            return np.array([100])

    X, y = make_binary_data(500, 0)
    curve = ErrorCurve.from_scores(X[:, 1], y == 0)
    thresholds = curve.scores[99:][::-1]
    mapie_p_values = fit_mapie_controller(X, y, "precision", 0.85, thresholds).p_values.ravel()
    # At some ranks MAPIE rounds an integer error count up by 1; those ranks are excluded.
    is_comparable = np.isclose(mapie_p_values, curve.compute_p_values(0.15)[99:][::-1])
    assert is_comparable.mean() > 0.7
    expected = fit_mapie_controller(
        X, y, "precision", 0.85, thresholds[is_comparable]
    ).valid_predict_params.min()
    actual = curve.compute_threshold(SingleSequenceTarget(0.15, 0.1))
    assert thresholds[is_comparable & (thresholds >= actual)].min() == expected < 0.8


def test_raps_scores_and_thresholds_match_mapie():
    """MAPIE tunes the RAPS parameters and includes the true class's probability (u = 1)."""
    reference = pytest.importorskip("mapie.conformity_scores").RAPSConformityScore
    quantile = pytest.importorskip("mapie.utils")._compute_classification_quantile
    generator = np.random.default_rng(0)
    X = generator.dirichlet([0.5] * 3, 499)
    y = (generator.random((499, 1)) > X.cumsum(axis=1)[:, :2]).sum(axis=1)
    true_class_probability, score = X[np.arange(499), y], RAPS(0.2, free_ranks=1)
    cumulative, ranks = reference.get_true_label_cumsum_proba(y, X, np.arange(3))
    expected = reference._regularize_conformity_score(
        np.array([1]), 0.2, cumulative - true_class_probability[:, None], ranks
    )
    calibrator = fit_split_classifier(X, y, method=score).predictor_.calibrator
    actual = calibrator.to_sorted().scores[0] - score.get_min_score(3)
    np.testing.assert_allclose(actual, np.sort(expected.ravel()), atol=1e-6)
    # The libraries' ranks differ by 1 at some levels; this level gives the same rank.
    assert actual[449] == pytest.approx(quantile(expected, np.array([0.101]))[0], abs=1e-6)
