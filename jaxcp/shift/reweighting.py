"""Recalibrates a predictor for covariate shift, from unlabelled test rows."""

from typing import TypeVar

import numpy as np

from jaxcp.conformal.calibration_subsample import CalibrationSubsample, SubsampleArrays
from jaxcp.conformal.calibrators.weighted import (
    PERCENTILES,
    DensityRatio,
    WeightFunction,
    compute_log_ratios,
)
from jaxcp.data.arrays import HostFeatures, mask_infinities
from jaxcp.data.frames import Table, take_rows
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.shift.density_ratio import CallableRatio, estimate_density_ratio
from jaxcp.training.wrappers.input_encoder import InputEncoder

MIN_ROW_COUNT = 20  # of calibration rows and of test rows, to estimate a density ratio
MIN_EFFECTIVE_SAMPLE_SIZE = 100  # a coverage of 90% then has a standard error of 3 points
MAX_WEIGHT = 1e20
MAX_TEST_ROW_COUNT = 2**13

AnyPredictor = TypeVar("AnyPredictor", Predictor, SetPredictor)


def get_calibration_subsample(
    encoder: InputEncoder, predictor: Predictor | SetPredictor
) -> CalibrationSubsample:
    if encoder.encoding is None:
        raise ValueError(
            "The wrapped model reads its own features, so jaxcp has none to compare. Use a forest, "
            "boosted trees, or a regression method that learns from features, such as 'adaptive'."
        )
    if predictor.subsample is None:
        raise ValueError(
            "This model does not store its calibration rows' features: it was saved by release "
            "0.1.0, or it has over 16,384 features or a large sparse matrix. Call recalibrate with "
            "new rows, or fit again with fewer features."
        )
    return predictor.subsample


def reweight_predictor(
    predictor: AnyPredictor, encoder: InputEncoder, X: Table, weights: object, model_name: str
) -> AnyPredictor:
    """Weight the calibration rows by the function `weights`, or by an estimated density ratio."""
    subsample = get_calibration_subsample(encoder, predictor)
    if subsample.is_marginal:
        raise ValueError(
            "reweight needs the calibration rows, and this model was loaded from a file without "
            "them. Save the fitted model with save(path, include_calibration_rows=True), or call "
            "recalibrate with new rows."
        )
    X = encoder.columns.select(X, model_name)
    if not X.shape[0]:
        raise ValueError("X is empty. Pass rows like those that will be predicted.")
    if X.shape[0] > MAX_TEST_ROW_COUNT:
        indices = np.random.default_rng(0).choice(X.shape[0], MAX_TEST_ROW_COUNT, replace=False)
        X = take_rows(X, np.sort(indices))
    test_features = mask_infinities(encoder.encode_features(X, model_name).astype(np.float32))
    rows = subsample.to_rows()
    if weights is not None:
        ratio = _validate_weights(weights, rows, test_features)
    elif min(len(rows.features), len(test_features)) >= MIN_ROW_COUNT:
        ratio = estimate_density_ratio(rows.features, rows.weights, test_features)
    else:
        raise ValueError(
            f"Estimating weights needs {MIN_ROW_COUNT} new rows and as many calibration rows, but "
            f"there are {len(test_features)} and {len(rows.features)}. Pass more rows, or pass "
            "weights=."
        )
    calibration_logs = compute_log_ratios(ratio, rows.features)
    test_logs = compute_log_ratios(ratio, test_features)
    unit_log_ratio = calibration_logs.max()
    test_weights = np.exp(np.minimum(test_logs - unit_log_ratio, np.log(MAX_WEIGHT)))
    percentiles = np.percentile(test_weights, PERCENTILES, method="inverted_cdf").astype(np.float32)
    weight_function = WeightFunction(ratio, np.asarray(unit_log_ratio, np.float32), percentiles)

    row_weights = rows.weights * np.exp(calibration_logs - unit_log_ratio)
    result = predictor.with_weights(rows._replace(weights=row_weights), weight_function)
    sample_size = result.calibrator.get_effective_sample_size()
    if sample_size < min(MIN_EFFECTIVE_SAMPLE_SIZE, len(row_weights) / 2):
        warn_at_caller(
            f"Few calibration rows resemble the new ones: {len(row_weights):,} have an effective "
            f"sample size of {sample_size:.3g}, so the coverage is uncertain. Drop any date or ID "
            "column, or label some new rows and call recalibrate."
        )
    return result


def _validate_weights(
    weights: object, rows: SubsampleArrays, test_features: HostFeatures
) -> DensityRatio:
    if not callable(weights):
        raise TypeError(
            "weights must be a function of the features, because each new row needs a weight too. "
            "To weight labelled rows by an array, pass it to recalibrate as sample_weight."
        )
    for features in (test_features, rows.features):
        values = np.asarray(weights(features.copy()), float)
        if values.shape != (len(features),) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"weights must return a finite number, not negative, for each of {len(features)} "
                f"rows, but returned {values!r:.80} of shape {values.shape}. Correct the function."
            )
    if not values.any():
        raise ValueError("weights is 0 for every calibration row. Label new rows and recalibrate.")
    return CallableRatio(weights)
