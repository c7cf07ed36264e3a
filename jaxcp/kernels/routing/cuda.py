"""Routing on a GPU: sorts the rows, chooses between two kernels, and combines partial sums."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxcp.kernels.cuda.self_test import KernelSelfTest
from jaxcp.kernels.routing import cuda_global_memory, cuda_windows
from jaxcp.kernels.routing.cuda_windows import WindowPlan
from jaxcp.kernels.routing.nodes import LeafValues, RowOrder, Rows, Trees
from jaxcp.kernels.routing.self_test_inputs import ROWS, make_leaf_inputs, make_leaf_values

MIN_ROWS_TO_SORT = 2**15  # sorting costs a few launches, and saves time on each row
MIN_TREES_TO_SORT = 16


class OffsetSums(NamedTuple):
    """Sums over trees of each tree's offset from the first tree's value, and of its square."""

    first: Float32[Array, "rows 1"]
    offsets: Float32[Array, "rows 1"]
    squares: Float32[Array, "rows 1"]


def find_leaves(trees: Trees, X: Rows) -> Int32[Array, "trees rows"]:
    return _run_leaves(_verify(LEAVES_SELF_TEST, WindowPlan.from_trees(trees, len(X))), trees, X)


def sum_offsets(trees: Trees, values: LeafValues, X: Rows, order: RowOrder) -> OffsetSums:
    plan = _verify(SUMS_SELF_TEST, WindowPlan.from_trees(trees, len(X)))
    return _run_sums(plan, trees, values, X, order)


def order_rows(trees: Trees, X: Rows, route: Callable) -> RowOrder:
    """Sort a large batch by the leaves that `route` finds in the first two trees.

    The rows of a warp are then similar, read the same nodes, and finish together.
    """
    rows = jnp.arange(len(X), dtype=np.int32)
    if len(X) < MIN_ROWS_TO_SORT or trees.n_trees < MIN_TREES_TO_SORT:
        return rows
    first, second = route(dataclasses.replace(trees, roots=trees.roots[:2]), X).view(np.uint32)
    bits = min(16, trees.max_node_count.bit_length())
    return lax.sort_key_val((first << bits) + second, rows)[1]


def _verify(test: KernelSelfTest, plan: WindowPlan | None) -> WindowPlan | None:
    return plan if plan and test.get_verified(*plan) else None


def _run_leaves(plan: WindowPlan | None, trees: Trees, X: Array) -> Int32[Array, "trees rows"]:
    if plan:
        return cuda_windows.find_leaves(plan, trees, X)
    return cuda_global_memory.find_leaves(trees, X)


def _run_sums(plan: WindowPlan | None, trees: Trees, *arrays: Array) -> OffsetSums:
    """Shift each part's sums to the origin of the first part, and add them."""
    if plan:
        parts = cuda_windows.sum_offsets(plan, trees, *arrays)
    else:
        parts = cuda_global_memory.sum_offsets(trees, *arrays)
    origins, offsets, squares = jnp.split(parts.sums, 3, axis=2)
    earlier = parts.part_size * np.arange(len(origins), dtype=np.float32)[:, None, None]
    counts, shifts = np.minimum(parts.part_size, trees.n_trees - earlier), origins - origins[:1]
    squares = squares + shifts * (2 * offsets + counts * shifts)
    offsets = offsets + counts * shifts
    return OffsetSums(origins[0], offsets.sum(axis=0), squares.sum(axis=0))


def _make_leaf_args(*sizes: int) -> tuple[WindowPlan, Trees, np.ndarray]:
    """More than one block of rows, and two trees in a window."""
    plan = WindowPlan(*sizes)
    trees, X = make_leaf_inputs(plan.features, plan.block_rows + ROWS)
    return plan, dataclasses.replace(trees, max_node_count=plan.window // 2), X


def _make_sum_args(*sizes: int) -> tuple[WindowPlan, Trees, np.ndarray, np.ndarray, np.ndarray]:
    plan, trees, X = _make_leaf_args(*sizes)
    return plan, trees, make_leaf_values(1), X, np.arange(len(X), dtype=np.int32)[::-1]


def _drop_plan(function: Callable) -> Callable:
    """The global-memory kernel has passed its self-test, so it can serve as the reference."""
    return lambda _plan, *arguments: function(None, *arguments)


LEAVES_SELF_TEST = KernelSelfTest(
    "a large batch's leaves", _run_leaves, _drop_plan(_run_leaves), _make_leaf_args
)
SUMS_SELF_TEST = KernelSelfTest(
    "a large batch's means", _run_sums, _drop_plan(_run_sums), _make_sum_args
)
