"""Metrics of a classifier's prediction sets and probabilities on held-out labels.

`sets` is the result of `predict_set`, and `probabilities` has shape (rows, classes). `classes`
labels their columns, like the model's `classes_`. A label that is not in `classes` is never covered
and never predicted.
"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from jaxcp.data.arrays import Vector, validate_vector
from jaxcp.data.labels import encode_class_labels, find_class_indices
from jaxcp.evaluation.metrics import PerLevel, check_integer


def set_coverage(y: Vector, sets: ArrayLike, classes: Vector) -> PerLevel:
    """The fraction of rows whose set contains the true class: one number, or one per level.

    Example:
        >>> print(set_coverage(["a", "b"], [[True, False], [True, False]], classes=["a", "b"]))
        0.5
    """
    return _is_covered(y, _validate_sets(sets), classes).mean(axis=-1)


def mean_set_size(sets: ArrayLike) -> PerLevel:
    """The mean number of classes in a set: one number, or one for each level.

    Example:
        >>> print(mean_set_size([[True, True], [True, False]]))
        1.5
    """
    return _validate_sets(sets).sum(axis=-1).mean(axis=-1)


def coverage_by_class(y: Vector, sets: ArrayLike, classes: Vector) -> pd.DataFrame:
    """`rows`, `coverage` and `mean_size` for each true class."""
    return _group_coverage("class", y, sets, classes)


def coverage_by_set_size(y: Vector, sets: ArrayLike, classes: Vector) -> pd.DataFrame:
    """`rows` and `coverage` for each set size. At size 1, the coverage is the accuracy."""
    return _group_coverage("size", y, sets, classes).drop(columns="mean_size")


def reliability(
    y: Vector, probabilities: ArrayLike, classes: Vector, *, label: Any = None, bins: int = 10
) -> pd.DataFrame:
    """The observed frequency of an event against its predicted probability.

    Args:
        y: the true label of each row.
        probabilities: shape (rows, classes).
        classes: the label of each column.
        label: the event is that a row has this class. With None, it is that a row's most probable
            class is its true class.
        bins: the number of equal-width probability bins. Empty bins are omitted.

    Returns:
        For each bin, its `rows`, their mean `predicted` probability, and the `observed` fraction.
    """
    check_integer("bins", bins)
    values = np.asarray(probabilities, float)
    if values.ndim != 2 or not values.size or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"probabilities has shape {values.shape} or values outside 0 to 1. Pass probabilities "
            "for at least one row, with shape (rows, classes)."
        )
    one_hot = _encode_one_hot(y, classes, values.shape)
    classes = np.asarray(classes)
    columns = values.argmax(axis=1) if label is None else find_class_indices([label], classes)
    event = np.arange(len(values)), columns
    rows = pd.DataFrame({"predicted": values[event], "observed": one_hot[event]})
    rows["bin"] = np.minimum(values[event] * bins, bins - 1).astype(int)
    return rows.groupby("bin").agg(
        rows=("observed", "size"), predicted=("predicted", "mean"), observed=("observed", "mean")
    )


def calibration_error(
    y: Vector, probabilities: ArrayLike, classes: Vector, *, label: Any = None, bins: int = 10
) -> float:
    """The expected calibration error: the row-weighted mean absolute gap in `reliability`.

    Sampling noise biases it upwards, especially with few rows and many bins.

    Example:
        >>> calibration_error([0, 1], [[0.75, 0.25], [0.75, 0.25]], classes=[0, 1])
        0.25
    """
    table = reliability(y, probabilities, classes, label=label, bins=bins)
    return float(np.average(abs(table["observed"] - table["predicted"]), weights=table["rows"]))


def _group_coverage(key: str, y: Vector, sets: ArrayLike, classes: Vector) -> pd.DataFrame:
    membership = _validate_sets(sets)
    if membership.ndim == 3:
        raise ValueError("sets holds several levels. Pass one of them, with shape (rows, classes).")
    is_covered = _is_covered(y, membership, classes)
    rows = pd.DataFrame({"covered": is_covered, "size": membership.sum(axis=1)})
    rows["class"] = validate_vector(y, len(rows), "y")
    return rows.groupby(key).agg(
        rows=("covered", "size"), coverage=("covered", "mean"), mean_size=("size", "mean")
    )


def _is_covered(y: Vector, sets: np.ndarray, classes: Vector) -> Bool[np.ndarray, "*levels rows"]:
    return (sets & _encode_one_hot(y, classes, sets.shape[-2:])).any(axis=-1)


def _encode_one_hot(
    y: Vector, classes: Vector, shape: tuple[int, ...]
) -> Bool[np.ndarray, "rows classes"]:
    row_count, class_count = shape
    if np.shape(classes) != (class_count,):
        raise ValueError(
            f"classes has shape {np.shape(classes)}, but there are {class_count} columns. "
            "Pass the model's classes_."
        )
    return encode_class_labels(y, row_count, np.asarray(classes))[:, None] == np.arange(class_count)


def _validate_sets(sets: ArrayLike) -> Bool[np.ndarray, "*levels rows classes"]:
    membership = np.asarray(sets)
    if membership.ndim not in (2, 3) or membership.dtype != bool or not membership.size:
        raise ValueError(
            f"sets has shape {membership.shape} and type {membership.dtype}. Pass booleans for "
            "at least one row, with shape (rows, classes) or (levels, rows, classes)."
        )
    return membership
