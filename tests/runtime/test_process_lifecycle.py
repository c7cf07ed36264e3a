"""Imports, forks and interpreter shutdown, each in a subprocess."""

import os
import subprocess
import sys

import jax
import joblib
import numpy as np
import pytest

from jaxcp.methods.adaptive.projection import learn_projection
from jaxcp.runtime.compilation import stored_programs
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

pytestmark = pytest.mark.slow

X, y = make_regression_data(200)
FOREST = make_forest().fit(X, y)

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU kernels")


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)


@cpu_only
def test_import_preserves_jax_config_and_second_process_uses_disk_cache():
    stored_programs._load_program.cache_clear()
    calibrate_forest(FOREST, X, y, "adaptive").predict(X)
    with jax.enable_x64(True):  # another configuration must not evict those programs from disk
        learn_projection(X, y, X)
    run_python("""
import sys, jax
before = dict(jax.config.values)
from jaxcp import *
assert not jax._src.xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "dask", "optax"} & set(sys.modules)
from jaxcp.kernels.routing.cpu import _route
from tests.support.regression import *
from jaxcp.runtime.compilation import stored_programs
stored_programs.serialize = object()  # not callable, so a compilation would raise

X, y = make_regression_data(200)
calibrate_forest(make_forest().fit(X, y), X, y).predict(X)
assert _route.stats.cache_hits and not _route.stats.cache_misses
assert "numba.np.linalg" not in sys.modules
calibrate_forest(make_forest().fit(X, y), X, y, "adaptive")
assert "optax" not in sys.modules
""")


def test_help_does_not_import_jax_and_exports_load_lazily():
    run_python("""
import gc, sys, jaxcp
from jaxcp.cli.app import app
for command in [], ["fit"], ["predict"], ["evaluate"], ["monitor"]:
    assert app([*command, "--help"], standalone_mode=False) == 0
assert set(jaxcp.__all__) <= set(dir(jaxcp)) and not hasattr(jaxcp, "absent")
assert not {"jax", "numba", "sklearn", "pandas"} & set(sys.modules)
assert jaxcp.methods is sys.modules["jaxcp.methods"] and gc.isenabled()
gc.disable()
assert jaxcp.Forest is sys.modules["jaxcp.models.forest"].Forest and not gc.isenabled()
""")


@cpu_only
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_after_jax_init_raises_even_if_parent_never_used_jaxcp():
    run_python("""
import os, signal, jax, jaxcp
jax.numpy.zeros(1)
if not os.fork():
    signal.alarm(200)
    try:
        jaxcp.ReferenceIndex.of([[0.0]])
    except RuntimeError as error:
        os._exit("forked after JAX had started" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
""")


@cpu_only
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_works_before_jax_init_and_raises_after():
    run_python("""
import multiprocessing, threading, numpy as np, pytest, jaxcp
from jaxcp.runtime.threads import run_parallel
from jaxcp.runtime.devices import to_device
from tests.support.regression import *

X, y = make_regression_data(50)
forest = make_forest().fit(X, y)

def run_in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(200)
    assert child.exitcode == 0

def synchronize_threads():
    barrier = threading.Barrier(2, timeout=60)
    run_parallel(lambda _: barrier.wait(), range(2), thread_count=2)

def check_predictions():
    synchronize_threads()
    assert np.allclose(jaxcp.Forest.from_sklearn(forest).predict(X), forest.predict(X), atol=1e-5)

def assert_calls_raise():
    for call in lambda: model.predict_interval(X), lambda: to_device(X), check_predictions:
        with pytest.raises(RuntimeError, match="forked after JAX had started.*spawn"):
            call()

synchronize_threads()
run_in_child(check_predictions)
model = calibrate_forest(forest, X, y)
run_in_child(assert_calls_raise)
check_predictions()
""")


def test_prediction_works_after_main_thread_exit_and_in_atexit_hook():
    code = """
import atexit, threading, numpy as np, jaxcp
from tests.support.regression import *

X, y = make_regression_data(50)
fitted, rows = make_forest().fit(X, y), make_regression_data(4000)[0]
forest, expected = jaxcp.Forest.from_sklearn(fitted), fitted.predict(rows)

def predict():
    print(np.allclose(forest.predict(rows), expected, atol=1e-5))

def predict_after_main_thread():
    threading.main_thread().join()
    predict()

threading.Thread(target=predict_after_main_thread).start()
atexit.register(predict)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=600
    )
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_pure_jax_fallback_works_without_buffer_callback():
    run_python("""
import sys
sys.modules["jax.experimental.buffer_callback"] = None
import numpy as np, jaxcp
from tests.support.regression import *

X, y = make_regression_data(50)
forest = make_forest().fit(X, y)
assert np.allclose(jaxcp.Forest.from_sklearn(forest).predict(X), forest.predict(X), atol=1e-5)
""")


def test_joblib_workers_give_identical_intervals():
    model = calibrate_forest(FOREST, X, y, "knn")
    intervals = joblib.Parallel(2)(joblib.delayed(model.predict_interval)(X) for _ in range(2))
    np.testing.assert_array_equal(intervals, [model.predict_interval(X)] * 2)
