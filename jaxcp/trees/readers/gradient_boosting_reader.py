"""Reads scikit-learn's GradientBoosting and HistGradientBoosting."""

from collections.abc import Mapping
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.frames import Table
from jaxcp.trees.booster import Booster, CategoricalFeature, InputSignature, to_levels
from jaxcp.trees.readers import common
from jaxcp.trees.readers.forest_reader import read_tree
from jaxcp.trees.table import NO_CHILD, ExportError, TreeTable, get_previous_float

LIBRARY_NAME = "scikit-learn"
EXACT_BOOSTING_TYPES = ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier
HISTOGRAM_BOOSTING_TYPES = (
    ensemble.HistGradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
)

Levels: TypeAlias = Mapping[int, np.ndarray]
"""The categories of each categorical feature."""


def accepts(model: Any) -> bool:
    return isinstance(model, EXACT_BOOSTING_TYPES + HISTOGRAM_BOOSTING_TYPES)


def get_feature_names(model: Any) -> tuple[str, ...] | None:
    return tuple(map(str, getattr(model, "feature_names_in_", ()))) or None


def predict(model: Any, X: Table) -> np.ndarray:
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def read_model(model: Any) -> Booster:
    return _read_exact(model) if isinstance(model, EXACT_BOOSTING_TYPES) else _read_binned(model)


def _read_exact(model: Any) -> Booster:
    """Read GradientBoosting, which compares float32 features with float64 thresholds."""
    factor = 2 if model.loss == "exponential" else 1
    tables = [read_tree(member.tree_) for member in model.estimators_.ravel()]
    step = factor * model.learning_rate
    # No public attribute has the initial score, so subtract the trees from one row's score.
    row = np.zeros((1, model.n_features_in_))
    score = model.decision_function(row) if is_classifier(model) else model.predict(row)
    leaves = model.apply(row).astype(int).ravel()
    leaf_values = [table.value[leaf, 0] for table, leaf in zip(tables, leaves, strict=True)]
    tree_sums = np.reshape(leaf_values, model.estimators_.shape).sum(axis=0)
    tables = [table._replace(value=step * table.value) for table in tables]
    bias = factor * score.ravel() - step * tree_sums
    return _make_booster(model, tables, bias, labels={})


def _read_binned(model: Any) -> Booster:
    """Read HistGradientBoosting, which compares in float64 and keeps its trees private."""
    order, categories = np.arange(model.n_features_in_), {}
    if model.is_categorical_ is not None:  # Its trees index the categorical features first.
        order = np.argsort(~model.is_categorical_, kind="stable")
        encoder = model._preprocessor.named_transformers_["encoder"]
        all_levels = map(_drop_missing, encoder.categories_)
        categories = dict(zip(order.tolist(), all_levels, strict=False))
    texts = {index: levels for index, levels in categories.items() if levels.dtype == object}
    values = categories | {index: np.arange(len(levels)) for index, levels in texts.items()}
    tables = [_read_predictor(tree, order, values) for tree in chain(*model._predictors)]
    return _make_booster(model, tables, model._baseline_prediction.ravel().astype(float), texts)


def _make_booster(model: Any, tables: list[TreeTable], bias: np.ndarray, labels: Levels) -> Booster:
    link, classes = "exp" if model.loss in ("poisson", "gamma") else "identity", None
    if is_classifier(model):
        link = "binary" if len(bias) == 1 else "softmax"
        classes = common.get_classes(model, len(bias))
    is_binned = isinstance(model, HISTOGRAM_BOOSTING_TYPES)
    casting = CastingPolicy(keeps_float64=True, infinity="keep") if is_binned else CastingPolicy()
    categorical = tuple(CategoricalFeature(index, to_levels(labels[index])) for index in labels)
    feature_count = int(model.n_features_in_)
    return Booster(
        tables=tables,
        groups=np.arange(len(tables)) % len(bias),
        bias=bias,
        link=link,
        signature=InputSignature(feature_count, get_feature_names(model), casting, categorical),
        predict=lambda rows: predict(model, _decode_labels(rows, labels)),
        classes=classes,
        accepts_nan=is_binned,
    )


def _drop_missing(categories: np.ndarray) -> np.ndarray:
    """Return the non-missing categories: as floats if all are numbers, otherwise as objects."""
    import pandas as pd

    is_missing = pd.isna(categories)
    for marker in categories[is_missing] if categories.dtype == object else ():
        if not isinstance(marker, Real):
            raise ExportError(f"HistGradientBoosting reads {marker} as a category, not as missing")
    levels = list(pd.Index(categories[~is_missing], categories.dtype, tupleize_cols=False))
    if not all(isinstance(category, Real | np.bool_) for category in levels):
        return np.fromiter(levels, object)
    if len(set(map(float, levels))) < len(levels):
        raise ExportError("Two categories of one column are equal in float64")
    return np.array(levels, float)


def _decode_labels(rows: np.ndarray, texts: Levels) -> np.ndarray:
    table = rows.astype(object) if texts else rows
    for index, levels in texts.items():
        is_label = np.isin(rows[:, index], np.arange(len(levels)))
        table[:, index] = np.nan
        table[is_label, index] = levels[rows[is_label, index].astype(int)]
    return table


def _read_predictor(tree: Any, order: np.ndarray, categories: Levels) -> TreeTable:
    nodes = tree.nodes
    is_split, feature = nodes["is_leaf"] == 0, order[nodes["feature_idx"]]
    nan_goes_left = nodes["missing_go_to_left"] > 0
    boundaries = {}
    for node in np.flatnonzero(is_split & (nodes["is_categorical"] > 0)).tolist():
        # A value that is no known category follows NaN.
        levels = categories[feature[node]]
        bits = tree.raw_left_cat_bitsets[nodes["bitset_idx"][node]]
        goes_left = np.unpackbits(bits.view(np.uint8), count=len(levels), bitorder="little")
        non_default = levels[goes_left != nan_goes_left[node]].astype(float)
        start = [] if nan_goes_left[node] else [-np.inf]
        boundaries[node] = np.sort(np.r_[start, get_previous_float(non_default), non_default])
    return TreeTable(
        left=np.where(is_split, nodes["left"].astype(int), NO_CHILD),
        right=nodes["right"].astype(int),
        feature=feature,
        threshold=nodes["num_threshold"],
        nan_goes_left=nan_goes_left,
        value=nodes["value"][:, None],
        category_boundaries=boundaries,
    )
