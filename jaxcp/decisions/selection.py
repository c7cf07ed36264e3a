"""Conformal selection: selects rows with a bounded false discovery rate (Jin and Candès 2023)."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcp.conformal.band import RELATIVE_TOLERANCE
from jaxcp.conformal.calibration_outputs import NO_CALIBRATION_OUTPUTS_MESSAGE, CalibrationOutputs
from jaxcp.conformal.calibrators.base import SampleSizes
from jaxcp.conformal.ranks import Level, parse_level
from jaxcp.conformal.sample_size_checks import (
    CategoryNameGetter,
    SampleSizeRequirement,
    warn_if_too_few_rows,
)
from jaxcp.data.arrays import ClassValues, RowFloats, RowIndices, RowMask, Vector, validate_targets
from jaxcp.data.labels import UNKNOWN_INDEX
from jaxcp.decisions.class_offsets import compute_class_scores, fit_class_offsets
from jaxcp.decisions.class_thresholds import (
    compute_decision_inputs,
    get_calibration_rows,
    normalize_probabilities,
)
from jaxcp.decisions.prediction_batch import PredictionBatch
from jaxcp.predictors.base import CalibratedPredictor
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.regression_ops import SelectionInputs, SelectionOp
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.runtime.user_warnings import warn_at_caller

TOLERANCE_FACTOR = 1 + 1e-12  # a p-value equal to its critical value passes despite rounding


class NullScores(NamedTuple):
    """The selection scores of one category's calibration rows."""

    scores: RowFloats
    is_null: RowMask
    """Whether selecting the row would be a false discovery."""


def select_by_target(
    predictor: Predictor, batch: PredictionBatch, above: object, below: object, fdr: Level
) -> RowMask:
    """Select the rows whose targets are strictly greater than `above`, or less than `below`."""
    value, side = (above, 1) if below is None else (below, -1)
    has_one_side = (above is None) != (below is None)
    if not (has_one_side and isinstance(value, numbers.Real) and np.isfinite(float(value))):
        raise ValueError(
            "select needs either above or below. Pass one of them, as a single finite "
            "number. For a value that differs by row, fit on the target minus that value."
        )
    calibration = predictor.calibration_outputs
    if calibration is None:
        raise ValueError(NO_CALIBRATION_OUTPUTS_MESSAGE)
    scale, threshold = predictor.target_scale, float(value)
    normalized = (scale.apply_transform(np.asarray(threshold)) - scale.origin) / scale.unit

    def score_rows(centre_and_scales: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
        """How far the prediction is past the threshold, in the scale of the side that faces it."""
        centre, lower_scale, upper_scale = centre_and_scales.astype(float).T
        distance = side * (centre - normalized) - penalty
        return distance / np.where(side * distance > 0, lower_scale, upper_scale)

    null_scores = [
        NullScores(score_rows(outputs, 0.0), side * (targets - threshold) <= 0)
        for outputs, targets in calibration.split_by_category()
    ]
    # Test scores are lowered, so that neither outlier trees nor the rounding of ties favour them.
    inputs: SelectionInputs = batch.run_op(SelectionOp(predictor.scoring))
    rounding_error = RELATIVE_TOLERANCE * np.abs(inputs.centre_and_scales[:, 0])
    penalty = np.maximum(inputs.min_half_width, 0) + rounding_error
    scores = score_rows(inputs.centre_and_scales, penalty)
    scores -= RELATIVE_TOLERANCE * np.abs(scores)
    return _select_by_score(predictor, calibration, batch, scores, null_scores, fdr)


def detect_target_outliers(
    predictor: Predictor, batch: PredictionBatch, y: Vector, fdr: Level
) -> RowMask:
    targets = predictor.encode_candidates(validate_targets(y, batch.row_count), batch.row_count)
    p_values = batch.run_op(predictor.without_pools().make_p_value_op(), targets)
    return _select_outliers(predictor, p_values, fdr)


def select_by_class(
    predictor: SetPredictor, batch: PredictionBatch, class_index: int, fdr: Level
) -> RowMask:
    """Select the rows that belong to the class at `class_index`."""
    calibration = predictor.get_calibration_outputs()
    # Out-of-bag predictions can miss a few votes, so clip the calibration scores from below.
    min_probability = 1 - calibration.max_probability
    null_scores = [
        NullScores(np.maximum(outputs[:, class_index], min_probability), classes != class_index)
        for outputs, classes in calibration.rows.split_by_category()
    ]
    probabilities, is_incomplete = compute_decision_inputs(predictor, batch)
    scores = np.where(is_incomplete, 0, probabilities[:, class_index] * (1 - RELATIVE_TOLERANCE))
    return _select_by_score(predictor, calibration.rows, batch, scores, null_scores, fdr)


def detect_label_outliers(
    predictor: SetPredictor, batch: PredictionBatch, class_indices: RowIndices, fdr: Level
) -> RowMask:
    """`class_indices` holds each row's recorded class, or `UNKNOWN_INDEX`."""
    calibration, is_conditional = predictor.calibration_outputs, predictor.scoring.class_conditional
    # Class-conditional p-values compare a label only within its class, so they need no offsets.
    use_offsets = calibration is not None and not is_conditional
    fit = fit_class_offsets(get_calibration_rows(predictor)) if use_offsets else None
    if calibration is None or fit is None:
        p_values = batch.run_op(predictor.without_pools().make_p_value_op())
        is_untestable = is_conditional & (class_indices == UNKNOWN_INDEX)
        p_values = np.where(is_untestable, 1, _take_class_values(p_values, class_indices))
        return _select_outliers(predictor, p_values, fdr)

    def score_outliers(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return -_take_class_values(compute_class_scores(probabilities, fit.offsets), classes)

    null_scores = [
        NullScores(score_outliers(*rows), np.ones(len(rows.targets), bool))
        for rows in fit.test_rows
    ]
    probabilities, is_incomplete = compute_decision_inputs(predictor, batch)
    probabilities = normalize_probabilities(probabilities) * (1 + RELATIVE_TOLERANCE)
    scores = np.where(is_incomplete, -np.inf, score_outliers(probabilities, class_indices))
    return _select_by_score(predictor, calibration.rows, batch, scores, null_scores, fdr)


def compute_selection_p_values(
    scores: RowFloats,
    calibration_scores: Float[np.ndarray, " calibration"],
    is_null: Bool[np.ndarray, " calibration"],
) -> RowFloats:
    """The fraction of calibration rows that are null and score at least as high as each test row.

    The probability that a test row is null and has a p-value of at most t is at most t.
    """
    null_scores = np.sort(calibration_scores[is_null])
    exceedance_counts = len(null_scores) - np.searchsorted(null_scores, scores)
    return (exceedance_counts + 1) / (len(calibration_scores) + 1)


def run_benjamini_hochberg(p_values: RowFloats, fdr: float) -> RowMask:
    """Select the k smallest p-values, for the largest k at which none exceeds `fdr * k / rows`.

    Example:
        >>> run_benjamini_hochberg(np.array([0.04, 0.5, 0.03, 0.2]), 0.1)
        array([ True, False,  True, False])
    """
    ascending = np.sort(p_values)
    ranks = np.arange(1, len(p_values) + 1)
    passing = ascending[ascending * len(p_values) <= fdr * ranks * TOLERANCE_FACTOR]
    return p_values <= passing.max(initial=-np.inf)


def _take_class_values(values: ClassValues, indices: RowIndices) -> RowFloats:
    """Each row's value at its class index, or its minimum where the index is `UNKNOWN_INDEX`."""
    class_values = values[np.arange(len(values)), indices]
    return np.where(indices == UNKNOWN_INDEX, values.min(axis=1), class_values)


def _select_by_score(
    predictor: CalibratedPredictor,
    calibration: CalibrationOutputs,
    batch: PredictionBatch,
    scores: RowFloats,
    null_scores: Sequence[NullScores],
    fdr: Level,
) -> RowMask:
    """Compute each row's p-value within its category, and select from the whole batch."""
    categories, p_values = batch.categories, np.ones(batch.row_count)
    for category in np.unique(categories):
        mask = categories == category
        p_values[mask] = compute_selection_p_values(scores[mask], *null_scores[category])
    sizes = calibration.make_sample_sizes([len(rows.scores) for rows in null_scores])
    return _select_discoveries(p_values, fdr, sizes, predictor.partition.get_label_names)


def _select_outliers(predictor: CalibratedPredictor, p_values: RowFloats, fdr: Level) -> RowMask:
    """Select from the predictor's conformal p-values. FDR control needs equal weights."""
    if predictor.calibrator.is_weighted:
        raise ValueError(NO_CALIBRATION_OUTPUTS_MESSAGE)
    sizes = predictor.calibrator.get_sample_sizes()
    assert sizes is not None
    return _select_discoveries(p_values, fdr, sizes, predictor.get_category_names)


def _select_discoveries(
    p_values: RowFloats, false_share: Level, sizes: SampleSizes, get_names: CategoryNameGetter
) -> RowMask:
    """Run Benjamini-Hochberg, and warn if too few calibration rows prevent any selection."""
    fdr = parse_level(false_share, "false_share")
    goal, hint = f"false_share={float(fdr)}", "increase false_share"
    min_count = 1 / fdr - 1
    requirement = SampleSizeRequirement(goal, min_count, "No row there is selected.", hint)
    warn_if_too_few_rows(sizes, get_names, requirement)
    is_selected = run_benjamini_hochberg(p_values, float(fdr))
    max_count = float(sizes.counts.max())
    min_p_value_count = int(np.count_nonzero(p_values * (max_count + 1) <= TOLERANCE_FACTOR))
    if min_p_value_count and max_count >= min_count and not is_selected.any():
        required_count = math.ceil(len(p_values) / (fdr * min_p_value_count)) - 1
        warn_at_caller(
            f"No row is selected, although {min_p_value_count} of {len(p_values)} have the "
            f"smallest p-value that {max_count:.6g} calibration {sizes.unit} can give. With so few "
            f"such rows, {goal} needs at least {required_count} {sizes.unit}. Calibrate on more "
            f"{sizes.unit} or {hint}."
        )
    return is_selected
