"""Reads LightGBM models. A row goes left if `feature <= threshold`, compared in float64."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float64
from sklearn.base import is_classifier

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.frames import Table
from jaxcp.trees.booster import Booster, CategoricalFeature, InputSignature, to_levels
from jaxcp.trees.readers import common
from jaxcp.trees.table import NO_CHILD, ExportError, TreeTable, require, traverse_preorder

LIBRARY_NAME = "LightGBM"
CASTING = CastingPolicy(keeps_float64=True, rounds_integer_arrays=True, infinity="keep")

LINKS = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile"), "identity"),
    **dict.fromkeys(("mape", "lambdarank", "rank_xendcg", "custom"), "identity"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), "sigmoid"),
    "cross_entropy_lambda": "softplus",
    "multiclass": "softmax",
}

# LightGBM treats the values in (ZERO_LOWER_BOUND, ZERO_UPPER_BOUND] as zero.
ZERO_UPPER_BOUND = float(np.float32(1e-35))
ZERO_LOWER_BOUND = math.nextafter(-ZERO_UPPER_BOUND, -math.inf)
# Bit flags of a split's `decision_type`.
IS_CATEGORICAL, DEFAULT_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8


def _parse_model_text(text: str) -> list[dict[str, str]]:
    """Return the header, then each tree. Both are blocks of `name=value` lines."""
    body, end, _ = text.partition("\nend of trees")
    require(end, "it ends before its last tree")
    blocks = [block.split("\n") for block in body.split("\nTree=")]
    return [dict(line.partition("=")[::2] for line in lines) for lines in blocks]


def accepts(model: Any) -> bool:
    return common.is_from_library("lightgbm", model)


def load_model_file(path: Path) -> Any:
    """Validate the file before loading it, since a malformed tree makes LightGBM abort."""
    import lightgbm

    text = path.read_text("utf-8")
    header, *trees = _parse_model_text(text)
    output_count = int(header["num_tree_per_iteration"])
    is_consistent = 0 < output_count == int(header["num_class"])
    require(is_consistent and not len(trees) % output_count, "num_class is inconsistent")
    for tree in trees:
        traverse_preorder(_read_tree(tree, 1.0), int(header["max_feature_idx"]) + 1)
    # Without `tree_sizes`, LightGBM parses on one thread, where errors become exceptions.
    return lightgbm.Booster(model_str=re.sub("\ntree_sizes=.*", "", text))


def get_feature_names(model: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(model, "booster_", model).feature_name())
    return None if names == tuple(f"Column_{index}" for index in range(len(names))) else names


def predict(model: Any, X: Table) -> np.ndarray:
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def read_model(model: Any) -> Booster:
    is_wrapper = hasattr(model, "fit")
    native = model.booster_ if is_wrapper else model
    text = native.model_to_string()  # stops at the best iteration, as `predict` does
    header, *trees = _parse_model_text(text)
    objective, *options = header.get("objective", "custom").split()
    settings = dict(option.partition(":")[::2] for option in options)
    classifies = is_classifier(model) if is_wrapper else objective.startswith(("binary", "multi"))
    link = "signed_square" if "sqrt" in settings else LINKS.get(objective)
    if link is None or (classifies and link not in ("sigmoid", "softmax")):
        raise common.make_objective_error(LIBRARY_NAME, objective)
    if any(tree.get("is_linear") == "1" for tree in trees):
        raise ExportError("LightGBM's linear trees have a formula in each leaf")

    sum_count = int(header["num_tree_per_iteration"])
    factor = float(settings.get("sigmoid", 1))
    if "average_output" in header:
        factor *= sum_count / len(trees)
    labels = _read_labels(native, header, text)
    return Booster(
        tables=[_read_tree(tree, factor) for tree in trees],
        groups=np.arange(len(trees)) % sum_count,
        bias=np.zeros(sum_count),
        link="binary" if classifies and sum_count == 1 else link,
        signature=InputSignature(native.num_feature(), get_feature_names(model), CASTING, labels),
        predict=functools.partial(predict, model),
        classes=common.get_classes(model, sum_count) if classifies else None,
    )


def _read_tree(tree: dict[str, str], factor: float) -> TreeTable:
    """Convert a tree. Its splits come first, followed by its leaves in LightGBM's order."""
    values = factor * np.array(tree.get("leaf_value", "").split(), float)
    n_splits = len(values) - 1

    def read_field(name: str, dtype: type) -> np.ndarray:
        numbers: np.ndarray = np.array(tree.get(name, "").split(), dtype)
        if len(numbers) != n_splits or n_splits != int(tree["num_leaves"]) - 1:
            raise ValueError(f"a tree's {name} does not match its leaves")
        return np.pad(numbers, (0, len(values)))

    def read_children(name: str) -> np.ndarray:
        child = read_field(name, int)
        require((child[:n_splits] < n_splits).all(), f"a tree's {name} is out of range")
        child = np.where(child < 0, n_splits + ~child, child)
        child[n_splits:] = NO_CHILD
        return child

    flags, threshold = read_field("decision_type", int), read_field("threshold", float)
    is_categorical = flags & IS_CATEGORICAL > 0
    set_nodes = np.flatnonzero(is_categorical).tolist()
    boundaries = {node: _read_boundaries(tree, int(threshold[node])) for node in set_nodes}
    has_default = flags & (ZERO_IS_MISSING | NAN_IS_MISSING) > 0
    nan_goes_left = np.where(has_default, flags & DEFAULT_LEFT > 0, threshold >= 0)
    zero_bound = np.where(threshold < 0, ZERO_LOWER_BOUND, ZERO_UPPER_BOUND)
    table = TreeTable(
        left=read_children("left_child"),
        right=read_children("right_child"),
        feature=read_field("split_feature", int),
        threshold=np.where(np.abs(threshold) <= ZERO_UPPER_BOUND, zero_bound, threshold),
        nan_goes_left=nan_goes_left & ~is_categorical,
        value=np.pad(values, (n_splits, 0))[:, None],
        category_boundaries=boundaries,
    )
    zero_is_missing = (flags & ZERO_IS_MISSING > 0) & ~is_categorical
    return table.treat_as_missing(ZERO_LOWER_BOUND, ZERO_UPPER_BOUND, zero_is_missing)


def _read_boundaries(tree: dict[str, str], index: int) -> Float64[np.ndarray, " boundaries"]:
    """The codes in the bitset go left. Values are truncated towards zero, so -0.5 has code 0."""
    start, stop = map(int, tree["cat_boundaries"].split()[index : index + 2])
    words = np.array(tree["cat_threshold"].split()[start:stop], "<u4")
    exists = 0 <= index < int(tree["num_cat"]) and start >= 0 and len(words) == stop - start
    require(exists, "a split's categories do not exist")
    codes = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    boundaries = common.make_boundaries(codes)
    return np.append(-np.inf, np.where(boundaries < 0, -1.0, boundaries))


def _read_labels(native: Any, header: dict[str, str], text: str) -> tuple[CategoricalFeature, ...]:
    """LightGBM lists the labels of every column of the category dtype, but not their indices.

    `categorical_feature` defaults to the unordered ones, but a user may declare any others.
    """
    all_levels = list(map(to_levels, native.pandas_categorical or []))
    setting = re.search(r"\[categorical_feature: ([\d,]+)\]", text)
    indices = sorted(map(int, setting[1].split(","))) if setting else []
    training_codes = header["feature_infos"].split()
    if len(indices) == len(all_levels) and all(
        int(code) < len(levels)
        for index, levels in zip(indices, all_levels, strict=True)
        for code in re.findall(r"-?\d+", training_codes[index])
    ):
        pairs = zip(indices, all_levels, strict=True)
        return tuple(CategoricalFeature(index, levels, is_inferred=True) for index, levels in pairs)
    return tuple(CategoricalFeature(None, levels) for levels in all_levels)
