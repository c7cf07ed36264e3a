"""The absolute-error method, whose intervals have constant width."""

import dataclasses
from typing import ClassVar

from jaxcp.conformal.band import Band
from jaxcp.methods.base import Method, Rule, Sample
from jaxcp.models.base import Rows


@dataclasses.dataclass(frozen=True)
class Absolute(Method):
    """Use the absolute error as the nonconformity score."""

    learns: ClassVar[bool] = False
    most_features: ClassVar[int] = 0
    constant_difficulty: ClassVar[bool] = True

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        rule = AbsoluteRule()
        return rule, rule(sample.rows)


class AbsoluteRule(Rule):
    def __call__(self, rows: Rows) -> Band:
        return Band.around(rows.prediction)
