"""Conformal ranks in exact arithmetic. Floating point is off by one even at a level of 0.9."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Int
from scipy.stats import binom

from jaxcp.runtime.arrays import Tensor, get_namespace

Confidence: TypeAlias = float | np.number | Sequence[float] | Tensor
"""One confidence level or several, as passed by the user."""
Level: TypeAlias = Any
"""One fraction as passed by the user. `parse_level` validates it."""
Levels: TypeAlias = tuple[Fraction, ...]

MAX_SCORE_COUNT = 200_000_000  # `compute_ceil_products` needs 10 times this to fit in int32


def parse_levels(levels: object, name: str = "confidence") -> Levels:
    """Validate levels in (0, 1), and convert each to the fraction of its shortest decimal form."""
    if isinstance(levels, jax.core.Tracer):
        raise TypeError(f"{name} sets a rank and cannot be traced. Make it a static argument.")
    values = np.atleast_1d(np.asarray(levels))
    is_numeric = values.ndim == 1 and values.size and values.dtype.kind in "fiu"
    if not is_numeric or not ((values > 0) & (values < 1)).all():
        raise ValueError(
            f"{name} must lie strictly between 0 and 1, but is {levels!r}. "
            "Pass a fraction such as 0.9, or a list of them."
        )
    return tuple(Fraction(str(value)) for value in values)


def parse_level(level: Level, name: str) -> Fraction:
    """As `parse_levels`, for exactly one level."""
    if not isinstance(level, float | np.floating | jax.Array) or np.ndim(level):
        raise ValueError(f"{name} is {level!r}. Pass one fraction strictly between 0 and 1.")
    return parse_levels(level, name)[0]


def compute_conformal_rank(score_count: int, confidence: Fraction) -> int:
    """The 1-based rank of the threshold. `score_count + 1` means an infinite threshold."""
    return math.ceil((score_count + 1) * confidence)


def compute_min_score_count(confidence: Fraction) -> int:
    """The minimum number of scores that gives a finite threshold."""
    return math.ceil(confidence / (1 - confidence))


def compute_assured_ranks(
    counts: Int[np.ndarray, " categories"], confidence: float, failure_probability: float
) -> Int[np.ndarray, " categories"]:
    """Each category's 1-based threshold rank for training-conditional coverage (Vovk 2012).

    `failure_probability` is one minus the assurance. The k-th score undercovers only if k scores
    fall below the true quantile, and their number is binomial. A rank of `count + 1` means an
    infinite threshold.

    Example:
        >>> compute_assured_ranks(np.array([500, 20]), confidence=0.9, failure_probability=0.05)
        array([462,  21])
    """
    return binom.isf(failure_probability, counts, confidence).astype(np.int64) + 1


def compute_min_assured_count(confidence: float, failure_probability: float) -> int:
    """The number of consecutive successes that shows a success rate of at least `confidence`."""
    return math.ceil(math.log(failure_probability) / math.log(confidence))


def compute_ceil_products(
    totals: Int[Tensor, " categories"], levels: Levels
) -> Int[Tensor, "levels categories"]:
    """`ceil(level * total)` by long multiplication, which is exact in int32 and traceable."""
    xp = get_namespace(totals)
    carry = xp.zeros((len(levels), len(totals)), totals.dtype)
    for digits in _compute_decimal_digits(levels)[::-1]:
        carry = (digits[:, None] * totals[None] + carry + 9) // 10
    return carry


@functools.lru_cache(256)
def _compute_decimal_digits(levels: Levels) -> Int[np.ndarray, "digits levels"]:
    digits = []
    while any(levels):
        digits.append([math.floor(10 * level) for level in levels])
        levels = tuple(10 * level % 1 for level in levels)
    return np.array(digits, np.int32)
