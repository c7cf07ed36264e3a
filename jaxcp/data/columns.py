"""Records the training data's columns, encodes them as numeric features, and masks them."""

import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Self

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Float64, Int, Shaped

from jaxcp.data.arrays import METHOD_CASTING, CastingPolicy, to_features, validate_table_shape
from jaxcp.data.frames import (
    Frame,
    Series,
    Table,
    convert_to_pandas,
    is_dict,
    is_frame,
    replace_column,
    replace_text_column,
    select_columns,
    to_table,
)
from jaxcp.data.labels import UNKNOWN_INDEX, find_label_indices, format_item_list
from jaxcp.data.records import (
    RowDict,
    get_single_record,
    is_records,
    is_series_row,
    records_to_frame,
)
from jaxcp.runtime.user_warnings import warn_at_caller

ColumnKind = Literal["number", "text", "date", "duration", "list", "unread"]

# Results of pandas' `infer_dtype`, by column kind. Any other result is text.
INFERRED_KINDS: dict[ColumnKind, set[str]] = {
    "number": {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"},
    "date": {"date", "datetime", "datetime64", "period"},
    "duration": {"timedelta", "timedelta64"},
}
EMPTY_DTYPES = {"number": "float64", "text": "object", "date": "M8[us]", "duration": "m8[us]"}
NUMBER_TYPES = int, float, np.integer, np.floating, np.bool_
# Without this check, pandas parses "today" as a date, "5" as nanoseconds and "P1M" as one minute.
ISO_PATTERNS = {
    "date": re.compile(r"\d{4}.*|"),
    "duration": re.compile(r"-?P(\d+W)?(-?\d+D)?(T(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?|"),
}
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class UnseenLabelWarning(UserWarning):
    """A text column contains a label that was not in the training data."""


# The (column name, label) pairs already reported. Unlike a warning filter, this is thread-safe.
_reported_labels: ContextVar[set[tuple[Hashable, str]] | None] = ContextVar("labels", default=None)


def deduplicate_unseen_labels(function: Callable) -> Callable:
    """Wrap `function` so that it warns once per unseen label, across all folds and chunks."""
    reported: set[tuple[Hashable, str]] = set()

    def call(*arguments: object) -> object:
        token = _reported_labels.set(reported)
        try:
            return function(*arguments)
        finally:
            _reported_labels.reset(token)

    return call


@dataclasses.dataclass(frozen=True)
class Column:
    """The name, kind and encoding of one column of the training frame."""

    name: Hashable
    kind: ColumnKind
    levels: tuple[str, ...] = ()
    """Text is encoded as its index in `levels`, and a missing or unseen value as NaN."""
    origin: float = 0.0
    """Dates are encoded as seconds since this Unix time, to preserve precision in float32."""
    was_empty: bool = False
    """Whether all training values were missing, so that `kind` could not be inferred."""
    is_ordered: bool = False
    """Whether `levels` has a declared order. It may then include levels absent from training."""
    is_free_text: bool = False
    """Whether most training values were distinct, so that unseen values are expected."""
    date_dtype: Any = dataclasses.field(default=None, compare=False)
    """The training dtype of a date column, for the user's pipeline. It is not saved."""

    @classmethod
    def from_series(cls, name: Hashable, values: Series) -> Self:
        if values.isna().all():
            return cls(name, "number", was_empty=True)
        kind = _infer_kind(values)
        if kind == "text" and values.dtype == "category" and values.cat.ordered:
            levels = tuple(dict.fromkeys(map(str, values.cat.categories)))
            return cls(name, kind, levels, is_ordered=True)
        if kind == "text":
            levels = tuple(sorted(set(map(str, values.dropna().unique()))))
            return cls(name, kind, levels, is_free_text=2 * len(levels) > len(values))
        if kind == "date":
            origin = float(_to_unix_seconds(values).min())
            return cls(name, kind, origin=origin, date_dtype=values.dtype)
        return cls(name, kind)

    @property
    def has_fixed_levels(self) -> bool:
        return self.kind == "text" and not self.is_free_text

    def encode(self, values: Series) -> Float64[np.ndarray, " rows"]:
        import pandas as pd

        if self.kind == "unread":
            return np.full(len(values), np.nan)
        kind = _infer_kind(values)
        if kind == "list":
            raise ValueError(
                f"Column {self.name!r} holds lists or other containers. Split it into one column "
                "per entry, or drop it."
            )
        if kind != self.kind and values.isna().all():
            return np.full(len(values), np.nan)
        if kind != self.kind and not self._accepts_any_kind:
            raise ValueError(
                f"Column {self.name!r} was of kind {self.kind} in training, but is now of kind "
                f"{kind}. Convert it to its training dtype."
            )
        if self.kind == "text" or kind != self.kind:
            indices = self.find_level_indices(values, warn=True)
            return np.where(indices == UNKNOWN_INDEX, np.nan, indices)
        if kind == "date":
            values = _to_unix_seconds(values) - self.origin
        elif kind == "duration":
            values = pd.to_timedelta(_decode_categorical(values)).dt.total_seconds()
        return _decode_categorical(values).to_numpy(dtype=float, na_value=np.nan)

    def encode_value(self, value: object) -> float | None:
        """Scalar version of `encode`. Return None if `value` is not of the column's kind."""
        if value is None or (isinstance(value, float) and value != value):
            return np.nan
        if self.kind == "unread" and isinstance(value, str):
            return np.nan
        if self.kind == "number" and isinstance(value, NUMBER_TYPES):
            return None if isinstance(value, np.timedelta64) else float(value)
        is_code = self.kind == "text" and isinstance(value, int) and self._accepts_any_kind
        if is_code or (self.kind == "text" and isinstance(value, str)):
            index = self._index_by_level.get(str(value))
            index = self._find_levels([str(value)], warn=True)[0] if index is None else index
            return np.nan if index == UNKNOWN_INDEX else float(index)
        if self.kind == "date" and isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = datetime.datetime.fromisoformat(value)
        if self.kind == "date" and isinstance(value, datetime.date) and value == value:
            if not isinstance(value, datetime.datetime):
                value = datetime.datetime.combine(value, datetime.time())
            # A naive time is UTC, as in `_to_unix_seconds`.
            aware = value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
            return (aware - EPOCH).total_seconds() - self.origin
        if self.kind == "duration" and isinstance(value, datetime.timedelta):
            return value.total_seconds()
        return None

    def is_plain_value(self, value: object) -> bool:
        """Whether `value` can reach a pipeline as it is, without conversion or a warning."""
        if isinstance(value, str):
            return self.is_free_text or value in self._index_by_level
        if value is None or (isinstance(value, float) and value != value):
            return True
        return self.kind == "number" and isinstance(value, int | float)

    def parse_times(self, values: Series) -> Series:
        import pandas as pd

        values = _decode_categorical(values)
        texts = [value for value in values.unique() if isinstance(value, str)]
        try:
            if invalid := [text for text in texts if not ISO_PATTERNS[self.kind].fullmatch(text)]:
                raise ValueError(repr(invalid[0]))
            if self.kind == "duration":
                return pd.to_timedelta(values)
            times = pd.to_datetime(values, format="ISO8601", utc=True)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Column {self.name!r} was of kind {self.kind} in training, but now holds text "
                f"that is not ISO 8601 ({str(error).splitlines()[0]}). Pass values such as "
                "'2024-01-31T08:00' or 'P1DT2H', or convert the column to its training dtype."
            ) from None
        times = times.dt.tz_convert(getattr(self.date_dtype, "tz", None))
        is_period = isinstance(self.date_dtype, pd.PeriodDtype)
        return times.dt.to_period(self.date_dtype.freq) if is_period else times

    def find_level_indices(self, values: Series, warn: bool) -> Int[np.ndarray, " rows"]:
        """Return each value's index in `levels`, or `UNKNOWN_INDEX` if it is missing or unseen."""
        codes, unique_values = values.factorize()
        indices = self._find_levels(list(map(str, unique_values)), warn)
        return np.append(indices, UNKNOWN_INDEX)[codes]

    def _find_levels(self, texts: list[str], warn: bool) -> Int[np.ndarray, " texts"]:
        indices = find_label_indices(texts, self.levels)
        unseen = [repr(texts[index]) for index in np.flatnonzero(indices == UNKNOWN_INDEX)]
        if warn and (reported := _reported_labels.get()) is not None:
            unseen = [text for text in unseen if (self.name, text) not in reported]
            reported.update((self.name, text) for text in unseen)
        if unseen and warn:
            message = (
                f"Column {self.name!r} has values that training did not: {format_item_list(unseen)}"
                ". They are treated as missing, unless a pipeline or model reads the labels itself."
            )
            warn_at_caller(message, UnseenLabelWarning)
        return indices

    @functools.cached_property
    def _index_by_level(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @property
    def _accepts_any_kind(self) -> bool:
        """True for an empty column, and for levels such as 1, 2, "3+" that can parse as numbers."""
        is_numeric = (level[-1:].isdigit() or level in ("True", "False") for level in self.levels)
        return self.was_empty or any(is_numeric)


@dataclasses.dataclass(frozen=True)
class Columns:
    """The column layout of `X` at fit time."""

    column_count: int | None
    """None if `X` was not two-dimensional, such as a list of documents."""
    named_columns: tuple[Column, ...] = ()
    """Empty unless `X` was a data frame."""
    casting: CastingPolicy = dataclasses.field(default_factory=CastingPolicy)

    @classmethod
    def from_table(cls, X: Table) -> Self:
        if not is_frame(X):
            return cls(X.shape[1] if len(X.shape) == 2 else None)
        columns = tuple(Column.from_series(*item) for item in convert_to_pandas(X).items())
        return cls(len(columns), columns)

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.named_columns]

    @property
    def non_numeric_names(self) -> list[Hashable]:
        return [column.name for column in self.named_columns if column.kind != "number"]

    def make_method_encoding(self) -> Self | None:
        """Return the encoding for the conformal method, which skips free text and lists."""
        if self.column_count is None:
            return None
        named = list(self.named_columns)
        for index, column in enumerate(named):
            if column.is_free_text or column.kind == "list":
                named[index] = Column(column.name, "unread")
        return dataclasses.replace(self, named_columns=tuple(named), casting=METHOD_CASTING)

    def select(self, X: Table, model_name: str) -> Table:
        """Select the training columns from `X`, in training order, and parse ISO 8601 times."""
        X = to_table(X if isinstance(X, np.ndarray) else self._convert_records(X))
        if self.named_columns and is_frame(X):
            return self._parse_times(select_columns(X, self.names))
        if self.column_count is None:
            return X
        return validate_table_shape(X, self.column_count, model_name)

    def encode(self, X: Table) -> Float[np.ndarray, "rows features"]:
        """Encode the result of `select` as float32, or as float64 if `casting` keeps it."""
        if not is_frame(X):
            if self.non_numeric_names:
                raise ValueError(
                    f"The columns {self.non_numeric_names[:10]} were not numbers in training, so X "
                    "must be a data frame."
                )
            return np.asarray(to_features(X, casting=self.casting))
        frame = convert_to_pandas(X)
        names = list(frame.columns)
        if not self.non_numeric_names and all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
            numbers = frame.to_numpy(dtype=float, na_value=np.nan)
        else:
            columns = self.named_columns or [Column(name, "number") for name in names]
            encoded = [column.encode(frame.iloc[:, index]) for index, column in enumerate(columns)]
            numbers = np.stack(encoded, axis=1)
        return np.asarray(to_features(numbers, names, self.casting))

    def encode_record(self, record: RowDict) -> Float[np.ndarray, "1 features"] | None:
        """Encode one row without building a frame. Return None if it needs the general `encode`."""
        numbers = [
            column.encode_value(record[column.name]) if column.name in record else None
            for column in self.named_columns
        ]
        if None in numbers:
            return None
        return np.asarray(to_features(np.array([numbers]), self.names, self.casting))

    def read_plain_row(self, X: Table) -> Shaped[np.ndarray, "1 columns"] | None:
        """Return a single record as objects, with NaN for None, if all its values are plain."""
        record = get_single_record(X, self.names) if self.named_columns else None
        if record is None or not all(
            column.name in record and column.is_plain_value(record[column.name])
            for column in self.named_columns
        ):
            return None
        values = (record[name] for name in self.names)
        return np.array([[np.nan if value is None else value for value in values]], object)

    def normalize_labels(self, X: Table) -> Table:
        """Replace labels by the training labels they match, for the user's pipeline or model."""
        label_columns = [column for column in self.named_columns if column.has_fixed_levels]
        if not label_columns or not is_frame(X):
            return X
        frame = convert_to_pandas(X)
        for column in label_columns:
            if _infer_kind(values := frame[column.name]) != "text":
                continue
            indices = column.find_level_indices(values, warn=True)
            labels, levels = values.to_numpy(object, na_value=None), np.array(column.levels, object)
            normalized = np.where(indices == UNKNOWN_INDEX, labels, levels[indices])
            is_changed = (normalized != labels).any()
            if is_changed and all(isinstance(label, str | None) for label in set(labels)):
                X = replace_text_column(X, column.name, normalized.tolist())
        return X

    def _parse_times(self, X: Frame) -> Frame:
        for column in self.named_columns:
            if column.kind in ISO_PATTERNS:
                values = X[column.name]
                values = values.to_pandas() if hasattr(values, "to_pandas") else values
                if values.dtype.kind not in "mM" and _infer_kind(values) == "text":
                    X = replace_column(X, column.name, column.parse_times(values))
        return X

    def _convert_records(self, X: Table) -> Table:
        """Convert dicts, or a series that represents one row. Return any other `X` unchanged."""
        if self.column_count is None:  # The user's pipeline parses the rows.
            return [X] if is_dict(X) else X
        if is_series_row(X, self.column_count, self.names):
            if not self.named_columns:
                return X.to_numpy()[None]
            X = select_columns(X.to_frame().T, self.names).iloc[0].to_dict()
        if not is_records(X):
            return X
        if not self.named_columns:
            raise ValueError(
                "X holds dicts, but the model was fitted on an array, whose columns have no names. "
                "Pass an array, or fit on a data frame or on dicts."
            )
        frame = records_to_frame(X, self.names)
        # An all-None column has no dtype to infer, and a pipeline needs the training dtype.
        for column in self.named_columns:
            if column.kind in EMPTY_DTYPES and frame[column.name].isna().all():
                frame[column.name] = frame[column.name].astype(EMPTY_DTYPES[column.kind])
        return frame


def _decode_categorical(values: Series) -> Series:
    return values.astype(object) if values.dtype == "category" else values


def _infer_kind(values: Series) -> ColumnKind:
    from pandas.api.types import infer_dtype, is_list_like

    if values.dtype == "category":
        values = values.cat.categories
    inferred = infer_dtype(values.dropna() if values.dtype == object else values)
    if inferred.startswith(("mixed", "unknown")) and any(map(is_list_like, values)):
        return "list"
    return next((kind for kind, names in INFERRED_KINDS.items() if inferred in names), "text")


def _to_unix_seconds(values: Series) -> Series:
    import pandas as pd

    epoch = pd.Timestamp(0, unit="s", tz="UTC")
    values = _decode_categorical(values)
    if values.dtype == object and pd.api.types.infer_dtype(values.dropna()) == "period":
        values = values.map(lambda period: period.start_time, na_action="ignore")
    elif isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.start_time
    return (pd.to_datetime(values, utc=True) - epoch).dt.total_seconds()


class ColumnMask(NamedTuple):
    columns: Int[np.ndarray, " columns"]
    shuffles: bool = False
    """Whether the columns are shuffled across rows instead of set to missing."""


def find_missing_values(X: Table, columns: Columns) -> Bool[np.ndarray, "rows columns"]:
    """Return a mask of the missing values. Labels unseen in training count as missing."""
    import pandas as pd

    if not is_frame(X):
        return pd.isna(X)
    frame = convert_to_pandas(X)
    is_missing = frame.isna().to_numpy(bool, copy=True)
    for index, column in enumerate(columns.named_columns):
        if column.has_fixed_levels:
            indices = column.find_level_indices(frame.iloc[:, index], warn=False)
            is_missing[:, index] = indices == UNKNOWN_INDEX
    return is_missing


def mask_columns(X: Table, masks: Sequence[ColumnMask]) -> Table:
    """Return a copy of the frame or array `X`, of the same type, with `masks` applied."""
    permutation = np.random.default_rng(0).permutation(X.shape[0])
    entries = [(index, mask.shuffles) for mask in masks for index in mask.columns.tolist()]
    if not is_frame(X):
        masked = X.astype(np.result_type(X, np.float32) if X.dtype.kind in "biuf" else object)
        for index, shuffles in entries:
            masked[:, index] = X[permutation, index] if shuffles else np.nan
        return masked
    frame = nw.from_native(X)
    for index, shuffles in entries:
        values = frame[:, index]
        missing = values.shift(len(values))
        frame = frame.with_columns(values.scatter(permutation, values) if shuffles else missing)
    return frame.to_native()
