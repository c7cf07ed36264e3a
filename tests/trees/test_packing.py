import subprocess
import sys

import jax
import numpy as np
import pytest
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

from jaxcp.kernels.neighbors import NeighborIndex
from jaxcp.kernels.order_statistics import LeafContents
from jaxcp.kernels.routing import compute_leaf_moments, find_leaves
from jaxcp.trees.packing import (
    get_unpadded_nodes,
    make_trees_from_nodes,
    pack_trees,
    unpack_tree,
    validate_trees,
)
from jaxcp.trees.readers.forest_reader import is_forest, read_forest
from tests.support.regression import make_forest, make_regression_data

# Five features take three bits of a link, NaN takes one, and the jump starts at bit 4.
X, y = make_regression_data(100, 5)
X -= 0.5
PACKED = read_forest(make_forest(4).fit(X, y))


def get_jit_cache_key(tree):
    """Return the structure, shapes and dtypes that identify a compiled program."""
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def test_node_array_round_trips_to_same_trees():
    nodes, roots = get_unpadded_nodes(PACKED.trees), PACKED.trees.roots
    assert len(nodes) == 2 * PACKED.n_leaves - 4 < len(PACKED.trees.nodes)
    for node_array in (nodes, PACKED.trees.nodes):
        validate_trees(node_array, roots, 5, PACKED.n_leaves)
        trees = make_trees_from_nodes(node_array, roots, 5)
        assert get_jit_cache_key(trees) == get_jit_cache_key(PACKED.trees)
        np.testing.assert_array_equal(trees.nodes, PACKED.trees.nodes)


@pytest.mark.parametrize("tree_index", [0, 5, 10])
def test_max_node_count_bounds_large_tree_among_stumps(tree_index):
    model = make_forest(11, max_depth=1).fit(X, y)
    model.estimators_[tree_index] = large_tree = make_forest(1).fit(X, y).estimators_[0]
    assert 1 <= read_forest(model).trees.max_node_count / large_tree.tree_.node_count <= 2


@pytest.mark.parametrize("targets", [np.zeros(300), np.arange(300) % 2], ids=["stump", "chain"])
def test_depth_bounds_every_path(targets):
    model = make_forest(2, bootstrap=False).fit(np.arange(300)[:, None], targets)
    trees = read_forest(model).trees
    validate_trees(get_unpadded_nodes(trees), trees.roots, 1, 600)
    assert make_trees_from_nodes(get_unpadded_nodes(trees), trees.roots, 1).depth == trees.depth
    assert 0 <= trees.depth - model.estimators_[0].get_depth() <= 8


def test_unpacked_trees_predict_like_packed_trees():
    tables = [
        unpack_tree(PACKED.trees, PACKED.leaf_values, PACKED.leaf_sizes, index)
        for index in range(4)
    ]
    repacked, rows = pack_trees(tables, 5), np.float32(np.where(X > 0.3, np.nan, X))
    leaves, expected = find_leaves(repacked.trees, rows), find_leaves(PACKED.trees, rows)
    np.testing.assert_array_equal(repacked.leaf_values[leaves], PACKED.leaf_values[expected])
    np.testing.assert_array_equal(repacked.leaf_sizes[leaves], PACKED.leaf_sizes[expected])


@pytest.mark.parametrize(
    ("index", "word", "message"),
    [
        ((0, 1), 1, "leads to no node"),
        ((0, 1), 2**31 + 1, "leads to no node"),
        ((0, 1), int(PACKED.trees.roots[1]) << 4 | 1, "leads to no node"),
        ((-1, 1), 1 << 4 | 1, "leads to no node"),
        ((0, 1), 1 << 4 | 7, "feature that does not exist"),
        ((0, 1), 1 << 4, "feature that does not exist"),
        ((0, 1), 2 << 4 | 1, "share nodes"),
        ((-1, 0), PACKED.n_leaves, "leaf has no value"),
    ],
)
def test_invalid_nodes_are_rejected(index, word, message):
    nodes = get_unpadded_nodes(PACKED.trees).copy()
    nodes[index] = word
    with pytest.raises(ValueError, match=message):
        validate_trees(nodes, PACKED.trees.roots, 5, PACKED.n_leaves)


def test_invalid_roots_and_feature_count_are_rejected():
    nodes, roots = get_unpadded_nodes(PACKED.trees), PACKED.trees.roots
    for invalid_roots in (roots[::-1], roots[:0], roots << 20, np.int32(roots), roots[None]):
        with pytest.raises(ValueError, match="roots"):
            validate_trees(nodes, invalid_roots, 5, PACKED.n_leaves)
    with pytest.raises(ValueError, match="number of features"):
        validate_trees(nodes, roots, 0, PACKED.n_leaves)


@pytest.mark.parametrize("rows", [np.float32(X[:, :4]), np.float32(np.c_[X, X]), np.float16(X)])
def test_rows_of_wrong_width_or_dtype_are_rejected(rows):
    with pytest.raises(ValueError, match=r"float32 rows of shape \(rows, 5\)"):
        find_leaves(PACKED.trees, rows)
    with pytest.raises(ValueError, match=r"float32 rows of shape \(rows, 5\)"):
        compute_leaf_moments(PACKED.trees, np.float32(PACKED.leaf_values), rows)


def test_is_forest_is_false_when_prediction_is_overridden():
    def make_subclass_instance(base_class, *overridden):
        return type("Subclass", (base_class,), dict.fromkeys(overridden, lambda self, X: X))()

    assert is_forest(make_subclass_instance(RandomForestClassifier))
    assert is_forest(BaggingClassifier(ExtraTreeClassifier()))
    for name in ("predict", "predict_proba"):
        assert not is_forest(make_subclass_instance(RandomForestClassifier, name))
        assert not is_forest(
            BaggingClassifier(make_subclass_instance(DecisionTreeClassifier, name))
        )


def test_similar_model_sizes_have_same_jit_cache_key():
    def compute_cache_key(row_count):
        X, y = make_regression_data(row_count, seed=row_count)
        packed = read_forest(make_forest(10, random_state=row_count).fit(X, y))
        sizes = packed.leaf_sizes[: packed.n_leaves]
        starts = np.r_[0, sizes.cumsum()]
        contents = LeafContents.from_ranks(np.zeros(starts[-1], int), starts, row_count)
        return get_jit_cache_key(
            (packed.trees, packed.leaf_values, contents, NeighborIndex.build(X))
        )

    first, *others = map(compute_cache_key, range(165, 200, 5))
    assert all(other == first for other in others)


@pytest.mark.slow
def test_builders_do_not_initialize_jax():
    script = """
from jax._src.xla_bridge import backends_are_initialized
from tests.trees.test_packing import *
nodes = get_unpadded_nodes(PACKED.trees)
validate_trees(nodes, PACKED.trees.roots, 5, PACKED.n_leaves)
index = NeighborIndex.build(X)
contents = LeafContents.from_ranks(np.arange(3), np.array([0, 3]), 3, np.ones(3))
built = make_trees_from_nodes(nodes, PACKED.trees.roots, 5), index, index.restore_order(), contents
assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(built))
assert not backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
