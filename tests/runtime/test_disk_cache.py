"""A cache file is loaded only if it is intact and no other user can write it."""

import os

import jax
import numpy as np
import pytest
from numba.core import caching

from jaxcp.runtime import cpu
from jaxcp.runtime.compilation import disk_cache, stored_programs

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def double(value):
    return 2 * value


@pytest.fixture(params=["kernel", "program"])
def is_cache_hit(request, tmp_path, monkeypatch):
    """Return a function that runs `double` with no memory cache and reports a disk cache hit."""
    if request.param == "program" and jax.default_backend() != "cpu":
        pytest.skip("only the CPU backend caches programs on disk")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    compilations, serialize = [], stored_programs.serialize
    monkeypatch.setattr(
        stored_programs, "serialize", lambda program: compilations.append(1) or serialize(program)
    )

    def run_kernel():
        kernel = cpu.compile_kernel(double)
        assert kernel(2) == 4
        return bool(kernel.stats.cache_hits)

    def run_program():
        compilations.clear()
        stored_programs._load_program.cache_clear()
        assert stored_programs.jit_with_disk_cache(double)(np.float32([2])) == 4
        return not compilations

    return run_kernel if request.param == "kernel" else run_program


@pytest.fixture
def entry_path(is_cache_hit, tmp_path):
    assert not is_cache_hit()
    (path,) = filter(os.path.isfile, tmp_path.rglob("*"))
    return path


def test_corrupt_entry_is_rebuilt(is_cache_hit, entry_path):
    contents = entry_path.read_bytes()
    flipped = contents[:1000] + bytes([contents[1000] ^ 1]) + contents[1001:]
    for corrupt_contents in b"", contents[:1000], flipped:
        entry_path.write_bytes(corrupt_contents)
        assert [is_cache_hit(), is_cache_hit()] == [False, True]


@posix_only
def test_file_writable_by_others_is_replaced_without_loading(is_cache_hit, entry_path):
    for mode in 0o664, 0o646:
        entry_path.chmod(mode)
        assert [is_cache_hit(), is_cache_hit()] == [False, True]


@posix_only
def test_directory_writable_by_others_is_not_used(is_cache_hit, entry_path):
    entry_path.parent.chmod(0o775)
    inode = entry_path.stat().st_ino
    assert not is_cache_hit()
    assert entry_path.stat().st_ino == inode


@posix_only
def test_cache_works_with_group_writable_umask(is_cache_hit):
    previous_umask = os.umask(0o002)
    try:
        assert [is_cache_hit(), is_cache_hit()] == [False, True]
    finally:
        os.umask(previous_umask)


def test_unwritable_entry_causes_recompilation(is_cache_hit, entry_path):
    entry_path.unlink()
    entry_path.mkdir()
    assert not is_cache_hit()
    assert list(entry_path.parent.iterdir()) == [entry_path]


def test_unavailable_cache_directory_causes_recompilation(is_cache_hit, monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert [is_cache_hit(), is_cache_hit()] == [False, False]


def test_each_signature_has_separate_entry(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    for expected_hit_count in 0, 2:
        kernel = cpu.compile_kernel(double)
        assert (kernel(2), kernel(0.25)) == (4, 0.5)
        assert len(kernel.stats.cache_hits) == expected_hit_count


@posix_only
@pytest.mark.parametrize(("owner", "is_trusted"), [(1000, True), (0, True), (1001, False)])
def test_only_the_user_and_root_are_trusted(owner, is_trusted, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    status = os.stat_result((0o100644, 0, 0, 1, owner, 0, 0, 0, 0, 0))
    assert disk_cache._is_trusted(status) == is_trusted


@posix_only
def test_symlinked_directory_is_not_read(tmp_path):
    disk_cache.write_entry(tmp_path / "real" / "entry", "stamp", b"code")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert disk_cache.read_entry(tmp_path / "link" / "entry", "stamp") is None


def test_permissions_are_ignored_without_posix_users(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "geteuid", raising=False)
    path = disk_cache.get_entry_path(str(tmp_path), "entry")
    disk_cache.write_entry(path, "stamp", b"code")
    path.chmod(0o666)
    assert disk_cache.read_entry(path, "stamp") == b"code"
    assert disk_cache.read_entry(path, "another stamp") is None
