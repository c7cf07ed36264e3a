"""The public neighbour search, for arrays of any precision, offset and scale."""

from typing import Any, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Float64, Int, Shaped

from jaxcp.kernels.neighbors.cpu import search_on_host
from jaxcp.kernels.neighbors.index import NeighborIndex
from jaxcp.kernels.neighbors.reference import search_neighbors
from jaxcp.runtime.arrays import Tensor, safe_sqrt
from jaxcp.runtime.batching.batches import is_traced, map_rows
from jaxcp.runtime.compilation.programs import is_outermost
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.host import can_run_on_host
from jaxcp.runtime.pytrees import Module
from jaxcp.runtime.threads import get_thread_count

MAX_NEIGHBORS = 4096
MIN_QUERIES_TO_SORT = 512  # sorting costs time once, and saves some on each query
MIN_QUERIES_TO_INDEX = 1024  # per thread, since a scan is parallel and building an index is not
ORIGIN_SAMPLE_SIZE = 33  # the origin is their median; any point among the rows is sufficient
SAFE_MAGNITUDES = 2.0**-10, 2.0**50  # squared differences of such values fit float32
MAX_QUERY_MAGNITUDE = 16 * SAFE_MAGNITUDES[1]

_Rows: TypeAlias = Shaped[Tensor, "rows features"]


class NearestNeighbors(NamedTuple):
    """Each query's neighbours, nearest first."""

    distances: Float[Tensor, "rows k"]
    indices: Int[Tensor, "rows k"]


class ReferenceIndex(Module):
    """A prebuilt index of references, for repeated calls of `nearest_neighbors`.

    It holds a copy of the references, and is a pytree. Create one with `ReferenceIndex.of`.
    """

    index: NeighborIndex
    origin: Float[Tensor, " features"] | None
    unit: Float[Tensor, ""]
    """The index holds `(references - origin) / unit`."""
    shape: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, references: Any) -> Self:
        """Build a spatial index of `references` on the default device.

        Args:
            references: finite numbers, shape (references, features). If they are float32,
                queries are rounded to float32 too.

        Returns:
            An index to pass to `nearest_neighbors` instead of the references.

        Example:
            >>> import jaxcp
            >>> index = jaxcp.ReferenceIndex.of([[0, 0], [3, 4], [9, 9]])
            >>> jaxcp.nearest_neighbors(index, [[8, 8]], k=2).indices.tolist()
            [[2, 1]]
        """
        if is_traced(references):
            raise TypeError(
                "The references cannot be traced. Call ReferenceIndex.of outside jit, and pass "
                "its result in."
            )
        rows = np.asarray(references)
        if rows.ndim != 2 or not rows.size:
            raise ValueError(f"references has shape {rows.shape}. Pass (rows, features).")
        origin = None if rows.dtype == np.float32 else _choose_origin(rows)
        rows = _shift_rows(rows, origin)
        unit = _choose_unit(_get_max_abs(rows))
        index = to_device(NeighborIndex.build(_scale_rows(rows, unit)))
        if can_run_on_host():  # NumPy views are faster to read, and still aligned for XLA.
            index = jax.device_get(index)
        return cls(index, origin, unit, rows.shape)


def nearest_neighbors(references: Any, queries: Any, k: Any) -> NearestNeighbors:
    """Find each query's `k` nearest references by Euclidean distance.

    The search is exact in float32, and ties go to the lower reference index. Under `jax.grad`,
    distances are differentiable in the references and the queries.

    Args:
        references: finite numbers, shape (references, features), or a `ReferenceIndex` of them.
        queries: finite numbers, shape (rows, features).
        k: an integer from 1 to the number of references, and at most 4,096.

    Returns:
        `(distances, indices)`, each of shape (rows, k), nearest first. They are JAX arrays if
        the queries are, and otherwise NumPy arrays.

    Example:
        >>> import jaxcp
        >>> distances, indices = jaxcp.nearest_neighbors([[0, 0], [3, 4], [9, 9]], [[3, 0]], k=2)
        >>> distances.tolist(), indices.tolist()
        ([[3.0, 4.0]], [[0, 1]])
    """
    queries = _as_array(queries)
    if isinstance(references, ReferenceIndex):
        _check_shapes(references.shape, queries.shape, k)
        return _search_index(references, queries, int(k))
    references = _as_array(references)
    _check_shapes(references.shape, queries.shape, k)
    if is_traced((references, queries)):
        references, queries = jnp.float32(references), jnp.float32(queries)
        return _search_with_gradient(NeighborIndex.build(references), references, queries, int(k))
    return _search_rows(np.asarray(references), queries, int(k))


def _search_rows(
    references: Shaped[np.ndarray, "size features"], queries: _Rows, k: int
) -> NearestNeighbors:
    """Shift and scale both arrays so that float32 represents their squared differences."""
    if references.dtype != np.float32 or queries.dtype != np.float32:
        origin = _choose_origin(references)
        if isinstance(queries, jax.Array):
            origin = origin.astype(np.float32)
        references, queries = _shift_rows(references, origin), _shift_rows(queries, origin)
    unit = _choose_unit(max(_get_max_abs(references), _get_max_abs(queries)))
    references, queries = _scale_rows(references, unit), _scale_rows(queries, unit)
    if _is_host_batch(queries):
        is_few = len(queries) < MIN_QUERIES_TO_INDEX * get_thread_count()
        searched = references if is_few else NeighborIndex.build(references)
        return _run_on_host(searched, queries, unit, k)
    if len(queries) < MIN_QUERIES_TO_SORT:
        return map_rows(_index_and_search, (references, unit), queries, values_per_row=2 * k, k=k)
    index = to_device(NeighborIndex.build(references))
    return map_rows(_find_nearest, (index, unit), queries, values_per_row=2 * k, k=k)


def _search_index(prebuilt: ReferenceIndex, queries: _Rows, k: int) -> NearestNeighbors:
    queries = _shift_rows(queries, prebuilt.origin)
    if not is_outermost() and is_traced((prebuilt, queries)):
        references, queries = prebuilt.index.restore_order().references, queries / prebuilt.unit
        distances, ids = _search_with_gradient(prebuilt.index, references, jnp.float32(queries), k)
        return NearestNeighbors(distances * prebuilt.unit, ids)
    if _get_max_abs(queries) > MAX_QUERY_MAGNITUDE * float(prebuilt.unit):
        raise ValueError(
            "A query is so far from the references that its squared distance overflows float32. "
            "Pass the array of references instead of a ReferenceIndex."
        )
    queries = _scale_rows(queries, prebuilt.unit)
    if _is_host_batch(queries):
        return _run_on_host(prebuilt.index, queries, prebuilt.unit, k)
    shared = prebuilt.index, prebuilt.unit
    return map_rows(_find_nearest, shared, queries, values_per_row=2 * k, k=k)


def _is_host_batch(queries: Float32[Tensor, "rows features"]) -> bool:
    return isinstance(queries, np.ndarray) and len(queries) > 0 and can_run_on_host()


def _run_on_host(
    references: NeighborIndex | Float32[np.ndarray, "size features"],
    queries: Float32[np.ndarray, "rows features"],
    unit: Float[Tensor, ""],
    k: int,
) -> NearestNeighbors:
    squared, ids = search_on_host(references, queries, k)
    distances = np.sqrt(squared, out=squared)
    distances *= np.asarray(unit)
    return NearestNeighbors(distances, ids)


def _search_with_gradient(
    index: NeighborIndex,
    references: Float[Tensor, "size features"],
    queries: Float[Array, "rows features"],
    k: int,
) -> NearestNeighbors:
    """The search has no gradient, so the distances to the neighbours are recomputed."""
    ids = map_rows(search_neighbors, index, queries, values_per_row=2 * k, k=k).ids
    offsets = jnp.asarray(references)[ids] - queries[:, None]
    return NearestNeighbors(safe_sqrt(jnp.square(offsets).sum(axis=-1)), ids)


def _index_and_search(
    shared: tuple[Float[Array, "size features"], Float[Array, ""]],
    queries: Float[Array, "rows features"],
    k: int,
) -> NearestNeighbors:
    """For a few queries, one program is faster than building the index on the host."""
    references, unit = shared
    return _find_nearest((NeighborIndex.build(references), unit), queries, k)


def _find_nearest(
    shared: tuple[NeighborIndex, Float[Array, ""]], queries: Float[Array, "rows features"], k: int
) -> NearestNeighbors:
    index, unit = shared
    squared, ids = search_neighbors(index, queries, k=k)
    return NearestNeighbors(jnp.sqrt(squared) * unit, ids)


def _as_array(rows: Any) -> Tensor:
    return rows if isinstance(rows, jax.Array) else np.asarray(rows)


def _check_shapes(references: tuple[int, ...], queries: tuple[int, ...], k: object) -> None:
    if len(references) != 2 or queries[1:] != references[1:] or 0 in references:
        raise ValueError(
            f"references has shape {references} and queries {queries}. "
            "Pass two arrays of shape (rows, features) with the same features."
        )
    max_k = min(references[0], MAX_NEIGHBORS)
    if not isinstance(k, int | np.integer) or not 1 <= k <= max_k:
        raise ValueError(
            f"k={k!r} is out of range: there are {references[0]} references and the limit is "
            f"{MAX_NEIGHBORS}. Pass an integer from 1 to {max_k}."
        )


def _choose_origin(rows: Shaped[np.ndarray, "rows features"]) -> Float64[np.ndarray, " features"]:
    sample = rows[:: len(rows) // ORIGIN_SAMPLE_SIZE + 1].astype(float)
    return np.sort(sample, axis=0)[len(sample) // 2]


def _shift_rows(rows: _Rows, origin: Float[Tensor, " features"] | None) -> _Rows:
    return rows if origin is None else rows - origin[None]


def _get_max_abs(rows: _Rows) -> float:
    magnitude = max(-float(rows.min()), float(rows.max())) if len(rows) else 0.0
    if not magnitude <= float(np.finfo(np.float32).max):
        raise ValueError(
            "references or queries contains NaN, infinity or a value outside the float32 range. "
            "Impute or drop those values."
        )
    return magnitude


def _choose_unit(magnitude: float) -> Float32[np.ndarray, ""]:
    """A power of two, so that division by it is exact."""
    fits = magnitude == 0 or SAFE_MAGNITUDES[0] < magnitude < SAFE_MAGNITUDES[1]
    exponent = 0 if fits else max(int(np.frexp(magnitude)[1]) - 1, np.finfo(np.float32).minexp)
    return np.asarray(2.0**exponent, np.float32)


def _scale_rows(rows: _Rows, unit: Float[Tensor, ""]) -> Float32[Tensor, "rows features"]:
    return (rows if float(unit) == 1 else rows / float(unit)).astype(np.float32, copy=False)
