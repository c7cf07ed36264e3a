"""Offline compilation for an H100 of the CUDA kernels and the programs that call them."""

import re
import subprocess
from importlib.metadata import files

import jax
import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier

pytest.importorskip("numba_cuda")
pytest.importorskip("jax_plugins.xla_cuda13")

import jaxcp
from jaxcp.kernels.boosting import cuda as boosting
from jaxcp.kernels.cuda import launch, ptx, self_test
from jaxcp.kernels.neighbors import MAX_NEIGHBORS, cuda_products
from jaxcp.kernels.neighbors import cuda as neighbors
from jaxcp.kernels.routing import cuda as routing
from jaxcp.kernels.routing import cuda_global_memory, cuda_windows
from jaxcp.methods import METHODS
from jaxcp.runtime.batching import tiles
from tests.support import offline_h100
from tests.support.boosters import make_lightgbm
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(300)
FOREST = make_forest(100).fit(X, y)
CLASSES = np.digitize(y, [1, 3])
TILE_BYTES = 2**30
WIDE_FEATURE_COUNT = 20
MAX_WINDOW_PLAN = cuda_windows.WindowPlan(
    8, cuda_windows.THREADS, cuda_windows.MAX_THREAD_ROWS, cuda_windows.MAX_COPIES
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        cuda_global_memory._forest_leaves(1000),
        cuda_global_memory._forest_offsets(32),
        cuda_global_memory._forest_sums(4, 100),
        cuda_windows._forest_windows(MAX_WINDOW_PLAN, sums=True),
        cuda_windows._forest_windows(MAX_WINDOW_PLAN, sums=False),
        boosting._boosted_bins(),
        boosting._boosted_sums(100, 35),
        neighbors._neighbors_by_boxes(neighbors.MAX_BOX_FEATURES),
        cuda_products._neighbors_by_products(200),
    ],
    ids=lambda kernel: kernel.name,
)
def test_kernel_assembles_without_spills_calls_or_float64(kernel, tmp_path):
    (assembler,) = [file.locate() for file in files("nvidia-cuda-nvcc") if file.name == "ptxas"]
    text = ptx.load_ptx(kernel)
    (tmp_path / "kernel.ptx").write_text(text)
    command = [assembler, "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert f"entry function '{kernel.name}'" in report
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    assert ".f64" not in text
    assert not re.search(r"\bcall\b", text)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Record the name of each compiled kernel, starting from an empty disk cache."""
    compile_kernel, names = ptx._compile_ptx, []
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ptx, "_compile_ptx", lambda k: names.append(k.name) or compile_kernel(k))
    return names


def load_ptx_from_disk_cache():
    return ptx.load_ptx.__wrapped__(boosting._boosted_bins())


def test_ptx_is_recompiled_only_when_cache_is_corrupt_or_stale(compilations, tmp_path, monkeypatch):
    assert load_ptx_from_disk_cache() == load_ptx_from_disk_cache()
    assert len(compilations) == 1
    (cache_path,) = tmp_path.rglob("*.ptx")
    cache_path.write_bytes(cache_path.read_bytes()[:500])
    assert load_ptx_from_disk_cache().encode() in cache_path.read_bytes()
    assert len(compilations) == 2
    monkeypatch.setattr(ptx, "compute_source_digest", lambda module: "edited")
    load_ptx_from_disk_cache()
    assert len(compilations) == 3


@pytest.fixture(scope="module")
def compile_for_h100():
    try:
        offline_h100.get_device()
    except (NotImplementedError, RuntimeError):
        pytest.skip("without a driver, JAX loads its CUDA compiler only if JAX_PLATFORMS=cpu")

    def compile_with_patches(function, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                self_test.KernelSelfTest, "get_verified", lambda self, *sizes: self.implementation
            )
            patch.setattr(launch.DeviceProperties, "from_default_device", lambda: offline_h100.H100)
            patch.setattr(tiles, "get_accelerator_tile_bytes", lambda: TILE_BYTES)
            return offline_h100.compile_program(function, *arguments)

    jax.clear_caches()  # cached traces differ in whether they have a CUDA branch
    yield compile_with_patches
    jax.clear_caches()


def make_interval_call(model):
    return lambda predictor, rows: predictor.interval(rows), model.predictor_


def make_set_call(estimator):
    model = jaxcp.ConformalClassifier(estimator, method="aps").fit(X, CLASSES)
    return lambda predictor, rows: predictor.predict_set(rows), model.predictor_


def make_neighbor_call(k, feature_count=4):
    references = np.zeros((MAX_NEIGHBORS, feature_count), np.float32)
    return lambda references, rows: jaxcp.nearest_neighbors(references, rows, k)[1], references


BOOSTED_KERNELS = {"boosted_bins", "boosted_sums"}


def make_method_case(name):
    extra_kernels = {
        "adaptive": {"neighbors_by_boxes", *BOOSTED_KERNELS},
        "knn": {"neighbors_by_boxes"},
        "jackknife+": {"forest_leaves"},
        "quantile": {"windowed_leaves"},
    }
    kernels = {"windowed_offsets", *extra_kernels.get(name, ())}
    return lambda: make_interval_call(calibrate_forest(FOREST, X, y, name)), kernels


CASES = {name: make_method_case(name) for name in METHODS} | {
    "sets": (lambda: make_set_call(RandomForestClassifier(30)), {"forest_sums"}),
    "boosted": (
        lambda: make_interval_call(
            jaxcp.ConformalRegressor(make_lightgbm(), method="absolute").fit(X, y)
        ),
        BOOSTED_KERNELS,
    ),
    "boosted sets": (lambda: make_set_call(make_lightgbm(LGBMClassifier)), BOOSTED_KERNELS),
    "standard errors": (
        lambda: (jaxcp.SamplingVariance.standard_error, jaxcp.SamplingVariance.of(FOREST)),
        {"windowed_leaves"},
    ),
    "neighbours": (lambda: make_neighbor_call(100), {"neighbors_by_boxes"}),
    "wide neighbours": (
        lambda: make_neighbor_call(40, WIDE_FEATURE_COUNT),
        {"neighbors_by_products"},
    ),
}


def find_kernel_names(program):
    calls = [line for line in program.as_text().splitlines() if f'"{launch.TARGET}"' in line]
    return {
        re.search(r"jaxcp_([a-z_]*[a-z])", call.partition("backend_config")[2])[1] for call in calls
    }


@pytest.mark.parametrize("name", CASES)
def test_ten_million_rows_compile_without_callbacks_in_bounded_scratch_memory(
    name, compile_for_h100
):
    make_call, kernels = CASES[name]
    shape = 10**7, WIDE_FEATURE_COUNT if name.startswith("wide") else 4
    program = compile_for_h100(*make_call(), jax.ShapeDtypeStruct(shape, np.float32))
    assert kernels <= find_kernel_names(program)
    assert not re.search(r'custom_call_target="[^"]*(callback|python)', program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 2 * TILE_BYTES


def test_kernels_compile_inside_shard_map_in_64_bit_mode(compile_for_h100):
    make_call, _ = CASES["knn"]
    predict, predictor = make_call()
    mesh = jax.sharding.Mesh([offline_h100.get_device()], ["rows"])
    row_spec = jax.P("rows")
    sharded = jax.shard_map(predict, mesh=mesh, in_specs=(jax.P(), row_spec), out_specs=row_spec)
    rows = jax.ShapeDtypeStruct((routing.MIN_ROWS_TO_SORT, 4), np.float32)
    with jax.enable_x64(True):
        program = compile_for_h100(sharded, predictor, rows)
    assert find_kernel_names(program) == {"forest_leaves", "forest_offsets", "neighbors_by_boxes"}


def test_single_row_program_uses_cuda_kernels(compile_for_h100):
    make_call, _ = CASES["adaptive"]
    program = compile_for_h100(*make_call(), np.float32(X[:1]))
    assert find_kernel_names(program) == {"forest_offsets", "neighbors_by_boxes", *BOOSTED_KERNELS}
