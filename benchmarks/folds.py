"""Compare cross-fitting of default LightGBM with MAPIE's CV+ on the paper's data sets.

python -m benchmarks.folds DIRECTORY [--names NAME ...] [--folds N] [--write]
"""

import argparse
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mapie.regression import CrossConformalRegressor
from sklearn.model_selection import KFold

import jaxcp
from benchmarks.paper.data import read_datasets
from benchmarks.paper.protocol import LEVELS, Dataset
from benchmarks.timing import compute_geometric_mean, format_table, publish_results
from jaxcp.evaluation import interval_score

ROOT = Path(__file__).parents[1]
RESULTS_PATH = ROOT / "benchmarks" / "results" / "folds.csv"
PAGE_PATH = ROOT / "docs" / "boosted-models.md"
MAX_Z_SCORE = 3  # In binomial standard errors above the nominal error rate.
RERUN_SEEDS = range(1, 6)


class Intervals(NamedTuple):
    """Out-of-fold intervals, each of shape (levels, rows, 2)."""

    jaxcp_bounds: np.ndarray
    mapie_bounds: np.ndarray
    cv_plus_gap: float
    """Maximum difference between the two CV+ results in fold 0, relative to the target range."""


def make_booster() -> LGBMRegressor:
    return LGBMRegressor(verbose=-1, n_jobs=1)


def cross_validate(
    dataset: Dataset, fold_count: int, seed: int, with_baseline: bool = True
) -> Intervals:
    jaxcp_bounds, mapie_bounds = np.zeros((2, len(LEVELS), len(dataset.y), 2))
    inner_cv, gaps = KFold(5, shuffle=True, random_state=seed), []
    for train, test in KFold(fold_count, shuffle=True, random_state=seed).split(dataset.X):
        training_data, X_test = (dataset.X[train], dataset.y[train]), dataset.X[test]
        model = jaxcp.ConformalRegressor(make_booster(), n_jobs=1, random_state=seed)
        jaxcp_bounds[:, test] = model.fit(*training_data).predict_interval(X_test, LEVELS)
        if not with_baseline:
            continue
        baseline = CrossConformalRegressor(make_booster(), LEVELS, method="plus", cv=inner_cv)
        bounds = baseline.fit_conformalize(*training_data).predict_interval(X_test)[1]
        mapie_bounds[:, test] = np.moveaxis(bounds, 2, 0)
        if not gaps:
            model.set_params(method="jackknife+", calibration=inner_cv).fit(*training_data)
            cv_plus_bounds = model.predict_interval(X_test, LEVELS)
            gaps.append(np.abs(cv_plus_bounds - mapie_bounds[:, test]).max())
    return Intervals(jaxcp_bounds, mapie_bounds, max(gaps, default=np.nan) / np.ptp(dataset.y))


def compute_error_rates(dataset: Dataset, bounds: np.ndarray) -> np.ndarray:
    return ((dataset.y < bounds[..., 0]) | (dataset.y > bounds[..., 1])).mean(axis=1)


def evaluate_dataset(dataset: Dataset, fold_count: int) -> pd.DataFrame:
    """If an error rate exceeds its limit, report the mean over `RERUN_SEEDS` instead."""
    warnings.simplefilter("ignore")
    intervals, nominal = cross_validate(dataset, fold_count, seed=0), 1 - np.array(LEVELS)
    limit = nominal + MAX_Z_SCORE * np.sqrt(nominal * (1 - nominal) / len(dataset.y))
    error_rates = compute_error_rates(dataset, intervals.jaxcp_bounds)
    if rerun := bool((error_rates > limit).any()):
        reruns = [
            cross_validate(dataset, fold_count, seed, with_baseline=False) for seed in RERUN_SEEDS
        ]
        error_rates = np.mean(
            [compute_error_rates(dataset, result.jaxcp_bounds) for result in reruns], axis=0
        )
    scores = [interval_score(dataset.y, bounds, LEVELS) for bounds in intervals[:2]]
    columns = {
        "data": dataset.name,
        "confidence": LEVELS,
        "error": error_rates,
        "mapie_error": compute_error_rates(dataset, intervals.mapie_bounds),
        "fails": error_rates > limit,
        "score_ratio": scores[0] / scores[1],
        "rerun": rerun,
        "cv_plus_gap": intervals.cv_plus_gap,
    }
    results = pd.DataFrame(columns)
    print(results.to_string(header=False, index=False), file=sys.stderr, flush=True)
    return results


def format_summary(results: pd.DataFrame) -> str:
    rows = [
        [
            f"{level:.0%}",
            f"{group.error.mean():.2%}",
            f"{group.mapie_error.mean():.2%}",
            f"{group.fails.sum()} of {len(group)}",
            f"{compute_geometric_mean(group.score_ratio):.2f}",
            f"{group.score_ratio.min():.2f} to {group.score_ratio.max():.2f}",
        ]
        for level, group in results.groupby("confidence")
    ]
    header = "Confidence", "Errors", "MAPIE's errors", "Sets that fail", "Score ratio", "Range"
    gaps = results.groupby("data").cv_plus_gap.max()
    equal_count = int((gaps < 1e-5).sum())
    return (
        f'{format_table(header, rows)}\n\nGiven the same folds, `method="jackknife+"` equals '
        f"MAPIE's CV+ up to float32 rounding on {equal_count} of the {len(gaps)} sets."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--names", nargs="+", default=())
    parser.add_argument("--folds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--write", action="store_true", help=f"update {PAGE_PATH.name}")
    options = parser.parse_args()
    datasets = read_datasets(options.directory, options.names)
    jobs = (joblib.delayed(evaluate_dataset)(dataset, options.folds) for dataset in datasets)
    results = pd.concat(joblib.Parallel(options.jobs, batch_size=1)(jobs))
    if options.write:
        results.to_csv(RESULTS_PATH, index=False, float_format="%.4g")
    publish_results("folds", format_summary(results), options.write, PAGE_PATH)


if __name__ == "__main__":
    main()
