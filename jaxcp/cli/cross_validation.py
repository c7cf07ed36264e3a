"""Cross-validation with random or time-ordered folds."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold
from tqdm import tqdm

from jaxcp.cli.training import ModelOptions
from jaxcp.data.columns import UnseenLabelWarning
from jaxcp.evaluation.reports.results import EvaluationResult, list_levels, predict_outputs
from jaxcp.tables.training_table import TrainingTable


class FoldIndices(NamedTuple):
    training: np.ndarray
    testing: np.ndarray


def cross_validate(
    table: TrainingTable, options: ModelOptions, confidence: float, fold_count: int
) -> EvaluationResult:
    """If the table has times, each fold is a period, and the first period is never tested."""
    row_count, levels, times = len(table.y), list_levels(confidence), table.times
    groups = pd.factorize(table.metadata.get("groups", np.arange(row_count)))[0]
    if times is None:
        folds = _split_randomly(groups, fold_count, options.seed)
    else:
        folds = split_by_time(times, fold_count)
    classes, outputs = np.unique(table.y) if table.is_classification else None, []
    for train, test in tqdm(folds, unit="fold", leave=False, disable=None):
        model, test_table = options.fit_model(table.take_rows(train)), table.take_rows(test)
        X, categories = test_table.X, test_table.metadata.get("categories")
        # A test fold is expected to have labels that its training folds lack.
        with warnings.catch_warnings(action="ignore", category=UnseenLabelWarning):
            outputs.append(predict_outputs(model, X, levels, categories, classes))
    rows = np.concatenate([test for _, test in folds])
    tested = table.take_rows(rows)
    predictions, regions, probabilities = zip(*outputs, strict=True)
    categories = tested.metadata.get("categories")
    return EvaluationResult(
        confidence=confidence,
        levels=levels,
        X=tested.X,
        y=tested.y,
        groups=groups[rows],
        predictions=np.concatenate(predictions),
        regions=np.concatenate(regions, axis=1),
        classes=classes,
        probabilities=None if classes is None else np.concatenate(probabilities),
        categories=None if categories is None else pd.Series(categories, name=table.roles.category),
        times=tested.times,
        has_limits=options.limits is not None,
        is_cross_validated=True,
    )


def split_by_time(times: pd.Index, fold_count: int) -> list[FoldIndices]:
    """Split into `fold_count + 1` periods. Each fold tests one period and trains on earlier ones.

    Rows with equal times stay in one period, and all indices are in time order.
    """
    order = times.argsort(kind="stable")
    starts = np.unique(times[order].searchsorted(times[order]))
    if len(starts) <= fold_count:
        raise ValueError(
            f"The rows have {len(starts)} distinct time(s), but {fold_count} folds need "
            f"{fold_count + 1}. Lower --folds, or pass another column as --time."
        )
    # Cut at the first new time after each evenly spaced row, but leave no period empty.
    steps = np.arange(1, fold_count + 1)
    even_cuts = starts.searchsorted(steps * len(times) // (fold_count + 1))
    offsets = np.maximum.accumulate((even_cuts - steps).clip(0, len(starts) - fold_count - 1))
    cuts = [*starts[offsets + steps], len(times)]
    return [FoldIndices(order[:start], order[start:end]) for start, end in itertools.pairwise(cuts)]


def _split_randomly(groups: np.ndarray, fold_count: int, seed: int) -> list[FoldIndices]:
    """All rows of a group are in the same fold."""
    if groups.max() + 1 < fold_count:
        raise ValueError(f"There are fewer rows or groups than {fold_count} folds. Lower --folds.")
    splitter = GroupKFold(fold_count, shuffle=True, random_state=seed)
    return [FoldIndices(*split) for split in splitter.split(groups, groups=groups)]
