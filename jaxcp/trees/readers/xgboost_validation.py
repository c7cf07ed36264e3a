"""Parses and validates a model file before XGBoost loads it: XGBoost checks no length or index."""

import json
from typing import Any

import numpy as np

from jaxcp.trees.packing import check_size_limits
from jaxcp.trees.table import NO_CHILD, require

UBJSON_START = b"{L"
NULL_INDEX = 2**31 - 1  # the parent of a root, and the feature of a pruned node
MAX_CATEGORY_CODE = 2**24
NODE_ARRAYS = "left_children", "right_children", "parents", "split_indices", "default_left"

CONSTANTS = {b"Z": None, b"T": True, b"F": False}
NUMBER_DTYPES = {
    marker.encode(): np.dtype(f">{code}")
    for marker, code in zip("iUIulmLMdD", "bBhHiIqQfd", strict=True)
}


def validate_model_file(contents: bytes) -> None:
    """Raise an exception unless XGBoost can load and evaluate the JSON or UBJSON `contents`."""
    document = parse_ubjson(contents) if contents.startswith(UBJSON_START) else json.loads(contents)
    learner = document["learner"]
    sizes, ensemble = learner["learner_model_param"], learner["gradient_booster"]
    feature_count = int(sizes["num_feature"])
    output_count = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    check_size_limits(feature_count, output_count)
    for name in "feature_names", "feature_types":
        _check_length(name, learner.get(name, ()), 0, feature_count)
    _check_length("base_score", sizes["base_score"].split(","), 1, output_count)

    model = ensemble.get("gbtree", ensemble)["model"]
    if ensemble["name"] == "gblinear":
        _check_length("weights", model["weights"], (feature_count + 1) * output_count)
        return
    tree_count = int(model["gbtree_model_param"]["num_trees"])
    tree_ids = sorted(tree["id"] for tree in model["trees"])
    _check_length("trees", tree_ids, tree_count)
    require(tree_ids == list(range(tree_count)), "the trees' ids are not consecutive")
    _check_length("weight_drop", (ensemble | model).get("weight_drop", ()), 0, tree_count)
    _check_length("tree_info", model["tree_info"], tree_count)
    _check_range("tree_info", model["tree_info"], output_count)
    _check_offsets("iteration_indptr", model.get("iteration_indptr", ()), tree_count)
    for tree in model["trees"]:
        _check_nodes(tree, feature_count, output_count)
        _check_categorical_splits(tree)
    if "cats" in model:
        _check_category_names(model["cats"], feature_count)


def get_label_bytes(column: dict[str, Any]) -> bytes:
    """The concatenated UTF-8 labels of an entry of `cats.enc`. XGBoost 3.2 stores them signed."""
    values = column["utf8_bytes" if "utf8_bytes" in column else "values"]
    return np.asarray(values, np.int64).astype(np.uint8).tobytes()


def _check_nodes(tree: dict[str, Any], feature_count: int, output_count: int) -> None:
    node_count = int(tree["tree_param"]["num_nodes"])
    leaf_width = int(tree["tree_param"]["size_leaf_vector"]) or 1
    require(leaf_width in (1, output_count), f"size_leaf_vector is {leaf_width}")
    for name in *NODE_ARRAYS, "split_conditions", "loss_changes", "sum_hessian":
        _check_length(name, tree[name], node_count)
    _check_length("base_weights", tree["base_weights"], node_count * leaf_width)
    arrays = [np.asarray(tree[name], np.int64) for name in NODE_ARRAYS]
    left, right, parents, features, default_left = arrays
    _check_range("default_left", default_left, 2)
    _check_range("parents", parents[1:], node_count)
    require(parents[0] in (NO_CHILD, NULL_INDEX), "a root has a parent")

    # There is no cycle if each child points back to its only parent and is not the root.
    splits = np.flatnonzero(left != NO_CHILD)
    children = np.stack([left[splits], right[splits]])
    _check_range("a tree's children", children, node_count)
    is_linked = (parents[children] == splits) & (children[1] == children[0] + 1)
    require(is_linked.all(), "a tree's children and parents disagree")
    is_pruned = (left == NO_CHILD) & (features == NULL_INDEX)
    _check_range("split_indices", features[~is_pruned], feature_count)
    leaf_rows = right[left == NO_CHILD]
    if "leaf_weights" in tree:
        _check_length("leaf_weights", tree["leaf_weights"], len(leaf_rows) * leaf_width)
        _check_range("right_children", leaf_rows, len(leaf_rows))
    else:
        require((leaf_rows == NO_CHILD).all(), "a leaf has a child")


def _check_categorical_splits(tree: dict[str, Any]) -> None:
    if "split_type" not in tree:  # before XGBoost 1.3
        require("categories" not in tree, "split_type is missing")
        return
    _check_length("split_type", tree["split_type"], len(tree["parents"]))
    _check_range("split_type", tree["split_type"], 2)
    _check_range("categories", tree["categories"], MAX_CATEGORY_CODE)
    nodes, sizes = np.flatnonzero(tree["split_type"]), np.asarray(tree["categories_sizes"])
    offsets = np.append(tree["categories_segments"], len(tree["categories"]))
    _check_offsets("categories_segments", offsets, len(tree["categories"]))
    nodes_match = np.array_equal(tree["categories_nodes"], nodes) and len(sizes) == len(nodes)
    sizes_match = np.array_equal(np.diff(offsets), sizes)
    require(nodes_match and sizes_match, "a tree's categories do not match its splits")


def _check_category_names(categories: dict[str, Any], feature_count: int) -> None:
    _check_length("cats.enc", categories["enc"], 0, feature_count)
    segments = [0] if len(categories["enc"]) else []
    for column in categories["enc"]:
        if "offsets" in column:
            _check_offsets("cats.offsets", column["offsets"], len(get_label_bytes(column)))
        label_count = len(column["offsets"][1:] if "offsets" in column else column["values"])
        segments.append(segments[-1] + label_count)
        order = np.sort(categories["sorted_idx"][segments[-2] : segments[-1]])
        is_permutation = np.array_equal(order, np.arange(label_count))
        require(is_permutation, "cats.sorted_idx is not a permutation")
    is_consistent = np.array_equal(categories["feature_segments"], segments)
    require(is_consistent, "cats.feature_segments does not match cats.enc")


def _check_length(name: str, values: Any, *allowed_lengths: int) -> None:
    message = f"{name} has {len(values)} entries instead of {allowed_lengths[-1]}"
    require(len(values) in allowed_lengths, message)


def _check_range(name: str, values: Any, stop: int) -> None:
    values = np.asarray(values)
    require(((values >= 0) & (values < stop)).all(), f"{name} has a value outside [0, {stop})")


def _check_offsets(name: str, offsets: Any, total: int) -> None:
    """Unless `offsets` is empty, it must ascend from 0 to `total`."""
    if len(offsets):
        is_ascending = (np.diff(np.asarray(offsets, np.int64)) >= 0).all()
        is_valid = is_ascending and offsets[0] == 0 and offsets[-1] == total
        require(is_valid, f"{name} does not ascend from 0 to {total}")


def parse_ubjson(contents: bytes) -> Any:
    """Parse XGBoost's subset of Universal Binary JSON. Typed arrays become NumPy arrays."""
    parser = _UbjsonParser(contents)
    document = parser.read_value()
    require(parser.offset == len(contents), f"unexpected data at byte {parser.offset}")
    return document


class _UbjsonParser:
    """Checks all bounds, and raises ValueError for malformed `contents`."""

    def __init__(self, contents: bytes) -> None:
        self.contents, self.offset = contents, 0

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker == b"{":
            members = {}
            while not self._accept_marker(b"}"):
                key = self._read_string()
                members[key] = self.read_value()
            return members
        if marker == b"[":
            if self._accept_marker(b"$"):
                return self._read_numbers(self._read_bytes(1), self._read_length(b"#L"))
            return [self.read_value() for _ in range(self._read_length(b"#L"))]
        if marker == b"S":
            return self._read_string()
        return CONSTANTS[marker] if marker in CONSTANTS else self._read_numbers(marker, 1).item()

    def _read_bytes(self, byte_count: int) -> bytes:
        self.offset += byte_count
        require(self.offset <= len(self.contents), "it is truncated")
        return self.contents[self.offset - byte_count : self.offset]

    def _accept_marker(self, marker: bytes) -> bool:
        """Consume `marker` if it is next."""
        is_next = self.contents.startswith(marker, self.offset)
        self.offset += is_next * len(marker)
        return is_next

    def _read_length(self, marker: bytes) -> int:
        require(self._read_bytes(len(marker)) == marker, f"no length at byte {self.offset}")
        return int.from_bytes(self._read_bytes(8), "big")

    def _read_string(self) -> str:
        return self._read_bytes(self._read_length(b"L")).decode()

    def _read_numbers(self, marker: bytes, value_count: int) -> np.ndarray:
        require(marker in NUMBER_DTYPES, f"unknown type marker {marker!r}")
        dtype = NUMBER_DTYPES[marker]
        return np.frombuffer(self._read_bytes(value_count * dtype.itemsize), dtype)
