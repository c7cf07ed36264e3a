"""Draws a wrapper, a library, column types and fit parameters, and compares jaxcp with the model.

`python -m tests.support.differential START STOP` runs that range of seeds and prints the failures.
"""

import dataclasses
import sys
import traceback
import warnings

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import ensemble, linear_model
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from jaxcp import ConformalClassifier, ConformalRegressor
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_hist_boosting,
    make_lightgbm,
    make_xgboost,
)

ROW_COUNT = 400  # in each of the training, held-out and test sets
LEVEL_COUNT = 5
TOWNS = np.array(["Aarau", "Köln", "München", "Zürich", "東京"])
DAYS = pd.date_range("2024-01-01", periods=LEVEL_COUNT, freq="MS")

# Each maps the codes 0 to 4 to a column, in increasing order.
COLUMN_TYPES = {
    "float32": lambda codes: (codes / 10).astype(np.float32),
    "large integer": lambda codes: 10**6 + codes,
    "missing": lambda codes: np.where(codes == 4, np.nan, codes),
    "nullable": lambda codes: pd.array(np.where(codes == 4, None, codes), "Int64"),
    "boolean": lambda codes: codes > 1,
    "text": lambda codes: TOWNS[codes],
    "text with missing": lambda codes: np.where(codes == 4, None, TOWNS[codes]),
    "category": lambda codes: pd.Categorical(TOWNS[codes], ["unused", *TOWNS[::-1]]),
    "ordered": lambda codes: pd.Categorical.from_codes(codes, list("zyxwv"), ordered=True),
    "integer category": lambda codes: pd.Categorical(10 * codes + 10),
    "float category": lambda codes: pd.Categorical(codes / 2),
    "boolean category": lambda codes: pd.Categorical(codes > 1),
    "cut": lambda codes: pd.cut(codes + 0.5, range(LEVEL_COUNT + 1)),
    "date": lambda codes: DAYS[codes],
    "zoned date": lambda codes: DAYS.tz_localize("Asia/Tokyo")[codes],
    "date category": lambda codes: pd.Categorical(DAYS[codes]),
    "period": lambda codes: DAYS.to_period("M")[codes],
    "duration": lambda codes: pd.to_timedelta(codes, "h"),
}
NAMES = {
    "plain": ["a", "b", "c", "d"],
    "punctuation": ["area: total", "age, years", "x[0] < 1", '{"é"}'],
    "colliding": ["a b", "a_b", "a\tb", ""],
    "integers": [3, 2, 1, 0],
    "mixed": [1, "1", 2.5, "d"],
}
LABELS = {"binary": np.array([2, 1]), "multiclass": np.array(["élevé", "bas", "moyen"])}
LIBRARIES = ["forest", "xgboost", "lightgbm", "catboost", "histogram", "exact", "linear"]
WRAPPERS = ["none", "none", "pipeline", "nested pipeline", "search", "subclass", "outer"]


class ShiftedPipeline(Pipeline):
    def predict(self, X):
        predictions = super().predict(X)
        return predictions if hasattr(self, "classes_") else predictions + 0.1

    def predict_proba(self, X):
        probabilities = super().predict_proba(X) + 0.1
        return probabilities / probabilities.sum(axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Combination:
    seed: int
    task: str
    library: str
    wrapper: str
    column_types: tuple[str, ...]
    names: str
    fit_parameter: str
    calibration: str

    @classmethod
    def draw(cls, seed):
        generator = np.random.default_rng(seed)

        def choose(options):
            return str(generator.choice(list(options)))

        return cls(
            seed,
            task=choose(["regression", "regression", *LABELS]),
            library=LIBRARIES[seed % len(LIBRARIES)],
            wrapper=choose(WRAPPERS),
            column_types=tuple(choose(COLUMN_TYPES) for _ in range(3)),
            names=choose(NAMES),
            fit_parameter=choose(["none", "weights", "groups", "validation", "validation"]),
            calibration=choose(["auto", "split"]),
        )

    @property
    def is_regression(self):
        return self.task == "regression"

    @property
    def has_steps(self):
        return self.wrapper not in ("none", "outer") or self.library == "linear"


def make_rows(combination):
    """The training, held-out and test sets, each as (X, y)."""
    generator = np.random.default_rng(combination.seed)
    row_count = 3 * ROW_COUNT
    codes, numeric_column = (
        generator.integers(LEVEL_COUNT, size=(3, row_count)),
        generator.normal(size=row_count),
    )
    columns = [
        COLUMN_TYPES[name](column_codes)
        for name, column_codes in zip(combination.column_types, codes, strict=True)
    ]
    X = pd.DataFrame(dict(enumerate([numeric_column, *columns]))).set_axis(
        NAMES[combination.names], axis=1
    )
    signal = numeric_column + (codes > 1).sum(axis=0) + 0.3 * generator.normal(size=row_count)
    if combination.is_regression:
        y = 20 + signal
    else:
        labels = LABELS[combination.task]
        y = labels[pd.qcut(signal, len(labels), labels=False)]
    if combination.has_steps and combination.names == "mixed":  # which scikit-learn rejects
        X = X.set_axis(NAMES["plain"], axis=1)
    return [
        (X[start : start + ROW_COUNT], y[start : start + ROW_COUNT])
        for start in range(0, row_count, ROW_COUNT)
    ]


def encode_manually(X, combination, keeps_categories=False):
    """Replace each value with its code, and name the columns x0 to x3."""
    encoded = {"x0": X.iloc[:, 0].to_numpy()}
    for index, name in enumerate(combination.column_types, 1):
        values, levels = X.iloc[:, index], pd.Series(COLUMN_TYPES[name](np.arange(LEVEL_COUNT)))
        if keeps_categories and name in ("category", "ordered", "integer category"):
            encoded[f"x{index}"] = values.array
        else:
            codes = {str(level): code for code, level in enumerate(levels.dropna())}
            encoded[f"x{index}"] = [4 if pd.isna(value) else codes[str(value)] for value in values]
    return pd.DataFrame(encoded)


def make_model(combination):
    def choose(regressor, classifier):
        return regressor if combination.is_regression else classifier

    parameters = {"learning_rate": 0.3, "random_state": 0}
    match combination.library:
        case "forest":
            cls = choose(ensemble.RandomForestRegressor, ensemble.RandomForestClassifier)
            return cls(30, min_samples_leaf=2, random_state=0)
        case "xgboost":
            cls = choose(xgboost.XGBRegressor, xgboost.XGBClassifier)
            return make_xgboost(cls, n_estimators=20, enable_categorical=True, **parameters)
        case "lightgbm":
            cls = choose(lightgbm.LGBMRegressor, lightgbm.LGBMClassifier)
            return make_lightgbm(cls, n_estimators=20, num_leaves=8, **parameters)
        case "catboost":
            cls = choose(catboost.CatBoostRegressor, catboost.CatBoostClassifier)
            return make_catboost(cls, iterations=20, **parameters)
        case "histogram":
            cls = choose(
                ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
            )
            return make_hist_boosting(cls, max_iter=20, max_leaf_nodes=8, **parameters)
        case "exact":
            cls = choose(ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier)
            return make_gradient_boosting(cls, n_estimators=20, **parameters)
    return choose(linear_model.Ridge, linear_model.LogisticRegression)()


def wrap_model(model, combination):
    if combination.has_steps:
        encoder = FunctionTransformer(encode_manually, kw_args={"combination": combination})
        steps = [("scale", StandardScaler()), ("model", model)]
        if combination.wrapper == "nested pipeline":
            steps = [("skip", "passthrough"), ("inner", Pipeline(steps))]
        cls = ShiftedPipeline if combination.wrapper == "subclass" else Pipeline
        model = cls([("encode", encoder), *steps])
    if combination.wrapper == "search":
        splitter = GroupKFold(2) if combination.fit_parameter == "groups" else 2
        return GridSearchCV(model, {"scale__with_mean": [True]}, cv=splitter, error_score="raise")
    if combination.wrapper == "outer" and combination.is_regression:
        return TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)
    if combination.wrapper == "outer" and combination.task == "binary":
        return FixedThresholdClassifier(model, threshold=0.4)
    return model


def make_fit_parameters(combination, model, validation):
    """Sets early stopping on `model` where it takes a validation set."""
    if combination.fit_parameter == "weights":
        return {"sample_weight": 1 + np.arange(ROW_COUNT) % 2}
    if combination.fit_parameter == "groups":
        return {"groups": np.arange(ROW_COUNT) // 2}
    if combination.fit_parameter == "none" or combination.wrapper in ("search", "subclass"):
        return {}
    match combination.library:
        case "xgboost":
            model.set_params(early_stopping_rounds=3)
            return {"eval_set": [validation], "verbose": False}
        case "lightgbm":
            return {
                "eval_set": [validation],
                "callbacks": [lightgbm.early_stopping(3, verbose=False)],
            }
        case "catboost":
            return {"eval_set": validation, "early_stopping_rounds": 3}
        case "histogram":
            model.set_params(early_stopping=True, n_iter_no_change=3)
            return {"X_val": validation[0], "y_val": validation[1]}
    return {}


def make_conformal(estimator, combination, calibration):
    parameters = {"calibration": calibration, "random_state": 0, "n_jobs": 1}
    if combination.is_regression:
        return ConformalRegressor(estimator, method="absolute", **parameters)
    return ConformalClassifier(estimator, **parameters)


def make_sets(combination):
    """Return the sets, and a copy with integer labels for direct calls of XGBoost's `fit`."""
    sets = make_rows(combination)
    classes = np.unique(sets[0][1])
    encoded_sets = [(X, np.searchsorted(classes, y)) for X, y in sets]
    return (
        sets,
        sets if combination.is_regression or combination.library != "xgboost" else encoded_sets,
    )


def compute_error(model, X, y, combination):
    """The root mean squared error of the predictions, or of the probabilities."""
    if combination.is_regression:
        return np.sqrt(np.mean((model.predict(X) - y) ** 2))
    return np.sqrt(np.mean((model.predict_proba(X) - (y[:, None] == np.unique(y))) ** 2))


def check_frozen(combination):
    sets = make_sets(combination)[1]
    if not combination.has_steps:
        keeps_categories = combination.library in ("xgboost", "lightgbm", "histogram")
        sets = [(encode_manually(X, combination, keeps_categories), y) for X, y in sets]
    training, held_out, (X, _) = sets
    groups = {"groups": np.arange(ROW_COUNT) // 2} if combination.wrapper == "search" else {}
    estimator = wrap_model(make_model(combination), combination).fit(*training, **groups)
    model = make_conformal(FrozenEstimator(estimator), combination, "split").fit(*held_out)
    if combination.is_regression:
        np.testing.assert_allclose(model.predict(X), estimator.predict(X), atol=1e-3)
    else:
        np.testing.assert_allclose(model.predict_proba(X), estimator.predict_proba(X), atol=1e-4)
        assert np.mean(model.predict(X) != np.ravel(estimator.predict(X))) < 0.01  # ties
    is_readable = combination.library != "linear" and combination.wrapper != "subclass"
    assert model.array_path_ == is_readable, model.array_obstacle_


def check_unfitted(combination):
    sets, encoded_sets = make_sets(combination)
    sets = encoded_sets if combination.wrapper in ("search", "subclass") else sets
    training, validation, test = sets
    final_estimator = make_model(combination)
    baseline_model = clone(final_estimator).fit(
        encode_manually(training[0], combination), encoded_sets[0][1]
    )
    baseline = compute_error(
        baseline_model, encode_manually(test[0], combination), test[1], combination
    )

    fit_parameters = make_fit_parameters(combination, final_estimator, validation)
    model = make_conformal(
        wrap_model(final_estimator, combination), combination, combination.calibration
    )
    model.fit(*training, **fit_parameters)
    error = compute_error(model, *test, combination)
    assert error < 1.3 * baseline, (error, baseline)
    if not combination.has_steps:
        assert model.array_path_, model.array_obstacle_
    assert "jaxcp's copy" not in (model.array_obstacle_ or "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for check in check_frozen, check_unfitted:
            try:
                check(Combination.draw(seed))
            except Exception:
                print(check.__name__, Combination.draw(seed), traceback.format_exc(-3), sep="\n")
