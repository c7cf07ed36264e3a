"""Estimates the bias of the residuals at recalibration, from rows that are then not scored."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxcp.conformal.calibrators.weighted import compute_effective_sample_size
from jaxcp.data.arrays import RowFloats, RowIndices

MAX_SAMPLE_FRACTION = 1 / 3
SAMPLE_GROUP_COUNT = 200  # gives a standard error of 1/14 of a standard deviation
MIN_Z_SCORE = 3.0
MIN_RELATIVE_SHIFT = 0.25  # in mean absolute deviations; this bias widens intervals by about 2%


class BiasShift(NamedTuple):
    shift: float
    is_scored: Bool[np.ndarray, " rows"]
    """The rows that were not used to estimate `shift`."""


def estimate_bias_shift(
    residuals: RowFloats, groups: RowIndices, weights: RowFloats | None
) -> BiasShift:
    """If the shift is not significant, it is 0 and all rows are scored. `groups` are indices."""
    sizes = np.bincount(groups)
    means = np.bincount(groups, residuals) / sizes
    mean_weights = np.ones(len(sizes)) if weights is None else np.bincount(groups, weights) / sizes
    candidates = np.flatnonzero(mean_weights)
    effective_size = compute_effective_sample_size(mean_weights)
    fraction = min(MAX_SAMPLE_FRACTION, SAMPLE_GROUP_COUNT / effective_size)
    sampled = np.random.default_rng(0).permutation(candidates)[: int(fraction * len(candidates))]
    shift = _estimate_shift(means[sampled], mean_weights[sampled]) if len(sampled) > 2 else 0.0
    return BiasShift(shift, ~np.isin(groups, sampled if shift else []))


def _estimate_shift(residuals: RowFloats, weights: RowFloats) -> float:
    """Both the mean and a sign test must be significant, because skew can trigger either alone."""
    ordered, trim_count = np.sort(residuals), 1 + len(residuals) // 100
    winsorized = residuals.clip(ordered[trim_count], ordered[-1 - trim_count])
    mean = np.average(winsorized, weights=weights)
    deviations = winsorized - mean
    critical_value = MIN_Z_SCORE / compute_effective_sample_size(weights) ** 0.5
    signs_agree = np.average(np.sign(residuals * mean), weights=weights) > critical_value
    is_significant = abs(mean) > critical_value * np.average(deviations**2, weights=weights) ** 0.5
    is_large = abs(mean) > MIN_RELATIVE_SHIFT * np.average(np.abs(deviations), weights=weights)
    return float(mean) if signs_agree and is_significant and is_large else 0.0
