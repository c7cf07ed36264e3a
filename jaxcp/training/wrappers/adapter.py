"""Adapts any estimator to one prediction interface, and a multi-output one to a single target."""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy.special
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from jaxcp.data.frames import Table, restore_list_input, to_table
from jaxcp.models.boosted import get_fitted_feature_names
from jaxcp.models.external import Estimator, StoredPredictions
from jaxcp.training.wrappers.introspection import has_custom_method, overrides_prediction
from jaxcp.trees.readers.forest_reader import is_forest
from jaxcp.trees.readers.registry import find_reader


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorAdapter:
    """A callable from rows to a regressor's predictions or a classifier's probabilities."""

    estimator: Estimator
    preprocess: Callable[[Table], Table] | None
    """The preprocessing that was applied to the training rows."""
    is_classifier: bool
    labels: np.ndarray | None = None
    """The classes, if the outputs are one-hot encodings of the labels from `predict`."""
    target_wrapper: TransformedTargetRegressor | None = None
    """A fitted wrapper whose inverse transform restores the target's units."""
    has_decision_rule: bool = False
    """Whether a classifier's `predict` may differ from the class of its largest probability."""

    def __call__(self, table: Table) -> np.ndarray:
        outputs = self._call_estimator(table)
        if self.labels is not None:
            return (outputs.reshape(-1, 1) == self.labels).astype(float)
        outputs = outputs.reshape(table.shape[0], -1) if outputs.ndim else outputs
        if self.target_wrapper is not None:
            inverse = self.target_wrapper.transformer_.inverse_transform
            return np.reshape(np.asarray(inverse(outputs.reshape(-1, 1))), outputs.shape)
        return _to_probabilities(outputs, self.estimator) if self.is_classifier else outputs

    def detect_output_type(self, table: Table, classes: np.ndarray) -> Self:
        """Detect from sample rows whether the estimator returns labels or probabilities."""
        names = "predict_proba", "decision_function"
        if find_reader(self.estimator) or any(hasattr(self.estimator, name) for name in names):
            return dataclasses.replace(self, has_decision_rule=self._detect_decision_rule(table))
        outputs = self._call_estimator(table)
        returns_labels = outputs.size == table.shape[0] and np.isin(outputs, classes).all()
        return dataclasses.replace(self, labels=classes) if returns_labels else self

    def as_labels(self) -> Self:
        """Return a copy that outputs 1 for the class that the estimator's `predict` returns."""
        return dataclasses.replace(self, labels=np.asarray(self.estimator.classes_))

    def _detect_decision_rule(self, table: Table) -> bool:
        if not hasattr(self.estimator, "predict") or not hasattr(self.estimator, "classes_"):
            return False
        try:
            one_hot = self.as_labels()(table)
        except Exception:  # jaxcp does not require a working `predict`.
            return False
        if len(one_hot) != table.shape[0] or not one_hot.any(axis=1).all():
            return False
        is_custom = has_custom_method(self.estimator, "predict")
        return is_custom or bool((one_hot.argmax(axis=1) != self(table).argmax(axis=1)).any())

    def _call_estimator(self, table: Table) -> np.ndarray:
        estimator = self.estimator
        rows = restore_list_input(self.preprocess(table) if self.preprocess else table)
        if self.labels is not None:
            return np.asarray(estimator.predict(rows))
        if library := find_reader(estimator):
            return np.asarray(library.predict(estimator, rows))
        if self.is_classifier and hasattr(estimator, "predict_proba"):
            return np.asarray(estimator.predict_proba(rows))
        if self.is_classifier and hasattr(estimator, "decision_function"):
            scores = np.asarray(estimator.decision_function(rows), float)
            if scores.ndim == 1:
                return np.asarray(scipy.special.expit(scores))
            return np.asarray(scipy.special.softmax(scores, axis=1))
        return np.asarray(estimator.predict(rows))


def _to_probabilities(outputs: np.ndarray, estimator: Estimator) -> np.ndarray:
    if outputs.dtype.kind not in "biuf" or ((outputs < 0) | (outputs > 1 + 1e-6)).any():
        raise ValueError(
            f"{type(estimator).__name__} returns neither probabilities nor the labels of y. Pass "
            "a classifier; for a numeric target, use ConformalRegressor."
        )
    has_one_class = len(getattr(estimator, "classes_", ())) == 1
    if outputs.shape[1] > 1 or has_one_class:
        return outputs.astype(float)
    return np.hstack([1 - outputs, outputs], dtype=float)


class OutputSelector(NamedTuple):
    target_index: int
    target_count: int

    def check_output_count(self, model: Estimator, output_count: int) -> None:
        if output_count != self.target_count:
            raise ValueError(
                f"The fitted {type(model).__name__} predicts {output_count} target(s), but y has "
                f"{self.target_count}. Pass the targets that it was fitted on, in their order."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class FrozenModel:
    """One output column of a fitted model. The class name appears in error messages."""

    model: Estimator
    output: OutputSelector

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = get_fitted_feature_names(self.model)
        if names is None:
            raise AttributeError("The model has no feature names.")
        return np.array(names, object)

    def predict(self, X: Table) -> np.ndarray:
        outputs = EstimatorAdapter(self.model, None, is_classifier=False)(to_table(X))
        self.output.check_output_count(self.model, outputs.shape[1])
        return outputs[:, self.output.target_index]


def select_estimator_output(
    estimator: Estimator, output: OutputSelector, frozen: bool = False
) -> Estimator:
    """Return the estimator for the target `output`, without modifying `estimator`."""
    if isinstance(estimator, FrozenEstimator):
        return FrozenEstimator(select_estimator_output(estimator.estimator, output, frozen=True))
    if isinstance(estimator, list | tuple):
        return [select_estimator_output(member, output, frozen) for member in estimator]
    if frozen and overrides_prediction(estimator):
        return FrozenModel(estimator, output)
    if isinstance(estimator, Pipeline):
        *steps, (name, last) = estimator.steps
        pipeline = copy.copy(estimator)
        pipeline.steps = [*steps, (name, select_estimator_output(last, output, frozen))]
        return pipeline
    if isinstance(estimator, StoredPredictions):
        return _select_stored_column(estimator, output)
    if frozen or not hasattr(estimator, "fit"):
        return _select_fitted_output(estimator, output)
    if isinstance(estimator, MultiOutputRegressor) and not overrides_prediction(estimator):
        return estimator.estimator
    if hasattr(estimator, "__sklearn_tags__") and not get_tags(estimator).target_tags.single_output:
        raise ValueError(
            f"jaxcp trains one model per target, but {type(estimator).__name__} needs several "
            "targets. Fit it first, and pass FrozenEstimator(model) with calibration='split'."
        )
    return estimator


def _select_fitted_output(model: Estimator, output: OutputSelector) -> Estimator:
    if hasattr(model, "__sklearn_tags__"):
        check_is_fitted(model)
    if hasattr(model, "best_estimator_") and hasattr(model, "cv_results_"):
        return select_estimator_output(model.best_estimator_, output, frozen=True)
    if isinstance(model, MultiOutputRegressor):
        output.check_output_count(model, len(model.estimators_))
        return model.estimators_[output.target_index]
    if is_forest(model) and not hasattr(model, "classes_"):
        output.check_output_count(model, model.estimators_[0].n_outputs_)
        forest = copy.copy(model)
        forest.estimators_ = [_slice_tree(tree, output.target_index) for tree in model.estimators_]
        forest.n_outputs_ = 1
        return forest
    return FrozenModel(model, output)


def _slice_tree(member: Estimator, target_index: int) -> Estimator:
    """Copy a tree with the leaf values of one target, through its pickle protocol."""
    tree_class, (n_features, n_classes, _, *extra_arguments), state = member.tree_.__reduce__()
    tree = copy.copy(member)
    tree.n_outputs_ = 1
    tree.tree_ = tree_class(n_features, n_classes[:1], 1, *extra_arguments)
    values = np.ascontiguousarray(state["values"][:, [target_index]])
    tree.tree_.__setstate__(state | {"values": values})
    return tree


def _select_stored_column(stored: StoredPredictions, output: OutputSelector) -> StoredPredictions:
    columns = stored.columns
    if not isinstance(columns, list | tuple | range) or len(columns) != output.target_count:
        raise ValueError(
            f"y has {output.target_count} targets. List the column that predicts each of them, as "
            "StoredPredictions(columns)."
        )
    return StoredPredictions(columns[output.target_index])
