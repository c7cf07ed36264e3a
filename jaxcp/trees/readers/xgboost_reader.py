"""Reads XGBoost models. A row goes left if `feature < threshold`, compared in float32."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Float64
from sklearn.base import is_classifier

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.frames import Table
from jaxcp.trees.booster import Booster, CategoricalFeature, InputSignature, split_labels, to_levels
from jaxcp.trees.readers import common
from jaxcp.trees.readers.xgboost_validation import get_label_bytes, validate_model_file
from jaxcp.trees.table import NO_CHILD, ExportError, TreeTable, get_previous_float

LIBRARY_NAME = "XGBoost"
CASTING = CastingPolicy(absent_is_missing=True, infinity="keep")
MIN_VERSION_SORTING_QUANTILES = [3, 4]

LINKS = {
    **dict.fromkeys(
        ("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        "identity",
    ),
    **dict.fromkeys(("rank:pairwise", "rank:ndcg", "rank:map"), "identity"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "exp"),
    **dict.fromkeys(("survival:cox", "survival:aft"), "exp"),
    **dict.fromkeys(("reg:logistic", "binary:logistic"), "sigmoid"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "softmax"),
    "reg:quantileerror": "sorted",
}
# `base_score` is on the prediction scale, so it needs the inverse of the link.
INVERSE_LINKS = {"exp": np.log, "sigmoid": scipy.special.logit}


def accepts(model: Any) -> bool:
    return common.is_from_library("xgboost", model)


def load_model_file(path: Path) -> Any:
    import xgboost

    contents = path.read_bytes()
    validate_model_file(contents)
    # Given bytes, XGBoost detects JSON or UBJSON from the contents instead of the file name.
    booster = xgboost.Booster(model_file=bytearray(contents))
    return _trim_to_best_iteration(booster) if booster.attr("scikit_learn") else booster


def get_feature_names(model: Any) -> tuple[str, ...] | None:
    native = model.get_booster() if hasattr(model, "get_booster") else model
    return tuple(native.feature_names or ()) or None


def predict(model: Any, X: Table) -> np.ndarray:
    if hasattr(model, "get_booster"):
        return model.predict_proba(X) if is_classifier(model) else model.predict(X)
    import xgboost

    learner = json.loads(model.save_config())["learner"]
    needs_margins = learner["objective"]["name"] == "multi:softmax"
    if learner["gradient_booster"]["name"] == "gblinear":
        outputs = model.predict(xgboost.DMatrix(X), needs_margins, validate_features=False)
    else:  # A DMatrix rejects infinity.
        predict_type = "margin" if needs_margins else "value"
        outputs = model.inplace_predict(X, predict_type=predict_type, validate_features=False)
    return scipy.special.softmax(outputs, axis=1) if needs_margins else outputs


def read_model(model: Any) -> Booster:
    is_wrapper = hasattr(model, "get_booster")
    native = _trim_to_best_iteration(model.get_booster()) if is_wrapper else model
    document = json.loads(native.save_raw("json"))
    learner = document["learner"]
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    ensemble = learner["gradient_booster"]
    if ensemble["name"] == "gblinear":
        raise ExportError("XGBoost's gblinear has no trees")
    if objective not in LINKS:
        raise common.make_objective_error(LIBRARY_NAME, objective)

    tree_model = ensemble.get("gbtree", ensemble)["model"]
    # XGBoost 3.4 stores DART's weights next to the trees, and 3.2 one level higher.
    weights = (ensemble | tree_model).get("weight_drop") or [1.0] * len(tree_model["trees"])
    missing = getattr(model, "missing", None)
    tables = [_read_tree(*pair, missing) for pair in zip(tree_model["trees"], weights, strict=True)]
    link, sum_count = LINKS[objective], max(int(sizes["num_class"]), int(sizes["num_target"]))
    if link == "sorted" and document["version"] < MIN_VERSION_SORTING_QUANTILES:
        link = "identity"
    base = np.array(json.loads(sizes["base_score"]), np.float32).astype(float)
    classifies = is_classifier(model) if is_wrapper else objective.startswith(("binary", "multi"))
    has_classes = classifies and (link == "softmax" or sum_count == 1)
    feature_count, labels = int(sizes["num_feature"]), _read_labels(native, tree_model)
    return Booster(
        tables=tables,
        groups=np.array(tree_model["tree_info"], int),
        bias=np.broadcast_to(INVERSE_LINKS.get(link, np.asarray)(base), sum_count),
        link="binary" if has_classes and link == "sigmoid" else link,
        signature=InputSignature(feature_count, get_feature_names(model), CASTING, labels),
        predict=functools.partial(predict, model),
        classes=common.get_classes(model, sum_count) if has_classes else None,
        gives_quantiles=objective == "reg:quantileerror",
    )


def _trim_to_best_iteration(booster: Any) -> Any:
    """Drop the trees after the best iteration, as the scikit-learn wrappers do."""
    best = booster.attr("best_iteration")
    return booster if best is None else booster[: int(best) + 1]


def _read_tree(tree: dict[str, Any], weight: float, missing: float | None) -> TreeTable:
    left = np.array(tree["left_children"])
    sets = [tree[f"categories_{name}"] for name in ("nodes", "segments", "sizes")]
    table = TreeTable(
        left=left,
        right=np.array(tree["right_children"]),
        feature=np.array(tree["split_indices"]),
        threshold=get_previous_float(np.array(tree["split_conditions"], np.float32)).astype(float),
        nan_goes_left=np.array(tree["default_left"], bool),
        value=weight * _read_leaf_values(tree),
        category_boundaries={
            node: common.make_boundaries(tree["categories"][start : start + size])
            for node, start, size in zip(*sets, strict=True)
        },
    )
    if missing is None or np.isnan(missing):
        return table
    marker = np.array(missing, np.float32)
    low, high = float(get_previous_float(marker)), float(marker)
    return table.treat_as_missing(low, high, left != NO_CHILD)


def _read_leaf_values(tree: dict[str, Any]) -> Float64[np.ndarray, "nodes outputs"]:
    width = int(tree["tree_param"]["size_leaf_vector"])
    if width <= 1:
        return np.array(tree["split_conditions"], np.float32)[:, None].astype(float)
    if "leaf_weights" not in tree:  # before XGBoost 3.2
        return np.reshape(tree["base_weights"], (-1, width)).astype(float)
    leaf_rows = np.where(np.array(tree["left_children"]) == NO_CHILD, tree["right_children"], 0)
    return np.reshape(tree["leaf_weights"], (-1, width))[leaf_rows].astype(float)


def _read_labels(native: Any, tree_model: dict[str, Any]) -> tuple[CategoricalFeature, ...]:
    """Read the categorical features. Only XGBoost 3.1 or later, given a frame, stores labels."""
    if not tree_model.get("cats", {}).get("enc"):
        indices = [index for index, kind in enumerate(native.feature_types or ()) if kind == "c"]
        return tuple(CategoricalFeature(index, None) for index in indices)
    labels = []
    for index, column in enumerate(tree_model["cats"]["enc"]):
        if "offsets" not in column:
            labels.append(CategoricalFeature(index, to_levels(column["values"])))
        elif column["offsets"]:
            contents = get_label_bytes(column)
            # The releases that write `utf8_bytes` count offsets in bytes.
            may_be_truncated = "utf8_bytes" not in column and not contents.isascii()
            levels = split_labels(contents, column["offsets"])
            labels.append(CategoricalFeature(index, levels, may_be_truncated=may_be_truncated))
    return tuple(labels)
