"""Predictive distributions: consistency of the outputs, support, and width factors."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp import evaluation
from tests.support.regression import assert_coverage, is_covered, make_forest, make_regression_data

ROW_COUNT = 1000
LEVELS = np.arange(1, 20) / 20
X, X_new = np.split(np.random.default_rng(0).random((3 * ROW_COUNT, 4)), [ROW_COUNT])


def sample_targets(kind, rows, seed):
    generator = np.random.default_rng(seed)
    a, b = rows[:, :2].T
    noise, uniform = generator.normal(size=len(rows)), generator.random(len(rows))
    return {
        "mostly zero": (uniform < 0.02 + 0.25 * a**2) * np.exp(7 + b + noise),
        "counts": generator.poisson(np.exp(6 * a * b - 2)).astype(float),
        "capped": np.minimum(10 * a + noise - 2, 5.3),
        "two modes": 3 * b + np.where(uniform < 0.2 + 0.6 * a, 2, -2) + 0.3 * noise,
        "tenths": np.round(a + noise / 5, 1) - 7,
    }[kind]


@functools.cache
def get_model_and_test_targets(kind, method="adaptive"):
    forest = make_forest(60, min_samples_leaf=3)
    model = jaxcp.ConformalRegressor(forest, method=method, random_state=0)
    return model.fit(X, sample_targets(kind, X, 1)), sample_targets(kind, X_new, 2)


@pytest.mark.slow
def test_inferred_floor_preserves_coverage():
    """Leave-one-out over 20 targets. The only negative target has the minimum error."""
    targets, zeros, covered = np.append(-0.01, np.linspace(0.11, 3.1, 19)), np.zeros(19), []
    model = jaxcp.ConformalRegressor(jaxcp.StoredPredictions(), calibration="split", random_state=0)
    for test_index in range(20):
        model.fit(zeros, np.sqrt(np.arange(2, 21)))
        assert model.predictor_.support.minimum == 0
        bounds = model.recalibrate(zeros + 1e-9, np.delete(targets, test_index)).predict_interval(
            [0.0], 0.8
        )
        covered.append(is_covered(bounds, targets[test_index]))
        assert (bounds[0, 0] == 0) == (test_index == 0)
    assert np.mean(covered) == 0.8


def test_single_negative_target_in_small_sample_warns():
    targets = np.append(-0.5, np.linspace(1.05, 2, 11))
    model = jaxcp.ConformalRegressor(make_forest(), random_state=0).fit(X[:12], targets)
    with pytest.warns(UserWarning, match="one target alone is negative"):
        assert np.isinf(model.predict_interval(X_new)).all()
    model.set_params(limits=(-np.inf, None)).fit(X[:12], targets)
    assert np.isfinite(model.predict_interval(X_new)).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adaptive", "quantile"])
@pytest.mark.usefixtures("unchecked")
def test_zero_inflated_target_has_calibrated_point_mass(method):
    model, y_new = get_model_and_test_targets("mostly zero", method)
    zero_probability = model.predict_cdf(X_new, 0)
    assert abs(zero_probability.mean() - 0.897) < 0.03
    assert (
        zero_probability[X_new[:, 0] < 0.3].mean()
        > zero_probability[X_new[:, 0] > 0.8].mean() + 0.08
    )
    assert (model.predict_quantiles(X_new, 0.5) == 0).mean() > 0.97
    assert model.predict_interval(X_new).min() == 0 <= model.predict(X_new).min()
    assert 0.88 < is_covered(model.predict_interval(X_new), y_new).mean() < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mostly zero", "counts", "capped", "two modes", "tenths"])
def test_all_outputs_are_consistent_with_one_distribution(kind):
    model, y_new = get_model_and_test_targets(kind)
    for confidence in (0.5, 0.9):
        in_interval = is_covered(model.predict_interval(X_new, confidence), y_new)
        is_consistent = in_interval == (
            model.predict_p_values(X_new, y_new) > 1 - confidence + 1e-9
        )
        assert is_consistent.mean() > 0.999
        assert in_interval.mean() > confidence - 0.035
    quantiles = model.predict_quantiles(X_new, LEVELS)
    assert (np.diff(quantiles) >= 0).all()
    samples = model.predict_samples(X_new, 50, random_state=0)
    for index in (1, 9, 17):
        level, bound = LEVELS[index], quantiles[:, index]
        cdf = model.predict_cdf(X_new, bound + 1e-3)
        assert cdf.min() > level - 0.003
        assert abs((samples <= bound[:, None] + 1e-3).mean() - cdf.mean()) < 0.01
        assert abs((y_new <= bound + 1e-3).mean() - cdf.mean()) < 0.045


@pytest.mark.slow
def test_count_targets_give_nonnegative_integer_outputs():
    model, _ = get_model_and_test_targets("counts")
    bounds = model.predict_interval(X_new)
    jitted_bounds = jax.jit(lambda predictor, rows: predictor.interval(rows))(
        model.predictor_, X_new
    )
    np.testing.assert_array_equal(jitted_bounds, bounds)
    samples = model.predict_samples(X_new, 50, random_state=0)
    for output in (bounds, model.predict_quantiles(X_new, LEVELS), samples):
        assert output.min() == 0 and (output % 1 == 0).all()
    assert model.predict(X_new).min() >= 0
    assert (model.predict_cdf(X_new, 1.9) == model.predict_cdf(X_new, 1)).all()
    assert not model.predict_cdf(X_new, -0.1).any()


@pytest.mark.slow
def test_inferred_cap_has_calibrated_mass_and_limits_override_it():
    model, y_new = get_model_and_test_targets("capped")
    assert model.predict_interval(X_new).max() == 5.3
    assert abs(1 - model.predict_cdf(X_new, 5.299).mean() - (y_new == 5.3).mean()) < 0.03
    uncapped = jaxcp.ConformalRegressor(make_forest(60), limits=(None, np.inf), random_state=0)
    assert uncapped.fit(X, sample_targets("capped", X, 1)).predict_interval(X_new).max() > 5.31


@pytest.mark.slow
def test_bimodal_target_has_low_central_density_and_better_crps_than_absolute():
    model, y_new = get_model_and_test_targets("two modes")
    centered = model.predict_samples(X_new, 50, random_state=0) - 3 * X_new[:, 1:2]
    assert (abs(centered) < 0.7).mean() < 0.06
    adaptive_crps, absolute_crps = (
        evaluation.crps(
            y_new,
            get_model_and_test_targets("two modes", method)[0].predict_quantiles(X_new, LEVELS),
            LEVELS,
        )
        for method in ("adaptive", "absolute")
    )
    assert adaptive_crps < 0.92 * absolute_crps


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_quantiles_are_one_sided_bounds_on_tied_and_skewed_targets():
    miscoverage_rates = []
    for seed in range(12):
        y, y_new = (
            sample_targets("mostly zero", rows, [seed, len(rows)]) for rows in (X[:120], X_new)
        )
        model = jaxcp.ConformalRegressor(make_forest(), random_state=seed).fit(X[:120], y)
        miscoverage_rates.append(np.mean(y_new > model.predict_quantiles(X_new, 0.95)[:, 0]))
    assert_coverage(miscoverage_rates, 0.95)


def test_samples_are_seeded_and_independent_across_rows_and_targets():
    Y = np.column_stack([make_regression_data(200)[1]] * 2)
    model = jaxcp.ConformalRegressor(make_forest(), method="absolute").fit(
        make_regression_data(200)[0], Y
    )
    rows = X_new[[0, 0]]
    samples = model.predict_samples(rows, 2000, random_state=1)
    np.testing.assert_array_equal(samples, model.predict_samples(rows, 2000, random_state=1))
    assert np.abs(np.corrcoef(samples.reshape(4, 2000)) - np.eye(4)).max() < 0.08
    with pytest.raises(ValueError, match="count is 0"):
        model.predict_samples(rows, 0)


@pytest.mark.slow
def test_online_and_recalibrate_cover_targets_outside_inferred_support():
    model, y_new = get_model_and_test_targets("counts")
    online = jaxcp.Online(model)
    assert online.predict_interval(X_new).min() == 0
    covered = []
    for rows in np.split(np.arange(len(X_new)), 40):
        covered.append(is_covered(online.predict_interval(X_new[rows]), y_new[rows] - 20).mean())
        online.update(X_new[rows], y_new[rows] - 20)
    assert 0.85 < np.mean(covered[20:]) < 0.97

    y_shifted = y_new - 20.5 + np.random.default_rng(0).random(len(y_new))
    recalibrated = copy.copy(model).recalibrate(X_new[:ROW_COUNT], y_shifted[:ROW_COUNT])
    assert (
        0.87
        < is_covered(recalibrated.predict_interval(X_new[ROW_COUNT:]), y_shifted[ROW_COUNT:]).mean()
        < 0.93
    )


@pytest.mark.slow
def test_drift_test_ignores_ties_and_detects_increased_point_mass():
    model, y_new = get_model_and_test_targets("mostly zero")
    assert jaxcp.drift_test(model, X_new, y_new).alarm is None
    assert jaxcp.drift_test(model, X_new, 0 * y_new).alarm is not None


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [4, 40])
def test_width_factors_multiply_to_width_and_identify_noise_feature(feature_count):
    rows, y = make_regression_data(ROW_COUNT + 200, feature_count)
    frame = pd.DataFrame(rows).add_prefix("x")
    model = jaxcp.ConformalRegressor(make_forest(), random_state=0).fit(frame[200:], y[200:])
    factors = model.explain_width(frame[:200])
    log_factor_std = np.log(factors.filter(like="feature ")).std()
    assert len(log_factor_std) == feature_count and "spread of the trees" in factors
    assert log_factor_std.idxmax() == "feature x0"
    band = model.predictor_.scoring.compute_all_bands(
        model.model_.inputs_from_arrays(rows[:200], None)
    )
    bounds = band.mixture.compute_quantiles(
        jnp.float32(np.outer(special.logit([0.05, 0.95]), np.ones(200)))
    )
    assert np.std(np.log(np.diff(bounds, axis=0)[0] / factors.prod(axis=1))) < 0.005


def test_explain_width_requires_adaptive_method():
    with pytest.raises(ValueError, match="method='adaptive'"):
        get_model_and_test_targets("two modes", "absolute")[0].explain_width(X_new)


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_standard_error_describes_corrected_prediction():
    """On a smooth target, the forest's variance far exceeds that of the corrected `predict`."""
    predictions, reported_errors, forest_errors = [], [], []
    for seed in range(8):
        generator = np.random.default_rng(seed)
        rows = generator.random((200, 4))
        y = np.sin(3 * rows).sum(axis=1) + generator.normal(size=200) / 20
        model = jaxcp.ConformalRegressor(make_forest(100), random_state=seed).fit(rows, y)
        predictions.append(model.predict(X_new))
        reported_errors.append(model.predict_standard_error(X_new))
        forest_errors.append(jaxcp.standard_error(model.estimator_, X_new))
    empirical_variance = np.var(predictions, axis=0, ddof=1).mean()
    assert 0.8 < np.sqrt(np.mean(np.square(reported_errors)) / empirical_variance) < 1.3
    assert np.sqrt(np.mean(np.square(forest_errors)) / empirical_variance) > 2

    frozen = jaxcp.ConformalRegressor(FrozenEstimator(model.estimator_)).fit(rows, y)
    expected = jaxcp.standard_error(model.estimator_, X_new, reference=rows)
    np.testing.assert_allclose(frozen.predict_standard_error(X_new), expected, rtol=1e-5)
