"""Validates numeric features and targets. Features are float32, with NaN for missing values."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Float32, Float64, Int, Shaped
from sklearn.utils import column_or_1d

from jaxcp.data.frames import Table, fill_masked_values, is_frame, take_rows, to_table
from jaxcp.runtime.arrays import Tensor, as_jax, get_namespace
from jaxcp.runtime.batching.batches import (
    MIN_VALUES_TO_ALIGN,
    LazyRows,
    allocate_aligned,
    run_over_slices,
)

Vector: TypeAlias = Any
"""One value per row, as passed by the user: an array, a series or a list."""
RowFloats: TypeAlias = Float[np.ndarray, " rows"]
RowIndices: TypeAlias = Int[np.ndarray, " rows"]
"""Each row's group, category or class index."""
RowMask: TypeAlias = Bool[np.ndarray, " rows"]
RowTargets: TypeAlias = Shaped[np.ndarray, " rows"]
ClassValues: TypeAlias = Float[np.ndarray, "rows classes"]
HostFeatures: TypeAlias = Float[np.ndarray, "rows features"]
InfinityPolicy = Literal["reject", "keep", "mask"]


class CastingPolicy(NamedTuple):
    """How a model's library converts its input. The defaults match scikit-learn's trees."""

    keeps_float64: bool = False
    rounds_integer_arrays: bool = False
    """Whether integer arrays are cast to float32 despite `keeps_float64`."""
    absent_is_missing: bool = False
    """Whether the implicit entries of a sparse matrix are NaN instead of zero."""
    infinity: InfinityPolicy = "reject"
    """For values outside float32's range. "mask" replaces them with NaN."""

    def get_float_type(self, dtype: np.dtype) -> type:
        is_rounded = dtype == np.float32 or (self.rounds_integer_arrays and dtype.kind in "biu")
        return np.float64 if self.keeps_float64 and not is_rounded else np.float32

    def to_dense(self, X: Table) -> np.ndarray:
        if not scipy.sparse.issparse(X):
            return np.asarray(X)
        if not self.absent_is_missing:
            return X.astype(self.get_float_type(X.dtype), copy=False).toarray()
        entries, values = X.tocoo(), np.full(X.shape, np.nan, np.float32)
        values[entries.row, entries.col] = entries.data
        return values


FLOAT32_CASTING = CastingPolicy()
METHOD_CASTING = CastingPolicy(infinity="mask")
"""For features that only the conformal method reads, after the model has predicted."""
MAX_FLOAT32 = float(np.finfo(np.float32).max)


def validate_table_shape(X: Table, n_features: int, model_name: str) -> Table:
    """Validate the shape of `X` and return it in a form that supports row slicing. No copy."""
    if not isinstance(X, jax.Array):
        X = to_table(X)
    if len(X.shape) == 1 and n_features == 1:
        return X[:, None]
    if len(X.shape) != 2:
        raise ValueError(
            f"X has shape {X.shape}, but (rows, {n_features}) is needed. "
            "Reshape your data: X.reshape(1, -1) holds a single row."
        )
    if X.shape[1] != n_features:
        raise ValueError(
            f"X has {X.shape[1]} features, but {model_name} is expecting {n_features} features as "
            "input. Pass the columns it was fitted on, in the same order."
        )
    return X


def make_lazy_features(
    X: Table, n_features: int, model_name: str, casting: CastingPolicy = FLOAT32_CASTING
) -> Float32[Array, "rows features"] | LazyRows:
    """Float32 features for `map_rows`. Host input is validated and converted chunk by chunk."""
    X = validate_table_shape(X, n_features, model_name)
    if isinstance(X, jax.Array):
        return as_jax(X, np.float32)
    if is_frame(X):
        X = np.asarray(X)
    return LazyRows(X.shape, lambda rows: to_features(take_rows(X, rows), casting=casting))


def to_features(
    X: Table, names: Sequence[Hashable] = (), casting: CastingPolicy = FLOAT32_CASTING
) -> Float[Tensor, " *shape"]:
    """Convert `X` by `casting`. JAX arrays stay on their device, with their values unchecked."""
    if isinstance(X, jax.Array):
        return as_jax(X, np.float32)
    values = casting.to_dense(X)
    try:
        numbers = _validate_numeric(values, "X")
        features, is_in_range = _cast_features(numbers, casting.get_float_type(values.dtype))
    except (TypeError, ValueError) as error:
        if values.dtype.kind not in "OUS":
            raise
        raise type(error)(
            f"X is not numeric ({error}). To use text or dates, fit an estimator on a data frame."
        ) from None
    if is_in_range or casting.infinity == "keep":
        return features
    if casting.infinity == "mask":
        return np.where(_exceeds_float32(features), np.nan, features)
    column = int(_exceeds_float32(features).any(axis=0).argmax())
    raise ValueError(
        f"Feature {names[column] if names else column!r} of X holds infinity or a value too "
        "large for float32. Clip it, or mark it as missing with NaN."
    )


def mask_infinities(features: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    """Cast `features` to float32, replacing values outside its range with NaN."""
    xp = get_namespace(features)
    with np.errstate(over="ignore"):
        features = xp.asarray(features, np.float32)
    is_infinite = xp.isinf(features)
    if xp is np and not is_infinite.any():
        return features
    return xp.where(is_infinite, np.float32(np.nan), features)


def _cast_features(numbers: np.ndarray, precision: type) -> tuple[np.ndarray, bool]:
    """Return a C-contiguous array of type `precision`, and whether all values fit in float32."""
    if numbers.size < MIN_VALUES_TO_ALIGN or numbers.dtype.kind not in "biuf":
        with np.errstate(over="ignore"):
            features: np.ndarray = np.ascontiguousarray(numbers, precision)
        return features, not _exceeds_float32(features).any()
    needs_no_copy = numbers.dtype == precision and numbers.flags.c_contiguous
    features = numbers if needs_no_copy else allocate_aligned(numbers.shape, precision)
    overflow_flags = []

    def convert_rows(row_slice: slice) -> None:
        if not needs_no_copy:
            with np.errstate(over="ignore"):
                features[row_slice] = numbers[row_slice]
        overflow_flags.append(_exceeds_float32(features[row_slice]).any())

    run_over_slices(convert_rows, numbers)
    return features, not any(overflow_flags)


def _exceeds_float32(features: np.ndarray) -> np.ndarray:
    return np.isinf(features) if features.itemsize == 4 else abs(features) > MAX_FLOAT32


def validate_vector(values: Vector, row_count: int, name: str) -> Shaped[np.ndarray, " rows"]:
    """Convert `values` to shape `(row_count,)`. Masked entries become missing values."""
    vector = fill_masked_values(values) if np.ma.isMaskedArray(values) else np.asarray(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = column_or_1d(vector, warn=True)
    if vector.shape != (row_count,):
        raise ValueError(
            f"{name} has shape {vector.shape}, but there are {row_count} rows. "
            f"{name} should be a 1d array with one value for each row."
        )
    return vector


def validate_numeric_vector(values: Vector, row_count: int, name: str) -> RowFloats:
    """Convert `values` to float64 of shape `(row_count,)`, with NaN for missing values."""
    vector = validate_vector(values, row_count, name)
    try:
        return _validate_numeric(vector, name).astype(float)
    except (TypeError, ValueError) as error:
        if vector.dtype.kind not in "OUS":
            raise
        hint = " For labels, use ConformalClassifier." if name == "y" else ""
        raise ValueError(f"{name} is not numeric ({error}). Pass numbers.{hint}") from None


def validate_targets(y: Vector, row_count: int) -> Float64[np.ndarray, " rows"]:
    targets = validate_numeric_vector(y, row_count, "y")
    if not np.isfinite(targets).all():
        raise ValueError(
            f"y contains NaN or infinity, first at row {np.isfinite(targets).argmin()}. "
            "Drop the rows without a usable target."
        )
    return targets


def _validate_numeric(values: np.ndarray, name: str) -> np.ndarray:
    """Replace missing values with NaN. Reject complex numbers and times, which NumPy miscasts."""
    kinds = {values.dtype.kind}
    if values.dtype == object:
        import pandas as pd

        values = np.where(pd.isna(values), np.nan, values)
        kinds = {np.dtype(kind).kind for kind in set(map(type, values.flat))}
    if "c" in kinds:
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    if kinds & {"m", "M"}:
        hint = "Pass a data frame, or convert" if name == "X" else "Convert"
        raise ValueError(
            f"{name} holds dates or durations, whose numeric values depend on their unit. {hint} "
            "them to numbers, such as durations / np.timedelta64(1, 'D')."
        )
    return values
