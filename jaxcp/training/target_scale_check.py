"""Rejects a frozen model whose predictions are on a different scale from the targets.

Poor predictions alone do not trigger it: rescaling does not remove the errors of a weak, noisy or
shifted model, and the predictions of an extreme quantile are adjacent to the targets.
"""

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxcp.data.row_hashes import FALSE_ALARM_RATE

MIN_Z_SCORE = -float(scipy.special.ndtri(FALSE_ALARM_RATE))
MIN_SLOPE = 2.0
MIN_MAGNITUDE_RATIO = 5.0
MIN_ONE_SIDED_FRACTION = 0.8
MIN_FRACTION_ABOVE_LOGARITHM = 0.98
# In standard deviations of the log ratio: an exponential's distance from median to 0.1% quantile.
QUANTILE_MARGIN = 5.0
MAX_IMBALANCE = 0.15

PerRow = Float[np.ndarray, " rows"]


def check_target_scale(predictions: PerRow, y: PerRow) -> None:
    """Raise ValueError if `predictions` are clearly those of a transformation of `y`."""
    above_fraction = float(np.mean(y > predictions))
    below_fraction = float(np.mean(y < predictions))
    is_one_sided = max(above_fraction, below_fraction) >= MIN_ONE_SIDED_FRACTION
    # Predictions that are shrunk towards the mean of y are small too, but lie on both sides of it.
    is_deflated = is_one_sided and _is_magnified(y, predictions, predictions, may_be_quantile=True)
    is_inflated = _is_magnified(predictions, y, predictions, may_be_quantile=is_one_sided)
    is_logarithm = above_fraction > MIN_FRACTION_ABOVE_LOGARITHM and _is_logarithm(predictions, y)
    if is_deflated or is_inflated or is_logarithm:
        raise ValueError(
            "The model's predictions are on another scale than y: their 5% and 95% quantiles are "
            f"{_format_range(predictions)}, and those of y are {_format_range(y)}. If it was "
            "trained on a transformed target, such as log(y), train it inside sklearn.compose."
            "TransformedTargetRegressor and freeze that. Or pass y on the scale of the predictions."
        )


def _is_magnified(large: PerRow, small: PerRow, predictions: PerRow, may_be_quantile: bool) -> bool:
    """Whether `large` exceeds `small` by a factor, both in magnitude and in slope."""
    quarter_count = len(predictions) // 4 + 1
    order = np.argsort(predictions)
    # At one end of the predictions at least, magnitudes are far from zero, so ratios are stable.
    ends = order[:quarter_count], order[-quarter_count:]
    for rows in ends:
        rows = rows[(large[rows] != 0) & (small[rows] != 0)]
        if len(rows) < 2:
            continue
        log_ratios = np.log(np.abs(large[rows] / small[rows]))
        margin = (QUANTILE_MARGIN + 15 / len(rows) ** 0.5) if may_be_quantile else 1
        if np.median(log_ratios) > max(np.log(MIN_MAGNITUDE_RATIO), margin * log_ratios.std()):
            return _compute_trend_z_score(small, large - MIN_SLOPE * small) > MIN_Z_SCORE
    return False


def _is_logarithm(predictions: PerRow, y: PerRow) -> bool:
    """Whether an inverse logarithm centres the predictions on `y`, at both of their ends."""
    halves, exponents = np.array_split(np.argsort(predictions), 2), np.minimum(predictions, 100)
    # The errors increase with the predictions; for targets below 1, only in the upper half.
    subsets = np.arange(len(y)), halves[1]
    trends = (_compute_trend_z_score(predictions[i], (y - predictions)[i]) for i in subsets)
    if max(trends) < MIN_Z_SCORE:
        return False
    return any(
        all(abs(np.mean(y[rows] > restored[rows]) - 0.5) < MAX_IMBALANCE for rows in halves)
        for restored in (np.exp(exponents), np.expm1(exponents), 10**exponents)
    )


def _compute_trend_z_score(first: PerRow, second: PerRow) -> float:
    """Spearman's correlation in standard errors, or 0 if either argument is constant."""
    from scipy.stats import spearmanr

    if len(first) < 3 or not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return float(spearmanr(first, second).statistic * np.sqrt(len(first) - 1))


def _format_range(values: PerRow) -> str:
    lowest, highest = np.quantile(values, [0.05, 0.95])
    return f"{lowest:.4g} and {highest:.4g}"
