"""Pads rows to a fixed count, and passes the valid row count to the kernels.

The count is traced, so one program serves every count. It applies only to the JAX trace in which it
was set, because JAX caches the traces of `jit`, `cond` and loops and would reuse them with a stale
count. `propagate_padding_context` passes it into a trace that is not cached. Without a count, a
kernel also computes the padding, which is slower but gives the same results.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Int, Shaped

from jaxcp.runtime.arrays import Tensor, get_namespace

RowCount: TypeAlias = Int[Array, ""] | np.int32


class _PaddingContext(NamedTuple):
    valid_count: RowCount | None
    """The rows before the padding. In a tile or shard it may be negative or above the size."""
    padded_count: int
    trace: object


_NO_CONTEXT = _PaddingContext(None, 0, None)
_context = ContextVar("padding_context", default=_NO_CONTEXT)


def pad_with_last_row(
    array: Shaped[Tensor, "rows *shape"], padded_count: int
) -> Shaped[Tensor, "size *shape"]:
    """Pad with copies of the last row, which are as valid as inputs as that row is."""
    xp = get_namespace(array)
    row_count, *shape = array.shape
    last_row = array[-1:] if row_count else xp.zeros((1, *shape), array.dtype)
    return xp.concatenate([array, xp.repeat(last_row, padded_count - row_count, axis=0)])


def with_valid_row_count(
    function: Callable, valid_count: RowCount | None, padded_count: int
) -> Callable:
    """Wrap `function` so that its kernels compute only `valid_count` of `padded_count` rows."""

    def run_in_context(*arguments: object) -> object:
        token = _context.set(_PaddingContext(valid_count, padded_count, get_opaque_trace_state()))
        try:
            return function(*arguments)
        finally:
            _context.reset(token)

    return run_in_context


def propagate_padding_context(function: Callable) -> Callable:
    """Wrap `function`, which JAX is about to trace, so that it inherits the current context."""
    context = _get_padding_context()
    return with_valid_row_count(function, context.valid_count, context.padded_count)


def get_valid_row_count(padded_count: int) -> RowCount | None:
    """The number of valid rows among `padded_count` rows, or None if it is not set."""
    context = _get_padding_context()
    return context.valid_count if context.padded_count == padded_count else None


def _get_padding_context() -> _PaddingContext:
    context = _context.get()
    return context if context.trace == get_opaque_trace_state() else _NO_CONTEXT
