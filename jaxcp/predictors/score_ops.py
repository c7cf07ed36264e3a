"""Operations that score labelled rows in the same way as calibration rows, for drift tests."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.conformal.scorers import make_signed_scorer
from jaxcp.models.base import ModelInputs
from jaxcp.predictors.base import Codes
from jaxcp.predictors.classification_ops import ClassificationOp
from jaxcp.predictors.regression_ops import RegressionOp
from jaxcp.predictors.target_transform import CandidateTargets, sample_latent_targets
from jaxcp.runtime.arrays import Tensor


class CategorizedScores(NamedTuple):
    scores: Float[Tensor, " rows"]
    categories: Int[Tensor, " rows"]


class ObservedTargets(NamedTuple):
    targets: CandidateTargets
    uniforms: Float[Tensor, " rows"]
    """Draws that position each target within its censoring interval."""


class SignedScoreOp(RegressionOp):
    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: ObservedTargets
    ) -> CategorizedScores:
        """Errors within `min_half_width` score 0, since few calibration rows could have them."""
        query = self.scoring.build_query(inputs, codes)
        scorer, (targets, uniforms) = make_signed_scorer(query.scorer), row_data
        values = targets.normalized
        if scorer.band.mixture is not None:
            values = sample_latent_targets(scorer.band.mixture, targets.cells, uniforms)
        is_within_floor = jnp.abs(values - scorer.band.prediction) < scorer.min_half_width
        scores = jnp.where(is_within_floor, 0, scorer.compute_scores(values)[0])
        return CategorizedScores(scores, query.categories)


class ClassScoreOp(ClassificationOp):
    def compute_outputs(
        self, inputs: ModelInputs, codes: Codes, row_data: Int[Array, " rows"]
    ) -> CategorizedScores:
        query = self.scoring.build_query(inputs, codes)
        categories = jnp.take_along_axis(query.categories, row_data[:, None], axis=1)
        return CategorizedScores(query.scorer.compute_scores(row_data)[0], categories[:, 0])
