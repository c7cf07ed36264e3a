"""`jax.jit` with an LRU cache of compiled programs, for long-running processes.

`jax.jit` keeps a program for each shape as long as its function exists. Here each shape has a
separate function, so evicting that function frees exactly one program.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import PyTreeDef

from jaxcp.runtime.compilation.platforms import trace_for_local_devices
from jaxcp.runtime.devices import check_not_forked

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Linux allows a process 65,530 memory maps. A program of the default method takes about 22.
MAX_PROGRAM_COUNT = 256

# On a GPU, XLA's autotuner stalls on large broadcasts. Without it, XLA's Triton matrix products use
# one small tile for every size, so cuBLAS replaces them. Other devices ignore these options.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
# By default XLA runs independent CPU operations on its threads, and waits for them to wake.
SEQUENTIAL_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


class _ProgramKey(NamedTuple):
    """The cache key of a program. `jax.jit` adds the dtypes and configuration."""

    function: Callable
    static: tuple[tuple[str, Hashable], ...]
    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    is_top_level: bool
    is_sequential: bool


def is_outermost() -> bool:
    """Whether this code runs outside every `jit`, `vmap`, `grad` and `shard_map`."""
    return get_opaque_trace_state() == _UNTRACED


def jit_with_lru_cache(
    function: Callable[Parameters, Result],
    static_argnames: str | Sequence[str] = (),
    is_sequential: bool = False,
) -> Callable[Parameters, Result]:
    """Compile like `jax.jit`, in a process-wide cache of `MAX_PROGRAM_COUNT` programs.

    `is_sequential` runs the operations one at a time, which is faster for a small program.
    """
    static_names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run_program(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        check_not_forked()
        arguments = signature.bind(*args, **kwargs).arguments
        static = tuple((name, arguments.pop(name)) for name in static_names if name in arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        key = _ProgramKey(function, static, structure, shapes, is_outermost(), is_sequential)
        return _get_jitted_function(key)(*leaves)

    return run_program


@functools.lru_cache(MAX_PROGRAM_COUNT)
def _get_jitted_function(key: _ProgramKey) -> Callable:
    """The result takes leaves, so that a cached call flattens its arguments only once."""

    def call_with_leaves(*leaves: jax.Array) -> object:
        arguments = jax.tree.unflatten(key.structure, leaves) | dict(key.static)
        bound = inspect.BoundArguments(inspect.signature(key.function), arguments)
        with trace_for_local_devices() if key.is_top_level else contextlib.nullcontext():
            return key.function(*bound.args, **bound.kwargs)

    call_with_leaves.__name__ = getattr(key.function, "__name__", "program")
    options = COMPILER_OPTIONS | SEQUENTIAL_OPTIONS if key.is_sequential else COMPILER_OPTIONS
    # JAX rejects `compiler_options` on a nested jit.
    return jax.jit(call_with_leaves, compiler_options=options if key.is_top_level else None)
