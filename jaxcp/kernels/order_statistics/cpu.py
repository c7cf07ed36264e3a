"""The CPU kernels of the order statistics."""

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32
from numpy import float32, int32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.order_statistics.contents import LeafContents
from jaxcp.kernels.selection import partition
from jaxcp.runtime.cpu import call_cpu_kernel, compile_kernel

TASK_ROWS = 16, 1024  # fewer rows do not justify a thread; more unbalance the threads
BUCKET_BITS = 6  # ranks are summed in buckets of 64, so that a search skips most of them
PREFETCH_DISTANCE = 8  # leaves; more hide longer latencies, but risk eviction before use
STRIDE_EXPONENT = 0.35  # a sparser sample is faster to search, but gives a wider bracket


def find_leaf_quantiles(
    contents: LeafContents, levels: Float32[Array, " levels"], leaves: Int32[Array, "rows trees"]
) -> Int32[Array, "rows levels"]:
    # For None, numba compiles a specialization without the weights.
    no_cdf = [None] if contents.leaf_cdf is None else []

    def kernel(n_ranks: np.ndarray, *arrays: np.ndarray) -> None:
        _fill_quantiles(int(n_ranks), *no_cdf, *arrays)

    output = jax.ShapeDtypeStruct((len(leaves), len(levels)), int32)
    fields = contents.n_ranks, contents.leaf_cdf, contents.ranks, contents.starts
    shared = *jax.tree.leaves(fields), levels
    return call_cpu_kernel(kernel, shared, [leaves], [output], task_rows=TASK_ROWS)[0]


def select_kth_smallest(
    values: Float32[Array, "rows values"], k: Int32[Array, "rows levels"]
) -> Float32[Array, "rows levels"]:
    output = jax.ShapeDtypeStruct(k.shape, float32)
    return call_cpu_kernel(_fill_kth_smallest, [], [values, k], [output], task_rows=TASK_ROWS)[0]


@compile_kernel
def _fill_quantiles(
    n_ranks: int,
    leaf_cdf: Float32[np.ndarray, " draws"] | None,
    ranks: Int32[np.ndarray, " draws"],
    starts: Int32[np.ndarray, " leaves_and_one"],
    levels: Float32[np.ndarray, " levels"],
    leaves: Int32[np.ndarray, "rows trees"],
    result: Int32[np.ndarray, "rows levels"],
) -> None:
    """Accumulate the leaves' weights in a histogram of ranks, and search it for each level."""
    buckets = np.zeros((n_ranks >> BUCKET_BITS) + 1)
    weights = np.zeros(len(buckets) << BUCKET_BITS)
    trees, empty_leaf = leaves.shape[1], uint64(len(starts) - 2)
    first, last = np.empty(trees, np.uint32), np.empty(trees, np.uint32)
    for row in range(len(leaves)):
        used = 0
        for tree in range(trees):
            leaf = min(uint64(leaves[row, tree]), empty_leaf)
            first[tree], last[tree] = starts[leaf], starts[leaf + uint64(1)]
        for tree in range(trees):
            simd.prefetch(ranks, first[min(tree + PREFETCH_DISTANCE, trees - 1)])
            weight, cumulative = 1 / (last[tree] - first[tree]), 0.0
            for slot in range(first[tree], last[tree]):
                if leaf_cdf is not None:
                    weight = leaf_cdf[slot] - cumulative
                    cumulative = leaf_cdf[slot]
                member = uint64(ranks[slot])
                weights[member] += weight
                buckets[member >> uint64(BUCKET_BITS)] += weight
            used += last[tree] > first[tree] if leaf_cdf is None else cumulative > 0
        totals = np.cumsum(buckets)
        for level in range(len(levels)):
            target = np.float64(levels[level]) * used
            bucket = min(int(np.searchsorted(totals, target)), len(buckets) - 1)
            rank, total = bucket << BUCKET_BITS, totals[bucket] - buckets[bucket]
            while rank < n_ranks - 1 and total + weights[rank] < target:
                total += weights[rank]
                rank += 1
            result[row, level] = rank
        for bucket in range(len(buckets)):
            if buckets[bucket]:
                buckets[bucket] = 0
                weights[bucket << BUCKET_BITS : (bucket + 1) << BUCKET_BITS] = 0


@compile_kernel
def _fill_kth_smallest(
    values: Float32[np.ndarray, "rows values"],
    k: Int32[np.ndarray, "rows levels"],
    result: Float32[np.ndarray, "rows levels"],
) -> None:
    """Bracket the result with a sample, and select among the few values inside the bracket."""
    length = values.shape[1]
    stride = max(1, int(length**STRIDE_EXPONENT))
    inside = np.empty(length + 1, float32)
    for row in range(len(values)):
        vector = values[row]
        sample = vector[::stride].copy()
        for level in range(k.shape[1]):
            rank = k[row, level] - 1
            if rank >= length:
                result[row, level] = np.inf
                continue
            position = rank // stride
            # Three standard deviations of the result's position in the sample.
            margin = 2 + int(3 * np.sqrt(position * (1 - position / len(sample))))
            low, high = _select(sample, position - margin), _select(sample, position + margin)
            below, n_inside = _copy_between(vector, low, high, inside)
            if not below <= rank < below + n_inside:
                below, n_inside = _copy_between(vector, float32(-np.inf), float32(np.inf), inside)
            result[row, level] = _select(inside[:n_inside], rank - below)


@compile_kernel
def _select(values: Float32[np.ndarray, " values"], rank: int) -> float32:
    """The value of 0-based `rank`; -inf if `rank` is negative, and inf if it is too large."""
    if not 0 <= rank < len(values):
        return float32(np.sign(rank + 0.5) * np.inf)
    partition(values, None, rank)
    return values[rank:].min()


@compile_kernel
def _copy_between(
    vector: Float32[np.ndarray, " values"],
    low: float32,
    high: float32,
    inside: Float32[np.ndarray, " values+1"],
) -> tuple[int32, int]:
    """Copy the values in `[low, high]`. Return the count below `low` and the count copied."""
    n_inside, simd_end = 0, len(vector) - len(vector) % simd.WIDTH
    for start in range(0, simd_end, simd.WIDTH):
        part = simd.load(vector, start)
        between = simd.compare_le(simd.splat(low), part) & simd.compare_le(part, simd.splat(high))
        n_inside += simd.compress_store(inside, n_inside, part, between)
    for slot in range(simd_end, len(vector)):
        inside[n_inside] = vector[slot]
        n_inside += low <= vector[slot] <= high
    below = int32(0)
    for slot in range(uint64(len(vector))):
        below = int32(below + (vector[slot] < low))
    return below, n_inside
