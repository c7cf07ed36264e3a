"""Inspects a user's estimator for overridden methods, accepted input types and constraints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

from jaxcp.models.external import Estimator

KNOWN_LIBRARIES = {"catboost", "imblearn", "jaxcp", "lightgbm", "sklearn", "xgboost"}
CONSTRAINED_ESTIMATORS = (
    IsotonicRegression,
    linear_model.PoissonRegressor,
    linear_model.GammaRegressor,
    linear_model.TweedieRegressor,
    linear_model.QuantileRegressor,
    linear_model.HuberRegressor,
)
# The names and aliases of these parameters in scikit-learn, XGBoost, LightGBM and CatBoost.
CONSTRAINT_PARAMETERS = {
    *("monotonic_cst", "monotone_constraints", "monotone_constraint", "mc"),
    *("interaction_cst", "interaction_constraints", "positive", "reg_sqrt"),
}
LOSS_PARAMETERS = {
    *("criterion", "loss", "loss_function"),
    *("objective", "objective_type", "application", "app"),
}
SQUARED_ERROR_ALIASES = {
    *("squared_error", "friedman_mse", "reg:squarederror", "reg:linear"),
    *("regression", "regression_l2", "l2", "mean_squared_error", "mse"),
    *("l2_root", "root_mean_squared_error", "rmse"),
    "deprecated",  # GradientBoosting's default criterion in scikit-learn 1.9
}


def get_library(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def has_custom_method(estimator: Estimator, name: str) -> bool:
    """Whether the method `name` is defined on the instance, or outside `KNOWN_LIBRARIES`."""
    owner = next((cls for cls in type(estimator).__mro__ if name in vars(cls)), None)
    is_custom = owner is not None and get_library(owner) not in KNOWN_LIBRARIES
    return is_custom or name in getattr(estimator, "__dict__", ())


def overrides_method(estimator: Estimator, name: str) -> bool:
    """Whether a custom method replaces that of a known library."""
    owners = (cls for cls in type(estimator).__mro__ if name in vars(cls))
    is_library_method = any(get_library(cls) in KNOWN_LIBRARIES for cls in owners)
    return is_library_method and has_custom_method(estimator, name)


def overrides_prediction(estimator: Estimator) -> bool:
    names = "predict", "predict_proba", "decision_function"
    return any(overrides_method(estimator, name) for name in names)


def accepts_records(estimator: Estimator) -> bool:
    """Whether the first step accepts a list of dicts, or is custom code that may."""
    if isinstance(estimator, FrozenEstimator):
        return accepts_records(estimator.estimator)
    if isinstance(estimator, Pipeline):
        steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        return accepts_records(next(steps))
    if isinstance(estimator, list | tuple):
        return any(map(accepts_records, estimator))
    if isinstance(estimator, ColumnTransformer):
        return False
    library = get_library(type(estimator))
    if isinstance(estimator, FunctionTransformer) or library not in KNOWN_LIBRARIES:
        return not hasattr(estimator, "feature_names_in_")
    if library != "sklearn":
        return False
    nested_estimators = _iterate_estimators(list(estimator.get_params(deep=False).values()))
    return get_tags(estimator).input_tags.dict or any(map(accepts_records, nested_estimators))


def _iterate_estimators(value: object) -> Iterator[Estimator]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_estimators(item)
    elif hasattr(value, "fit"):
        yield value


def is_constrained(estimator: Estimator, weights: np.ndarray | None) -> bool:
    """Whether it has a constraint, a loss other than squared error, or non-uniform `weights`.

    A correction of the mean would undo each of these.
    """
    if isinstance(estimator, list | tuple):  # A list holds quantile models.
        return True
    return bool(weights is not None and np.ptp(weights) > 0) or _has_constraint(estimator)


def _has_constraint(value: Any) -> bool:
    """Search `value` recursively, including nested estimators and parameter grids."""
    if isinstance(value, CONSTRAINED_ESTIMATORS) or overrides_prediction(value):
        return True
    if isinstance(value, list | tuple):
        return any(map(_has_constraint, value))
    if isinstance(value, dict):
        return any(_is_constraint(*item) or _has_constraint(item[1]) for item in value.items())
    is_estimator = hasattr(value, "get_params") and not isinstance(value, type)
    return is_estimator and _has_constraint(value.get_params(deep=False))


def _is_constraint(key: object, value: object) -> bool:
    name = str(key).rpartition("__")[2]
    options = value if isinstance(value, list | tuple) else [value]  # A grid lists several.
    options = [option for option in options if option is not None and option is not False]
    if name in LOSS_PARAMETERS:
        return any(str(option).lower() not in SQUARED_ERROR_ALIASES for option in options)
    return name in CONSTRAINT_PARAMETERS and bool(options)
