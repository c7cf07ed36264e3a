"""Benchmark `Online`, `drift_test` and `reweight` on real and simulated streams.

    python -m benchmarks.online DIRECTORY [--only streams peers calm alarms delays shift speed]

DIRECTORY contains elec2.csv.gz (Harries 1999), french_spot_prices.csv.gz (Zaffran et al. 2022) and
victoria_demand.csv (Hyndman and Athanasopoulos). `--only speed` is the only timed part.
"""

import argparse
import copy
import gc
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.timing import (
    describe_cpu,
    describe_versions,
    format_number,
    format_table,
    make_friedman_data,
)
from jaxcp.evaluation import backtest, coverage, interval_score
from jaxcp.shift.martingales import (
    SIGNED_SCORE_BETS,
    compute_log_capital,
    compute_sequential_p_values,
)

CONFIDENCE, BATCH_SIZE, TREE_COUNT = 0.9, 24, 100
STREAMS = {
    "elec2": ("elec2.csv.gz", "transfer", ["date", "class"]),
    "prices": ("french_spot_prices.csv.gz", "Spot", ["Date"]),
    "victoria": ("victoria_demand.csv", "Demand", ["Unnamed: 0"]),
}
STREAM_COLUMNS = "stream", "method", "coverage", "worst twelfth", "score"
ACI_STEPS = (0.005, 0.02)
TIMED_ROW_COUNT, BASELINE_ROW_COUNT = 20_000, 100


class StreamSplit(NamedTuple):
    X_past: np.ndarray
    y_past: np.ndarray
    X: np.ndarray
    y: np.ndarray


def make_forest(tree_count: int = TREE_COUNT) -> RandomForestRegressor:
    return RandomForestRegressor(tree_count, max_features=1 / 3, random_state=0)


def fit_regressor(
    X: np.ndarray, y: np.ndarray, tree_count: int = TREE_COUNT, **options: Any
) -> Any:
    return jaxcp.ConformalRegressor(make_forest(tree_count), random_state=0, **options).fit(X, y)


def read_stream(directory: Path, name: str) -> StreamSplit:
    filename, target, dropped_columns = STREAMS[name]
    frame = pd.read_csv(directory / filename).drop(columns=dropped_columns)
    if name == "victoria":
        frame = frame.assign(hour=frame.index % 24, weekday=frame.index // 24 % 7)
    X, y = frame.drop(columns=target).to_numpy(float), frame[target].to_numpy(float)
    half = len(y) // 2
    return StreamSplit(X[:half], y[:half], X[half:], y[half:])


def slice_batches(row_count: int) -> Iterator[slice]:
    return (slice(start, start + BATCH_SIZE) for start in range(0, row_count, BATCH_SIZE))


def tune_quantile_tracking(static: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    """Track the absolute residual's quantile with the best of 20 step sizes, in hindsight."""
    prediction = static["prediction"].to_numpy()
    initial_threshold = (static["upper"] - static["lower"]).mean() / 2

    def track_quantile(step: float) -> np.ndarray:
        threshold, margins = initial_threshold, np.empty(len(y))
        for batch in slice_batches(len(y)):
            margins[batch] = max(threshold, 0)
            missed = np.abs(y[batch] - prediction[batch]) > threshold
            threshold += step * (missed - (1 - CONFIDENCE)).sum()
        return np.column_stack([prediction - margins, prediction + margins])

    runs = map(track_quantile, initial_threshold * 2.0 ** np.arange(-10, 0, 0.5))
    return min(runs, key=lambda intervals: interval_score(y, intervals, CONFIDENCE))


def fit_mapie(method: str, stream: StreamSplit) -> Any:
    """Fit 10 forests of 10 trees on one-day blocks, which matches jaxcp's total tree count."""
    from mapie.regression import TimeSeriesRegressor
    from mapie.subsample import BlockBootstrap

    blocks = BlockBootstrap(n_resamplings=10, length=BATCH_SIZE, random_state=0)
    baseline = TimeSeriesRegressor(
        make_forest(TREE_COUNT // 10), method=method, cv=blocks, random_state=0
    )
    return baseline.fit(stream.X_past, stream.y_past)


def run_mapie(baseline: Any, stream: StreamSplit, step: float | None) -> np.ndarray:
    """Run ACI with `step`, or EnbPI if it is None. Clipping to the target range favours MAPIE.

    MAPIE's `adapt_conformal_inference` predicts each row again separately, which is slow. This
    applies the same update rule to the issued intervals.
    """
    intervals, level = np.empty((len(stream.y), 2)), 1 - CONFIDENCE
    for batch in slice_batches(len(stream.y)):
        X, y = stream.X[batch], stream.y[batch]
        if step is not None:
            baseline.current_alpha = {round(1 - CONFIDENCE, 2): level}
        options = {"confidence_level": CONFIDENCE, "allow_infinite_bounds": True}
        lower, upper = baseline.predict(X, ensemble=True, **options)[1][:, :, 0].T
        intervals[batch] = np.column_stack([lower, upper])
        for missed in (y < lower) | (y > upper):
            level = np.clip(level + (step or 0) * (1 - CONFIDENCE - missed), 0, 1)
        baseline.update(X, y, ensemble=True)
    all_targets = np.concatenate([stream.y_past, stream.y])
    return np.sort(intervals.clip(all_targets.min(), all_targets.max()), axis=1)


def report_streams(directory: Path, names: list[str]) -> None:
    table_rows = []
    for name in names:
        stream = read_stream(directory, name)
        model = fit_regressor(stream.X_past, stream.y_past)
        result = backtest(model, stream.X, stream.y, CONFIDENCE, batch=BATCH_SIZE)
        runs = {
            "no updates": result.static.answers,
            "quantile tracking": tune_quantile_tracking(model.predict_table(stream.X), stream.y),
            "Online": result.online.answers,
        }
        table_rows += format_stream_rows(name, runs, stream.y)
    print(format_table([*STREAM_COLUMNS, "relative"], table_rows))


def report_baselines(directory: Path, names: list[str]) -> None:
    table_rows = []
    for name in names:
        stream = read_stream(directory, name)
        baseline = fit_mapie("aci", stream)
        runs = {
            f"MAPIE ACI {step}": run_mapie(copy.deepcopy(baseline), stream, step)
            for step in ACI_STEPS
        }
        runs["MAPIE EnbPI"] = run_mapie(fit_mapie("enbpi", stream), stream, None)
        table_rows += [table_row[:-1] for table_row in format_stream_rows(name, runs, stream.y)]
    print(format_table(STREAM_COLUMNS, table_rows))


def format_stream_rows(name: str, runs: dict[str, np.ndarray], y: np.ndarray) -> list[list[str]]:
    scores = {method: interval_score(y, run, CONFIDENCE) for method, run in runs.items()}
    periods = np.array_split(np.arange(len(y)), 12)
    return [
        [
            name,
            method,
            f"{coverage(y, run):.1%}",
            f"{min(coverage(y[rows], run[rows]) for rows in periods):.1%}",
            f"{scores[method]:.4g}",
            f"{scores[method] / scores.get('quantile tracking', np.nan):.2f}",
        ]
        for method, run in runs.items()
    ]


def report_shuffled_streams(directory: Path, names: list[str]) -> None:
    """Measure the cost of updates without drift, by shuffling the rows of each stream."""
    table_rows = []
    for name in names:
        stream = read_stream(directory, name)
        X, y = np.vstack([stream.X_past, stream.X]), np.append(stream.y_past, stream.y)
        past, test = np.array_split(np.random.default_rng(0).permutation(len(y)), 2)
        model = fit_regressor(X[past], y[past])
        summary = backtest(model, X[test], y[test], batch=BATCH_SIZE).summary()
        static, online = summary["interval score"]
        online_coverage = summary.at["online", "coverage"]
        table_rows.append([name, f"{online_coverage:.1%}", f"{online / static:.3f}"])
    header = "shuffled stream", "coverage", "score, relative to no updates"
    print(format_table(header, table_rows))


def report_false_alarms(*_: object) -> None:
    """Count false alarms of 50 default models, each on 20 exchangeable streams of 2,000 rows."""
    reports = []
    for seed in range(50):
        model = fit_regressor(*make_friedman_data(1000, seed=seed), tree_count=50)
        for stream in range(20):
            X, y = make_friedman_data(2000, seed=1000 + 20 * seed + stream)
            reports.append(
                [jaxcp.drift_test(model, X, targets, random_state=stream) for targets in (y, None)]
            )
    p_values = np.array([[report.p_value for report in pair] for pair in reports])
    table_rows = [[rate, *(p_values <= rate).sum(axis=0)] for rate in (0.01, 0.05, 0.2)]
    header = "nominal rate", "alarms of 1,000, with labels", "without labels"
    print(format_table(header, table_rows))


def report_detection_delays(*_: object) -> None:
    """Measure the detection delay of a one-sigma shift at level 0.01, on identical p-values."""
    from crepes import martingales

    baselines = {
        "SimpleJumper": martingales.SimpleJumper(),
        "SleeperStayer": martingales.SleeperStayer(),
        "SleeperDrifter": martingales.SleeperDrifter(),
    }
    table_rows, shifted_row_count = [], 1500
    for change_point, repeat_count in (0, 60), (1000, 40), (10_000, 20):
        delays: dict[str, list[int]] = {name: [] for name in ["jaxcp", *baselines]}
        for seed in range(repeat_count):
            generator = np.random.default_rng(seed)
            scores = generator.normal(size=change_point + shifted_row_count)
            scores[change_point:] += (-1) ** seed
            p_values = compute_sequential_p_values(generator.normal(size=1000), scores, generator)
            is_alarm = compute_log_capital(p_values, SIGNED_SCORE_BETS) >= np.log(100)
            alarm_indices = {
                name: baseline.apply(p_values, c=100) for name, baseline in baselines.items()
            }
            alarm_indices["jaxcp"] = np.append(is_alarm, True).argmax()
            for name, alarm_index in alarm_indices.items():
                if alarm_index >= change_point:
                    delays[name].append(alarm_index - change_point + 1)
        table_rows.append([change_point, *(f"{np.median(rows):.0f}" for rows in delays.values())])
    header = "rows before the shift", *(f"{name}, median rows" for name in delays)
    print(format_table(header, table_rows))


def make_shifted_data(
    row_count: int, mean_shift: np.ndarray, generator: np.random.Generator
) -> tuple:
    """Sample Gaussian features. The noise scale depends on the first one."""
    X = generator.normal(size=(row_count, len(mean_shift))) + mean_shift
    noise = np.exp(0.6 * X[:, 0]) * generator.normal(size=row_count)
    return X, 2 * X[:, 1] + np.sin(2 * X[:, 2]) + noise


def report_covariate_shift(*_: object) -> None:
    table_rows, mean_shift = [], np.array([0.8, 0.5, 0, 0, 0])
    for method, calibration in ("absolute", "oob"), ("absolute", "split"), ("adaptive", "oob"):
        coverages = []
        for seed in range(30):
            generator = np.random.default_rng(seed)
            past = make_shifted_data(2000, 0 * mean_shift, generator)
            model = fit_regressor(*past, tree_count=50, method=method, calibration=calibration)
            X, y = make_shifted_data(2000, mean_shift, generator)
            models = model, model.reweight(X, weights=compute_true_density_ratio), model.reweight(X)
            coverages.append(
                [coverage(y, variant.predict_interval(X, CONFIDENCE)) for variant in models]
            )
        errors = np.std(coverages, axis=0) / len(coverages) ** 0.5
        cells = [
            f"{mean:.1%} ± {100 * error:.1f}"
            for mean, error in zip(np.mean(coverages, 0), errors, strict=True)
        ]
        table_rows.append([method, calibration, *cells])
    header = "method", "calibration", "unweighted", "true weights", "estimated"
    print(format_table(header, table_rows))


def compute_true_density_ratio(X: np.ndarray) -> np.ndarray:
    return np.exp(0.8 * X[:, 0] + 0.5 * X[:, 1])


def report_speed(*_: object) -> None:
    """Time batches of one row. MAPIE uses the same prefitted forest, its fastest configuration."""
    from mapie.regression import TimeSeriesRegressor

    X, y = make_friedman_data(28_000)
    train, held_out, test = slice(2000), slice(2000, 4000), slice(4000, 4000 + TIMED_ROW_COUNT)
    forest = make_forest().fit(X[train], y[train])
    model = jaxcp.ConformalRegressor(FrozenEstimator(forest)).fit(X[train], y[train])
    times = []
    for _ in range(2):
        start = time.perf_counter()
        backtest(model, X[test], y[test])
        times.append(time.perf_counter() - start)

    baseline = TimeSeriesRegressor(forest, method="aci", cv="prefit").fit(X[held_out], y[held_out])
    start = time.perf_counter()
    for row in np.arange(4000, 4000 + BASELINE_ROW_COUNT)[:, None]:
        baseline.predict(X[row], confidence_level=CONFIDENCE, allow_infinite_bounds=True)
        baseline.adapt_conformal_inference(X[row], y[row], gamma=0.005)
    baseline_seconds = (time.perf_counter() - start) * TIMED_ROW_COUNT / BASELINE_ROW_COUNT

    table_rows = [
        [f"MAPIE ACI, from {BASELINE_ROW_COUNT} rows", format_number(baseline_seconds), "1"]
    ]
    for name, seconds in zip(("backtest, compiling", "backtest, warm"), times, strict=True):
        table_rows.append([name, format_number(seconds), format_number(baseline_seconds / seconds)])
    print(format_table([f"{TIMED_ROW_COUNT:,} rows", "seconds", "speed-up"], table_rows))

    memory_rows = []
    online = jaxcp.Online(model).update(X[held_out][:BATCH_SIZE], y[held_out][:BATCH_SIZE])
    tracemalloc.start()
    for batch_index, batch in enumerate(slice_batches(24_000)):
        online.update(X[4000:][batch], y[4000:][batch])
        if (batch_index + 1) % 250 == 0:
            gc.collect()
            memory_rows.append([f"{online.n_labels:,}", tracemalloc.get_traced_memory()[0] // 1024])
    tracemalloc.stop()
    print(format_table(["labels", "KiB allocated by Python since the first update"], memory_rows))
    print(describe_cpu(), describe_versions("jax", "mapie"), sep="; ")


PARTS = {
    "streams": report_streams,
    "peers": report_baselines,
    "calm": report_shuffled_streams,
    "alarms": report_false_alarms,
    "delays": report_detection_delays,
    "shift": report_covariate_shift,
    "speed": report_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="directory of the stream files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.only:
        PARTS[name](options.directory, options.streams)
        print()


if __name__ == "__main__":
    main()
