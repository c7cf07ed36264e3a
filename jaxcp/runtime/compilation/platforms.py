"""Chooses an implementation by the platform for which a program is lowered."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
from jax.extend.backend import backends
from jaxtyping import PyTree

# A user context is part of jit's cache key, so a CPU-only trace is never reused for an export.
_is_cpu_only = jax.make_user_context(default_value=False)


def dispatch_by_platform(*args: PyTree, default: Callable, **branches: Callable) -> PyTree:
    """`lax.platform_dependent`, but traces only the CPU branch if no other is reachable."""
    if _is_cpu_only.value:
        return branches.get("cpu", default)(*args)
    return jax.lax.platform_dependent(*args, default=default, **branches)


def trace_for_local_devices() -> AbstractContextManager:
    """Declare that the program being traced runs in this process and is not exported."""
    return _is_cpu_only(True) if _has_only_cpu() else contextlib.nullcontext()


def _has_only_cpu() -> bool:
    return list(backends()) == ["cpu"]
