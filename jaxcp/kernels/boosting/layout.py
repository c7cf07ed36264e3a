"""The packed form of boosted trees.

The thresholds of all trees divide each feature into bins, and a split sends some of those bins to
the right. This one test covers every library's comparison, missing values and categories, and a
value's bin can be computed in the precision that the library uses.
"""

from typing import TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float32, Float64, Int32, UInt32

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

FEATURE, LOW, HIGH, FIRST, MIDDLE, STOP = range(6)
"""The columns of `PackedEnsemble.splits`.

A row goes right if `LOW <= bin < HIGH` for its bin of the used feature `FEATURE`. If `LOW > HIGH`,
the split tests membership in category set `LOW - HIGH - 1` instead, and `HIGH` is the bin count.
With a tree's leaves indexed from the left, the left child has the leaves `FIRST:MIDDLE`, and the
right child has `MIDDLE:STOP`.
"""

TREES_PER_PASS = 4  # trees whose leaf values are added to a row's sum in one pass

BinIndices: TypeAlias = Int32[Array, "rows used"]
Sums: TypeAlias = Float32[Array, "rows sums"]


class BinEdges(Module):
    """The bins of the features that the trees use, indexed consecutively across features."""

    features: Int32[Tensor, " used"]
    """The column index of each used feature."""
    starts: Int32[Tensor, " used_and_one"]
    """Each feature's first bin. Its last bin holds NaN, and the previous one ends at infinity."""
    edge_bits: UInt32[Tensor, "bins 2"]
    """Each bin's upper edge as the two halves of a float64, which JAX would otherwise round."""
    edge_keys: UInt32[Tensor, " bins"]
    """The order key of the largest float32 in each bin."""

    @property
    def edges(self) -> Float64[np.ndarray, " bins"]:
        return np.asarray(self.edge_bits).view(np.float64)[:, 0]


class PackedEnsemble(Module):
    """Trees in groups of equal size. Each group sums to separate outputs."""

    splits: Int32[Tensor, "splits 6"]
    """The splits of each tree in preorder, followed by padding."""
    tree_starts: Int32[Tensor, " trees_and_one"]
    """Tree `t` has the splits from `tree_starts[t]`, and the leaves from `tree_starts[t] + t`."""
    leaf_values: Float32[Tensor, "width leaves"]
    boundaries: Int32[Tensor, " boundaries"]
    """A bin is in a category set if an odd number of the set's sorted boundaries are <= it."""
    set_starts: Int32[Tensor, " sets_and_one"]
    """The index of each category set's first boundary. The padding consists of empty sets."""
    n_bins: Int32[Tensor, ""]
    groups: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    """An upper bound on the length of a path from a root to a leaf."""

    @property
    def n_trees(self) -> int:
        return self.tree_starts.shape[0] - 1

    @property
    def n_sums(self) -> int:
        return self.groups * self.leaf_values.shape[0]
