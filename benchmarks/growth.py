"""Measure how jaxcp's time and memory scale with the row count.

python -m benchmarks.growth [--rows SMALL LARGE] [--write]
"""

import argparse
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jaxcp
from benchmarks.cases import Workload
from benchmarks.timing import (
    describe_cpu,
    format_duration,
    format_number,
    format_table,
    measure_seconds,
    publish_results,
)

COLUMNS = "`Forest.predict`", "Adaptive fit", "Adaptive intervals", "kNN fit", "kNN intervals"
BUDGET_SECONDS = 1.5  # Per measurement. A slower call is timed once, after the warm-up.


class Cost(NamedTuple):
    median_seconds: float
    peak_bytes: int
    """Peak NumPy memory, which excludes XLA's buffers."""
    result: Any

    @classmethod
    def measure(cls, run: Callable[[], Any]) -> "Cost":
        """Measure memory during the warm-up call, then time further calls."""
        tracemalloc.start()
        result = run()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return cls(measure_seconds(run, BUDGET_SECONDS, warm_up=False), peak_bytes, result)

    def __str__(self) -> str:
        return f"{format_duration(self.median_seconds)}, {self.peak_bytes / 2**20:.0f} MiB"


def measure_costs(row_count: int) -> Iterator[Cost]:
    workload = Workload(row_count, feature_count=5, tree_count=20)
    X = workload.make_data(row_count, 1)[0]
    yield Cost.measure(partial(jaxcp.Forest.from_sklearn(workload.forest).predict, X))
    for method in (jaxcp.methods.Adaptive(recenter=True), "knn"):
        yield (fit_cost := Cost.measure(partial(workload.fit_regressor, method)))
        yield Cost.measure(partial(fit_cost.result.predict_interval, X))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs=2, type=int, default=[50_000, 500_000])
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    interleaved = zip(*map(measure_costs, options.rows), strict=True)  # CPU speed may drift
    small_costs, large_costs = zip(*interleaved, strict=True)
    growth = [
        b.median_seconds / a.median_seconds for a, b in zip(small_costs, large_costs, strict=True)
    ]
    ratios = [f"{format_number(ratio)}x" for ratio in growth]
    small_count, large_count = options.rows
    table_rows = [
        [f"{small_count:,}", *small_costs],
        [f"{large_count:,}", *large_costs],
        ["Growth", *ratios],
    ]
    text = format_table(["Rows", *COLUMNS], table_rows)
    publish_results("growth", f"{text}\n\n{describe_cpu()}.", options.write)


if __name__ == "__main__":
    main()
