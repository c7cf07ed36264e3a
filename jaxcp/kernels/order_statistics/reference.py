"""The pure-JAX reference of the order statistics, and the dispatch to the CPU kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Integer, UInt32

from jaxcp.kernels.order_statistics import cpu
from jaxcp.kernels.order_statistics.contents import LeafContents
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.sharding import mark_varying_like
from jaxcp.runtime.batching.tiles import map_tiles, wrap_rowwise
from jaxcp.runtime.compilation.platforms import dispatch_by_platform
from jaxcp.runtime.dispatch import dispatch

LEVEL_TOLERANCE = 2e-6  # so that a rounded float32 sum of weights still reaches its level
MIN_LEAF_SIZE_TO_BISECT = 256  # the CPU's histogram reads every draw, and bisection a few

# An accelerator reads all values from memory at each step, so it tests several bounds per step.
ACCELERATOR_STEP_BITS = 3
# up to here, an accelerator tests 255 keys faster than it launches a kernel
MAX_BYTEWISE_ROWS = 2**12
FUSED_STEPS = 4  # all 32 would take several times as long to compile

# Keys are unsigned integers in the order of the floats that they stand for.
SIGN_BIT = 0x80000000
KEY_OF_MINUS_INFINITY = 0x007FFFFF
KEY_OF_INFINITY = 0xFF800000


def find_leaf_quantiles(
    contents: LeafContents, leaves: Int[Tensor, "rows trees"], levels: Float[Tensor, " levels"]
) -> Int[Array, "rows levels"]:
    """The lowest rank at which the mean of the leaves' CDFs reaches each level.

    Empty leaves are excluded from the mean.
    """
    small_leaves = len(contents.ranks) < MIN_LEAF_SIZE_TO_BISECT * len(contents.starts)
    on_cpu = cpu.find_leaf_quantiles if small_leaves else None

    def dispatch_rows(shared: tuple, leaves: Int[Array, "rows trees"]) -> Int[Array, "rows levels"]:
        return dispatch(*shared, leaves, reference=_bisect_ranks, cpu=on_cpu, cuda=None)

    lowered_levels = jnp.maximum(levels - LEVEL_TOLERANCE, 1e-12)
    return wrap_rowwise(dispatch_rows)((contents, lowered_levels), leaves)


def select_kth_smallest(
    values: Float[Tensor, "rows values"], k: Int[Tensor, "rows levels"]
) -> Float[Array, "rows levels"]:
    """Each row's k-th smallest values (1-based), ignoring NaN; infinity if `k` is too large."""

    def dispatch_rows(_: None, rows: tuple) -> Float[Array, "rows levels"]:
        return dispatch(*rows, reference=_bisect_keys, cpu=cpu.select_kth_smallest, cuda=None)

    return wrap_rowwise(dispatch_rows)(None, (values, k))


def bisect(
    is_reached: Callable[[Array], Array],
    low: Integer[Tensor, " *shape"],
    high: Integer[Tensor, " *shape"],
    span: int,
    step_bits: int = 1,
) -> Integer[Array, " *shape"]:
    """The first integer from `low` for which `is_reached` is true, or else `high`.

    `span` bounds `high - low`. Each step divides the range into `2**step_bits` parts.
    """
    parts = 2**step_bits

    def narrow(_: Array | int, ends: tuple) -> tuple[Array, Array]:
        low, high = ends
        width = ((high - low) >> step_bits) + 1
        part_ends = [jnp.minimum(low + part * width - 1, high) for part in range(1, parts)]
        passed = sum((~is_reached(end)).astype(width.dtype) for end in part_ends)
        low = jnp.minimum(low + passed * width, high)
        return low, jnp.minimum(low + width - 1, high)

    steps = -(-span.bit_length() // step_bits)
    ends = mark_varying_like((low, high), (low, high, is_reached(jnp.asarray(low))))
    first, _ = lax.fori_loop(0, steps, narrow, ends)
    return jnp.asarray(first)


def find_last_key(
    predicate: Callable[[UInt32[Array, " rows"]], Bool[Array, " rows"]],
    zeros: UInt32[Array, " rows"],
) -> UInt32[Array, " rows"]:
    """Each row's largest key that satisfies `predicate`, or else 0; searched from the top bit."""

    def try_bit(step: Array | int, keys: UInt32[Array, " rows"]) -> UInt32[Array, " rows"]:
        higher = keys | (jnp.uint32(1) << jnp.uint32(31 - step))
        return jnp.where(predicate(higher), higher, keys)

    def try_byte(step: Array | int, keys: UInt32[Array, " rows"]) -> UInt32[Array, " rows"]:
        shift = jnp.uint32(24 - 8 * step)
        higher = keys[None] | jnp.arange(1, 256, dtype=jnp.uint32)[:, None] << shift
        return keys | jax.vmap(predicate)(higher).sum(axis=0, dtype=jnp.uint32) << shift

    bit_by_bit = functools.partial(lax.fori_loop, 0, 32, try_bit)
    fewer_launches = functools.partial(bit_by_bit, unroll=FUSED_STEPS)
    if isinstance(zeros.size, int) and zeros.size <= MAX_BYTEWISE_ROWS:
        fewer_launches = functools.partial(lax.fori_loop, 0, 4, try_byte, unroll=True)
    return dispatch_by_platform(zeros, cpu=bit_by_bit, default=fewer_launches)


def _bisect_ranks(
    contents: LeafContents, levels: Float[Array, " levels"], leaves: Int[Array, "rows trees"]
) -> Int[Array, "rows levels"]:
    """The reference: bisect on the rank, and for each candidate rank, within each leaf."""
    ranks, starts = jnp.asarray(contents.ranks), jnp.asarray(contents.starts)

    def search_tile(leaves: Int[Array, "rows trees"]) -> Int[Array, "rows levels"]:
        rows, trees = leaves.shape
        start = jnp.broadcast_to(starts[leaves][:, None], (rows, len(levels), trees))
        stop = jnp.broadcast_to(starts[leaves + 1][:, None], start.shape)

        def sum_cdf(slot: Int[Array, "rows levels trees"]) -> Float[Array, "rows levels"]:
            """The sum over leaves of the fraction of their weight before `slot`."""
            if contents.leaf_cdf is None:
                fractions = jnp.float32(slot - start) / jnp.float32(jnp.maximum(stop - start, 1))
            else:
                cumulative = jnp.asarray(contents.leaf_cdf)
                fractions = jnp.where(slot > start, cumulative[slot - 1], 0)
            return fractions.sum(axis=2)

        def is_reached(rank: Int[Array, "rows levels"]) -> Bool[Array, "rows levels"]:
            past = _find_first_above(ranks, start, stop, rank[..., None], contents.max_leaf_size)
            return sum_cdf(past) >= target

        target = levels[None] * sum_cdf(stop)
        first = jnp.zeros(target.shape, jnp.int32)
        return bisect(is_reached, first, first + contents.n_ranks - 1, contents.max_rank)

    return map_tiles(search_tile, leaves, row_bytes=16 * len(levels) * leaves.shape[1])


def _find_first_above(
    ranks: Int[Array, " draws"],
    start: Int[Array, "rows levels trees"],
    stop: Int[Array, "rows levels trees"],
    rank: Int[Array, "rows levels 1"],
    max_length: int,
) -> Int[Array, "rows levels trees"]:
    """The first slot from `start` whose rank is above `rank`, or else `stop`.

    The strides halve in length. Unrolled, they fuse, and `slot` stays in a GPU's registers.
    """
    steps = max_length.bit_length()

    def advance(step: Array | int, slot: Array) -> Array:
        ahead = jnp.minimum(slot + jnp.int32(1 << steps - 1 - step), stop)
        return jnp.where(ranks.at[ahead - 1].get(mode="clip") <= rank, ahead, slot)

    loop = functools.partial(lax.fori_loop, 0, steps, advance)
    return dispatch_by_platform(start, cpu=loop, default=functools.partial(loop, unroll=True))


def key_to_float(key: UInt32[Array, " *shape"]) -> Float[Array, " *shape"]:
    """The float32 for each key. Keys enumerate the floats in ascending order."""
    sign = jnp.uint32(SIGN_BIT)
    return jnp.where(key >= sign, key - sign, ~key).view(jnp.float32)


def _bisect_keys(
    values: Float[Array, "rows values"], k: Int[Array, "rows levels"]
) -> Float[Array, "rows levels"]:
    """The reference: bisect on the bits of the result."""

    def is_reached(key: UInt32[Array, "rows levels"]) -> Bool[Array, "rows levels"]:
        return (values[:, None] <= key_to_float(key)[..., None]).sum(axis=2, dtype=jnp.int32) >= k

    low = jnp.full(k.shape, KEY_OF_MINUS_INFINITY, jnp.uint32)
    high = jnp.full(k.shape, KEY_OF_INFINITY, jnp.uint32)
    search = functools.partial(bisect, is_reached, span=KEY_OF_INFINITY - KEY_OF_MINUS_INFINITY)
    in_fewer_steps = functools.partial(search, step_bits=ACCELERATOR_STEP_BITS)
    return key_to_float(dispatch_by_platform(low, high, cpu=search, default=in_fewer_steps))
