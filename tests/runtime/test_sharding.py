"""Predictors on a user-defined device mesh, and as exported programs."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import jaxcp
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(200)
ROWS = np.float32(make_regression_data(8200, seed=1)[0])
FOREST = make_forest().fit(X, y)


def predict_interval(predictor, rows):
    return predictor.interval(rows)


def shard_map_over_rows(function, mesh):
    specs = jax.P(), jax.P("x")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P("x")))


def shard_rows(rows, mesh, spec=("x",)):
    return jax.device_put(rows, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["knn", "quantile", "jackknife+", "lac"])
def test_predictor_passes_shard_map_checks(method):
    if method == "lac":
        model = jaxcp.ConformalClassifier(RandomForestClassifier(30, random_state=0))
        model.fit(X, np.digitize(y, [1, 3]))
        predict, expected = type(model.predictor_).predict_set, model.predict_set(ROWS[:16])
    else:
        model = calibrate_forest(FOREST, X, y, method)
        predict, expected = predict_interval, model.predict_interval(ROWS[:16])
    mesh = jax.make_mesh((1,), ("x",))
    actual = shard_map_over_rows(predict, mesh)(model.predictor_, shard_rows(ROWS[:16], mesh))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.slow
def test_two_device_mesh_matches_single_device():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    code = f"from {__name__} import check_two_devices; check_two_devices()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, check=True)


def check_two_devices():
    model, mesh = calibrate_forest(FOREST, X, y, "spread"), jax.make_mesh((2,), ("x",))
    predictor, rows = model.predictor_, shard_rows(ROWS, mesh)
    expected = model.predict_interval(ROWS)
    np.testing.assert_allclose(model.predict(ROWS), FOREST.predict(ROWS), atol=1e-5)
    sharded_results = [
        shard_map_over_rows(predict_interval, mesh)(predictor, rows),
        predict_interval(predictor, rows),
        jax.jit(predict_interval)(predictor, rows),
    ]
    assert all(actual.sharding.spec[0] == "x" for actual in sharded_results)
    other_results = [predict_interval(predictor, shard_rows(ROWS, mesh, (None, "x")))]
    with jax.set_mesh(mesh):
        other_results += [
            model.predict_interval(ROWS),
            predict_interval(predictor, jax.numpy.asarray(ROWS)) + 0,
        ]
    for actual in sharded_results + other_results:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_export_accepts_zero_rows_and_ignores_64_bit_mode():
    model, levels = calibrate_forest(FOREST, X, y, "knn"), [0.5, 0.9]
    for exported_in_x64 in (False, True):
        with jax.enable_x64(exported_in_x64):
            serialized = jaxcp.export(model.predictor_, levels).serialize()
        with jax.enable_x64(not exported_in_x64):
            program = jax.export.deserialize(serialized)
            actual = program.call(ROWS[:5])
        np.testing.assert_allclose(actual, model.predict_interval(ROWS[:5], levels), atol=1e-4)
    assert program.call(ROWS[:0]).shape == (2, 0, 2)
