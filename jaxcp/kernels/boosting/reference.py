"""The pure-JAX reference of boosted trees, and the dispatch to its backend implementations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jaxcp.kernels.boosting import cpu, layout
from jaxcp.kernels.boosting.layout import BinEdges, BinIndices, PackedEnsemble, Sums
from jaxcp.kernels.boosting.self_test_inputs import make_bin_inputs, make_sum_inputs
from jaxcp.kernels.cuda.self_test import KernelSelfTest
from jaxcp.kernels.order_statistics import bisect
from jaxcp.kernels.routing.nodes import to_order_keys
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.tiles import map_tiles, wrap_rowwise
from jaxcp.runtime.dispatch import dispatch


class _Position(NamedTuple):
    """Each row's current split in each tree, and the leaf range `first:stop` below that split."""

    split: Int32[Array, "rows trees"]
    first: Int32[Array, "rows trees"]
    stop: Int32[Array, "rows trees"]


def sum_leaves_for_rows(
    binning: BinEdges, ensemble: PackedEnsemble, X: Float32[Tensor, "rows features"]
) -> Sums:
    """Bin the rows of `X`, and then compute `sum_leaves_for_bins`."""
    return wrap_rowwise(_dispatch_rows)((binning, ensemble), X)


def sum_leaves_for_bins(ensemble: PackedEnsemble, bins: Int32[Tensor, "rows used"]) -> Sums:
    """For each group of trees, the sum of the values at each row's leaves."""
    return wrap_rowwise(_dispatch_sums)(ensemble, bins)


def _dispatch_rows(
    shared: tuple[BinEdges, PackedEnsemble], X: Float32[Array, "rows features"]
) -> Sums:
    return dispatch(*shared, X, reference=_bin_and_sum, cpu=cpu.sum_leaves_for_rows, cuda=None)


def _bin_and_sum(
    binning: BinEdges, ensemble: PackedEnsemble, X: Float32[Array, "rows features"]
) -> Sums:
    keys, cuda = to_order_keys(X[:, binning.features]), BINS_SELF_TEST.get_verified()
    edges, starts = binning.edge_keys, binning.starts
    bins = dispatch(edges, starts, keys, reference=_find_bins, cpu=None, cuda=cuda)
    return _dispatch_sums(ensemble, bins)


def _find_bins_on_cuda(edges: Array, starts: Array, keys: Array) -> BinIndices:
    from jaxcp.kernels.boosting import cuda

    return cuda.find_bins(edges, starts, keys)


def _find_bins(
    edges: UInt32[Array, " bins"], starts: Int32[Array, " starts"], keys: UInt32[Array, "rows used"]
) -> BinIndices:
    first = jnp.broadcast_to(starts[:-1], keys.shape)
    last = jnp.broadcast_to(starts[1:] - 1, keys.shape)
    return bisect(lambda bin_index: keys <= edges[bin_index], first, last, len(edges))


def _dispatch_sums(ensemble: PackedEnsemble, bins: BinIndices) -> Sums:
    cuda = SUMS_SELF_TEST.get_verified(bins.shape[1], len(ensemble.leaf_values))
    return dispatch(ensemble, bins, reference=_sum_in_tiles, cpu=cpu.sum_leaves_for_bins, cuda=cuda)


def _sum_on_cuda(ensemble: PackedEnsemble, bins: BinIndices) -> Sums:
    from jaxcp.kernels.boosting import cuda

    return cuda.sum_leaves(ensemble, bins)


def _sum_in_tiles(ensemble: PackedEnsemble, bins: BinIndices) -> Sums:
    row_bytes = 4 * ensemble.n_trees * (10 + ensemble.leaf_values.shape[0])
    return map_tiles(lambda tile: _sum_leaves(ensemble, tile), bins, row_bytes=row_bytes)


def _sum_leaves(ensemble: PackedEnsemble, bins: BinIndices) -> Sums:
    """The reference: all rows descend all trees in lockstep until one leaf remains."""
    shape = bins.shape[0], ensemble.n_trees
    roots = jnp.broadcast_to(ensemble.tree_starts[:-1], shape)
    leaf_counts = jnp.broadcast_to(jnp.diff(ensemble.tree_starts) + 1, shape)

    def descend(_: Array, position: _Position) -> _Position:
        split = ensemble.splits[position.split]
        middle, is_split = split[..., layout.MIDDLE], position.stop - position.first > 1
        bin_index = jnp.take_along_axis(bins, split[..., layout.FEATURE], axis=1)
        right = _goes_right(ensemble, split, bin_index)
        return _Position(
            split=position.split + is_split * jnp.where(right, middle - position.first, 1),
            first=jnp.where(is_split & right, middle, position.first),
            stop=jnp.where(is_split & ~right, middle, position.stop),
        )

    end = lax.fori_loop(0, ensemble.depth, descend, _Position(roots, 0 * roots, leaf_counts))
    leaves = roots + jnp.arange(ensemble.n_trees, dtype=jnp.int32)[None] + end.first
    by_group = leaves.reshape(shape[0], ensemble.groups, ensemble.n_trees // ensemble.groups)
    return ensemble.leaf_values.T[by_group].sum(axis=2).reshape(shape[0], ensemble.n_sums)


def _goes_right(
    ensemble: PackedEnsemble,
    split: Int32[Array, "rows trees 6"],
    bin_index: Int32[Array, "rows trees"],
) -> Bool[Array, "rows trees"]:
    low, high = split[..., layout.LOW], split[..., layout.HIGH]
    in_range = (low <= bin_index) & (bin_index < high)
    if len(ensemble.boundaries) == 1:  # only padding
        return in_range
    set_index = jnp.maximum(low - high - 1, 0)
    first, stop = ensemble.set_starts[set_index], ensemble.set_starts[set_index + 1]
    boundaries = ensemble.boundaries
    end = bisect(lambda index: boundaries[index] > bin_index, first, stop, len(boundaries))
    return jnp.where(low > high, (end - first) % 2 == 1, in_range)


BINS_SELF_TEST = KernelSelfTest("bin search", _find_bins_on_cuda, _find_bins, make_bin_inputs)
SUMS_SELF_TEST = KernelSelfTest("boosted trees", _sum_on_cuda, _sum_in_tiles, make_sum_inputs)
