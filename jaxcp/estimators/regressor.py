"""Prediction intervals and distributions for a regressor."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from sklearn.base import RegressorMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.utils.validation import check_is_fitted

from jaxcp.conformal.partition import Bins
from jaxcp.conformal.ranks import Confidence, Level
from jaxcp.data.arrays import RowFloats, Vector, validate_targets
from jaxcp.data.frames import Frame, Table, make_frame_like
from jaxcp.decisions.selection import detect_target_outliers, select_by_target
from jaxcp.estimators.base import ConformalEstimator
from jaxcp.estimators.level_columns import expand_level_columns
from jaxcp.estimators.multioutput import check_single_target, get_targets, map_over_targets
from jaxcp.estimators.width_groups import group_width_factors
from jaxcp.methods import METHODS
from jaxcp.methods.base import Method, get_standard_error_model
from jaxcp.models.external import Estimator
from jaxcp.predictors.base import move_levels_first
from jaxcp.predictors.joint_predictor import CoverageTarget
from jaxcp.predictors.op_cache import get_cached_op
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.regression_ops import Intervals, SampleOp, ScaleOp, WidthFactorOp
from jaxcp.storage.schema.estimators import SavedRegressor
from jaxcp.training.holdouts import CalibrationSplit
from jaxcp.training.masking import HeldOutModel
from jaxcp.training.planning import (
    DEFAULT_TREE_COUNT,
    Calibration,
    CalibrationResult,
    FitPlan,
    RandomState,
    draw_seed,
)
from jaxcp.training.regression import (
    calibrate_regressor,
    check_regression_plan,
    parse_limits,
    recalibrate_regressor,
)


class ConformalRegressor(RegressorMixin, ConformalEstimator[Predictor]):
    """A regressor whose intervals contain a new row's target with a chosen probability.

    The guarantee is marginal, over rows that are exchangeable with the calibration rows.
    After a `fit` on several targets, every result has a target axis after the row axis.

    Args:
        estimator: None is a forest of 500 trees that tries a third of the features per split.
            Any other regressor or pipeline is cloned and fitted, unless it is a `FrozenEstimator`,
            a native booster or the path of a booster's file. A list holds quantile models.
        method: a name in `jaxcp.methods.METHODS`, or a `Method` object.
        calibration: `"oob"` scores each training row with its out-of-bag trees. `"cross"`
            cross-fits on five folds; an integer or a splitter sets other folds. `"split"` holds
            out a quarter of the rows, or all of them for a frozen estimator, and a float sets the
            fraction; these have the exact guarantee. `"auto"` is `"oob"` where that is valid, and
            otherwise `"cross"`.
        bins: the number of bins of the prediction to calibrate separately, or a `Bins`.
        categories: the name of a column of `X`, or its index in an array. Coverage then holds
            within each of its labels, which every call reads from `X`.
        limits: the known (lowest, highest) values of the target. The default method infers a limit
            that is None: a target that is never negative gets no negative bound. An infinite limit
            disables that, and two also disable an inferred grid. For several targets, pass one
            shared pair or a list of pairs.
        n_jobs: the number of threads for training and for the CPU kernels; -1 uses all cores.
        random_state: seeds the forest, the split and the method.

    Attributes:
        estimator_: the fitted model. With folds that are not time-ordered, `estimators_` holds one
            per fold instead.
        array_path_: whether the model runs as arrays, and so can be compiled, exported and saved.
        array_obstacle_: the reason, if it does not.
        forest_: the model's `Forest`, or None if it is not a forest.
        predictor_: the `Predictor`, a pytree for `jit`, `vmap` and `grad`.
        oob_predictions_: with `"oob"`, the out-of-bag prediction of each training row.
        regressors_: with several targets, a fitted single-target regressor for each.
        target_names_: the column names of `y`, or else y0, y1 and so on.

    Example:
        >>> from sklearn.datasets import make_friedman1
        >>> X, y = make_friedman1(300, noise=1, random_state=0)
        >>> model = ConformalRegressor(RandomForestRegressor(40), random_state=0)
        >>> lower, upper = model.fit(X[:200], y[:200]).predict_interval(X[200:], confidence=0.9).T
        >>> bool(np.mean((lower <= y[200:]) & (y[200:] <= upper)) > 0.8)
        True
        >>> model.predict_quantiles(X[200:], [0.1, 0.5, 0.9]).shape
        (100, 3)
    """

    regressors_: list[Any]
    target_names_: list[Hashable]
    _saved_type = SavedRegressor
    _method_type, _methods_by_name = Method, METHODS
    _supports_multiple_targets = True

    def __init__(
        self,
        estimator: Estimator = None,
        *,
        method: str | Method = "adaptive",
        calibration: Calibration = "auto",
        bins: int | Bins | None = None,
        categories: Hashable | None = None,
        limits: Sequence[Any] | None = None,
        n_jobs: int | None = -1,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.calibration = calibration
        self.bins = bins
        self.categories = categories
        self.limits = limits
        self.n_jobs = n_jobs
        self.random_state = random_state

    @map_over_targets
    def predict(self, X: Table, *, categories: Vector | None = None) -> Float[np.ndarray, " rows"]:
        """Predict the target of each row.

        Args:
            X: rows with the training columns.
            categories: ignored, since the point prediction does not depend on them.
        """
        return self._run_op(self.predictor_.make_point_op(), X)

    def predict_interval(
        self,
        X: Table,
        confidence: Confidence = 0.9,
        *,
        categories: Vector | None = None,
        assurance: Level | None = None,
        joint: bool = True,
    ) -> Float[np.ndarray, "*rows 2"]:
        """Predict intervals that contain a new row's target with probability `confidence`.

        Args:
            X: rows with the training columns.
            confidence: one level between 0 and 1, or a list of them.
            categories: each row's label, if the model was calibrated per category.
            assurance: the probability that this fitted model's coverage is at least `confidence`.
                If None, the coverage holds on average over calibration sets.
            joint: with several targets, whether `confidence` applies to covering all of them at
                once. If False, it applies to each target separately.

        Returns:
            Lower and upper bounds, shape (rows, 2); for several levels, (levels, rows, 2). For
            several targets, (rows, targets, 2) or (levels, rows, targets, 2).
        """
        coverage = CoverageTarget(confidence, assurance)
        intervals = self._predict_per_target(X, coverage, categories, joint)
        bounds = [np.asarray(move_levels_first(result.bounds, confidence)) for result in intervals]
        return get_targets(self).stack_results(bounds, axis=-2)

    def predict_table(
        self,
        X: Table,
        confidence: Confidence = 0.9,
        *,
        categories: Vector | None = None,
        assurance: Level | None = None,
        joint: bool = True,
    ) -> Frame:
        """Predict targets with their intervals. The arguments are those of `predict_interval`.

        Returns:
            A frame of `prediction`, `lower` and `upper`: polars for polars input, else pandas.
            A list of confidences gives bounds for each, such as `lower_0.8` and `upper_0.8`.
            Several targets have `NAME_prediction`, `NAME_lower` and `NAME_upper` each.
        """
        coverage = CoverageTarget(confidence, assurance)
        tables = []
        for prediction, bounds in self._predict_per_target(X, coverage, categories, joint):
            bounds = move_levels_first(bounds, confidence)
            columns = {"lower": bounds[..., 0], "upper": bounds[..., 1]}
            tables.append({"prediction": prediction} | expand_level_columns(columns, confidence))
        return make_frame_like(X, get_targets(self).merge_tables(tables))

    def confidence_for_each_target(self, confidence: Confidence = 0.9) -> Confidence:
        """Return the confidence of each target's interval that gives a joint `confidence`."""
        check_is_fitted(self)
        return get_targets(self).get_marginal_coverage(CoverageTarget(confidence, None)).confidence

    @map_over_targets
    def predict_p_values(
        self, X: Table, y: Vector, *, categories: Vector | None = None
    ) -> Float[np.ndarray, " rows"]:
        """Compute p-values of candidate targets. Those above 1 - c are in the interval at level c.

        Args:
            X: rows with the training columns.
            y: a candidate target for each row, or one for all.
            categories: each row's label, if the model was calibrated per category.
        """
        batch = self._make_batch(X, categories)
        candidates = self.predictor_.encode_candidates(y, batch.row_count)
        return batch.run_op(self.predictor_.make_p_value_op(), candidates)

    @map_over_targets
    def predict_quantiles(
        self, X: Table, levels: Confidence, *, categories: Vector | None = None
    ) -> Float[np.ndarray, "rows levels"]:
        """Predict quantiles of each row's distribution, shape (rows, levels). They never cross.

        Each is a one-sided bound: the target lies below the 0.95 quantile, or above the 0.05
        quantile, with probability at least 0.95.

        Args:
            X: rows with the training columns.
            levels: one level between 0 and 1, or a list of them.
            categories: each row's label, if the model was calibrated per category.
        """
        return self._make_batch(X, categories).run_op(self.predictor_.make_quantile_op(levels))

    @map_over_targets
    def predict_cdf(
        self, X: Table, y: Vector, *, categories: Vector | None = None
    ) -> Float[np.ndarray, " rows"]:
        """Return each row's probability of a target at most `y`. See `predict_p_values`."""
        batch = self._make_batch(X, categories)
        candidates = self.predictor_.encode_candidates(y, batch.row_count)
        return batch.run_op(self.predictor_.make_cdf_op(), candidates)

    def predict_samples(
        self,
        X: Table,
        count: int = 100,
        *,
        categories: Vector | None = None,
        random_state: RandomState = None,
    ) -> Float[np.ndarray, "*rows count"]:
        """Draw random samples from each row's predictive distribution.

        All samples are independent, so they do not reflect correlated errors between rows or
        between targets.

        Args:
            X: rows with the training columns.
            count: the number of samples per row.
            categories: each row's label, if the model was calibrated per category.
            random_state: the same seed gives the same samples for the same batch.

        Returns:
            An array of shape (rows, count), or (rows, targets, count).
        """
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"count is {count!r}. Pass a positive integer.")
        targets = get_targets(self)
        regressors: tuple[ConformalRegressor, ...] = targets.estimators
        generators = targets.make_generators(draw_seed(random_state))
        samples = [
            regressor._draw_samples(X, int(count), categories, generator)
            for regressor, generator in zip(regressors, generators, strict=True)
        ]
        return targets.stack_results(samples, axis=1)

    def explain_width(self, X: Table, *, grouped: bool = False) -> Frame:
        """Attribute each row's interval width to the signals and the features.

        The product of a row's factors is its width at 90% relative to an average row's, before
        calibration and before any floor, cap or grid. A feature's column holds only its direct
        effect: it also acts through the signals, such as the spread of the trees.

        Args:
            X: rows with the training columns.
            grouped: whether to multiply related columns into five groups, with the same product.

        Returns:
            A frame with a column for each signal, and then one named `feature NAME` for each
            feature. A factor of 2 doubles the width, and 1 leaves it unchanged.
        """
        check_single_target(self, "explain_width")
        by_signal, by_feature = self._run_op(WidthFactorOp(self.predictor_.scoring), X)
        if grouped:
            return make_frame_like(X, group_width_factors(by_signal, by_feature))
        encoding = self.input_encoder_.encoding
        names = (encoding and encoding.names) or range(by_feature.shape[1])
        labels = (f"feature {name}" for name in names)
        return make_frame_like(X, by_signal | dict(zip(labels, by_feature.T, strict=True)))

    @map_over_targets
    def predict_standard_error(
        self, X: Table, *, method: str = "infinitesimal"
    ) -> Float[np.ndarray, "rows *targets"]:
        """Estimate the standard deviation of the result of `predict` over training sets.

        This is not the spread of a new observation. If the conformal method corrects the forest's
        prediction, the variance of the correction is included.

        Args:
            X: the rows to predict.
            method: the estimator of the forest's variance, as for `jaxcp.standard_error`.
        """
        forest_errors = super().predict_standard_error(X, method=method)
        scoring = self.predictor_.scoring
        if (error_model := get_standard_error_model(scoring.rule)) is None:
            return forest_errors
        scales = self._run_op(ScaleOp(scoring), X)
        return error_model.compute_standard_error(forest_errors, scales)

    def select(
        self,
        X: Table,
        *,
        above: object = None,
        below: object = None,
        false_share: Level = 0.1,
        categories: Vector | None = None,
    ) -> Bool[np.ndarray, " rows"]:
        """Select rows whose target is above or below a value, with a bounded false discovery rate.

        The batch is tested jointly, so each row's result depends on the other rows.

        Args:
            X: rows with the training columns.
            above: select rows whose target is greater than this number.
            below: select rows whose target is less than this number.
            false_share: the maximum false discovery rate: the expected fraction of false
                selections, over batches and calibration sets.
            categories: each row's label, if the model was calibrated per category.
        """
        check_single_target(self, "select")
        batch = self._make_batch(X, categories)
        return select_by_target(self.predictor_, batch, above, below, false_share)

    def flag_surprises(
        self, X: Table, y: Vector, *, false_share: Level = 0.1, categories: Vector | None = None
    ) -> Bool[np.ndarray, " rows"]:
        """Flag targets that are outliers given their features, with a bounded false discovery rate.

        Args:
            X: rows that the model was not trained on.
            y: their recorded targets.
            false_share: the maximum false discovery rate: the expected fraction of inliers among
                the flagged rows, over batches and calibration sets.
            categories: each row's label, if the model was calibrated per category.
        """
        check_single_target(self, "flag_surprises")
        batch = self._make_batch(X, categories)
        return detect_target_outliers(self.predictor_, batch, y, false_share)

    def _predict_per_target(
        self, X: Table, coverage: CoverageTarget, categories: Vector | None, joint: bool
    ) -> list[Intervals]:
        targets, results = get_targets(self), []
        coverage = targets.get_marginal_coverage(coverage) if joint else coverage
        regressor: ConformalRegressor
        for regressor in targets.estimators:
            batch, predictor = regressor._make_batch(X, categories), regressor.predictor_
            op = get_cached_op(predictor, predictor.make_interval_op, *coverage)
            results.append(batch.run_op(op))
        return results

    def _draw_samples(
        self, X: Table, sample_count: int, categories: Vector | None, generator: np.random.Generator
    ) -> Float[np.ndarray, "rows count"]:
        batch, predictor = self._make_batch(X, categories), self.predictor_
        ranked, masked = predictor.distribution.to_rank_calibrator(), predictor.masked_distribution
        op = SampleOp(predictor.scoring, predictor.target_transform, ranked, masked, sample_count)
        return batch.run_op(op, generator.random((batch.row_count, sample_count), np.float32))

    def _make_default_forest(self) -> Estimator:
        return RandomForestRegressor(DEFAULT_TREE_COUNT, max_features=1 / 3)

    def _check_targets(self, y: Vector, row_count: int, classes: np.ndarray | None) -> RowFloats:
        targets = validate_targets(y, row_count)
        lowest, highest = parse_limits(self.limits)
        if targets.min() < lowest or targets.max() > highest:
            raise ValueError(
                f"y ranges from {targets.min()} to {targets.max()}, outside limits={self.limits}. "
                "Widen the limits or correct those targets."
            )
        return targets

    def _check_plan(self, plan: FitPlan, y: RowFloats) -> None:
        check_regression_plan(plan, self._resolve_method())

    def _calibrate(self, plan: FitPlan, split: CalibrationSplit) -> CalibrationResult:
        return calibrate_regressor(plan, split, self._resolve_method(), self.limits)

    def _calibrate_held_out(self, held_out: HeldOutModel) -> CalibrationResult:
        return recalibrate_regressor(self.predictor_, held_out, self.limits)
