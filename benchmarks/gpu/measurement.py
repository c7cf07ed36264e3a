"""Functions that run in the worker processes, which cannot import them from `__main__`."""

import contextlib
import functools
import pickle
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.gpu.calls import CALLS, ModelSpec, Workload
from benchmarks.gpu.tables import AGREES, Case, Result
from benchmarks.timing import format_number, measure_seconds

CHECKED_ROW_COUNT = 2000
TOLERANCE = 1e-3
# The devices may break exact ties between neighbours or scores differently.
MAX_MISMATCH_RATE = 0.005


class FittedModels(NamedTuple):
    device_model: Any
    cpu_model: Any


def use_cpu() -> contextlib.AbstractContextManager:
    return jax.default_device(jax.devices("cpu")[0])


@functools.cache
def fit_models(model_spec: ModelSpec, workload: Workload) -> FittedModels:
    model = model_spec.factory(workload, *model_spec.arguments)
    with use_cpu():
        return FittedModels(model, pickle.loads(pickle.dumps(model)))


@functools.lru_cache(1)
def make_test_rows(batch_size: int, feature_count: int) -> np.ndarray:
    return np.random.default_rng(1).random((batch_size, feature_count), np.float32)


def prepare_case(case: Case) -> None:
    # If a kernel fails its self-test, raise instead of timing the fallback.
    warnings.filterwarnings("error", "jaxcp's GPU kernel")
    fit_models(CALLS[case.name].model_spec, case.plan.workload)


def make_runner(case: Case) -> Callable[[], Any]:
    call = CALLS[case.name]
    model = fit_models(call.model_spec, case.plan.workload).device_model
    rows = make_test_rows(case.batch_size, call.feature_count)
    run = call.from_host if case.on_host else call.from_device
    inputs = rows if case.on_host else jax.block_until_ready(jax.device_put(rows))
    return lambda: jax.block_until_ready(run(model, inputs))


def check_case(case: Case) -> Result:
    call, run = CALLS[case.name], make_runner(case)
    start = time.perf_counter()
    output = run()
    first_seconds = time.perf_counter() - start
    stride = -(-case.batch_size // CHECKED_ROW_COUNT) if call.is_row_wise else 1
    actual = jax.tree.map(lambda array: np.asarray(array)[::stride], output)
    rows = make_test_rows(case.batch_size, call.feature_count)[::stride]
    with use_cpu():
        expected = call.from_host(fit_models(call.model_spec, case.plan.workload).cpu_model, rows)
    return Result(case, compare_outputs(actual, expected), first_seconds)


def time_case(case: Case) -> float:
    return measure_seconds(make_runner(case), case.plan.budget_seconds)


def compare_outputs(actual: Any, expected: Any) -> str:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    mismatch_rate = max(compute_mismatch_rate(*pair) for pair in pairs)
    return AGREES if mismatch_rate <= MAX_MISMATCH_RATE else f"{mismatch_rate:.1%} of rows differ"


def compute_mismatch_rate(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return 1
    tolerance = TOLERANCE if expected.dtype.kind == "f" else 0
    is_close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    return 1 - is_close.reshape(len(is_close), -1).all(axis=1).mean()


def time_baselines(case: Case, jaxcp_seconds: float) -> str:
    call = CALLS[case.name]
    rows = make_test_rows(case.batch_size, call.feature_count)
    speed_ups = {
        name: measure_seconds(run, case.plan.budget_seconds) / jaxcp_seconds
        for name, run in call.make_baselines(case.plan.workload, rows, case.on_host).items()
    }
    return "; ".join(f"{format_number(ratio)}x {name}" for name, ratio in speed_ups.items())


def describe_device() -> str:
    return jax.devices()[0].device_kind
