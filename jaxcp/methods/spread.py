"""Scales intervals by the standard deviation of the trees' predictions."""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jaxcp.conformal.band import Band
from jaxcp.methods.base import Method, Need, Rule, RuleWithBeta, Sample, normalize_beta
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor


@dataclasses.dataclass(frozen=True)
class Spread(Method):
    """Scale by the trees' standard deviation plus `beta`.

    Args:
        beta: a fraction of the target's range.
    """

    beta: float = 0.01

    learns: ClassVar[bool] = False
    most_features: ClassVar[int] = 0
    needs: ClassVar[str] = Need.FOREST

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        target_range = np.asarray(sample.target_range, np.float32)
        rule = SpreadRule(normalize_beta(self.beta, sample), target_range)
        return rule, rule(sample.rows)


class SpreadRule(RuleWithBeta):
    beta: Float[Tensor, ""]
    target_range: Float[Tensor, ""]

    def __call__(self, rows: Rows) -> Band:
        assert rows.spread is not None
        return Band.around(rows.prediction, rows.spread + self.beta)
