"""Synthetic data, timers and Markdown formatting shared by the benchmarks."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features
from sklearn.ensemble import RandomForestRegressor

PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MIN_CALL_COUNT, MAX_CALL_COUNT = 3, 200
ROUND_COUNT = 3


def make_friedman_data(
    row_count: int, feature_count: int = 8, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Sample Friedman's first function with unit noise. Only five features are informative."""
    generator = np.random.default_rng(seed)
    X = generator.random((row_count, feature_count), np.float32)
    a, b, c, d, e = (X[:, column % feature_count].astype(float) for column in range(5))
    signal = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return X, signal + generator.normal(size=row_count)


def make_default_forest(tree_count: int = 500, **parameters: Any) -> RandomForestRegressor:
    return RandomForestRegressor(
        tree_count, max_features=1 / 3, n_jobs=-1, random_state=0, **parameters
    )


def measure_seconds(
    run: Callable[[], Any], budget_seconds: float = 1.0, warm_up: bool = True
) -> float:
    """Return the median seconds per call, repeating `run` until `budget_seconds` is used up.

    With `warm_up=False` there is no warm-up call, and the minimum is one timed call.
    """
    if warm_up:
        run()
    min_call_count = MIN_CALL_COUNT if warm_up else 1
    times: list[float] = []
    while len(times) < min_call_count or (
        sum(times) < budget_seconds and len(times) < MAX_CALL_COUNT
    ):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class TimingComparison(NamedTuple):
    jaxcp_seconds: float
    baseline_name: str
    """The name of the fastest baseline."""
    baseline_seconds: float

    @property
    def speed_up(self) -> float:
        return self.baseline_seconds / self.jaxcp_seconds

    def format_values(self) -> tuple[str, str, str]:
        """Return jaxcp's time, the baseline's time and the speed-up as text."""
        speed_up = f"{format_number(self.speed_up)}x"
        return format_duration(self.jaxcp_seconds), format_duration(self.baseline_seconds), speed_up


def compare_timings(
    run_jaxcp: Callable[[], Any], baselines: dict[str, Callable[[], Any]], budget_seconds: float
) -> TimingComparison:
    """Warm up all functions, time them interleaved, and return the round of median speed-up.

    A shared CPU's speed can halve for minutes, which would bias sequential timings.
    """
    for run in run_jaxcp, *baselines.values():
        run()
    measure = partial(measure_seconds, budget_seconds=budget_seconds / ROUND_COUNT, warm_up=False)
    rounds = []
    for _ in range(ROUND_COUNT):
        times = {name: measure(run) for name, run in baselines.items()}
        fastest = min(times, key=times.__getitem__)
        rounds.append(TimingComparison(measure(run_jaxcp), fastest, times[fastest]))
    return sorted(rounds, key=lambda comparison: comparison.speed_up)[ROUND_COUNT // 2]


def format_duration(seconds: float) -> str:
    unit, unit_seconds = (
        ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    )
    return f"{format_number(seconds / unit_seconds)} {unit}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.2g}" if value < 9.95 else f"{value:.0f}"


def compute_geometric_mean(values: Any) -> Any:
    return np.exp(np.log(values).mean())


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def describe_cpu() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpuinfo)
    features = get_host_cpu_features()
    simd = " with AVX-512" if features.get("avx512f") else " with AVX2" * features.get("avx2", 0)
    return f"{os.cpu_count()} cores of {match[1] if match else platform.processor()}{simd}"


def describe_versions(*packages: str) -> str:
    descriptions = [f"Python {platform.python_version()}"]
    for package in packages:
        try:
            descriptions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(descriptions)


def publish_results(marker: str, text: str, write: bool, path: Path = PERFORMANCE_PAGE) -> None:
    """Print `text` and, if `write` is set, replace the section of `path` inside `marker` tags."""
    print(text)
    if write:
        section_pattern = re.compile(f"(<!-- {marker} -->\n).*?(<!-- /{marker} -->)", re.DOTALL)
        page = path.read_text(encoding="utf-8")
        page = section_pattern.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page)
        path.write_text(page, encoding="utf-8")
