"""Consistency of intervals, quantiles, CDFs and p-values; compilation and op caching."""

import contextlib
import gc
import logging
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import jaxcp
from jaxcp.differentiable import BandFunction
from jaxcp.methods import KNN, METHODS
from jaxcp.predictors import op_cache
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(200)
X_new, y_new = make_regression_data(300, seed=1)
X_float32 = np.float32(X_new)


def make_degenerate_targets(kind, rows):
    if kind == "exact":
        return np.sqrt(np.floor(3 * rows[:, 0]))
    return np.r_[1e4, 4 * rows[1:, 3] + rows[1:, 1] % 0.01 * 100]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["exact", "outlier"])
@pytest.mark.parametrize("method", ["absolute", "adaptive"])
def test_outputs_are_consistent_under_margin_floor(kind, method):
    model = jaxcp.ConformalRegressor(make_forest(60, max_features=3), method=method, random_state=0)
    model.fit(X, make_degenerate_targets(kind, X), groups=np.minimum(np.arange(200), 150))
    prediction = model.predict(X_new)
    perturbed = prediction + np.random.default_rng(0).normal(size=300) * np.logspace(-4, 2, 300)
    for candidates in (make_degenerate_targets(kind, X_new), perturbed):
        cdf, p_values = (
            model.predict_cdf(X_new, candidates),
            model.predict_p_values(X_new, candidates),
        )
        for level in (0.1, 0.3, 0.5, 0.8):
            quantile = model.predict_quantiles(X_new, level)[:, 0]
            assert (cdf[candidates > quantile + 1e-5] >= level - 0.004).all()
            assert (cdf[candidates < quantile - 1e-5] <= level + 0.004).all()
            lower, upper = model.predict_interval(X_new, level).T
            in_interval = (lower <= candidates) & (candidates <= upper)
            is_on_boundary = np.minimum(abs(candidates - lower), abs(candidates - upper)) < 1e-5
            assert ((p_values > 1 - level + 1e-9) == in_interval)[~is_on_boundary].all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spread", "quantile", "jackknife+"])
def test_all_regression_outputs_support_jit_and_export(method):
    labels, new_labels = np.arange(200) % 2, np.int32(np.arange(300) % 2)
    model = jaxcp.ConformalRegressor(make_forest(), method=method, limits=(-9, 9), random_state=0)
    predictor = model.fit(X, y, groups=np.arange(200) // 3, categories=labels).predictor_
    levels, candidates = [0.25, 0.5, 0.8], np.float32(np.r_[-10, 10, y_new[2:]])
    for name, expected, static_args, traced_args in [
        (
            "quantiles",
            model.predict_quantiles(X_float32, levels, categories=new_labels),
            [levels],
            [],
        ),
        ("cdf", model.predict_cdf(X_float32, candidates, categories=new_labels), [], [candidates]),
        (
            "p_values",
            model.predict_p_values(X_float32, candidates, categories=new_labels),
            [],
            [candidates],
        ),
    ]:

        def predict(predictor, rows, *arrays, categories, name=name, static_args=static_args):
            return getattr(predictor, name)(rows, *static_args, *arrays, categories=categories)

        np.testing.assert_allclose(
            jax.jit(predict)(predictor, X_float32, *traced_args, categories=new_labels),
            expected,
            atol=1e-4,
        )
        program = jaxcp.export(predictor, levels, ["cpu"], answer=name)
        np.testing.assert_allclose(
            program.call(X_float32, *traced_args, new_labels), expected, atol=1e-4
        )
    with pytest.raises(ValueError, match="Pass one of"):
        jaxcp.export(predictor, answer="predict_set")


@pytest.mark.slow
def test_classifier_p_values_support_jit_and_export():
    model = jaxcp.ConformalClassifier(RandomForestClassifier(30), random_state=0).fit(X, y > 2)
    expected = model.predict_p_values(X_float32)
    jitted = jax.jit(lambda predictor, rows: predictor.p_values(rows))(model.predictor_, X_float32)
    exported = jaxcp.export(model.predictor_, answer="p_values").call(X_float32)
    np.testing.assert_allclose([jitted, exported], [expected] * 2, atol=1e-6)


@contextlib.contextmanager
def record_compilations(caplog):
    caplog.clear()
    messages = []
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield messages
    messages += [message[:90] for message in caplog.messages if message.startswith("Compiling")]


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "lac"])
def test_similar_model_and_new_calibration_size_do_not_recompile(method, caplog):
    is_classifier = method == "lac"
    jitted_predict = jax.jit(
        lambda p, rows: p.predict_set(rows) if is_classifier else p.interval(rows)
    )

    def fit_and_predict(row_count, recalibration_count, seed):
        (X, y), (X_cal, y_cal) = (
            make_regression_data(row_count, 3, seed),
            make_regression_data(recalibration_count, 3, seed + 1),
        )
        if is_classifier:
            model = jaxcp.ConformalClassifier(RandomForestClassifier(57), random_state=seed)
            y, y_cal = y > 2, y_cal > 2
        else:
            model = jaxcp.ConformalRegressor(make_forest(31), method=method, random_state=seed)
        for step in (lambda: model.fit(X, y), lambda: model.recalibrate(X_cal, y_cal)):
            step()
            jitted_predict(model.predictor_, X_float32[:9, :3])
            model.predict_p_values(X[:9], *[] if is_classifier else [y[:9]])
            (model.predict_set if is_classifier else model.predict_quantiles)(X[:9], 0.8)
        model.predict_standard_error(X[:9])

    with record_compilations(caplog) as initial_compilations:
        fit_and_predict(171, 100, seed=0)
    with record_compilations(caplog) as recompilations:
        fit_and_predict(179, 230, seed=5)
        fit_and_predict(164, 77, seed=7)
    assert initial_compilations
    assert recompilations == []


@pytest.mark.slow
def test_op_cache_is_released_with_its_predictor():
    model, row = calibrate_forest(make_forest().fit(X, y), X, y), jnp.asarray(X_float32[:1])
    predictor_ref, before = weakref.ref(model.predictor_), model.predictor_.interval(row)
    np.testing.assert_allclose(before, model.predict_interval(X_float32)[:1], atol=1e-5)
    key = id(predictor_ref())
    assert len(op_cache._caches[key]) == 1
    model.recalibrate(X_new, y_new + 5 * np.sign(X_new[:, 0] - 0.5))
    gc.collect()
    assert predictor_ref() is None
    assert key not in op_cache._caches
    assert np.ptp(model.predictor_.interval(row)) > 2 * np.ptp(before)


def test_band_function_ignores_set_params_after_fit():
    model = calibrate_forest(make_forest().fit(X, y), X, y, KNN(5))
    expected = BandFunction.of(model)(X_float32).scale
    bands = BandFunction.of(model.set_params(method=KNN(5, beta=0.5)))
    np.testing.assert_allclose(bands(X_float32, beta=0.01).scale, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="feature_weights contains NaN"):
        bands(X_float32, feature_weights=jnp.array([1, np.nan, 1, 1]))


@pytest.mark.slow
def test_model_loaded_before_fork_predicts_in_child_process(tmp_path):
    model = jaxcp.ConformalRegressor(make_forest(), random_state=0).fit(X, y)
    model.save(tmp_path / "model")
    np.savez(tmp_path / "rows", X_float32, model.predict_interval(X_float32))
    script = """
import multiprocessing, numpy as np, jaxcp
model, (rows, expected) = jaxcp.load("model"), np.load("rows.npz").values()
def check():
    np.testing.assert_array_equal(model.predict_interval(rows), expected)
child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
child.start()
child.join(100)
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_peak_memory_is_below_2_gib_with_50_000_features():
    script = """
import re, pathlib, numpy as np, scipy.sparse, jaxcp
from sklearn.ensemble import RandomForestRegressor
generator = np.random.default_rng(0)
X = scipy.sparse.csr_array(generator.random((200, 50_000), np.float32) < 0.001) * 1.0
model = jaxcp.ConformalRegressor(RandomForestRegressor(20, max_features="sqrt"), random_state=0)
assert np.isfinite(model.fit(X, generator.normal(size=200)).predict_interval(X[:5])).all()
assert int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) < 2**21
"""
    subprocess.run([sys.executable, "-c", script], check=True)
