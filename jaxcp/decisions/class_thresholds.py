"""Per-category probability thresholds that guarantee an error rate, a precision or a recall."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxcp.conformal.band import RELATIVE_TOLERANCE
from jaxcp.conformal.calibration_outputs import LabeledOutputs
from jaxcp.conformal.ranks import (
    Level,
    compute_assured_ranks,
    compute_min_assured_count,
    parse_level,
)
from jaxcp.conformal.sample_size_checks import SampleSizeRequirement, warn_if_too_few_rows
from jaxcp.data.arrays import ClassValues, RowIndices, RowMask
from jaxcp.data.labels import format_item_list
from jaxcp.decisions.class_offsets import compute_class_scores, fit_class_offsets
from jaxcp.decisions.prediction_batch import PredictionBatch
from jaxcp.decisions.risk_control import ErrorCurve, ErrorRateTarget
from jaxcp.predictors.classification_ops import DecisionInputs, DecisionOp
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.runtime.user_warnings import warn_at_caller

NO_ROW_PASSES_MESSAGE = "No row there passes the threshold."


def normalize_probabilities(probabilities: ClassValues) -> ClassValues:
    """Normalise each row in float64, where float32 rounding would be visible in the sum."""
    return probabilities / probabilities.sum(axis=1, keepdims=True, dtype=float)


def get_calibration_rows(predictor: SetPredictor) -> list[LabeledOutputs]:
    """Each category's rows, with the probabilities as `predict_proba` normalises them."""
    return [
        LabeledOutputs(normalize_probabilities(outputs), classes)
        for outputs, classes in predictor.get_calibration_outputs().rows.split_by_category()
    ]


def compute_decision_inputs(predictor: SetPredictor, batch: PredictionBatch) -> DecisionInputs:
    return batch.run_op(DecisionOp(predictor.make_probability_op()))


def fit_decision_rule(
    predictor: SetPredictor, max_error: Level, assurance: Level, use_offsets: bool
) -> tuple[Float[np.ndarray, " classes"] | None, Float[np.ndarray, " categories"]]:
    """The offsets for `compute_class_scores`, and each category's threshold on those scores."""
    error_rate, level = parse_level(max_error, "max_error"), parse_level(assurance, "assurance")
    categories = get_calibration_rows(predictor)
    offset_fit = fit_class_offsets(categories) if use_offsets else None
    offsets, test_rows = offset_fit or (None, categories)
    curves = []
    for probabilities, classes in test_rows:
        scores = compute_class_scores(probabilities, offsets)
        curves.append(ErrorCurve.from_scores(scores.max(axis=1), scores.argmax(axis=1) != classes))
    target = ErrorRateTarget(float(error_rate), float(1 - level))
    description = f"An error rate of {float(error_rate)} with assurance {float(level)}"
    if offset_fit:
        description += ", on the rows left after recalibrating the classes,"
    return offsets, _compute_thresholds(predictor, curves, target, description)


def decide_classes(
    predictor: SetPredictor, batch: PredictionBatch, max_error: Level, assurance: Level
) -> tuple[RowIndices, RowMask]:
    """Each row's class with the highest score, and whether that score reaches the threshold."""
    offsets, thresholds = fit_decision_rule(predictor, max_error, assurance, use_offsets=True)
    probabilities, is_incomplete = compute_decision_inputs(predictor, batch)
    scores = compute_class_scores(normalize_probabilities(probabilities), offsets)
    is_accepted = (scores.max(axis=1) >= thresholds[batch.categories]) & ~is_incomplete
    return scores.argmax(axis=1), is_accepted


def compute_precision_thresholds(
    predictor: SetPredictor, class_index: int, precision: Level, assurance: Level
) -> Float[np.ndarray, " categories"]:
    """Thresholds on the probability of the class at `class_index`."""
    rate, level = parse_level(precision, "precision"), parse_level(assurance, "assurance")
    # Out-of-bag predictions can miss a few votes, so smaller probabilities count as tied.
    floor = 1 - float(predictor.get_calibration_outputs().max_probability)
    curves = [
        ErrorCurve.from_scores(outputs[:, class_index].clip(floor), classes != class_index)
        for outputs, classes in get_calibration_rows(predictor)
    ]
    target = ErrorRateTarget(float(1 - rate), float(1 - level))
    description = f"Precision {float(rate)} with assurance {float(level)}"
    return _compute_thresholds(predictor, curves, target, description).clip(min=0)


def compute_recall_thresholds(
    predictor: SetPredictor, class_index: int, recall: Level, assurance: Level
) -> Float[np.ndarray, " categories"]:
    """As for precision. Recall is the coverage of the class, so each is an order statistic."""
    rate, level = float(parse_level(recall, "recall")), parse_level(assurance, "assurance")
    calibration = predictor.get_calibration_outputs()
    sizes = predictor.calibrator.get_sample_sizes()
    assert sizes is not None
    # The calibration outputs have one row per group.
    failure_probability = sizes._replace(unit="rows").compute_failure_probability(level)
    class_probabilities = [
        normalize_probabilities(outputs[classes == class_index])[:, class_index]
        for outputs, classes in calibration.rows.split_by_category()
    ]
    counts = np.array([len(probabilities) for probabilities in class_probabilities])
    requirement = SampleSizeRequirement(
        f"Recall {rate} with assurance {float(level)}",
        compute_min_assured_count(rate, failure_probability),
        "Every row there passes the threshold.",
        "lower the recall",
    )
    name = predictor.class_names[class_index]
    names = [f"{label} class {name}".strip() for label in predictor.partition.get_label_names()]
    class_sizes = calibration.rows.make_sample_sizes(counts.tolist())
    warn_if_too_few_rows(class_sizes, lambda: names, requirement)
    ranks = compute_assured_ranks(counts, rate, failure_probability)
    thresholds = [
        np.append(np.sort(probabilities)[::-1], 0)[rank - 1]
        for probabilities, rank in zip(class_probabilities, ranks, strict=True)
    ]
    return np.minimum(thresholds, float(calibration.max_probability)) * (1 - RELATIVE_TOLERANCE)


def _compute_thresholds(
    predictor: SetPredictor, curves: Sequence[ErrorCurve], target: ErrorRateTarget, description: str
) -> Float[np.ndarray, " categories"]:
    """The threshold of each curve, with a warning for each reason that makes one infinite."""
    thresholds = np.array([curve.compute_threshold(target) for curve in curves])
    row_counts = [len(curve.scores) for curve in curves]
    sizes = predictor.get_calibration_outputs().rows.make_sample_sizes(row_counts)
    names = predictor.partition.get_label_names()
    requirement = SampleSizeRequirement(
        description, target.min_row_count, NO_ROW_PASSES_MESSAGE, "relax the target"
    )
    warn_if_too_few_rows(sizes, lambda: names, requirement)
    unmet = [
        _describe_unmet_target(name or "the model", curve, target, sizes.unit)
        for name, curve, threshold in zip(names, curves, thresholds, strict=False)
        if threshold == np.inf and len(curve.scores) >= target.min_row_count
    ]
    if unmet:
        warn_at_caller(
            f"{description} cannot be certified: {format_item_list(unmet)}. "
            f"{NO_ROW_PASSES_MESSAGE} Relax the target, or improve the model or its calibration."
        )
    return thresholds


def _describe_unmet_target(name: str, curve: ErrorCurve, target: ErrorRateTarget, unit: str) -> str:
    prefix = f"{name} has {len(curve.scores)} calibration {unit}"
    required_count = curve.estimate_required_row_count(target)
    if math.isinf(required_count):
        return f"{prefix} and too many errors at every threshold, so more rows would not help"
    rounded_count = float(f"{required_count:.2g}")
    return f"{prefix} and would need about {rounded_count:.0f} at the observed error rates"
