"""Caches compiled training loops on disk, since compiling one takes longer than a small fit.

JAX's persistent cache is not used, because it is a process-wide setting that belongs to the user.
This is the adapter for the experimental `serialize_executable`; without it, nothing is stored.
"""

import functools
import hashlib
import os
import pickle
import threading
from collections.abc import Callable
from importlib.metadata import version

import jax
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree
from llvmlite.binding import get_host_cpu_features

from jaxcp.runtime.compilation.kernel_cache import compute_source_digest, load_or_compile
from jaxcp.runtime.compilation.programs import COMPILER_OPTIONS, is_outermost, jit_with_lru_cache
from jaxcp.runtime.devices import check_not_forked

try:
    from jax.experimental.serialize_executable import deserialize_and_load, serialize
except ImportError:
    serialize = None  # type: ignore[assignment]

MAX_LOADED_PROGRAM_COUNT = 32
PACKAGES = "jax", "jaxlib", "optax"
SETTINGS = "jax_enable_x64", "jax_disable_most_optimizations", "jax_optimization_level"

_load_lock = threading.Lock()  # threads that need the same loop wait for one compilation


def jit_with_disk_cache(function: Callable[..., Array]) -> Callable[..., Array]:
    """Like `jit_with_lru_cache`, for a function of NumPy arrays that calls no backend kernel.

    It is recompiled if its source file changes, or any jaxcp file that this file imports.
    """
    fallback = jit_with_lru_cache(function)
    compute_source_digest(function.__module__)  # Read now, since an upgrade may replace the files.

    @functools.wraps(function)
    def run_program(*arguments: PyTree) -> Array:
        check_not_forked()
        if serialize is None or not _runs_on_one_cpu():
            return fallback(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        settings = repr([jax.config.values.get(name) for name in SETTINGS])
        with _load_lock:
            compiled = _load_program(function, structure, shapes, settings)
        return compiled(*leaves)

    return run_program


def _runs_on_one_cpu() -> bool:
    is_eager = is_outermost() and jax.sharding.get_abstract_mesh().empty
    is_compiled = not jax.config.values["jax_disable_jit"]
    return is_eager and is_compiled and jax.default_backend() == "cpu" and jax.device_count() == 1


@functools.lru_cache(MAX_LOADED_PROGRAM_COUNT)
def _load_program(
    function: Callable, structure: PyTreeDef, shapes: tuple, settings: str
) -> jax.stages.Compiled:
    def call_with_leaves(*leaves: Array) -> Array:
        return function(*jax.tree.unflatten(structure, leaves))

    def compile_program() -> bytes:
        lowered = jax.jit(call_with_leaves).lower(*shapes)
        return pickle.dumps(serialize(lowered.compile(COMPILER_OPTIONS)))

    module = function.__module__
    machine = get_host_cpu_features().flatten(), os.environ.get("XLA_FLAGS")
    # Processes with different settings must not keep replacing each other's files.
    name = _hash_parts(module, function.__qualname__, structure, shapes, settings, machine)
    stamp = _hash_parts(compute_source_digest(module), *map(version, PACKAGES))
    serialized = load_or_compile(function, f"{name}.xla", stamp, compile_program)
    _load_lapack()
    return deserialize_and_load(*pickle.loads(serialized))


@functools.cache
def _load_lapack() -> None:
    """Lowering a factorization loads the LAPACK routines, which a stored program needs."""
    jax.jit(jax.lax.linalg.cholesky).lower(jax.ShapeDtypeStruct((1, 1), "float32"))


def _hash_parts(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
