"""A compiled model matches the outermost `predict`, or jaxcp falls back to that `predict`."""

import dataclasses

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxcp import BoostedTrees, ConformalClassifier, ConformalRegressor
from jaxcp.training.wrappers.introspection import is_constrained
from jaxcp.trees.booster import InputSignature
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_lightgbm,
    make_xgboost,
)
from tests.support.regression import is_covered, make_forest, make_regression_data

X, y = make_regression_data(200)
X_cal, y_cal = make_regression_data(200, seed=1)
X_new, y_new = make_regression_data(200, seed=2)


def make_regressor(estimator, calibration="split"):
    return ConformalRegressor(estimator, method="absolute", calibration=calibration, random_state=0)


def make_overriding_subclass(cls):
    """Subclass `cls` so that `predict` differs only where the last feature exceeds 1."""

    class Capped(cls):
        def predict(self, X):
            return np.where(np.asarray(X)[:, -1] > 1, -5.0, super().predict(X))

    return Capped


SUBCLASSES = {
    "pipeline": lambda: make_overriding_subclass(Pipeline)(
        [("scale", StandardScaler()), ("model", make_lightgbm())]
    ),
    "forest": lambda: make_overriding_subclass(RandomForestRegressor)(10),
    "booster": lambda: make_lightgbm(make_overriding_subclass(lightgbm.LGBMRegressor)),
    "search": lambda: make_overriding_subclass(GridSearchCV)(
        make_lightgbm(), {"num_leaves": [4]}, cv=2
    ),
    "target": lambda: make_overriding_subclass(TransformedTargetRegressor)(make_lightgbm()),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("name", SUBCLASSES)
def test_overridden_predict_triggers_fallback(name, is_frozen):
    estimator = SUBCLASSES[name]()
    estimator = FrozenEstimator(estimator.fit(X, y)) if is_frozen else estimator
    model = make_regressor(estimator).fit(X_cal, y_cal)
    rows = X_new * 2
    assert (model.estimator_.predict(rows) == -5).any()
    np.testing.assert_allclose(model.predict(rows), model.estimator_.predict(rows), atol=1e-5)
    assert "Capped overrides" in model.array_obstacle_


def test_overridden_frozen_wrapper_triggers_fallback():
    class DoublingWrapper(FrozenEstimator):
        def predict(self, X):
            return 2 * self.estimator.predict(X)

    estimator = DoublingWrapper(make_forest().fit(X, y / 2))
    model = make_regressor(estimator).fit(X_cal, y_cal)
    np.testing.assert_allclose(model.predict(X_new), estimator.predict(X_new), atol=1e-5)
    assert "differs from its own prediction" in model.array_obstacle_


def make_town_frame(seed, town_count=6):
    generator = np.random.default_rng(seed)
    codes = generator.integers(town_count, size=200)
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(codes, list("abcdef")), "x": X[:, 0]})
    return frame, 3.0 * codes + generator.normal(size=200)


@pytest.mark.parametrize("failure_mode", ["last label", "exception"])
def test_faulty_encoding_triggers_fallback_for_label_absent_from_calibration(
    failure_mode, monkeypatch
):
    original = InputSignature.make_encoding

    def make_faulty_encoding(self, X, *arguments):
        encoding = original(self, X, *arguments)
        if not encoding.named_columns:
            return encoding
        if failure_mode == "exception":
            raise KeyError("town")
        town, x = encoding.named_columns
        town = dataclasses.replace(town, levels=town.levels[:-1])
        return dataclasses.replace(encoding, named_columns=(town, x))

    monkeypatch.setattr(InputSignature, "make_encoding", make_faulty_encoding)
    frame, target = make_town_frame(0)
    booster = make_lightgbm(n_estimators=20).fit(frame, target)
    model = make_regressor(FrozenEstimator(booster)).fit(*make_town_frame(1, town_count=5))
    assert "jaxcp's copy of this model" in model.array_obstacle_
    np.testing.assert_allclose(model.predict(frame), booster.predict(frame), atol=1e-4)


def test_faulty_export_triggers_fallback_in_every_fold_and_quantile_model(monkeypatch):
    monkeypatch.setattr(BoostedTrees, "predict", lambda self, X: np.zeros(len(X)))
    quantile_models = [make_lightgbm(objective="quantile", alpha=alpha) for alpha in (0.1, 0.9)]
    model = make_regressor(quantile_models, calibration=2).fit(X, y)
    assert "differs from its own prediction" in model.array_obstacle_
    expected = np.mean(
        [quantile_model.predict(X_new) for fold in model.estimators_ for quantile_model in fold],
        axis=0,
    )
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-5)


@pytest.mark.parametrize("calibration", ["frozen", "split", 2])
def test_transformed_linear_model_predicts_in_target_units(calibration):
    wrapper = TransformedTargetRegressor(LinearRegression(), func=np.log, inverse_func=np.exp)
    if calibration == "frozen":
        wrapper, calibration = FrozenEstimator(wrapper.fit(X, np.exp(8 + y))), "split"
    model = make_regressor(wrapper, calibration).fit(X_cal, np.exp(8 + y_cal))
    fold_models = getattr(model, "estimators_", None) or [model.estimator_]
    rows = (
        X_new if len(fold_models) > 1 else 6 * X_new
    )  # outside the transform's interpolation table
    expected = np.exp(
        np.mean([np.log(fold_model.predict(rows)) for fold_model in fold_models], axis=0)
    )
    np.testing.assert_allclose(model.predict(rows), expected, rtol=1e-4)
    assert 0.8 < is_covered(model.predict_interval(X_new), np.exp(8 + y_new)).mean() < 0.98


class HighThresholdClassifier(LogisticRegression):
    def predict(self, X):
        return self.classes_[(self.predict_proba(X)[:, 1] > 0.8).astype(int)]


@pytest.mark.parametrize("calibration", ["split", 3])
def test_classifier_uses_overridden_decision_rule(calibration):
    pipeline = make_pipeline(StandardScaler(), HighThresholdClassifier())
    model = ConformalClassifier(pipeline, calibration=calibration, random_state=0)
    model.fit(X, np.where(y > 2, "yes", "no"))
    fold_models = getattr(model, "estimators_", None) or [model.estimator_]
    votes = np.mean([fold_model.predict(X_new) == "yes" for fold_model in fold_models], axis=0)
    assert ((votes < 0.5) & (model.predict_proba(X_new)[:, 1] > 0.5)).any()
    np.testing.assert_array_equal(model.predict(X_new) == "yes", votes > 0.5)
    np.testing.assert_array_equal(model.predict_table(X_new).prediction, model.predict(X_new))


def test_classes_attribute_may_be_list():
    class ListClassesClassifier(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            self.classes_ = ["low", "high"]
            return self

        def predict_proba(self, X):
            return np.column_stack([1 - X[:, -1], X[:, -1]])

    labels = np.where(X[:, -1] > 0.5, "high", "low")
    model = ConformalClassifier(
        FrozenEstimator(ListClassesClassifier().fit(X, labels)), calibration="split"
    )
    np.testing.assert_array_equal(model.fit(X, labels).predict(X), labels)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (make_lightgbm(mc=[1, 0]), True),
        (make_lightgbm(monotone_constraint=[1, 0]), True),
        (make_lightgbm(application="quantile"), True),
        (make_lightgbm(objective_type="poisson"), True),
        (make_xgboost(monotone_constraints={"a": 1}), True),
        (make_catboost(loss_function="MAE"), True),
        (GridSearchCV(make_lightgbm(), {"monotone_constraints": [[1, 0]]}), True),
        (GridSearchCV(make_pipeline(Ridge()), [{"ridge__positive": [True]}]), True),
        (SUBCLASSES["forest"](), True),
        (make_lightgbm(objective="mean_squared_error"), False),
        (GridSearchCV(make_lightgbm(), {"objective": ["l2", "rmse"]}), False),
        *(
            (model, False)
            for model in (
                make_lightgbm(),
                make_xgboost(),
                make_catboost(),
                make_gradient_boosting(),
                make_forest(),
                Ridge(),
            )
        ),
    ],
)
def test_is_constrained_recognizes_parameter_aliases(estimator, expected):
    assert is_constrained(estimator, None) == expected
