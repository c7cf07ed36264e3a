"""Third-party models: meta-estimators that are unwrapped, and any object with `predict`."""

import dataclasses
import pickle
import tracemalloc
import warnings

import jax
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
from imblearn import ensemble as imblearn_ensemble
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imblearn_pipeline
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import QuantileRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor, StoredPredictions
from jaxcp.batch import predict_file
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_lightgbm,
    make_shop_frame,
    make_xgboost,
)
from tests.support.regression import is_covered, make_forest, make_regression_data

X, y = make_regression_data(200)
X_cal, y_cal = make_regression_data(200, seed=1)
X_new, y_new = make_regression_data(1000, seed=2)
labels_train, labels_cal, labels_new = (
    np.where(target > 3.6, "rare", "usual") for target in (y, y_cal, y_new)
)


def make_regressor(estimator, **settings):
    return ConformalRegressor(estimator, **{"method": "absolute", "random_state": 0} | settings)


def make_frozen_regressor(estimator, **settings):
    return make_regressor(FrozenEstimator(estimator), calibration="split", **settings)


def assert_covers(model, y_true=y_new, rows=X_new):
    if isinstance(model, ConformalRegressor):
        covered = is_covered(model.predict_interval(rows), y_true)
    else:
        covered = (model.predict_set(rows) & (model.classes_ == y_true[:, None])).any(axis=1)
    assert 0.84 < covered.mean() < 0.97


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model.jaxcp")
    return jaxcp.load(tmp_path / "model.jaxcp")


def test_frozen_search_calibrates_on_out_of_bag_rows_of_best_forest():
    search = GridSearchCV(make_forest(), {"max_features": [1, 3]}, cv=2).fit(X, y)
    model = make_regressor(FrozenEstimator(search)).fit(X, y)
    unwrapped = make_regressor(FrozenEstimator(search.best_estimator_)).fit(X, y)
    np.testing.assert_array_equal(model.predict_interval(X_new), unwrapped.predict_interval(X_new))
    with pytest.raises(ValueError, match="trained on"):
        make_frozen_regressor(search).fit(X, y)


def test_unfitted_search_runs_per_fold_and_best_estimators_are_compiled():
    model = make_regressor(GridSearchCV(make_lightgbm(), {"num_leaves": [2, 8]}, cv=2)).fit(X, y)
    assert model.array_path_
    expected = np.median([search.predict(X_new) for search in model.estimators_], axis=0)
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-5)


def wrap_with_log_target(regressor):
    return TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)


@pytest.mark.slow
@pytest.mark.parametrize("regressor", [make_forest(), make_lightgbm()], ids=["out of bag", "folds"])
def test_log_target_intervals_are_exponentiated_inner_intervals(regressor, tmp_path):
    model = make_regressor(wrap_with_log_target(regressor)).fit(X, np.exp(y))
    inner = make_regressor(regressor).fit(X, np.log(np.exp(y)))
    expected = np.exp(inner.predict_interval(X_new))
    np.testing.assert_allclose(model.predict_interval(X_new), expected, rtol=2e-5)
    np.testing.assert_allclose(
        save_and_load(model, tmp_path).predict_interval(X_new), expected, rtol=2e-5
    )
    compiled = jax.jit(lambda predictor, X: predictor.interval(X))(model.predictor_, X_new)
    np.testing.assert_allclose(compiled, expected, rtol=1e-4)
    np.testing.assert_allclose(
        model.predict_cdf(X_new, np.exp(y_new)), inner.predict_cdf(X_new, y_new), atol=0.006
    )
    np.testing.assert_array_equal(
        model.select(X_new, above=np.exp(2)), inner.select(X_new, above=2)
    )


def test_wrapped_forest_stays_fitted_and_its_training_rows_are_rejected():
    wrapper = make_regressor(wrap_with_log_target(make_forest())).fit(X, np.exp(y)).estimator_
    frozen = make_regressor(FrozenEstimator(wrapper)).fit(X, np.exp(y))
    np.testing.assert_allclose(frozen.predict(X_new), wrapper.predict(X_new), rtol=2e-5)
    with pytest.raises(ValueError, match="trained on"):
        make_frozen_regressor(wrapper).fit(X[:150], np.exp(y[:150]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "is_compiled"),
    [
        ({"func": np.sqrt, "inverse_func": np.square}, True),
        ({"transformer": PowerTransformer("box-cox")}, True),
        ({"transformer": QuantileTransformer(n_quantiles=50)}, True),
        ({"func": np.reciprocal, "inverse_func": np.reciprocal}, False),
    ],
    ids=["root", "box-cox", "quantiles", "falling"],
)
def test_target_transformer_preserves_predictions_and_coverage(settings, is_compiled):
    wrapper = TransformedTargetRegressor(make_forest(), **settings).fit(X, np.exp(y))
    model = make_frozen_regressor(wrapper).fit(X_cal, np.exp(y_cal))
    assert model.array_path_ == is_compiled
    np.testing.assert_allclose(model.predict(X_new), wrapper.predict(X_new), rtol=2e-3)
    assert_covers(model, np.exp(y_new))


@pytest.mark.slow
def test_stateful_target_transformer_is_fitted_per_fold():
    wrapper = TransformedTargetRegressor(make_forest(5), transformer=PowerTransformer())
    model = make_regressor(wrapper).fit(X, np.exp(y))
    assert len({fold_model.transformer_.lambdas_[0] for fold_model in model.estimators_}) == 5
    assert_covers(model, np.exp(y_new))


@pytest.mark.slow
def test_sampler_applies_only_to_training_rows():
    pipeline = make_imblearn_pipeline(
        SMOTE(random_state=0), RandomForestClassifier(30, random_state=0)
    )
    for calibration in "auto", "split":
        model = ConformalClassifier(pipeline, calibration=calibration, random_state=0).fit(
            X, labels_train
        )
        assert model.array_path_
        assert_covers(model, labels_new)
    frozen = FrozenEstimator(pipeline.fit(X, labels_train))
    model = ConformalClassifier(frozen, calibration="split").fit(X_cal, labels_cal)
    np.testing.assert_allclose(model.predict_proba(X_new), pipeline.predict_proba(X_new), atol=1e-5)
    with pytest.raises(ValueError, match="sampler"):
        ConformalClassifier(frozen).fit(X, labels_train)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forest", "is_out_of_bag", "is_compiled"),
    [
        (imblearn_ensemble.BalancedRandomForestClassifier(30, random_state=0), True, True),
        (imblearn_ensemble.BalancedRandomForestClassifier(30, replacement=False), False, True),
        (imblearn_ensemble.BalancedBaggingClassifier(n_estimators=30), False, True),
        (imblearn_ensemble.EasyEnsembleClassifier(1), False, False),
    ],
    ids=["forest", "without replacement", "bagging", "easy ensemble"],
)
def test_imblearn_ensembles_reach_coverage(forest, is_out_of_bag, is_compiled):
    model = ConformalClassifier(forest, random_state=0).fit(X, labels_train)
    assert (hasattr(model, "oob_predictions_"), model.array_path_) == (is_out_of_bag, is_compiled)
    assert_covers(model, labels_new)
    if is_out_of_bag:
        frozen = ConformalClassifier(FrozenEstimator(model.estimator_)).fit(X, labels_train)
        np.testing.assert_array_equal(frozen.predict_set(X_new), model.predict_set(X_new))


@pytest.mark.slow
def test_decision_threshold_is_preserved(tmp_path):
    forest = RandomForestClassifier(30, random_state=0)
    fixed = FixedThresholdClassifier(forest, threshold=0.15, pos_label="rare")
    model = ConformalClassifier(fixed).fit(X, labels_train)
    assert hasattr(model, "oob_predictions_")
    expected = fixed.fit(X, labels_train).predict(X_new)
    assert (expected != fixed.estimator_.predict(X_new)).any()
    np.testing.assert_array_equal(save_and_load(model, tmp_path).predict(X_new), expected)
    np.testing.assert_array_equal(model.predict_table(X_new).prediction, expected)

    tuned = TunedThresholdClassifierCV(forest, cv=2).fit(X, labels_train)
    model = ConformalClassifier(FrozenEstimator(tuned), calibration="split").fit(X_cal, labels_cal)
    np.testing.assert_array_equal(model.predict_with_set(X_new).labels, tuned.predict(X_new))


@dataclasses.dataclass
class PredictOnlyModel:
    predict: object


def test_frozen_model_needs_only_predict():
    assert_covers(
        make_frozen_regressor(PredictOnlyModel(lambda X: (4 * X[:, -1:]).tolist())).fit(
            X_cal, y_cal
        )
    )
    for classifier in (
        PredictOnlyModel(lambda X: scipy.special.expit(9 - 10 * X[:, -1])),
        PredictOnlyModel(
            lambda X: scipy.special.softmax(np.outer(X[:, -1] - 0.9, [5, -5]), axis=1)
        ),
        RidgeClassifier().fit(X, labels_train),
    ):
        model = ConformalClassifier(FrozenEstimator(classifier), calibration="split")
        assert_covers(model.fit(X_cal, labels_cal), labels_new)
    label_model = PredictOnlyModel(lambda X: np.where(X[:, -1] > 0.9, "rare", "usual"))
    model = ConformalClassifier(label_model, calibration="split").fit(X_cal, labels_cal)
    np.testing.assert_array_equal(model.predict(X_new), label_model.predict(X_new))
    with pytest.raises(TypeError, match="has no predict"):
        make_frozen_regressor(object()).fit(X, y)


def test_native_booster_requires_class_indices():
    booster = make_lightgbm(lightgbm.LGBMClassifier).fit(X, y > 2).booster_
    model = ConformalClassifier(booster, calibration="split")
    assert_covers(model.fit(X_cal, (y_cal > 2) * 1), (y_new > 2) * 1)
    with pytest.raises(ValueError, match="only by the indices 0 to 1"):
        model.fit(X_cal, (y_cal > 2) + 1)
    with pytest.raises(ValueError, match="Use ConformalClassifier"):
        make_frozen_regressor(booster).fit(X_cal, y_cal)


def test_fit_parameters_are_routed_to_model_and_named_steps():
    model = make_regressor(make_gradient_boosting(), calibration="split").fit(
        X, y, monitor=lambda step, *_: step >= 4
    )
    assert model.estimator_.n_estimators_ == 5
    model = make_regressor(
        make_pipeline(StandardScaler(), make_gradient_boosting()), calibration="split"
    )
    model.fit(
        X,
        y,
        gradientboostingregressor__monitor=lambda step, *_: step >= 2,
        standardscaler__sample_weight=X[:, 0] > 0.5,
    )
    assert model.estimator_[-1].n_estimators_ == 3
    assert model.estimator_[0].mean_[0] > 0.7


@pytest.mark.slow
def test_refitting_fitted_estimator_warns():
    for fitted in make_lightgbm().fit(X, y), make_catboost().fit(X, y), make_forest().fit(X, y):
        with pytest.warns(UserWarning, match="FrozenEstimator"):
            make_regressor(fitted, calibration="split").fit(X_cal, y_cal)
    with warnings.catch_warnings(action="error"):
        make_regressor(make_forest().fit(X, y)).fit(X, y)


@pytest.mark.parametrize("booster", [make_catboost(), make_lightgbm(), make_xgboost()], ids=type)
def test_frozen_booster_selects_columns_by_name(booster):
    frame, calibration_frame = (pd.DataFrame(rows).add_prefix("lab value ") for rows in (X, X_cal))
    model = make_frozen_regressor(booster.fit(frame, y)).fit(
        calibration_frame.iloc[:, ::-1].assign(id="a"), y_cal
    )
    np.testing.assert_allclose(model.predict(frame), booster.predict(frame), atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    with pytest.raises(ValueError, match="lacks the columns"):
        make_frozen_regressor(booster).fit(calibration_frame.iloc[:, 1:], y_cal)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_file_supports_booster_with_integer_categories(suffix, tmp_path):
    frame, target = make_shop_frame(400)
    booster = make_xgboost(enable_categorical=True).fit(frame[:200], target[:200])
    model = save_and_load(make_frozen_regressor(booster).fit(frame[200:], target[200:]), tmp_path)
    source = tmp_path / f"new.{suffix}"
    getattr(frame.astype({"shop": int}), f"to_{suffix}")(source, index=False)
    predict_file(model, source, tmp_path / "out.csv")
    outputs = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(outputs.prediction, booster.predict(frame), atol=1e-4)


class ListOnlyVectorizer(TfidfVectorizer):
    def transform(self, texts):
        assert isinstance(texts, list)
        return super().transform(texts)


@pytest.mark.slow
def test_text_pipeline_keeps_lists_and_sparse_features():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=2000)
    words = generator.integers(40000, size=(2000, 12))
    texts = [
        " ".join([("bad", "good")[label], *map("w{}".format, word_ids)])
        for label, word_ids in zip(labels, words, strict=True)
    ]
    pipeline = make_pipeline(ListOnlyVectorizer(), RandomForestClassifier(10, max_features=0.3))
    model = ConformalClassifier(pipeline, n_jobs=1, random_state=0)
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore"):
        model.fit(texts, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 80e6  # The dense features would take 144 MB.
    assert model.predict(["good w1", "bad w1"]).tolist() == [1, 0]


@pytest.mark.slow
def test_default_method_selects_densest_columns_of_large_sparse_matrix(tmp_path):
    def add_sparse_noise_columns(rows):
        noise = scipy.sparse.random(len(rows), 25_000, 1e-3, random_state=len(rows))
        return scipy.sparse.hstack([noise, rows], "csr")

    model = ConformalRegressor(make_forest(max_features=1.0), random_state=0).fit(
        add_sparse_noise_columns(X), y
    )
    assert model.predictor_.rule.columns[-4:].tolist() == [25_000, 25_001, 25_002, 25_003]
    assert_covers(
        save_and_load(model, tmp_path), y_new[:300], add_sparse_noise_columns(X_new[:300])
    )


def make_quantile_models():
    return [
        make_lightgbm(objective="quantile", alpha=alpha, n_estimators=30)
        for alpha in (0.05, 0.5, 0.95)
    ]


@pytest.mark.slow
def test_frozen_quantile_models_are_widened_by_conformal_margin(tmp_path):
    models = [quantile_model.fit(X, y) for quantile_model in make_quantile_models()]
    model = make_regressor(
        [FrozenEstimator(quantile_model) for quantile_model in models],
        method="quantile",
        calibration="split",
    )
    model = save_and_load(model.fit(X_cal, y_cal), tmp_path)
    (low, _, high), new_quantiles = (
        np.sort([quantile_model.predict(rows) for quantile_model in models], 0)
        for rows in (X_cal, X_new)
    )
    margin = np.sort(np.maximum(low - y_cal, y_cal - high))[180]
    expected = np.c_[new_quantiles[1], new_quantiles[0] - margin, new_quantiles[2] + margin]
    np.testing.assert_allclose(model.predict_table(X_new), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (make_quantile_models(), "adaptive"),
        (
            make_xgboost(
                objective="reg:quantileerror", quantile_alpha=[0.05, 0.5, 0.95], n_estimators=30
            ),
            "quantile",
        ),
        (
            [
                make_pipeline(StandardScaler(), QuantileRegressor(quantile=q, alpha=0))
                for q in (0.1, 0.9)
            ],
            "quantile",
        ),
    ],
    ids=["three models", "one model", "pipelines"],
)
def test_unfitted_quantile_models_use_cross_calibration(estimator, method):
    model = make_regressor(estimator, method=method).fit(X, y)
    assert_covers(model)
    widths = np.ptp(model.predict_interval(X_new), axis=1)
    assert scipy.stats.pearsonr(widths, X_new[:, 0], alternative="greater").pvalue < 1e-3


@pytest.mark.slow
def test_stored_predictions_need_no_model(tmp_path):
    ridge = Ridge().fit(X, y)
    expected = make_frozen_regressor(ridge).fit(X_cal, y_cal).predict_interval(X_new)
    model = make_regressor(StoredPredictions(), calibration="split")
    model.fit(1e9 + ridge.predict(X_cal), 1e9 + y_cal)
    np.testing.assert_allclose(
        model.predict_interval(1e9 + ridge.predict(X_new)) - 1e9, expected, atol=1e-4
    )

    calibration_frame, new_frame = (
        pd.DataFrame({"noise": rows[:, 0], "forecast": ridge.predict(rows)})
        for rows in (X_cal, X_new)
    )
    model = ConformalRegressor(StoredPredictions("forecast"), calibration="split", random_state=0)
    model = save_and_load(model.fit(calibration_frame, y_cal), tmp_path)
    assert_covers(model, rows=new_frame)
    np.testing.assert_allclose(model.predict(new_frame), new_frame.forecast, atol=1e-5)
    with pytest.raises(ValueError, match="missing"):
        model.predict(new_frame.assign(forecast=np.nan))
    for columns, message in (None, "Name the one"), ("guess", "lacks the columns"):
        with pytest.raises(ValueError, match=message):
            make_regressor(StoredPredictions(columns), calibration="split").fit(
                calibration_frame, y_cal
            )


def test_stored_probabilities_accept_one_column_or_one_per_class():
    probabilities, new_probabilities = (
        scipy.special.expit(10 * rows[:, -1] - 9) for rows in (X_cal, X_new)
    )
    one_column_model = ConformalClassifier(
        StoredPredictions(classes=["usual", "rare"]), calibration="split"
    )
    two_column_model = ConformalClassifier(StoredPredictions(), calibration="split")
    assert_covers(one_column_model.fit(probabilities, labels_cal), labels_new, new_probabilities)
    sets = two_column_model.fit(np.c_[probabilities, 1 - probabilities], labels_cal).predict_set(
        np.c_[new_probabilities, 1 - new_probabilities]
    )
    np.testing.assert_array_equal(sets, one_column_model.predict_set(new_probabilities))
    with pytest.raises(ValueError, match="between 0 and 1"):
        one_column_model.fit(100 * probabilities, labels_cal)
