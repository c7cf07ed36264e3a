"""Order statistics without sorting: quantiles over a row's leaves, and k-th smallest values."""

from jaxcp.kernels.order_statistics.contents import LeafContents
from jaxcp.kernels.order_statistics.reference import (
    bisect,
    find_last_key,
    find_leaf_quantiles,
    key_to_float,
    select_kth_smallest,
)

__all__ = [
    "LeafContents",
    "bisect",
    "find_last_key",
    "find_leaf_quantiles",
    "key_to_float",
    "select_kth_smallest",
]
