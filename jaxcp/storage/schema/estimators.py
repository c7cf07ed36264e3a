"""The schema of a single-target estimator: its parameters, model and predictor."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxcp.conformal.calibration_outputs import CalibrationOutputs
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.missing_values import NO_MASK
from jaxcp.conformal.partition import Bins, Partition
from jaxcp.conformal.ranks import MAX_SCORE_COUNT
from jaxcp.data.columns import Columns
from jaxcp.data.labels import DecisionThreshold
from jaxcp.data.row_hashes import TrainingRowHashes
from jaxcp.forest.standard_errors import PriorSettings, ReferenceSummary
from jaxcp.methods import KNN, Absolute, Adaptive, JackknifePlus, Linear, Quantile, Spread
from jaxcp.methods.base import Rule
from jaxcp.methods.fitting.column_subset import ColumnSubsetRule
from jaxcp.methods.model_quantiles import ModelQuantilesRule
from jaxcp.methods.quantile import QuantileRule
from jaxcp.models.base import Model
from jaxcp.models.forest import Forest
from jaxcp.predictors.band_scoring import BandScoring
from jaxcp.predictors.base import CalibratedPredictor
from jaxcp.predictors.class_scoring import ClassScoring
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.set_predictor import ClassCalibrationOutputs, SetPredictor
from jaxcp.predictors.support_scope import SupportScope
from jaxcp.storage.schema.calibration import (
    BINNING,
    BINS,
    CALIBRATOR,
    CLASS_SCORE,
    MARGIN_FLOOR,
    MASK_INDEX,
    MASKED_SCORES,
    SUPPORT,
    SUPPORT_SCOPE,
    make_outputs_record,
    make_scores_record,
)
from jaxcp.storage.schema.inputs import ENCODER_FIELDS, serialize_encoder
from jaxcp.storage.schema.methods import FITTED_METHOD
from jaxcp.storage.schema.models import (
    DECISION_THRESHOLD,
    MODEL,
    PRIOR_SETTINGS,
    RELEASED_PRIOR_SETTINGS,
    ReferenceSpec,
    build_model_encoder,
)
from jaxcp.storage.schema.weights import WEIGHT_FIELDS, attach_weighting, serialize_weighting
from jaxcp.storage.specs import (
    SCALAR,
    ArraySpec,
    Document,
    LabelSpec,
    ListOf,
    MapOf,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Spec,
    make_unstorable_error,
    require,
)
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.trees.packing import get_unpadded_nodes, validate_trees


class SavedEstimator(NamedTuple):
    """The parts of a regressor or classifier that a model file stores."""

    parameters: dict[str, Any]
    encoder: InputEncoder
    model: Model
    predictor: CalibratedPredictor
    seen_rows: TrainingRowHashes
    reference_rows: np.ndarray | ReferenceSummary | None
    prior_settings: PriorSettings
    oob_predictions: np.ndarray | None
    table_options: dict[str, Any] | None
    """The options with which the command line read the training table."""
    classes: np.ndarray | None = None
    cutoff: DecisionThreshold | None = None


class SavedRegressor(SavedEstimator):
    pass


class SavedClassifier(SavedEstimator):
    pass


def _build_regressor(model: Model, predictor: dict[str, Any], **fields: Any) -> SavedEstimator:
    encoder = build_model_encoder(model, fields.pop("columns"), fields.pop("conversion"))
    predictor["support_scope"] = predictor["support_scope"] or SupportScope.create_unlimited()
    scoring = BandScoring(model.strip_training_state(), **_select_fields(predictor, BandScoring))
    calibrated = Predictor(scoring, **_select_fields(predictor, Predictor))
    if (outputs := calibrated.calibration_outputs) is not None:
        _check_categories(outputs, calibrated.partition)
        scales = outputs.to_rows().outputs[:, 1:]
        require((scales > 0).all(), "a calibration row's scale is not positive")
    calibrator, limits = calibrated.calibrator, calibrated.limits
    band_count = len(calibrator.scores) if isinstance(calibrator, RankCalibrator) else 1
    has_bands = scoring.central_band < band_count == (len(scoring.rule.confidences) or 1)
    require(has_bands, "the scores do not match the bands")
    _check_category_count(predictor["distribution"], calibrated.partition.category_count)
    require(limits[0] < limits[1], "the lower limit is not below the upper limit")
    _check_regression_model(model, scoring.rule)
    calibrated = _attach_masked_scores(calibrated, predictor, encoder.columns)
    calibrated = attach_weighting(calibrated, predictor, scores_per_row=band_count + 1)
    return SavedRegressor(encoder=encoder, model=model, predictor=calibrated, **fields)


def _check_regression_model(model: Model, rule: Rule) -> None:
    has_outputs = model.n_outputs == (3 if model.has_quantiles else 1)
    require(has_outputs and not model.is_classifier, "the model is not a regressor")
    if isinstance(rule, ModelQuantilesRule):
        require(model.has_quantiles, "the method needs quantiles that the model does not predict")
    if isinstance(rule, ColumnSubsetRule):
        is_in_range = (rule.columns >= 0) & (rule.columns < model.require_feature_count())
        require(is_in_range.all(), "the method reads a feature that does not exist")
    if isinstance(rule, QuantileRule):  # Its kernel looks up every leaf that a tree can reach.
        if not isinstance(model, Forest):
            raise ValueError("the quantile method has no forest")
        nodes, roots = get_unpadded_nodes(model.trees), np.asarray(model.trees.roots)
        validate_trees(nodes, roots, model.n_features, int(rule.contents.n_leaves))


def _build_classifier(model: Model, predictor: dict[str, Any], **fields: Any) -> SavedEstimator:
    encoder = build_model_encoder(model, fields.pop("columns"), fields.pop("conversion"))
    is_in_range = (predictor["columns"] >= 0) & (predictor["columns"] <= model.n_outputs)
    is_valid = model.is_classifier and len(is_in_range) and is_in_range.all()
    require(is_valid, "the classes do not match the model's outputs")
    scoring = ClassScoring(model.strip_training_state(), **_select_fields(predictor, ClassScoring))
    names = tuple(map(repr, fields["classes"].tolist()))
    calibrated = SetPredictor(scoring, class_names=names, **_select_fields(predictor, SetPredictor))
    if calibrated.calibration_outputs is not None:
        _check_categories(calibrated.calibration_outputs.rows, calibrated.partition)
    multiplier = scoring.categories_per_partition
    _check_category_count(predictor["calibrator"], calibrated.partition.category_count * multiplier)
    calibrated = attach_weighting(calibrated, predictor, scores_per_row=1)
    calibrated = _attach_masked_scores(calibrated, predictor, encoder.columns, multiplier)
    return SavedClassifier(encoder=encoder, model=model, predictor=calibrated, **fields)


def _select_fields(values: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Return the `values` that are fields of `cls`, except those that are validated later."""
    names = {field.name for field in dataclasses.fields(cls)}
    names -= {"mask_index", "masked", "subsample"}
    return {name: value for name, value in values.items() if name in names}


def _check_category_count(scores: RankCalibrator, category_count: int) -> None:
    require(len(scores.starts) - 1 == category_count, "the scores do not match the categories")


def _attach_masked_scores(
    predictor: Any, fields: dict[str, Any], columns: Columns, categories_per_mask: int = 1
) -> Any:
    index, masked = fields["mask_index"], fields["masked"]
    require((index is None) == (masked is None), "the masks do not match their scores")
    if index is None:
        return predictor
    mask_count = (len(masked.calibrator.starts) - 1) // categories_per_mask
    masks = np.stack([index.single_masks, index.joint_masks])
    is_in_range = ((masks >= NO_MASK) & (masks < mask_count)).all()
    is_valid = is_in_range and masks.shape[1] == columns.column_count
    require(is_valid, "the masks do not match their scores")
    return predictor.with_masked_scores(index, masked)


def _build_class_outputs(
    rows: CalibrationOutputs, randomized: RankCalibrator, max_probability: float
) -> ClassCalibrationOutputs:
    probabilities, classes = rows.to_rows()
    is_in_range = (classes >= 0) & (classes < probabilities.shape[1])
    require(is_in_range.all(), "a calibration row's class is out of range")
    return ClassCalibrationOutputs.from_outputs(rows, randomized, max_probability)


def _check_categories(outputs: CalibrationOutputs, partition: Partition) -> None:
    is_valid = len(outputs.counts) == partition.n_codes
    require(is_valid, "the calibration outputs do not match the categories")


def _make_parameters_record(**fields: Spec) -> Record:
    shared = {
        "calibration": ScalarSpec(str),
        "bins": OptionalSpec(BINS_SETTING),
        "categories": LabelSpec(),
        "n_jobs": OptionalSpec(ScalarSpec(int)),
        "random_state": OptionalSpec(ScalarSpec(int)),
    }

    checks = {"n_jobs is not a number of threads": lambda parameters: parameters["n_jobs"] != 0}
    return Record(fields | shared, dict, serialize_fields=dict, checks=checks)


def _build_classes(dtype: str, values: tuple) -> np.ndarray:
    are_scalars = not any(isinstance(value, tuple | None) for value in values)
    require(dtype in LABEL_TYPES and are_scalars, "the labels are malformed")
    with np.errstate(all="ignore"):
        classes = np.array(values)
    return classes.astype(dtype)


def _serialize_classes(classes: np.ndarray) -> dict[str, Any]:
    dtype = "str" if classes.dtype.kind == "U" else classes.dtype.name
    if dtype not in LABEL_TYPES:
        raise make_unstorable_error(classes[0])
    return {"dtype": dtype, "values": classes}


def _wrap_scalar(spec: Spec) -> Record:
    """Wrap a number or string in a record, so that it can be a member of a union."""
    return Record({"value": spec}, lambda value: value, lambda value: {"value": value})


LABEL_TYPES = {"str", "object", "bool", *(np.dtype(code).name for code in "bhilBHILefd")}
CLASSES = Record(
    {"dtype": ScalarSpec(str), "values": ListOf(LabelSpec(), axis="classes")},
    _build_classes,
    _serialize_classes,
)

BINS_SETTING = OneOf({"count": (int, _wrap_scalar(ScalarSpec(int, 1))), "bins": (Bins, BINS)})

KNN_SETTING = Record(
    {
        "k": OptionalSpec(ScalarSpec(int)),
        "beta": ScalarSpec(float),
        "feature_weights": OptionalSpec(ListOf(ScalarSpec(float), container=list)),
    },
    KNN,
)

METHOD_SETTING = OneOf(
    {
        "name": (str, _wrap_scalar(ScalarSpec(str))),
        "absolute": (Absolute, Record({}, Absolute)),
        "linear": (Linear, Record({"beta": ScalarSpec(float)}, Linear)),
        "knn": (KNN, KNN_SETTING),
        "spread": (Spread, Record({"beta": ScalarSpec(float)}, Spread)),
        "adaptive": (Adaptive, Record({"recenter": OptionalSpec(ScalarSpec(bool))}, Adaptive)),
        "quantile": (Quantile, Record({}, Quantile)),
        "jackknife+": (JackknifePlus, Record({}, JackknifePlus)),
    }
)

SCORE_SETTING = OneOf({"name": (str, _wrap_scalar(ScalarSpec(str))), **CLASS_SCORE.kinds})

CLASS_OUTPUTS = Record(
    {
        "rows": make_outputs_record("classes", np.int32),
        "randomised as randomized": make_scores_record("1", "scored"),
        "surest as max_probability": ScalarSpec(float, 0.5, 1),
    },
    _build_class_outputs,
)

_CATEGORY_FIELDS: dict[str, Spec] = {
    "binning as scoring.binning": BINNING,
    "mask_index as scoring.mask_index": OptionalSpec(MASK_INDEX),
    "labels": ListOf(LabelSpec()),
    "masked": OptionalSpec(MASKED_SCORES),
}
_CATEGORY_DEFAULTS: dict[str, Document] = {"mask_index": None, "masked": None}

INTERVAL_PREDICTOR = Record(
    _CATEGORY_FIELDS
    | {
        "rule as scoring.rule": FITTED_METHOD,
        "dissent as scoring.margin_floor": MARGIN_FLOOR,
        "central_band as scoring.central_band": ScalarSpec(int, 0),
        "min_category_size as scoring.min_category_size": ScalarSpec(int, 1, MAX_SCORE_COUNT),
        "shift as scoring.shift": SCALAR,
        "support_scope as scoring.support_scope": OptionalSpec(SUPPORT_SCOPE),
        "calibrator": CALIBRATOR,
        "distribution": make_scores_record("1", "signed"),
        "limits": ArraySpec(np.float64, "2", finite=False),
        "support": SUPPORT,
        "evidence as calibration_outputs": OptionalSpec(make_outputs_record("3", np.float64)),
    }
    | WEIGHT_FIELDS,
    dict,
    serialize_weighting,
    defaults=_CATEGORY_DEFAULTS | {"support_scope": None, "min_category_size": 10},
)

SET_PREDICTOR = Record(
    _CATEGORY_FIELDS
    | {
        "columns as scoring.columns": ArraySpec(np.int32, "classes"),
        "score as scoring.score": CLASS_SCORE,
        "class_conditional as scoring.class_conditional": ScalarSpec(bool),
        "calibrator": make_scores_record("1", "scored"),
        "evidence as calibration_outputs": OptionalSpec(CLASS_OUTPUTS),
    }
    | WEIGHT_FIELDS,
    dict,
    serialize_weighting,
    defaults=_CATEGORY_DEFAULTS,
)

_ESTIMATOR_FIELDS: dict[str, Spec] = {
    "model": MODEL,
    **ENCODER_FIELDS,
    "seen_rows": Record({"hashes": ArraySpec(np.uint32, "seen")}, TrainingRowHashes),
    "reference_rows": OptionalSpec(ReferenceSpec()),
    "prior_settings": PRIOR_SETTINGS,
    "table_options": OptionalSpec(MapOf(LabelSpec())),
}

_ESTIMATOR_DEFAULTS = {"prior_settings": RELEASED_PRIOR_SETTINGS, "conversion": None}

REGRESSOR = Record(
    _ESTIMATOR_FIELDS
    | {
        "predictor": INTERVAL_PREDICTOR,
        "oob_predictions": OptionalSpec(ArraySpec(np.float64, "given_rows", finite=False)),
        "parameters": _make_parameters_record(
            method=METHOD_SETTING, limits=OptionalSpec(ListOf(OptionalSpec(ScalarSpec(float))))
        ),
    },
    _build_regressor,
    lambda saved: serialize_encoder(saved.encoder),
    _ESTIMATOR_DEFAULTS,
)

CLASSIFIER = Record(
    _ESTIMATOR_FIELDS
    | {
        "predictor": SET_PREDICTOR,
        "classes": CLASSES,
        "cutoff": OptionalSpec(DECISION_THRESHOLD),
        "oob_predictions": OptionalSpec(ArraySpec(np.float64, "given_rows outputs", finite=False)),
        "parameters": _make_parameters_record(
            method=SCORE_SETTING, class_conditional=ScalarSpec(bool)
        ),
    },
    _build_classifier,
    lambda saved: serialize_encoder(saved.encoder),
    _ESTIMATOR_DEFAULTS,
)
