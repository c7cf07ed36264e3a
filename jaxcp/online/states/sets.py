"""Online prediction sets: the classes whose score, -log(p-value), is below a tracked threshold."""

import math
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcp.online.states.base import OnlineState
from jaxcp.online.states.quantile_tracker import QuantileTracker


class SetState(OnlineState):
    """A row holds the score of each class. Without drift, the true class scores 1 on average."""

    tracker: QuantileTracker

    @classmethod
    def create(cls, confidence: float) -> Self:
        return cls(QuantileTracker.create(confidence, [-math.log(1 - confidence)]))

    def _predict_row(self, row: Float[Array, " classes"]) -> Bool[Array, " classes"]:
        return row < self.tracker.compute_thresholds()

    def _update_row(
        self,
        previous: Self,
        row: Float[Array, " classes"],
        target: Int[Array, ""],
        issued: Bool[Array, " classes"],
    ) -> Self:
        return type(self)(self.tracker.update(row[target][None], jnp.logical_not(issued[target])))
