"""Run the coverage audit, and exit with status 1 if any cell is below nominal.

python -m benchmarks.coverage [--problems NAME ...] [--methods NAME ...] [--calibration KIND]
                              [--draws N] [--write]
"""

import argparse
import itertools
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

from benchmarks.coverage import problems
from benchmarks.coverage.simulation import (
    LEVELS,
    PREFIT_CALIBRATIONS,
    UNSUPPORTED_METHODS,
    Setting,
    compute_undercoverage_z_scores,
    simulate_coverage,
)
from benchmarks.timing import format_table, publish_results

ROOT = Path(__file__).parents[2]
RESULTS_PATH = ROOT / "benchmarks" / "results" / "coverage.csv"
PAGE_PATH = ROOT / "docs" / "coverage.md"
MAX_Z_SCORE = 3  # In standard errors across trials.

PROBLEMS = problems.REGRESSION_PROBLEMS + problems.CLASSIFICATION_PROBLEMS
# Every problem runs at both (row count, tree count) sizes, and cross-fitted at the larger one.
# The expensive edge cases run only on the problems that are most sensitive to them.
SIZES = [(30, 20), (120, 40)]
EDGE_CASES = [
    Setting(problems.mistyped_target, 60, 500, "oob"),
    Setting(problems.mistyped_target, 3000, 20, "oob"),
    Setting(problems.mistyped_target, 3000, 20, "split"),
    Setting(problems.rare_class, 3000, 20, "oob"),
    *(
        Setting(problems.rare_labels, *SIZES[-1], kind)
        for kind in ("oob", "split", *PREFIT_CALIBRATIONS)
    ),
    *(
        Setting(problem, *SIZES[-1], kind)
        for problem in (problems.missing_only_later, problems.classes_missing_only_later)
        for kind in ("oob", "split", "cross", "frozen")
    ),
]


def select_settings(names: list[str] | None, calibration: str | None = None) -> list[Setting]:
    combinations = itertools.product(PROBLEMS, SIZES, ("oob", "split"))
    grid = [Setting(problem, *size, calibration) for problem, size, calibration in combinations]
    grid += [Setting(problem, *SIZES[-1], "cross") for problem in PROBLEMS]
    return [
        setting
        for setting in grid + EDGE_CASES
        if (not names or setting.problem.__name__ in names)
        and calibration in (None, setting.calibration)
    ]


def audit_setting(setting: Setting, methods: list[str], trial_count: int) -> list[dict]:
    """Evaluate `methods`. One that undercovers is rerun with twice as many new seeds."""
    initial_outcomes, cells = simulate_coverage(setting, methods, range(trial_count)), []
    for method_index, method in enumerate(methods):
        coverage, unbounded = (array[:, method_index] for array in initial_outcomes)
        rerun = bool((compute_undercoverage_z_scores(coverage) > MAX_Z_SCORE).any())
        if rerun:
            outcomes = simulate_coverage(setting, [method], range(trial_count, 3 * trial_count))
            coverage, unbounded = (array[:, 0] for array in outcomes)
        key = setting._asdict() | {"problem": setting.problem.__name__, "method": method}
        columns = {
            "confidence": LEVELS,
            "coverage": coverage.mean(axis=0),
            "unbounded": unbounded.mean(axis=0),
            "below": compute_undercoverage_z_scores(coverage).clip(-99, 99),
            "rerun": rerun,
        }
        cells += pd.DataFrame(key | columns).to_dict("records")
    worst_cell = pd.DataFrame(cells).nlargest(1, "below")
    print(worst_cell.to_string(header=False, index=False), file=sys.stderr, flush=True)
    return cells


def format_summary(cells: pd.DataFrame) -> str:
    """Mostly unbounded cells are excluded from the ranges, since they trivially overcover."""
    bounded = cells[cells["unbounded"] < 0.5].assign(
        points=lambda frame: 100 * (frame["coverage"] - frame["confidence"])
    )

    def format_ranges(by: list[str]) -> str:
        rows = []
        for key, group in bounded.groupby(by, sort=False):
            spans = group.groupby("confidence")["points"].agg(["min", "max"]).reindex(LEVELS)
            texts = [
                "" if np.isnan(low) else f"{low:+.1f} to {high:+.1f}"
                for low, high in spans.to_numpy()
            ]
            rows.append([*(name.replace("_", " ") for name in key), *texts])
        return format_table(
            [*map(str.capitalize, by), *(f"At {level:.0%}" for level in LEVELS)], rows
        )

    rerun_count = cells["rerun"].sum() // len(LEVELS)
    headline = (
        f"Of {len(cells):,} cells, {(cells['below'] > MAX_Z_SCORE).sum()} are below nominal. "
        f"{rerun_count} of the {len(cells) // len(LEVELS)} setups needed a rerun."
    )
    return "\n\n".join(
        [headline, format_ranges(["method", "calibration"]), format_ranges(["problem"])]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", help="names in benchmarks/coverage/problems.py")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--calibration", choices=list(UNSUPPORTED_METHODS))
    parser.add_argument("--draws", type=int, default=200, help="trials per setting")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument(
        "--write", action="store_true", help=f"update {RESULTS_PATH.name} and {PAGE_PATH.name}"
    )
    options = parser.parse_args()
    settings = select_settings(options.problems, options.calibration)
    jobs = [
        joblib.delayed(audit_setting)(setting, methods, options.draws)
        for setting in settings
        if (
            methods := [
                name for name in setting.list_methods() if name in (options.methods or [name])
            ]
        )
    ]
    results = joblib.Parallel(options.jobs, batch_size=1)(jobs)
    cells = pd.DataFrame([cell for result in results for cell in result]).round(4)
    if options.write:  # The settings that did not run retain their previous results.
        cells = pd.concat([pd.read_csv(RESULTS_PATH), cells])
        cells = cells.drop_duplicates([*Setting._fields, "method", "confidence"], keep="last")
        cells.to_csv(RESULTS_PATH, index=False)
    publish_results("coverage", format_summary(cells), options.write, PAGE_PATH)
    sys.exit(int((cells["below"] > MAX_Z_SCORE).any()))


if __name__ == "__main__":
    main()
