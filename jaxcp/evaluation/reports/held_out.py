"""Evaluates a fitted model on held-out rows."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np
import pandas as pd

from jaxcp.conformal.ranks import parse_level
from jaxcp.data.arrays import Vector, validate_vector
from jaxcp.data.frames import Table, convert_to_pandas, is_frame, to_table
from jaxcp.data.labels import encode_class_labels
from jaxcp.estimators.multioutput import check_single_target
from jaxcp.estimators.stream_checks import check_conformal, check_targets
from jaxcp.estimators.training_overlap import includes_training_rows
from jaxcp.evaluation.metrics import unwrap_estimator
from jaxcp.evaluation.reports.diagnostics import Diagnostics
from jaxcp.evaluation.reports.hints import Hints, format_python_option
from jaxcp.evaluation.reports.page import import_figure_class
from jaxcp.evaluation.reports.results import EvaluationResult, list_levels, predict_outputs
from jaxcp.evaluation.reports.sections import write_evaluation_page
from jaxcp.runtime.atomic_write import check_writable
from jaxcp.runtime.threads import limit_threads
from jaxcp.training.datasets import LabeledDataset, RowMetadata, encode_groups

REPORTED_PARAMETERS = "method", "bins", "categories", "limits", "class_conditional"


def write_report(
    model: Any,
    X: Table,
    y: Vector,
    path: str | os.PathLike,
    *,
    confidence: float = 0.9,
    categories: Vector | None = None,
) -> None:
    """Write the HTML report of `jaxcp evaluate` for a fitted model. It requires matplotlib.

    Args:
        model: a fitted or loaded `ConformalRegressor` of one target or `ConformalClassifier`, or a
            pipeline or a fitted search that ends in one.
        X: rows that were used for neither training nor calibration.
        y: their targets. A class that the model does not have is never covered.
        path: the file to write or replace.
        confidence: the level of the intervals or sets that the report examines.
        categories: each row's label, if the model was calibrated per category.

    Raises:
        ValueError: `X` includes training rows, or the model has several targets.

    Example:
        `write_report(model, X_test, y_test, "report.html", confidence=0.95)`
    """
    import_figure_class()
    check_writable(path)
    estimator, inputs = unwrap_estimator(model, X)
    results = evaluate_model(estimator, inputs, y, confidence, categories=categories)
    if inputs is not X:  # Subgroups are more readable in the columns before the pipeline's steps.
        results = dataclasses.replace(results, X=_convert_to_frame(to_table(X), []))
    diagnostics = Diagnostics(results, Hints(format_python_option, requires_refit=True))
    settings = {"target": getattr(y, "name", None) or "y", "confidence": confidence}
    write_evaluation_page(path, diagnostics, settings | get_model_settings(estimator))


def evaluate_model(
    model: Any,
    X: Table,
    y: Vector,
    confidence: float,
    *,
    categories: Vector | None = None,
    groups: Vector | None = None,
) -> EvaluationResult:
    check_single_target(model, "The report")
    check_conformal(model)
    confidence = float(parse_level(confidence, "confidence"))
    categories, columns = model._resolve_categories(X, categories), model.input_encoder_.columns
    X = columns.select(X, type(model).__name__)
    if not (row_count := X.shape[0]):
        raise ValueError("X is empty. Pass held-out rows to evaluate on.")
    y = check_targets(model, y, row_count)
    # The warning about duplicate rows concerns fitting, and prediction reports unseen labels.
    with limit_threads(model.n_jobs), warnings.catch_warnings(action="ignore"):
        dataset = LabeledDataset.from_arrays(X, y, RowMetadata(), model._compute_strata(y))
        has_overlap = includes_training_rows(model, dataset, model.input_encoder_.encode_dataset(X))
    if has_overlap:
        raise ValueError(
            "The data include rows that the model was trained on, whose errors are too small. "
            "Pass only held-out rows."
        )
    classes = None
    if hasattr(model, "classes_"):
        y, classes = _align_labels(y, model.classes_)
    levels = list_levels(confidence)
    outputs = predict_outputs(model, X, levels, categories, classes)
    if categories is not None:
        name = "category" if model.categories is None else _format_name(model.categories)
        categories = pd.Series(validate_vector(categories, row_count, "categories"), name=name)
    return EvaluationResult(
        confidence=confidence,
        levels=levels,
        X=_convert_to_frame(X, columns.names),
        y=y,
        groups=np.arange(row_count) if groups is None else encode_groups(groups, row_count),
        classes=classes,
        categories=categories,
        has_limits=getattr(model, "limits", None) is not None,
        **outputs._asdict(),
    )


def get_model_settings(model: Any) -> dict[str, object]:
    return {name: getattr(model, name, None) for name in REPORTED_PARAMETERS}


def _align_labels(y: np.ndarray, model_classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `y`, and the classes of the model and of `y` together."""
    indices = encode_class_labels(y, len(y), model_classes)
    if (indices >= 0).all():  # A table file gives floats for integer and boolean classes.
        y = model_classes[indices]
    return y, np.union1d(model_classes, y)


def _convert_to_frame(X: Table, names: list) -> pd.DataFrame:
    """Sparse matrices and documents have no columns to form subgroups from."""
    if is_frame(X):
        return convert_to_pandas(X).rename(columns=_format_name)
    if isinstance(X, np.ndarray) and X.ndim == 2:
        return pd.DataFrame(X, columns=names or None).infer_objects().rename(columns=_format_name)
    return pd.DataFrame()


def _format_name(name: object) -> str:
    return name if isinstance(name, str) else f"column {name}"
