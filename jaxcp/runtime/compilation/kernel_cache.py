"""The adapter for numba's private cache API and compiler options. Without them, code is slower.

numba tracks only the file that defines a kernel, but inlines functions and constants from others.
Each entry is therefore stamped with a digest of all that this file imports from its own package.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from jaxcp.runtime.compilation.disk_cache import get_entry_path, read_entry, write_entry

try:
    from numba.core.caching import FunctionCache
    from numba.core.cpu import CPUTargetOptions
    from numba.core.runtime import rtsys
    from numba.core.serialize import dumps
except ImportError:
    FunctionCache = CPUTargetOptions = object

API_ERRORS = AttributeError, TypeError  # raised if the private API has changed


def select_supported_options(**options: bool) -> dict[str, bool]:
    """Drop the compiler options that this version of numba would reject."""
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


def load_or_compile(function: Callable, name: str, stamp: str, build: Callable[[], bytes]) -> bytes:
    """Read the entry `name` in `function`'s directory, or call `build` if its `stamp` differs."""
    try:
        path = get_entry_path(FunctionCache(inspect.unwrap(function)).cache_path, name)
    except (*API_ERRORS, RuntimeError, OSError):  # RuntimeError: no writable directory
        return build()
    if (contents := read_entry(path, stamp)) is None:
        contents = build()
        write_entry(path, stamp, contents)
    return contents


def enable_disk_cache(kernel: Any) -> None:
    """Does nothing if numba's private API has changed or no cache directory is writable."""
    with contextlib.suppress(*API_ERRORS, RuntimeError, OSError):
        kernel._cache = _KernelCache(kernel.py_func)


class _KernelCache(FunctionCache):
    """One file for each signature and processor. There is no index file."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        # Read now, since an upgrade may replace the files before the kernel is compiled.
        digests = self._impl.locator.get_source_stamp(), compute_source_digest(function.__module__)
        self._stamp = repr((numba.__version__, digests))

    def load_overload(self, signature: object, context: Any) -> object:
        with contextlib.suppress(*API_ERRORS):
            rtsys.initialize(context)  # Unlike numba, skip importing the whole compiler.
            if contents := read_entry(self._get_path(signature, context.codegen()), self._stamp):
                return self._impl.rebuild(context, pickle.loads(contents))
        return None

    def save_overload(self, signature: object, kernel: Any) -> None:
        with contextlib.suppress(*API_ERRORS):
            if self._impl.check_cachable(kernel):
                contents = dumps(self._impl.reduce(kernel))
                write_entry(self._get_path(signature, kernel.codegen), self._stamp, contents)

    def _get_path(self, signature: object, codegen: object) -> Path:
        key = hashlib.sha256(repr(self._index_key(signature, codegen)).encode()).hexdigest()[:16]
        return get_entry_path(self.cache_path, f"{self._impl.filename_base}.{key}.nbc")


@functools.cache
def compute_source_digest(module: str) -> str:
    digests, pending, package = {}, [module], module.partition(".")[0]
    while pending:
        name = pending.pop()
        if getattr(sys.modules.get(name), "__file__", None) and name not in digests:
            digests[name], imports = _read_source(sys.modules[name])
            pending += [other for other in imports if other.startswith(f"{package}.")]
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@functools.cache
def _read_source(module: Any) -> tuple[str, list[str]]:
    """Return the digest of the module's file, and the dotted names that it imports."""
    read_file = getattr(module.__loader__, "get_data", None)  # also reads from a zip file
    source_bytes = read_file(module.__file__) if read_file else Path(module.__file__).read_bytes()
    names = []
    for statement in ast.parse(source_bytes).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            names += [statement.module]
            names += [f"{statement.module}.{alias.name}" for alias in statement.names]
    return hashlib.sha256(source_bytes).hexdigest(), names
