"""The prediction operations of a classifier."""

from typing import ClassVar, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcp.conformal.band import RELATIVE_TOLERANCE
from jaxcp.conformal.calibrators.base import Calibrator, CalibratorQuery, IntegerRatio, Thresholds
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.scorers import ClassScorer
from jaxcp.decisions.venn_abers import VennAbers
from jaxcp.models.base import ModelInputs
from jaxcp.predictors.base import Codes, PredictionOp
from jaxcp.predictors.class_scoring import ClassScoring
from jaxcp.runtime.arrays import Tensor


class PredictionSets(NamedTuple):
    probabilities: Float[Tensor, "rows classes"]
    members: Bool[Tensor, "rows *levels classes"]


class ClassificationOp(PredictionOp):
    scoring: ClassScoring

    values_per_class: ClassVar[int] = 4

    @property
    def values_per_row(self) -> int:
        return self.values_per_class * len(self.scoring.columns)


class ClassProbabilityOp(ClassificationOp):
    values_per_class: ClassVar[int] = 2

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> Array:
        return self.scoring.predict_probabilities(inputs)


class DecisionInputs(NamedTuple):
    probabilities: Float[Tensor, "rows classes"]
    is_incomplete: Bool[Tensor, " rows"]
    """The calibration rows do not represent the probabilities of such a row."""


class DecisionOp(PredictionOp):
    probabilities: ClassProbabilityOp

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> DecisionInputs:
        scoring = self.probabilities.scoring
        return DecisionInputs(scoring.predict_probabilities(inputs), scoring.is_incomplete(inputs))

    @property
    def values_per_row(self) -> int:
        return self.probabilities.values_per_row


class SetOp(ClassificationOp):
    thresholds: Thresholds
    masked_thresholds: Thresholds | None
    confidence_shape: tuple[int, ...] = eqx.field(static=True)
    class_level_indices: Int[Tensor, " classes"] | None = None
    """With per-class confidences, each class's index into the levels of `thresholds`."""

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> PredictionSets:
        query = self.scoring.build_query(inputs, codes)
        members = self.thresholds.apply(query).swapaxes(0, 1)
        if self.masked_thresholds is not None:
            masked = self.scoring.build_masked_query(inputs, query)
            masked_members = self.masked_thresholds.apply(masked.query).swapaxes(0, 1)
            members |= masked.broadcast_mask(members) & masked_members
        if self.class_level_indices is not None:
            members = members[:, self.class_level_indices, jnp.arange(members.shape[2])]
        elif not self.confidence_shape:
            members = members[:, 0]
        return PredictionSets(cast(ClassScorer, query.scorer).probabilities, members)

    @property
    def values_per_row(self) -> int:
        return (3 + sum(self.confidence_shape)) * len(self.scoring.columns)


class ClassPValueOp(ClassificationOp):
    calibrator: Calibrator
    masked_calibrator: RankCalibrator | None

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> IntegerRatio:
        query = self.scoring.build_query(inputs, codes)
        p_values = _compute_p_values(self.calibrator, query)
        if self.masked_calibrator is None:
            return p_values
        masked = self.scoring.build_masked_query(inputs, query)
        masked_p_values = _compute_p_values(self.masked_calibrator, masked.query)
        return masked.combine_p_values(p_values, masked_p_values)

    def postprocess_outputs(self, outputs: IntegerRatio) -> Float[Tensor, "rows classes"]:
        return outputs.to_float()


class RandomizedPValues(NamedTuple):
    probabilities: Float[Tensor, "rows classes"]
    p_values: Float[Tensor, "rows classes"]


class RandomizedPValueOp(ClassificationOp):
    """`row_data` has two uniform draws per row: one randomises the score, and one breaks ties."""

    calibrator: RankCalibrator
    """Calibrated on randomised scores."""
    masked_calibrator: RankCalibrator | None
    max_probability: Float[Tensor, ""]

    values_per_class: ClassVar[int] = 8

    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: Float[Array, "rows 2"]
    ) -> RandomizedPValues:
        query = self.scoring.build_query(inputs, codes)
        scorer, categories = cast(ClassScorer, query.scorer), query.categories
        spans = self.scoring.score.get_randomization_range(scorer.probabilities)
        scores = scorer.scores + row_data[:, :1] * spans
        scores = self.scoring.clip_scores(self.max_probability, scores)
        tolerance = RELATIVE_TOLERANCE * jnp.abs(scorer.scores)
        below = self.calibrator.sum_weights_below(scores - tolerance, categories, ties=False)
        at_or_below = self.calibrator.sum_weights_below(scores + tolerance, categories, ties=True)
        total, unit = self.calibrator.get_category_weights(categories), self.calibrator.unit
        tie_weight = row_data[:, 1:] * (at_or_below - below + unit)
        p_values = (total - at_or_below + tie_weight) / (total + unit)
        if self.masked_calibrator is not None:
            masked = self.scoring.build_masked_query(inputs, query)
            masked_p_values = _compute_p_values(self.masked_calibrator, masked.query).to_float()
            p_values = masked.combine_bounds(p_values, masked_p_values, np.asarray(True))
        return RandomizedPValues(scorer.probabilities, p_values)


class VennAbersOp(ClassificationOp):
    table: VennAbers

    values_per_class: ClassVar[int] = 6

    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: None) -> Array:
        return self.table.predict_intervals(self.scoring.predict_probabilities(inputs), codes)


def _compute_p_values(calibrator: Calibrator, query: CalibratorQuery) -> IntegerRatio:
    """Return the p-value of every class for each row."""
    shape = query.categories.shape
    return calibrator.compute_p_values(query, jnp.broadcast_to(jnp.arange(shape[1]), shape))
