"""A calibrated regressor as one pytree, for `jit`, `vmap`, `grad` and sharding."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibration_outputs import CalibrationOutputs, LabeledOutputs
from jaxcp.conformal.calibration_subsample import CalibrationSubsample, SubsampleArrays
from jaxcp.conformal.calibrators.base import CalibrationScores, Calibrator
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.calibrators.weighted import WeightedCalibrator, WeightFunction, make_calibrator
from jaxcp.conformal.mixture import Mixture
from jaxcp.conformal.partition import Partition, find_distinct_labels
from jaxcp.conformal.ranks import Confidence, Level, parse_levels
from jaxcp.conformal.sample_size_checks import warn_if_unbounded
from jaxcp.conformal.scorers import MixtureScorer, make_interval_scorer, make_signed_scorer
from jaxcp.data.arrays import Vector, validate_numeric_vector
from jaxcp.data.frames import Table
from jaxcp.data.support import CensoringIntervals, Support
from jaxcp.data.target_scale import TargetScale
from jaxcp.methods.base import Rule
from jaxcp.predictors.band_scoring import BandScoring, find_nearest_bands
from jaxcp.predictors.base import CalibratedPredictor, move_levels_first
from jaxcp.predictors.op_cache import get_cached_op
from jaxcp.predictors.regression_ops import (
    CdfOp,
    IntervalOp,
    PointOp,
    PValueOp,
    QuantileOp,
    stack_centre_and_scales,
)
from jaxcp.predictors.support_scope import SupportScope
from jaxcp.predictors.target_transform import (
    CandidateTargets,
    TargetTransform,
    sample_latent_targets,
)
from jaxcp.runtime.arrays import AxisSize, Tensor
from jaxcp.runtime.batching.batches import map_rows


class RegressionCalibrationRows(NamedTuple):
    band: Band
    """NumPy arrays. No row's band depends on its target."""
    min_half_width: Float[np.ndarray, " rows"]
    targets: Float[np.ndarray, " rows"]
    """In the target's original units."""
    categories: Shaped[np.ndarray, " rows"] | None
    groups: Int[np.ndarray, " rows"]
    features: Float32[np.ndarray, "rows features"] | None
    weights: Float[np.ndarray, " rows"] | None
    cross_fitted: bool


class Predictor(CalibratedPredictor):
    """A model, a fitted method and their calibration.

    Its methods take numeric rows, as `model.encode` returns them, and return float32 JAX arrays.
    They can be traced in the rows, the candidate targets and the predictor; levels are static. Each
    takes the keywords `categories`, the rows' labels, if the model was calibrated per category, and
    `prediction`, the model's output, if the model is not compiled to arrays.

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(200, random_state=0)
        >>> model = jaxcp.ConformalRegressor(RandomForestRegressor(30), method="absolute").fit(X, y)
        >>> jax.jit(lambda predictor, X: predictor.interval(X, 0.9))(model.predictor_, X[:3]).shape
        (3, 2)
    """

    scoring: BandScoring
    labels: tuple[Hashable, ...] = eqx.field(static=True)
    calibrator: Calibrator
    """Calibrated on two-sided scores, for intervals and p-values."""
    distribution: RankCalibrator | WeightedCalibrator
    """Calibrated on the same rows' signed scores, for quantiles and the distribution function."""
    limits: Float[Tensor, "2"]
    """The lowest and the highest possible target, which may be infinite."""
    support: Support
    """The possible values inferred from the targets. Outputs are restricted to them."""
    calibration_outputs: CalibrationOutputs | None = None
    """The calibration rows' centres, side scales and targets, for selection. None if the rows are
    weighted or come from a version 1 file.
    """
    subsample: CalibrationSubsample | None = None
    """A subsample of the calibration features and scores, for `reweight` and drift tests."""

    exportable_methods: ClassVar = "interval", "predict", "quantiles", "cdf", "p_values"

    @classmethod
    def _from_calibration_rows(
        cls,
        scoring: BandScoring,
        rows: RegressionCalibrationRows,
        limits: Float[np.ndarray, "2"],
        inferred_support: Support,
        calibrator_factory: Callable[[CalibrationScores], Calibrator] = make_calibrator,
    ) -> "PredictorWithScores":
        """Calibrate on `rows`, relaxing `inferred_support` to include their targets."""
        if not (rows.band.scale > 0).all():
            raise ValueError(
                f"The method returned the scale {rows.band.scale.min()}. Make its rule return a "
                "positive scale for every row."
            )
        partition = Partition(find_distinct_labels(rows.categories), scoring.binning)
        codes = partition.encode(rows.categories, len(rows.targets))
        categories = scoring.assign_categories(rows.band, codes)
        support = inferred_support.relax_to_include(rows.targets)
        transform = TargetTransform(scoring.model.target_scale, limits, support)
        out_of_support = inferred_support.find_out_of_support(rows.targets, rows.groups)
        metadata = partition.category_count, rows.groups, rows.weights, rows.cross_fitted
        pools = partition.assign_pools(codes)
        scores, signed = (
            CalibrationScores(values, categories, *metadata, pools=pools)
            for values in _compute_scores(rows, transform, out_of_support)
        )
        calibrator, distribution = calibrator_factory(scores), make_calibrator(signed)
        outputs = None
        if rows.weights is None:
            centre_and_scales = np.asarray(stack_centre_and_scales(rows.band), np.float32)
            labeled = LabeledOutputs(centre_and_scales, rows.targets)
            outputs = CalibrationOutputs.from_groups(labeled, codes, partition.n_codes, rows.groups)
        subsample = CalibrationSubsample.from_scores(rows.features, scores, signed)
        fields = calibrator, distribution, limits, support, outputs, subsample
        scope = SupportScope.from_calibration(transform, rows.band.prediction, rows.targets)
        scoring = dataclasses.replace(scoring, support_scope=scope)
        return PredictorWithScores(cls(scoring, partition.labels, *fields), scores)

    def with_weights(self, rows: SubsampleArrays, weight_function: WeightFunction) -> Self:
        """Return a copy calibrated on the weighted subsample `rows`."""
        category_count = self.partition.category_count
        calibrator, distribution = (
            WeightedCalibrator.from_scores(rows.to_scores(columns, category_count), weight_function)
            for columns in (slice(-1), slice(-1, None))
        )
        return dataclasses.replace(
            self, calibrator=calibrator, distribution=distribution, calibration_outputs=None
        )

    @property
    def rule(self) -> Rule:
        return self.scoring.rule

    @property
    def target_scale(self) -> TargetScale:
        return self.scoring.model.target_scale

    def predict(self, X: Table, *, prediction: Table | None = None) -> Float[Array, " rows"]:
        """Return the point prediction for each row of `X`."""
        return self.make_point_op().run_on_device(self.forest.inputs_from_arrays(X, prediction))

    def interval(
        self,
        X: Table,
        confidence: Confidence = 0.9,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
        assurance: Level | None = None,
    ) -> Float[Array, "*levels rows 2"]:
        """Return lower and upper bounds for each row of `X`, at one or several confidences."""
        op = get_cached_op(self, self.make_interval_op, confidence, assurance)
        intervals = op.run_on_device(*self._encode_inputs(X, categories, prediction))
        return move_levels_first(intervals.bounds, confidence)

    def quantiles(
        self,
        X: Table,
        levels: Confidence,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, "rows levels"]:
        """Return predictive quantiles for each row of `X`. Each is a valid one-sided bound."""
        op = self.make_quantile_op(levels)
        return op.run_on_device(*self._encode_inputs(X, categories, prediction))

    def cdf(
        self,
        X: Table,
        y: Vector,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, " rows"]:
        """Return the probability that the target is at most `y`, a scalar or one value per row."""
        inputs, codes = self._encode_inputs(X, categories, prediction)
        candidates = self.encode_candidates(y, inputs.features.shape[0])
        return self.make_cdf_op().run_on_device(inputs, codes, candidates)

    def p_values(
        self,
        X: Table,
        y: Vector,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, " rows"]:
        """Return the conformal p-value of the candidate `y`, a scalar or one value per row."""
        inputs, codes = self._encode_inputs(X, categories, prediction)
        candidates = self.encode_candidates(y, inputs.features.shape[0])
        return self.make_p_value_op().run_on_device(inputs, codes, candidates)

    def make_point_op(self) -> PointOp:
        return PointOp(self.scoring, self.target_transform)

    def make_interval_op(
        self, confidence: Confidence, assurance: Level | None = None
    ) -> IntervalOp:
        levels = parse_levels(confidence)
        bands = find_nearest_bands(self.rule, levels)
        thresholds = self._compute_thresholds(levels, bands, assurance)
        self._warn_if_unbounded(self.get_category_names, max(levels), assurance)
        is_single_level = np.ndim(confidence) == 0
        return IntervalOp(self.scoring, self.target_transform, *thresholds, bands, is_single_level)

    def make_quantile_op(self, levels: Confidence) -> QuantileOp:
        exact_levels = parse_levels(levels, "levels")
        extreme_level = max(max(exact_levels), 1 - min(exact_levels))
        sizes = self.distribution.get_sample_sizes()
        warn_if_unbounded(sizes, self.get_category_names, extreme_level)
        is_upper_bound = np.array([2 * level >= 1 for level in exact_levels])
        thresholds = self.distribution.make_quantile_thresholds(exact_levels)
        ranked = self.masked_distribution
        masked = None if ranked is None else ranked.make_quantile_thresholds(exact_levels)
        return QuantileOp(self.scoring, self.target_transform, thresholds, masked, is_upper_bound)

    def make_cdf_op(self) -> CdfOp:
        return CdfOp(self.scoring, self.distribution, self.masked_distribution)

    def make_p_value_op(self) -> PValueOp:
        calibrator = self.calibrator.select_band(self.scoring.central_band)
        return PValueOp(self.scoring, calibrator, self.masked and self.masked.calibrator)

    def encode_candidates(self, y: Vector, row_count: AxisSize) -> CandidateTargets:
        """Broadcast and normalise the candidate targets `y`, which may be infinite."""
        targets: Tensor
        if isinstance(y, jax.Array):
            if y.shape not in ((), (row_count,)):
                raise ValueError(f"y has shape {y.shape}. Pass one number, or one for each row.")
            targets = jnp.broadcast_to(y, (row_count,))
        else:
            values = np.full(row_count, y) if np.ndim(y) == 0 else y
            targets = validate_numeric_vector(values, row_count, "y")
            if np.isnan(targets).any():
                raise ValueError("y contains NaN. Pass a candidate target for every row.")
        return CandidateTargets.from_targets(targets, self.target_transform)

    @property
    def masked_distribution(self) -> RankCalibrator | None:
        return self.masked and self.masked.distribution

    @property
    def target_transform(self) -> TargetTransform:
        return TargetTransform(self.target_scale, self.limits, self.support)


class PredictorWithScores(NamedTuple):
    predictor: Predictor
    scores: CalibrationScores
    """The two-sided scores, in row order."""


def _compute_scores(
    rows: RegressionCalibrationRows,
    transform: TargetTransform,
    out_of_support: Bool[np.ndarray, " rows"],
) -> tuple[Float[np.ndarray, "bands rows"], Float[np.ndarray, "1 rows"]]:
    """Return the two-sided and signed scores. Out-of-support rows, never covered, score inf."""
    values = targets = transform.scale.normalize(rows.targets)
    mixture, cells = rows.band.mixture, transform.compute_censoring_intervals(rows.targets)
    if mixture is not None and (cells.low < cells.high).any():
        uniforms = np.random.default_rng(0).random(len(targets), np.float32)
        by_row = jax.tree.map(np.transpose, mixture)
        values = map_rows(_sample_latent_by_row, (), by_row, cells, uniforms)
    scorer = make_interval_scorer(rows.band, rows.min_half_width)
    two_sided = scorer.compute_scores(values if isinstance(scorer, MixtureScorer) else targets)
    signed = make_signed_scorer(scorer).compute_scores(values)
    signed = np.asarray(np.where(out_of_support, np.copysign(np.float32(np.inf), signed), signed))
    return np.where(out_of_support, np.float32(np.inf), two_sided), signed


def _sample_latent_by_row(
    _shared: tuple, by_row: Mixture, cells: CensoringIntervals, uniforms: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    return sample_latent_targets(jax.tree.map(jnp.transpose, by_row), cells, uniforms)
