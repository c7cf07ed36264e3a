"""Compiles Python kernels to PTX, NVIDIA's portable assembly, and caches it on disk."""

import contextlib
import functools
import importlib
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, from_dtype, types
from numba.extending import register_jitable

from jaxcp.runtime.compilation.kernel_cache import compute_source_digest, load_or_compile

# The driver compiles PTX for its GPU, and rejects a PTX version newer than itself. These are the
# oldest GPU and the oldest driver that CUDA 13 supports.
COMPUTE_CAPABILITY = 7, 5
PTX_VERSION = "9.0"

THREADS = 128

_compile_lock = threading.Lock()


class Kernel(NamedTuple):
    name: str
    function: Callable[..., None]
    """Takes a raw pointer for each array. The parameter's annotation gives the element type."""
    threads: int = THREADS
    """The thread count of a block."""
    shared_bytes: int = 0
    """The size of the dynamic shared memory, which the kernel declares with size 0."""


def define_kernel(build: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Decorate a kernel factory, whose arguments become constants and part of the kernel name."""

    @functools.cache
    def build_variant(*sizes: int) -> Kernel:
        name = "_".join(["jaxcp", build.__name__.strip("_"), *map(str, sizes)])
        return Kernel(name, build(*sizes))

    return build_variant


def register_device_function(function: Callable) -> Any:
    """Make `function` callable from kernels. It stays plain Python for the CUDA simulator."""
    return register_jitable(forceinline=True)(function)


@functools.cache
def load_ptx(kernel: Kernel) -> str:
    """Read the kernel's PTX from the disk cache, or compile it if the entry is stale."""
    stamp = f"{version('numba-cuda')} {compute_source_digest(kernel.function.__module__)}"
    name, function = f"{kernel.name}.ptx", kernel.function
    return load_or_compile(function, name, stamp, lambda: _compile_ptx(kernel).encode()).decode()


def _compile_ptx(kernel: Kernel) -> str:
    parameters = inspect.signature(kernel.function).parameters.values()
    dtypes = [np.dtype(parameter.annotation.dtypes[0]) for parameter in parameters]
    pointers = tuple(types.CPointer(from_dtype(dtype)) for dtype in dtypes)
    with _compile_lock, _patch_numba_cuda():
        ptx, _ = cuda.compile_ptx(
            kernel.function, pointers, cc=COMPUTE_CAPABILITY, launch_bounds=kernel.threads
        )
    (mangled,) = re.findall(r"\.entry (\w+)\(", ptx)
    ptx = re.sub(r"\.version \S+", f".version {PTX_VERSION}", ptx, count=1)
    return ptx.replace(mangled, kernel.name)


@contextlib.contextmanager
def _patch_numba_cuda() -> Iterator[None]:
    """The adapter for numba-cuda's internals. A patch whose module is missing is skipped."""
    # numba-cuda compiles nothing without np.row_stack, which NumPy 2.5 removed.
    with _patch_attribute(np, "row_stack", lambda arrays: np.vstack(arrays)):
        _try_import("numba.cuda.np.arrayobj")
    # For the functions that a kernel calls, numba-cuda queries the driver and ignores `cc`.
    device = SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    dispatcher = _try_import("numba.cuda.dispatcher") or SimpleNamespace()
    with _patch_attribute(dispatcher, "get_current_device", lambda: device):
        yield


def _try_import(name: str) -> object | None:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    return None


@contextlib.contextmanager
def _patch_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = vars(target).get(name)
    setattr(target, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(target, name)
        else:
            setattr(target, name, original)
