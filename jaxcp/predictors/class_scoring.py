"""Applies a classifier's model to new rows, to compute each class's score and category."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.conformal.calibrators.base import CalibratorQuery
from jaxcp.conformal.class_scores import ClassScore
from jaxcp.conformal.missing_values import NO_MASK, MaskedQuery
from jaxcp.conformal.partition import Binning
from jaxcp.conformal.scorers import ClassScorer
from jaxcp.data.arrays import mask_infinities
from jaxcp.models.base import Model, ModelInputs, Rows
from jaxcp.predictors.base import Codes, Scoring
from jaxcp.runtime.arrays import Tensor, get_namespace


class ScoredClasses(NamedTuple):
    scorer: ClassScorer
    categories: Int[Tensor, "rows classes"]


class ClassScoring(Scoring):
    model: Model
    columns: Int[Tensor, " classes"]
    """Each class's column in the model's output; one past the end if absent in training."""
    binning: Binning
    """Bins of the maximum probability."""
    score: ClassScore = eqx.field(static=True)
    class_conditional: bool = eqx.field(static=True)

    def to_device(self) -> Self:
        return self

    @property
    def categories_per_partition(self) -> int:
        """The number of calibration categories in each category of the `Partition`."""
        return len(self.columns) if self.class_conditional else 1

    def align_class_columns(
        self, outputs: Float[Tensor, "rows outputs"]
    ) -> Float[Array, "rows classes"]:
        return jnp.pad(outputs, ((0, 0), (0, 1)))[:, self.columns]

    def predict_probabilities(self, inputs: ModelInputs) -> Float[Array, "rows classes"]:
        return self.align_class_columns(self.model.evaluate(inputs).values)

    def clip_scores(
        self, max_probability: Float[Tensor, ""] | float, scores: Float[Tensor, " *shape"]
    ) -> Float[Tensor, " *shape"]:
        """Raise `scores` to at least the score of a class with probability `max_probability`."""
        min_score = self.score.get_min_score(len(self.columns)) + 1 - max_probability
        return get_namespace(scores).maximum(scores, min_score)

    def score_outputs(self, outputs: Float[Tensor, "rows outputs"], codes: Codes) -> ScoredClasses:
        probabilities = self.align_class_columns(outputs)
        scorer = ClassScorer(probabilities, self.score(probabilities))
        row_categories = self.binning.assign_categories(codes, outputs.max(axis=1))
        return ScoredClasses(scorer, self.split_by_class(row_categories))

    def split_by_class(self, row_categories: Int[Tensor, " rows"]) -> Int[Tensor, "rows classes"]:
        """Return the calibration category of each row and class."""
        class_offsets = np.arange(len(self.columns), dtype=np.int32) % self.categories_per_partition
        return row_categories[:, None] * self.categories_per_partition + class_offsets[None]

    def build_query(self, inputs: ModelInputs, codes: Codes) -> CalibratorQuery:
        outputs = self.model.evaluate(inputs)
        scorer, categories = self.score_outputs(outputs.values, codes)
        features = mask_infinities(inputs.features)
        rows = Rows(features, outputs.values.max(axis=1), outputs.spread, self.model)
        return CalibratorQuery(rows, scorer, jnp.asarray(categories))

    def build_masked_query(self, inputs: ModelInputs, query: CalibratorQuery) -> MaskedQuery:
        assert self.mask_index is not None
        masks = self.mask_index.find_masks(inputs)
        categories = jnp.asarray(self.split_by_class(masks.clip(0)))
        return MaskedQuery(query._replace(categories=categories), masks != NO_MASK)
