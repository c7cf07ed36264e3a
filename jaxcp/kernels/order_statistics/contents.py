"""The training rows in each leaf of a forest, identified by the rank of their target."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float32, Int32

from jaxcp.runtime.arrays import Tensor, pad_rows, round_up_size
from jaxcp.runtime.cpu import compile_kernel
from jaxcp.runtime.pytrees import Module

MAX_DRAWS = 2**31 - 1
MAX_PADDING = 2**16  # never read, so they cost only memory

# The pure-JAX search of a leaf takes a step for each bit of `max_leaf_size`. A bound that most
# forests satisfy costs one or two extra steps, and lets those forests reuse one program.
LEAF_SIZE_FACTOR = 4
MIN_LEAF_BOUND = 15


class UnpaddedContents(NamedTuple):
    """The arguments of `LeafContents.from_ranks`."""

    ranks: Int32[np.ndarray, " draws"]
    starts: Int32[np.ndarray, " leaves_and_one"]
    n_ranks: int
    weights: Float32[np.ndarray, " n_ranks"] | None


class LeafContents(Module):
    """Leaf `i` holds `ranks[starts[i]:starts[i + 1]]`. Every array ends in padding."""

    ranks: Int32[Tensor, " draws"]
    """Below `n_ranks`, sorted within each leaf, and repeated once per bootstrap draw."""
    starts: Int32[Tensor, " leaves_and_one"]
    """Leaves from `n_leaves` on are empty. There is at least one empty leaf."""
    weights: Float32[Tensor, " ranks"] | None
    """The weight of one draw of each row, or None for equal weights."""
    leaf_cdf: Float32[Tensor, " draws"] | None
    """The fraction of its leaf's weight up to and including each draw; None without weights."""
    n_leaves: Int32[Tensor, ""]
    n_ranks: Int32[Tensor, ""]
    max_rank: int = eqx.field(static=True)
    """An upper bound on the ranks, rounded so that similar forests reuse a program."""
    max_leaf_size: int = eqx.field(static=True)
    """An upper bound on the draws in one leaf, rounded likewise."""

    @classmethod
    def from_ranks(
        cls, ranks: np.ndarray, starts: np.ndarray, n_ranks: int, weights: np.ndarray | None = None
    ) -> "LeafContents":
        """Validate and pad the arrays, in NumPy.

        They may come from a file and the CPU kernel checks no bounds, so bad ones raise ValueError.
        """
        _check_ranks(ranks, starts, n_ranks)
        n_leaves, n_draws = len(starts) - 1, len(ranks)
        ranks = _pad_array(ranks.astype(np.int32, copy=False))
        starts = _pad_array(np.append(starts, n_draws).astype(np.int32), n_draws)
        fractions = None
        if weights is not None:
            weights = _pad_array(_validate_weights(weights, n_ranks))
            fractions = _compute_leaf_cdf(ranks, starts, weights)
        leaf_bound = max(MIN_LEAF_BOUND, LEAF_SIZE_FACTOR * len(ranks) // len(starts))
        return cls(
            ranks,
            starts,
            weights,
            fractions,
            n_leaves=np.asarray(n_leaves, np.int32),
            n_ranks=np.asarray(n_ranks, np.int32),
            max_rank=_fill_bits(n_ranks - 1),
            max_leaf_size=_fill_bits(max(leaf_bound, np.diff(starts).max())),
        )

    @property
    def empty_leaf(self) -> int:
        """The leaf index to use for a tree that is excluded for a row."""
        return len(self.starts) - 2

    def remove_padding(self) -> UnpaddedContents:
        """The arguments from which `from_ranks` rebuilds this object."""
        n_ranks = int(self.n_ranks)
        starts = np.asarray(self.starts)[: int(self.n_leaves) + 1]
        ranks = np.asarray(self.ranks)[: starts[-1]]
        weights = None if self.weights is None else np.asarray(self.weights)[:n_ranks]
        return UnpaddedContents(ranks, starts, n_ranks, weights)


def _check_ranks(ranks: np.ndarray, starts: np.ndarray, n_ranks: int) -> None:
    if not all(a.ndim == 1 and a.size and a.dtype.kind in "iu" for a in (ranks, starts)):
        raise ValueError("ranks and starts must be non-empty 1-D integer arrays")
    spans_ranks = starts[0] == 0 and starts[-1] == len(ranks) <= MAX_DRAWS
    if not spans_ranks or (starts[1:] < starts[:-1]).any():
        raise ValueError("starts must be non-decreasing from 0 to len(ranks)")
    is_count = isinstance(n_ranks, int | np.integer) and n_ranks <= MAX_DRAWS
    if not is_count or ranks.min() < 0 or ranks.max() >= n_ranks:
        raise ValueError("ranks refers to a row that does not exist")
    decreases = np.r_[False, ranks[1:] < ranks[:-1], False]
    decreases[starts] = False
    if decreases.any():
        raise ValueError("ranks is not sorted within each leaf")


def _validate_weights(weights: np.ndarray, n_ranks: int) -> Float32[np.ndarray, " n_ranks"]:
    if weights.shape != (n_ranks,) or weights.dtype.kind not in "iuf":
        raise ValueError("weights must have one number for each rank")
    if not ((weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
        raise ValueError("a weight is negative or not finite")
    return weights.astype(np.float32)


def _pad_array(array: np.ndarray, fill: int = 0) -> np.ndarray:
    return pad_rows(array, round_up_size(len(array), MAX_PADDING), fill)


def _fill_bits(value: int | np.integer) -> int:
    """The largest integer with the bit length of `value`."""
    return 2 ** int(value).bit_length() - 1


@compile_kernel
def _compute_leaf_cdf(
    ranks: Int32[np.ndarray, " draws"],
    starts: Int32[np.ndarray, " leaves_and_one"],
    weights: Float32[np.ndarray, " ranks"],
) -> Float32[np.ndarray, " draws"]:
    """Ends at 1 in each leaf. It stays 0 in a leaf of zero weight, which counts as empty."""
    fractions = np.zeros(len(ranks), np.float32)
    for leaf in range(len(starts) - 1):
        total = cumulative = 0.0
        for slot in range(starts[leaf], starts[leaf + 1]):
            total += weights[ranks[slot]]
        for slot in range(starts[leaf], starts[leaf + 1]):
            cumulative += weights[ranks[slot]]
            fractions[slot] = cumulative / total if total else 0
    return fractions
