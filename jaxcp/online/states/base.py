"""The interface of an online state."""

import abc
import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Int, PyTree, Shaped

from jaxcp.online.states.quantile_tracker import QuantileTracker
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module


class OnlineState(Module):
    """Everything learned from a stream, in arrays of fixed shapes.

    `predict` and `update` are pure, so they run under `jit` and `lax.scan`. `rows` holds the
    model's outputs. A row's output does not depend on the other rows of its batch.
    """

    tracker: eqx.AbstractVar[QuantileTracker]

    def predict(self, rows: PyTree) -> Shaped[Tensor, "rows columns"]:
        """Return the interval or set of each row."""
        return jax.vmap(self._predict_row)(rows)

    def update(
        self,
        rows: PyTree,
        targets: Shaped[Tensor, " rows"],
        issued: Shaped[Tensor, "rows columns"],
        valid_count: Int[Tensor, ""] | None = None,
    ) -> Self:
        """Return the state after these labels. Rows after the first `valid_count` are padding."""
        previous, batch = jax.tree.map(jnp.asarray, (self, (rows, targets, issued)))
        row_count = jnp.asarray(len(targets) if valid_count is None else valid_count, jnp.int32)

        def update_row(index: Int[Tensor, ""], state: Self) -> Self:
            return state._update_row(previous, *jax.tree.map(lambda array: array[index], batch))

        tracker = previous.tracker.record_batch_size(row_count)
        initial = dataclasses.replace(previous, tracker=tracker)
        return lax.fori_loop(0, row_count, update_row, initial)._finish_batch()

    @abc.abstractmethod
    def _predict_row(self, row: PyTree) -> Shaped[Tensor, " columns"]: ...

    @abc.abstractmethod
    def _update_row(
        self,
        previous: Self,
        row: PyTree,
        target: Shaped[Tensor, ""],
        issued: Shaped[Tensor, " columns"],
    ) -> Self:
        """Apply one label. Forecasts come from `previous`, the state before the batch."""

    def _finish_batch(self) -> Self:
        """Run the steps that are too expensive to run after each label."""
        return self
