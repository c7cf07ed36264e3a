"""The CUDA kernel of neighbour search for many features, where bounding boxes prune little.

A matrix product approximates every distance with a known error bound. A warp reads its query's
products twice: to find a radius that certainly contains `k` references, and then to compute the
exact distances of those that may be within it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, Int64
from numba import cuda
from numpy import float32, int32, int64, uint32

from jaxcp.kernels.cuda import warp
from jaxcp.kernels.cuda.launch import GridShape, launch_kernel
from jaxcp.kernels.cuda.ptx import define_kernel, register_device_function
from jaxcp.kernels.cuda.warp import LANE_BITS, LANES
from jaxcp.kernels.neighbors import cuda_top_k as top_k
from jaxcp.kernels.neighbors.index import NeighborIndex
from jaxcp.runtime.batching import tiles
from jaxcp.runtime.batching.padding import pad_with_last_row

LOADS = 16  # concurrent loads per lane
STRIDE = LOADS * LANES
SEGMENTS_PER_NEIGHBOR = 4  # more would tighten the radius, and take longer to rank
CENTRE_SAMPLE_SIZE = 32

# Fractions of the two squared norms. A tensor core may truncate each factor to 11 bits, and every
# sum rounds once per feature.
PRODUCT_ERROR, SUM_ERROR = 1.25 * 2**-9, 2**-21
UNDERFLOW = 1e-30


def fill_buffers(
    index: NeighborIndex,
    queries: Float32[Array, "rows features"],
    labels: Int32[Array, " rows"],
    active_k: Int32[Array, ""],
    slots: int,
) -> Int32[Array, "rows slots 2"]:
    size = index.capacity + -index.capacity % STRIDE
    ordered = index.restore_order()
    references, ref_labels = (pad_with_last_row(jnp.asarray(part), size) for part in ordered)
    # The error grows with the norms, so the origin is moved to the references' median.
    sample = index.blocks[:: -(-len(index.blocks) // CENTRE_SAMPLE_SIZE), :, 0]
    centre = jnp.sort(sample, axis=0)[len(sample) // 2][None]
    centred = references - centre
    norms = jnp.where(jnp.arange(size) < index.size, jnp.square(centred).sum(axis=1), jnp.inf)
    lane_segments = SEGMENTS_PER_NEIGHBOR * slots // LANES
    span = STRIDE * -(-size // (STRIDE * lane_segments))

    def search_tile(queries: Array, labels: Array) -> Int32[Array, "rows slots 2"]:
        products = jnp.matmul(queries - centre, -2 * centred.T, precision="high")
        query_norms = jnp.square(queries - centre).sum(axis=1) + UNDERFLOW
        return launch_kernel(
            _neighbors_by_products(index.n_features),
            GridShape.from_thread_count(len(queries) * LANES),
            sizes=[len(queries), index.size, active_k, slots, size, span],
            inputs=[references, ref_labels, norms, products, queries, labels, query_norms],
            output=jax.ShapeDtypeStruct((len(queries), slots, 2), int32),
        )

    tile_size = max(1, tiles.get_accelerator_tile_bytes() // (8 * size))
    return tiles.map_fixed_tiles(search_tile, tile_size, 0, queries, labels)


@register_device_function
def _get_distance(
    references: Float32[np.ndarray, " size*features"],
    reference: int,
    queries: Float32[np.ndarray, " rows*features"],
    row: int,
    features: int,
) -> float32:
    """The squared distance, with the features divided among the lanes."""
    reference_start, query_start, total = int64(reference) * features, row * features, float32(0)
    for first in range(0, features, LANES):
        feature = first + warp.get_lane()
        if feature < features:
            delta = references[reference_start + feature] - queries[query_start + feature]
            total += delta * delta
    return warp.reduce_add(total)


@define_kernel
def _neighbors_by_products(features: int) -> Callable:
    error = PRODUCT_ERROR + features * SUM_ERROR
    inflate, deflate = float32(1 + error), float32(1 - error)

    def run(
        sizes: Int32[np.ndarray, " 6"],
        references: Float32[np.ndarray, " padded*features"],
        ref_labels: Int32[np.ndarray, " padded"],
        norms: Float32[np.ndarray, " padded"],
        products: Float32[np.ndarray, " rows*padded"],
        queries: Float32[np.ndarray, " rows*features"],
        query_labels: Int32[np.ndarray, " rows"],
        query_norms: Float32[np.ndarray, " rows"],
        buffers: Int64[np.ndarray, " rows*slots"],
    ) -> None:
        rows, size, k = sizes[0], sizes[1], sizes[2]
        slots, padded, span = sizes[3], sizes[4], sizes[5]
        row, lane = int64(cuda.grid(1)) >> LANE_BITS, warp.get_lane()
        if row >= rows:
            return
        start, label, norm, base = row * slots, query_labels[row], query_norms[row], row * padded

        # Each lane inserts the lowest upper bound of each segment, so the k-th is also a bound.
        top_k.clear(buffers, start, k)
        worst, first = top_k.EMPTY, int64(0)
        while first < padded:
            lowest, stop = float32(np.inf), min(first + span, padded)
            while first < stop:
                for load in range(LOADS):
                    slot = first + lane + load * LANES
                    upper = products[base + slot] + inflate * (norm + norms[slot])
                    lowest = upper if (upper < lowest) & (ref_labels[slot] != label) else lowest
                first += STRIDE
            worst = top_k.insert(buffers, start, k, top_k.pack_entry(lowest, 0), worst)
        radius = top_k.get_distance(worst)

        # Measure each reference within the radius, and insert them once every lane has one.
        top_k.clear(buffers, start, k)
        worst, entry, filled = top_k.EMPTY, top_k.EMPTY, 0
        while first > 0:  # backwards, since the last products may still be in the cache
            first -= STRIDE
            pending = uint32(0)
            for load in range(LOADS):
                slot = first + lane + load * LANES
                lower = products[base + slot] + deflate * (norm + norms[slot])
                pending = pending if lower > radius else uint32(pending | 1 << load)
            while warp.get_ballot(pending != 0):
                source = cuda.ffs(uint32(warp.get_ballot(pending != 0))) - 1
                slot = first + lane + (cuda.ffs(uint32(pending)) - 1) * LANES
                reference = warp.read_lane(int32(slot), source)
                pending = uint32(pending & pending - uint32(1)) if lane == source else pending
                if reference < size and ref_labels[reference] != label:
                    distance = _get_distance(references, reference, queries, row, features)
                    entry = top_k.pack_entry(distance, reference) if lane == filled else entry
                    filled += 1
                if filled == LANES:
                    worst = top_k.insert(buffers, start, k, entry, worst)
                    entry, filled = top_k.EMPTY, 0
        top_k.insert(buffers, start, k, entry, worst)

    return run
