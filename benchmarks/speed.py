"""Time jaxcp against its baselines on the main workload, and measure start-up time and memory.

python -m benchmarks.speed [--only NAME ...] [--write]
"""

import argparse
import compileall
import subprocess
import sys
import warnings
from collections.abc import Iterator
from functools import partial

from sklearn.base import clone

import jaxcp
from benchmarks import cases
from benchmarks.timing import (
    compare_timings,
    describe_cpu,
    describe_versions,
    format_duration,
    format_number,
    format_table,
    measure_seconds,
    publish_results,
)

# The label, factory and batch sizes of each case, by its name in --only.
# Baselines that allocate a matrix of training rows by test rows get smaller batches.
CASES = {
    "routing": ("`Forest.predict`", cases.make_forest_case, [65_536, 1]),
    "pure_jax_routing": (
        '`Forest.predict`, `backend("jax")`',
        cases.make_pure_jax_forest_case,
        [65_536],
    ),
    "neighbors": ("`nearest_neighbors`, k = 25", cases.make_neighbors_case, [65_536]),
    "kept_neighbors": ("`nearest_neighbors`, prebuilt index", cases.make_prebuilt_index_case, [1]),
    "intervals": ('`predict_interval`, `"adaptive"`', cases.make_interval_case, [65_536, 1]),
    "knn_intervals": ('`predict_interval`, `"knn"`', cases.make_knn_interval_case, [65_536]),
    "jackknife_plus": (
        '`predict_interval`, `"jackknife+"`',
        cases.make_jackknife_plus_case,
        [2048],
    ),
    "distributions": ('`predict_quantiles`, `"knn"`', cases.make_distribution_case, [16_384]),
    "quantiles": ("`quantile_forest(...).predict`", cases.make_quantile_forest_case, [8192]),
    "standard_errors": ("`standard_error`", cases.make_standard_error_case, [4096]),
    "kept_standard_errors": (
        "`SamplingVariance.standard_error`",
        cases.make_sampling_variance_case,
        [4096],
    ),
    "sets": ("`predict_set`", cases.make_prediction_set_case, [65_536]),
    "venn_abers": ("`predict_calibrated_proba`", cases.make_venn_abers_case, [65_536]),
}

SETUP_SCRIPT = """
import numpy as np
generator = np.random.default_rng(0)
X = generator.random((600, 8))
y = 10 * X[:, 0] + generator.normal(size=600)
X, y, X_new = X[:500], y[:500], X[500:]
"""
COLD_START_SCRIPTS = {
    "jaxcp": "import jaxcp; jaxcp.ConformalRegressor().fit(X, y).predict_interval(X_new)",
    "crepes": """
from crepes import WrapRegressor
from crepes.extras import DifficultyEstimator
from sklearn.ensemble import RandomForestRegressor
forest = RandomForestRegressor(500, max_features=1 / 3, oob_score=True, n_jobs=-1).fit(X, y)
difficulty = DifficultyEstimator().fit(X=X, residuals=y - forest.oob_prediction_)
WrapRegressor(forest).calibrate(X, y, de=difficulty, oob=True).predict_int(X_new)
""",
}
# Linux resets a process's peak resident memory when 5 is written to clear_refs.
MEMORY_SCRIPT = """
import pathlib, jaxcp
from benchmarks.timing import make_default_forest, make_friedman_data
def read_mebibytes(name):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split(name + ":")[1].split()[0]) >> 10
model = jaxcp.ConformalRegressor(make_default_forest(50)).fit(*make_friedman_data(8192))
X = make_friedman_data(2_000_000, seed=1)[0].astype(float)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = read_mebibytes("VmRSS")
bounds = model.predict_interval(X)
print(read_mebibytes("VmHWM") - before - (bounds.nbytes >> 20))
"""


def time_cases(workload: cases.Workload, only: list[str] | None) -> Iterator[list[str]]:
    for name, (label, make_case, batch_sizes) in CASES.items():
        if only is not None and name not in only:
            continue
        for batch_size in batch_sizes:
            case = make_case(workload, workload.make_data(batch_size, 1)[0])
            timing = compare_timings(*case, budget_seconds=0.7)
            jaxcp_time, baseline_time, speed_up = timing.format_values()
            rows = f"{batch_size:,}"
            yield [label, rows, jaxcp_time, timing.baseline_name, baseline_time, speed_up]


def time_methods(workload: cases.Workload) -> Iterator[list[str]]:
    forest = clone(workload.forest).set_params(oob_score=False)
    X = workload.make_data(16_384, 1)[0]
    baselines = {"training": partial(forest.fit, *workload.training_data)}
    for name, method_class in jaxcp.methods.METHODS.items():
        method = jaxcp.methods.Adaptive(recenter=True) if name == "adaptive" else method_class()
        calibrate = partial(workload.fit_regressor, method)
        timing = compare_timings(calibrate, baselines, budget_seconds=0)
        seconds = measure_seconds(partial(calibrate().predict_interval, X), budget_seconds=0.2)
        fit_time, throughput = format_duration(timing.jaxcp_seconds), round(len(X) / seconds, -3)
        yield [f'`"{name}"`', fit_time, f"{1 / timing.speed_up:.0%}", f"{throughput:,.0f}"]


def time_cold_start() -> str:
    compileall.compile_dir(jaxcp.__path__[0], quiet=1)  # Installation also compiles bytecode.
    run_jaxcp, run_crepes = (
        partial(subprocess.run, [sys.executable, "-c", SETUP_SCRIPT + code], check=True)
        for code in COLD_START_SCRIPTS.values()
    )
    timing = compare_timings(run_jaxcp, {"crepes": run_crepes}, budget_seconds=0)
    jaxcp_time, crepes_time, _ = timing.format_values()
    return (
        f"A fresh process imports, fits 500 rows and predicts in {jaxcp_time}, which is "
        f"{format_number(1 / timing.speed_up)} times the {crepes_time} that crepes needs."
    )


def measure_peak_memory() -> str:
    process = subprocess.run([sys.executable, "-c", MEMORY_SCRIPT], check=True, capture_output=True)
    return (
        f"Scoring two million float64 rows with the default method peaks at {int(process.stdout)} "
        "MiB of resident memory beyond the input, the output and the model."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "fit", "start", "memory"])
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    workload, only, sections = cases.Workload(), options.only, []
    header = "Call", "New rows", "jaxcp", "Fastest baseline", "Baseline time", "Speed-up"
    sections.append(format_table(header, list(time_cases(workload, only))))
    if only is None or "fit" in only:
        header = "Method", "Added to `fit`", "Relative to forest training", "Intervals/s"
        sections.append(format_table(header, list(time_methods(workload))))
    if only is None or "start" in only:
        sections.append(time_cold_start())
    if (only is None or "memory" in only) and sys.platform == "linux":
        sections.append(measure_peak_memory())
    packages = "jax numba scikit-learn faiss-cpu scipy crepes mapie quantile-forest forestci"
    sections.append(f"{describe_cpu()}. {describe_versions(*packages.split())}.")
    publish_results("speed", "\n\n".join(sections), options.write and only is None)


if __name__ == "__main__":
    main()
