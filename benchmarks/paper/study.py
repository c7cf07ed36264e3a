"""Run setups over folds in parallel, skipping results that are already in the journal."""

from collections.abc import Iterable, Sequence

import joblib
import numpy as np
from tqdm import tqdm

from benchmarks.paper.journal import Journal
from benchmarks.paper.protocol import Dataset, Protocol, Setup, SetupOutput, make_fold
from jaxcp import evaluation
from jaxcp.runtime.threads import limit_threads


def run_study(
    journal: Journal,
    datasets: Sequence[Dataset],
    setups: dict[str, Setup],
    repeats: Iterable[int] = range(1),
    max_fold_count: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> None:
    """Add the missing results to the journal. Each repeat is finished before the next begins."""
    protocol = journal.protocol
    existing = journal.read_records(datasets)
    finished_keys = set(existing.set_index(["dataset", "repeat", "fold", "setup"]).index)

    def find_missing(dataset: Dataset, repeat: int, fold: int) -> dict[str, Setup]:
        key = dataset.name, repeat, fold
        return {name: setup for name, setup in setups.items() if (*key, name) not in finished_keys}

    tasks = [
        (dataset, repeat, fold, missing)
        for repeat in repeats
        # Consecutive data sets of the same shape reuse compiled programs.
        for dataset in sorted(datasets, key=lambda dataset: dataset.X.shape)
        for fold in range(protocol.folds)[:max_fold_count]
        if (missing := find_missing(dataset, repeat, fold))
    ]
    by_name = {dataset.name: dataset for dataset in datasets}
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        results = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)(
            joblib.delayed(run_fold)(protocol, *task) for task in tasks
        )
        for records in tqdm(
            results, total=len(tasks), unit="fold", disable=not (progress and tasks)
        ):
            journal.add_records(by_name[records[0]["dataset"]], records)


def run_fold(
    protocol: Protocol, dataset: Dataset, repeat: int, fold_index: int, setups: dict[str, Setup]
) -> list[dict]:
    """Return one record per setup and confidence."""
    fold, targets = make_fold(dataset, protocol, repeat, fold_index)
    records = []
    for name, setup in setups.items():
        key = {"dataset": dataset.name, "repeat": repeat, "fold": fold_index, "setup": name}
        try:
            with limit_threads(1):
                records += [key | metrics for metrics in compute_metrics(setup(fold), targets)]
        except Exception as error:
            error.add_note(f"Raised while running {key}.")
            raise
    return records


def compute_metrics(output: SetupOutput, targets: np.ndarray) -> list[dict]:
    errors = np.abs(targets - np.reshape(output.prediction, targets.shape))
    return [
        {
            "confidence": level,
            "rows": len(targets),
            "error_rate": float(1 - evaluation.coverage(targets, intervals)),
            "mean_width": float(evaluation.mean_width(intervals)),
            "interval_score": float(evaluation.interval_score(targets, intervals, level)),
            "squared_error": float(np.square(errors).mean()),
            "correlation": _compute_correlation(intervals[:, 1] - intervals[:, 0], errors),
        }
        for level, intervals in zip(output.levels, output.intervals, strict=True)
    ]


def _compute_correlation(widths: np.ndarray, errors: np.ndarray) -> float | None:
    """Width is proportional to sigma within a fold. Return None if either input is constant."""
    if not np.isfinite(widths).all() or np.ptp(widths) <= 1e-3 * widths.max() or not np.ptp(errors):
        return None
    return float(np.corrcoef(widths, errors)[0, 1])
