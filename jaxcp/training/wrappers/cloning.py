"""`sklearn.base.clone` for every estimator, including those that contain CatBoost."""

import copy

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from jaxcp.models.external import Estimator
from jaxcp.trees.readers import catboost_reader


def clone_estimator(estimator: Estimator) -> Estimator:
    """CatBoost's `get_params` copies list parameters, which fails the identity check of `clone`."""
    if not contains_catboost(estimator):
        return clone(estimator, safe=False)
    if isinstance(estimator, list | tuple):
        return type(estimator)(map(clone_estimator, estimator))
    parameters = estimator.get_params(deep=False)
    if catboost_reader.accepts(estimator):
        is_base_class = type(estimator).__name__ == "CatBoost"  # Its constructor takes one dict.
        return type(estimator)(parameters) if is_base_class else type(estimator)(**parameters)
    nested = {name: value for name, value in parameters.items() if contains_catboost(value)}
    wrapper = copy.copy(estimator)
    vars(wrapper).update(dict.fromkeys(nested))
    wrapper = clone(wrapper)
    vars(wrapper).update({name: clone_estimator(value) for name, value in nested.items()})
    return wrapper


def contains_catboost(value: object) -> bool:
    """Whether `value` is a CatBoost model that is not frozen, or has one among its parameters."""
    if isinstance(value, list | tuple):
        return any(map(contains_catboost, value))
    if isinstance(value, FrozenEstimator | type) or not hasattr(value, "get_params"):
        return False
    parameters = list(value.get_params(deep=False).values())
    return catboost_reader.accepts(value) or contains_catboost(parameters)
