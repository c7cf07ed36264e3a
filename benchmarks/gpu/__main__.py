"""Check the public calls on the default device against the CPU, and time them and GPU baselines.

python -m benchmarks.gpu [--only PATTERN] [--rows MAX] [--jobs N] [--write]
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.calls import CALLS, Workload
from benchmarks.gpu.measurement import (
    check_case,
    describe_device,
    prepare_case,
    time_baselines,
    time_case,
)
from benchmarks.gpu.tables import AGREES, Case, Plan, Result, format_results, format_summary
from benchmarks.gpu.worker import Worker, WorkerError
from benchmarks.timing import describe_cpu, describe_versions, publish_results

RESULTS_PATH = Path(__file__).parents[1] / "results" / "gpu.md"

FULL_PLAN = Plan(
    Workload(row_count=8192, tree_count=500), [1, 4096, 65_536, 10**6, 10**7], budget_seconds=0.05
)
SMALL_PLAN = Plan(Workload(row_count=400, tree_count=40), [16], budget_seconds=0)


def check_call(worker: Worker, plan: Plan, name: str) -> Iterator[Result]:
    """Check each batch size in increasing order, and stop at the first `WorkerError`."""
    call = CALLS[name]
    locations = [False, True] if call.from_device else [True]
    for batch_size in plan.batch_sizes:
        for on_host in locations if batch_size <= call.max_batch_size else []:
            case = Case(plan, name, batch_size, on_host)
            try:
                worker.call(prepare_case, case)
                yield worker.call(check_case, case)
            except WorkerError as error:
                yield Result(case, str(error))
                return


def add_timings(worker: Worker, result: Result) -> Result:
    if result.first_seconds is None:
        return result
    try:
        worker.call(prepare_case, result.case)
        result = result._replace(warm_seconds=worker.call(time_case, result.case))
    except WorkerError as error:
        return result._replace(status=str(error))
    if CALLS[result.case.name].make_baselines is None:
        return result
    try:
        speed_ups = worker.call(time_baselines, result.case, result.warm_seconds)
    except WorkerError as error:
        speed_ups = str(error)
    return result._replace(speed_ups=speed_ups)


def run_benchmark(workers: list[Worker], plan: Plan, names: list[str]) -> Iterator[Result]:
    """Compile and check in parallel, then time one call at a time."""
    worker_by_call = dict(zip(names, itertools.cycle(workers)))
    checked = {}

    def check_assigned_calls(worker: Worker) -> None:
        for name in names:
            if worker_by_call[name] is worker:
                checked[name] = list(check_call(worker, plan, name))

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(check_assigned_calls, workers))
    for name in names:
        for result in checked[name]:
            yield add_timings(worker_by_call[name], result)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="regular expression that selects calls by name")
    parser.add_argument(
        "--limit", type=float, default=120, help="timeout in seconds per fit or call"
    )
    parser.add_argument("--jobs", type=int, default=1, help="number of worker processes")
    parser.add_argument("--rows", type=int, default=10**7, help="maximum batch size")
    parser.add_argument("--small", action="store_true", help="use a small workload, for a CPU")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args(arguments)
    names = [name for name in CALLS if re.search(options.only, name)]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(CALLS)}")

    plan = SMALL_PLAN if options.small else FULL_PLAN
    plan = plan._replace(batch_sizes=[size for size in plan.batch_sizes if size <= options.rows])
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the GPU.
    workers, results = [Worker(options.limit) for _ in range(options.jobs)], []
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        for result in run_benchmark(workers, plan, names):
            print(*result.format_columns(), sep=" | ", file=sys.stderr)
            results.append(result)
        hardware = f"{workers[0].call(describe_device)}, {describe_cpu()}"
    software = describe_versions("jax", "numba-cuda", "nvforest-cu13", "cuvs-cu13", "torch")
    environment = f"{hardware}. {software}."
    report = f"{format_results(results)}\n\n{environment}"
    print(report)
    if options.write:
        RESULTS_PATH.write_text(f"{report}\n", encoding="utf-8")
        publish_results("gpu", f"{format_summary(results)} {environment}", write=True)
    return int(any(result.status != AGREES for result in results))


if __name__ == "__main__":
    sys.exit(main())
