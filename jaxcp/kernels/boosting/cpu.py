"""The CPU kernels of boosted trees.

A sweep represents a block of 1,024 rows as bit masks, so a few vector instructions evaluate a split
for all of them. Let `beyond[p]` mask the rows whose leaf index is at least `p`. Then
`beyond[MIDDLE]` is `beyond[FIRST]` for the rows that go right, and `beyond[STOP]` for the others.
Bit `b` of a row's leaf index is the parity of its bits in `beyond` at the multiples of `2 ** b`.

If features have few bins, float32 rows are compared with every edge, 32 at a time, without a bin
search. A sweep visits every split, so small batches and very large trees are traversed from the
root instead. Indices are unsigned because numba checks signed ones for wraparound.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32, Real, UInt, UInt32
from numpy import float32, int32, uint32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.boosting.layout import (
    FEATURE,
    FIRST,
    HIGH,
    LOW,
    MIDDLE,
    STOP,
    TREES_PER_PASS,
    BinEdges,
    BinIndices,
    PackedEnsemble,
    Sums,
)
from jaxcp.kernels.routing.nodes import to_order_key
from jaxcp.kernels.simd import WIDTH
from jaxcp.runtime.cpu import call_cpu_kernel, compile_inline, compile_kernel, get_read_only_view
from jaxcp.runtime.threads import get_thread_count, run_parallel_over_rows

BLOCK = 32 * WIDTH  # the bits of a vector
SEARCH_LANES = 256  # searched in lockstep, which keeps many loads in flight
MIN_TASK_VALUES = 2**14  # fewer do not justify waking a thread
TASK_ROWS = BLOCK, 2**14  # minimum and maximum
MAX_BINS_TO_COMPARE = 300  # per feature on average; with more, a binary search is faster
MAX_SWEEP_LEAVES = 2**16  # a leaf index must fit 16 bits
STEP_COST = 1.5  # of one row's traversal step, relative to one block's sweep of a split

Masks: TypeAlias = UInt32[np.ndarray, "vectors 32"]
"""Each vector has a bit for every row of a block."""
Splits: TypeAlias = Int32[np.ndarray, "splits 6"]
Indices: TypeAlias = Int32[np.ndarray, " _"]


class _EdgeKeys(NamedTuple):
    """The arrays of `BinEdges` that are needed to bin float32 rows."""

    edge_keys: UInt32[np.ndarray, " bins"]
    starts: Indices
    features: Indices


def find_bins_on_host(
    binning: BinEdges, X: Real[np.ndarray, "rows features"]
) -> Int32[np.ndarray, "rows _"]:
    """The bin index of each used feature, for float32 or float64 rows."""
    arrays = binning.edges, binning.starts, binning.features, X
    edges, starts, features, X = map(get_read_only_view, arrays)
    bins = np.empty((len(X), len(features)), int32)
    task_size = max(SEARCH_LANES, MIN_TASK_VALUES // len(features))

    def search_rows(part: slice) -> None:
        _search_bins(edges, starts, features, X[part], bins[part])

    run_parallel_over_rows(search_rows, len(X), (task_size, task_size), get_thread_count())
    return bins


def sum_leaves_for_bins(ensemble: PackedEnsemble, bins: BinIndices) -> Sums:
    return _call_kernel(_fill_from_bins, jax.tree.leaves(ensemble), bins, ensemble.n_sums)


def sum_leaves_for_rows(
    binning: BinEdges, ensemble: PackedEnsemble, X: Float32[Array, "rows features"]
) -> Sums:
    return _call_kernel(_fill_from_rows, _list_arrays(binning, ensemble), X, ensemble.n_sums)


def sum_leaves_on_host(
    binning: BinEdges, ensemble: PackedEnsemble, X: Real[np.ndarray, "rows features"]
) -> Float32[np.ndarray, "rows sums"]:
    """`sum_leaves_for_rows` for float32 or float64 rows, outside an XLA program."""
    if X.dtype == float32:
        fill, shared = _fill_from_rows, _list_arrays(binning, ensemble)
        rows = np.ascontiguousarray(X)
    else:
        fill, shared = _fill_from_bins, jax.tree.leaves(ensemble)
        rows = find_bins_on_host(binning, X)
    *shared, rows = map(get_read_only_view, (*shared, rows))
    sums = np.empty((len(X), ensemble.n_sums), float32)
    run_parallel_over_rows(
        lambda part: fill(*shared, rows[part], sums[part]), len(X), TASK_ROWS, get_thread_count()
    )
    return sums


def _list_arrays(binning: BinEdges, ensemble: PackedEnsemble) -> list:
    return [binning.edge_keys, binning.starts, binning.features, *jax.tree.leaves(ensemble)]


def _call_kernel(kernel: Callable[..., None], shared: list, rows: Array, n_sums: int) -> Sums:
    output = jax.ShapeDtypeStruct((len(rows), n_sums), float32)
    return call_cpu_kernel(kernel, shared, [rows], [output], task_rows=TASK_ROWS)[0]


def _fill_from_rows(*arrays: np.ndarray) -> None:
    """`arrays` is the result of `_list_arrays`, followed by the rows and the sums."""
    edge_keys, starts, features, *ensemble, X, sums = arrays
    binning, bits = _EdgeKeys(edge_keys, starts, features), X.view(uint32)
    if _should_sweep(ensemble, len(X)) and starts[-1] <= MAX_BINS_TO_COMPARE * len(features):
        return _run_sweep(ensemble, binning, bits, sums)
    bins = np.empty((len(X), len(features)), int32)
    columns = np.arange(len(features), dtype=int32)
    _search_bins(edge_keys, starts, columns, _compute_keys(features, bits), bins)
    _fill_from_bins(*ensemble, get_read_only_view(bins), sums)


def _fill_from_bins(*arrays: np.ndarray) -> None:
    """`arrays` is the leaves of a `PackedEnsemble`, followed by the bins and the sums."""
    *ensemble, bins, sums = arrays
    if _should_sweep(ensemble, len(bins)):
        return _run_sweep(ensemble, None, bins.view(uint32), sums)
    _traverse(*ensemble[:-1], bins, sums)


def _should_sweep(ensemble: list[np.ndarray], rows: int) -> bool:
    """Whether a sweep costs less than a traversal."""
    _, tree_starts, _, _, set_starts, n_bins = ensemble
    trees, n_splits = len(tree_starts) - 1, int(tree_starts[-1])
    steps = min(rows, BLOCK) * trees * (n_splits // trees).bit_length()
    cost = n_splits + int(n_bins) + int(set_starts[-1]) + BLOCK // 8 * trees
    return STEP_COST * steps > cost and _count_max_leaves(tree_starts) <= MAX_SWEEP_LEAVES


def _count_max_leaves(tree_starts: Indices) -> int:
    return int((tree_starts[1:] - tree_starts[:-1]).max()) + 1


def _run_sweep(
    ensemble: list[np.ndarray],
    binning: _EdgeKeys | None,
    rows: UInt32[np.ndarray, "rows _"],
    sums: Float32[np.ndarray, "rows sums"],
) -> None:
    splits, tree_starts, values, boundaries, set_starts, n_bins = ensemble
    without_padding = set_starts[: set_starts.searchsorted(set_starts[-1]) + 1]
    trees = splits, tree_starts, values, boundaries, without_padding
    max_leaves = _count_max_leaves(tree_starts)
    leaves = np.empty((TREES_PER_PASS, BLOCK), np.uint8 if max_leaves <= 2**8 else np.uint16)
    ones = np.ones(4 * WIDTH // leaves.itemsize, leaves.dtype).view(uint32)
    _sweep(*trees, binning, rows, sums, int(n_bins), max_leaves, leaves, leaves.view(uint32), ones)


@compile_kernel
def _compute_keys(
    features: Indices, bits: UInt32[np.ndarray, "rows features"]
) -> UInt32[np.ndarray, "rows used"]:
    keys = np.empty((len(bits), len(features)), uint32)
    for row in range(uint64(len(bits))):
        for used in range(uint64(len(features))):
            keys[row, used] = to_order_key(bits[row, uint64(features[used])])
    return keys


@compile_kernel
def _search_bins(
    edges: Real[np.ndarray, " bins"],
    starts: Indices,
    features: Indices,
    X: Real[np.ndarray, "rows features"],
    bins: Int32[np.ndarray, "rows used"],
) -> None:
    """A branchless binary search. NaN fails every comparison, and so ends in the last bin."""
    column, result = np.empty(SEARCH_LANES, edges.dtype), np.empty(SEARCH_LANES, uint32)
    for start in range(uint64(0), uint64(len(X)), uint64(SEARCH_LANES)):
        lanes = min(uint64(SEARCH_LANES), uint64(len(X)) - start)
        for used in range(uint64(len(features))):
            for lane in range(lanes):
                column[lane] = X[start + lane, uint64(features[used])]
                result[lane] = starts[used]
            span = uint64(starts[used + uint64(1)] - starts[used])
            while span > 1:
                half = span >> uint64(1)
                middles = edges[half - uint64(1) :]
                for lane in range(lanes):
                    result[lane] += uint32(half) * uint32(not column[lane] <= middles[result[lane]])
                span -= half
            for lane in range(lanes):
                bins[start + lane, used] = result[lane]


@compile_kernel
def _traverse(
    splits: Splits,
    tree_starts: Indices,
    values: Float32[np.ndarray, "width leaves"],
    boundaries: Indices,
    set_starts: Indices,
    bins: Int32[np.ndarray, "rows used"],
    sums: Float32[np.ndarray, "rows sums"],
) -> None:
    trees, width = len(tree_starts) - 1, len(values)
    group_size = trees * width // sums.shape[1]
    sums[:] = 0
    for tree in range(trees):
        root, output = tree_starts[tree], tree // group_size * width
        for row in range(len(bins)):
            index, first, stop = root, 0, tree_starts[tree + 1] - root + 1
            while stop - first > 1:
                split = splits[uint64(index)]
                low, high, middle = split[LOW], split[HIGH], split[MIDDLE]
                bin_index = bins[row, uint64(split[FEATURE])]
                right = (low <= bin_index) & (bin_index < high)
                if low > high:
                    for boundary in range(set_starts[low - high - 1], set_starts[low - high]):
                        right ^= boundaries[uint64(boundary)] <= bin_index
                index += middle - first if right else 1
                first, stop = (middle, stop) if right else (first, middle)
            for column in range(width):
                sums[row, output + column] += values[column, root + tree + first]


@compile_kernel
def _sweep(
    splits: Splits,
    tree_starts: Indices,
    values: Float32[np.ndarray, "width leaves"],
    boundaries: Indices,
    set_starts: Indices,
    binning: _EdgeKeys | None,
    rows: UInt32[np.ndarray, "rows _"],
    sums: Float32[np.ndarray, "rows sums"],
    n_bins: int,
    max_leaves: int,
    leaves: UInt[np.ndarray, "trees 1024"],
    leaf_words: UInt32[np.ndarray, "trees words"],
    ones: UInt32[np.ndarray, " 32"],
) -> None:
    """`rows` holds the features' bits, or their bin indices if `binning` is None.

    `leaf_words` is a view of `leaves`, and `ones` is a vector of ones in the dtype of `leaves`.
    """
    trees, width, leaf_bits = len(tree_starts) - 1, len(values), 8 * leaves.itemsize
    group_size = trees * width // sums.shape[1]
    tests = _allocate_masks(n_bins + len(set_starts))
    beyond, planes = _allocate_masks(max_leaves + 1), _allocate_masks(leaf_bits)
    totals = np.empty((sums.shape[1], BLOCK), float32)
    keys = np.zeros(BLOCK, uint32)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        if binning is None:
            _mask_bins(block, tests[: n_bins + 1])
        else:
            _mask_by_comparing(binning, block, keys, tests)
        _mask_sets(boundaries, set_starts, tests, n_bins + 1)
        totals[:] = 0
        for first in range(0, trees, TREES_PER_PASS):
            for tree in range(first, first + TREES_PER_PASS):
                nodes = splits[tree_starts[tree] : tree_starts[tree + 1]]
                _mask_leaves(nodes, tests, beyond)
                _write_leaf_indices(beyond, len(nodes), planes, ones, leaf_words[tree - first])
            for column in range(width):
                total = totals[first // group_size * width + column]
                _add_leaves(values[column], tree_starts, first, leaves, total)
        for row in range(len(block)):
            slot = row % leaf_bits * (BLOCK // leaf_bits) + row // leaf_bits
            for output in range(len(totals)):
                sums[start + row, output] = totals[output, slot]


@compile_kernel
def _allocate_masks(mask_count: int) -> Masks:
    """Aligned, since a load that straddles two cache lines costs twice as much."""
    words = np.empty((mask_count + 1) * WIDTH, uint32)
    skipped = -int(words.ctypes.data // 4) % 16
    return words[skipped : skipped + mask_count * WIDTH].reshape(mask_count, WIDTH)


@compile_inline
def _mask_bins(block: UInt32[np.ndarray, "rows used"], masks: Masks) -> None:
    """Fill `masks` so that `masks[low] ^ masks[high]` selects the rows in the bins `low:high`."""
    masks[:] = 0
    for used in range(uint64(block.shape[1])):
        for row in range(uint64(len(block))):
            masks[uint64(block[row, used]), row >> uint64(5)] |= uint64(1) << (row & uint64(31))
    parity = simd.splat(0)
    for bin_index in range(len(masks) - 1, -1, -1):
        parity = simd.xor(parity, simd.load(masks, bin_index * WIDTH))
        simd.store(masks, bin_index * WIDTH, parity)


@compile_inline
def _mask_by_comparing(
    binning: _EdgeKeys,
    block: UInt32[np.ndarray, "rows features"],
    keys: UInt32[np.ndarray, " 1024"],
    masks: Masks,
) -> None:
    """Like `_mask_bins`: a bin masks the rows below it, and each feature inverts the masks."""
    edge_keys, starts, features = binning
    inversion = uint32(0xFFFFFFFF * (len(features) % 2))  # A set's test needs no final mask.
    masks[0] = inversion
    for used in range(len(features)):
        feature, first, stop = uint64(features[used]), starts[used], starts[used + 1]
        for row in range(uint64(len(block))):
            keys[row] = block[row, feature]
        for row in range(uint64(BLOCK)):
            keys[row] = to_order_key(keys[row])
        for bin_index in range(uint64(first + 1), uint64(stop)):
            edge = edge_keys[bin_index - uint64(1)]
            for word in range(uint64(WIDTH)):
                below = simd.compare_keys_le(simd.load(keys, word * uint64(WIDTH)), edge)
                masks[bin_index, word] = below ^ inversion
        inversion = uint32(~inversion)
        masks[stop] = inversion


@compile_inline
def _mask_sets(boundaries: Indices, set_starts: Indices, masks: Masks, first: int) -> None:
    for set_index in range(len(set_starts) - 1):
        members = simd.splat(0)
        for boundary in boundaries[set_starts[set_index] : set_starts[set_index + 1]]:
            members = simd.xor(members, simd.load(masks, boundary * WIDTH))
        simd.store(masks, (first + set_index) * WIDTH, members)


@compile_inline
def _mask_leaves(splits: Splits, tests: Masks, beyond: Masks) -> None:
    beyond[0] = 0xFFFFFFFF
    simd.store(beyond, (len(splits) + 1) * WIDTH, simd.splat(0))
    for index in range(uint64(len(splits))):
        from_low = simd.load(tests, splits[index, LOW] * WIDTH)
        right = simd.xor(from_low, simd.load(tests, splits[index, HIGH] * WIDTH))
        from_first = simd.load(beyond, splits[index, FIRST] * WIDTH)
        from_stop = simd.load(beyond, splits[index, STOP] * WIDTH)
        simd.store(beyond, splits[index, MIDDLE] * WIDTH, simd.and_or(right, from_first, from_stop))


@compile_inline
def _write_leaf_indices(
    beyond: Masks,
    last_leaf: int,
    planes: Masks,
    ones: UInt32[np.ndarray, " 32"],
    words: UInt32[np.ndarray, " words"],
) -> None:
    """Write each row's leaf index. Vector `v` of `words` gets the rows at bit `v` of each lane."""
    bits = 0
    while last_leaf >> bits:
        bits += 1
    parity = simd.splat(0)
    for bit in range(bits - 1, -1, -1):
        for leaf in range(1 << bit, last_leaf + 1, 2 << bit):
            parity = simd.xor(parity, simd.load(beyond, leaf * WIDTH))
        simd.store(planes, bit * WIDTH, parity)
    lowest = simd.load(ones, 0)
    for vector in range(len(planes)):
        indices = simd.splat(0)
        for bit in range(bits - 1, -1, -1):
            plane = simd.shift_right(simd.load(planes, bit * WIDTH), vector)
            indices = simd.and_or(plane, lowest, simd.shift_left_once(indices))
        simd.store(words, vector * WIDTH, indices)


@compile_inline
def _add_leaves(
    values: Float32[np.ndarray, " leaves"],
    tree_starts: Indices,
    tree: int,
    leaves: UInt[np.ndarray, "trees 1024"],
    totals: Float32[np.ndarray, " 1024"],
) -> None:
    """Add the leaf values of `TREES_PER_PASS` trees, starting at `tree`.

    The order of addition is that of `_traverse`, so a row's sum does not depend on the batch.
    """
    first = values[tree_starts[tree] + tree :]
    second = values[tree_starts[tree + 1] + tree + 1 :]
    third = values[tree_starts[tree + 2] + tree + 2 :]
    fourth = values[tree_starts[tree + 3] + tree + 3 :]
    for slot in range(uint64(BLOCK)):
        total = totals[slot] + first[leaves[0, slot]] + second[leaves[1, slot]]
        totals[slot] = total + third[leaves[2, slot]] + fourth[leaves[3, slot]]
