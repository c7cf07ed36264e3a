"""Pipelining of host batches for an accelerator: worker threads collect the results."""

import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from jaxcp.runtime.batching import batches
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.runtime.threads import run_pipelined


def double_rows(_, rows):
    return 2 * rows


@pytest.mark.parametrize(("thread_count", "uses_workers"), [(16, True), (1, False)])
def test_rows_load_on_calling_thread_and_postprocess_on_workers(
    monkeypatch, thread_count, uses_workers
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(batches, "get_thread_count", lambda: thread_count)
    rows, load_threads, postprocess_threads = np.arange(10**6, dtype=np.float32)[:, None], [], []

    def load_rows(row_slice):
        load_threads.append(threading.current_thread())
        return rows[row_slice]

    def postprocess_results(results):
        postprocess_threads.append(threading.current_thread())
        return results + 0.5

    actual = map_rows(
        double_rows, None, LazyRows(rows.shape, load_rows), postprocess=postprocess_results
    )
    np.testing.assert_array_equal(actual, 2 * rows + 0.5)
    assert load_threads == [threading.current_thread()] * (4 if uses_workers else 1)
    assert (threading.current_thread() not in postprocess_threads) == uses_workers


@pytest.mark.parametrize("worker_count", [0, 3])
def test_pending_task_count_is_bounded(worker_count):
    completed = []

    def generate_tasks():
        for index in range(50):
            assert len(completed) >= index - max(worker_count, 1)
            yield index

    run_pipelined(completed.append, generate_tasks(), worker_count)
    assert sorted(completed) == list(range(50))


@pytest.mark.parametrize("failing_index", [0, 9])
def test_worker_exception_propagates_to_caller(failing_index):
    with pytest.raises(ZeroDivisionError):
        run_pipelined(lambda index: 1 / (index - failing_index), range(10), worker_count=2)


@pytest.mark.slow
def test_tasks_complete_during_interpreter_shutdown():
    script = """
import atexit
from jaxcp.runtime.threads import run_pipelined
atexit.register(run_pipelined, print, range(3), 2)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["0", "1", "2"], result.stderr
