"""The `Adaptive` method and its component models."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from jaxcp import ConformalRegressor
from jaxcp.data.support import CensoringIntervals
from jaxcp.methods import Adaptive
from jaxcp.methods.absolute import AbsoluteRule
from jaxcp.methods.adaptive import meta_features as meta_features_module
from jaxcp.methods.adaptive.boosting import fit_boosting
from jaxcp.methods.adaptive.kernel_ridge import fit_kernel_ridge
from jaxcp.methods.adaptive.meta_features import MAX_COORDINATE_COUNT, fit_meta_features
from jaxcp.methods.adaptive.mixture_regression import CensoredTargets, fit_mixture_regression
from tests.support.regression import (
    assert_coverage,
    calibrate_forest,
    capture_sample,
    count_in_bag,
    is_covered,
    make_forest,
    make_regression_data,
    predict_per_tree,
)

X, y = make_regression_data(200)
X_new, y_new = make_regression_data(1000, seed=1)


def fit_regressor(X, y, groups=None, estimator=None, **settings):
    estimator = make_forest(40) if estimator is None else estimator
    return ConformalRegressor(estimator, random_state=0, **settings).fit(X, y, groups=groups)


def compute_interval_score(intervals, y, confidence=0.9):
    miss_distances = np.abs(y - y.clip(*intervals.T))
    return np.mean(np.diff(intervals)[:, 0] + 2 / (1 - confidence) * miss_distances)


def make_pure_noise(generator, row_count):
    return generator.normal(size=(row_count, 100)), generator.normal(size=row_count)


def make_noisy_duplicates(generator, row_count):
    X = generator.integers(10, size=(row_count, 4)) * [1.0, 1, 0, 0]
    return X, X[:, 0] / 5 + generator.normal(size=row_count)


def make_heteroscedastic_data(generator, row_count):
    return make_regression_data(row_count, seed=generator)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_data", "row_count"),
    [(make_pure_noise, 200), (make_noisy_duplicates, 200), (make_heteroscedastic_data, 100)],
)
@pytest.mark.usefixtures("unchecked")
def test_intervals_reach_nominal_coverage(make_data, row_count):
    miscoverage_rates = []
    for seed in range(15):
        X, y = make_data(np.random.default_rng(seed), row_count + 1000)
        forest = make_forest(40, random_state=seed, max_features="sqrt")
        model = fit_regressor(X[:row_count], y[:row_count], estimator=forest)
        miscoverage_rates.append(
            1 - is_covered(model.predict_interval(X[row_count:]), y[row_count:]).mean()
        )
    assert_coverage(miscoverage_rates, 0.9)


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_intervals_cover_unseen_groups():
    miscoverage_rates = []
    for seed in range(8):
        sites, targets = make_regression_data(50, seed=seed)
        groups = np.repeat(np.arange(50), 4)
        model = fit_regressor(sites[groups], targets[groups], groups)
        miscoverage_rates.append(1 - is_covered(model.predict_interval(X_new), y_new).mean())
    assert_coverage(miscoverage_rates, 0.9, over=0.04)


@pytest.mark.slow
def test_recentering_improves_interval_score_on_smooth_target():
    targets, new_targets = (np.sin(2 * rows).sum(axis=1) for rows in (X, X_new))
    forest = make_forest(40).fit(X, targets)
    model = calibrate_forest(forest, X, targets, Adaptive(recenter=True))
    intervals = model.predict_interval(X_new)
    baseline = calibrate_forest(forest, X, targets).predict_interval(X_new)
    assert compute_interval_score(intervals, new_targets) < 0.3 * compute_interval_score(
        baseline, new_targets
    )
    assert is_covered(intervals, new_targets).mean() > 0.87


@pytest.mark.slow
def test_mixture_recovers_noise_scale_and_skew():
    generator = np.random.default_rng(0)
    meta_features = generator.normal(size=(2000, 2)).astype(np.float32)
    noise_scale = np.exp(meta_features[:, 0] / 2)
    residuals = np.float32(noise_scale * (generator.exponential(size=2000) - 1))
    row_indices, zeros = np.arange(2000), np.zeros(2000, np.float32)

    def fit_mixture(residuals):
        observed = CensoredTargets(zeros, CensoringIntervals(residuals, residuals))
        return fit_mixture_regression(
            meta_features, np.full(2, 50.0), observed, row_indices % 5, row_indices, unit=1.0
        )

    before, levels = fit_mixture(residuals), np.array([0.1, 0.5, 0.9])
    logits = jnp.float32(np.outer(logit(levels), np.ones(2000)))
    for outputs in (before.held_out, before.model.compute_outputs(meta_features)):
        actual = (
            before.model.build_band(zeros, outputs).mixture.compute_quantiles(logits)
            / noise_scale[None]
        )
        assert np.quantile(abs(actual + 1 + np.log(1 - levels)[:, None]), 0.95) < 0.25

    after = fit_mixture(residuals + np.float32(3) * (row_indices % 5 == 0))
    np.testing.assert_allclose(after.held_out[::5], before.held_out[::5], atol=1e-5)
    assert not np.allclose(after.held_out[1::5], before.held_out[1::5], atol=0.1)


@pytest.mark.slow
def test_targets_near_floor_create_no_point_mass():
    row_indices, zeros = np.arange(2000), np.zeros(2000, np.float32)
    targets = np.random.default_rng(0).gamma(0.7, size=2000).astype(np.float32)
    observed = CensoredTargets(zeros + 0.7, CensoringIntervals(targets, targets), floor=0.0)
    result = fit_mixture_regression(
        zeros[:, None], np.ones(1), observed, row_indices % 5, row_indices, unit=0.6
    )
    mixture = result.model.build_band(
        observed.prediction, result.model.compute_outputs(zeros[:, None])
    ).mixture
    assert (
        mixture.compute_cdf(zeros).min() > 0.05 > 0.01 > expit(mixture.compute_logits(zeros)).max()
    )

    values = np.linspace(-3, 9, 2000, dtype=np.float32)
    logits = mixture.compute_logits(values)
    thinned = mixture.compute_cdf(values) - (
        1 - mixture.thinning.retained_fraction
    ) * mixture.compute_cdf(values.clip(max=0))
    np.testing.assert_allclose(expit(logits), thinned / mixture.thinning.total_mass, atol=1e-5)
    np.testing.assert_allclose(
        mixture.compute_quantiles(jnp.asarray(logits)[None])[0], values, atol=1e-4
    )


@pytest.mark.slow
def test_boosting_learns_interaction_and_inference_matches_training():
    def compute_interaction(row_indices):
        return np.float32(
            (row_indices[:, 0] > 0.3)
            * np.where(np.isnan(row_indices[:, 1]), -1, row_indices[:, 2] > 0.6)
        )

    features = np.float32(X_new)
    features[::3, 1] = np.nan
    row_indices = np.arange(1000)
    result = fit_boosting(
        features, lambda _: compute_interaction(features) + 5, row_indices % 5, row_indices[:700]
    )
    predictions = result.model.predict(features)
    np.testing.assert_allclose(
        predictions, result.predict(result.get_model(row_indices >= 0), row_indices), atol=1e-4
    )
    for actual in (predictions, result.held_out):
        assert np.mean(abs(actual - 5 - compute_interaction(features))[700:]) < 0.03


def test_kernel_ridge_learns_projection_and_matches_numpy():
    def compute_target(rows):
        return np.sin(3 * rows[:, 0] - 3 * rows[:, 1])

    rows = np.arange(200)
    (model, *_), held_out, *_ = fit_kernel_ridge(X, compute_target(X), rows % 10, rows)
    actual = jax.jit(type(model).__call__)(model, jnp.float32(X_new))
    projection, centers, weights, slopes, offset = (np.float64(a) for a in jax.tree.leaves(model))
    z = X_new @ projection
    expected = 1 / (1 + cdist(z, centers.T) ** 2) @ weights + z @ slopes + offset
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.std(held_out[:, 0] - compute_target(X)) < 0.02
    assert np.std(expected[:, 0] - compute_target(X_new)) < 0.02
    norms = np.linalg.norm(projection, axis=1)
    assert norms[2:].max() < norms[:2].min() / 5


@pytest.mark.slow
def test_kernel_ridge_predicts_its_error_scale():
    generator, row_indices = np.random.default_rng(0), np.arange(1000)
    features = generator.normal(size=(1000, 2))
    is_noisy = abs(features[:, 0]) < 0.7  # Not linearly separable from the other rows.
    y = np.sin(2 * features[:, 0]) + np.where(is_noisy, 0.5, 0.05) * generator.normal(size=1000)
    result = fit_kernel_ridge(features, y, row_indices % 10, row_indices)
    predictions = np.asarray(result.model.ridge(jnp.float32(features)))
    np.testing.assert_allclose(predictions, result.predict(result.model, row_indices), atol=1e-3)
    error_scales = np.exp(result.held_out[:, 1])
    assert np.median(error_scales[is_noisy]) > 2.5 * np.median(error_scales[~is_noisy])


def test_meta_features_of_row_are_independent_of_its_target():
    sample, _ = capture_sample(make_forest(40), X, y)
    folds, row_indices = sample.folds(10), np.arange(200)
    before = fit_meta_features(sample, folds, row_indices).meta_features
    perturbed = dataclasses.replace(
        sample, targets=sample.targets + np.float32(row_indices == 0) / 2
    )
    after = fit_meta_features(perturbed, folds, row_indices).meta_features
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        np.testing.assert_allclose(new[0], old[0], atol=1e-6)
    assert not np.allclose(after.ridge_prediction, before.ridge_prediction, atol=0.003)


def test_neighbors_are_reference_rows_with_pairwise_out_of_bag_residuals():
    forest = make_forest(40).fit(X, y)
    sample, unit = capture_sample(FrozenEstimator(forest), X, y)
    reference_indices = np.random.default_rng(0).permutation(200)[:120]
    meta_features = fit_meta_features(sample, sample.folds(10), reference_indices).meta_features
    distances = cdist(meta_features.coordinates, meta_features.coordinates) + np.diag(
        np.full(200, np.inf)
    )
    ids = reference_indices[distances[:, reference_indices].argsort(axis=1)[:, :3]]
    is_out_of_bag, residuals = (
        count_in_bag(forest, 200) == 0,
        y[:, None] - predict_per_tree(forest, X),
    )
    expected = np.ma.array(
        residuals[ids], mask=~(is_out_of_bag[ids] & is_out_of_bag[:, None])
    ).mean(axis=2)
    np.testing.assert_array_equal(meta_features.targets[:, :3], sample.targets[ids])
    np.testing.assert_allclose(unit * meta_features.residuals[:, :3], expected.filled(0), atol=1e-5)


@pytest.mark.slow
def test_frozen_model_predictions_change_only_with_recenter():
    forest = make_forest(40).fit(X, y)
    baseline = forest.predict(X_new)
    uncorrected_models = (
        calibrate_forest(forest, X, y, "adaptive"),
        fit_regressor(X, y, method=Adaptive(recenter=False)),
    )
    for model in uncorrected_models:
        np.testing.assert_allclose(model.predict(X_new), baseline, atol=1e-5)
    for model in (calibrate_forest(forest, X, y, Adaptive(recenter=True)), fit_regressor(X, y)):
        assert np.std(model.predict(X_new) - y_new) < 0.97 * np.std(baseline - y_new)
    invalid_method = Adaptive()
    vars(invalid_method).update(recenter="yes")  # bypasses the runtime annotation check
    with pytest.raises(ValueError, match="recenter is 'yes'"):
        fit_regressor(X, y, method=invalid_method)


@pytest.mark.slow
def test_recentering_corrects_linear_model():
    def add_quadratic_term(rows, targets):
        return targets + 20 * (rows[:, 1] - 0.5) ** 2

    ridge, (X_cal, y_cal) = (
        Ridge().fit(X, add_quadratic_term(X, y)),
        make_regression_data(400, seed=2),
    )
    settings = {"estimator": FrozenEstimator(ridge), "calibration": "split"}
    intervals, baseline = (
        fit_regressor(
            X_cal, add_quadratic_term(X_cal, y_cal), method=method, **settings
        ).predict_interval(X_new)
        for method in (Adaptive(recenter=True), "absolute")
    )
    targets = add_quadratic_term(X_new, y_new)
    assert compute_interval_score(intervals, targets) < 0.7 * compute_interval_score(
        baseline, targets
    )
    assert is_covered(intervals, targets).mean() > 0.84


@pytest.mark.slow
def test_exact_predictions_are_not_corrected():
    tied, new_tied = (np.where(rows[:, 0] < 0.7, 2.3, t) for rows, t in ((X, y), (X_new, y_new)))
    model = fit_regressor(X, tied, estimator=make_forest(40, max_features=None))
    is_exact = np.ptp(predict_per_tree(model.estimator_, X_new), axis=1) < 1e-9
    assert is_exact.mean() > 0.3
    np.testing.assert_allclose(model.predict(X_new)[is_exact], new_tied[is_exact], atol=1e-5)


def test_extreme_and_missing_features_give_finite_intervals_around_prediction():
    model = fit_regressor(X, y)
    rows = (X_new - 0.5) * np.logspace(0, 30, 1000)[:, None]
    rows[::7, 0] = np.nan
    lower, upper = np.moveaxis(model.predict_interval(rows, [0.1, 0.9]), -1, 0)
    prediction = model.predict(rows)
    assert np.all((lower < prediction) & (prediction < upper) & np.isfinite(upper - lower))
    assert y.min() < prediction.min() < prediction.max() < y.max()
    # The first rows extrapolate by at most one feature range, the last by up to 1e30 ranges.
    assert y.min() - np.ptp(y) < lower[:, :5].min() < upper[:, :5].max() < y.max() + np.ptp(y)
    assert np.median((upper - lower)[1, 500:]) > 100 * np.ptp(y)


@pytest.mark.slow
def test_neighbor_index_size_is_bounded(monkeypatch):
    monkeypatch.setattr(meta_features_module, "MAX_REFERENCE_COUNT", 128)
    X_wide, targets = make_regression_data(1500, feature_count=40)
    model = fit_regressor(X_wide[:500], targets[:500], estimator=make_forest(40, max_features=0.2))
    index = model.predictor_.rule.meta_feature_model.neighborhood.index
    assert (index.size, index.blocks.shape[1]) == (128, MAX_COORDINATE_COUNT)
    assert model.predictor_.calibrator.get_sample_sizes().counts == [500]
    assert 0.86 < is_covered(model.predict_interval(X_wide[500:]), targets[500:]).mean() < 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "targets", "groups"),
    [(20, y, None), (200, np.full(200, 2.3), None), (200, y, np.arange(200) % 5)],
    ids=["few rows", "constant target", "few groups"],
)
def test_insufficient_data_falls_back_to_absolute_method(row_count, targets, groups):
    model = fit_regressor(X[:row_count], targets[:row_count], groups)
    assert isinstance(model.predictor_.rule, AbsoluteRule)
