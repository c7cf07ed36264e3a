"""Categories that are too small for a confidence are pooled."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.ranks import parse_levels
from tests.support.classification import IdentityClassifier
from tests.support.regression import (
    calibrate_on_residuals,
    is_covered,
    make_forest,
    make_regression_data,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*unbounded")


def compute_pooled_thresholds(scores, categories, category_count, confidence):
    """Return thresholds of shape (levels, categories)."""
    calibration_scores = CalibrationScores(
        scores[None], categories, category_count, np.arange(len(scores))
    )
    levels = parse_levels(confidence)
    calibrator = RankCalibrator.from_scores(
        calibration_scores._replace(pools=np.zeros(category_count, int))
    )
    return calibrator.make_thresholds(levels, np.zeros(len(levels), int)).table


def compute_reference_threshold(scores, categories, category, confidence):
    """Return the threshold at `confidence`, before the cumulative maximum over levels."""
    min_count, sizes = math.ceil(confidence / (1 - confidence)), np.bincount(categories)[categories]
    pools = [scores[categories == category]]
    pools += [scores[sizes <= max_size] for max_size in range(min_count, len(scores) + 1)]
    pooled_scores = next((np.sort(pool) for pool in pools if len(pool) >= min_count), None)
    return (
        np.inf
        if pooled_scores is None
        else pooled_scores[math.ceil((len(pooled_scores) + 1) * confidence) - 1]
    )


@pytest.mark.slow_except("0", "1")
@pytest.mark.parametrize("seed", range(4))
def test_thresholds_match_reference(seed):
    generator = np.random.default_rng(seed)
    categories = np.repeat(np.arange(7), generator.integers(1, 13, 7))
    scores = generator.permutation(len(categories)).astype(np.float32)
    levels = [Fraction(step, 500) for step in range(1, 500)]
    actual = compute_pooled_thresholds(scores, categories, 8, [float(level) for level in levels])
    unadjusted = [
        [compute_reference_threshold(scores, categories, category, level) for category in range(8)]
        for level in levels
    ]
    unadjusted = np.array(unadjusted)
    # The last category is empty, so its thresholds are the pool's at every level.
    is_small = np.array(levels)[:, None] * (np.bincount(categories, minlength=8) + 1)[None]
    is_small = is_small > np.bincount(categories, minlength=8)[None]
    monotone = np.maximum(
        np.maximum.accumulate(unadjusted), np.maximum.accumulate(unadjusted[:, -1:])
    )
    np.testing.assert_array_equal(actual, np.where(is_small, monotone, unadjusted))


@pytest.mark.slow
@pytest.mark.parametrize("noise_scale", [10, 0.1], ids=["noisier", "calmer"])
def test_small_categories_have_pooled_coverage(noise_scale):
    """Categories follow Zipf's law, and the rare ones have a different noise scale."""
    generator, frequencies = np.random.default_rng(0), 1 / np.arange(1, 301)
    scales = np.where(np.arange(300) < 4, 1, noise_scale)
    covered_mass = total_mass = 0
    for _ in range(120):
        categories = generator.choice(300, 400, p=frequencies / frequencies.sum())
        scores = scales[categories] * generator.exponential(size=400)
        thresholds = compute_pooled_thresholds(scores, categories, 300, 0.9)[0]
        is_small = np.bincount(categories, minlength=300) < 9
        assert np.isfinite(thresholds).all()
        covered_mass += frequencies[is_small] @ -np.expm1(-thresholds / scales)[is_small]
        total_mass += frequencies[is_small].sum()
    assert 0.895 < covered_mass / total_mass < 0.925


@pytest.fixture(scope="module")
def long_tail_model():
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(12), [1, 1, 2, 3, 3, 5, 5, 8, 9, 14, 20, 60])
    return calibrate_on_residuals(generator.normal(size=len(labels)) * (12 - labels), labels)


@pytest.mark.slow
def test_p_values_quantiles_and_cdf_are_consistent_with_intervals(long_tail_model):
    labels, levels = np.arange(13).repeat(60), [0.5, 0.8, 0.9, 0.95, 0.98]
    X, y = np.zeros((len(labels), 1)), np.tile(np.linspace(-25, 25, 60), 13)
    intervals = long_tail_model.predict_interval(X, levels, categories=labels)
    assert np.isfinite(intervals).all()
    assert (np.diff(intervals[..., 1], axis=0) >= 0).all()
    in_interval = (intervals[..., 0] <= y) & (y <= intervals[..., 1])
    p_values = long_tail_model.predict_p_values(X, y, categories=labels)
    np.testing.assert_array_equal(
        in_interval, p_values[None] > 1 - np.array(levels)[:, None] + 1e-9
    )

    quantile_levels = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
    quantiles = long_tail_model.predict_quantiles(X, quantile_levels, categories=labels)
    cdf = long_tail_model.predict_cdf(X, y, categories=labels)
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles) >= 0).all()
    assert (np.diff(cdf.reshape(13, 60)) >= 0).all()
    assert ((cdf[:, None] >= quantile_levels) | (y[:, None] < quantiles))[:, 3:].all()
    assert ((cdf[:, None] <= quantile_levels + 1e-9) | (y[:, None] >= quantiles))[:, :3].all()


@pytest.mark.slow
def test_pooling_supports_save_and_jit(long_tail_model, tmp_path):
    X, labels = np.zeros((13, 1), np.float32), np.arange(13)
    jitted = jax.jit(
        lambda predictor, labels: predictor.interval(X, 0.9, categories=labels, prediction=X)
    )
    expected = long_tail_model.predict_interval(X, 0.9, categories=labels)
    np.testing.assert_allclose(jitted(long_tail_model.predictor_, labels), expected, 1e-5)
    stored = jaxcp.ConformalRegressor(
        jaxcp.StoredPredictions(), method="absolute", calibration="split"
    )
    stored.fit(np.zeros(13), np.arange(13), categories=labels).save(tmp_path / "model")
    loaded = jaxcp.load(tmp_path / "model").predict_interval(X, 0.9, categories=labels)
    np.testing.assert_allclose(loaded, [[-12, 12]] * 13, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message", "is_bounded"),
    [
        ({"confidence": 0.9}, "holds for them together", True),
        ({"confidence": 0.987}, "holds for them together", True),
        ({"confidence": 0.995}, "Those outputs are unbounded", False),
        ({"confidence": 0.9, "assurance": 0.9}, "Those outputs are unbounded", False),
    ],
)
def test_warning_states_applicable_guarantee(long_tail_model, arguments, message, is_bounded):
    with pytest.warns(UserWarning, match=f"category 0 has 1.*{message}"):
        interval = long_tail_model.predict_interval(np.zeros((1, 1)), categories=[0], **arguments)
    assert np.isfinite(interval).all() == is_bounded


def test_flag_surprises_does_not_pool_categories(long_tail_model):
    X, y = np.zeros((2, 1)), [1e3, 1e3]
    with pytest.warns(UserWarning):
        assert long_tail_model.flag_surprises(X, y, categories=[0, 11]).tolist() == [False, True]


@pytest.mark.slow
def test_jackknife_plus_pools_small_categories(tmp_path):
    X, y = make_regression_data(120)
    labels = np.maximum(np.arange(120) // 4, 15)
    settings = {"estimator": make_forest(), "random_state": 0}
    absolute_model = jaxcp.ConformalRegressor(method="absolute", **settings).fit(
        X, y, categories=labels
    )
    model = jaxcp.ConformalRegressor(method="jackknife+", **settings).fit(X, y, categories=labels)
    model.save(tmp_path / "model")
    X_new, y_new = make_regression_data(120, seed=1)
    labels[-10:] = 99
    intervals = jaxcp.load(tmp_path / "model").predict_interval(X_new, 0.9, categories=labels)
    np.testing.assert_allclose(
        intervals[-10:],
        absolute_model.predict_interval(X_new, 0.9, categories=labels)[-10:],
        0,
        1e-4,
    )
    p_values = model.predict_p_values(X_new, 1.5 * y_new, categories=labels)
    in_interval = is_covered(intervals, 1.5 * y_new)[64:]
    assert 0 < in_interval.mean() < 1
    np.testing.assert_array_equal(in_interval, p_values[64:] > 0.1)


def test_pooling_merges_categories_but_not_classes():
    classes = np.array([0] * 60 + [1] * 20 + [2] * 4)
    probabilities = np.eye(3)[classes] * 0.7 + 0.1
    frozen = FrozenEstimator(IdentityClassifier().fit(probabilities, classes))
    model = jaxcp.ConformalClassifier(frozen, calibration="split", class_conditional=True)
    model.fit(probabilities, classes, categories=np.arange(84) % 4)
    with pytest.warns(UserWarning) as records:
        sets = model.predict_set([[0.8, 0.1, 0.1]], categories=[0])
    assert sets.tolist() == [[True, False, True]]
    pooled_message, unbounded_message = (str(warning.message) for warning in records)
    assert "class 1 has 5" in pooled_message and "class 2" not in pooled_message
    assert "class 2 has 1" in unbounded_message and "class 1" not in unbounded_message
