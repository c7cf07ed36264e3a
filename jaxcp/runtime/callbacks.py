"""The adapter for JAX's experimental `buffer_callback`. Without it, the CPU runs pure JAX."""

from collections.abc import Callable, Sequence

import jax

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None  # type: ignore[assignment]


def call_host_callback(
    callback: Callable[..., None],
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Call `callback(context, output_buffers, *input_buffers)`, which fills the outputs in place.

    `callback` must not call JAX, write to an input, or keep a reference to a buffer.
    """
    return buffer_callback(callback, list(outputs))(*inputs)
