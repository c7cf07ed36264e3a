"""Venn-Abers probabilities (Vovk and Petej 2014), precomputed as lookup tables.

A test row is added to the calibration rows twice, as a positive and as a negative, and isotonic
regression on the model's probability is fitted each time. Both fits are step functions of that
probability. Multiclass problems use one-vs-rest.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int
from scipy.optimize import isotonic_regression

from jaxcp.conformal.calibration_outputs import LabeledOutputs, pad_to_slots
from jaxcp.data.arrays import RowMask
from jaxcp.kernels.order_statistics import bisect
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

MIN_PROBABILITY = float(np.finfo(np.float32).tiny)  # XLA flushes smaller values to zero


class StepFunction(NamedTuple):
    edges: Float32[np.ndarray, " steps"]
    """The left edge of each step, ascending from zero."""
    bounds: Float32[np.ndarray, "steps 2"]


class VennAbers(Module):
    edges: Float[Tensor, " slots"]
    """The steps of each (category, class) pair in order, followed by padding."""
    bounds: Float[Tensor, "slots 2"]
    starts: Int[Tensor, " tables_and_one"]
    max_probability: Float[Tensor, ""]
    """Probabilities are clipped to `[1 - max_probability, max_probability]`."""

    @classmethod
    def from_outputs(cls, categories: Sequence[LabeledOutputs], max_probability: float) -> Self:
        limit = np.asarray(max_probability, np.float32)
        tables = [
            fit_step_function(_clip_probabilities(column, limit), rows.targets == class_index)
            for rows in categories
            for class_index, column in enumerate(rows.outputs.T)
        ]
        starts = np.cumsum([0, *(len(table.edges) for table in tables)], dtype=np.int32)
        edges, bounds = pad_to_slots([np.concatenate(parts) for parts in zip(*tables, strict=True)])
        return cls(edges, bounds, starts, limit)

    def predict_intervals(
        self, probabilities: Float[Array, "rows classes"], codes: Int[Array, " rows"] | None
    ) -> Float[Array, "rows classes 2"]:
        """The lower and the upper fit of each class."""
        class_count = probabilities.shape[1]
        tables = jnp.broadcast_to(jnp.arange(class_count, dtype=jnp.int32), probabilities.shape)
        if codes is not None:
            tables += class_count * codes[:, None].astype(jnp.int32)
        edges, starts = jnp.asarray(self.edges), jnp.asarray(self.starts)
        clipped = _clip_probabilities(probabilities, self.max_probability)
        next_step = bisect(
            lambda slot: edges[slot] > clipped, starts[tables], starts[tables + 1], len(edges)
        )
        return jnp.asarray(self.bounds)[next_step - 1]


def merge_probability_intervals(
    intervals: Float[Tensor, "rows classes 2"],
) -> Float[Tensor, "rows classes"]:
    """The probability with minimax log-loss regret for each interval, normalised to sum to one."""
    lower, upper = intervals[..., 0], intervals[..., 1]
    unnormalized = upper / (1 - lower + upper)
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)


def fit_step_function(scores: Float32[np.ndarray, " rows"], is_positive: RowMask) -> StepFunction:
    """Both isotonic fits as functions of a test row's score. `scores` must be positive."""
    values, counts = np.unique(scores, return_counts=True)
    positives = np.bincount(np.searchsorted(values, scores[is_positive]), minlength=len(values))
    upper = _fit_with_extra_positive(counts, positives)
    lower = 1 - _fit_with_extra_positive(counts[::-1], (counts - positives)[::-1])[::-1]
    # The lower fit steps up at a calibration score, and the upper one just after it.
    edges_at, edges_after = values[np.diff(lower) != 0], values[np.diff(upper) != 0]
    edges = np.concatenate([[0], edges_at, np.nextafter(edges_after, np.inf)])
    edges = np.unique(edges.astype(np.float32))
    bounds = lower[values.searchsorted(edges, "right")], upper[values.searchsorted(edges, "left")]
    return StepFunction(edges, np.stack(bounds, axis=1).astype(np.float32))


def _fit_with_extra_positive(
    counts: Int[np.ndarray, " values"], positives: Int[np.ndarray, " values"]
) -> Float[np.ndarray, " gaps"]:
    """The isotonic fit at one extra positive row, inserted before each value and after the last.

    It is the maximum rate over the blocks that start at or before that row, each ending where its
    rate is lowest. Such an end is always a corner of the fit without the row, so Newton's method
    over those corners finds all ends at once.
    """
    if not len(counts):
        return np.ones(1)
    rows_before, positives_before = np.append(0, counts.cumsum()), np.append(0, positives.cumsum())
    fit = isotonic_regression(positives / counts, weights=counts)
    corners, levels = fit.blocks, fit.x[fit.blocks[:-1]]
    first_corner = corners.searchsorted(np.arange(len(rows_before)))
    rates = np.ones(len(rows_before))
    while True:
        ends = corners[np.maximum(levels.searchsorted(rates), first_corner)]
        block_sizes = rows_before[ends] - rows_before + 1
        new_rates = (positives_before[ends] - positives_before + 1) / block_sizes
        if (new_rates >= rates).all():
            return np.maximum.accumulate(rates)
        rates = np.minimum(rates, new_rates)


def _clip_probabilities(
    probabilities: Float[Tensor, " *shape"], max_probability: Float[Tensor, ""]
) -> Float[Tensor, " *shape"]:
    xp = get_namespace(probabilities, max_probability)
    return xp.clip(probabilities, xp.maximum(1 - max_probability, MIN_PROBABILITY), max_probability)
