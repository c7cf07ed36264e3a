"""The packed form of a forest's splits, and the routing step that all implementations use.

A node is two uint32 words, `threshold` and `link`. From its lowest bit up, `link` holds the column
(the feature index plus one), a bit that sends NaN left, and the offset of the left child; the right
child follows the left. A leaf has link 0, and its leaf index instead of a threshold. Column 0 holds
the smallest key, so a step from a leaf stays at that leaf.
"""

from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, UInt32
from numba.extending import register_jitable

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

NAN_KEY = np.uint32(0xFFFFFFFF)
ZERO_KEY = np.uint32(0x80000000)
LINK_BITS = 32

Rows: TypeAlias = Float[Array, "rows features"]
RowOrder: TypeAlias = Int32[Array, " rows"]
LeafValues: TypeAlias = Float[Array, "leaves outputs"]
Word: TypeAlias = Any
"""An unsigned integer in a backend implementation, or an array of them in the reference."""


class Trees(Module):
    """The splits of all trees. Routing checks no bounds, so only `jaxcp.trees` builds these."""

    nodes: UInt32[Tensor, "nodes 2"]
    """The nodes of each tree in breadth-first order, followed by zeros as padding."""
    roots: UInt32[Tensor, " trees"]
    """The index of each tree's root in `nodes`, in increasing order."""
    n_features: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    """An upper bound on the tree depth, rounded so that similar forests reuse a program."""
    max_node_count: int = eqx.field(static=True)
    """An upper bound on a tree's node count, rounded likewise."""

    @property
    def n_trees(self) -> int:
        return self.roots.shape[0]

    @property
    def column_bits(self) -> int:
        return self.n_features.bit_length()


class PartSums(NamedTuple):
    """The partial sums of a CUDA kernel for one output, for each part of the trees."""

    sums: Float32[Tensor, "parts rows 3"]
    """The value of the part's first tree, and the sums of the offsets from it and their squares."""
    part_size: int
    """The tree count of each part but the last."""


def to_order_keys(values: Float32[Tensor, " *shape"]) -> UInt32[Tensor, " *shape"]:
    return to_order_key(values.view(np.uint32))


def to_floor_keys(thresholds: Float[np.ndarray, " *shape"]) -> UInt32[np.ndarray, " *shape"]:
    """The key of the largest float32 that is at most each threshold."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
    return to_order_keys(rounded) - (rounded > thresholds)


def keys_to_floats(keys: UInt32[np.ndarray, " *shape"]) -> Float32[np.ndarray, " *shape"]:
    """The inverse of `to_order_keys`."""
    bits = np.where(keys >= ZERO_KEY, keys - ZERO_KEY, (ZERO_KEY - keys) | ZERO_KEY)
    return bits.view(np.float32)


@register_jitable
def to_order_key(bits: Word) -> Word:
    """Map a float32's bits to an unsigned integer with the same order, with NaN as the largest.

    Floats cannot be compared directly: XLA flushes denormals to zero, and scikit-learn does not.
    """
    magnitude, negative = bits & np.uint32(0x7FFFFFFF), bits >> np.uint32(31)
    key = ZERO_KEY + magnitude - (magnitude + magnitude) * negative
    return key | NAN_KEY * (magnitude > np.uint32(0x7F800000))


@register_jitable
def compute_step(threshold: Word, link: Word, key: Word, shift: Word, nan_bit: Word | None) -> Word:
    """The offset from a node to the row's next node. `nan_bit` is None if no key is NaN."""
    if nan_bit is not None:  # If NaN goes left, adding 1 wraps its key to zero.
        increment = np.uint32(1) * ((link & nan_bit) != 0)
        key, threshold = (key + increment) & NAN_KEY, (threshold + increment) & NAN_KEY
    return (link >> shift) + np.uint32(1) * (key > threshold)
