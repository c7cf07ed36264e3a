"""Converts a dict or series (one row), a list of dicts, or a dict of columns to a data frame."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np

from jaxcp.data.frames import Frame, Table, is_dict, make_missing_columns_error
from jaxcp.runtime.user_warnings import warn_at_caller

RowDict: TypeAlias = Mapping[Any, Any]
"""One row's values, keyed by column name."""


def is_records(X: Table) -> bool:
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], Mapping)
    return is_dict(X)


def is_series_row(X: Table, feature_count: int, names: Sequence[Hashable]) -> bool:
    """Whether `X` is a series that represents a row. With one feature, its index must name it."""
    if not nw.dependencies.is_pandas_series(X):
        return False
    return feature_count > 1 or any(isinstance(name, str) and name in X.index for name in names)


def get_single_record(X: Table, names: Sequence[Hashable]) -> RowDict | None:
    """Return `X` as a dict if it looks like one row, else None. Its values may still be columns."""
    if is_series_row(X, len(names), names):
        return X.to_dict() if X.index.is_unique else None
    if not is_records(X):
        return None
    if is_dict(X):
        return X
    return X[0] if len(X) == 1 else None


def records_to_frame(X: Table, names: Sequence[Hashable] | None = None) -> Frame:
    """Convert a dict or a list of dicts to a pandas frame. `names` defaults to all keys."""
    import pandas as pd

    columns = _read_dict_columns(X, names) if is_dict(X) else _read_list_columns(X, names)
    frame = pd.DataFrame(columns)
    for name in frame.columns[frame.dtypes.map(pd.api.types.is_object_dtype)]:
        # scikit-learn's transformers recognize NaN as missing, but not None.
        frame[name] = frame[name].where(frame[name].notna(), np.nan)
    return frame


def _read_dict_columns(X: RowDict, names: Sequence[Hashable] | None) -> dict[Hashable, Any]:
    from pandas.api.types import is_list_like

    names = list(X) if names is None else names
    if missing_names := [name for name in names if name not in X]:
        raise make_missing_columns_error(missing_names)
    lists = [name for name in names if is_list_like(X[name])]
    if not lists:
        return {name: [_to_pandas_input(X[name])] for name in names}
    if scalars := [name for name in names if name not in lists]:
        raise ValueError(
            f"X holds several values under {lists[0]!r}, but one under {scalars[0]!r}. Pass one "
            "value under every key for a single row, or lists of one length for a table."
        )
    if ragged := [name for name in names if len(X[name]) != len(X[names[0]])]:
        raise ValueError(
            f"X holds {len(X[names[0]])} values under {names[0]!r}, but {len(X[ragged[0]])} under "
            f"{ragged[0]!r}. Give every column the same length."
        )
    return {name: _to_pandas_input(X[name]) for name in names}


def _read_list_columns(X: Sequence[Any], names: Sequence[Hashable] | None) -> dict[Hashable, Any]:
    for row, record in enumerate(X):
        if not isinstance(record, Mapping):
            raise ValueError(
                f"X is a list of dicts, but its row {row} is a {type(record).__name__}. "
                "Pass a dict for every row."
            )
    if names is None:
        names = list(dict.fromkeys(key for record in X for key in record))
        return {name: [record.get(name) for record in X] for name in names}
    missing_counts = {name: sum(name not in record for record in X) for name in names}
    if missing_names := [name for name in names if missing_counts[name] == len(X)]:
        raise make_missing_columns_error(missing_names)
    if partial_names := [name for name in names if missing_counts[name]]:
        warn_at_caller(
            f"Some rows of X lack the keys {partial_names[:10]}, which are read as missing values. "
            "Pass None explicitly for a missing value."
        )
    return {name: [record.get(name) for record in X] for name in names}


def _to_pandas_input(values: Any) -> Any:
    """Convert a polars series or a 0-d array, which pandas would treat as an opaque object."""
    if nw.dependencies.is_polars_series(values):
        return values.to_pandas()
    return values[()] if isinstance(values, np.ndarray) and not values.ndim else values
