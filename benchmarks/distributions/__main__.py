"""Evaluate the default method: intervals against RFok and CLEAR, and distributions by CRPS.

python -m benchmarks.distributions PAPER_DIRECTORY CLEAR_DIRECTORY [--redo] [--write]

Results are cached in build/distributions, so an interrupted run resumes.
"""

import argparse
import functools
import math
import warnings
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import jaxcp
from benchmarks.distributions.baselines import BASELINES, QUANTILE_LEVELS, make_simulated_datasets
from benchmarks.paper.data import read_datasets
from benchmarks.paper.protocol import LEVELS, Dataset, Protocol, make_fold
from benchmarks.paper.tables import DATASET_HALVES
from benchmarks.timing import compute_geometric_mean, format_table, publish_results
from jaxcp import evaluation

ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
PAGE_PATH = ROOT / "docs" / "adaptive.md"
CACHE = joblib.Memory(ROOT / "build" / "distributions", verbose=0)

# Seeds 0 to 2 were used in development. Small data sets are noisy, so they use all other seeds.
CLEAR_SEEDS = {"concrete": range(3, 10), "energy_efficiency": range(3, 10)}
DEFAULT_SEEDS = range(3, 6)
LARGE_ROW_COUNT = 4000


class FoldOutputs(NamedTuple):
    """Each field has one entry per test row."""

    targets: np.ndarray
    prediction: np.ndarray
    intervals: np.ndarray
    quantiles: np.ndarray


def fit_and_predict(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, seed: int
) -> list[np.ndarray]:
    model = jaxcp.ConformalRegressor(n_jobs=1, random_state=seed).fit(X, y)
    with warnings.catch_warnings(action="error"):  # Fail on an unbounded interval.
        intervals = model.predict_interval(X_test, LEVELS).swapaxes(0, 1)
        return [model.predict(X_test), intervals, model.predict_quantiles(X_test, QUANTILE_LEVELS)]


@CACHE.cache
def predict_fold(dataset: Dataset, fold_index: int) -> list[np.ndarray]:
    fold, targets = make_fold(dataset, Protocol(), 0, fold_index)
    return [targets, *fit_and_predict(fold.X, fold.y, fold.X_test, fold.seed)]


@CACHE.cache
def compute_baseline_crps(baseline: str, dataset: Dataset, fold_index: int) -> float:
    fold, targets = make_fold(dataset, Protocol(), 0, fold_index)
    return evaluation.crps(targets, BASELINES[baseline](fold), QUANTILE_LEVELS)


@CACHE.cache
def compute_clear_score(path: Path, seed: int) -> float:
    rows = pd.read_csv(path).to_numpy(float)
    train, test = train_test_split(rows, test_size=0.2, random_state=777 + seed)
    intervals = fit_and_predict(train[:, :-1], train[:, -1], test[:, :-1], seed)[1]
    return float(evaluation.interval_score(test[:, -1], intervals[:, LEVELS.index(0.95)], 0.95))


def get_baseline_folds(dataset: Dataset) -> range:
    """CatBoost is slow, so the baselines predict about 600 rows, from at most four folds."""
    return range(min(math.ceil(6000 / len(dataset.y)), 4))


def average_baseline_crps(baseline: str, dataset: Dataset) -> float:
    indices = get_baseline_folds(dataset)
    return float(np.mean([compute_baseline_crps(baseline, dataset, index) for index in indices]))


def evaluate_dataset(dataset: Dataset, fold_count: int) -> dict:
    by_fold = [FoldOutputs(*predict_fold(dataset, fold_index)) for fold_index in range(fold_count)]
    pooled = FoldOutputs(*map(np.concatenate, zip(*by_fold, strict=True)))
    intervals, targets = pooled.intervals.swapaxes(0, 1), pooled.targets
    errors = 1 - evaluation.coverage(targets, intervals)
    worst_decile = evaluation.worst_coverage(
        targets, intervals[0], {"prediction": pooled.prediction}
    )
    common_folds = [by_fold[fold_index] for fold_index in get_baseline_folds(dataset)]
    jaxcp_crps = [
        evaluation.crps(fold.targets, fold.quantiles, QUANTILE_LEVELS) for fold in common_folds
    ]
    return {
        "dataset": dataset.name,
        "rows": len(dataset.y),
        **{f"error_{level}": error for level, error in zip(LEVELS, errors, strict=True)},
        "width": evaluation.mean_width(intervals[1]),
        "score": evaluation.interval_score(targets, intervals[1], LEVELS[1]),
        "worst_tenth": worst_decile.coverage,
        "crps": np.mean(jaxcp_crps),
        **{baseline: average_baseline_crps(baseline, dataset) for baseline in BASELINES},
    }


def format_interval_summary(results: pd.DataFrame) -> str:
    study = pd.read_csv(RESULTS_DIRECTORY / "paper.csv")
    study = study.query("setup == 'RFok' and confidence == 0.95")
    rfok = study.set_index("dataset").loc[results.index]
    widths, scores = results.width / rfok.mean_width, results.score / rfok.interval_score
    subsets = {"all 33 sets": results.index} | {
        f"the {len(names)} {half} sets": names for half, names in DATASET_HALVES.items()
    }
    rows = [
        [
            name,
            *(f"{results.loc[names, f'error_{level}'].mean():.2%}" for level in LEVELS),
            f"{compute_geometric_mean(widths[names]):.2f}",
            f"{compute_geometric_mean(scores[names]):.3f}",
            f"{scores[names].max():.2f} (`{scores[names].idxmax()}`)",
        ]
        for name, names in subsets.items()
    ]
    header = ["Data", *(f"Errors at {level:.0%}" for level in LEVELS)]
    header += ["Width / RFok", "Score / RFok", "Worst score / RFok"]
    limits = {c: 1 - c + 3 * np.sqrt(c * (1 - c) / results.rows) for c in LEVELS}
    failure_count = sum(int((results[f"error_{c}"] > limit).sum()) for c, limit in limits.items())
    worst_deciles = results.worst_tenth[results.rows > LARGE_ROW_COUNT]
    return (
        f"{format_table(header, rows)}\n\nOf the {3 * len(results)} pairs of a data set and a "
        f"confidence, {failure_count} have an error rate more than three binomial standard errors "
        f"above nominal. On the {len(worst_deciles)} sets of over {LARGE_ROW_COUNT:,} rows, the "
        "worst decile by prediction or by width has a coverage of "
        f"{worst_deciles.min():.1%} at 90% (`{worst_deciles.idxmin()}`)."
    )


def format_crps_summary(real: pd.DataFrame, simulated: pd.DataFrame) -> str:
    subsets = {"all 33 sets": real, "the 17 untouched sets": real.loc[DATASET_HALVES["untouched"]]}
    subsets |= {f"simulated, {name}": simulated.loc[[name]] for name in simulated.index}
    rows = []
    for name, subset in subsets.items():
        best = subset.crps / subset[list(BASELINES)].min(axis=1)
        ratios = [subset.crps / subset[baseline] for baseline in BASELINES] + [best]
        means = [f"{compute_geometric_mean(ratio):.2f}" for ratio in ratios]
        rows.append([name, *means, f"{(best <= 1).sum()} of {len(subset)}"])
    header = [
        "Data",
        *(f"CRPS / {baseline}" for baseline in BASELINES),
        "CRPS / best",
        "Best or equal on",
    ]
    return format_table(header, rows)


def format_clear_summary(directory: Path, parallel: joblib.Parallel) -> str:
    published = pd.read_csv(directory / "published.csv").set_index(["dataset", "seed"])
    names = published.index.unique("dataset")
    splits = [(name, seed) for name in names for seed in CLEAR_SEEDS.get(name, DEFAULT_SEEDS)]
    jobs = (
        joblib.delayed(compute_clear_score)(directory / f"{name}.csv.gz", seed)
        for name, seed in splits
    )
    published = published.loc[splits].assign(jaxcp=parallel(jobs))
    means = published.groupby("dataset")[["jaxcp", "interval_score_95"]].mean()
    ratios = (means.jaxcp / means.interval_score_95).sort_values()
    row = [f"{ratio:.2f}" for ratio in [*ratios, compute_geometric_mean(ratios)]]
    return format_table([*(f"`{name}`" for name in ratios.index), "Geometric mean"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paper", type=Path, help="directory of the paper's 33 data sets")
    parser.add_argument("clear", type=Path, help="directory of NAME.csv.gz and published.csv")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--redo", action="store_true", help="clear jaxcp's cached results first")
    parser.add_argument("--write", action="store_true", help=f"update {PAGE_PATH.name}")
    options = parser.parse_args()
    if options.redo:
        predict_fold.clear(warn=False)
        compute_clear_score.clear(warn=False)
    real = sorted(read_datasets(options.paper), key=lambda dataset: dataset.X.shape)
    plans = [(dataset, Protocol().folds) for dataset in real]
    plans += [(dataset, 1) for dataset in make_simulated_datasets()]
    publish = functools.partial(publish_results, write=options.write, path=PAGE_PATH)
    with joblib.Parallel(options.jobs, batch_size=1) as parallel:
        publish("clear", format_clear_summary(options.clear, parallel))
        results = pd.DataFrame(parallel(joblib.delayed(evaluate_dataset)(*plan) for plan in plans))
    results = results.set_index("dataset")
    real_results, simulated_results = results[: len(real)].sort_index(), results[len(real) :]
    if options.write:
        results.sort_index().to_csv(RESULTS_DIRECTORY / "distributions.csv", float_format="%.4g")
    publish("intervals", format_interval_summary(real_results))
    publish("crps", format_crps_summary(real_results, simulated_results))


if __name__ == "__main__":
    main()
