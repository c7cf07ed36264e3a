"""Fits a regression method on a `CalibrationSplit`, and calibrates its predictor."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import is_classifier

from jaxcp.conformal.band import Band
from jaxcp.conformal.bias_shift import estimate_bias_shift
from jaxcp.conformal.calibrators.weighted import normalize_weights
from jaxcp.conformal.joint import ScoredTarget
from jaxcp.conformal.margin_floor import EnsembleMarginFloor
from jaxcp.data.arrays import to_features
from jaxcp.data.support import Support
from jaxcp.forest.training_rows import recover_leaf_weights
from jaxcp.methods import Quantile
from jaxcp.methods.base import Method, Need, Rule, Sample, TrainingRows
from jaxcp.methods.fitting import column_subset
from jaxcp.methods.fitting.column_subset import ColumnSubsetRule, densify_columns
from jaxcp.methods.model_quantiles import ModelQuantiles
from jaxcp.models.base import Rows
from jaxcp.models.forest import Forest
from jaxcp.predictors.band_scoring import BandScoring
from jaxcp.predictors.predictor import Predictor, PredictorWithScores, RegressionCalibrationRows
from jaxcp.predictors.support_scope import SupportScope
from jaxcp.predictors.target_transform import TargetTransform
from jaxcp.runtime.batching.batches import LazyRows
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.holdouts import CalibrationSplit, HeldOutPredictions
from jaxcp.training.masking import HeldOutModel, calibrate_masked_intervals
from jaxcp.training.planning import CalibrationResult, FitPlan
from jaxcp.training.wrappers.introspection import is_constrained


def check_regression_plan(plan: FitPlan, method: Method) -> None:
    method, estimator = _resolve_method(method, plan), plan.trainer.components.final
    subject, requirement = f"The method {type(method).__name__}", Need(method.needs)
    if hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator):
        raise ValueError("The estimator is a classifier. Use ConformalClassifier.")
    if requirement not in plan.trainer.capabilities:
        raise ValueError(f"{subject} reads a forest's trees. Pass a forest, or another method.")
    if requirement in plan.holdout.unmet_requirements:
        raise ValueError(f"{subject} {plan.holdout.unmet_requirements[requirement]}")
    if plan.bins.by == "difficulty" and method.constant_difficulty:
        raise ValueError(f"{subject} rates every row as equally difficult. Bin by the prediction.")


def parse_limits(limits: Any) -> Float[np.ndarray, "2"]:
    """Return the `limits` parameter as an array, with an infinity for each None."""
    bounds = np.array((None, None) if limits is None else limits, float)
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise ValueError(f"limits is {limits!r}. Pass (lowest, highest); None is no limit.")
    return np.where(np.isnan(bounds), [-np.inf, np.inf], bounds)


def calibrate_regressor(
    plan: FitPlan, split: CalibrationSplit, method: Method, limits: Any
) -> CalibrationResult:
    method, model = _resolve_method(method, plan), split.trained.model
    inferred_support = _infer_support(method, split.method_rows.dataset, limits)
    support = inferred_support.relax_to_include(split.method_rows.dataset.y)
    sample, fitted_method, band = _fit_method(method, plan, split, support)
    band, margin_floor = jax.tree.map(np.asarray, band), EnsembleMarginFloor.make_disabled()
    scoring = BandScoring.from_rule(model, fitted_method, margin_floor, plan.bins, band).to_device()
    attributes: dict[str, object] = {}
    if plan.holdout.scores_method_rows:
        if sample.out_of_bag is not None:  # The median of folds is robust to an outlying member.
            spread, tree_count = np.asarray(sample.rows.spread), sample.out_of_bag.shape[1]
            margin_floor = EnsembleMarginFloor.from_residuals(sample.residuals, spread, tree_count)
        scoring = dataclasses.replace(scoring, margin_floor=margin_floor)
        support = inferred_support
    else:
        band = scoring.compute_all_bands(split.scored.inputs)
    if (outputs := split.out_of_bag_outputs) is not None:
        attributes["oob_predictions_"] = model.target_scale.denormalize(outputs[:, 0])
    rows = _make_calibration_rows(scoring, band, split.scored)
    make_calibrator = functools.partial(method.calibrator, sample=sample)
    bounds = parse_limits(limits)
    calibrated = Predictor._from_calibration_rows(scoring, rows, bounds, support, make_calibrator)
    return _make_result(calibrated, HeldOutModel.from_split(split), attributes)


def recalibrate_regressor(
    predictor: Predictor, held_out: HeldOutModel, limits: Any
) -> CalibrationResult:
    # New rows are out of bag for every tree, so the margin floor is 0 and jackknife+ is a rank.
    scoring = dataclasses.replace(
        predictor.scoring,
        margin_floor=EnsembleMarginFloor.make_disabled(),
        support_scope=SupportScope.create_unlimited(),
        mask_index=None,
    )
    rows = held_out.rows
    band = scoring.compute_all_bands(rows.inputs)
    residuals = scoring.model.target_scale.normalize(rows.dataset.y) - band.prediction
    bias = estimate_bias_shift(residuals, rows.dataset.groups, rows.dataset.weights)
    if bias.shift:
        scoring, rows = scoring.shift_by(bias.shift), rows.take(bias.is_scored)
        band = scoring.compute_all_bands(rows.inputs)
    scored = _make_calibration_rows(scoring, band, rows)
    scored = scored._replace(weights=normalize_weights(rows.dataset.weights))
    bounds = parse_limits(limits)
    calibrated = Predictor._from_calibration_rows(scoring, scored, bounds, predictor.support)
    return _make_result(calibrated, held_out._replace(rows=rows), {})


def _fit_method(
    method: Method, plan: FitPlan, split: CalibrationSplit, support: Support
) -> tuple[Sample, Rule, Band]:
    """Return the method's training data, the fitted method, and the bands of those rows."""
    inputs, columns = split.method_rows.inputs, None
    if not isinstance(inputs, LazyRows):
        features = inputs.features
    elif method.most_features is None or method.most_features >= inputs.shape[1]:
        features = densify_columns(inputs, slice(None))
    else:
        columns = column_subset.select_densest_columns(inputs, method.most_features)
        features = densify_columns(inputs, columns)
    sample = _make_method_data(method, plan, split, features)
    scale = split.trained.model.target_scale
    transform = TargetTransform(scale, np.array([-np.inf, np.inf]), support)
    intervals = transform.compute_censoring_intervals(split.method_rows.dataset.y)
    sample = dataclasses.replace(sample, cells=intervals, floor_edge=transform.compute_floor_edge())
    fitted_method, band = method.fit(sample)
    is_subset = columns is not None and len(columns)
    return sample, ColumnSubsetRule(fitted_method, columns) if is_subset else fitted_method, band


def _resolve_method(method: Method, plan: FitPlan) -> Method:
    """Without a forest, the quantile method calibrates the quantiles that the model predicts."""
    has_forest = Need.FOREST in plan.trainer.capabilities
    return ModelQuantiles() if isinstance(method, Quantile) and not has_forest else method


def _infer_support(method: Method, dataset: LabeledDataset, limits: Any) -> Support:
    """Each of the user's `limits`, even an infinite one, replaces the inferred limit."""
    if not method.learns_support:
        return Support.from_bounds()
    support = Support.infer_from_targets(dataset.y, dataset.groups)
    return support if limits is None else support.replace_bounds(*limits)


def _make_method_data(
    method: Method, plan: FitPlan, split: CalibrationSplit, features: np.ndarray
) -> Sample:
    rows, model, bagged = split.method_rows, split.trained.model, split.trained.bagged
    targets = np.asarray(model.target_scale.normalize(rows.dataset.y))
    sample_weight = rows.dataset.weights if bagged is None else bagged.dataset.weights
    training = weights = None
    # The target range comes from rows that are not scored, if there are any.
    range_targets = np.asarray(model.leaf_values) if isinstance(model, Forest) else targets
    if bagged is not None:
        range_targets = np.asarray(model.target_scale.normalize(bagged.dataset.y))
    if bagged is not None and method.most_features is None:
        training = TrainingRows(to_features(bagged.features), range_targets)
        if method.needs == Need.TRAINING_ROWS:
            estimator, forest = bagged.estimator, bagged.forest
            weights = recover_leaf_weights(estimator, forest, training.features, sample_weight)
    outputs, spread = rows.outputs
    return Sample(
        rows=Rows(features, outputs[:, 0], spread, model, outputs=outputs, inputs=rows.inputs),
        targets=targets,
        groups=rows.dataset.groups,
        target_range=float(np.ptp(range_targets)) or 1.0,
        out_of_bag=rows.out_of_bag,
        training=training,
        # Errors of time-ordered folds are not those of the final model, so they cannot correct it.
        frozen=plan.trainer.components.frozen or split.scoring_model is not None,
        seed=plan.seed,
        constrained=is_constrained(plan.trainer.components.final, sample_weight),
        leaf_weights=weights,
        left_out_by=rows.left_out_by,
    )


def _make_calibration_rows(
    scoring: BandScoring, band: Band, rows: HeldOutPredictions
) -> RegressionCalibrationRows:
    half_width = scoring.margin_floor.compute_min_half_width(rows.outputs.spread, band.prediction)
    return RegressionCalibrationRows(
        band=band,
        min_half_width=np.asarray(half_width),
        targets=rows.dataset.y,
        categories=rows.dataset.categories,
        groups=rows.dataset.groups,
        features=rows.features,
        weights=None,
        cross_fitted=rows.is_cross_fitted,
    )


def _make_result(
    calibrated: PredictorWithScores, held_out: HeldOutModel, attributes: dict
) -> CalibrationResult:
    scoring, row_indices = calibrated.predictor.scoring, held_out.rows.dataset.row_indices
    confidences, bin_count = scoring.rule.confidences, scoring.binning.n_bins
    scored = ScoredTarget(calibrated.scores, row_indices, confidences, bin_count)
    predictor = calibrate_masked_intervals(calibrated.predictor, held_out)
    return CalibrationResult(predictor, attributes, scored)
