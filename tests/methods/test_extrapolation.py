"""The correction and the inferred support (bounds and grid) outside the training range."""

import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression

import jaxcp
from jaxcp import evaluation
from jaxcp.data.support import Support
from jaxcp.methods import Band, Method, Rule

ROW_COUNT = 400


def fit_default(estimator, X, y, **parameters):
    return jaxcp.ConformalRegressor(estimator, random_state=0, **parameters).fit(X, y)


def compute_mae(model, X, y):
    return np.abs(model.predict(X) - y).mean()


def infer_support(targets):
    return Support.infer_from_targets(np.asarray(targets, float), np.arange(len(targets)))


def make_nonlinear_data(seed):
    """Feature 2 is a row ID, which continues from one seed to the next."""
    generator = np.random.default_rng(seed)
    X = np.column_stack([generator.random((ROW_COUNT, 2)), np.arange(ROW_COUNT) + seed * ROW_COUNT])
    return X, 20 * X[:, 0] + 5 * np.sin(6 * X[:, 1]) + generator.normal(0, 0.3, ROW_COUNT)


@pytest.fixture(scope="module")
def linear_model():
    return fit_default(LinearRegression(), *make_nonlinear_data(0))


@pytest.fixture(scope="module")
def forest_model():
    return fit_default(RandomForestRegressor(40), *make_nonlinear_data(0))


@pytest.mark.slow
def test_correction_does_not_increase_forecast_error():
    ratios = []
    for seed in range(4):
        generator, days = np.random.default_rng(seed), np.arange(ROW_COUNT + 150.0)
        temperature = np.sin(days / 40) + generator.normal(0, 0.3, len(days))
        X = np.column_stack([days, temperature, generator.random(len(days))])
        cycle = 12 * np.sin(days / 15 + generator.uniform(0, 6))
        y = 0.3 * days + 20 * X[:, 1] + cycle + generator.normal(0, 3, len(days))
        past, future = (X[:ROW_COUNT], y[:ROW_COUNT]), (X[ROW_COUNT:], y[ROW_COUNT:])
        model, baseline = fit_default(LinearRegression(), *past), LinearRegression().fit(*past)
        ratios.append(compute_mae(model, *future) / compute_mae(baseline, *future))
        assert evaluation.coverage(future[1], model.predict_interval(future[0])) > 0.85
    assert np.mean(ratios) < 1.08


@pytest.mark.slow
def test_correction_decays_to_base_prediction(linear_model):
    X, y = make_nonlinear_data(0)
    X_far = X + np.array([2, 0, 0])
    expected = LinearRegression().fit(X, y).predict(X_far)
    np.testing.assert_allclose(linear_model.predict(X_far), expected, atol=0.5)
    near_width, far_width = (
        evaluation.mean_width(linear_model.predict_interval(rows)) for rows in (X, X_far)
    )
    assert 3 * near_width < far_width < 15 * near_width
    factors = linear_model.explain_width(np.vstack([X[:200], X_far[:200]]))["extrapolation"]
    assert (factors[:200] == 1).all() and (factors[200:] > 2).all()


@pytest.mark.slow
def test_extrapolation_in_irrelevant_feature_keeps_correction(forest_model):
    X, y = make_nonlinear_data(50)
    assert compute_mae(forest_model, X, y) < 0.7 * compute_mae(forest_model.estimator_, X, y)
    assert 0.85 < evaluation.coverage(y, forest_model.predict_interval(X)) < 0.98


@pytest.mark.slow
def test_forest_interval_covers_extrapolated_trend(forest_model):
    X, y = make_nonlinear_data(1)
    lower, upper = forest_model.predict_interval(X + np.array([30, 0, 0])).T
    assert (upper > y + 600).all() and (upper - lower < 4000).all()


def test_uniform_counts_rarely_imply_upper_bound():
    generators = map(np.random.default_rng, range(300))
    maxima = [infer_support(generator.integers(20, size=500)).maximum for generator in generators]
    assert np.isfinite(maxima).mean() < 0.01


def test_point_masses_imply_lower_and_upper_bounds():
    targets = np.random.default_rng(0).normal(size=500).clip(-2, 1.5)
    for values in (targets, np.round(4 * targets).clip(-4, 4)):
        support = infer_support(values)
        assert (support.minimum, support.maximum) == (values.min(), values.max())


def test_nonnegativity_and_grid_step_require_supporting_targets():
    noise = np.random.default_rng(0).normal(size=300)
    assert infer_support(np.exp(noise)).minimum == 0
    assert infer_support(50 + noise).minimum == -np.inf
    assert infer_support(np.where(noise > 0, 100, 120)).step == 1
    assert infer_support(10 * np.round(noise)).step == 10


@pytest.mark.slow
def test_infinite_limits_disable_the_grid():
    X, y = make_nonlinear_data(0)
    model = fit_default(LinearRegression(), X, y.round(-1), limits=(-np.inf, np.inf))
    assert (model.predict_interval(X) % 10 != 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1], ids=["cap", "floor"])
def test_inferred_bound_does_not_clip_distant_prediction(sign):
    """A cumulative count that is constant for the last 60 training rows, then changes again."""
    generator = np.random.default_rng(0)
    steps = generator.random(2 * ROW_COUNT) < 0.3
    steps[ROW_COUNT - 60 : ROW_COUNT + 1] = False
    counts = 500.0 + sign * np.cumsum(np.r_[0, steps])
    X, y = np.column_stack([counts[:-1], generator.random((len(steps), 2))]), counts[1:]
    model = fit_default(LinearRegression(), X[:ROW_COUNT], y[:ROW_COUNT])
    bound, support = y[ROW_COUNT - 1], model.predictor_.support
    assert bound in (support.minimum, support.maximum)
    X, y = X[ROW_COUNT:], y[ROW_COUNT:]
    lower, upper = (intervals := model.predict_interval(X)).T
    assert compute_mae(model, X, y) < 0.6 and evaluation.coverage(y, intervals) > 0.9
    assert ((lower <= bound) & (bound <= upper)).all()
    np.testing.assert_array_equal(model.predict_p_values(X, y) > 0.1, (lower <= y) & (y <= upper))
    low, high = model.predict_quantiles(X, [0.02, 0.98]).T
    assert np.mean((low <= y) & (y <= high)) > 0.9 and (high - low).max() < 8
    assert model.predict_cdf(X, y - 5).max() < 0.05 < 0.95 < model.predict_cdf(X, y + 5).min()


@pytest.mark.slow
def test_inferred_floor_applies_within_calibration_range():
    X, y = make_nonlinear_data(0)
    model = fit_default(LinearRegression(), X, (y - 10).clip(0))
    assert model.predict_interval(X).min() == model.predict(X).min() == 0


@pytest.mark.slow
def test_frozen_model_may_extrapolate_to_negative_values():
    (X, y), (X_held_out, y_held_out) = make_nonlinear_data(0), make_nonlinear_data(1)
    linear = LinearRegression().fit(X[:, :2], y + 8)
    model = fit_default(
        FrozenEstimator(linear), X_held_out[:, :2], y_held_out + 8, calibration="split"
    )
    X_far = X[:, :2] - np.array([3, 0])
    np.testing.assert_allclose(model.predict(X_far), linear.predict(X_far), atol=1e-3)
    assert (model.predict_interval(X_far) < 0).all()


@pytest.mark.slow
def test_width_factors_include_the_target_transformation():
    X, y = make_nonlinear_data(0)
    log_model = TransformedTargetRegressor(
        RandomForestRegressor(40), func=np.log, inverse_func=np.exp
    )
    model, (X_new, _) = fit_default(log_model, X, np.exp(y / 5)), make_nonlinear_data(1)
    ratios = np.diff(model.predict_interval(X_new))[:, 0] / model.explain_width(X_new).prod(axis=1)
    assert np.log(ratios).std() < 0.05


class FeatureScaleRule(Rule):
    def __call__(self, rows):
        return Band.around(rows.prediction, scale=rows.features[:, 0])


class FeatureScale(Method):
    def fit(self, sample):
        return FeatureScaleRule(), FeatureScaleRule()(sample.rows)


def test_nonpositive_scale_is_rejected_or_gives_unbounded_interval():
    (X, y), forest = make_nonlinear_data(0), RandomForestRegressor(40)
    with pytest.raises(ValueError, match="positive scale"):
        fit_default(forest, X - 0.5, y, method=FeatureScale())
    intervals = fit_default(forest, X, y, method=FeatureScale()).predict_interval(X - 0.5)
    np.testing.assert_array_equal(np.isinf(intervals).all(axis=1), X[:, 0] <= 0.5)
