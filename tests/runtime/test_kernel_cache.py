"""Invalidation of numba's disk cache, and recovery from write failures."""

import errno
import importlib
import os
import sys

import pytest
from beartype import beartype
from jaxtyping import jaxtyped
from numba.core import caching

from jaxcp.runtime import cpu
from jaxcp.runtime.compilation import kernel_cache


def test_kernel_compiles_without_writable_cache(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    def double(value):
        return 2 * value

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    kernel = cpu.compile_kernel(double)
    assert kernel(2) == 4
    assert kernel.stats.cache_path is None


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Write and reimport a package whose kernel inlines a transitively imported constant."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/steps.py").write_text("from toy.constants import FACTOR")
    (tmp_path / "toy/kernel.py").write_text(
        "from toy import steps\ndef scale(value): return steps.FACTOR * value"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def clear_import_caches():
        for name in ("toy", "toy.constants", "toy.steps", "toy.kernel"):
            sys.modules.pop(name, None)
        kernel_cache.compute_source_digest.cache_clear()
        kernel_cache._read_source.cache_clear()

    def install_package(factor):
        (tmp_path / "toy/constants.py").write_text(f"FACTOR = {factor}")
        clear_import_caches()
        return cpu.compile_kernel(importlib.import_module("toy.kernel").scale)

    yield install_package
    clear_import_caches()


def test_kernel_is_recompiled_when_inlined_source_changes(install_package):
    for factor, is_cached in (2, False), (2, True), (3, False), (3, True):
        kernel = install_package(factor)
        assert kernel(1) == factor
        assert bool(kernel.stats.cache_hits) == is_cached


def test_full_disk_causes_no_error_or_stale_kernel(install_package, monkeypatch):
    def raise_disk_full_error(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert install_package(2)(1) == 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", raise_disk_full_error)
        assert install_package(3)(1) == 3
    assert install_package(3)(1) == 3


def test_kernel_may_be_wrapped_by_type_checker():
    def triple(value: int) -> int:
        return 3 * value

    assert cpu.compile_kernel(jaxtyped(triple, typechecker=beartype))(2) == 6
