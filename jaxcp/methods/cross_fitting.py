"""Cross-fitting, which out-of-bag validity requires: no row is scored by a model fitted on it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxcp.data.arrays import RowMask
from jaxcp.runtime.threads import get_thread_count, run_parallel

Fitted = TypeVar("Fitted")
Masks: TypeAlias = Bool[np.ndarray, "models rows"]
Folds: TypeAlias = Int[np.ndarray, " rows"]
"""Each row's fold index."""
FitIndices: TypeAlias = Int[np.ndarray, " fit_rows"]
"""The rows that may be fitted on, in random order."""
RowIndices: TypeAlias = Int[np.ndarray, " selected"]


class CrossFitResult(NamedTuple):
    model: Any
    """The model fitted on all folds, for new rows."""
    held_out: Shaped[np.ndarray, "rows *outputs"]
    """Each row's output from the model fitted without its fold."""
    get_model: Callable[[RowMask], Any]
    """Returns the model for a row mask, and fits it only if it is not cached."""
    predict: Callable[[Any, RowIndices], np.ndarray]
    """Returns a model's outputs for the provided row indices."""


def cross_fit(
    folds: Folds,
    fold_count: int,
    fit: Callable[[Masks], Sequence[Fitted]],
    predict: Callable[[Fitted, RowIndices], np.ndarray],
) -> CrossFitResult:
    """Fit one model without each fold, and a final model on all rows.

    Args:
        folds: indices below `fold_count`.
        fold_count: the number of folds. Some may be empty.
        fit: returns a model for each mask, reading only the targets in that mask. It receives
            all masks at once, so that it can train them in one program.
        predict: returns a model's outputs for the provided row indices.
    """
    masks = folds[None] != np.arange(fold_count + 1)[:, None]
    *fold_models, model = models = fit(masks)
    cache = {mask.tobytes(): fitted for mask, fitted in zip(masks, models, strict=True)}

    def get_model(mask: RowMask) -> Fitted:
        key = mask.tobytes()
        if key not in cache:
            cache[key] = fit(mask[None])[0]
        return cache[key]

    fold_indices = [np.flatnonzero(~mask) for mask in masks[:-1]]
    pairs = zip(fold_models, fold_indices, strict=True)
    by_fold = np.concatenate(
        [predict(fitted, indices) for fitted, indices in pairs if len(indices)]
    )
    held_out = np.empty_like(by_fold)
    held_out[np.concatenate(fold_indices)] = by_fold
    return CrossFitResult(model, held_out, get_model, predict)


def map_parallel(fit: Callable[[RowMask], Fitted]) -> Callable[[Masks], list[Fitted]]:
    """Adapt a function that fits one model to `cross_fit`, running the fits in threads."""

    def fit_all(masks: Masks) -> list[Fitted]:
        models: list[Any] = [None] * len(masks)

        def fit_model(index: int) -> None:
            models[index] = fit(masks[index])

        run_parallel(fit_model, range(len(masks)), get_thread_count())
        return models

    return fit_all
