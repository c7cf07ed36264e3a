"""Hashes rows, to detect duplicates, and training rows in calibration data without storing them."""

import dataclasses
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse
import scipy.special
from jaxtyping import Int, Shaped, UInt32, UInt64

from jaxcp.data.frames import Series, Table, convert_to_pandas, is_frame, take_rows

VALUES_PER_CHUNK = 2**20
FALSE_ALARM_RATE = 1e-6  # the probability that one leakage test rejects held-out rows
MAX_OVERLAP_RATE = 0.02  # this overlap costs at most 0.2 points of coverage at 90%

# Below either limit, duplicates cost a class under half a point of coverage at 90%.
MIN_DUPLICATE_COUNT = 10
MIN_DUPLICATE_RATE = 0.02
MIN_UNIQUE_ROW_COUNT = 20  # with fewer distinct rows, any feature can appear continuous
LOW_REPEAT_RATE = 0.1  # below this repeat rate, a feature or a class counts as unique
ROW_SAMPLE_SIZE = 500
FEATURE_SAMPLE_SIZE = 1000

RowHashes: TypeAlias = UInt64[np.ndarray, " rows"]
RepeatCounts: TypeAlias = Int[np.ndarray, " distinct"]


def hash_rows(X: Table, y: Shaped[np.ndarray, " rows"]) -> UInt64[np.ndarray, " rows"]:
    """Hash each row with its target. Dense, sparse and frame inputs give equal hashes.

    Model files store these hashes, so the function must never change.
    """
    column_count = int(np.prod(X.shape[1:]))
    multipliers = _make_multipliers(1 + column_count)
    hashes = _hash_array(y).astype(np.uint64) * multipliers[0]
    dense_chunk_size = max(1, VALUES_PER_CHUNK // max(column_count, 1))
    chunk_size = len(y) if scipy.sparse.issparse(X) else dense_chunk_size
    for start in range(0, len(y), chunk_size):
        chunk = slice(start, start + chunk_size)
        hashes[chunk] += hash_entries(take_rows(X, chunk)).astype(np.uint64) @ multipliers[1:]
    return hashes


def hash_entries(X: Table) -> Table:
    """Hash each entry of `X` to a uint32. Zero hashes to 0, so a sparse matrix stays sparse."""
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array((_hash_array(X.data), X.indices, X.indptr), X.shape)
    if not is_frame(X):
        return _hash_array(X.reshape(len(X), -1))
    return np.column_stack([_hash_series(values) for _, values in convert_to_pandas(X).items()])


def _hash_series(values: Series) -> UInt32[np.ndarray, " rows"]:
    if values.dtype.kind in "biuf":
        return _hash_array(values.to_numpy(float, na_value=np.nan))
    if values.dtype.kind in "mM":
        return _hash_array(values.to_numpy(f"{values.dtype.kind}8[us]"))
    return _hash_array(values.to_numpy(object, na_value=None))


def _hash_array(values: Shaped[np.ndarray, " *shape"]) -> UInt32[np.ndarray, " *shape"]:
    if values.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            numbers = values.astype(np.float32) + np.float32(0)  # adding 0 turns -0.0 into 0.0
        return np.where(np.isnan(numbers), np.float32(np.nan), numbers).view(np.uint32)
    import pandas as pd

    if values.dtype.kind in "mM":
        cells = values.astype(f"{values.dtype.kind}8[us]").ravel()
    else:
        cells = np.array([str(value) for value in values.flat], object)
    return pd.util.hash_array(cells).astype(np.uint32).reshape(values.shape)


def _make_multipliers(column_count: int) -> UInt64[np.ndarray, " columns"]:
    """Odd pseudorandom numbers from the SplitMix64 generator (Steele, Lea and Flood 2014)."""
    state = np.arange(1, column_count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (state ^ (state >> np.uint64(31))) | np.uint64(1)


@dataclasses.dataclass(frozen=True)
class TrainingRowHashes:
    hashes: UInt32[np.ndarray, " seen"]
    """The upper 32 bits of each row's hash, sorted. They do not reveal the row's values."""

    @classmethod
    def from_hashes(cls, hashes: RowHashes) -> Self:
        return cls(np.sort((hashes >> np.uint64(32)).astype(np.uint32)))

    def overlaps_with(self, hashes: RowHashes) -> bool:
        """Whether `hashes` repeat training rows more often than held-out rows would."""
        if not len(self.hashes):
            return False
        pooled = np.concatenate([self.hashes, self.from_hashes(hashes).hashes])
        unique_hashes, codes = np.unique(pooled, return_inverse=True)
        train_counts = np.bincount(codes[: len(self.hashes)], minlength=len(unique_hashes))
        new_counts = np.bincount(codes[len(self.hashes) :], minlength=len(unique_hashes))
        counts = train_counts, new_counts
        return _has_excess_cross_pairs(*counts) or _is_improbable_subset(*counts)


def _has_excess_cross_pairs(train_counts: RepeatCounts, new_counts: RepeatCounts) -> bool:
    """Test the rows that occur exactly twice. Without leakage, each copy's sample is random."""
    is_pair = train_counts + new_counts == 2
    new_pairs, cross_pairs, train_pairs = np.bincount(train_counts[is_pair], minlength=3)
    ratio = new_counts.sum() / train_counts.sum()
    # Pairs within one sample estimate the repeat rate, even if the other was deduplicated.
    expected = 2 * max(train_pairs * ratio, new_pairs / ratio)
    if cross_pairs <= max(2 * expected, MAX_OVERLAP_RATE * new_counts.sum()):
        return False
    p_value = scipy.special.bdtrc(cross_pairs - 1, int(is_pair.sum()), 2 * ratio / (1 + ratio) ** 2)
    return bool(p_value < FALSE_ALARM_RATE)


def _is_improbable_subset(train_counts: RepeatCounts, new_counts: RepeatCounts) -> bool:
    """Test whether the new rows are a subset of the training rows, counting multiplicity."""
    if (new_counts > train_counts).any():
        return False
    # Good-Turing estimate: unseen rows occur at the rate of the training singletons.
    expected_unseen = new_counts.sum() * np.count_nonzero(train_counts == 1) / train_counts.sum()
    expected_counts = train_counts * new_counts.sum() / train_counts.sum()
    count_probabilities = scipy.special.pdtr(train_counts, expected_counts)
    return bool(np.log(count_probabilities).sum() - expected_unseen < np.log(FALSE_ALARM_RATE))


def has_duplicate_rows(X: Table, hashes: RowHashes, classes: Int[np.ndarray, " rows"]) -> bool:
    """Whether `X` has enough exact duplicates to affect coverage, beyond what chance explains.

    Duplicates, from oversampling or a join, predict one another perfectly, which makes calibration
    scores too small. Repeats due to low-cardinality features are harmless, because test rows repeat
    at the same rate.
    """
    _, first_rows, counts = np.unique(hashes, return_index=True, return_counts=True)
    class_counts = np.bincount(classes)
    unique_counts = np.bincount(classes[first_rows], minlength=len(class_counts))
    min_counts = np.maximum(MIN_DUPLICATE_COUNT, MIN_DUPLICATE_RATE * class_counts)
    is_affected = class_counts - unique_counts >= min_counts
    if not is_affected.any() or len(first_rows) < MIN_UNIQUE_ROW_COUNT:
        return False

    # Oversampling repeats most rows of one class and leaves those of the largest class unique.
    repeated_counts = np.bincount(classes[first_rows], counts > 1, len(class_counts))
    repeat_rates = repeated_counts / np.maximum(unique_counts, 1)
    majority_rate = repeat_rates[unique_counts.argmax()]
    if (repeat_rates[is_affected] > 0.5).any() and majority_rate < LOW_REPEAT_RATE:
        return True
    return count_continuous_features(take_rows(X, np.sort(first_rows[:ROW_SAMPLE_SIZE]))) >= 2


def count_continuous_features(distinct_rows: Table) -> int:
    """Count the features that differ in nearly all rows. A single one may be a table's key."""
    keys = hash_entries(distinct_rows)[:, :FEATURE_SAMPLE_SIZE]
    keys = np.sort(keys.toarray() if scipy.sparse.issparse(keys) else keys, axis=0)
    return int(((keys[1:] == keys[:-1]).mean(axis=0) < LOW_REPEAT_RATE).sum())
