"""Neighbour search on a GPU. With few features, one warp per query visits the nearest boxes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, Int64
from numba import cuda
from numpy import float32, int32, int64

from jaxcp.kernels.cuda import warp
from jaxcp.kernels.cuda.launch import GridShape, launch_kernel
from jaxcp.kernels.cuda.ptx import define_kernel, register_device_function
from jaxcp.kernels.cuda.warp import LANE_BITS, LANES
from jaxcp.kernels.neighbors import cuda_products
from jaxcp.kernels.neighbors import cuda_top_k as top_k
from jaxcp.kernels.neighbors.index import NeighborIndex

MAX_BOX_FEATURES = 16
MIN_QUERIES_TO_SORT = 2**17
NO_BOX = int32(2**31 - 1)  # above the bits of infinity


def search(
    index: NeighborIndex,
    queries: Float32[Array, "rows features"],
    labels: Int32[Array, " rows"],
    active_k: Int32[Array, ""],
    k: int,
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """Squared distances and ids. Columns from `active_k` on are undefined."""
    fill = _fill_buffers if index.n_features <= MAX_BOX_FEATURES else cuda_products.fill_buffers
    entries = fill(index, queries, labels, jnp.clip(active_k, 1, k), slots=k + -k % LANES)
    return entries[:, :k, 1].view(float32), entries[:, :k, 0]


def _fill_buffers(
    index: NeighborIndex,
    queries: Float32[Array, "rows features"],
    labels: Int32[Array, " rows"],
    active_k: Int32[Array, ""],
    slots: int,
) -> Int32[Array, "rows slots 2"]:
    references = index.blocks, index.ids, index.labels, index.block_boxes, index.group_boxes
    return launch_kernel(
        _neighbors_by_boxes(index.n_features),
        GridShape.from_thread_count(len(queries) * LANES),
        sizes=[len(queries), index.size, active_k, slots],
        inputs=[*references, queries, labels, _order_queries(queries)],
        output=jax.ShapeDtypeStruct((len(queries), slots, 2), int32),
    )


def _order_queries(queries: Float32[Array, "rows features"]) -> Int32[Array, " rows"]:
    """Sort by which side of its mean each feature is on, so that nearby queries reuse blocks."""
    rows = jnp.arange(len(queries), dtype=int32)
    if len(queries) < MIN_QUERIES_TO_SORT:
        return rows
    sides = queries > queries.mean(axis=0, keepdims=True)
    bits = 1 << np.arange(queries.shape[1], dtype=int32)[None]
    return lax.sort_key_val((sides * bits).sum(axis=1, dtype=int32), rows)[1]


@register_device_function
def _sort_boxes(
    boxes: Float32[np.ndarray, " groups*2*features*32"],
    group: int,
    query: Float32[np.ndarray, " features"],
    is_present: bool,
) -> int32:
    """The distances to 32 boxes in descending order, each with its lane in the lowest bits."""
    features, lane = len(query), warp.get_lane()
    start = int64(group) * 2 * features * LANES + lane
    total = float32(0)
    for feature in range(features):
        low = boxes[start + feature * LANES]
        high = boxes[start + (features + feature) * LANES]
        delta = min(max(query[feature], low), high) - query[feature]
        total += delta * delta
    key = int32(top_k.to_bits(total) & -LANES | lane) if is_present else NO_BOX
    return warp.sort_descending(key)


@register_device_function
def _select_box(keys: int32, rank: int, worst: int64) -> int32:
    """The lane of the box with this `rank` by distance, or -1 if it is farther than `worst`."""
    key = warp.read_lane(keys, LANES - 1 - rank)
    is_near = int32(key & -LANES) <= int32(worst >> 32)  # rounded down, so still a bound
    return int32(key & (LANES - 1) if is_near else -1)


@register_device_function
def _get_distance(
    blocks: Float32[np.ndarray, " blocks*features*32"],
    block: int,
    query: Float32[np.ndarray, " features"],
) -> float32:
    start = int64(block) * len(query) * LANES + warp.get_lane()
    total = float32(0)
    for feature in range(len(query)):
        delta = blocks[start + feature * LANES] - query[feature]
        total += delta * delta
    return total


@define_kernel
def _neighbors_by_boxes(features: int) -> Callable:
    def run(
        sizes: Int32[np.ndarray, " 4"],
        blocks: Float32[np.ndarray, " blocks*features*32"],
        ids: Int32[np.ndarray, " blocks*32"],
        labels: Int32[np.ndarray, " blocks*32"],
        block_boxes: Float32[np.ndarray, " groups*2*features*32"],
        group_boxes: Float32[np.ndarray, " sets*2*features*32"],
        queries: Float32[np.ndarray, " rows*features"],
        query_labels: Int32[np.ndarray, " rows"],
        order: Int32[np.ndarray, " rows"],
        buffers: Int64[np.ndarray, " rows*slots"],
    ) -> None:
        rows, size, k, slots = sizes[0], sizes[1], sizes[2], sizes[3]
        warp_index, lane = int64(cuda.grid(1)) >> LANE_BITS, warp.get_lane()
        if warp_index >= rows:
            return
        row = int64(order[warp_index])
        query = cuda.local.array(features, float32)
        for feature in range(features):
            query[feature] = queries[row * features + feature]
        start, label, worst = row * slots, query_labels[row], top_k.EMPTY
        top_k.clear(buffers, start, k)
        n_blocks = (size + LANES - 1) >> LANE_BITS
        n_groups = (n_blocks + LANES - 1) >> LANE_BITS
        for first in range(0, n_groups, LANES):
            groups = _sort_boxes(group_boxes, first >> LANE_BITS, query, first + lane < n_groups)
            for group_rank in range(LANES):
                box = _select_box(groups, group_rank, worst)
                if box < 0:
                    break
                group = int32(first + box)
                boxes = _sort_boxes(block_boxes, group, query, group * LANES + lane < n_blocks)
                for block_rank in range(LANES):
                    box = _select_box(boxes, block_rank, worst)
                    if box < 0:
                        break
                    block = int32(group * LANES + box)
                    distance = _get_distance(blocks, block, query)
                    if warp.get_ballot(distance <= top_k.get_distance(worst)):
                        slot = block * LANES + lane
                        is_valid = (ids[slot] < size) & (labels[slot] != label)
                        entry = top_k.pack_entry(distance, ids[slot]) if is_valid else top_k.EMPTY
                        worst = top_k.insert(buffers, start, k, entry, worst)

    return run
