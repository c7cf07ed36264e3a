"""Reads a training table: infers the kind and format of each column, and parses the cells."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.tables.parsing.column_chunk import ColumnChunk, ColumnValues, InvalidCellError
from jaxcp.tables.parsing.format_inference import describe_formats, infer_table_format
from jaxcp.tables.parsing.strings import merge_case_variants
from jaxcp.tables.readers.dispatch import open_table
from jaxcp.tables.table import SAMPLE_ROW_COUNT, FileTable, LoadedTable, format_names
from jaxcp.tables.table_options import TableOptions, TextFormat

UNNAMED_PATTERN = r"|__index_level_\d+__|Unnamed: \d+"  # The row index of pandas or R.

MAX_INFERRED_CLASS_COUNT = 10
INTEGER_PATTERN = r"-?(0|[1-9][0-9]{0,14})(\.0+)?"


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """Each field is the command-line option of the same name."""

    target: str
    drop: Sequence[str] = ()
    text: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    category: str | None = None
    date: Sequence[str] = ()
    time: str | None = None

    @property
    def special_names(self) -> list[str]:
        names = self.target, self.weight, self.group, self.category, self.time
        return [name for name in names if name is not None]

    @property
    def names(self) -> list[str]:
        return [*self.special_names, *self.drop, *self.text, *self.date]

    def resolve_names(self, table: FileTable) -> "ColumnRoles":
        """Return a copy with the column names exactly as the header of `table` has them."""
        resolved: dict[str, Any] = {}
        for option, names in vars(self).items():
            purpose = f"which --{option} specifies"
            if isinstance(names, str):
                resolved[option] = table.find_column(names, purpose)
            elif names is not None:
                resolved[option] = [table.find_column(name, purpose) for name in names]
        roles = ColumnRoles(**resolved)
        if roles.special_names.count(roles.target) > 1:
            raise ValueError("The target cannot also be the weight, group, category or time.")
        return roles

    def select_features(self, table: FileTable) -> list[str]:
        unused = {self.target, self.weight, self.group, self.time, *self.drop}
        features = [name for name in table.schema.names if name not in unused]
        if unnamed := [name for name in features if re.fullmatch(UNNAMED_PATTERN, name)]:
            warn_at_caller(f"Left out {len(unnamed)} column(s) without a name.")
        return [table.find_column(name, "") for name in features if name not in unnamed]

    def specify_kinds(self, features: list[str], task: str | None) -> dict[str, str | None]:
        """Map each column that needs a kind to the specified one, or to None to infer it."""
        kinds = dict.fromkeys(self.date, "date") | dict.fromkeys(self.text, "text")
        if task is not None:
            kinds[self.target] = "number" if task == "regression" else "text"
        if self.weight is not None:
            kinds[self.weight] = "number"
        names = *features, self.target, self.weight, self.time
        return {name: kinds.get(name) for name in names if name is not None}


@dataclasses.dataclass(frozen=True)
class TrainingTable(LoadedTable):
    y: np.ndarray
    feature_kinds: dict[str, str]
    is_classification: bool
    roles: ColumnRoles
    table_options: TableOptions
    date_columns: Sequence[str] = ()
    """The columns that hold dates, including dropped ones."""

    @classmethod
    def from_file(
        cls, path: str | os.PathLike, roles: ColumnRoles, text_format: TextFormat, task: str | None
    ) -> Self:
        """`task` is "regression", "classification", or None to infer it from the target."""
        table = open_table(path, text_format, roles.names, dict.fromkeys(roles.text, ()))
        roles = roles.resolve_names(table)
        features = roles.select_features(table)
        rows = table.read_rows([*features, *roles.special_names])
        all_kinds = {
            name: kind or ColumnChunk(rows[name], name, table.path, text_format).infer_kind()
            for name, kind in roles.specify_kinds(features, task).items()
        }
        table_format = infer_table_format(table, all_kinds, text_format, [rows])
        parser = _TrainingParser(table_format.create_chunks(rows, table.path), all_kinds, roles)
        values = {name: parser.parse_feature(name) for name in features}
        if empty := [name for name in features if pd.isna(values[name]).all()]:
            warn_at_caller(f"Left out the empty column(s) {format_names(empty)}.")
        kinds = {name: all_kinds[name] for name in features if name not in empty}
        if not kinds:
            raise ValueError(f"{table.path} has no feature column left. Drop fewer columns.")

        X = pd.DataFrame({name: values[name] for name in kinds})
        y = parser.parse_target(task)
        options = TableOptions(
            target=roles.target,
            time=roles.time,
            missing=text_format.missing,
            max_year=text_format.max_year,
            delimiter=table.delimiter,
            columns=describe_formats(parser.chunks, all_kinds),
        )
        dates = [name for name, kind in kinds.items() if kind == "date"]
        dates += _find_date_columns(table, roles.drop, text_format)
        metadata, time = parser.parse_metadata(), roles.time
        times = None if time is None else parser.chunks[time].parse_times(parser.kinds[time])
        loaded = cls(X, y, metadata, kinds, y.dtype == object, roles, options, dates, times=times)
        hint = f"They are left out. If NA or ? is a label, pass {roles.target!r} as --text."
        loaded = loaded.drop_unlabeled_rows(hint)
        if loaded.is_classification and not isinstance(loaded.y[0], str):
            return dataclasses.replace(loaded, y=np.array(loaded.y.tolist()))
        return loaded


@dataclasses.dataclass(frozen=True)
class _TrainingParser:
    chunks: dict[str, ColumnChunk]
    kinds: dict[str, str]
    roles: ColumnRoles

    def parse_feature(self, name: str) -> ColumnValues:
        if self.kinds[name] == "text":
            return self._parse_labels(name)
        try:
            return self.chunks[name].parse_values(self.kinds[name])
        except InvalidCellError as error:
            hint = "If the column holds labels, pass it as --text or --drop."
            raise InvalidCellError(f"{error} {hint}") from None

    def parse_target(self, task: str | None) -> np.ndarray:
        """Return floats for regression, or objects for classification."""
        name = self.roles.target
        if (kind := self.kinds[name]) in ("date", "duration"):
            raise ValueError(f"The target {name!r} is a {kind}. Convert it to a number of days.")
        if kind == "number":
            try:
                numbers = self.chunks[name].parse_numbers()
            except InvalidCellError as error:
                hint = "If the target holds labels, pass --task classification."
                raise InvalidCellError(f"{error} {hint}") from None
            distinct = np.unique(numbers[~np.isnan(numbers)])
            if task or len(distinct) > MAX_INFERRED_CLASS_COUNT or (distinct % 1).any():
                return numbers
        return self._parse_classes(name)

    def parse_metadata(self) -> dict[str, np.ndarray]:
        roles, metadata = self.roles, {}
        if roles.weight is not None:
            metadata["sample_weight"] = self.chunks[roles.weight].parse_numbers()
        if roles.group is not None:
            metadata["groups"] = np.asarray(self._parse_labels(roles.group, verbatim=True))
        if roles.category is not None:
            metadata["categories"] = self._parse_classes(roles.category)
        return metadata

    def _parse_labels(self, name: str, verbatim: bool = False) -> pd.Categorical:
        if name in self.roles.text:
            return self.chunks[name].parse_labels(verbatim=True)
        original = self.chunks[name].parse_labels(verbatim=verbatim)
        labels = merge_case_variants(original)
        differs = np.asarray(original, object) != np.asarray(labels, object)
        changed = np.flatnonzero(differs & original.notna())
        if len(changed):
            warn_at_caller(
                f"In column {name!r}, {len(changed):,} label(s) differ from others only in letter "
                f"case, and are merged: {original[changed[0]]!r} as {labels[changed[0]]!r}. "
                "To keep them separate, pass the column as --text."
            )
        return labels

    def _parse_classes(self, name: str) -> np.ndarray:
        """Convert the labels to integers, unless that would change one, as it would 007."""
        labels = self._parse_labels(name)
        classes: list[object] = list(labels.categories)
        if name not in self.roles.text:
            if pa.types.is_boolean(self.chunks[name].values.type):
                classes = [label == "true" for label in labels.categories]
            elif all(re.fullmatch(INTEGER_PATTERN, label) for label in labels.categories):
                classes = [int(float(label)) for label in labels.categories]
        return np.array([*classes, None], object)[labels.codes]


def _find_date_columns(table: FileTable, names: Sequence[str], options: TextFormat) -> list[str]:
    """Infer from the first rows. An unreadable column is not an error, since it is dropped."""
    names = list(dict.fromkeys(names))
    try:
        head = next(table.scan_batches(names))[:SAMPLE_ROW_COUNT] if names else {}
    except (StopIteration, ValueError):
        return []
    chunks = [ColumnChunk(head[name], name, table.path, options) for name in names]
    return [chunk.name for chunk in chunks if chunk.infer_kind() == "date"]
