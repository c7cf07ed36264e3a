"""Reads scikit-learn's random forests, extra trees and bagged trees."""

from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from jaxcp.trees.packing import PackedTrees, pack_trees
from jaxcp.trees.table import ExportError, TreeTable

FOREST_TYPES = (
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
)
BAGGING_TYPES = (ensemble.BaggingRegressor, ensemble.BaggingClassifier)


def is_forest(model: Any) -> bool:
    """Whether `model`, fitted or not, predicts the unweighted mean of scikit-learn trees."""
    if not _predicts_like(model, FOREST_TYPES + BAGGING_TYPES):
        return False
    tree = model.estimator
    if tree is None:
        return type(model).__name__ != "EasyEnsembleClassifier"  # whose default member is AdaBoost
    return _predicts_like(tree, (DecisionTreeRegressor, DecisionTreeClassifier))


def read_forest(model: Any) -> PackedTrees:
    """Pack a fitted RandomForest, ExtraTrees or Bagging-of-trees model, frozen or not."""
    model = model.estimator if isinstance(model, FrozenEstimator) else model
    name = type(model).__name__
    if not is_forest(model):
        raise TypeError(
            f"{name} cannot be exported: only RandomForest, ExtraTrees and Bagging of decision "
            "trees can. For a boosted model, use BoostedTrees.from_model."
        )
    check_is_fitted(model)
    estimators = model, *model.estimators_
    if any(getattr(estimator, "is_categorical_", None) is not None for estimator in estimators):
        raise ExportError(f"{name} has categorical splits")
    if is_classifier(model) and getattr(model, "n_outputs_", 1) > 1:
        raise ValueError(f"{name} predicts several labels at once. Fit one forest for each label.")
    tables = [_read_member(model, index) for index in range(len(model.estimators_))]
    return pack_trees(tables, int(model.n_features_in_))


def _predicts_like(model: Any, base_classes: tuple[type, ...]) -> bool:
    """Whether `model` is an instance of one of `base_classes` and inherits its predict methods."""
    names = "predict", "predict_proba"
    return any(
        all(getattr(type(model), name, None) is getattr(base, name, None) for name in names)
        for base in base_classes
        if isinstance(model, base)
    )


def read_tree(tree: Any) -> TreeTable:
    """Convert an estimator's `tree_`. The table's arrays are views, not copies."""
    return TreeTable(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        nan_goes_left=tree.missing_go_to_left.view(bool),
        value=tree.value.reshape(tree.node_count, -1),
        row_counts=tree.n_node_samples,
    )


def _read_member(model: Any, index: int) -> TreeTable:
    member = model.estimators_[index]
    member = member[-1] if isinstance(member, Pipeline) else member  # imbalanced-learn's samplers
    table = read_tree(member.tree_)
    if isinstance(model, BAGGING_TYPES):
        feature = model.estimators_features_[index][np.maximum(table.feature, 0)]
        table = table._replace(feature=feature)
    # A tree fitted on a resampled subset may lack some classes.
    if hasattr(model, "classes_") and len(member.classes_) < len(model.classes_):
        value = np.zeros((table.n_nodes, len(model.classes_)))
        value[:, member.classes_.astype(int)] = table.value
        table = table._replace(value=value)
    return table
