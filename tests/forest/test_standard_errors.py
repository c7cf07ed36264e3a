import dataclasses
import functools
import itertools
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import jaxcp
from jaxcp import SamplingVariance
from jaxcp.evaluation import plot_standard_errors
from jaxcp.forest import influence
from jaxcp.forest.synthetic_rows import interpolate_rows, sample_rows_from_leaves
from tests.support.regression import (
    count_in_bag,
    make_forest,
    make_regression_data,
    predict_per_tree,
)

ROW_COUNT, TREE_COUNT = 300, 40
X, y = make_regression_data(ROW_COUNT)
X_NEW, _ = make_regression_data(1000, seed=1)
LABELS = np.digitize(y, [1.3, 2.7])
# scikit-learn 1.8 draws rows of zero weight and then ignores them, so jaxcp rejects such a forest.
MIN_WEIGHT = 1e-3 if sklearn.__version__.startswith("1.8") else 0
WEIGHTS = np.r_[np.full(10, MIN_WEIGHT), np.random.default_rng(0).exponential(size=ROW_COUNT - 10)]


def make_subsampling_forest(tree_count=TREE_COUNT, max_samples=0.4, **tree_parameters):
    tree = DecisionTreeRegressor(**tree_parameters)
    return BaggingRegressor(
        tree, tree_count, max_samples=max_samples, bootstrap=False, random_state=0
    )


@functools.cache
def fit_forest(kind="bootstrap"):
    if kind == "subsample":
        return make_subsampling_forest().fit(X, y)
    forest = make_forest(TREE_COUNT, max_samples=0.5 if kind == "half" else None)
    return forest.fit(X, y, sample_weight=WEIGHTS if kind == "weights" else None)


@functools.cache
def fit_sampling_variance():
    return SamplingVariance.of(fit_forest(), reference=X)


def compute_reference_variance(method, counts, tree_predictions, with_replacement):
    """`counts` has shape (training rows, trees), and `tree_predictions` (rows, trees)."""
    row_count, sample_size, mean = len(counts), counts[:, 0].sum(), tree_predictions.mean(axis=1)
    if method == "jackknife":
        out_of_bag_means = [
            tree_predictions[:, row_counts == 0].mean(axis=1)
            for row_counts in counts
            if (row_counts == 0).any()
        ]
        return (row_count - 1) / row_count * np.square(out_of_bag_means - mean).sum(axis=0)
    subsample_correction = (
        1 if with_replacement else row_count * (row_count - 1) / (row_count - sample_size) ** 2
    )
    if method == "u-statistic":
        in_bag_means = [tree_predictions[:, row_counts > 0].mean(axis=1) for row_counts in counts]
        zeta_1 = np.square(in_bag_means - mean).sum(axis=0) / (row_count - 1)
        return subsample_correction * sample_size**2 * zeta_1 / row_count
    covariances = [
        ((row_counts - row_counts.mean()) * (tree_predictions - mean[:, None])).mean(axis=1)
        for row_counts in counts
    ]
    return subsample_correction * np.square(covariances).sum(axis=0)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *itertools.product(["bootstrap", "half", "weights"], ["infinitesimal", "jackknife"]),
        *itertools.product(["subsample"], influence.VARIANCE_METHODS),
    ],
)
def test_uncorrected_variance_matches_reference_formula(kind, method):
    forest = fit_forest(kind)
    counts, tree_predictions = count_in_bag(forest, ROW_COUNT), predict_per_tree(forest, X_NEW[:16])
    report = SamplingVariance.of(forest, method).report(X_NEW[:16])
    expected = compute_reference_variance(method, counts, tree_predictions, forest.bootstrap)
    np.testing.assert_allclose(report.uncorrected_variance, expected, rtol=1e-4)
    np.testing.assert_allclose(report.prediction, forest.predict(X_NEW[:16]), atol=1e-5)


def test_unbiased_variance_equals_mean_over_distinct_tree_quadruples():
    forest = make_forest(6).fit(X, y)
    counts, tree_predictions = (
        count_in_bag(forest, ROW_COUNT).T,
        predict_per_tree(forest, X_NEW[:16]).T,
    )
    # Two disjoint pairs of trees give two independent estimates of each covariance.
    products = [
        (counts[a] - counts[b])
        @ (counts[c] - counts[d])
        * (tree_predictions[a] - tree_predictions[b])
        * (tree_predictions[c] - tree_predictions[d])
        for a, b, c, d in itertools.permutations(range(6), 4)
    ]
    unbiased = SamplingVariance.of(forest).report(X_NEW[:16]).unbiased_variance
    np.testing.assert_allclose(unbiased, np.mean(products, axis=0) / 4, atol=1e-4)


def test_blocked_gram_matrix_matches_dense(monkeypatch):
    bootstrap_counts = count_in_bag(fit_forest(), ROW_COUNT).T[:, :-1].astype(np.uint8)
    monkeypatch.setattr(influence, "BLOCK_VALUE_COUNT", 64 * TREE_COUNT)
    centred = (bootstrap_counts - bootstrap_counts.mean(axis=0)) / TREE_COUNT
    gram = influence.compute_influence_gram(bootstrap_counts, "infinitesimal", True)
    np.testing.assert_allclose(gram, centred @ centred.T, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:When fitting BaggingRegressor with sample_weight")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("bootstrap", [True, False])
def test_root_only_trees_give_standard_error_of_mean(bootstrap, weighted):
    rows, tree_count = slice(60), 600
    weights = np.r_[np.zeros(15), np.ones(25), np.full(20, 4.0)] if weighted else None
    forest = make_subsampling_forest(tree_count, 20, min_samples_split=1000).set_params(
        bootstrap=bootstrap
    )
    forest = jaxcp.Forest.from_sklearn(forest.fit(X[rows], y[rows], sample_weight=weights))
    sample_fractions = forest.get_bootstrap_counts().mean(axis=0) / 20
    expected = np.linalg.norm(sample_fractions * (y[rows] - sample_fractions @ y[rows]))
    for method in influence.VARIANCE_METHODS[: 2 if bootstrap else 3]:
        assert jaxcp.standard_error(forest, X_NEW[:1], method) == pytest.approx(expected, rel=0.2)


@pytest.mark.slow
def test_jackknife_estimates_bracket_true_variance_and_outperform_clipping():
    def simulate(seed):
        X, y = make_regression_data(ROW_COUNT, seed=seed)
        forest = jaxcp.Forest.from_sklearn(make_forest(TREE_COUNT, random_state=seed).fit(X, y))
        report = SamplingVariance.of(forest, reference=X).report(X_NEW)
        errors = report.standard_error, jaxcp.standard_error(forest, X_NEW, "jackknife", X)
        return report.prediction, report.unbiased_variance.clip(0), *np.square(errors)

    predictions, clipped, infinitesimal, jackknife = np.stack(list(map(simulate, range(2, 32))), 1)
    true_variance = predictions.var(axis=0, ddof=1)
    assert (
        0.5
        < infinitesimal.mean() / true_variance.mean()
        < 1
        < jackknife.mean() / true_variance.mean()
        < 2
    )
    assert (
        np.square(infinitesimal - true_variance).mean()
        < np.square(clipped - true_variance).mean() / 10
    )


@pytest.mark.slow
def test_monte_carlo_noise_and_trees_needed_match_repeated_fits():
    def compute_report(tree_count, seed):
        forest = make_forest(tree_count, random_state=seed).fit(X[:40, :1], y[:40])
        return SamplingVariance.of(forest).report(X_NEW[:, :1])

    reports = [compute_report(TREE_COUNT, seed) for seed in range(12)]
    empirical_variance = np.var(
        [report.unbiased_variance for report in reports], axis=0, ddof=1
    ).mean()
    reported_variance = np.square([report.monte_carlo_noise for report in reports]).mean()
    assert 0.7 < np.sqrt(reported_variance / empirical_variance) < 1.4
    required_tree_count = int(np.median([report.trees_needed for report in reports]))
    assert np.mean([report.noisy for report in reports]) > 0.6
    assert compute_report(3 * required_tree_count, 0).noisy.mean() < 0.2


def test_small_forest_gives_positive_errors_and_flags_noisy_rows():
    report = fit_sampling_variance().report(X_NEW)
    is_negative = report.unbiased_variance < 0
    assert is_negative.mean() > 0.2
    assert np.isfinite(report.standard_error).all() and (report.standard_error > 0).all()
    assert report.noisy[is_negative].all() and (report.trees_needed[is_negative] > TREE_COUNT).all()


@pytest.mark.parametrize("reference", [None, X], ids=["leaves", "training rows"])
def test_standard_error_is_deterministic_and_independent_of_batch(reference):
    state = pickle.dumps(np.random.get_state())
    results = [jaxcp.standard_error(fit_forest(), X_NEW, reference=reference) for _ in range(5)]
    assert all(np.array_equal(results[0], result) for result in results)
    for row_count in (1, 2):
        actual = jaxcp.standard_error(fit_forest(), X_NEW[:row_count], reference=reference)
        np.testing.assert_allclose(actual, results[0][:row_count], rtol=1e-4)
    assert pickle.dumps(np.random.get_state()) == state


def test_per_class_errors_are_invariant_to_class_names():
    def compute_errors(names):
        forest = RandomForestClassifier(TREE_COUNT, random_state=0).fit(X, np.array(names)[LABELS])
        return jaxcp.standard_error(forest, X_NEW, reference=X), forest.predict_proba(X_NEW)

    (original, probabilities), (renamed, _) = (
        compute_errors(["a", "b", "c"]),
        compute_errors(["z", "x", "y"]),
    )
    assert original.shape == (1000, 3)
    np.testing.assert_allclose(renamed[:, [2, 0, 1]], original, atol=1e-4)
    np.testing.assert_array_equal(original == 0, np.isin(probabilities, (0, 1)))


def test_probability_variance_is_capped_at_one_quarter():
    forest = RandomForestClassifier(TREE_COUNT, random_state=0).fit(X[:12, :1], np.arange(12) % 2)
    variance = SamplingVariance.of(forest, "jackknife")
    assert variance.standard_error(X_NEW[:, :1]).max() == 0.5
    bounds = variance.mean_confidence_interval(X_NEW[:, :1])
    assert bounds.shape == (1000, 2, 2) and bounds.min() == 0 and bounds.max() == 1


def test_confidence_interval_is_prediction_plus_or_minus_scaled_error():
    margin = 1.644854 * np.outer(fit_sampling_variance().standard_error(X_NEW), [-1, 1])
    bounds = fit_sampling_variance().mean_confidence_interval(X_NEW, 0.9)
    np.testing.assert_allclose(bounds, fit_forest().predict(X_NEW)[:, None] + margin, atol=1e-5)
    with pytest.raises(ValueError, match="fraction"):
        fit_sampling_variance().mean_confidence_interval(X_NEW, 95)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1.0), (0.0, 1e30)])
def test_errors_scale_with_target_unit(shift, unit):
    forest = jaxcp.Forest.from_sklearn(fit_forest())
    scale = forest.target_scale
    scale = dataclasses.replace(
        scale, origin=np.asarray(scale.origin + shift), unit=np.asarray(scale.unit * unit)
    )
    errors = jaxcp.standard_error(
        dataclasses.replace(forest, target_scale=scale), X_NEW, reference=X
    )
    np.testing.assert_allclose(errors, unit * fit_sampling_variance().standard_error(X_NEW))


def test_constant_target_and_empty_batch():
    report = SamplingVariance.of(make_forest(TREE_COUNT).fit(X, np.full(ROW_COUNT, 2.5))).report(
        X_NEW
    )
    assert not report.standard_error.any() and not report.noisy.any()
    assert fit_sampling_variance().standard_error(X_NEW[:0]).shape == (0,)


def test_missing_values_and_constant_columns():
    X_with_nan = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    X_with_nan[:, 1], X_with_nan[:, 2] = 7, np.nan
    forest = make_forest(TREE_COUNT).fit(X_with_nan, y)
    for reference in (None, X_with_nan, X_with_nan[:1]):
        assert (jaxcp.standard_error(forest, X_with_nan, reference=reference) > 0).all()


def test_synthetic_rows_resemble_but_differ_from_training_rows():
    skewed = np.float32(np.exp(3 * X) - 5)
    forest = jaxcp.Forest.from_sklearn(make_forest(TREE_COUNT).fit(skewed, y))
    for rows in (sample_rows_from_leaves(forest, 1024, 16), interpolate_rows(skewed, 1024, 10)):
        np.testing.assert_allclose(np.median(rows, axis=0), np.median(skewed, axis=0), atol=1)
        assert not (rows[:, None] == skewed[None]).all(axis=2).any()


@pytest.mark.slow
def test_jax_arrays_under_jit_on_both_backends(backend):
    rows, expected = jnp.float32(X_NEW), fit_sampling_variance().standard_error(X_NEW)
    errors = jax.jit(SamplingVariance.standard_error)(fit_sampling_variance(), rows)
    np.testing.assert_allclose(errors, expected, rtol=1e-4)
    assert isinstance(fit_sampling_variance().mean_confidence_interval(rows), jax.Array)


def test_standard_error_works_under_jit_unless_forest_is_traced():
    forest = jaxcp.Forest.from_sklearn(fit_forest())
    errors = jax.jit(lambda rows: jaxcp.standard_error(forest, rows, reference=X))(X_NEW)
    np.testing.assert_allclose(errors, fit_sampling_variance().standard_error(X_NEW), rtol=1e-4)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jaxcp.standard_error)(forest, X_NEW)


@pytest.mark.slow
def test_similar_training_set_sizes_do_not_recompile(caplog):
    def count_compilations(row_count):
        forest = make_forest(TREE_COUNT).fit(X[:row_count], y[:row_count])
        queries, reference = jax.device_put((np.float32(X_NEW[:16]), np.float32(X[:row_count])))
        caplog.clear()
        with jax.log_compiles():
            variance = SamplingVariance.of(forest, reference=reference)
            variance.report(X_NEW[:row_count])
            variance.mean_confidence_interval(queries, row_count / 200)
        return sum("Compiling" in message for message in caplog.messages)

    first_count, *later_counts = map(count_compilations, range(170, 190, 4))
    # The reference's neighbours, the prior, the report, the interval and its unpadding.
    assert 0 < first_count <= 5 and not any(later_counts)


@pytest.mark.slow
def test_each_output_is_scaled_separately(backend):
    forest = jaxcp.Forest.from_sklearn(make_forest(TREE_COUNT).fit(X, np.c_[y, y]))
    unit = np.ravel(forest.target_scale.unit) * [1, 1024]
    scale = dataclasses.replace(forest.target_scale, origin=np.zeros(2), unit=unit)
    variance = SamplingVariance.of(dataclasses.replace(forest, target_scale=scale))
    for rows in (X_NEW[:16], jnp.float32(X_NEW[:16])):
        first, second = variance.standard_error(rows).T
        np.testing.assert_allclose(second, 1024 * first, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("row_count", [30, 1000])
def test_is_weighted_bootstrap_detects_only_nonuniform_sampling(row_count, replace):
    generator = np.random.default_rng(0)

    def is_detected(weights):
        probabilities = weights / weights.sum()
        samples = [
            generator.choice(row_count, row_count // 5, replace, probabilities) for _ in range(100)
        ]
        bootstrap_counts = np.uint8(
            [np.bincount(sample, minlength=row_count) for sample in samples]
        )
        return influence.is_weighted_bootstrap(bootstrap_counts)

    assert not any(is_detected(np.ones(row_count)) for _ in range(20))
    assert is_detected(np.r_[50, np.ones(row_count - 1)])
    assert is_detected(1.0 + np.arange(row_count) % 3)
    assert not influence.is_weighted_bootstrap(np.ones((100, row_count), np.uint8))


def test_cuda_program_has_no_training_set_sized_arrays():
    traced = jax.jit(SamplingVariance.standard_error).trace(
        fit_sampling_variance(), jnp.float32(X_NEW)
    )
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (
        "HIGHEST" in program and f"x{ROW_COUNT}x" not in program and f"<{ROW_COUNT}x" not in program
    )


@pytest.mark.slow
def test_memory_is_far_below_training_rows_times_query_rows():
    resource = pytest.importorskip("resource")
    X, y = make_regression_data(50_000)
    forest = make_forest(TREE_COUNT, max_samples=500).fit(X, y)
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert np.isfinite(jaxcp.standard_error(forest, X[:20_000], reference=X)).all()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak
    assert growth * (1 if sys.platform == "darwin" else 1024) < 5e8


@pytest.mark.parametrize(
    ("forest", "parameters", "message"),
    [
        (make_forest(5), {"method": "bootstrap"}, "one of"),
        (make_forest(5), {"method": "u-statistic"}, "without replacement"),
        (make_forest(5), {"reference": X[:0]}, "empty"),
        (make_forest(5), {"reference": X[:, :2]}, "2 features"),
        (make_forest(3), {}, "at least 4 trees"),
        (ExtraTreesRegressor(5), {}, "bootstrap=True"),
    ],
)
def test_invalid_arguments_are_rejected(forest, parameters, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.standard_error(forest.fit(X, y), X_NEW, **parameters)


def test_estimator_caches_variance_per_fit_without_mutating_attributes(monkeypatch):
    regressor = jaxcp.ConformalRegressor(make_forest(TREE_COUNT), method="absolute")
    frame, new_frame = (pd.DataFrame(rows, columns=list("abcd")) for rows in (X, X_NEW))
    assert regressor.fit(frame, 10 * y).predict_standard_error(new_frame).mean() > 1
    initial_attributes = dict(vars(regressor.fit(frame, y)))
    errors = regressor.predict_standard_error(new_frame[list("dcba")])
    np.testing.assert_allclose(errors, fit_sampling_variance().standard_error(X_NEW), rtol=1e-4)
    assert vars(regressor).keys() == initial_attributes.keys()
    unpickled = pickle.loads(pickle.dumps(regressor))
    np.testing.assert_array_equal(unpickled.predict_standard_error(new_frame), errors)
    monkeypatch.delattr(SamplingVariance, "of")
    np.testing.assert_array_equal(regressor.predict_standard_error(new_frame), errors)


@pytest.mark.slow
def test_group_bootstrap_counts_each_group_once():
    groups = np.repeat(np.arange(60), 5)
    regressor = jaxcp.ConformalRegressor(make_forest(200, min_samples_split=1000))
    regressor.set_params(method="absolute").fit(X[groups], y[groups], groups=groups)
    expected = y[:60].std() / np.sqrt(60)
    assert regressor.predict_standard_error(X_NEW[:1]) == pytest.approx(expected, rel=0.2)


def test_class_unseen_by_forest_has_zero_error_column():
    forest = RandomForestClassifier(TREE_COUNT, random_state=0).fit(X, 1 + LABELS)
    classifier = jaxcp.ConformalClassifier(FrozenEstimator(forest), calibration="split")
    errors = classifier.fit(X_NEW[:100], np.arange(100) % 4).predict_standard_error(X_NEW)
    assert not errors[:, 0].any()
    np.testing.assert_array_equal(errors[:, 1:], jaxcp.standard_error(forest, X_NEW))


def test_estimator_without_forest_is_rejected():
    regressor = jaxcp.ConformalRegressor(Ridge(), method="absolute", calibration="split").fit(X, y)
    with pytest.raises(ValueError, match="bagged forest"):
        regressor.predict_standard_error(X_NEW)


def test_plot_separates_correct_from_incorrect_and_draws_trend():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    probabilities = np.r_[np.zeros(5000), np.linspace(0, 1, 101)]
    errors, correct = probabilities * (1 - probabilities), np.abs(probabilities - 0.5) > 0.1
    correct_line, incorrect_line, trend_line = plot_standard_errors(
        probabilities, errors, correct, ax=ax
    ).lines
    np.testing.assert_array_equal(incorrect_line.get_xdata(), probabilities[~correct])
    assert (
        len(correct_line.get_xdata()) == correct.sum()
        and correct_line.get_color() != incorrect_line.get_color()
    )
    x, height = trend_line.get_data()
    np.testing.assert_allclose(height, x * (1 - x), atol=0.01)
    with pytest.raises(ValueError, match="column of one class"):
        plot_standard_errors(np.ones((3, 2)), np.ones((3, 2)), [True] * 3)
