"""Validates the model and the targets that `Online`, `backtest` and `drift_test` receive."""

import threading
from typing import Any

import numpy as np
from jaxtyping import Shaped
from sklearn.utils.validation import check_is_fitted

from jaxcp.data.arrays import RowIndices, RowTargets, Vector
from jaxcp.data.frames import Table
from jaxcp.data.row_hashes import hash_rows
from jaxcp.estimators.classifier import ConformalClassifier
from jaxcp.estimators.multioutput import check_single_target
from jaxcp.estimators.regressor import ConformalRegressor

TRAINING_ROWS_MESSAGE = (
    "X includes rows that the model was fitted on, so their errors are too small. "
    "Pass only rows that came later."
)

# The warning filters are global, so overlapping `catch_warnings` blocks would restore wrong ones.
WARNING_FILTER_LOCK = threading.RLock()


def unwrap_online(model: object) -> Any:
    """Return the estimator inside an `Online`, which is in a higher layer, or else `model`."""
    return getattr(getattr(model, "stream", None), "model", model)


def check_conformal(model: object) -> None:
    """Raise unless `model` is a fitted conformal estimator with one target."""
    if unwrap_online(model) is not model:
        raise TypeError("The model is an Online. Pass the conformal estimator that it wraps.")
    if not isinstance(model, ConformalRegressor | ConformalClassifier):
        raise TypeError(
            f"The model is a {type(model).__name__}. Wrap it in ConformalRegressor or "
            "ConformalClassifier, and fit that on the earlier rows."
        )
    check_is_fitted(model)
    check_single_target(model, "Following a stream")


def check_targets(model: Any, y: Vector, row_count: int) -> RowTargets:
    with WARNING_FILTER_LOCK:  # scikit-learn's check of class labels changes the filters too.
        return model._check_targets(y, row_count, getattr(model, "classes_", None))


def check_later_targets(model: Any, X: Table, y: Vector) -> RowTargets:
    """Return the validated targets. Raise if `X`, in the model's columns, holds training rows."""
    targets = check_targets(model, y, X.shape[0])
    if model.seen_rows_.overlaps_with(hash_rows(X, targets)):
        raise ValueError(TRAINING_ROWS_MESSAGE)
    return targets


def encode_known_classes(y: RowTargets, classes: Shaped[np.ndarray, " classes"]) -> RowIndices:
    if len(unseen := np.setdiff1d(y, classes)):
        raise ValueError(
            f"The labels {unseen[:5]} were not seen in fit, so no set can contain them. "
            "Fit again with them, or drop their rows."
        )
    return np.searchsorted(classes, y).astype(np.int32)
