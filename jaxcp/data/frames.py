"""Detects data frames and selects their rows and columns, using narwhals."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import narwhals as nw
import numpy as np
import scipy.sparse
from jaxtyping import Int

Table: TypeAlias = Any
"""Rows as passed by the user: a data frame, a sparse matrix, an array, nested lists or dicts."""
Frame: TypeAlias = Any
"""A pandas or polars data frame."""
Series: TypeAlias = Any
"""A pandas series. pandas is imported lazily, when the first frame is passed."""


def is_frame(X: Table) -> bool:
    if isinstance(X, np.ndarray):
        return False
    # `is_into_dataframe` is slower than a single-row prediction, so test for pandas first.
    return nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_into_dataframe(X)


def is_dict(X: Table) -> bool:
    """Whether `X` is a mapping, other than SciPy's dictionary-of-keys sparse matrix."""
    return isinstance(X, Mapping) and not scipy.sparse.issparse(X)


def to_table(X: Table) -> Table:
    """Convert `X` to a frame, CSR matrix or array. Masked entries become missing values."""
    if isinstance(X, np.ma.MaskedArray):
        return fill_masked_values(X)
    if isinstance(X, np.ndarray):
        return np.asarray(X)
    if scipy.sparse.issparse(X):
        return X.tocsr()
    if nw.dependencies.is_pyarrow_table(X):
        return convert_to_pandas(X)  # some scikit-learn transformers reject Arrow tables
    if is_frame(X):
        return X
    if is_dict(X):
        raise TypeError(
            "X is a dict, but this call takes an array or a frame. Pass pandas.DataFrame([X]) for "
            "one row, or pandas.DataFrame(X) for a dict of columns."
        )
    is_jax = isinstance(X, jax.Array)
    if not is_jax and isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError("X is a lazy frame. Call its collect() first.")
    if isinstance(X, list | tuple) and X and isinstance(X[0], str):
        return np.array(X, object)  # NumPy's string dtype pads every string to the longest
    return np.asarray(X)


def restore_list_input(X: Table) -> Table:
    """Convert a 1-D object array back to a list, which user code may need for strings or dicts."""
    return X.tolist() if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype == object else X


def fill_masked_values(values: np.ma.MaskedArray) -> np.ndarray:
    """Replace masked entries with NaN, NaT or None, according to the dtype."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    if values.dtype.kind in "biuf":
        return np.ma.filled(values.astype(float), np.nan)
    return np.where(values.mask, np.array(None), values.data)


def convert_to_pandas(frame: Frame) -> Frame:
    if nw.dependencies.is_pandas_dataframe(frame) and frame.columns.is_unique:
        return frame
    try:
        return nw.from_native(frame).to_pandas()
    except nw.exceptions.DuplicateError:
        [(name, _)] = Counter(list(frame.columns)).most_common(1)
        raise _make_duplicate_name_error(name) from None


def take_rows(X: Table, rows: Int[np.ndarray, " chosen"] | slice) -> Table:
    if isinstance(rows, slice) and rows.indices(X.shape[0]) == (0, X.shape[0], 1):
        return X  # slicing a frame is slower than a single-row prediction
    return nw.from_native(X)[rows, :].to_native() if is_frame(X) else X[rows]


def select_columns(frame: Frame, names: Sequence[Hashable]) -> Frame:
    frame_names = list(frame.columns)
    if frame_names == list(names):
        return frame
    counts = Counter(frame_names)
    if missing_names := [name for name in names if not counts[name]]:
        raise make_missing_columns_error(missing_names)
    if duplicate_names := [name for name in names if counts[name] > 1]:
        raise _make_duplicate_name_error(duplicate_names[0])
    return frame[list(names)]


def select_fitted_columns(frame: Frame, names: Sequence[str]) -> Frame:
    """Select columns by a library's feature names: strings, without whitespace in LightGBM."""
    frame_names = list(frame.columns)
    name_by_text = {re.sub(r"\s", "_", str(name)): name for name in frame_names}
    name_by_text |= {str(name): name for name in frame_names}
    return select_columns(frame, [name_by_text.get(name, name) for name in names])


def replace_text_column(frame: Frame, name: Any, texts: Sequence[str | None]) -> Frame:
    wrapped = nw.from_native(frame)
    column = nw.new_series(name, texts, nw.String(), backend=wrapped.implementation)
    if wrapped.schema[name] in (nw.Categorical, nw.Enum):
        column = column.cast(nw.Categorical)
    return wrapped.with_columns(column).to_native()


def replace_column(frame: Frame, name: Any, values: Series) -> Frame:
    """Return a copy of `frame` with `values` in the column `name`, aligned by position."""
    if not nw.dependencies.is_pandas_dataframe(frame):
        return frame.with_columns(nw.get_native_namespace(frame).from_pandas(values.rename(name)))
    frame = frame.copy(deep=False)
    frame[name] = values.array
    return frame


def make_frame_like(X: Table, columns: Mapping[str, np.ndarray]) -> Frame:
    """Build a polars frame if `X` is one, and otherwise a pandas frame with any index of `X`."""
    if nw.dependencies.is_polars_dataframe(X):
        return nw.from_dict(columns, backend="polars").to_native()
    import pandas as pd

    return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)


def make_missing_columns_error(names: Sequence[Hashable]) -> ValueError:
    return ValueError(
        f"X lacks the columns {names[:10]}, which the model was fitted on. "
        "Add or rename them, or fit the model without them."
    )


def _make_duplicate_name_error(name: Hashable) -> ValueError:
    return ValueError(f"X has several columns named {name!r}. Make the column names unique.")
