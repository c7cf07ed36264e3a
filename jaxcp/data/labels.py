"""Normalizes labels and matches them to known ones, and reads them from user input."""

import datetime
import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
from jaxtyping import Int, Shaped

from jaxcp.data.arrays import RowIndices, Vector, validate_vector
from jaxcp.data.frames import Table, convert_to_pandas, is_dict, is_frame, select_columns, to_table
from jaxcp.data.records import get_single_record, is_records, records_to_frame

UNKNOWN_INDEX = -1
# One missing value makes a batch's integers floats, also within the label of an interval.
INTEGRAL_FLOAT = re.compile(r"(^|[(\[]|, )(-?\d+)\.0(?=$|[,)\]])")

Classes: TypeAlias = Shaped[np.ndarray, " classes"]
RowLabels: TypeAlias = Shaped[np.ndarray, " rows"]


class DecisionThreshold(NamedTuple):
    """A decision threshold: `label` is predicted if its probability is at least `threshold`."""

    label: Any
    threshold: float


def find_label_indices(
    labels: Iterable[Hashable], known_labels: tuple[Hashable, ...]
) -> Int[np.ndarray, " labels"]:
    """Return the index of each label in `known_labels`, or `UNKNOWN_INDEX`.

    A string without an exact match is compared by its `_make_match_key`. That comparison fails
    if several known labels normalize to the same text.
    """
    exact_indices, normalized_indices = _build_lookup_tables(known_labels)

    def find_index(label: Hashable) -> int:
        if label in exact_indices or not isinstance(label, str):
            return exact_indices.get(label, UNKNOWN_INDEX)
        return normalized_indices.get(_make_match_key(label), UNKNOWN_INDEX)

    return np.array([find_index(label) for label in labels], np.int32)


def format_item_list(items: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


@functools.lru_cache(64)
def _build_lookup_tables(labels: tuple) -> tuple[dict[Hashable, int], dict[str, int]]:
    indices = {label: index for index, label in enumerate(labels)}
    keys = {label: _make_match_key(label) for label in indices if isinstance(label, str)}
    key_counts = Counter(keys.values())
    return indices, {key: indices[label] for label, key in keys.items() if key_counts[key] == 1}


def normalize_text(text: str) -> str:
    """Remove invisible differences: surrounding whitespace, no-break spaces and Unicode form."""
    return _strip_and_compose(text.replace("\N{NO-BREAK SPACE}", " "))


def map_case_variants(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the first of `labels` that equals it apart from letter case."""
    first_variants: dict[str, str] = {}
    return {label: first_variants.setdefault(label.casefold(), label) for label in labels}


def _make_match_key(text: str) -> str:
    """Remove differences in case, Unicode form, surrounding whitespace and a trailing ".0"."""
    return INTEGRAL_FLOAT.sub(r"\1\2", _strip_and_compose(text).casefold())


def _strip_and_compose(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def find_class_indices(labels: Sequence[Any], classes: Classes) -> Int[np.ndarray, " labels"]:
    """Return the index of each label in `classes`. Raise ValueError for an unknown label."""
    known_labels = tuple(classes.tolist())
    choices = format_item_list(list(map(repr, known_labels)))
    if any(np.ndim(label) for label in labels):
        raise ValueError(f"A label is one of {choices}. Pass one label, not a list.")
    indices = find_label_indices(labels, known_labels)
    if unknown := list(map(repr, itertools.compress(labels, indices == UNKNOWN_INDEX))):
        raise ValueError(
            f"The model has no class {format_item_list(unknown)}. Pass any of {choices}, "
            "or fit again with that class."
        )
    return indices


def encode_class_labels(y: Vector, row_count: int, classes: Classes) -> RowIndices:
    """Return each row's index in `classes`, or `UNKNOWN_INDEX` for a class unseen in training."""
    import pandas as pd

    codes, labels = pd.factorize(validate_vector(y, row_count, "y"))
    if (codes < 0).any():
        raise ValueError("y has missing labels. Drop the rows without one.")
    indices = find_label_indices(labels.tolist(), tuple(classes.tolist()))
    if row_count and (indices == UNKNOWN_INDEX).all():
        raise ValueError(
            f"None of y's labels is among the classes, {classes[:5]}. Convert y to their type."
        )
    return indices[codes]


def read_category_column(X: Table, column: Hashable, names: Sequence[Hashable]) -> RowLabels:
    """Read the Mondrian labels in `column`. An array must have the columns `names`, in order."""
    record = get_single_record(X, names)
    if record is not None and isinstance(record.get(column), str | int | float):
        return np.array([record[column]], object)
    X = X if record is None else record
    if is_records(X):
        if not any(column in row for row in ([X] if is_dict(X) else X)):
            raise _make_missing_category_error(column)
        X = records_to_frame(X, [column])
    X = to_table(X)
    if is_frame(X) and column in list(X.columns):
        return _read_frame_column(X, column)
    names = list(names) or list(range(X.shape[1] if len(X.shape) == 2 else 0))
    if is_frame(X) or column not in names or X.shape[1:] != (len(names),):
        raise _make_missing_category_error(column)
    values = X[:, [names.index(column)]]
    return (values.toarray() if scipy.sparse.issparse(values) else values)[:, 0]


def _read_frame_column(frame: Table, column: Hashable) -> RowLabels:
    import pandas as pd

    values = convert_to_pandas(select_columns(frame, [column]))[column]
    if values.dtype.kind in "biuf":
        return np.asarray(values)
    codes, unique_values = pd.factorize(values)
    # A day has the same label whether it is a date, a midnight timestamp or a string.
    labels = [
        str(label).removesuffix(" 00:00:00") if isinstance(label, datetime.date) else label
        for label in unique_values
    ]
    return np.array([*labels, None], object)[codes]


def _make_missing_category_error(column: Hashable) -> ValueError:
    return ValueError(
        f"X lacks the column {column!r}, which holds the model's categories. Pass rows that have "
        "it, or pass each row's label to this call as categories=."
    )
