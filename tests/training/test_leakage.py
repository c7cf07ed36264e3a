"""Leakage between training and calibration: seeded simulations and independence checks."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor, RandomForestClassifier
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

import jaxcp
from jaxcp.methods import KNN, METHODS, Adaptive, Learned
from jaxcp.methods.fitting.neighborhood import Neighborhood, PairResiduals
from jaxcp.methods.fitting.standardizer import Standardizer
from tests.support.regression import (
    SampleSpy,
    assert_coverage,
    calibrate_forest,
    capture_sample,
    count_in_bag,
    is_covered,
    make_forest,
    make_regression_data,
    predict_per_tree,
)


def make_neighborhood(sample):
    rows = np.arange(len(sample.targets))
    return Neighborhood.from_sample(sample, rows, Standardizer.from_features(sample.rows.features))


def simulate_miscoverage(make_data, methods, seed_count, row_count, tree_count=60):
    miscoverage_rates = []
    for seed in range(seed_count):
        X, y = make_data(np.random.default_rng(seed), row_count + 1000)
        forest = make_forest(tree_count, random_state=seed, max_features="sqrt").fit(
            X[:row_count], y[:row_count]
        )
        models = [
            calibrate_forest(forest, X[:row_count], y[:row_count], method) for method in methods
        ]
        miscoverage_rates.append(
            [
                1 - is_covered(model.predict_interval(X[row_count:]), y[row_count:]).mean()
                for model in models
            ]
        )
    return np.transpose(miscoverage_rates)


def make_noisy_duplicates(generator, row_count):
    X = generator.integers(15, size=(row_count, 2)).astype(float)
    return X, X[:, 0] / 5 + generator.normal(size=row_count)


def make_pure_noise(generator, row_count):
    return generator.normal(size=(row_count, 100)), generator.normal(size=row_count)


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_all_methods_cover_on_noisy_duplicates():
    methods = [KNN(1), KNN(5), KNN(25), "knn", "absolute", "spread", "quantile", "jackknife+"]
    for miscoverage_rates in simulate_miscoverage(
        make_noisy_duplicates, methods, seed_count=25, row_count=300
    ):
        assert_coverage(miscoverage_rates, 0.9)


@pytest.mark.slow
def test_learned_scales_cover_with_100_noise_features():
    for miscoverage_rates in simulate_miscoverage(
        make_pure_noise, ["linear", "knn"], seed_count=25, row_count=200
    ):
        assert_coverage(miscoverage_rates, 0.9)


@pytest.mark.slow
def test_knn_covers_with_few_trees():
    def make_smooth_data(generator, row_count):
        X = generator.random((row_count, 5))
        return X, np.sin(3 * X).sum(axis=1)

    assert_coverage(
        simulate_miscoverage(
            make_smooth_data, [KNN(25)], seed_count=25, row_count=300, tree_count=20
        )[0],
        0.9,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_coverage_holds_when_most_trees_are_exact():
    methods, miscoverage_rates = ["absolute", "spread", KNN(10), Adaptive(recenter=True)], []
    for seed in range(12):
        X = np.random.default_rng(seed).random((1324, 3))
        X[:, 0] = labels = np.int64(3 * X[:, 0])
        y, training, test = np.sqrt(labels), slice(300), slice(300, None)
        forest = make_forest(60, max_features=2, random_state=seed).fit(X[training], y[training])
        models = [calibrate_forest(forest, X[training], y[training], method) for method in methods]
        covered = [is_covered(model.predict_interval(X[test], 0.8), y[test]) for model in models]
        covered.append(y[test] <= models[0].predict_quantiles(X[test], 0.8)[:, 0])
        covered.append(models[0].predict_p_values(X[test], y[test]) > 0.2)
        classifier = jaxcp.ConformalClassifier(RandomForestClassifier(60, max_features=2))
        sets = (
            classifier.set_params(random_state=seed)
            .fit(X[training], labels[training])
            .predict_set(X[test], 0.8)
        )
        miscoverage_rates.append(
            1 - np.mean([*covered, sets[np.arange(1024), labels[test]]], axis=1)
        )
    for output_rates in np.transpose(miscoverage_rates):
        assert_coverage(output_rates, 0.8, over=0.2)  # exact predictions may all be covered


def test_neighbor_residuals_use_trees_out_of_bag_for_both_rows(backend):
    X, y = make_regression_data(80)
    forest, spy = make_forest(12).fit(X, y), SampleSpy()
    unit = calibrate_forest(forest, X, y, spy).predictor_.target_scale.unit
    neighborhood = make_neighborhood(spy.sample)
    _, ids = neighborhood.find_sample_neighbors(spy.sample, 3)
    out_of_bag = count_in_bag(forest, 80) == 0
    is_scored = out_of_bag.any(axis=1)
    out_of_bag, residuals = (
        out_of_bag[is_scored],
        (y[:, None] - predict_per_tree(forest, X))[is_scored],
    )
    expected = np.ma.array(residuals[ids], mask=~(out_of_bag[ids] & out_of_bag[:, None])).mean(2)
    assert (ids != np.arange(len(ids))[:, None]).all()
    actual = unit * PairResiduals(
        spy.sample, np.arange(len(ids)), neighborhood
    ).compute_neighbor_residuals(ids)
    np.testing.assert_allclose(actual, expected.filled(np.nan), atol=1e-5)


LEARNED = Learned(eqx.nn.Linear(4, "scalar", key=jax.random.key(0)), steps=20, batch_size=32)


@pytest.mark.parametrize("name", [*METHODS, "learned"])
def test_band_of_row_is_independent_of_its_target(name):
    method = LEARNED if name == "learned" else METHODS[name]()
    before, _ = capture_sample(make_forest(60), *make_regression_data(300))
    targets = before.targets + np.float32(np.arange(300) == 0) / 2
    after = dataclasses.replace(
        before, targets=targets, training=before.training._replace(targets=targets)
    )
    old_bounds, new_bounds = (
        np.array(method.fit(sample)[1].widen(1.0)) for sample in (before, after)
    )
    differences = np.abs(new_bounds - old_bounds)
    # The target enters other rows' meta-features, so models fitted on those change slightly.
    tolerance = 0.02 if name in ("adaptive", "knn") else 1e-5
    assert differences[..., 0].max() < tolerance
    if method.learns or name == "quantile":
        assert differences.max() > 2 * tolerance


class SupervisedEncoder:
    def fit(self, X, y):
        self.signs = np.sign(X.T @ y)
        return self

    def transform(self, X):
        return X * self.signs

    def fit_transform(self, X, y):
        return self.fit(X, y).transform(X)


@pytest.mark.parametrize(
    "step, name",
    [
        (SelectKBest(f_regression, k=2), "SelectKBest"),
        (make_column_transformer((TargetEncoder(), [0]), (StandardScaler(), [1])), "TargetEncoder"),
        (SupervisedEncoder(), "SupervisedEncoder"),
    ],
)
def test_oob_calibration_rejects_supervised_transformer(step, name):
    X, y = make_regression_data(80)
    pipeline = make_pipeline(step, make_forest())
    model = jaxcp.ConformalRegressor(pipeline, method="absolute", calibration="oob", random_state=0)
    with pytest.raises(ValueError, match=f"{name}.*calibration='cross'"):
        model.fit(X, y)
    if name != "SupervisedEncoder":
        assert np.isfinite(
            model.set_params(calibration="split").fit(X, y).predict_interval(X)
        ).all()
    with pytest.raises(ValueError, match=f"{name}.*calibration='split'"):
        calibrate_forest(pipeline.fit(X, y), X, y)


@pytest.mark.parametrize(
    "forest",
    [make_forest(), make_forest(min_samples_leaf=5), ExtraTreesRegressor(20, random_state=0)],
)
def test_split_calibration_rejects_training_rows_in_any_order(forest):
    X, y = make_regression_data(500)
    forest.fit(X, y)
    for row_indices in (np.arange(500), np.random.default_rng(0).permutation(500)):
        with pytest.raises(ValueError, match="trained on"):
            calibrate_forest(forest, X[row_indices], y[row_indices], calibration="split")
    model = calibrate_forest(forest, *make_regression_data(500, seed=1), calibration="split")
    with pytest.raises(ValueError, match="trained on"):
        model.recalibrate(X, y)


def test_split_calibration_rejects_subset_and_superset_of_training_rows():
    X, y = make_regression_data(400)
    forest = make_forest().fit(X[:300], y[:300])
    for rows in (slice(100), slice(400)):
        with pytest.raises(ValueError, match="trained on"):
            calibrate_forest(forest, X[rows], y[rows], calibration="split")


def test_split_calibration_accepts_training_features_with_resampled_targets():
    X, y = make_regression_data(300)
    y_resampled = 4 * X[:, -1] + (0.2 + X[:, 0]) * np.random.default_rng(5).normal(size=300)
    model = calibrate_forest(make_forest().fit(X, y), X, y_resampled, calibration="split")
    assert is_covered(model.predict_interval(X), y_resampled).mean() >= 0.9


@pytest.mark.slow_except("4")
@pytest.mark.parametrize("level_count", [1, 2, 4, 8, 20])
def test_split_calibration_accepts_chance_duplicates(level_count):
    X = np.random.default_rng(level_count).integers(level_count, size=(3000, 2)).astype(float)
    y = np.sqrt(X @ [1, 0.3])
    forest = make_forest().fit(X[:400], y[:400])
    for rows in (slice(400, 500), slice(400, 800), slice(400, None)):
        model = calibrate_forest(forest, X[rows], y[rows], calibration="split")
        assert is_covered(model.predict_interval(X[rows]), y[rows]).mean() >= 0.9


@pytest.mark.parametrize(
    "forest",
    [make_forest(), make_forest(criterion="absolute_error"), BaggingRegressor(n_estimators=30)],
)
def test_oob_calibration_rejects_mismatched_rows_and_targets(forest):
    X, y = make_regression_data(300)
    y += 10
    calibrate_forest(forest.set_params(random_state=0).fit(X, y), X, y)
    with pytest.raises(ValueError, match="fitted on 300 rows, not 200"):
        calibrate_forest(forest, X[:200], y[:200])
    with pytest.raises(ValueError, match="not the forest's training rows"):
        calibrate_forest(forest, X[::-1], y[::-1])
    with pytest.raises(ValueError, match="not the targets"):
        calibrate_forest(forest, X, np.log(y))


def make_site_data(seed, site_count=100, rows_per_site=5):
    X, y = make_regression_data(site_count, seed=seed)
    jitter = np.random.default_rng(seed).normal(0, 1e-3, (site_count * rows_per_site, 5))
    groups = np.repeat(np.arange(site_count), rows_per_site)
    return X[groups] + jitter[:, :4], y[groups] + jitter[:, 4], groups


@pytest.mark.slow
@pytest.mark.parametrize("calibration", ["oob", "split"])
def test_groups_restore_coverage_on_unseen_groups(calibration):
    model = jaxcp.ConformalRegressor(make_forest(), method="knn", calibration=calibration)
    X_new, y_new = make_regression_data(1000, seed=99)
    miscoverage_rates = []
    for seed in range(15):
        X, y, groups = make_site_data(seed)
        model.set_params(random_state=seed).fit(X, y, groups=groups)
        miscoverage_rates.append(1 - is_covered(model.predict_interval(X_new), y_new).mean())
    assert_coverage(miscoverage_rates, 0.9)
    assert is_covered(model.fit(X, y).predict_interval(X_new), y_new).mean() < 0.7


@pytest.mark.parametrize("estimator", [make_forest(), Ridge()])
@pytest.mark.parametrize("calibration", ["oob", "split"])
def test_groups_do_not_span_training_and_calibration(estimator, calibration):
    if calibration == "oob" and isinstance(estimator, Ridge):
        estimator = ExtraTreesRegressor(30, bootstrap=True)
    X, y, groups = make_site_data(0, site_count=9, rows_per_site=30)
    spy = SampleSpy()
    model = jaxcp.ConformalRegressor(estimator, method=spy, calibration=calibration, random_state=0)
    sample = model.fit(X, y, groups=np.char.add("site ", groups.astype(str))) and spy.sample
    assert set(np.bincount(sample.groups)) <= {0, 30}
    assert all(
        len(set(sample.folds()[sample.groups == group])) == 1 for group in set(sample.groups)
    )
    distances, ids = make_neighborhood(sample).find_sample_neighbors(sample, 5)
    assert (sample.groups[ids] != sample.groups[:, None])[distances < np.inf].all()
    if model.forest_ is not None:
        bootstrap_counts = model.forest_.get_bootstrap_counts().reshape(30, -1, 30)
        assert (bootstrap_counts == bootstrap_counts[..., :1]).all()
        root_sizes = [tree.tree_.n_node_samples[0] for tree in model.estimator_.estimators_]
        np.testing.assert_array_equal(root_sizes, (bootstrap_counts > 0).sum(axis=(1, 2)))
        np.testing.assert_allclose(model.predict(X), model.estimator_.predict(X), atol=1e-5)


def test_oob_calibration_rejects_groups_for_frozen_forest():
    X, y, groups = make_site_data(0)
    model = jaxcp.ConformalRegressor(FrozenEstimator(make_forest().fit(X, y)))
    with pytest.raises(ValueError, match=r"Pass an unfitted.*calibration='split'"):
        model.fit(X, y, groups=groups)
