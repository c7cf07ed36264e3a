"""Validates class labels, and calibrates a classifier's set predictor."""

import dataclasses

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.multiclass import check_classification_targets

from jaxcp.conformal.calibrators.weighted import normalize_weights
from jaxcp.conformal.class_scores import ClassScore
from jaxcp.conformal.margin_floor import compute_max_probability
from jaxcp.conformal.partition import Binning
from jaxcp.data.arrays import Vector, validate_vector
from jaxcp.data.labels import UNKNOWN_INDEX
from jaxcp.predictors.class_scoring import ClassScoring
from jaxcp.predictors.set_predictor import ClassCalibrationRows, SetPredictor
from jaxcp.training.datasets import Targets
from jaxcp.training.holdouts import CalibrationSplit
from jaxcp.training.masking import HeldOutModel, calibrate_masked_sets
from jaxcp.training.planning import FitPlan
from jaxcp.training.trainers.base import encode_leaf_targets
from jaxcp.trees.packing import check_size_limits


def check_class_labels(y: Vector, row_count: int, classes: np.ndarray | None) -> Targets:
    """Validate `y`, and normalize its text labels to the model's `classes`, if there are any."""
    labels = validate_vector(y, row_count, "y")
    if labels.dtype.kind in "OmM":
        import pandas as pd

        if pd.isna(labels).any():
            raise ValueError("y has missing labels. Drop those rows.")
    if labels.dtype == object and not all(isinstance(label, str) for label in set(labels)):
        labels = np.array(labels.tolist())
    check_classification_targets(labels)
    if classes is None:
        return labels
    if _is_text(classes) != _is_text(labels):
        raise ValueError(
            f"The labels of y differ in type from the model's classes, {classes[:5]}. Convert them."
        )
    if not _is_text(labels):
        return labels
    indices = encode_leaf_targets(labels, classes)
    return np.where(indices == UNKNOWN_INDEX, labels, classes[indices])


def check_classification_plan(plan: FitPlan, y: Targets) -> None:
    estimator = plan.trainer.components.final
    if hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator):
        raise ValueError(
            f"{type(estimator).__name__} is a regressor, and has no predict_proba. Pass a "
            "classifier; for a numeric target, use ConformalRegressor."
        )
    check_size_limits(feature_count=0, output_count=len(np.unique(y)))


def calibrate_classifier(
    plan: FitPlan, split: CalibrationSplit, score: ClassScore, class_conditional: bool
) -> tuple[SetPredictor, np.ndarray]:
    """Return the predictor and its classes, which include any that only held-out rows have."""
    model_classes, method_rows = split.trained.classes, split.method_rows
    assert model_classes is not None
    classes = np.union1d(model_classes, np.union1d(method_rows.dataset.y, split.scored.dataset.y))
    columns = np.full(len(classes), len(model_classes), np.int32)
    columns[np.searchsorted(classes, model_classes)] = np.arange(len(model_classes))
    scoring = ClassScoring(
        model=split.trained.model.strip_training_state(),
        columns=columns,
        binning=Binning.from_values(plan.bins, np.asarray(method_rows.outputs.values).max(axis=1)),
        score=score,
        class_conditional=class_conditional,
    )
    return _calibrate_sets(scoring, classes, HeldOutModel.from_split(split), weights=None), classes


def recalibrate_classifier(
    predictor: SetPredictor,
    classes: np.ndarray,
    held_out: HeldOutModel,
    score: ClassScore,
    class_conditional: bool,
) -> SetPredictor:
    dataset = held_out.rows.dataset
    if len(unseen := np.setdiff1d(dataset.y, classes)):
        raise ValueError(f"The labels {unseen[:5]} were not seen in fit. Fit again with them.")
    scoring = dataclasses.replace(
        predictor.scoring, score=score, class_conditional=class_conditional, mask_index=None
    )
    return _calibrate_sets(scoring, classes, held_out, normalize_weights(dataset.weights))


def _calibrate_sets(
    scoring: ClassScoring, classes: np.ndarray, held_out: HeldOutModel, weights: np.ndarray | None
) -> SetPredictor:
    rows, max_probability = held_out.rows, np.inf
    if rows.out_of_bag is not None:
        max_probability = compute_max_probability(rows.out_of_bag.shape[1])
    labelled = ClassCalibrationRows(
        outputs=np.asarray(rows.outputs.values),
        classes=np.searchsorted(classes, rows.dataset.y),
        categories=rows.dataset.categories,
        groups=rows.dataset.groups,
        max_probability=max_probability,
        features=rows.features,
        weights=weights,
        cross_fitted=rows.is_cross_fitted,
    )
    class_names = tuple(map(repr, classes.tolist()))
    predictor = SetPredictor._from_calibration_rows(scoring, labelled, class_names)
    return calibrate_masked_sets(predictor, held_out, classes, max_probability)


def _is_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "OUS"
