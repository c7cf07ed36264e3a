"""`jaxcp.differentiable`: smooth metrics, gradients and the `Learned` method."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
from jax.test_util import check_grads
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.differentiable import (
    Band,
    BandFunction,
    Learned,
    smooth_coverage,
    smooth_interval_score,
    smooth_quantile,
    smooth_width,
)
from jaxcp.evaluation import interval_score
from jaxcp.methods import KNN, Rows, Sample
from tests.support.regression import (
    assert_coverage,
    calibrate_forest,
    is_covered,
    make_forest,
    make_regression_data,
)

X, y = make_regression_data(300)
X_new, y_new = map(np.float32, make_regression_data(100, seed=1))
SCORES = np.random.default_rng(0).exponential(size=99)


@functools.cache
def get_forest():
    return make_forest().fit(X, y)


@functools.cache
def get_model():
    return calibrate_forest(get_forest(), X, y, KNN(k=8))


@jax.jit
def compute_calibrated_loss(parameters, bands, X=X_new, y=y_new):
    band = bands(X, **parameters)
    threshold = smooth_quantile(band.score(y), 0.9, 0.2)
    return smooth_interval_score(band, y, threshold, 0.9, 0.2)


compute_calibrated_gradient = jax.jit(jax.grad(compute_calibrated_loss))


def get_fitted_parameters():
    values = get_model().forest_.leaf_values
    return {"beta": jnp.float32(0.01), "feature_weights": jnp.ones(4), "leaf_values": values}


def compute_central_difference(function, point, direction, step):
    difference = function(point + step * direction) - function(point - step * direction)
    return float(difference) / (2 * step)


def test_smooth_quantile_solves_its_equation():
    root = scipy.optimize.brentq(
        lambda q: scipy.special.expit((q - SCORES) / 0.3).sum() - 89.5, 0, 10
    )
    assert smooth_quantile(SCORES, 0.9, 0.3) == pytest.approx(root, rel=1e-5)


@pytest.mark.parametrize("scores", [SCORES, SCORES.round(), np.zeros(99), 1e6 + SCORES])
def test_smooth_quantile_converges_to_exact_with_finite_gradient(scores):
    scores = np.float32(scores)
    exact = np.sort(scores)[89]
    for temperature in (1, 1e-2, 1e-4, 1e-12):
        threshold, gradient = compute_quantile_and_gradient(scores, 0.9, temperature)
        assert abs(threshold - exact) <= temperature * np.log(2 * 99) + np.spacing(exact)
        assert gradient.min() >= 0 and gradient.sum() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(gradient, (scores == exact) / np.sum(scores == exact), atol=1e-6)


compute_quantile_and_gradient = jax.jit(jax.value_and_grad(smooth_quantile), static_argnums=1)


def compute_smooth_metrics(parameters, temperature):
    low, width, log_scale, skew = parameters
    band = Band(low, low, low + width, jnp.exp(log_scale), skew)
    threshold = smooth_quantile(band.score(y_new), 0.8, temperature)
    return band.widen(threshold), (
        smooth_coverage(band, y_new, threshold + 0.01, temperature),
        smooth_width(band, threshold),
        smooth_interval_score(band, y_new, threshold, 0.8, temperature),
    )


PARAMETERS = np.array([4 * X_new[:, 3], *(X_new[:, :3].T / 2)])


def test_smooth_metrics_converge_to_exact():
    (lower, upper), (coverage, width, score) = jax.jit(compute_smooth_metrics)(PARAMETERS, 1e-6)
    bounds = np.column_stack([lower, upper])
    assert is_covered(bounds, y_new).sum() == 81 and float(coverage) == pytest.approx(
        0.81, abs=0.011
    )
    assert width == pytest.approx(np.diff(bounds).mean(), rel=1e-4)
    assert score == pytest.approx(interval_score(y_new, bounds, 0.8), rel=1e-4)


def test_metric_gradients_match_finite_differences():
    with jax.enable_x64(True):
        jitted_metrics = jax.jit(lambda *arguments: compute_smooth_metrics(*arguments)[1])
        check_grads(
            jitted_metrics,
            (PARAMETERS.astype(float), 0.2),
            order=1,
            modes=["rev"],
            eps=1e-4,
            rtol=5e-3,
        )


def test_band_function_matches_model_fitted_with_same_parameters():
    band = BandFunction.of(get_model())(X_new)
    threshold = get_model().predictor_.calibrator.scores[0, 270]
    bounds = np.column_stack(band.widen(threshold))
    np.testing.assert_allclose(bounds, get_model().predict_interval(X_new, 0.9), atol=1e-4)

    settings = {"beta": 0.05, "feature_weights": [3, 0, 1, 0.5]}
    refitted = BandFunction.of(calibrate_forest(get_forest(), X, y, KNN(k=8, **settings)))(X_new)
    scale = BandFunction.of(get_model())(X_new, **settings).scale
    np.testing.assert_allclose(scale, refitted.scale, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beta", "feature_weights", "leaf_values"])
def test_gradients_through_calibration_match_finite_differences(name):
    # With k = len(X), a finite-difference step cannot change the set of neighbors.
    bands = BandFunction.of(calibrate_forest(get_forest(), X, y, KNN(k=len(X))))
    parameters = get_fitted_parameters()
    gradient = compute_calibrated_gradient(parameters, bands)[name]
    direction = gradient / jnp.linalg.norm(gradient)
    numerical_derivative = compute_central_difference(
        lambda value: compute_calibrated_loss(parameters | {name: value}, bands),
        *(parameters[name], direction),
        step=3e-3 if name == "beta" else 3e-2,
    )
    assert numerical_derivative == pytest.approx(np.linalg.norm(gradient), rel=0.02)


def test_gradients_are_finite_at_zero_distances_and_tied_scores():
    bands, duplicate_indices = BandFunction.of(get_model()), np.arange(100) % 5
    for weights in (jnp.ones(4), jnp.zeros(4)):
        parameters = get_fitted_parameters() | {"feature_weights": weights}
        gradients = compute_calibrated_gradient(
            parameters, bands, X[duplicate_indices], y[duplicate_indices]
        )
        assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.slow
def test_exact_intervals_are_differentiable_in_the_predictor():
    predictor = calibrate_forest(get_forest(), X, y, "spread").predictor_
    compute_mean_upper_bound = jax.jit(
        lambda predictor: predictor.interval(jnp.float32(X_new))[:, 1].mean()
    )
    gradients = eqx.filter_grad(compute_mean_upper_bound)(predictor)
    for get_leaf in (lambda p: p.rule.beta, lambda p: p.forest.leaf_values):
        gradient_norm = np.linalg.norm(get_leaf(gradients))
        numerical_derivative = compute_central_difference(
            lambda value, get_leaf=get_leaf: compute_mean_upper_bound(
                eqx.tree_at(get_leaf, predictor, value)
            ),
            *(get_leaf(predictor), get_leaf(gradients) / gradient_norm),
            step=1e-2,
        )
        assert numerical_derivative == pytest.approx(gradient_norm, rel=0.01)


def apply_linear(parameters, inputs):
    return inputs @ parameters["weights"]


def make_linear_network(input_shape):
    return jax.tree_util.Partial(apply_linear, {"weights": jnp.zeros(input_shape)})


def test_network_gradient_matches_finite_differences():
    def compute_loss(arrays):
        scale = jnp.exp(jax.vmap(eqx.combine(arrays, static))(X_new))
        band = Band.around(jnp.asarray(4 * X_new[:, 3], float), scale)
        return smooth_width(band, smooth_quantile(band.score(y_new), 0.9, 0.1))

    with jax.enable_x64(True):
        network = eqx.nn.MLP(4, "scalar", 3, 1, jnp.tanh, key=jax.random.key(0))
        arrays, static = eqx.partition(network, eqx.is_array)
        check_grads(jax.jit(compute_loss), (arrays,), order=1, modes=["rev"], eps=1e-4, rtol=5e-3)


@pytest.mark.slow
def test_trained_network_improves_interval_score_and_is_picklable():
    def make_data(row_count, seed):
        X, _ = make_regression_data(row_count, seed=seed)
        return X, X[:, 1] + np.exp(3 * X[:, 0]) * np.random.default_rng(seed).normal(size=row_count)

    network = eqx.nn.MLP(6, 1, 8, 1, key=jax.random.key(0))
    method = Learned(network, ("prediction", "spread"), steps=100, batch_size=128)
    learned = jaxcp.ConformalRegressor(make_forest(max_depth=2), method=method, random_state=0)
    baseline = clone(learned).set_params(method="absolute")
    (X, y), (X_test, y_test) = make_data(2000, 2), make_data(4000, 3)
    learned_intervals, baseline_intervals = (
        regressor.fit(X, y).predict_interval(X_test) for regressor in (learned, baseline)
    )
    assert is_covered(learned_intervals, y_test).mean() == pytest.approx(0.9, abs=0.04)
    assert interval_score(y_test, learned_intervals, 0.9) < 0.8 * interval_score(
        y_test, baseline_intervals, 0.9
    )
    restored = pickle.loads(pickle.dumps(learned))
    np.testing.assert_array_equal(restored.predict_interval(X_test), learned_intervals)
    assert np.isfinite(learned.predict_interval(1e9 * X_test)).all()


OVERFITTING_METHOD = Learned(
    make_linear_network(60), steps=30, batch_size=64, optimizer=optax.adam(0.03)
)


def make_noise_data(row_count, seed):
    values = np.random.default_rng(seed).standard_normal((row_count, 61), np.float32)
    return values[:, 1:], values[:, 0]


def fit_overfitting_method(features, targets, groups):
    rows = Rows(features, np.zeros_like(targets), None, None)
    return OVERFITTING_METHOD.fit(Sample(rows, targets, groups, 1.0, None, None, False, 0))


@pytest.mark.slow
def test_split_calibration_is_exact_after_training_on_noise():
    zero_model = FrozenEstimator(
        DummyRegressor(strategy="constant", constant=0).fit(*make_noise_data(5, 0))
    )
    regressor = jaxcp.ConformalRegressor(zero_model, method=OVERFITTING_METHOD, calibration="split")
    miscoverage_rates = []
    for seed in range(200):
        X, y = make_noise_data(600, seed)
        regressor.set_params(random_state=seed).fit(X[:200], y[:200])
        miscoverage_rates.append(
            1 - is_covered(regressor.predict_interval(X[200:]), y[200:]).mean()
        )
    assert np.mean(miscoverage_rates) == pytest.approx(
        10 / 101, abs=3 * np.std(miscoverage_rates) / 200**0.5
    )


@pytest.mark.slow
def test_cross_fitted_scales_cover_after_training_on_noise():
    miscoverage_rates, compute_scores = (
        [],
        jax.jit(lambda rule, X, y: rule(Rows(X, 0 * y, None, None)).score(y)),
    )
    for seed in range(200):
        X, y = make_noise_data(500, seed)
        rule, band = fit_overfitting_method(X[:100], y[:100], np.arange(100))
        miscoverage_rates.append(
            np.mean(compute_scores(rule, X[100:], y[100:]) > np.sort(band.score(y[:100]))[90])
        )
    assert_coverage(miscoverage_rates, 0.9)


def test_scale_of_group_is_independent_of_its_targets():
    features, groups = make_noise_data(400, 0)[0], np.arange(400) // 2
    targets = np.exp(features.sum(axis=1) / 4)
    before = fit_overfitting_method(features, targets, groups)[1].scale
    after = fit_overfitting_method(features, np.where(groups == 0, 100 * targets, targets), groups)[
        1
    ].scale
    assert before[0] != 1 and not np.allclose(before, after)
    np.testing.assert_array_equal(before[:2], after[:2])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Learned(make_linear_network(3)), "maps 4 inputs"),
        (Learned(make_linear_network((4, 2))), "to one number"),
        (Learned(jnp.sum), "no float arrays"),
        (Learned(make_linear_network(4), signals=("y",)), "signals"),
        (Learned(make_linear_network(4), loss="mse"), "one of"),
        (Learned(make_linear_network(4), temperature=0), "temperature"),
        (Learned(make_linear_network(4), confidence=0.999), "batch_size .* at least 999"),
    ],
)
def test_invalid_learned_settings_are_rejected(method, message):
    with pytest.raises(ValueError, match=message):
        calibrate_forest(get_forest(), X, y, method)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smooth_quantile(SCORES[:8], 0.9, 0.1), "at least 9 scores"),
        (lambda: smooth_quantile(SCORES, 0.9, 0), "positive"),
        (lambda: smooth_quantile(SCORES, [0.8, 0.9], 0.1), "one level"),
        (lambda: smooth_coverage(Band.around(y), y[:, None], 1, 0.1), "one target"),
        (lambda: BandFunction.of(get_model())(X_new, feature_weights=[1, 2]), "shape"),
        (lambda: BandFunction.of(calibrate_forest(get_forest(), X, y))(X_new, beta=0.1), "no beta"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
