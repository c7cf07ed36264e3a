"""The predictors under JAX's transformations, on other platforms and on several devices."""

import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge

import jaxcp
from jaxcp.methods import METHODS
from tests.support.regression import calibrate_forest, is_covered, make_forest, make_regression_data

X, y = make_regression_data(200)
X_new = np.float32(make_regression_data(101, seed=1)[0])
FOREST = make_forest().fit(X, y)
CACHE_KEY_CONTEXT = jax.make_user_context(default_value=False)  # included in every jit cache key


@functools.cache
def get_prediction_case(name):
    """Return a model, its expected output, and the equivalent function of its predictor."""
    if name in METHODS:
        model = calibrate_forest(FOREST, X, y, name, bins=2)
        return (
            model,
            model.predict_interval(X_new),
            lambda predictor, rows: predictor.interval(rows, 0.9),
        )
    model = jaxcp.ConformalClassifier(RandomForestClassifier(30), method=name, random_state=0)
    model.fit(X, np.digitize(y, [1, 3]))
    return model, model.predict_set(X_new), lambda predictor, rows: predictor.predict_set(rows, 0.9)


@pytest.mark.slow_except("absolute")
@pytest.mark.parametrize("name", [*METHODS, "lac", "aps"])
def test_jit_vmap_and_export_match_estimator(name):
    model, expected, predict = get_prediction_case(name)
    predictor, rows = model.predictor_, jnp.asarray(X_new)
    exported = jax.export.deserialize(jaxcp.export(predictor).serialize())
    assert exported.platforms == ("cpu", "cuda")
    assert "callback" not in exported.mlir_module()
    predict_per_row = jax.vmap(lambda row: predict(predictor, row[None])[0])
    for output in (
        predict(predictor, rows),
        jax.jit(predict)(predictor, rows),
        jax.jit(predict_per_row)(rows),
        exported.call(rows),
    ):
        assert isinstance(output, jax.Array)
        np.testing.assert_allclose(output, expected, atol=2e-4)
    if jax.default_backend() == "cpu":
        lowered = jax.jit(predict).trace(predictor, rows).lower(lowering_platforms=("cuda",))
        assert "callback" not in lowered.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*METHODS, "aps"])
def test_gpu_branches_match_cpu_kernels(name, monkeypatch):
    model, expected, predict = get_prediction_case(name)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    with CACHE_KEY_CONTEXT(True):
        program = jax.jit(predict).trace(model.predictor_, X_new)
    assert not re.search(r"callback|\bwhile\[", str(program.jaxpr))
    actual = program.lower().compile()(model.predictor_, X_new)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.slow
def test_exported_program_runs_without_jaxcp_on_any_batch_size(tmp_path):
    rows, labels = np.float32(make_regression_data(70_001)[0]), np.int32(np.arange(70_001) % 2 * 5)
    model = jaxcp.ConformalRegressor(make_forest(), method="knn").fit(X, y, categories=labels[:200])
    (tmp_path / "model").write_bytes(jaxcp.export(model.predictor_, [0.5, 0.9]).serialize())
    np.savez(tmp_path / "rows", rows, labels)
    script = """
import sys, pathlib, jax, numpy as np
program = jax.export.deserialize(bytearray(pathlib.Path("model").read_bytes()))
np.save("output", program.call(*np.load("rows.npz").values()))
assert "jaxcp" not in sys.modules and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    is_close = np.isclose(
        np.load(tmp_path / "output.npy"),
        model.predict_interval(rows, [0.5, 0.9], categories=labels),
        atol=1e-4,
    )
    assert is_close.mean() > 0.9999  # neighbors tied in float32 may differ


@pytest.mark.slow
def test_two_devices_match_single_device(tmp_path):
    script = """
import sys, jax, jaxcp, numpy as np
from tests.support.regression import *
X, y = make_regression_data(200)
rows = make_regression_data(9001, seed=1)[0]
forest = make_forest().fit(X, y)
model = calibrate_forest(forest, X, y, "knn")
on_device = model.predictor_.interval(jax.numpy.float32(rows))
assert len(on_device.devices()) == 2
errors = jaxcp.standard_error(forest, rows)
np.save(sys.argv[1], np.c_[model.predict_interval(rows), on_device, errors])
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script, tmp_path / "outputs"]
    subprocess.run(command, env=os.environ | flags, check=True)
    model, rows = calibrate_forest(FOREST, X, y, "knn"), make_regression_data(9001, seed=1)[0]
    on_device = model.predictor_.interval(jnp.float32(rows))
    expected = np.c_[model.predict_interval(rows), on_device, jaxcp.standard_error(FOREST, rows)]
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, atol=1e-5)


@pytest.mark.slow
def test_vmap_over_predictors():
    predictor = calibrate_forest(FOREST, X, y, "spread").predictor_
    stacked = jax.tree.map(lambda array: jnp.stack([array, array]), predictor)
    actual = jax.vmap(lambda element: element.interval(X_new))(stacked)
    np.testing.assert_allclose(actual[1], predictor.interval(X_new), atol=1e-5)


def test_float32_bounds_are_rounded_outwards():
    model = jaxcp.ConformalRegressor(make_forest(), method="absolute").fit(X, y + 1e9)
    exact = model.predict_interval(X_new)
    assert is_covered(np.float64(model.predictor_.interval(X_new)), exact.T).all()


def test_external_model_predictor_requires_prediction_argument():
    model = jaxcp.ConformalRegressor(Ridge(), method="knn", calibration="split").fit(X, y)
    predict = jax.jit(lambda predictor, rows, output: predictor.interval(rows, prediction=output))
    actual = predict(model.predictor_, X_new, model.estimator_.predict(X_new))
    np.testing.assert_allclose(actual, model.predict_interval(X_new), atol=1e-4)
    with pytest.raises(ValueError, match="prediction="):
        model.predictor_.interval(X_new)


@pytest.mark.slow
def test_compilation_count_is_bounded_across_batch_sizes_and_confidences():
    traces = []

    class TraceCountingRule(jaxcp.methods.Rule):
        def __call__(self, rows):
            traces.append(rows.prediction.shape)
            return jaxcp.methods.Band.around(rows.prediction)

    class TraceCountingMethod(jaxcp.methods.Method):
        def fit(self, sample):
            return TraceCountingRule(), jaxcp.methods.Band.around(sample.rows.prediction)

    model, rows = (
        calibrate_forest(FOREST, X, y, TraceCountingMethod()),
        make_regression_data(2000)[0],
    )
    for batch_size in range(1, 2000, 37):
        model.predict_interval(rows[:batch_size], 0.5 + batch_size / 5000)
    assert len(traces) <= 4


@pytest.mark.slow
def test_temporary_memory_is_bounded_for_large_batches():
    def measure_temporary_bytes(predictor, rows):
        program = jax.jit(lambda traced_predictor, X: traced_predictor.interval(X))
        shape = jax.ShapeDtypeStruct((rows, 4), jnp.float32)
        return program.lower(predictor, shape).compile().memory_analysis().temp_size_in_bytes

    if jax.default_backend() != "cpu":
        pytest.skip("a GPU's tiles are sized by its memory")
    rows, targets = make_regression_data(150_000)
    forest = make_forest(20, max_depth=2, max_samples=500).fit(rows, targets)
    jackknife = calibrate_forest(forest, rows, targets, "jackknife+")
    assert measure_temporary_bytes(jackknife.predictor_, 150_000) < 2**28
    expected = jackknife.predict_interval(rows[:100])
    np.testing.assert_allclose(jackknife.predict_interval(rows[97:100]), expected[97:], atol=1e-5)
    assert (
        measure_temporary_bytes(calibrate_forest(FOREST, X, y, "knn").predictor_, 5_000_000) < 2**28
    )


@pytest.mark.slow
def test_predict_interval_is_thread_safe():
    model, rows = calibrate_forest(FOREST, X, y, "knn"), make_regression_data(40_000)[0]
    batches = [rows[start : start + 3000] for start in range(0, 32_000, 1000)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(model.predict_interval, batches))
    np.testing.assert_array_equal(outputs, [model.predict_interval(batch) for batch in batches])


@pytest.mark.slow
def test_results_do_not_depend_on_64_bit_mode():
    expected = [
        calibrate_forest(FOREST, X, y, method).predict_interval(X_new) for method in METHODS
    ]
    with jax.enable_x64(True):
        actual = [
            calibrate_forest(FOREST, X, y, method).predict_interval(X_new) for method in METHODS
        ]
    np.testing.assert_allclose(actual, expected, atol=0.02)
