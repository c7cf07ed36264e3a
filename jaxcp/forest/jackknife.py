"""The leave-one-out jackknife: a standard error for any smooth statistic."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jaxtyping import Float

from jaxcp.conformal.ranks import Confidence, parse_levels
from jaxcp.data.frames import Table
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import is_traced

MAX_BATCH_VALUES = 2**20  # summed over the subsets in one vectorised call of the statistic


class Jackknife(NamedTuple):
    """A statistic's pseudo-values, shape (rows, ...), and the estimates derived from them."""

    pseudo_values: Float[Tensor, "rows *shape"]

    @property
    def estimate(self) -> Tensor | np.number:
        """The statistic, corrected for bias of order 1 / rows."""
        return self.pseudo_values.mean(axis=0)

    @property
    def standard_error(self) -> Tensor | np.number:
        return self.pseudo_values.std(axis=0, ddof=1) / len(self.pseudo_values) ** 0.5

    def interval(self, confidence: Confidence = 0.95) -> Float[Tensor, "*shape 2"]:
        """Student's t confidence bounds on a last axis of 2; several levels add a first axis."""
        tails = [float(1 + level) / 2 for level in parse_levels(confidence)]
        quantiles = scipy.special.stdtrit(len(self.pseudo_values) - 1, tails).tolist()
        xp = get_namespace(self.pseudo_values)
        estimate, error = self.estimate, self.standard_error
        bounds = [xp.stack([estimate - t * error, estimate + t * error], -1) for t in quantiles]
        return xp.stack(bounds) if np.ndim(confidence) else bounds[0]


def jackknife(statistic: Callable, x: Table) -> Jackknife:
    """Jackknife a smooth statistic of independent rows. Medians and quantiles are not smooth.

    Pseudo-values multiply rounding errors by the number of rows, so the computation uses float64
    and the results are NumPy arrays. Under `jit`, `vmap` or `grad` they are JAX arrays like `x`.

    Args:
        statistic: maps rows to a number or an array. One that is written with JAX is vectorised
            over the subsets if it can be traced.
        x: an array or a pandas object, with a row for each observation.

    Returns:
        A record with `estimate`, `standard_error`, `pseudo_values` and `interval(confidence)`.

    Example:
        >>> print(jackknife(np.mean, [1.0, 3.0]).standard_error)
        1.0
    """
    if is_traced(x):
        _check_rows(x)
        return _compute_pseudo_values(statistic(x), _leave_one_out_vectorized(statistic, x))
    if not hasattr(x, "iloc"):
        x = np.asarray(x)
        x = x.astype(float) if x.dtype.kind == "f" else x
    _check_rows(x)
    with jax.enable_x64(True):
        estimate = statistic(x.copy())
        replicates = _leave_one_out(statistic, x, isinstance(estimate, jax.Array))
        result = _compute_pseudo_values(np.asarray(estimate, float), np.asarray(replicates, float))
    if not np.isfinite(result.pseudo_values).all():
        raise ValueError(
            "The statistic is NaN or infinite on x, or on x without one row. Drop missing values, "
            "or pass more rows."
        )
    return result


def _check_rows(x: Table) -> None:
    if not x.ndim or len(x) < 2:
        raise ValueError(f"x has shape {x.shape}. Pass at least two rows, along the first axis.")


def _compute_pseudo_values(estimate: Tensor, replicates: Tensor) -> Jackknife:
    return Jackknife(estimate[None] + (len(replicates) - 1) * (estimate[None] - replicates))


def _skip_row(row: Tensor | int, indices: Tensor) -> Tensor:
    return indices + (indices >= row)


def _leave_one_out(statistic: Callable, x: Table, uses_jax: bool) -> Tensor | list:
    if uses_jax and isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        try:
            return _leave_one_out_vectorized(statistic, jnp.asarray(x))
        except (TypeError, IndexError):
            pass  # The statistic is not traceable. Any other error is raised again below.
    indices = np.arange(len(x) - 1)
    return [statistic(x.take(_skip_row(row, indices), axis=0)) for row in range(len(x))]


def _leave_one_out_vectorized(statistic: Callable, x: jax.Array) -> jax.Array:
    def leave_out(row: jax.Array) -> jax.Array:
        return statistic(x[_skip_row(row, jnp.arange(len(x) - 1))])

    return lax.map(leave_out, jnp.arange(len(x)), batch_size=max(1, MAX_BATCH_VALUES // x.size))
