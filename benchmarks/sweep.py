"""Time every public call against its fastest baseline, varying one parameter at a time.

python -m benchmarks.sweep [--only TEXT ...] [--write]
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import cases
from benchmarks.boosted_cases import BoostedWorkload, make_booster_case, make_cv_plus_case
from benchmarks.timing import (
    compare_timings,
    describe_cpu,
    format_number,
    format_table,
    publish_results,
)

BASE_PARAMETERS = {"row_count": 3000, "feature_count": 12, "tree_count": 100}
BATCH_SIZE, WIDE_BATCH_SIZE = 5000, 10_000
BUDGET_SECONDS = 0.25  # Per library and table cell, summed over the rounds.


class Shape(NamedTuple):
    name: str
    overrides: dict[str, Any]
    """The `Workload` parameters that differ from `BASE_PARAMETERS`."""
    batch_size: int = BATCH_SIZE
    convert: Callable[[np.ndarray], Any] = np.asarray


class Call(NamedTuple):
    name: str
    make_case: Callable[[Any, Any], cases.BenchmarkCase]
    max_batch_size: int | None = None
    """Limits baselines that loop over rows or scale with training rows times test rows."""


class Sweep(NamedTuple):
    name: str
    """The name of its markers in docs/performance.md."""
    workload_class: type[cases.Workload]
    shapes: list[Shape]
    calls: list[Call]


BATCH_SHAPES = [
    Shape("base", {}),
    Shape("batch of 1", {}, 1),
    Shape("batch of 100", {}, 100),
    Shape("column-major float64", {}, convert=partial(np.asfortranarray, dtype=float)),
    Shape("data frame", {}, convert=pd.DataFrame),
]
FOREST_SWEEP = Sweep(
    "sweep",
    cases.Workload,
    [
        *BATCH_SHAPES,
        Shape("200 training rows", {"row_count": 200}),
        Shape(
            "50,000 training rows, 20 trees",
            {"row_count": 50_000, "feature_count": 5, "tree_count": 20},
        ),
        Shape("2 features", {"feature_count": 2}),
        Shape("100 features, 20 trees", {"feature_count": 100, "tree_count": 20}, WIDE_BATCH_SIZE),
        Shape(
            "1,000 features, 20 trees",
            {"feature_count": 1000, "tree_count": 20, "row_count": 1000},
            WIDE_BATCH_SIZE,
        ),
        Shape("1,000 trees, 500 rows", {"tree_count": 1000, "row_count": 500}, 2000),
        Shape("depth 4", {"max_depth": 4}),
        Shape("10% missing", {"missing_rate": 0.1}),
        Shape("26 classes", {"class_count": 26}),
        Shape("batch of 100,000, 20 trees", {"feature_count": 4, "tree_count": 20}, 100_000),
    ],
    [
        Call("forest", cases.make_forest_case),
        Call("neighbours", cases.make_neighbors_case),
        Call("prebuilt index", cases.make_prebuilt_index_case),
        Call("intervals", cases.make_interval_case),
        Call("`predictor_`", cases.make_predictor_case),
        Call("command line", cases.make_file_case),
        Call("quantiles", cases.make_quantile_forest_case, 1000),
        Call("jackknife+", cases.make_jackknife_plus_case, 1000),
        Call("standard errors", cases.make_standard_error_case, 4000),
        Call("`Online`", cases.make_online_case, 10),
        Call("sets", cases.make_prediction_set_case),
        Call("Venn-Abers", cases.make_venn_abers_case),
        Call("`decide`", cases.make_decision_case),
    ],
)
BOOSTER_SWEEP = Sweep(
    "boosted sweep",
    BoostedWorkload,
    [
        *BATCH_SHAPES,
        Shape("500 stumps", {"tree_count": 500, "max_depth": 1}),
        Shape("30 trees of depth 14", {"tree_count": 30, "max_depth": 14}),
        Shape("10 trees", {"tree_count": 10}),
        Shape(
            "200 features, 30 trees", {"feature_count": 200, "tree_count": 30, "row_count": 1000}
        ),
        Shape("30% missing", {"missing_rate": 0.3}),
        Shape("12 classes, 20 rounds", {"class_count": 12, "tree_count": 20}),
    ],
    [
        *(
            Call(name, partial(make_booster_case, name))
            for name in ("XGBoost", "LightGBM", "CatBoost")
        ),
        Call("default intervals", partial(make_cv_plus_case, "adaptive"), 1000),
        Call("CV+", partial(make_cv_plus_case, "jackknife+"), 1000),
    ],
)
MULTICLASS_CALLS = {"sets", "Venn-Abers", "`decide`", "XGBoost", "LightGBM", "CatBoost"}


def is_applicable(call: Call, workload: cases.Workload, shape: Shape) -> bool:
    if workload.class_count > 2:
        return call.name in MULTICLASS_CALLS
    if workload.missing_rate and call.name == "quantiles":
        return False  # quantile-forest rejects NaN
    return call.max_batch_size is None or (
        workload.row_count <= BASE_PARAMETERS["row_count"] and shape.batch_size <= WIDE_BATCH_SIZE
    )


def measure_speed_ups(
    sweep: Sweep, shape: Shape, workload: cases.Workload
) -> Iterator[float | None]:
    X = workload.make_data(shape.batch_size, 1)[0]
    for call in sweep.calls:
        if is_applicable(call, workload, shape):
            case = call.make_case(workload, shape.convert(X[: call.max_batch_size]))
            yield compare_timings(*case, BUDGET_SECONDS).speed_up
        else:
            yield None


def run_sweep(sweep: Sweep, shapes: list[Shape]) -> str:
    base_workload, table_rows, all_ratios = sweep.workload_class(**BASE_PARAMETERS), [], []
    for shape in shapes:
        parameters = BASE_PARAMETERS | shape.overrides
        workload = sweep.workload_class(**parameters) if shape.overrides else base_workload
        ratios = list(measure_speed_ups(sweep, shape, workload))
        table_rows.append(
            [shape.name, *(format_number(ratio) if ratio else "" for ratio in ratios)]
        )
        all_ratios += filter(None, ratios)
        print(*table_rows[-1], sep=" | ", flush=True)
    header = "Shape", *(call.name for call in sweep.calls)
    slower_count = sum(ratio < 1 for ratio in all_ratios)
    return (
        f"{format_table(header, table_rows)}\n\n"
        f"Geometric mean {format_number(statistics.geometric_mean(all_ratios))}x; "
        f"{slower_count} of {len(all_ratios)} cells are below 1. {describe_cpu()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="shapes whose name contains one of these")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for sweep in FOREST_SWEEP, BOOSTER_SWEEP:
        patterns = options.only or [""]
        shapes = [shape for shape in sweep.shapes if any(text in shape.name for text in patterns)]
        if shapes:
            publish_results(
                sweep.name, run_sweep(sweep, shapes), options.write and options.only is None
            )


if __name__ == "__main__":
    main()
