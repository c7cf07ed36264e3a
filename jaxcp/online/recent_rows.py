"""Keeps hashes of a stream's latest labelled rows, to detect a batch that is passed twice."""

from typing import NamedTuple, Self

import numpy as np
import scipy.special
from jaxtyping import Shaped, UInt32, UInt64

from jaxcp.data.frames import Table
from jaxcp.data.row_hashes import FALSE_ALARM_RATE, TrainingRowHashes, hash_entries, hash_rows

WINDOW_SIZE = 4096
MIN_REPEATED_FRACTION = 0.25  # a batch with fewer repeated rows is not treated as a duplicate
PART_COUNT = 4  # three groups of columns, and the label
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class BatchHashes(NamedTuple):
    rows: UInt64[np.ndarray, " rows"]
    parts: UInt32[np.ndarray, "rows parts"]

    @classmethod
    def from_rows(
        cls, X: Table, y: Shaped[np.ndarray, " rows"], part_count: int | None = None
    ) -> Self:
        keys = hash_entries(X).astype(np.uint64)
        column_count, group_count = keys.shape[1], (part_count or PART_COUNT) - 1
        multipliers = np.zeros((column_count, group_count), np.uint64)
        columns = np.arange(column_count)
        powers = np.full(column_count, HASH_MULTIPLIER).cumprod()
        multipliers[columns, columns % group_count] = powers
        groups = ((keys @ multipliers) >> np.uint64(32)).astype(np.uint32)
        return cls(hash_rows(X, y), np.column_stack([groups, hash_entries(y)]))


class RecentRows(NamedTuple):
    hashes: UInt64[np.ndarray, " recent"]
    """Oldest first."""
    repeat_count: int
    """The number of duplicates among the `row_count` training rows and accepted rows."""
    row_count: int
    part_hashes: UInt32[np.ndarray, "part_rows parts"]
    """Parts collide much more often than rows, so they estimate the rows' collision rate."""

    @classmethod
    def from_training_rows(cls, training: TrainingRowHashes) -> Self:
        """Initialize the duplicate rate from the training rows, since discrete data repeat."""
        counts = np.unique(training.hashes, return_counts=True)[1]
        # Among many rows, a few 32-bit hashes collide by chance.
        collision_count = len(training.hashes) ** 2 // 2**30
        repeats = max(int(counts[counts > 1].sum()) - collision_count, 0)
        part_hashes = np.zeros((0, PART_COUNT), np.uint32)
        return cls(np.zeros(0, np.uint64), repeats, len(training.hashes), part_hashes)

    def overlaps_with(self, batch: BatchHashes) -> bool:
        """Return whether `batch` repeats many recent rows, and more than chance explains."""
        is_known = np.isin(batch.rows, self.hashes)
        distinct_count = len(np.unique(batch.rows))
        known_count = len(np.unique(batch.rows[is_known]))
        min_known_count = MIN_REPEATED_FRACTION * min(distinct_count, len(self.hashes))
        if not known_count or known_count < min_known_count:
            return False
        # The square root overestimates the rate, which may have drifted.
        observed = (self.repeat_count / max(self.row_count, 1)) ** 0.5
        parts = np.concatenate([self.part_hashes, batch.parts[~is_known]])
        rate = min(max(observed, len(self.hashes) * _estimate_row_collision_rate(parts)), 1)
        return bool(scipy.special.bdtrc(known_count - 1, distinct_count, rate) < FALSE_ALARM_RATE)

    def add_batch(self, batch: BatchHashes) -> Self:
        new_hashes = np.setdiff1d(batch.rows, self.hashes)
        return type(self)(
            hashes=np.concatenate([self.hashes, batch.rows])[-WINDOW_SIZE:].copy(),
            repeat_count=self.repeat_count + len(batch.rows) - len(new_hashes),
            row_count=self.row_count + len(batch.rows),
            part_hashes=np.concatenate([self.part_hashes, batch.parts])[-WINDOW_SIZE:].copy(),
        )


def _estimate_row_collision_rate(parts: UInt32[np.ndarray, "rows parts"]) -> float:
    """Estimate the probability that two independent rows have equal features and equal labels."""
    *group_rates, label_rate = map(_compute_collision_rate, parts.T)
    # The product underestimates the rate of groups that depend on one another.
    joint_rate = _compute_collision_rate(parts[:, :-1].sum(axis=1, dtype=np.uint32))
    return max(float(np.prod(group_rates)), joint_rate) * label_rate


def _compute_collision_rate(hashes: UInt32[np.ndarray, " rows"]) -> float:
    counts = np.unique(hashes, return_counts=True)[1]
    return float(counts @ (counts - 1)) / max(len(hashes) * (len(hashes) - 1), 1)
