"""Detects calibration rows that a forest or a booster, possibly wrapped, was trained on."""

import warnings
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline

from jaxcp.data.columns import Columns, UnseenLabelWarning
from jaxcp.data.frames import Table, to_table
from jaxcp.forest.booster_training_rows import overlaps_booster_training_rows
from jaxcp.forest.training_rows import overlaps_forest_training_rows
from jaxcp.models.base import Model
from jaxcp.models.boosted import is_fitted, is_fitted_or_native
from jaxcp.models.external import Estimator, ExternalModel
from jaxcp.models.forest import Forest
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.training.trainers.base import encode_leaf_targets
from jaxcp.training.wrappers.input_encoder import EncodedRows
from jaxcp.training.wrappers.pipelines import PipelineComponents, transform_targets, unwrap_frozen
from jaxcp.trees.readers.forest_reader import is_forest
from jaxcp.trees.readers.registry import find_reader, read_booster
from jaxcp.trees.readers.training_record import read_training_record

MAX_WRAPPER_DEPTH = 5  # also ends the search on reference cycles
MAX_DENSE_CELL_COUNT = 2**24

TRAINING_ROWS_ERROR = (
    "X includes rows that the model was trained on, whose errors are too small for calibration. "
    "Pass held-out rows, or an unwrapped forest's training rows with calibration='oob'."
)


def was_trained_on(
    model: Model,
    rows: EncodedRows,
    y: np.ndarray,
    classes: np.ndarray | None,
    estimator: Estimator = None,
) -> bool:
    """Whether the model's trees show that it was trained on `rows`.

    `y` holds the targets after any target transformer, `classes` the model's labels, and
    `estimator` the user's model.
    """
    if isinstance(model, Forest):
        return overlaps_forest_training_rows(model, rows.features, encode_leaf_targets(y, classes))
    if isinstance(model, ExternalModel) and model.estimator is not None:
        return _has_trees_trained_on(model.estimator, rows.table, y, MAX_WRAPPER_DEPTH)
    components = PipelineComponents.from_estimator(estimator)
    if not components.frozen:  # jaxcp trained it, so row hashes detect any overlap.
        return False
    return _has_trees_trained_on(components.final, rows.table, y, MAX_WRAPPER_DEPTH)


def warn_if_fitted(estimator: Estimator, X: Table, y: np.ndarray) -> None:
    """Warn that a fitted estimator will be cloned, unless it is a forest fitted on these rows."""
    members = estimator if isinstance(estimator, list | tuple) else [estimator]
    if PipelineComponents.from_estimator(estimator).frozen or not any(map(is_fitted, members)):
        return
    if not (is_forest(estimator) and _sklearn_forest_was_trained_on(estimator, X, y)):
        warn_at_caller(
            f"This {type(members[0]).__name__} is already fitted, but a copy of it will be "
            "trained from scratch on these rows. To keep it and calibrate on held-out rows, pass "
            "sklearn.frozen.FrozenEstimator(model) with calibration='split'."
        )


def _has_trees_trained_on(estimator: Estimator, X: Table, y: np.ndarray, depth: int) -> bool:
    if is_forest(estimator):
        return _sklearn_forest_was_trained_on(estimator, X, y)
    if find_reader(estimator):
        return _booster_was_trained_on(estimator, X, y)
    if isinstance(estimator, list | tuple):
        return any(_has_trees_trained_on(unwrap_frozen(model), X, y, depth) for model in estimator)
    if isinstance(estimator, Pipeline):
        components = PipelineComponents.from_pipeline(estimator, frozen=True)
        y, X = components.transform_targets(y), components.apply_steps(X)
        return _has_trees_trained_on(components.final, X, y, depth)
    models = [model for model in _find_submodels(estimator) if _has_fitted_trees(model, depth - 1)]
    if models and isinstance(estimator, TransformedTargetRegressor):
        y = transform_targets(estimator, y)
    if models and isinstance(estimator, SelectorMixin):
        X = to_table(estimator.transform(X))
    return any(_has_trees_trained_on(model, X, y, depth - 1) for model in models)


def _sklearn_forest_was_trained_on(estimator: Estimator, X: Table, y: np.ndarray) -> bool:
    layout = Columns.from_table(X)
    if layout.non_numeric_names or layout.column_count != estimator.n_features_in_:
        return False  # The wrapper passes it different features.
    try:
        forest = Forest.from_sklearn(estimator)
    except ValueError:  # Its splits or its size cannot be packed.
        return False
    classes = getattr(estimator, "classes_", None)
    if classes is None and (forest.n_outputs > 1 or y.dtype.kind not in "fiu"):
        return False
    if classes is not None and not np.isin(y, classes).any():
        y = np.unique(y, return_inverse=True)[1]  # Voting and stacking encode the labels.
    return overlaps_forest_training_rows(forest, layout.encode(X), encode_leaf_targets(y, classes))


def _booster_was_trained_on(estimator: Estimator, X: Table, y: np.ndarray) -> bool:
    if scipy.sparse.issparse(X) and np.prod(X.shape) > MAX_DENSE_CELL_COUNT:
        return False
    try:
        booster = read_booster(estimator)
        selected = booster.signature.select(X)
        encoding = booster.signature.make_encoding(selected)
        with warnings.catch_warnings(action="ignore", category=UnseenLabelWarning):
            features = encoding.encode(selected)
        record = read_training_record(estimator, booster)
    except Exception:  # Its trees are unreadable, or a wrapper passes it different features.
        return False
    if booster.classes is not None:
        classes = np.array(booster.classes)
        is_known = np.isin(y, classes).any()  # Voting and stacking encode the labels.
        y = encode_leaf_targets(y, classes) if is_known else np.unique(y, return_inverse=True)[1]
    elif y.dtype.kind not in "fiu":
        return False
    return overlaps_booster_training_rows(booster, record, features, y)


def _has_fitted_trees(estimator: Estimator, depth: int) -> bool:
    if find_reader(estimator):
        return is_fitted_or_native(estimator)
    if is_forest(estimator):
        return hasattr(estimator, "estimators_")
    children = _find_submodels(estimator)
    return depth > 0 and any(_has_fitted_trees(child, depth - 1) for child in children)


def _find_submodels(owner: object) -> Iterator[Estimator]:
    """Yield the models among the attributes of `owner`, such as a search's `best_estimator_`."""
    if isinstance(owner, Pipeline):
        yield owner.steps[-1][1]
        return
    for value in getattr(owner, "__dict__", {}).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(item, "predict") or hasattr(item, "predict_proba"):
                yield item
