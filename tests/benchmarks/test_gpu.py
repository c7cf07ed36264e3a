"""The logic of the GPU benchmark, on the default device."""

import contextlib
import os
import time

import numpy as np
import pytest

from benchmarks.gpu.__main__ import FULL_PLAN, main
from benchmarks.gpu.calls import CALLS
from benchmarks.gpu.measurement import compare_outputs
from benchmarks.gpu.tables import AGREES, Case, Result, format_summary
from benchmarks.gpu.worker import Worker, WorkerError


@pytest.mark.slow
def test_every_call_is_checked_and_timed(capsys):
    assert main(["--small", "--limit", "600"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for name in CALLS:
        assert any(line.startswith(f"| {name} | 16 | host |") for line in lines)


def test_summary_reports_throughput_and_counts_every_result():
    results = [
        Result(Case(FULL_PLAN, "call", batch_size, on_host), status, 1, warm_seconds)
        for batch_size, on_host, status, warm_seconds in [
            (1, False, AGREES, 2e-4),
            (10**6, False, AGREES, 0.01),
            (10**6, True, AGREES, 0.04),
            (10**7, False, "timeout after 120 s", None),
        ]
    ]
    text = format_summary(results)
    assert "| call | 200 µs | 100 | 25 |" in text
    assert "3 of 4 results agree" in text


def test_mismatched_outputs_are_reported():
    values, indices = np.arange(100.0)[:, None], 10**6 + np.arange(100)
    assert compare_outputs((values + 1e-5, indices), (values, indices)) == AGREES
    assert (
        compare_outputs((values, indices + (indices % 10 == 0)), (values, indices))
        == "10.0% of rows differ"
    )
    assert compare_outputs(values * np.nan, values) == "100.0% of rows differ"
    assert compare_outputs(values[:, 0], values) == "100.0% of rows differ"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "timeout_seconds", "message"),
    [
        ((time.sleep, 1000), 0.1, "timeout after 0.1 s"),
        ((os._exit, 1), 60, "died"),
        ((int, "x"), 60, "ValueError"),
    ],
)
def test_a_worker_is_replaced_after_a_failure(job, timeout_seconds, message):
    with contextlib.closing(Worker(60)) as worker:
        first_pid = worker.call(os.getpid)
        assert worker.call(os.getpid) == first_pid
        worker.timeout_seconds = timeout_seconds
        with pytest.raises(WorkerError, match=message):
            worker.call(*job)
        worker.timeout_seconds = 60
        assert worker.call(os.getpid) != first_pid
