"""Test martingales (Vovk, Nouretdinov and Gammerman 2003): bets against exchangeability.

Under exchangeability, each row's rank among all earlier rows is uniform and independent of the
earlier ranks. The probability that any betting strategy ever multiplies its capital by c is then at
most 1 / c (Ville's inequality).

Each possible change point and each type of change has a separate stake. The stakes decay only
polynomially in the row index, so a long period without drift delays a later alarm by few rows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import scipy.special
from jaxtyping import Float, Int

from jaxcp.data.arrays import RowFloats, RowIndices
from jaxcp.runtime.cpu import compile_kernel

INITIAL_STAKE = 0.25  # on a change before the first row, as when deploying to another population
STAKE_DECAY_ROW_COUNT = 100  # the other stakes begin to decay after about this many rows
BIN_COUNT = 128  # of the p-values, from which the intervals of the interval bets are built
INTERVAL_WIDTHS = 2, 4, 8, 16, 32  # in bins; the narrowest fits within a label of 3% of the rows
# Alternatives for the odds of a p-value within an interval, as multiples of the uniform odds.
ODDS_RATIOS = 0.02, 0.5, 2.5
MAX_CAPITAL = 1e280  # prevents overflow; capping a martingale only makes it conservative

Bet: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""Maps ranks, transformed to standard normal values, to the log of a payoff with mean 1."""


def _make_location_bet(shift: float) -> Bet:
    return lambda normals: shift * normals - shift**2 / 2


def _make_scale_bet(factor: float) -> Bet:
    return lambda normals: normals**2 * (1 - factor**-2) / 2 - np.log(factor)


# Smaller errors are harmless, so score bets cover only location shifts and scale increases.
CLASS_SCORE_BETS = [*map(_make_location_bet, (0.25, 0.5, 1.0, 2.0))]
SIGNED_SCORE_BETS = [*map(_make_location_bet, (-1.0, -0.35, 0.35, 1.0))]
SIGNED_SCORE_BETS += map(_make_scale_bet, (1.3, 2.0))
FEATURE_BETS = [*SIGNED_SCORE_BETS, _make_scale_bet(0.6)]


def compute_sequential_p_values(
    reference: Float[np.ndarray, " reference"], values: RowFloats, generator: np.random.Generator
) -> RowFloats:
    """Each value's rank, scaled to (0, 1), among `reference` and the earlier values.

    Ties are broken at random, and NaN is the largest value. Each value joins the pool, because
    ranks in a fixed pool would be dependent.
    """
    pool = np.concatenate([reference, values])
    tie_breaks, smoothing = generator.random((len(pool), 2)).T
    below = _count_smaller_predecessors(np.lexsort((tie_breaks, pool)))
    return ((below + smoothing) / np.arange(1, len(pool) + 1))[len(reference) :]


def compute_log_capital(p_values: RowFloats, bets: Sequence[Bet]) -> RowFloats:
    """The log of the martingale after each row, from an initial capital of 1."""
    normals = scipy.special.ndtri(p_values.clip(1e-15, 1 - 1e-15))
    unstaked = _compute_unstaked_capital(len(p_values))
    log_stakes = np.log(-np.diff(unstaked, prepend=1) / len(bets))
    total = np.log(unstaked)
    for bet in bets:
        payoffs = bet(normals)
        growth = payoffs.cumsum()
        # The stake of row k has grown by the payoffs from k on.
        total = np.logaddexp(total, growth + np.logaddexp.accumulate(log_stakes - growth + payoffs))
    return total


def compute_interval_log_capital(p_values: RowFloats) -> RowFloats:
    """As `compute_log_capital`, for bets that one interval of the p-values lost or gained mass.

    A label occupies one interval, so these bets detect changes that are not monotone in the rank.
    """
    bins = np.minimum(p_values * BIN_COUNT, BIN_COUNT - 1).astype(np.int64)
    unstaked = _compute_unstaked_capital(len(p_values))
    payoffs, priors = make_interval_bets()
    staked = _accumulate_capital(bins, -np.diff(unstaked, prepend=1), payoffs, priors)
    return np.log(unstaked + staked)


@functools.cache
def make_interval_bets() -> tuple[Float[np.ndarray, "bins bets"], Float[np.ndarray, " bets"]]:
    """Each bet's payoff in each bin, whose mean is 1, and its fraction of every stake."""
    bins, payoffs, priors = np.arange(BIN_COUNT), [], []
    for width in INTERVAL_WIDTHS:
        starts = range(0, BIN_COUNT - width + 1, width // 2)
        for start, odds_ratio in itertools.product(starts, ODDS_RATIOS):
            density = np.where((start <= bins) & (bins < start + width), odds_ratio, 1)
            payoffs.append(density / density.mean())
            priors.append(1 / len(starts))
    return np.column_stack(payoffs), np.array(priors) / sum(priors)


@functools.partial(compile_kernel, fastmath={"reassoc", "nnan", "nsz"})
def _accumulate_capital(
    bins: RowIndices,
    stakes: RowFloats,
    payoffs: Float[np.ndarray, "bins bets"],
    priors: Float[np.ndarray, " bets"],
) -> RowFloats:
    """The capital of all the bets after each row."""
    capitals, totals = np.zeros(len(priors)), np.empty(len(bins))
    for row in range(len(bins)):
        row_payoffs, stake, total = payoffs[bins[row]], stakes[row], 0.0
        for bet in range(len(priors)):
            capital = (capitals[bet] + stake * priors[bet]) * row_payoffs[bet]
            capitals[bet] = min(capital, MAX_CAPITAL)
            total += capitals[bet]
        totals[row] = total
    return totals


def _compute_unstaked_capital(row_count: int) -> RowFloats:
    return (1 - INITIAL_STAKE) / np.sqrt(1 + np.arange(row_count) / STAKE_DECAY_ROW_COUNT)


def _count_smaller_predecessors(order: Int[np.ndarray, " pool"]) -> Int[np.ndarray, " pool"]:
    """Count the earlier values that are smaller than each value. `order` is their argsort.

    Any two indices first differ in one bit, which is set in the later one. So each bit counts the
    pairs that it separates, within the runs of indices that agree in the higher bits.
    """
    counts, slots = np.zeros(len(order), int), np.arange(len(order))
    for bit in reversed(range(len(order).bit_length())):
        is_later = (order >> bit) & 1
        run_start = slots >> (bit + 1) << (bit + 1)
        earlier_counts = np.cumsum(1 - is_later) - (1 - is_later)
        earlier_counts -= earlier_counts[run_start]
        counts[order] += is_later * earlier_counts
        # Each run is halved, and both halves stay sorted.
        order = order[np.argsort(order >> bit, kind="stable")]
    return counts
