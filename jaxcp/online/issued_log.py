"""A bounded log of the intervals or sets that were issued for rows whose labels are pending.

A label is matched to its row by a hash of the features. If the row was predicted several times,
the latest output is used. If different observations have equal features, a label matches the
oldest output that is not older than the stream's delay. Without that limit, rows that never get a
label would make the matched outputs arbitrarily old.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from jaxcp.runtime.user_warnings import warn_at_caller

MAX_ROW_COUNT = 2**18
MAX_VALUE_COUNT = 2**23  # lowers the capacity for sets of many classes
MAX_CHUNK_COUNT = 64  # chunks are merged in bulk, so that adding one row does not copy the log
KEY_SAMPLE_SIZE = 16


class IssuedRows(NamedTuple):
    keys: UInt64[np.ndarray, " rows"]
    call_indices: Int[np.ndarray, " rows"]
    outputs: Shaped[np.ndarray, "rows columns"]


class IssuedLog(NamedTuple):
    chunks: tuple[IssuedRows, ...] = ()
    """Oldest first."""
    call_count: int = 0
    evicted_count: int = 0
    """The number of rows that exceeded the capacity and may still get a label."""
    delay: int = 0
    """The age in calls of the oldest output that the first labels matched, or 0 until then."""
    key_sample: UInt64[np.ndarray, " sample"] = np.zeros(0, np.uint64)
    """The smallest keys that had a label, which are a uniform sample of the distinct keys."""
    has_recurring_keys: bool = False

    def add_call(
        self, keys: UInt64[np.ndarray, " last_rows"], outputs: Shaped[np.ndarray, "rows columns"]
    ) -> Self:
        """Log one call's `outputs`. `keys` belong to its last rows; earlier rows are evicted."""
        skipped_count = len(outputs) - len(keys)
        indices = np.full(len(keys), self.call_count, np.int64)
        log = self._replace(
            chunks=(*self.chunks, IssuedRows(keys, indices, outputs[skipped_count:].copy())),
            call_count=self.call_count + 1,
            evicted_count=self.evicted_count + skipped_count,
        )
        is_full = sum(len(chunk.keys) for chunk in log.chunks) > 2 * _compute_capacity(outputs)
        return log.merge_chunks() if is_full or len(log.chunks) > MAX_CHUNK_COUNT else log

    def merge_chunks(self) -> Self:
        """Return the log as one chunk, without the oldest rows beyond the capacity."""
        if not self.chunks:
            return self
        rows = IssuedRows(*map(np.concatenate, zip(*self.chunks, strict=True)))
        excess = max(len(rows.keys) - _compute_capacity(rows.outputs), 0)
        chunk = IssuedRows(*(array[excess:] for array in rows))
        return self._replace(chunks=(chunk,), evicted_count=self.evicted_count + excess)

    def pop_outputs(
        self, keys: UInt64[np.ndarray, " rows"]
    ) -> tuple[Self, Int[np.ndarray, " matched"], Shaped[np.ndarray, "matched columns"] | None]:
        """Return the log without these rows, the indices of the matched `keys`, and the outputs."""
        log = self.merge_chunks()._sample_keys(keys)
        if not log.chunks:
            return log, np.zeros(0, int), None
        (rows,) = log.chunks
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        nearest_keys = keys.take(keys.searchsorted(rows.keys), mode="clip")
        candidates = np.flatnonzero(nearest_keys == rows.keys)
        ages = log.call_count - rows.call_indices[candidates]
        delay = log.delay or int(ages.max(initial=0))
        candidate_keys = rows.keys[candidates]
        # The k-th label of a key matches its k-th candidate.
        sorted_keys = np.sort(candidate_keys)
        start, stop = sorted_keys.searchsorted(keys), sorted_keys.searchsorted(keys, "right")
        indices = start + np.arange(len(keys)) - keys.searchsorted(keys)
        is_matched = indices < stop
        # The oldest is removed in either case, since its key may turn out to recur.
        popped, latest = (
            candidates[np.lexsort((ranks, candidate_keys))[indices[is_matched]]]
            for ranks in (np.where(ages <= delay, -ages, ages), ages)
        )
        log = log._replace(
            chunks=(IssuedRows(*(np.delete(array, popped, axis=0) for array in rows)),),
            evicted_count=max(log.evicted_count - (len(keys) - len(popped)), 0),
            delay=delay,
        )
        return log, order[is_matched], rows.outputs[popped if log.has_recurring_keys else latest]

    def warn_if_evicted(self, unmatched_count: int) -> None:
        if unmatched_count and self.merge_chunks().evicted_count:
            warn_at_caller(
                f"Online has no logged output for {unmatched_count:,} of these rows, and uses "
                f"their current outputs. It keeps {_compute_capacity(self.chunks[0].outputs):,} "
                "unlabelled rows, and has evicted older ones. Pass their outputs as issued=."
            )

    def _sample_keys(self, keys: UInt64[np.ndarray, " rows"]) -> Self:
        distinct = np.union1d(self.key_sample, keys)
        has_repeat = len(distinct) < len(self.key_sample) + len(keys)
        return self._replace(
            key_sample=distinct[:KEY_SAMPLE_SIZE].copy(),
            has_recurring_keys=self.has_recurring_keys or has_repeat,
        )


def _compute_capacity(outputs: Shaped[np.ndarray, "rows columns"]) -> int:
    return min(MAX_ROW_COUNT, MAX_VALUE_COUNT // outputs.shape[1])
