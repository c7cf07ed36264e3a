"""Reductions and sorting over the 32 lanes of a warp, each of which holds one key.

All lanes must call these functions together.
"""

from numba import cuda

from jaxcp.kernels.cuda.ptx import register_device_function

LANES = 32
LANE_BITS = 5
ALL_LANES = 0xFFFFFFFF


@register_device_function
def get_lane() -> int:
    return cuda.threadIdx.x & (LANES - 1)


@register_device_function
def read_lane(key: int, lane: int) -> int:
    return cuda.shfl_sync(ALL_LANES, key, lane)


@register_device_function
def read_previous_lane(key: int) -> int:
    """Lane 0 receives its `key` unchanged."""
    return cuda.shfl_up_sync(ALL_LANES, key, 1)


@register_device_function
def get_ballot(condition: bool) -> int:
    """A mask with a bit for each lane, set where `condition` holds."""
    return cuda.ballot_sync(ALL_LANES, condition)


@register_device_function
def reduce_add(value: float) -> float:
    for bit in range(LANE_BITS):
        value += cuda.shfl_xor_sync(ALL_LANES, value, 1 << bit)
    return value


@register_device_function
def sort_descending(key: int) -> int:
    """A bitonic sort: runs of doubling length, in alternating directions."""
    for bits in range(1, LANE_BITS + 1):
        key = sort_bitonic(key, bits, get_lane() & (1 << bits) != 0)
    return key


@register_device_function
def sort_bitonic(key: int, bits: int, ascending: bool) -> int:
    """Sort each run of `2**bits` lanes, whose keys rise and then fall or the reverse."""
    for bit in range(bits - 1, -1, -1):
        other = cuda.shfl_xor_sync(ALL_LANES, key, 1 << bit)
        keeps_smaller = (get_lane() & (1 << bit) == 0) == ascending
        key = other if (other < key) == keeps_smaller else key
    return key
