"""Tests whether new rows are exchangeable with a model's calibration rows."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcp.conformal.ranks import parse_levels
from jaxcp.data.arrays import Vector, mask_infinities, validate_vector
from jaxcp.data.frames import Table, take_rows
from jaxcp.estimators.classifier import ConformalClassifier
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.estimators.stream_checks import (
    check_conformal,
    check_later_targets,
    encode_known_classes,
    unwrap_online,
)
from jaxcp.shift.drift_statistics import compute_score_log_capital, detect_feature_drift
from jaxcp.shift.reweighting import get_calibration_subsample
from jaxcp.training.datasets import encode_groups


@dataclasses.dataclass(frozen=True)
class DriftReport:
    """The result of `drift_test`.

    Attributes:
        p_value: the smallest false-alarm rate at which these rows raise an alarm.
        alarm: the 0-based index of the row that raised the alarm, or None.
        features: the names, or else the indices, of the features that drifted, the most significant
            first. None if the model does not store its calibration rows' features.
        evidence: the base-10 logarithm of the martingale after each row. With a `false_alarm_rate`
            of 0.01, the alarm is raised when it reaches 2.
    """

    p_value: float
    alarm: int | None
    features: tuple[Hashable, ...] | None
    false_alarm_rate: float
    evidence: Float[np.ndarray, " rows"] = dataclasses.field(repr=False)


def drift_test(
    model: Any,
    X: Table,
    y: Vector | None = None,
    *,
    false_alarm_rate: float = 0.01,
    categories: Vector | None = None,
    groups: Vector | None = None,
    random_state: int = 0,
) -> DriftReport:
    """Test rows sequentially for a change in distribution since calibration.

    With `y`, it tests the model's errors, and without `y` the features. The test may be repeated as
    the same stream grows: `false_alarm_rate` holds for all the repetitions together.

    Args:
        model: a fitted `ConformalRegressor` or `ConformalClassifier`. For an `Online`, the wrapped
            model is tested, without the online corrections.
        X: rows that the model has not seen, the oldest first.
        y: their targets, if they are known.
        false_alarm_rate: the maximum probability of an alarm on a stream of any length whose rows
            are exchangeable with the calibration rows.
        categories: each row's label, if the model was calibrated per category.
        groups: a label shared by dependent rows. Only the first row of each group is tested.
        random_state: seeds the tie-breaking. Keep it fixed as the stream grows.

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(500, noise=1, random_state=0)
        >>> forest = RandomForestRegressor(30, random_state=0)
        >>> model = jaxcp.ConformalRegressor(forest, method="absolute").fit(X[:200], y[:200])
        >>> print(drift_test(model, X[200:], y[200:]).alarm)
        None
        >>> X[300:, 7] += 0.5
        >>> drift_test(model, X[200:]).features
        (7,)
    """
    estimator: ConformalRegressor | ConformalClassifier = unwrap_online(model)
    check_conformal(estimator)
    encoder, predictor = estimator.input_encoder_, estimator.predictor_
    (rate,) = map(float, parse_levels([false_alarm_rate], "false_alarm_rate"))
    categories = None if y is None else estimator._resolve_categories(X, categories)
    X = encoder.columns.select(X, type(estimator).__name__)
    row_count = X.shape[0]
    if not row_count:
        raise ValueError("X is empty. Pass the rows to test.")
    group_codes = np.arange(row_count) if groups is None else encode_groups(groups, row_count)
    indices = np.sort(np.unique(group_codes, return_index=True)[1])  # each group's first row
    score_generator, feature_generator = np.random.default_rng(random_state).spawn(2)

    if y is not None:
        targets = check_later_targets(estimator, X, y)[indices]
        if isinstance(estimator, ConformalClassifier):
            targets = encode_known_classes(targets, estimator.classes_)
        if categories is not None:
            categories = validate_vector(categories, row_count, "categories")[indices]
    X = take_rows(X, indices) if len(indices) < row_count else X
    drifted = None
    if y is None or (encoder.encoding is not None and predictor.subsample is not None):
        marginals = get_calibration_subsample(encoder, predictor).to_marginals(predictor.calibrator)
        assert encoder.encoding is not None
        reference, features = np.asarray(marginals.features), mask_infinities(estimator.encode(X))
        capital, drifted = detect_feature_drift(
            encoder.encoding, reference, features, rate, feature_generator
        )
    if y is not None:
        batch = estimator._make_batch(X, categories)
        capital = compute_score_log_capital(predictor, batch, targets, score_generator)

    # A skipped row repeats the evidence of the last tested row.
    evidence = capital[np.searchsorted(indices, np.arange(row_count), "right") - 1] / np.log(10)
    alarms = np.flatnonzero(evidence >= -np.log10(rate))
    p_value = float(10.0 ** -max(evidence.max(), 0))
    return DriftReport(p_value, int(alarms[0]) if len(alarms) else None, drifted, rate, evidence)
