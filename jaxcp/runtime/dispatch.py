"""Chooses between a kernel's pure-JAX reference and its backend implementations."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal

import jax
from jaxtyping import PyTree

from jaxcp.runtime import callbacks
from jaxcp.runtime.batching.padding import propagate_padding_context
from jaxcp.runtime.batching.sharding import mark_varying_like
from jaxcp.runtime.compilation.platforms import dispatch_by_platform

# A user context is part of jit's cache key, so a trace is never reused with another backend.
_backend = jax.make_user_context(default_value="auto")


def backend(name: Literal["auto", "jax"]) -> AbstractContextManager:
    """Choose the kernels used inside a `with` block, on this thread.

    Args:
        name: `"auto"`, the default, uses each device's optimized kernels. `"jax"` uses only pure
            JAX, which needs no callback and can be exported.

    Example:
        >>> import jaxcp
        >>> with backend("jax"):
        ...     jaxcp.nearest_neighbors([[0.0], [5.0]], [[4.0]], k=1).indices.tolist()
        [[1]]
    """
    if name not in ("auto", "jax"):
        raise ValueError(f"Unknown backend {name!r}. Pass 'auto' or 'jax'.")
    return _backend(name)


def uses_backend_kernels() -> bool:
    """False inside `backend("jax")`."""
    return _backend.value == "auto"


def uses_cuda() -> bool:
    """Whether backend implementations are enabled, and a GPU and numba-cuda are available."""
    return uses_backend_kernels() and _is_cuda_available()


@functools.cache
def _is_cuda_available() -> bool:
    return jax.default_backend() == "gpu" and importlib.util.find_spec("numba_cuda") is not None


def dispatch(
    *args: PyTree, reference: Callable, cpu: Callable | None, cuda: Callable | None
) -> PyTree:
    """Run the implementation for the platform of the lowered program, or else the reference."""

    def wrap_branch(run: Callable) -> Callable:
        """In a `shard_map`, all branches must agree on which results vary between devices."""
        return propagate_padding_context(
            lambda *args: mark_varying_like(run(*mark_varying_like(args, args)), args)
        )

    candidates = {"cpu": None if callbacks.buffer_callback is None else cpu, "cuda": cuda}
    branches = {name: wrap_branch(run) for name, run in candidates.items() if run is not None}
    if not (branches and uses_backend_kernels()):
        return wrap_branch(reference)(*args)
    return dispatch_by_platform(*args, default=wrap_branch(reference), **branches)
