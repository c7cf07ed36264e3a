"""The pure-JAX reference of neighbour search, and the dispatch to its backend implementations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcp.kernels.cuda.self_test import KernelSelfTest
from jaxcp.kernels.neighbors import cpu
from jaxcp.kernels.neighbors.index import NO_LABEL, NeighborIndex
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.tiles import map_fixed_tiles, map_tiles, wrap_rowwise
from jaxcp.runtime.dispatch import dispatch

# The self-test has several groups of boxes, tiles and rows of neighbours, the last ones partial.
TEST_REFERENCES, TEST_QUERIES, TEST_K = 1100, 9, 35
TEST_LABELS = 7

SEGMENT = 16  # references per entry of the first selection; more slow the second
TILE_DISTANCES = 2**23  # tiles of 2**29 did not finish on a GPU


def _make_test_inputs(features: int) -> tuple:
    """The rows are integers, so distances are exact in any summation order and often tie."""
    generator = np.random.default_rng(0)
    rows = generator.integers(30, size=(TEST_REFERENCES + TEST_QUERIES, features)).astype(
        np.float32
    )
    labels = generator.integers(TEST_LABELS, size=len(rows), dtype=np.int32)
    index = NeighborIndex.build(rows[TEST_QUERIES:], labels[TEST_QUERIES:])
    return index, rows[:TEST_QUERIES], labels[:TEST_QUERIES], np.asarray(TEST_K, np.int32), TEST_K


class Neighbors(NamedTuple):
    """Each query's neighbours, nearest first. An empty slot has infinite distance and id 0."""

    squared_distances: Float[Tensor, "rows k"]
    ids: Int[Tensor, "rows k"]


def search_neighbors(
    index: NeighborIndex,
    queries: Float[Tensor, "rows features"],
    labels: Int[Tensor, " rows"] | None = None,
    *,
    k: int,
    active_k: Int[Tensor, ""] | int | None = None,
) -> Neighbors:
    """The `k` nearest references whose label differs from the query's. There is no gradient.

    Slots are empty if too few references qualify, and from `active_k` on. `active_k` may be traced,
    so one program serves any neighbour count up to `k`.
    """
    if queries.shape[1:] != (index.n_features,):
        expected = f"(rows, {index.n_features})"
        raise ValueError(f"The queries have shape {queries.shape}. Pass {expected}.")
    if labels is None:
        labels = jnp.full(queries.shape[0], NO_LABEL, jnp.int32)
    active_k = jnp.asarray(k if active_k is None else active_k, jnp.int32)
    rows = jnp.asarray(queries, jnp.float32), jnp.asarray(labels, jnp.int32)
    squared, ids = wrap_rowwise(functools.partial(_dispatch, k=k))((index, active_k), rows)
    is_valid = (squared < jnp.inf) & (jnp.arange(k) < active_k)[None]
    return Neighbors(jnp.where(is_valid, squared, jnp.inf), jnp.where(is_valid, ids, 0))


def _dispatch(shared: tuple[NeighborIndex, Array], rows: tuple[Array, Array], k: int) -> Neighbors:
    index, active_k = shared

    def bind_k(run: Callable | None) -> Any:
        return run and functools.partial(run, k=k)

    cuda = SEARCH_SELF_TEST.get_verified(index.n_features)
    reference, on_cpu, on_cuda = map(bind_k, (_search, _search_on_cpu, cuda))
    return dispatch(index, *rows, active_k, reference=reference, cpu=on_cpu, cuda=on_cuda)


def _search_on_cpu(
    index: NeighborIndex, queries: Array, labels: Array, active_k: Array, k: int
) -> Neighbors:
    return Neighbors(*cpu.search(index, queries, labels, k, active_k))


def _search_on_cuda(
    index: NeighborIndex, queries: Array, labels: Array, active_k: Array, k: int
) -> Neighbors:
    from jaxcp.kernels.neighbors import cuda

    return Neighbors(*cuda.search(index, queries, labels, active_k, k))


def _search(
    index: NeighborIndex,
    queries: Float[Array, "rows features"],
    labels: Int[Array, " rows"],
    _active_k: Int[Array, ""],
    k: int,
) -> Neighbors:
    """The reference: compute all distances, and rank the `k` segments with the lowest minima."""
    references, reference_labels = index.restore_order()
    slots = max(index.capacity, k + -k % SEGMENT)
    padding = 0, slots - index.capacity
    in_use = jnp.arange(slots) < index.size
    columns = jnp.where(in_use[None], jnp.pad(references.T, ((0, 0), padding)), jnp.inf)
    reference_labels = jnp.pad(reference_labels, padding)

    def add_feature(total: Float[Array, "rows slots"], feature: tuple) -> tuple[Array, None]:
        # The expanded form could use a matrix product, but loses precision far from the origin.
        query_values, reference_values = feature
        return total + jnp.square(query_values[:, None] - reference_values[None]), None

    def search_tile(
        queries: Float[Array, "rows features"], labels: Int[Array, " rows"]
    ) -> Neighbors:
        excluded = jnp.where(labels[:, None] == reference_labels[None], jnp.inf, jnp.float32(0))
        squared, _ = lax.scan(add_feature, excluded, (queries.T, columns), unroll=16)
        segments = squared.reshape(queries.shape[0], -1, SEGMENT)
        _, best = lax.top_k(-segments.min(axis=2), min(k, segments.shape[1]))
        best = jnp.sort(best)  # so that ties go to the lower index
        candidates = jnp.take_along_axis(segments, best[..., None], axis=1)
        negated, indices = lax.top_k(-lax.collapse(candidates, 1), k)
        selected = jnp.take_along_axis(best, indices // SEGMENT, axis=1)
        return Neighbors(-negated, selected * SEGMENT + indices % SEGMENT)

    capped = functools.partial(map_fixed_tiles, search_tile, max(1, TILE_DISTANCES // slots), 0)
    return map_tiles(capped, queries, labels, row_bytes=8 * slots)


SEARCH_SELF_TEST = KernelSelfTest("neighbour search", _search_on_cuda, _search, _make_test_inputs)
