"""Thread limits and interrupts."""

import os
import signal
import threading
import time

import jax
import joblib
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from jaxcp import ConformalRegressor
from jaxcp.kernels.routing import cpu as routing_cpu
from jaxcp.runtime import threads
from jaxcp.runtime.batching import batches
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(200)
FOREST = make_forest().fit(X, y)

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU kernels")


@cpu_only
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_n_jobs_limits_routing_threads(n_jobs, monkeypatch):
    active_calls, concurrency_levels, route_rows = [], [], routing_cpu._route_rows
    barrier = threading.Barrier(min(n_jobs, joblib.cpu_count()))

    def record_concurrency(*arguments):
        active_calls.append(None)
        barrier.wait(timeout=60)
        concurrency_levels.append(len(active_calls))
        route_rows(*arguments)
        active_calls.pop()

    model = calibrate_forest(FOREST, X, y, n_jobs=n_jobs)
    monkeypatch.setattr(routing_cpu, "_route_rows", record_concurrency)
    model.predict(make_regression_data(60_000)[0])
    assert max(concurrency_levels) == barrier.parties


def get_blas_thread_counts():
    if not threads._find_blas_libraries():
        pytest.skip("this BLAS has no configurable thread count")
    return {library.num_threads for library in threads._find_blas_libraries()}


def test_blas_limits_may_overlap_and_never_increase_thread_count():
    first, second, high_limit = threads.limit_blas(1), threads.limit_blas(2), threads.limit_blas(9)
    with threadpool_limits(3, "blas"):
        first.__enter__()
        second.__enter__()
        assert get_blas_thread_counts() == {1}
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}
        second.__exit__(None, None, None)
        with high_limit:
            assert get_blas_thread_counts() == {3}


def test_n_jobs_limits_blas_threads_during_fit():
    thread_counts = []

    class RidgeSpy(Ridge):
        def fit(self, X, y):
            thread_counts.append(get_blas_thread_counts())
            return super().fit(X, y)

    with threadpool_limits(3, "blas"):
        for n_jobs in 1, -1:
            ConformalRegressor(
                RidgeSpy(), method="absolute", calibration="split", n_jobs=n_jobs
            ).fit(X, y)
    assert thread_counts == [{1}, {3}]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_affinity_limits_thread_count():
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(original_affinity)])
    try:
        assert threads.get_thread_count() == 1
    finally:
        os.sched_setaffinity(0, original_affinity)


@cpu_only
def test_sigint_stops_long_batch_within_three_chunks(monkeypatch):
    model, routed_row_counts, route_rows = (
        calibrate_forest(FOREST, X, y),
        [],
        routing_cpu._route_rows,
    )
    expected = model.predict(X)

    def interrupt_once(nodes, roots, values, rows, order, *outputs):
        routed_row_counts.append(len(order) if values.size else 0)
        if len(routed_row_counts) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        route_rows(nodes, roots, values, rows, order, *outputs)

    monkeypatch.setattr(routing_cpu, "_route_rows", interrupt_once)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.predict(make_regression_data(8 * batches.CPU_CHUNK_ROWS)[0])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert sum(routed_row_counts) <= 3 * batches.CPU_CHUNK_ROWS
    np.testing.assert_array_equal(model.predict(X), expected)


def test_interrupt_cancels_pending_tasks():
    completed, interrupted = [], threading.Event()

    def run_task(task):
        if threading.current_thread() is threading.main_thread():
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait()
        completed.append(time.sleep(0.01))

    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(run_task, range(1000), thread_count=2)
    assert len(completed) < 500
