"""Calibrates a classifier's probabilities across its classes, so that its rows can be ranked.

Class weights and resampling shift each class's log odds, after which the highest probability does
not indicate the most reliable label. Platt scaling with a shared slope and an intercept for each
class corrects that. Only the order matters here, so the result is one offset for each class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit, logit
from scipy.stats import rankdata

from jaxcp.conformal.calibration_outputs import LabeledOutputs
from jaxcp.data.arrays import ClassValues, RowFloats, RowIndices

FIT_FRACTION = 0.2  # of the calibration rows; the risk test then runs on the others
MAX_FIT_ROW_COUNT = 2048
SMOOTHING = 1e-3  # keeps the log odds of a unanimous vote finite
PRIOR_VARIANCE = 4.0  # of the slope, and of each intercept around the intercepts' mean
MIN_SLOPE = 0.05
MIN_Z_SCORE = 3.0  # of the gain in ranking, below which the probabilities are used unchanged


class OffsetFit(NamedTuple):
    offsets: Float[np.ndarray, " classes"]
    test_rows: list[LabeledOutputs]
    """Each category's rows that were not used to fit `offsets`."""


def fit_class_offsets(categories: Sequence[LabeledOutputs]) -> OffsetFit | None:
    """None unless the offsets rank the test rows significantly better than the model does.

    Each category's rows must be in random order.
    """
    row_count = sum(len(rows.targets) for rows in categories)
    fraction = min(FIT_FRACTION, MAX_FIT_ROW_COUNT / row_count)
    splits = [(rows, int(fraction * len(rows.targets))) for rows in categories]
    fit_rows = [rows.take(slice(stop)) for rows, stop in splits]
    test_rows = [rows.take(slice(start, None)) for rows, start in splits]
    offsets = _fit_offsets(*_concatenate_rows(fit_rows))

    probabilities, classes = _concatenate_rows(test_rows)
    scores = compute_class_scores(probabilities, offsets)
    gains = _compute_rank_losses(probabilities, classes) - _compute_rank_losses(scores, classes)
    is_significant = gains.sum() > MIN_Z_SCORE * gains.std() * np.sqrt(len(gains))
    return OffsetFit(offsets, test_rows) if is_significant else None


def compute_class_scores(
    probabilities: ClassValues, offsets: Float[np.ndarray, " classes"] | None
) -> ClassValues:
    """An increasing function of the calibrated probability, which is the same for all classes."""
    return probabilities if offsets is None else _compute_log_odds(probabilities) + offsets


def invert_class_scores(
    scores: Float[np.ndarray, " scores"], offsets: Float[np.ndarray, " classes"] | None, index: int
) -> Float[np.ndarray, " scores"]:
    """The lowest probability of the class at `index` that reaches each score, or else inf."""
    if offsets is None:
        return scores.clip(min=0)
    # The tolerance includes a probability whose score is equal before rounding.
    probabilities = (expit(scores - offsets[index]) - SMOOTHING) / (1 - 2 * SMOOTHING) - 1e-12
    return np.where(probabilities > 1, np.inf, probabilities.clip(min=0))


def _compute_log_odds(probabilities: ClassValues) -> ClassValues:
    return logit(SMOOTHING + (1 - 2 * SMOOTHING) * probabilities.astype(float).clip(0, 1))


def _fit_offsets(probabilities: ClassValues, classes: RowIndices) -> Float[np.ndarray, " classes"]:
    """Penalised logistic regression of each class against the rest, with a shared slope."""
    log_odds, class_count = _compute_log_odds(probabilities), probabilities.shape[1]
    is_member = classes[:, None] == np.arange(class_count)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, intercepts = parameters[0], parameters[1:]
        logits = slope * log_odds + intercepts
        residuals = expit(logits) - is_member
        deviations = np.append(slope - 1, intercepts - intercepts.mean())
        loss = np.logaddexp(0, np.where(is_member, -logits, logits)).sum()
        gradient = np.append((residuals * log_odds).sum(), residuals.sum(axis=0))
        penalty = deviations @ deviations / (2 * PRIOR_VARIANCE)
        return loss + penalty, gradient + deviations / PRIOR_VARIANCE

    initial = np.append(1.0, np.zeros(class_count))
    bounds = [(MIN_SLOPE, None)] + [(None, None)] * class_count
    parameters = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds).x
    return (parameters[1:] - parameters[1:].mean()) / parameters[0]


def _compute_rank_losses(scores: ClassValues, classes: RowIndices) -> RowFloats:
    """For each row, the fraction of thresholds that would accept it with an incorrect label."""
    return (scores.argmax(axis=1) != classes) * rankdata(scores.max(axis=1)) / len(classes)


def _concatenate_rows(categories: Sequence[LabeledOutputs]) -> LabeledOutputs:
    return LabeledOutputs(*map(np.concatenate, zip(*categories, strict=True)))
