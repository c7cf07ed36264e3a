"""Finds the lowest score threshold at which the accepted rows have a bounded error rate.

This adapts learn then test (Angelopoulos, Bates, Candès, Jordan and Lei 2021). Each rank has a
binomial test of the rows down to it, and the tests run in fixed sequence until one fails. One early
error would end a single sequence, so several sequences start at ranks that depend only on the row
count, and split `failure_probability`. A sequence that reaches the next start adds its level to
that of the next sequence (Wiens 2003).

Their theorem needs thresholds that are fixed in advance, and these are order statistics. The bound
still holds if the thresholds whose error rate exceeds `max_error` are exactly those below some t.
Let N rows lie above t. To return a threshold below t, the test at rank N must pass, or the test at
a start m > N. Given N, the top N rows are independent draws from above t; given the value at rank
m + 1, the top m rows are independent draws from above that value. Both have an error rate of at
least `max_error`, so each test has its level, and for every N these levels sum to at most
`failure_probability`. If the error rate crosses `max_error` repeatedly, the bound is empirical.
"""

import itertools
import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int
from scipy.special import bdtr, rel_entr

from jaxcp.conformal.ranks import compute_min_assured_count
from jaxcp.data.arrays import RowFloats, RowIndices, RowMask

START_RATIO = 1.5  # closer starts lower each test's level; wider gaps can skip a passing range


class ErrorRateTarget(NamedTuple):
    max_error: float
    failure_probability: float
    """The probability, over calibration sets, that the error rate exceeds `max_error`."""

    @property
    def min_row_count(self) -> int:
        """Required even with no errors: the tests on both sides of a threshold must pass."""
        return compute_min_assured_count(1 - self.max_error, self.failure_probability) + 1

    def compute_start_ranks(self, row_count: int) -> Int[np.ndarray, " starts"]:
        """The 1-based start rank of each sequence. The first can pass if there are no errors."""
        start_count = 1 + int(math.log(row_count / self.min_row_count, START_RATIO))
        level = self.failure_probability / start_count
        first_rank = min(compute_min_assured_count(1 - self.max_error, level), row_count - 1)
        return np.geomspace(first_rank, row_count - 1, start_count).round().astype(int)


class ErrorCurve(NamedTuple):
    """Calibration rows in descending order of confidence score."""

    scores: RowFloats
    cumulative_errors: Int[np.ndarray, " rows"]
    """The number of errors up to and including each row."""

    @classmethod
    def from_scores(cls, scores: RowFloats, is_error: RowMask) -> Self:
        """The rows must be in random order, which breaks ties."""
        order = np.argsort(-scores, kind="stable")
        return cls(scores[order], is_error[order].cumsum())

    def compute_threshold(self, target: ErrorRateTarget) -> float:
        """The minimum accepted score. inf accepts no row, and -inf accepts every row."""
        row_count = len(self.cumulative_errors)
        if row_count < target.min_row_count:
            return np.inf
        p_values = self.compute_p_values(target.max_error)
        starts = target.compute_start_ranks(row_count)
        passed = run_fixed_sequence_tests(p_values, starts, target.failure_probability)
        cut_indices = np.flatnonzero(passed & np.append(False, passed[:-1]) & self._find_tie_ends())
        if not len(cut_indices):
            return np.inf
        return -np.inf if cut_indices[-1] == row_count - 1 else float(self.scores[cut_indices[-1]])

    def compute_p_values(self, max_error: float) -> RowFloats:
        """For each rank, the probability of at most this many errors at the rate `max_error`."""
        return bdtr(self.cumulative_errors, self._get_ranks(), max_error)

    def estimate_required_row_count(self, target: ErrorRateTarget) -> float:
        """Estimate by the Chernoff bound how many similar rows would meet `target`. May be inf."""
        row_count, ranks = len(self.cumulative_errors), self._get_ranks()
        rates = np.minimum(self.cumulative_errors / ranks, target.max_error)
        divergence = rel_entr(rates, target.max_error) + rel_entr(1 - rates, 1 - target.max_error)
        max_exponent = (ranks * divergence)[self._find_tie_ends()].max()
        if max_exponent <= 0:
            return np.inf
        start_count = len(target.compute_start_ranks(row_count))
        required_exponent = math.log(start_count / target.failure_probability)
        return row_count * max(float(required_exponent / max_exponent), START_RATIO)

    def _get_ranks(self) -> RowIndices:
        return np.arange(1, len(self.cumulative_errors) + 1)

    def _find_tie_ends(self) -> RowMask:
        return np.append(self.scores[1:] < self.scores[:-1], True)


def run_fixed_sequence_tests(
    p_values: RowFloats, starts: Int[np.ndarray, " starts"], failure_probability: float
) -> RowMask:
    """Which tests pass. The family-wise error rate is at most `failure_probability`."""
    passed, level = np.zeros(len(p_values), bool), 0.0
    for first, stop in itertools.pairwise([*(starts - 1), len(p_values)]):
        level += failure_probability / len(starts)
        passed[first:stop] = np.logical_and.accumulate(p_values[first:stop] <= level)
        if not passed[first:stop].all():
            level = 0.0
    return passed
