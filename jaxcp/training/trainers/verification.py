"""Compares the converted model's predictions with those of the user's estimator, on raw rows."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int

from jaxcp.data import frames
from jaxcp.data.frames import Series, Table, convert_to_pandas, is_frame, take_rows
from jaxcp.models.base import Model
from jaxcp.models.ensembles import QuantileEnsemble
from jaxcp.models.external import ExternalModel
from jaxcp.training.wrappers.input_encoder import InputEncoder

SAMPLE_ROW_COUNT = 128
MAX_SAMPLE_VALUE_COUNT = 2**21  # Fewer rows are sampled if they are very wide.
MAX_LABEL_COUNT = 2**14  # A column with more holds identifiers or free text.
RELATIVE_TOLERANCE = 1e-3  # of the predictions' deviation from their median


def find_mismatch(
    encoder: InputEncoder, model: Model, predict: Callable[[Table], np.ndarray], X: Table
) -> str | None:
    """Describe how `model` differs from `predict` on rows of `X`, or return None if they agree."""
    with warnings.catch_warnings(action="ignore"):
        for rows in _generate_test_rows(X, encoder):
            try:
                expected = predict(rows)
            except Exception:  # jaxcp accepts more input types than the library does.
                continue
            try:
                actual = _predict_on_host(encoder, model, rows)
            except Exception as error:
                return f"raises {type(error).__name__} ({error})"
            if error_count := _count_mismatches(actual, expected, model):
                return f"differs from its own prediction on {error_count} of {len(actual)} rows"
    return None


def _generate_test_rows(X: Table, encoder: InputEncoder) -> Iterator[Table]:
    yield (rows := select_test_rows(X, encoder))
    if is_frame(X) and not encoder.transformers:
        yield from _generate_absent_labels(rows)


def select_test_rows(X: Table, encoder: InputEncoder) -> Table:
    """Return a sample of `X` that includes every label and each column's extremes."""
    row_count = np.clip(MAX_SAMPLE_VALUE_COUNT // encoder.feature_count, 4, SAMPLE_ROW_COUNT)
    indices = [np.linspace(0, X.shape[0] - 1, row_count).astype(int)]
    if is_frame(X):
        frame = convert_to_pandas(X)
        for column, (_, values) in zip(encoder.columns.named_columns, frame.items(), strict=True):
            if column.kind != "list":
                indices.append(_find_distinctive_rows(values))
    elif isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "iuf":
        indices += [X.argmin(axis=0), X.argmax(axis=0)]  # Both select NaN where there is one.
    return take_rows(X, np.unique(np.concatenate(indices)))


def _find_distinctive_rows(values: Series) -> Int[np.ndarray, " chosen"]:
    """Return the first row of each label, or the rows of the minimum, the maximum and a NaN."""
    if values.dtype.kind not in "iufmM":
        return np.flatnonzero(~values.duplicated())[:MAX_LABEL_COUNT]
    is_missing = values.isna()
    extremes = () if is_missing.all() else (values.argmin(), values.argmax())
    return np.array([is_missing.argmax(), *extremes])


def _generate_absent_labels(rows: Table) -> Iterator[Table]:
    """Held-out rows may lack categories that the model splits on."""
    import pandas as pd

    for name, values in convert_to_pandas(rows).items():
        if values.dtype != "category":
            continue
        absent = values.cat.categories.difference(values.dropna().unique(), sort=False)
        if len(absent):
            indices = np.arange(max(len(absent), len(values)))
            labels = pd.Series(absent[indices % len(absent)], dtype=values.dtype)
            yield frames.replace_column(take_rows(rows, indices % len(values)), name, labels)


def _predict_on_host(encoder: InputEncoder, model: Model, X: Table) -> np.ndarray:
    """As `Model.evaluate`, in the target's units. On a CPU this compiles no program."""
    table, features = encoder.encode(X)
    scale = model.target_scale
    if isinstance(model, ExternalModel):
        return np.asarray(scale.denormalize(model.inputs_from_table(table, features).outputs))
    if isinstance(model, QuantileEnsemble):  # a single booster, without a warp
        outputs = _predict_on_host(encoder, model.members[0], X)
        return outputs if scale.transform is None else np.asarray(scale.transform.inverse(outputs))
    return np.reshape(model.predict(features), (len(features), -1))  # type: ignore[attr-defined]


def _count_mismatches(actual: np.ndarray, expected: np.ndarray, model: Model) -> int:
    if not model.is_classifier:  # A variance may follow the mean.
        expected = expected[:, : actual.shape[1]]
    if actual.shape != expected.shape:
        return len(actual)
    deviations = np.abs(expected - np.median(expected, axis=0))
    # XGBoost rounds to float32 after every tree.
    rounding = 1e-5 * (np.abs(expected) if expected.dtype == np.float32 else 0)
    tolerance = RELATIVE_TOLERANCE * (deviations + deviations.mean()) + rounding
    tolerance += 1e-5 * model.target_scale.unit + 1e-12 * np.abs(expected)
    return int(np.count_nonzero(~(np.abs(actual - expected) <= tolerance).all(axis=1)))
