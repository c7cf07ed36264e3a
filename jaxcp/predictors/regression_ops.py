"""The prediction operations of a regressor. All use the same scorer, so they are consistent."""

from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcp.conformal.band import Band, Bounds
from jaxcp.conformal.calibrators.base import Calibrator, CalibratorQuery, IntegerRatio, Thresholds
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.calibrators.weighted import WeightedCalibrator
from jaxcp.conformal.scorers import SignedScorer
from jaxcp.methods.base import RuleWithWidthFactors, WidthFactors
from jaxcp.models.base import ModelInputs
from jaxcp.predictors.band_scoring import RULE_VALUES_PER_ROW, BandScoring
from jaxcp.predictors.base import Codes, PredictionOp
from jaxcp.predictors.target_transform import CandidateTargets, TargetTransform
from jaxcp.runtime.arrays import Tensor, get_namespace

# Not tuned: it defines the width, about that of a 90% interval, that `WidthFactorOp` explains.
HALF_WIDTH_IN_SCALES = 2.0


class Intervals(NamedTuple):
    prediction: Float[Tensor, " rows"]
    bounds: Float[Tensor, "rows *levels 2"]


class RowValues(NamedTuple):
    """Normalised values, with the prediction that determines whether the support applies."""

    prediction: Float[Tensor, " rows"]
    values: Float[Tensor, "rows *shape"]


class RegressionOp(PredictionOp):
    scoring: BandScoring

    @property
    def values_per_row(self) -> int:
        return RULE_VALUES_PER_ROW


class TargetValueOp(RegressionOp):
    """An op whose output is in the target's units."""

    transform: TargetTransform

    def get_row_transform(self, prediction: Float[Tensor, " rows"]) -> TargetTransform:
        is_exempt = self.scoring.support_scope.is_exempt(prediction)
        if isinstance(is_exempt, np.ndarray) and not is_exempt.any():
            return self.transform
        return self.transform._replace(is_exempt=is_exempt)


class PointOp(TargetValueOp):
    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> Array:
        # jit removes the rest of the band, including any neighbour search that only it uses.
        return self.scoring.compute_band(self.scoring.evaluate_model(inputs)).prediction

    def postprocess_outputs(self, outputs: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        return self.get_row_transform(outputs).denormalize(outputs)


class IntervalOp(TargetValueOp):
    thresholds: Thresholds
    masked_thresholds: Thresholds | None
    bands: Int[Tensor, " levels"]
    is_single_level: bool = eqx.field(static=True)

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> Intervals:
        query = self.scoring.build_query(inputs, codes, self.bands)
        bounds = _stack_bounds(self.thresholds.apply(query.to_two_sided()))
        if self.masked_thresholds is not None:
            masked = self.scoring.build_masked_query(inputs, query.rows)
            masked_bounds = _stack_bounds(self.masked_thresholds.apply(masked.query))
            bounds = masked.combine_bounds(bounds, masked_bounds, np.array([[[False, True]]]))
        bounds = bounds[:, 0] if self.is_single_level else bounds
        return Intervals(query.scorer.band.prediction, bounds)

    def postprocess_outputs(self, outputs: Intervals) -> Intervals:
        transform = self.get_row_transform(outputs.prediction)
        prediction = transform.denormalize(outputs.prediction)
        return Intervals(prediction, transform.denormalize_bounds(outputs.bounds))

    @property
    def values_per_row(self) -> int:
        return RULE_VALUES_PER_ROW + 4 * len(self.bands)


class QuantileOp(TargetValueOp):
    thresholds: Thresholds
    masked_thresholds: Thresholds | None
    is_upper_bound: Bool[Tensor, " levels"]

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> RowValues:
        query = self.scoring.build_query(inputs, codes)
        bounds = _stack_bounds(self.thresholds.apply(query.to_signed()))
        if self.masked_thresholds is not None:
            masked = self.scoring.build_masked_query(inputs, query.rows, signed=True)
            masked_bounds = _stack_bounds(self.masked_thresholds.apply(masked.query))
            is_upper_bound = self.is_upper_bound[None, :, None]
            bounds = masked.combine_bounds(bounds, masked_bounds, is_upper_bound)
        return RowValues(query.scorer.band.prediction, bounds)

    def postprocess_outputs(self, outputs: RowValues) -> Float[Tensor, "rows levels"]:
        bounds = self.get_row_transform(outputs.prediction).denormalize_bounds(outputs.values)
        xp = get_namespace(bounds)
        return xp.where(self.is_upper_bound[None], bounds[..., 1], bounds[..., 0])

    @property
    def values_per_row(self) -> int:
        return RULE_VALUES_PER_ROW + 4 * len(self.is_upper_bound)


class SampleOp(TargetValueOp):
    """Samples targets by inverting the signed scores of random calibration rows."""

    distribution: RankCalibrator
    masked_distribution: RankCalibrator | None
    sample_count: int = eqx.field(static=True)

    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: Float[Array, "rows samples"]
    ) -> RowValues:
        """`row_data` holds uniform draws between 0 and 1."""
        query = self.scoring.build_query(inputs, codes)
        draws = self._draw_targets(self.distribution, query.to_signed(), row_data)
        if self.masked_distribution is not None:
            masked = self.scoring.build_masked_query(inputs, query.rows, signed=True)
            masked_draws = self._draw_targets(self.masked_distribution, masked.query, row_data)
            draws = masked.combine_bounds(draws, masked_draws, row_data >= 0.5)
        return RowValues(query.scorer.band.prediction, draws)

    def _draw_targets(
        self,
        calibrator: RankCalibrator,
        query: CalibratorQuery,
        uniforms: Float[Array, "rows samples"],
    ) -> Float[Array, "rows samples"]:
        cumulative_weights = jnp.asarray(calibrator.cumulative_weights)[0]
        scores, categories = jnp.asarray(calibrator.scores)[0], query.categories
        edges, sizes = (
            cumulative_weights[calibrator.starts],
            jnp.diff(jnp.asarray(calibrator.starts)),
        )
        is_small = sizes[categories] < self.scoring.min_category_size
        first = jnp.where(is_small, 0, edges[categories])[None]
        total = jnp.where(is_small, edges[-1], calibrator.get_category_weights(categories))[None]
        positions = first + jnp.minimum(jnp.int32(uniforms.T * jnp.float32(total)), total - 1)
        drawn = scores[jnp.searchsorted(cumulative_weights, positions, side="right") - 1]
        finite = jnp.where(jnp.isfinite(scores), scores, np.nan)  # infinite if out of support
        drawn = drawn.clip(jnp.nanmin(finite), jnp.nanmax(finite))
        lower, upper = query.scorer.invert_thresholds(drawn)
        return (lower / 2 + upper / 2).T

    def postprocess_outputs(self, outputs: RowValues) -> Float[Tensor, "rows samples"]:
        return self.get_row_transform(outputs.prediction).denormalize_targets(outputs.values)

    @property
    def values_per_row(self) -> int:
        return RULE_VALUES_PER_ROW + 4 * self.sample_count


class SelectionInputs(NamedTuple):
    """The inputs of conformal selection for new rows, on the normalised scale."""

    centre_and_scales: Float[Tensor, "rows 3"]
    min_half_width: Float[Tensor, " rows"]


class SelectionOp(RegressionOp):
    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> SelectionInputs:
        scorer = self.scoring.build_query(inputs, codes).scorer
        # The calibration rows do not represent incomplete rows, so these rank last.
        is_incomplete = self.scoring.is_incomplete(inputs)
        min_half_width = jnp.where(is_incomplete, np.inf, scorer.min_half_width)
        return SelectionInputs(stack_centre_and_scales(scorer.band), min_half_width)


class ScaleOp(RegressionOp):
    """Computes the scale of each row's band, in the target's units."""

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> Array:
        return self.scoring.compute_band(self.scoring.evaluate_model(inputs)).scale

    def postprocess_outputs(self, outputs: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        return self.scoring.model.target_scale.denormalize_difference(outputs)


class WidthFactorOp(RegressionOp):
    """Computes log width factors, which `postprocess_outputs` exponentiates."""

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> WidthFactors:
        rows, scale = self.scoring.evaluate_model(inputs), self.scoring.model.target_scale
        factors = RuleWithWidthFactors.from_rule(self.scoring.rule).compute_width_factors(rows)
        if scale.transform is None:
            return factors
        # A target transformation rescales each interval, here relative to the median target's.
        band = self.scoring.compute_band(rows)
        half_width = HALF_WIDTH_IN_SCALES * band.scale
        row_width, median_width = (
            scale.denormalize(centre + half_width) - scale.denormalize(centre - half_width)
            for centre in (band.prediction, 0)
        )
        stretch = {"transformation of the target": jnp.log(row_width / median_width)}
        return factors._replace(by_signal=factors.by_signal | stretch)

    def postprocess_outputs(self, outputs: WidthFactors) -> WidthFactors:
        return jax.tree.map(lambda log_factors: np.exp(log_factors, dtype=float), outputs)

    @property
    def values_per_row(self) -> int:
        return 4 * RULE_VALUES_PER_ROW


class ProbabilityOp(RegressionOp):
    """An op whose output is an `IntegerRatio`."""

    def postprocess_outputs(self, outputs: IntegerRatio) -> Float[Tensor, " rows"]:
        return outputs.to_float()


class PValueOp(ProbabilityOp):
    calibrator: Calibrator
    masked_calibrator: RankCalibrator | None

    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: CandidateTargets
    ) -> IntegerRatio:
        query = self.scoring.build_query(inputs, codes)
        prediction = query.scorer.band.prediction
        candidates = row_data.select_by_exemption(self.scoring.support_scope.is_exempt(prediction))
        nearest = candidates.find_nearest_values(prediction)
        ratio = self.calibrator.compute_p_values(query.to_two_sided(), nearest)
        if self.masked_calibrator is not None:
            masked = self.scoring.build_masked_query(inputs, query.rows)
            nearest = candidates.find_nearest_values(query.rows.prediction + self.scoring.shift)
            masked_ratio = self.masked_calibrator.compute_p_values(masked.query, nearest)
            ratio = masked.combine_p_values(ratio, masked_ratio)
        return ratio._replace(numerator=jnp.where(candidates.outside_limits, 0, ratio.numerator))


class CdfOp(ProbabilityOp):
    distribution: RankCalibrator | WeightedCalibrator
    masked_distribution: RankCalibrator | None

    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: CandidateTargets
    ) -> IntegerRatio:
        query = self.scoring.build_query(inputs, codes)
        is_exempt = self.scoring.support_scope.is_exempt(query.scorer.band.prediction)
        candidates = row_data.select_by_exemption(is_exempt)
        highest = jnp.asarray(candidates.cells.high)
        cdf = _compute_cdf(self.distribution, query.to_signed(), highest)
        if self.masked_distribution is not None:
            masked = self.scoring.build_masked_query(inputs, query.rows, signed=True)
            masked_cdf = _compute_cdf(self.masked_distribution, masked.query, highest)
            cdf = masked.combine_cdfs(cdf, masked_cdf)
        below = jnp.where(candidates.is_at_or_above_max, cdf.denominator, cdf.numerator)
        return IntegerRatio(jnp.where(candidates.is_below_min, 0, below), cdf.denominator)


def _compute_cdf(
    distribution: RankCalibrator | WeightedCalibrator,
    query: CalibratorQuery,
    targets: Float[Array, " rows"],
) -> IntegerRatio:
    """Count half of the test row's weight, which is midway between the two conformal bounds."""
    scores = jnp.stack(cast(SignedScorer, query.scorer).compute_threshold_range(targets))
    categories = jnp.broadcast_to(query.categories, scores.shape)
    min_weight, max_weight = distribution.sum_weights_below(scores, categories, ties=True)
    total = distribution.get_category_weights(query.categories)
    unit = distribution.compute_test_weights(query)
    # Quantiles within `min_half_width` move to its ends: the lower half down, the upper half up.
    below = jnp.clip(total, 2 * min_weight, 2 * max_weight) + unit
    cdf = IntegerRatio(below, 2 * (total + unit))
    return distribution.extend_cdf_tails(cdf, scores, query.categories)


def stack_centre_and_scales(band: Band) -> Float[Tensor, "rows 3"]:
    """Return each row's prediction, lower scale and upper scale."""
    return get_namespace(band.prediction).stack([band.prediction, *band.get_side_scales()], axis=1)


def _stack_bounds(bounds: Bounds) -> Float[Array, "rows levels 2"]:
    return jnp.stack(bounds, axis=-1).swapaxes(0, 1)
