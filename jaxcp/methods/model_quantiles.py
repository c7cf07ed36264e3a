"""Conformalised quantile regression (Romano, Patterson and Candès 2019) on quantile models."""

import dataclasses
from typing import ClassVar

from jaxcp.conformal.band import Band
from jaxcp.methods.base import Method, Rule, Sample
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import get_namespace


@dataclasses.dataclass(frozen=True)
class ModelQuantiles(Method):
    """The `"quantile"` method for a model that is not a forest. It shifts the outer quantiles."""

    learns: ClassVar[bool] = False
    most_features: ClassVar[int] = 0

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        if not sample.rows.model.has_quantiles:
            raise ValueError(
                "The method Quantile requires a forest or a model that predicts quantiles. "
                "Pass a forest, a list of quantile models, or another method."
            )
        rule = ModelQuantilesRule()
        return rule, rule(sample.rows)


class ModelQuantilesRule(Rule):
    def __call__(self, rows: Rows) -> Band:
        assert rows.outputs is not None
        prediction, lower, upper = rows.outputs.T
        return Band(prediction, lower, upper, get_namespace(prediction).ones_like(prediction))
