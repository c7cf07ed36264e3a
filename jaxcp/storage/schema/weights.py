"""The schema of a weighted calibration, and of the calibration subsample for `reweight`."""

import dataclasses
from typing import Any

import numpy as np

from jaxcp.conformal.calibration_subsample import CalibrationSubsample, SubsampleArrays
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.calibrators.weighted import (
    MAX_TOTAL_WEIGHT,
    ConstantRatio,
    WeightedCalibrator,
    WeightFunction,
)
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.shift.density_ratio import AdditiveRatio
from jaxcp.storage.specs import SCALAR, ArraySpec, FloatArray, OneOf, OptionalSpec, Record, require


def serialize_weighting(predictor: Predictor | SetPredictor) -> dict[str, object]:
    """Split each weighted calibrator into its scores and the `weighting` that they share."""
    fields: dict[str, object] = {"weighting": None}
    for name in _get_score_fields(predictor):
        if isinstance(calibrator := getattr(predictor, name), WeightedCalibrator):
            fields[name] = calibrator.rank_calibrator
    if isinstance(predictor.calibrator, WeightedCalibrator):
        fields["weighting"] = predictor.calibrator
    return fields


def attach_weighting(predictor: Any, fields: dict[str, Any], scores_per_row: int) -> Any:
    """Add the `WEIGHT_FIELDS` in `fields` to a loaded predictor."""
    subsample, weighting = fields["subsample"], fields["weighting"]
    if subsample is not None and not subsample.is_marginal:
        rows, sizes = subsample.to_rows(), predictor.calibrator.get_sample_sizes()
        is_in_range = sizes is not None and rows.categories.max() < len(sizes.counts)
        is_valid = is_in_range and rows.scores.shape[1] == scores_per_row
        require(is_valid, "the subsample does not match the scores")
    changes = {"subsample": subsample}
    if weighting is not None:
        for name in _get_score_fields(predictor):
            scores = fields[name]
            is_ranked = isinstance(scores, RankCalibrator)
            is_valid = is_ranked and scores.cumulative_weights.max() <= MAX_TOTAL_WEIGHT
            require(is_valid, "the scores' weights are out of range")
            changes[name] = WeightedCalibrator(scores, **weighting)
    return dataclasses.replace(predictor, **changes)


def _get_score_fields(predictor: Predictor | SetPredictor) -> tuple[str, ...]:
    return ("calibrator", "distribution") if isinstance(predictor, Predictor) else ("calibrator",)


def _build_subsample(marginals: np.ndarray | None, **fields: Any) -> CalibrationSubsample:
    if marginals is not None:
        return CalibrationSubsample.from_marginals(marginals)
    require(all(array is not None for array in fields.values()), "the subsample is incomplete")
    rows = SubsampleArrays(**fields)
    has_categories = rows.features.size and rows.categories.min() >= 0
    require(has_categories, "a subsample row's category is out of range")
    require(not np.isnan(rows.scores).any(), "a subsample row's score is NaN")
    is_in_range = (rows.weights > 0) & (rows.weights <= 1)
    require(is_in_range.all(), "a subsample row's weight is out of range")
    return CalibrationSubsample.from_rows(rows)


def _serialize_subsample(subsample: CalibrationSubsample) -> dict[str, object]:
    if subsample.is_marginal:
        return {"marginals": subsample.features, "features": None}
    return {"marginals": None, **subsample.to_rows()._asdict()}


SUBSAMPLE = Record(
    {
        "marginals": OptionalSpec(FloatArray("kept features", finite=False)),
        "features": OptionalSpec(FloatArray("kept features", finite=False)),
        "scores": OptionalSpec(FloatArray("kept kinds", finite=False)),
        "categories": OptionalSpec(ArraySpec(np.int32, "kept")),
        "weights": OptionalSpec(FloatArray("kept")),
    },
    _build_subsample,
    _serialize_subsample,
    defaults={"marginals": None},
)

ADDITIVE_RATIO = Record(
    {
        "knots": FloatArray("features ratio_knots", finite=False),
        "heights as knot_values": FloatArray("features ratio_knots"),
        "if_missing as missing_values": FloatArray("features"),
    },
    AdditiveRatio,
)

CONSTANT_RATIO = Record({}, ConstantRatio)
RATIO = OneOf(
    {"constant": (ConstantRatio, CONSTANT_RATIO), "additive": (AdditiveRatio, ADDITIVE_RATIO)}
)

WEIGHT_FUNCTION = Record(
    {
        "ratio": RATIO,
        "full as unit_log_ratio": SCALAR,
        "expected as weight_percentiles": FloatArray("100"),
    },
    WeightFunction,
)

WEIGHTING = Record(
    {
        "new_rows as weight_function": WEIGHT_FUNCTION,
        "effective_rows as effective_sample_size": SCALAR,
    },
    dict,
)

WEIGHT_FIELDS = {"kept as subsample": OptionalSpec(SUBSAMPLE), "weighting": OptionalSpec(WEIGHTING)}
