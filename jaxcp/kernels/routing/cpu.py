"""The CPU kernel of tree routing.

Trees are the outer loop, so one tree stays in cache while blocks of rows pass through it. A large
batch is first sorted by its leaves in one tree. The rows of a block are then similar and share most
of their path in the other trees too, which is evaluated with vector instructions. Below that, the
lanes advance individually without branches, which keeps many loads in flight.

Rows are converted to order keys and stored by column, or by row if there are few rows or far more
features than trees. Indices are unsigned because numba checks signed ones for wraparound.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32, Int64, UInt32
from numpy import float32, uint32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.routing.nodes import NAN_KEY, Trees, Word, compute_step, to_order_key
from jaxcp.kernels.simd import WIDTH
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.cpu import call_cpu_kernel, compile_inline, compile_kernel, get_read_only_view
from jaxcp.runtime.threads import get_thread_count, run_parallel_over_rows

LANES = 512  # more keep more loads in flight, and fewer share more of their paths
STRIDE = LANES + 16  # columns a power of two apart would compete for the same cache sets
MIN_SWEEP_LANES = LANES // 8  # at one node; with fewer, single steps are cheaper
NODES_PER_ROW = 16  # estimated reads per tree, in cache lines that no other row reads
CACHED_NODES = 2**17  # per tree
MAX_SCALAR_OUTPUTS = 3  # up to this count, a scalar loop beats a mostly empty vector
MIN_TASK_PAIRS = 2**13  # (tree, row) pairs; fewer do not justify waking a thread
TASK_ROWS = 2**15  # with TASK_KEYS, trades the reuse of a tree against keys that stay in cache
TASK_KEYS = 2**16
MIN_TASK_ROWS = 128  # for any feature count
MAX_FEATURES_PER_TREE = 8  # with more, transposing the keys costs more than it saves
MIN_ROWS_TO_SORT = 4 * LANES  # with fewer blocks, the rows of a block remain dissimilar
MIN_TREES_TO_SORT = 8  # and at least one per feature, since sorting reads the rows again

HostRows: TypeAlias = Float32[np.ndarray, "rows features"]
Nodes: TypeAlias = UInt32[np.ndarray, "nodes 2"]
Roots: TypeAlias = UInt32[np.ndarray, " trees"]
Words: TypeAlias = UInt32[np.ndarray, " words"]
"""Node `i` has its threshold at `2 * i`, and its link after that."""
Keys: TypeAlias = UInt32[np.ndarray, " keys"]
"""By column if `starts` is None. Otherwise by row, with a lane's row at `starts[lane]`."""
Lanes: TypeAlias = UInt32[np.ndarray, " lanes"]
Order: TypeAlias = Int64[np.ndarray, " rows"]
"""The indices of the rows to route, in processing order."""


class _Workspace(NamedTuple):
    """Scratch arrays for one block."""

    node: Lanes
    """The current node of the lane in each slot."""
    lane: Lanes
    """The lane in each slot."""
    leaf: Lanes
    value: Float32[np.ndarray, " lanes"]
    queue: Lanes
    """The nodes to sweep."""
    counts: Lanes
    """The number of lanes at each node of `queue`."""


class _Sums(NamedTuple):
    """A single output is summed as offsets from the first tree's value; several, in `totals`."""

    origin: Float32[np.ndarray, " rows"]
    shift: Float32[np.ndarray, " rows"]
    squares: Float32[np.ndarray, " rows"]
    totals: Float32[np.ndarray, "rows width"]


_NO_LEAVES = np.empty((2, 4), np.int32)[:, ::2]
_NO_VALUES = get_read_only_view(np.empty((0, 0), float32))
_NO_MOMENTS = np.empty((0, 0), float32), np.empty(0, float32)


def find_leaves(trees: Trees, X: Float32[Array, "rows features"]) -> Int32[Array, "trees rows"]:
    """Each task sorts its rows separately, or threads would write to the same cache lines."""

    def kernel(nodes: np.ndarray, roots: np.ndarray, X: np.ndarray, leaves: np.ndarray) -> None:
        nodes, roots, X = map(get_read_only_view, (nodes, roots, X))
        order = _order_rows(nodes, roots, X, threads=1)
        _route_rows(nodes, roots, _NO_VALUES, X, order, leaves, *_NO_MOMENTS)

    output = jax.ShapeDtypeStruct((trees.n_trees, len(X)), np.int32)
    shared, task_rows = jax.tree.leaves(trees), _get_task_rows(trees)
    return call_cpu_kernel(kernel, shared, [X], [output], task_rows=task_rows, output_axis=1)[0]


def compute_moments(
    trees: Trees, values: Float32[Array, "leaves outputs"], X: Float32[Array, "rows features"]
) -> list[Array]:
    """The mean and the variance."""
    kernel = functools.partial(_fill_moments, _get_task_rows(trees), get_thread_count())
    shapes = (len(X), values.shape[1]), (len(X),)
    outputs = [jax.ShapeDtypeStruct(shape, float32) for shape in shapes]
    shared = *jax.tree.leaves(trees), values
    return call_cpu_kernel(kernel, shared, [X], outputs, task_rows=None)


def compute_means_on_host(
    trees: Trees, values: Float32[Tensor, "leaves outputs"], X: HostRows
) -> Float32[np.ndarray, "rows outputs"]:
    """The mean that `compute_moments` returns, computed outside an XLA program."""
    mean, variance = np.empty((len(X), values.shape[1]), float32), np.empty(len(X), float32)
    arrays = trees.nodes, trees.roots, values, X
    _fill_moments(_get_task_rows(trees), get_thread_count(), *arrays, mean, variance)
    return mean


def _fill_moments(
    task_rows: tuple[int, int],
    threads: int,
    nodes: UInt32[Tensor, "nodes 2"],
    roots: UInt32[Tensor, " trees"],
    values: Float32[Tensor, "leaves outputs"],
    X: HostRows,
    *moments: np.ndarray,
) -> None:
    """Rows are sorted first, so that a task reads only part of each tree."""
    nodes, roots, values, X = map(get_read_only_view, (nodes, roots, values, X))
    order = _order_rows(nodes, roots, X, threads)

    def run_task(row_slice: slice) -> None:
        _route_rows(nodes, roots, values, X, order[row_slice], _NO_LEAVES, *moments)

    run_parallel_over_rows(run_task, len(X), task_rows, threads)


def _get_task_rows(trees: Trees) -> tuple[int, int]:
    # Small trees are fastest if the keys stay in cache. Loading a large tree needs many rows.
    amortizing_keys = 32 * len(trees.nodes) // trees.n_trees
    max_rows = max(TASK_KEYS, amortizing_keys) // trees.n_features
    return -(-MIN_TASK_PAIRS // trees.n_trees), min(TASK_ROWS, max(MIN_TASK_ROWS, max_rows))


def _order_rows(nodes: Nodes, roots: Roots, X: HostRows, threads: int) -> Order:
    """Sort by leaf index in the first tree, which is left to right for a depth-first tree."""
    identity = np.arange(len(X))
    if len(X) < MIN_ROWS_TO_SORT or len(roots) < max(MIN_TREES_TO_SORT, X.shape[1]):
        return identity
    leaves = np.empty((1, len(X)), np.int32)

    def run_task(row_slice: slice) -> None:
        _route_rows(nodes, roots[:1], _NO_VALUES, X, identity[row_slice], leaves, *_NO_MOMENTS)

    run_parallel_over_rows(run_task, len(X), (MIN_TASK_PAIRS, TASK_ROWS), threads)
    ranks = leaves[0] - leaves.min()
    excess_bits = max(int(ranks.max()).bit_length() - 16, 0)
    # NumPy uses radix sort for 16-bit keys.
    return np.argsort((ranks >> excess_bits).astype(np.uint16), kind="stable")


def _route_rows(
    nodes: Nodes,
    roots: Roots,
    values: Float32[np.ndarray, "_leaves _outputs"],
    X: HostRows,
    order: Order,
    *outputs: np.ndarray,
) -> None:
    """numba compiles a specialization for each argument that is None, without its code."""
    rows, features = len(order), X.shape[1]
    bits = features.bit_length()
    nan_bit: Word | None = uint64(1 << bits)
    if 2 * rows <= LANES or features > MAX_FEATURES_PER_TREE * len(roots):
        keys, block_size = _make_row_keys(X.view(uint32), order), LANES * (features + 1)
        starts = np.arange(LANES, dtype=uint32) % rows * (features + 1)
    else:
        keys, block_size = _make_column_keys(X.view(uint32), order), STRIDE * (features + 1)
        starts = None
    nan_bit = nan_bit if keys.max() == NAN_KEY else None
    layout = block_size, uint64(bits), nan_bit, starts
    _route(nodes.reshape(-1), roots, values, keys, order, *layout, *outputs)


@compile_kernel
def _make_row_keys(X: UInt32[np.ndarray, "rows features"], order: Order) -> Keys:
    rows, features = len(order), X.shape[1]
    keys = np.empty((rows, features + 1), uint32)
    for row in range(uint64(rows)):
        source = uint64(order[row])
        keys[row, 0] = 0
        for feature in range(uint64(features)):
            keys[row, feature + uint64(1)] = to_order_key(X[source, feature])
    return keys.reshape(-1)


@compile_kernel
def _make_column_keys(X: UInt32[np.ndarray, "rows features"], order: Order) -> Keys:
    """The keys are grouped into blocks of `LANES` rows."""
    rows, features = len(order), X.shape[1]
    keys = np.zeros((-(-rows // LANES), features + 1, STRIDE), uint32)
    for block in range(len(keys)):
        sources = order[block * LANES : (block + 1) * LANES]
        for lane in range(uint64(len(sources))):
            row = uint64(sources[lane])
            for feature in range(uint64(features)):
                keys[block, feature + uint64(1), lane] = X[row, feature]
        for column in keys[block, 1:]:
            for lane in range(uint64(len(sources))):
                column[lane] = to_order_key(column[lane])
    return keys.reshape(-1)


@compile_kernel
def _route(
    nodes: Words,
    roots: Roots,
    values: Float32[np.ndarray, "leaves outputs"],
    keys: Keys,
    order: Order,
    block_size: int,
    bits: Word,
    nan_bit: Word | None,
    starts: Lanes | None,
    leaves: Int32[np.ndarray, "trees rows"],
    mean: Float32[np.ndarray, "rows outputs"],
    variance: Float32[np.ndarray, " rows"],
) -> None:
    """Fill `mean` and `variance` if there are `values`, and otherwise `leaves`."""
    trees, rows, outputs = len(roots), len(order), values.shape[1]
    width = outputs if outputs <= MAX_SCALAR_OUTPUTS else -(-outputs // WIDTH) * WIDTH
    lanes, moments = np.empty((6, LANES), uint32), np.zeros((3, rows), float32)
    work = _Workspace(lanes[0], lanes[1], lanes[2], lanes[3].view(float32), lanes[4], lanes[5])
    sums = _Sums(moments[0], moments[1], moments[2], np.zeros((rows, width), float32))
    _route_trees(
        nodes, roots, values, keys, order, block_size, bits, nan_bit, starts, work, sums, leaves
    )
    for row in range(rows if outputs else 0):
        source, shift = order[row], sums.shift[row] / float32(trees)
        variance[source] = max(sums.squares[row] / float32(trees) - shift**2, float32(0))
        for output in range(outputs):
            mean[source, output] = sums.totals[row, output] / float32(trees)
        if outputs == 1:
            mean[source, 0] = sums.origin[row] + shift


@compile_inline
def _route_trees(
    nodes: Words,
    roots: Roots,
    values: Float32[np.ndarray, "leaves outputs"],
    keys: Keys,
    order: Order,
    block_size: int,
    bits: Word,
    nan_bit: Word | None,
    starts: Lanes | None,
    work: _Workspace,
    sums: _Sums,
    leaves: Int32[np.ndarray, "trees rows"],
) -> None:
    trees, rows, outputs = len(roots), len(order), values.shape[1]
    blocks = -(-rows // LANES)
    # If the rows do not fill the lanes, several trees are routed at once.
    group_size = max(1, LANES // rows)
    # A tree is fetched whole if the rows read most of it. Otherwise each lane fetches its nodes.
    fetches_trees = roots[-1] - roots[0] < min(NODES_PER_ROW * rows, CACHED_NODES) * trees
    for first in range(0, trees, group_size):
        group = min(group_size, trees - first)
        for index in range(blocks):
            start, block = index * LANES, keys[index * block_size :]
            n_lanes = min(LANES, rows - start)
            for tree in range(group):
                work.node[tree * n_lanes : (tree + 1) * n_lanes] = roots[first + tree]
            if starts is None:
                _sweep_top_nodes(nodes, bits, nan_bit, block, n_lanes, work)
            if starts is None and first + 2 < trees and fetches_trees:
                _prefetch_part(nodes, roots[first + 1], roots[first + 2], index, blocks)
            _descend(nodes, bits, nan_bit, block, starts, group * n_lanes, not fetches_trees, work)
            for tree in range(first, first + group):
                leaf_ids = work.leaf[(tree - first) * n_lanes :][:n_lanes]
                if outputs == 1:
                    _add_one_output(values, leaf_ids, tree, sums, start, work.value)
                elif outputs:
                    _add_outputs(values, leaf_ids, sums.totals[start:])
                else:
                    sources = order[start:]
                    for row in range(uint64(n_lanes)):
                        leaves[tree, uint64(sources[row])] = leaf_ids[row]


@compile_inline
def _prefetch_part(nodes: Words, start: int, stop: int, part: int, parts: int) -> None:
    """Fetch one part of the next tree, in cache lines of 16 words."""
    size = 2 * (stop - start) // parts
    for word in range(2 * start + part * size, 2 * start + (part + 1) * size, 16):
        simd.prefetch(nodes, word)


@compile_inline
def _sweep_top_nodes(
    nodes: Words, bits: Word, nan_bit: Word | None, block: Keys, n_lanes: int, work: _Workspace
) -> None:
    """From the root down, evaluate each node that has many lanes by comparing its whole column."""
    node, queue, counts = work.node, work.queue, work.counts
    one, shift = uint64(1), bits + uint64(1)
    queue[0], counts[0] = node[0], n_lanes
    done, queued = uint64(0), uint64(_is_split(nodes, node[0]))
    while done < queued < uint64(LANES - 1):
        index = queue[done]
        threshold, link = nodes[uint64(2) * index], nodes[uint64(2) * index + one]
        column = (link & ((one << bits) - one)) * uint64(STRIDE)
        jump, total = uint32(link >> shift), uint32(0)
        for lane in range(uint64(n_lanes)):
            delta = uint32(compute_step(threshold, link, block[column + lane], shift, nan_bit))
            # A conditional would compile to a masked store, which is slow on many AMD processors.
            delta = uint32(delta * uint32(node[lane] == index))
            node[lane] += delta
            total = uint32(total + delta)
        left, went_right = uint32(index + jump), uint32(total - jump * counts[done])
        went_left = uint32(counts[done] - went_right)
        for child, lane_count in ((left, went_left), (uint32(left + one), went_right)):
            queue[queued], counts[queued] = child, lane_count
            queued += uint64((lane_count >= MIN_SWEEP_LANES) & _is_split(nodes, child))
        done += one


@compile_inline
def _is_split(nodes: Words, index: Word) -> bool:
    return nodes[uint64(2) * index + uint64(1)] != 0


@compile_inline
def _advance(
    nodes: Words,
    bits: Word,
    nan_bit: Word | None,
    block: Keys,
    starts: Lanes | None,
    index: Word,
    lane: Word,
) -> Word:
    """The node that a lane steps to from node `index`."""
    threshold, link = nodes[uint64(2) * index], nodes[uint64(2) * index + uint64(1)]
    column = link & ((uint64(1) << bits) - uint64(1))
    offset = column * uint64(STRIDE) + lane if starts is None else starts[lane] + column
    return uint64(index + compute_step(threshold, link, block[offset], bits + uint64(1), nan_bit))


@compile_inline
def _descend(
    nodes: Words,
    bits: Word,
    nan_bit: Word | None,
    block: Keys,
    starts: Lanes | None,
    n_lanes: int,
    fetches_nodes: bool,
    work: _Workspace,
) -> None:
    """Route every lane from its node to its leaf. Finished lanes are removed from the slots."""
    node, lane, leaf = work.node, work.lane, work.leaf
    active = uint64(n_lanes)
    for slot in range(active):
        lane[slot] = slot
    while active:
        # Two steps in one loop would wait for each other's loads.
        for slot in range(active):
            index, lane_id = uint64(node[slot]), uint64(lane[slot])
            node[slot] = child = _advance(nodes, bits, nan_bit, block, starts, index, lane_id)
            if fetches_nodes:
                simd.prefetch(nodes, uint64(2) * child)
        n_active = uint64(0)
        for slot in range(active):
            index, lane_id = uint64(node[slot]), uint64(lane[slot])
            leaf_index, is_split = nodes[uint64(2) * index], _is_split(nodes, index)
            child = _advance(nodes, bits, nan_bit, block, starts, index, lane_id)
            leaf[lane_id], node[n_active], lane[n_active] = leaf_index, child, lane_id
            n_active += uint64(is_split)
            if fetches_nodes:
                simd.prefetch(nodes, uint64(2) * child)
        active = n_active


@compile_inline
def _add_one_output(
    values: Float32[np.ndarray, "leaves 1"],
    leaf_ids: Lanes,
    tree: int,
    sums: _Sums,
    start: int,
    scratch: Float32[np.ndarray, " lanes"],
) -> None:
    """Add one tree's values. They are gathered first, so that the addition is vectorized."""
    origin, shift, squares = sums.origin[start:], sums.shift[start:], sums.squares[start:]
    for row in range(uint64(len(leaf_ids))):
        scratch[row] = values[leaf_ids[row], 0]
    if tree == 0:
        for row in range(uint64(len(leaf_ids))):
            origin[row] = scratch[row]
    for row in range(uint64(len(leaf_ids))):
        deviation = scratch[row] - origin[row]
        shift[row] += deviation
        squares[row] += deviation * deviation


@compile_inline
def _add_outputs(
    values: Float32[np.ndarray, "leaves outputs"],
    leaf_ids: Lanes,
    totals: Float32[np.ndarray, "rows width"],
) -> None:
    """`totals` is padded to whole vectors if there are over `MAX_SCALAR_OUTPUTS` outputs."""
    rows, outputs, width = uint64(len(leaf_ids)), uint64(values.shape[1]), uint64(totals.shape[1])
    if outputs <= MAX_SCALAR_OUTPUTS:
        for output in range(outputs):
            for row in range(rows):
                totals[row, output] += values[leaf_ids[row], output]
        return
    for start in range(uint64(0), outputs, uint64(WIDTH)):
        mask = uint32((uint64(1) << min(outputs - start, uint64(WIDTH))) - uint64(1))
        for row in range(rows):
            total = simd.load(totals, row * width + start)
            total = simd.add_masked(total, values, leaf_ids[row] * outputs + start, mask)
            simd.store(totals, row * width + start, total)
