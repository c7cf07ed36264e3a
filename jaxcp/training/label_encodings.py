"""Excludes the scored rows from the fitting of label encodings.

A label that occurs only in scored rows must be unseen in calibration, like a new row's rare label.
"""

import dataclasses
from collections.abc import Hashable, Iterator

import narwhals as nw
import numpy as np

from jaxcp.data import frames
from jaxcp.data.arrays import RowMask
from jaxcp.data.columns import Column, Columns
from jaxcp.data.frames import Series, Table, convert_to_pandas, is_frame, take_rows
from jaxcp.models.external import Estimator
from jaxcp.training.datasets import FoldMask, RowCodes
from jaxcp.training.wrappers.input_encoder import EncodedRows, InputEncoder

MAX_NESTING_DEPTH = 16  # also ends the search on reference cycles
UNSEEN_LABEL = "<unseen>"


def infer_columns(X: Table, is_selected: RowMask) -> Columns:
    """Return the layout of the selected rows. A column that is text in any row stays text."""
    layout = Columns.from_table(X)
    if is_selected.all() or not layout.non_numeric_names:
        return layout
    frame = convert_to_pandas(X)[is_selected]

    def infer_column(column: Column) -> Column:
        inferred = Column.from_series(column.name, frame[column.name])
        if column.kind == "text" and inferred.kind != "text":
            return Column.from_series(column.name, frame[column.name].map(str, na_action="ignore"))
        return inferred

    return dataclasses.replace(layout, named_columns=tuple(map(infer_column, layout.named_columns)))


def read_frozen_columns(estimator: Estimator, X: Table) -> Columns:
    """Return a layout that normalizes labels only to those of the frozen model's encoders."""
    layout = Columns.from_table(X)
    if not layout.non_numeric_names:
        return layout
    frame, label_sets = convert_to_pandas(X), find_encoder_labels(estimator)

    def read_column(column: Column) -> Column:
        if column.kind != "text":
            return column
        values = frame[column.name].dropna()
        matches = [labels for labels in label_sets if values.isin(labels).mean() > 0.5]
        levels = {label for labels in matches for label in labels if isinstance(label, str)}
        if not levels:
            return dataclasses.replace(column, is_free_text=True)
        return Column(column.name, "text", tuple(sorted(levels)))

    return dataclasses.replace(layout, named_columns=tuple(map(read_column, layout.named_columns)))


def find_encoder_labels(estimator: Estimator) -> list[np.ndarray]:
    """Return the labels of each input column of every fitted encoder inside `estimator`."""
    encoders = _find_encoders(estimator, MAX_NESTING_DEPTH)
    return [labels for encoder in encoders for labels in encoder.categories_]


def replace_encoded_columns(encoder: InputEncoder, named: tuple[Column, ...]) -> InputEncoder:
    """A model file stores one layout, so `columns` is replaced too if it equals `encoding`."""
    assert encoder.encoding is not None
    encoding = dataclasses.replace(encoder.encoding, named_columns=named)
    is_shared = encoder.columns == encoder.encoding and not encoder.normalizes_labels
    columns = encoding if is_shared else encoder.columns
    return dataclasses.replace(encoder, columns=columns, encoding=encoding)


def drop_absent_labels(encoder: InputEncoder, X: Table, is_selected: RowMask) -> InputEncoder:
    """Treat as unseen each label that a category dtype lists but no selected row has.

    Such a dtype is usually inferred from all the rows. The other labels keep their codes.
    """
    encoding = encoder.encoding
    columns = encoding.named_columns if encoding else ()
    if encoding is None or not is_frame(X) or not any(column.is_ordered for column in columns):
        return encoder
    frame = convert_to_pandas(X)
    inferred_names = {name for name, values in frame.items() if _may_be_inferred(values)}
    rows = encoder.encode_held_out(take_rows(X, np.flatnonzero(is_selected)))

    def drop_levels(index: int, column: Column) -> Column:
        if not column.is_ordered or column.name not in inferred_names:
            return column
        is_present = np.isin(np.arange(len(column.levels)), rows.features[:, index])
        coded = enumerate(column.levels)
        levels = tuple(level if is_present[code] else f"<unseen {code}>" for code, level in coded)
        return dataclasses.replace(column, levels=levels, is_ordered=False)

    named = tuple(drop_levels(index, column) for index, column in enumerate(encoding.named_columns))
    return replace_encoded_columns(encoder, named)


def mask_single_group_labels(features: Table, encoding: Columns | None, groups: RowCodes) -> Table:
    """Mask each label that only one group has, since it would be unseen without that group."""
    indices = _get_label_indices(encoding)
    features = features.copy() if indices else features
    for index in indices:
        features[_find_single_group_rows(features[:, index], groups), index] = np.nan
    return features


def mask_untrained_labels(
    rows: EncodedRows, encoding: Columns | None, trained_by: FoldMask, left_out_by: FoldMask
) -> EncodedRows:
    """Mask each row's labels that the training rows of its fold lack."""
    indices = _get_label_indices(encoding)
    features = rows.features.copy() if indices else rows.features
    for index in indices:
        codes = rows.features[:, index]
        for is_training, is_scored in zip(trained_by.T, left_out_by.T, strict=True):
            features[is_scored & ~np.isin(codes, codes[is_training]), index] = np.nan
    return rows._replace(features=features)


def mask_encoder_labels(transformers: tuple[Estimator, ...], X: Table, groups: RowCodes) -> Table:
    """As `mask_single_group_labels`, for the columns of `X` that a pipeline's encoder learned."""
    label_sets = [
        labels
        for encoder in _find_encoders(transformers, MAX_NESTING_DEPTH)
        if isinstance(getattr(encoder, "categories", None), str)  # "auto"
        and getattr(encoder, "handle_unknown", "error") != "error"
        for labels in encoder.categories_
    ]
    if not label_sets or not (is_frame(X) or (isinstance(X, np.ndarray) and X.ndim == 2)):
        return X
    import pandas as pd

    for name, values in (convert_to_pandas(X) if is_frame(X) else pd.DataFrame(X)).items():
        distinct = values.dropna().drop_duplicates()
        # An encoder may have one extra label: the missing value, or an imputer's fill value.
        candidates = (labels for labels in label_sets if 0 <= len(labels) - len(distinct) <= 1)
        if any(distinct.isin(labels).all() for labels in candidates):
            X = _replace_with_unseen(X, name, values, _find_single_group_rows(values, groups))
    return X


def _replace_with_unseen(X: Table, name: Hashable, values: Series, is_replaced: RowMask) -> Table:
    if not is_replaced.any():
        return X
    labels = np.array(values)
    is_numeric = labels.dtype.kind in "iuf"
    if not is_numeric:
        labels = values.to_numpy(object, copy=True, na_value=None)
        if not all(isinstance(label, str | None) for label in labels):
            return X
    labels[is_replaced] = np.nanmax(labels) + 1 if is_numeric else UNSEEN_LABEL
    if not is_frame(X):
        X = X.copy()
        X[is_replaced, name] = labels[is_replaced]
        return X
    if not is_numeric:
        return frames.replace_text_column(X, name, labels.tolist())
    frame = nw.from_native(X)
    column = nw.new_series(name, labels, backend=frame.implementation)  # type: ignore[arg-type]
    return frame.with_columns(column).to_native()


def _find_single_group_rows(labels: Series | np.ndarray, groups: RowCodes) -> RowMask:
    import pandas as pd

    group_counts = pd.Series(groups).groupby(np.asarray(labels), sort=False).transform("nunique")
    return np.asarray(group_counts == 1)


def _get_label_indices(encoding: Columns | None) -> list[int]:
    """Return the indices of the columns whose levels were inferred from rows."""
    columns = enumerate(encoding.named_columns if encoding else ())
    return [index for index, column in columns if column.kind == "text" and not column.is_ordered]


def _may_be_inferred(values: Series) -> bool:
    """An order counts as declared if it is not the sorted order, or has an unused level."""
    if values.dtype != "category":
        return False
    levels = values.cat.categories
    is_sorted_text = levels.inferred_type == "string" and levels.is_monotonic_increasing
    return not values.cat.ordered or (is_sorted_text and values.nunique() == len(levels))


def _find_encoders(owner: object, depth: int) -> Iterator[Estimator]:
    attributes = getattr(owner, "__dict__", {}) if hasattr(owner, "get_params") else {}
    if isinstance(attributes.get("categories_"), list):
        yield owner
    elif depth:
        for child in owner if isinstance(owner, list | tuple) else attributes.values():
            yield from _find_encoders(child, depth - 1)
