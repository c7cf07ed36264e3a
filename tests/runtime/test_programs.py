"""Compiled programs are reused through a bounded LRU cache and a disk cache."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.runtime.compilation import programs, stored_programs
from jaxcp.runtime.compilation.programs import jit_with_lru_cache
from tests.support.regression import make_forest, make_regression_data

MEMORY_MAPS_PATH = Path("/proc/self/maps")


@pytest.fixture
def three_entry_cache(monkeypatch):
    monkeypatch.setattr(
        programs,
        "_get_jitted_function",
        functools.lru_cache(3)(programs._get_jitted_function.__wrapped__),
    )


@pytest.fixture
def recorded_options(monkeypatch):
    """Record the compiler options of each `jax.jit` call."""
    recorded_options, jit = [], jax.jit

    def record_options(function, compiler_options):
        recorded_options.append(compiler_options)
        return jit(function, compiler_options=compiler_options)

    monkeypatch.setattr(jax, "jit", record_options)
    return recorded_options


def test_program_accepts_static_arguments_and_nests_in_transformations():
    @functools.partial(jit_with_lru_cache, static_argnames="times")
    def repeat(x, times, *, shift=0.0):
        return sum(x for _ in range(times)) + shift

    assert repeat(2.0, 3) == 6
    assert repeat(2.0, times=4, shift=1.0) == 9
    assert jax.jit(lambda x: repeat(x, 3) + repeat(2.0, 3))(1.0) == 9
    assert jax.grad(repeat)(2.0, 3) == 3
    assert jax.vmap(lambda x: repeat(x, 2))(jnp.arange(2.0)).tolist() == [0, 2]


def test_only_outermost_program_disables_autotuning(recorded_options):
    inner = jit_with_lru_cache(lambda x: x + 1)
    assert jit_with_lru_cache(lambda x: 2 * inner(x))(1) == 4
    assert recorded_options == [programs.COMPILER_OPTIONS, None]


@pytest.mark.parametrize(("row_count", "is_sequential"), [(1, True), (100, False)])
def test_only_small_batches_use_sequential_options(recorded_options, row_count, is_sequential):
    assert (
        map_rows(lambda shift, x: x + shift, 1.0, np.zeros(row_count)).tolist() == [1] * row_count
    )
    assert [
        programs.SEQUENTIAL_OPTIONS.items() <= options.items() for options in recorded_options
    ] == [is_sequential]


def test_lru_eviction_does_not_affect_user_jit_cache(three_entry_cache):
    traced_sizes = []

    def record_trace(x):
        traced_sizes.append(len(x))
        return x

    lru_jitted, user_jitted = jit_with_lru_cache(record_trace), jax.jit(record_trace)
    user_jitted(np.zeros(9))
    for size in (1, 2, 3, 1, 4, 1, 3, 2):
        lru_jitted(np.zeros(size))
    user_jitted(np.zeros(9))
    assert traced_sizes == [9, 1, 2, 3, 4, 2]


def halve(x):
    return x / 2


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="only the CPU backend caches programs on disk"
)
def test_stored_program_is_recompiled_only_when_stale_or_corrupt(tmp_path, monkeypatch):
    compiled, serialize, factor = [], stored_programs.serialize, [2]
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stored_programs, "serialize", lambda p: compiled.append(p) or serialize(p))
    monkeypatch.setattr(stored_programs, "compute_source_digest", lambda _: f"source of {factor}")
    scale = stored_programs.jit_with_disk_cache(lambda x: factor[0] * x)

    def run_from_disk_cache():
        stored_programs._load_program.cache_clear()
        return scale(np.ones(1, np.float32)).item(), len(compiled)

    assert run_from_disk_cache() == run_from_disk_cache() == (2, 1)
    factor[0] = 3
    assert run_from_disk_cache() == run_from_disk_cache() == (3, 2)
    (cache_path,) = tmp_path.rglob("*.xla")
    cache_path.write_bytes(cache_path.read_bytes()[:500])
    assert run_from_disk_cache() == (3, 3)
    assert jax.jit(scale)(np.ones(1, np.float32)) == 3
    assert stored_programs.jit_with_disk_cache(halve)(np.ones(1, np.float32)) == 0.5


@pytest.mark.skipif(not MEMORY_MAPS_PATH.exists(), reason="needs Linux")
def test_evicted_programs_release_memory_maps(three_entry_cache):
    X, y = make_regression_data(50)
    client, executable_counts, map_counts = jax.devices()[0].client, [], []
    for tree_count in range(1, 15):
        rows = np.tile(X, tree_count)
        jaxcp.Forest.from_sklearn(make_forest(tree_count).fit(rows, y)).predict_trees(rows)
        executable_counts.append(len(client.live_executables()))
        map_counts.append(len(MEMORY_MAPS_PATH.read_text().splitlines()))
    assert executable_counts[-1] <= executable_counts[3]
    assert map_counts[-1] - map_counts[3] < 30


def test_repeated_calls_outside_jit_do_not_recompile():
    X, y = make_regression_data(50)
    forest, rows = jaxcp.Forest.from_sklearn(make_forest().fit(X, y)), jnp.float32(X)
    executable_counts = []
    for _ in range(3):
        forest.find_leaves(rows), forest.compute_moments(rows)
        jax.vmap(lambda row: forest.predict(row[None]))(rows)
        executable_counts.append(len(jax.devices()[0].client.live_executables()))
    assert executable_counts[-1] <= executable_counts[0]
