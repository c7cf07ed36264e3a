"""Warnings for categories that have too few calibration rows for a requested guarantee."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool

from jaxcp.conformal.calibrators.base import NO_POOL, SampleSizes
from jaxcp.conformal.ranks import compute_min_assured_count
from jaxcp.data.labels import format_item_list
from jaxcp.runtime.user_warnings import warn_at_caller

CategoryNameGetter: TypeAlias = Callable[[], Sequence[str | None]]
"""Returns each category's name, or None for a category that the requirement does not apply to."""

# Callers filter these warnings by the word "unbounded".
UNBOUNDED_MESSAGE = "Those outputs are unbounded."
POOLED_MESSAGE = (
    "To avoid unbounded outputs, the small categories are pooled: the confidence holds for them "
    "together, not within each."
)
NO_GUARANTEE_MESSAGE = (
    "To avoid unbounded outputs, they borrow the scores of larger categories, and their coverage "
    "is not guaranteed."
)
OUT_OF_SUPPORT_WARNING = (
    "Some outputs are unbounded, because one target alone is negative, beyond a cap or not an "
    "integer. It counts as a miss, and there are too few rows to allow one at this confidence. "
    "Correct it or lower the confidence. For the first two, limits=(-np.inf, np.inf) helps too."
)


class SampleSizeRequirement(NamedTuple):
    """The minimum sample size of each category for a guarantee, with the text of its warning."""

    goal: str
    min_count: Fraction | int
    """In rows or groups. A group that spans categories counts fractionally in each."""
    outcome: str
    """What is returned if the requirement is not met."""
    hint: str


def warn_if_too_few_rows(
    sizes: SampleSizes, get_names: CategoryNameGetter, requirement: SampleSizeRequirement
) -> None:
    is_too_small = _is_too_small(sizes.counts, requirement.min_count)
    if not is_too_small.any():
        return
    descriptions = [
        f"{name or 'the model'} has {sizes.counts[category]:.6g}"
        for category, name in enumerate(get_names())
        if is_too_small[category] and name is not None
    ]
    if descriptions:
        warn_at_caller(
            f"{requirement.goal} needs {math.ceil(requirement.min_count)} calibration "
            f"{sizes.unit}, but {format_item_list(descriptions)}. {requirement.outcome} "
            f"Calibrate on more {sizes.unit} or {requirement.hint}."
        )


def warn_if_unbounded(
    sizes: SampleSizes | None,
    get_names: CategoryNameGetter,
    confidence: Fraction,
    assurance: Fraction | None = None,
) -> None:
    """Warn about categories that have too few scores for a finite threshold."""
    if sizes is None:
        return
    goal = f"Confidence {float(confidence)}"
    min_count: Fraction | int = confidence / (1 - confidence)
    if assurance is not None:
        goal += f" with assurance {float(assurance)}"
        failure_probability = sizes.compute_failure_probability(assurance)
        min_count = compute_min_assured_count(float(confidence), failure_probability)
    if _has_too_many_out_of_support(sizes, confidence):
        warn_at_caller(OUT_OF_SUPPORT_WARNING)
    if not _is_too_small(sizes.counts, min_count).any():
        return
    outcomes = {UNBOUNDED_MESSAGE: np.ones(len(sizes.counts), bool)}
    if assurance is None and sizes.pools is not None:
        outcomes = _classify_pooled_categories(sizes.counts, sizes.pools, min_count)
    for outcome, is_affected in outcomes.items():
        counts = np.where(is_affected, sizes.counts, np.inf)
        requirement = SampleSizeRequirement(goal, min_count, outcome, "lower the confidence")
        warn_if_too_few_rows(sizes._replace(counts=counts), get_names, requirement)


def has_enough_scores(sizes: SampleSizes, confidence: Fraction) -> bool:
    """Whether `warn_if_unbounded` would not warn, given no assurance."""
    is_too_small = _is_too_small(sizes.counts, confidence / (1 - confidence)).any()
    return not (is_too_small or _has_too_many_out_of_support(sizes, confidence))


def _has_too_many_out_of_support(sizes: SampleSizes, confidence: Fraction) -> bool:
    misses = sizes.out_of_support_counts
    allowed_misses = (sizes.counts + 1) * float(1 - confidence)
    return bool(np.any((misses > 0) & (allowed_misses < 1 + misses)))


def _classify_pooled_categories(
    counts: np.ndarray, pools: np.ndarray, min_count: Fraction | int
) -> dict[str, Bool[np.ndarray, " categories"]]:
    def has_enough(pooled_counts: np.ndarray) -> np.ndarray:
        totals = np.bincount(pools - NO_POOL, pooled_counts)[pools - NO_POOL]
        return ~_is_too_small(totals, min_count) & (pools != NO_POOL)

    is_guaranteed = has_enough(counts * _is_too_small(counts - 1, min_count))
    is_bounded = has_enough(counts)
    return {
        POOLED_MESSAGE: is_guaranteed,
        NO_GUARANTEE_MESSAGE: is_bounded & ~is_guaranteed,
        UNBOUNDED_MESSAGE: ~is_bounded,
    }


def _is_too_small(counts: np.ndarray, min_count: Fraction | int) -> Bool[np.ndarray, " categories"]:
    return counts < float(min_count) * (1 - 1e-12)
