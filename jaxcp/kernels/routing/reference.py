"""The pure-JAX reference of tree routing, and the dispatch to its backend implementations."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxcp.kernels.cuda.self_test import KernelSelfTest
from jaxcp.kernels.routing import cpu
from jaxcp.kernels.routing.nodes import LeafValues, Rows, Trees, compute_step, to_order_keys
from jaxcp.kernels.routing.self_test_inputs import make_leaf_inputs, make_moment_inputs
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.tiles import map_fixed_tiles, map_tiles, wrap_rowwise
from jaxcp.runtime.compilation.platforms import dispatch_by_platform
from jaxcp.runtime.dispatch import dispatch

# On a CPU, larger tiles reuse each tree over more rows, and smaller ones stay in cache.
CPU_TILE_ROWS = 2**14
CPU_TILE_PAIRS = 2**18  # (tree, row) pairs that are processed together
MIN_SWEEP_ROWS = 2**10

_Nodes: TypeAlias = UInt32[Array, "trees rows"]


class Moments(NamedTuple):
    """The mean and variance over trees of the leaf values, for each row."""

    mean: Float[Array, "rows outputs"]
    variance: Float[Array, " rows"]
    """With several outputs it is not computed, and is zero."""


def find_leaves(trees: Trees, X: Float[Tensor, "rows features"]) -> Int[Array, "trees rows"]:
    """The forest-wide index of each row's leaf in each tree."""
    _check_rows(trees, X)
    return wrap_rowwise(_dispatch_leaves, axis=1)(trees, X)


def compute_leaf_moments(
    trees: Trees,
    values: Float[Tensor, "leaves outputs"],
    X: Float[Tensor, "rows features"],
    sweep: Callable | None = None,
) -> Moments:
    """The mean and variance over trees of the float32 `values` at each row's leaves.

    `sweep` is a callable pytree that sums several outputs faster for a large batch on a CPU.
    """
    _check_rows(trees, X)
    # The kernel runs outside custom_jvp, where the padding context would not apply.
    moments = wrap_rowwise(_dispatch_moments)((trees, values, sweep), X)
    return _attach_gradient(moments, trees, values, X)


def compute_tree_moments(
    values: Float[Tensor, "trees rows outputs"], allowed: Bool[Tensor, "trees rows"] | None = None
) -> Moments:
    """The moments of `values` over the `allowed` trees, or NaN for a row with no such tree."""
    trees, rows, outputs = values.shape
    mask = jnp.ones((trees, 1, 1), bool) if allowed is None else allowed[..., None]

    def average(terms: Float[Tensor, "trees rows outputs"]) -> Float[Array, "rows outputs"]:
        return jnp.where(mask, terms, 0).sum(axis=0) / mask.sum(axis=0, dtype=terms.dtype)

    if outputs > 1:
        return Moments(average(values), jnp.zeros(rows, values.dtype))
    # Offsets from one of the values avoid cancellation, and are exactly 0 if all trees agree.
    first = values[:1]
    if allowed is not None:
        first = jnp.take_along_axis(values, mask.argmax(axis=0, keepdims=True), axis=0)
    return _from_offsets(first[0], average(values - first), average(jnp.square(values - first)))


def _from_offsets(
    first: Float[Tensor, "rows 1"],
    mean_offset: Float[Array, "rows 1"],
    mean_square: Float[Array, "rows 1"],
) -> Moments:
    variance = mean_square - jnp.square(mean_offset)
    return Moments(first + mean_offset, jnp.maximum(variance[:, 0], 0))


def _from_sums(sums: Float[Array, "rows outputs"], n_trees: int) -> Moments:
    # XLA would multiply by a constant's reciprocal, which rounds differently.
    divisor = lax.optimization_barrier(jnp.full(sums.shape, n_trees, sums.dtype))
    return Moments(sums / divisor, jnp.zeros(len(sums), sums.dtype))


def _check_rows(trees: Trees, X: Tensor) -> None:
    if X.shape[1:] != (trees.n_features,) or X.dtype != jnp.float32:
        raise ValueError(
            f"X has dtype {X.dtype} and shape {X.shape}. "
            f"Pass float32 rows of shape (rows, {trees.n_features})."
        )


@jax.custom_jvp
def _attach_gradient(moments: Moments, trees: Trees, values: Tensor, X: Tensor) -> Moments:
    return moments


@functools.partial(_attach_gradient.defjvp, symbolic_zeros=True)
def _moments_jvp(primals: tuple, tangents: tuple) -> tuple[Moments, Moments]:
    """The result is piecewise constant in X, so only the leaf values carry a gradient."""
    _, trees, values, X = primals
    _, _, tangent, _ = tangents
    if isinstance(tangent, jax.custom_derivatives.SymbolicZero):
        moments = _attach_gradient(*primals)
        return moments, jax.tree.map(jnp.zeros_like, moments)
    leaves = find_leaves(trees, X)
    return jax.jvp(lambda values: compute_tree_moments(values[leaves]), (values,), (tangent,))


def _dispatch_leaves(trees: Trees, X: Rows) -> Int[Array, "trees rows"]:
    cuda = LEAVES_SELF_TEST.get_verified(trees.n_features)
    return dispatch(trees, X, reference=_route, cpu=cpu.find_leaves, cuda=cuda)


def _dispatch_moments(forest: tuple[Trees, LeafValues, Callable | None], X: Rows) -> Moments:
    trees, values, sweep = forest

    def run_on_cpu(trees: Trees, values: Array, X: Array) -> Moments:
        if sweep is None or len(X) < MIN_SWEEP_ROWS:
            return Moments(*cpu.compute_moments(trees, values, X))
        return _from_sums(sweep(values, X), trees.n_trees)

    cuda = MOMENTS_SELF_TEST.get_verified(trees.n_features, values.shape[1])
    return dispatch(trees, values, X, reference=_compute_moments, cpu=run_on_cpu, cuda=cuda)


def _route_on_cuda(trees: Trees, X: Rows) -> Int[Array, "trees rows"]:
    from jaxcp.kernels.routing import cuda

    return cuda.find_leaves(trees, X)


def _run_moments_on_cuda(trees: Trees, values: LeafValues, X: Rows) -> Moments:
    from jaxcp.kernels.routing import cuda, cuda_global_memory

    order = cuda.order_rows(trees, X, route=_dispatch_leaves)
    if values.shape[1] > 1:
        return _from_sums(cuda_global_memory.sum_leaves(trees, values, X, order), trees.n_trees)
    sums = cuda.sum_offsets(trees, values, X, order)
    return _from_offsets(sums.first, sums.offsets / trees.n_trees, sums.squares / trees.n_trees)


def _compute_moments(trees: Trees, values: LeafValues, X: Rows) -> Moments:
    def compute_tile(X: Array) -> Moments:
        return compute_tree_moments(values[_route(trees, X)])

    row_bytes = 4 * trees.n_trees * (1 + values.shape[1])
    return map_tiles(compute_tile, X, row_bytes=row_bytes, cpu_bytes=CPU_TILE_ROWS * row_bytes)


def _route(trees: Trees, X: Rows) -> Int[Array, "trees rows"]:
    """The reference: all rows descend in lockstep until they reach their leaves."""
    # Flat arrays give XLA its cheapest gathers.
    words = trees.nodes.ravel()
    keys = jnp.pad(to_order_keys(X), ((0, 0), (1, 0))).ravel()
    rows = X.shape[0]
    row_starts = lax.iota(jnp.uint32, rows) * (trees.n_features + 1)
    nan_bit = 1 << trees.column_bits

    def broadcast(roots: UInt32[Array, " trees"]) -> _Nodes:
        return jnp.broadcast_to(roots[:, None], (roots.shape[0], rows))

    def descend(node: _Nodes) -> _Nodes:
        threshold, link = _gather(words, 2 * node), _gather(words, 2 * node + 1)
        key = _gather(keys, row_starts[None] + (link & (nan_bit - 1)))
        return node + compute_step(threshold, link, key, trees.column_bits + 1, nan_bit)

    def descend_by(step_count: int, node: _Nodes) -> _Nodes:
        return lax.fori_loop(0, step_count, lambda _, node: descend(node), node)

    def has_active_rows(node: _Nodes) -> Bool[Array, ""]:
        return _gather(words, 2 * node + 1).max() > 0

    def route_all_trees(roots: UInt32[Array, " trees"]) -> _Nodes:
        """Fixed length: a while loop would synchronize with the host at each iteration."""
        return descend_by(trees.depth, broadcast(roots))

    def route_until_done(roots: UInt32[Array, " trees"]) -> _Nodes:
        return lax.while_loop(has_active_rows, functools.partial(descend_by, 4), broadcast(roots))

    def route_in_groups(roots: UInt32[Array, " trees"]) -> _Nodes:
        """A CPU keeps a small group of trees in cache, and stops early for each group."""
        group_size = max(1, CPU_TILE_PAIRS // rows) if isinstance(rows, int) else 1
        return map_fixed_tiles(route_until_done, group_size, 0, roots)

    node = dispatch_by_platform(trees.roots, cpu=route_in_groups, default=route_all_trees)
    return _gather(words, 2 * node).astype(jnp.int32)


def _gather(array: Tensor, index: Array) -> Array:
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds")


LEAVES_SELF_TEST = KernelSelfTest("a forest's leaves", _route_on_cuda, _route, make_leaf_inputs)
MOMENTS_SELF_TEST = KernelSelfTest(
    "a forest's means", _run_moments_on_cuda, _compute_moments, make_moment_inputs
)
