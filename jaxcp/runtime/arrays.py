"""Utilities for code that runs on NumPy arrays in `fit` and on JAX arrays afterwards."""

from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Shaped

# A NumPy or JAX array. The output type follows the input type, which static checkers cannot
# express, so the tests check it at run time.
if TYPE_CHECKING:
    Tensor: TypeAlias = Any
else:
    Tensor = jax.Array | np.ndarray
AxisSize: TypeAlias = Any
"""The length of an axis: an integer, or a symbolic dimension under `jax.export`."""


def get_namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def as_jax(array: Tensor, dtype: type | None = None) -> jax.Array:
    """`jnp.asarray` with a fast path for an array that needs no conversion."""
    is_ready = isinstance(array, jax.Array) and dtype in (None, array.dtype.type)
    return array if is_ready else jax.numpy.asarray(array, dtype)


def safe_sqrt(squared: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    """A square root whose gradient at zero is zero."""
    xp = get_namespace(squared)
    is_positive = squared > 0
    return xp.where(is_positive, xp.sqrt(xp.where(is_positive, squared, 1)), squared)


def round_up_size(length: int, max_padding: int) -> int:
    """Round `length` up, so that models of similar size reuse the same compiled programs.

    Lengths up to `max_padding`, a power of two, are rounded to a power of two. Larger ones grow by
    at most `max_padding` entries or by a sixteenth.
    """
    power_of_two = 1 << max(int(length) - 1, 0).bit_length()
    step = max(min(power_of_two, max_padding), power_of_two // 32)
    return -(-max(int(length), 1) // step) * step


def pad_rows(
    array: Shaped[np.ndarray, "rows *shape"], row_count: int, fill: Any = 0
) -> Shaped[np.ndarray, "padded *shape"]:
    """Pad the first axis to `row_count` with `fill`."""
    padding = np.full((row_count - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, padding])
