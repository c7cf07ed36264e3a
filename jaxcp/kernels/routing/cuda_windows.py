"""The CUDA kernel for large batches, if a tree fits in a multiprocessor's shared memory.

A block keeps a few thousand rows in shared memory, with a window of one or more trees. While the
rows are routed through one window, the next is prefetched into registers.

In a window, a node is a threshold and a link. From its lowest bit up, the link holds a bit that
sends NaN left, the left child's 1-based index in the window, and the feature. A leaf has link 0,
and its index or value instead of a threshold.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, UInt32, UInt64
from numba import cuda, types
from numpy import float32, int32, int64, uint32, uint64

from jaxcp.kernels.cuda.launch import DeviceProperties, GridShape, launch_kernel
from jaxcp.kernels.cuda.ptx import Kernel, register_device_function
from jaxcp.kernels.cuda.warp import LANES
from jaxcp.kernels.routing.nodes import LeafValues, PartSums, RowOrder, Rows, Trees, to_order_keys

THREADS = 1024
MAX_THREAD_ROWS = 4  # several rows hide each other's memory latency
MIN_COPIES, MAX_COPIES = 4, 12  # prefetched nodes per thread; more would spill registers
MAX_NODES_PER_ROW = 3  # with fewer rows in a block, copying a tree costs more than it saves
MIN_BLOCK_WINDOWS = 2  # so that a self-test on a few trees also repeats the loop
MIN_TREE_ROW_PAIRS = 2**24

NAN_BIT, CHILD_SHIFT, KEY_SHIFT = uint32(1), uint32(3), uint32(17)
CHILD_STEP, CHILD_MASK = uint32(1 << 3), uint32(2**17 - 2**3)


class WindowPlan(NamedTuple):
    """The sizes that a kernel is compiled for."""

    features: int
    threads: int
    rows: int
    """The row count of each thread."""
    copies: int
    """The number of a window's nodes that each thread copies."""

    @classmethod
    def from_trees(cls, trees: Trees, rows: int) -> "WindowPlan | None":
        """Return None if the global-memory kernel is the better choice."""
        copies = max(MIN_COPIES, -(-trees.max_node_count // THREADS))
        if copies > MAX_COPIES or rows * trees.n_trees < MIN_TREE_ROW_PAIRS:
            return None
        for thread_rows in range(MAX_THREAD_ROWS, 0, -1):
            plan = cls(trees.n_features, THREADS, thread_rows, copies)
            if plan.shared_bytes <= DeviceProperties.from_default_device().shared_bytes:
                return plan if MAX_NODES_PER_ROW * plan.block_rows >= trees.max_node_count else None
        return None

    @property
    def block_rows(self) -> int:
        return self.rows * self.threads

    @property
    def stride(self) -> int:
        """The offset between two features' keys. A power of two would compile to more code."""
        return self.block_rows + LANES

    @property
    def window(self) -> int:
        return self.copies * self.threads

    @property
    def shared_bytes(self) -> int:
        return 4 * self.features * self.stride + 8 * self.window


def find_leaves(plan: WindowPlan, trees: Trees, X: Rows) -> Int32[Array, "trees rows"]:
    order = jnp.arange(len(X), dtype=int32)
    return _launch(plan, trees, None, X, order, shape=(trees.n_trees, len(X))).view(int32)


def sum_offsets(
    plan: WindowPlan, trees: Trees, values: LeafValues, X: Rows, order: RowOrder
) -> PartSums:
    partition = _Partition.from_plan(plan, trees, len(X))
    sums = _launch(plan, trees, values, X, order, shape=(partition.parts, len(X), 3))
    return PartSums(sums.view(float32), partition.part_size * partition.group_size)


class _Partition(NamedTuple):
    """Partitions the trees into windows of `group_size`, and those into parts of `part_size`."""

    group_size: int
    windows: int
    part_size: int
    blocks: int
    """The number of blocks that cover the rows."""

    @classmethod
    def from_plan(cls, plan: WindowPlan, trees: Trees, rows: int) -> "_Partition":
        group_size, blocks = plan.window // trees.max_node_count, -(-rows // plan.block_rows)
        windows = -(-trees.n_trees // group_size)
        part_count = max(1, DeviceProperties.from_default_device().multiprocessor_count // blocks)
        return cls(group_size, windows, max(MIN_BLOCK_WINDOWS, -(-windows // part_count)), blocks)

    @property
    def parts(self) -> int:
        return -(-self.windows // self.part_size)


def _launch(
    plan: WindowPlan,
    trees: Trees,
    values: LeafValues | None,
    X: Rows,
    order: RowOrder,
    shape: tuple[int, ...],
) -> UInt32[Array, " *shape"]:
    partition = _Partition.from_plan(plan, trees, len(X))
    window_sizes = partition.group_size, partition.windows, partition.part_size
    return launch_kernel(
        _forest_windows(plan, values is not None),
        GridShape(partition.blocks, partition.parts),
        sizes=[len(X), trees.n_trees, trees.max_node_count, *window_sizes],
        inputs=[_pack_windows(plan, partition, trees, values), to_order_keys(X), order],
        output=jax.ShapeDtypeStruct(shape, uint32),
    )


def _pack_windows(
    plan: WindowPlan, partition: _Partition, trees: Trees, values: LeafValues | None
) -> UInt32[Array, "windows window 2"]:
    """Each tree has `max_node_count` slots. No row reaches the slots after the tree's nodes."""
    slots = jnp.arange(plan.window, dtype=uint32)[None]
    first_trees = partition.group_size * jnp.arange(partition.windows, dtype=uint32)[:, None]
    roots = jnp.take(trees.roots, first_trees + slots // trees.max_node_count, mode="clip")
    nodes = jnp.take(trees.nodes, roots + slots % trees.max_node_count, axis=0, mode="clip")
    threshold, link, bits = nodes[..., 0], nodes[..., 1], trees.column_bits
    feature, nan_goes_left = (link & (1 << bits) - 1) - 1, link >> bits & 1
    child = 1 + slots + (link >> bits + 1)
    relinked = feature << KEY_SHIFT | child << CHILD_SHIFT | nan_goes_left
    leaf = threshold
    if values is not None:
        leaf = jnp.take(values[:, 0], threshold, mode="clip").view(uint32)
    words = jnp.where(link > 0, threshold + nan_goes_left, leaf), jnp.where(link > 0, relinked, 0)
    return jnp.stack(words, axis=-1)


@register_device_function
def _descend(
    current: UInt64[np.ndarray, " rows"],
    window: UInt64[np.ndarray, " nodes"],
    lane_keys: UInt32[np.ndarray, " keys"],
    stride: int,
    threads: int,
) -> None:
    """Route each of this thread's rows from its `current` node to a leaf."""
    is_active = True
    while is_active:
        children = uint32(0)
        for slot in range(len(current)):
            threshold, link = uint32(current[slot]), uint32(current[slot] >> uint64(32))
            key = lane_keys[uint64(link >> KEY_SHIFT) * uint64(stride) + uint64(slot * threads)]
            # If NaN goes left, both sides are incremented, which wraps NaN's key to zero.
            wrapped = uint32(uint64(key) + uint64(link & NAN_BIT) & uint64(2**32 - 1))
            child = uint32((link & CHILD_MASK) + (CHILD_STEP if wrapped > threshold else uint32(0)))
            if child > CHILD_STEP:
                current[slot] = window[uint64(child >> CHILD_SHIFT) - uint64(1)]
            children = uint32(children | child)
        is_active = bool(children > CHILD_STEP)


@functools.cache
def _forest_windows(plan: WindowPlan, sums: bool) -> Kernel:
    """The kernel writes each part's offset sums if `sums` is true, and otherwise the leaves."""
    features, threads, row_slots, copies = plan
    block_rows, stride, window_size = plan.block_rows, plan.stride, plan.window

    def run(
        sizes: Int32[np.ndarray, " 6"],
        windows: UInt64[np.ndarray, " windows*window"],
        keys: UInt32[np.ndarray, " rows*features"],
        order: Int32[np.ndarray, " rows"],
        output: UInt32[np.ndarray, " entries"],
    ) -> None:
        rows, trees, max_node_count = sizes[0], sizes[1], sizes[2]
        group_size, n_windows, part_size = sizes[3], sizes[4], sizes[5]
        thread = cuda.threadIdx.x
        window, staged = cuda.shared.array(0, types.uint64), cuda.shared.array(0, types.uint32)
        lane_keys = staged[2 * window_size + thread :]
        first_row = cuda.blockIdx.x * block_rows + thread
        fetched, current = cuda.local.array(copies, uint64), cuda.local.array(row_slots, uint64)
        first = cuda.local.array(row_slots, float32)
        offsets = cuda.local.array(row_slots, float32)
        squares = cuda.local.array(row_slots, float32)
        for slot in range(row_slots):
            first[slot] = offsets[slot] = squares[slot] = 0
            row = int64(order[min(first_row + slot * threads, rows - 1)])
            for feature in range(features):
                lane_keys[feature * stride + slot * threads] = keys[row * features + feature]

        start = int32(cuda.blockIdx.y * part_size)
        index, stop = start, int32(min(start + part_size, n_windows))
        _fetch_window(fetched, windows, index, threads)
        while index < stop:
            cuda.syncthreads()
            for copy in range(copies):
                window[uint32(copy * threads + thread)] = fetched[copy]
            cuda.syncthreads()
            _fetch_window(fetched, windows, min(index + 1, stop - 1), threads)
            member, tree = int32(0), int32(index * group_size)
            while member < group_size and tree < trees:
                for slot in range(row_slots):
                    current[slot] = window[uint32(member * max_node_count)]
                _descend(current, window, lane_keys, stride, threads)
                for slot in range(row_slots):
                    leaf = uint32(current[slot])
                    if sums:
                        if tree == int32(start * group_size):
                            first[slot] = leaf.view(float32)
                        offset = leaf.view(float32) - first[slot]
                        offsets[slot] += offset
                        squares[slot] += offset * offset
                    elif first_row + slot * threads < rows:
                        output[int64(tree) * rows + first_row + slot * threads] = leaf
                member, tree = int32(member + 1), int32(tree + 1)
            index = int32(index + 1)

        for slot in range(row_slots if sums else 0):
            if first_row + slot * threads < rows:
                base = 3 * (int64(cuda.blockIdx.y) * rows + order[first_row + slot * threads])
                output[base] = float32(first[slot]).view(uint32)
                output[base + 1] = float32(offsets[slot]).view(uint32)
                output[base + 2] = float32(squares[slot]).view(uint32)

    output_name = "offsets" if sums else "leaves"
    name = "_".join(["jaxcp_windowed", output_name, *map(str, plan)])
    return Kernel(name, run, threads, plan.shared_bytes)


@register_device_function
def _fetch_window(
    fetched: UInt64[np.ndarray, " copies"],
    windows: UInt64[np.ndarray, " windows*window"],
    index: int,
    threads: int,
) -> None:
    start = int64(index) * len(fetched) * threads + cuda.threadIdx.x
    for copy in range(len(fetched)):
        fetched[copy] = windows[start + copy * threads]
