"""Reads a table for a fitted model, with the column kinds and formats of its training table."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxcp.data.columns import Column, ColumnKind
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.tables.parsing.column_chunk import ColumnChunk, ColumnValues
from jaxcp.tables.parsing.format_inference import TableFormat, infer_table_format
from jaxcp.tables.readers.dispatch import open_table
from jaxcp.tables.table import FileTable, LoadedTable, normalize_name
from jaxcp.tables.table_options import TableOptions, TextFormat

MIN_EMPTY_ROWS_TO_WARN = 20  # Fewer rows may all lack a value by chance.


@dataclasses.dataclass(frozen=True)
class InputParser:
    """Parses a model's features and categories from the columns of one table."""

    features: tuple[tuple[str, Column], ...]
    """Pairs of a column name in the table and the model's corresponding column."""
    category: str | None
    category_labels: tuple
    allows_infinity: bool

    @classmethod
    def from_model(cls, model: Any, table: FileTable, category: str | None) -> Self:
        if not (columns := model.input_encoder_.columns.named_columns):
            raise ValueError("The model has no column names to match. Fit it on a data frame.")
        purpose = "which the model was fitted on"
        features = tuple((table.find_column(str(col.name), purpose), col) for col in columns)
        if category is None and model.categories is not None:
            category = str(model.categories)
        labels, encoding = model.predictor_.labels, model.input_encoder_.encoding
        if (category is None) == bool(labels):
            raise ValueError(
                "The model was calibrated per category. Specify their column with --category."
                if category is None
                else "The model was calibrated without categories. Pass --category to fit as well."
            )
        if category is not None:
            category = table.find_column(category, "which holds the model's categories")
        allows_infinity = encoding is None or encoding.casting.infinity != "reject"
        return cls(features, category, labels, allows_infinity)

    @property
    def names(self) -> list[str]:
        return [*dict(self.features), *([] if self.category is None else [self.category])]

    def parse_inputs(
        self, chunks: Mapping[str, ColumnChunk]
    ) -> tuple[pd.DataFrame, np.ndarray | None]:
        """Return `X` and `categories`."""
        values = {col.name: self._parse_feature(chunks[name], col) for name, col in self.features}
        X = pd.DataFrame(values, copy=False)
        if self.category is None:
            return X, None
        chunk = chunks[self.category]
        labels = [label for label in self.category_labels if isinstance(label, str)]
        return X, np.asarray(chunk.parse_labels(labels)) if labels else chunk.parse_numbers()

    def _parse_feature(self, chunk: ColumnChunk, column: Column) -> ColumnValues:
        chunk = dataclasses.replace(chunk, allows_infinity=self.allows_infinity)
        values = chunk.parse_values(column.kind, column.levels)
        is_checked = not chunk.first_row and len(values) >= MIN_EMPTY_ROWS_TO_WARN
        if is_checked and not column.was_empty and pd.isna(values).all():
            warn_at_caller(
                f"Column {chunk.name!r} has no value in the first {len(values):,} rows, although "
                "it had values in training. Check how the table was exported."
            )
        return values


def open_new_table(
    model: Any, source: str | os.PathLike, text_format: TextFormat, extra_names: Sequence[str] = ()
) -> FileTable:
    """Open a table that holds the columns of a fitted `model`, and those in `extra_names`."""
    columns = model.input_encoder_.columns.named_columns
    names = [*(str(column.name) for column in columns), *extra_names]
    labels = {str(column.name): column.levels for column in columns if column.kind == "text"}
    return open_table(source, TableOptions.from_model(model).apply_to(text_format), names, labels)


def infer_new_table_format(
    model: Any,
    table: FileTable,
    columns: Mapping[str, Column],
    text_format: TextFormat,
    batches: Iterable[pa.RecordBatch],
) -> TableFormat:
    """`columns` maps each of the table's column names to the corresponding training column."""
    options = TableOptions.from_model(model)
    kinds = {name: column.kind for name, column in columns.items()}
    formats = {name: options.get_column_format(column.name) for name, column in columns.items()}
    text_format = options.apply_to(text_format)
    return infer_table_format(table, kinds, text_format, batches, formats, options.delimiter)


def load_new_table(
    model: Any,
    source: str | os.PathLike,
    text_format: TextFormat,
    *,
    target: str | None = None,
    time: str | None = None,
    category: str | None = None,
    group: str | None = None,
) -> LoadedTable:
    """Read all rows, sorted by `time`, which defaults to the time column of training."""
    options, classes = TableOptions.from_model(model), getattr(model, "classes_", None)
    table = open_new_table(model, source, text_format)
    parser = InputParser.from_model(model, table, category)
    target = target and table.find_column(target, "which --target specifies")
    group = group and table.find_column(group, "which --group specifies")
    time = time or options.time
    time = time and table.find_column(time, "which holds the rows' times")
    columns = dict(parser.features)
    if target in columns:
        raise ValueError(f"The model predicts from {target!r}. Pass its target as --target.")
    rows = table.read_rows([*parser.names, *filter(None, [target, group, time])])
    if target and classes is None:
        columns[target] = Column(options.target, "number")
    if time and time not in columns:
        name = options.time if normalize_name(time) == normalize_name(options.time or "") else time
        date_format = text_format.date_format or options.get_column_format(name).date_format
        time_format = dataclasses.replace(options.apply_to(text_format), date_format=date_format)
        kind = ColumnChunk(rows[time], time, table.path, time_format).infer_kind()
        columns[time] = Column(name, cast(ColumnKind, kind))
    table_format = infer_new_table_format(model, table, columns, text_format, [rows])
    chunks = table_format.create_chunks(rows, table.path)

    X, categories = parser.parse_inputs(chunks)
    y = _parse_target(chunks[target], classes) if target else None
    times = chunks[time].parse_times(columns[time].kind) if time else None
    metadata = {} if categories is None else {"categories": categories}
    if group:
        metadata["groups"] = np.asarray(chunks[group].parse_labels(verbatim=True))
    loaded = LoadedTable(X, y, metadata, times=times)
    return loaded if times is None else loaded.take_rows(times.argsort(kind="stable"))


def _parse_target(chunk: ColumnChunk, classes: np.ndarray | None) -> np.ndarray:
    if classes is None or classes.dtype.kind in "biuf":
        return chunk.parse_numbers()
    return np.asarray(chunk.parse_labels(classes.tolist()), object)
