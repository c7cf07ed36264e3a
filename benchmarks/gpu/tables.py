"""Records of the GPU benchmark, and their formatting as Markdown tables."""

import itertools
from typing import NamedTuple

from benchmarks.gpu.calls import Workload
from benchmarks.timing import format_duration, format_table

AGREES = "agrees"
SUMMARY_BATCH_SIZE = 10**6


class Plan(NamedTuple):
    workload: Workload
    batch_sizes: list[int]
    budget_seconds: float


class Case(NamedTuple):
    plan: Plan
    name: str
    batch_size: int
    on_host: bool


class Result(NamedTuple):
    case: Case
    status: str
    first_seconds: float | None = None
    warm_seconds: float | None = None
    speed_ups: str = ""

    @property
    def throughput(self) -> str:
        """The throughput in million rows per second."""
        if not self.warm_seconds or self.case.batch_size < 100:
            return ""
        return f"{self.case.batch_size / self.warm_seconds / 1e6:.3g}"

    def format_columns(self) -> list[str]:
        case, seconds = self.case, (self.first_seconds, self.warm_seconds)
        key = [case.name, f"{case.batch_size:,}", "host" if case.on_host else "device"]
        times = [format_duration(value) if value else "" for value in seconds]
        return [*key, *times, self.throughput, self.status, self.speed_ups]


def format_results(results: list[Result]) -> str:
    times = "First call", "Warm", "Million rows/s"
    header = "Call", "Rows", "Data on", *times, "CPU check", "Speed-up"
    return format_table(header, [result.format_columns() for result in results])


def format_summary(results: list[Result]) -> str:
    """Format one table row per call that accepts device arrays."""
    header = "Call", "One row", "Million rows/s", "From the host", "Speed-up"
    rows = []
    for name, group in itertools.groupby(results, lambda result: result.case.name):
        by_key = {
            (result.case.batch_size, result.case.on_host): result
            for result in group
            if result.warm_seconds
        }
        keys = (1, False), (SUMMARY_BATCH_SIZE, False), (SUMMARY_BATCH_SIZE, True)
        if all(key in by_key for key in keys):
            single_row, device, host = (by_key[key] for key in keys)
            latency = format_duration(single_row.warm_seconds)
            rows.append([name, latency, device.throughput, host.throughput, device.speed_ups])
    agreeing_count = sum(result.status == AGREES for result in results)
    footer = f"{agreeing_count} of {len(results)} results agree with the CPU."
    return f"{format_table(header, rows)}\n\n{footer}"
