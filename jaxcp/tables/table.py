"""A table in a file, which every reader implements, and a table that is loaded into memory."""

import abc
import dataclasses
import difflib
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxcp.data.labels import format_item_list
from jaxcp.runtime.user_warnings import warn_at_caller

MAX_BATCH_ROW_COUNT = 2**17
MAX_BATCH_CELL_COUNT = 2**22
MAX_LISTED_NAME_COUNT = 12
SAMPLE_ROW_COUNT = 50

KnownLabels: TypeAlias = Mapping[str, Collection[str]]
"""The columns that are known to hold text, each with the labels that training had in it."""


class Shard(Protocol):
    """Consecutive rows of one file that can be read independently of the preceding rows."""

    @property
    def path(self) -> Path: ...

    @property
    def first_row(self) -> int: ...

    def read_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]: ...


class FileTable(abc.ABC):
    path: Path
    schema: pa.Schema
    shards: Sequence[Shard]
    row_count: int | None = None
    missing_column_hint = ""
    """Appended to the error message when a column is not found."""
    delimiter: str | None = None
    """None unless the table is delimited text."""

    @property
    def header_units(self) -> Mapping[str, str]:
        """The entries of a row of units below the header, by column name."""
        return {}

    def find_column(self, name: str, purpose: str) -> str:
        """Return the header's form of `name`. An exact match wins over a normalized one."""
        names, key = self.schema.names, normalize_name(name)
        matches = [name] * len(self.schema.get_all_field_indices(name))
        matches = matches or [other for other in names if normalize_name(other) == key]
        if len(matches) > 1:
            raise ValueError(f"{self.path} has several columns named {name!r}. Rename all but one.")
        if not matches:
            similar = difflib.get_close_matches(name, names, 1, 0.7)
            hint = "".join(f" Is it {other!r}?" for other in similar) + self.missing_column_hint
            listing = f"Its columns are {format_names(names)}."
            raise ValueError(f"{self.path} has no column {name!r}, {purpose}.{hint} {listing}")
        return matches[0]

    def scan_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for shard in self.shards:
            yield from shard.read_batches(names)

    def read_rows(self, names: Sequence[str]) -> pa.RecordBatch:
        """Return the rows to fit or test a model on, with each of `names` once."""
        names = list(dict.fromkeys(names))
        parts = list(map(pa.table, self._scan_training_rows(names)))
        if not sum(map(len, parts)):
            raise ValueError(f"{self.path} has no rows. Pass a table with data rows.")
        try:
            merged = pa.concat_tables(parts, promote_options="permissive")
        except pa.ArrowException as error:
            message = f"The files in {self.path} have incompatible types ({error}). Use one schema."
            raise ValueError(message) from None
        return pa.record_batch([column.combine_chunks() for column in merged.columns], names)

    def _scan_training_rows(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.scan_batches(names)


def get_batch_row_count(column_count: int) -> int:
    """Return a power of two, so that a batch splits into the model's chunks without padding."""
    power_of_two = 1 << (MAX_BATCH_CELL_COUNT // column_count).bit_length() >> 1
    return min(MAX_BATCH_ROW_COUNT, power_of_two) or 1


def format_names(names: Sequence) -> str:
    return format_item_list([f"{name!r:.80}" for name in names], MAX_LISTED_NAME_COUNT)


def normalize_name(name: str) -> str:
    """Fold letter case, and treat underscores and runs of whitespace as one space."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


@dataclasses.dataclass(frozen=True)
class LoadedTable:
    X: pd.DataFrame
    """Its index is each row's zero-based position among the file's data rows."""
    y: np.ndarray | None
    """NaN or None marks a missing target."""
    metadata: dict[str, np.ndarray]
    """Those of `sample_weight`, `groups` and `categories` that the table has."""
    times: pd.Index | None = dataclasses.field(default=None, kw_only=True)

    def take_rows(self, indices: np.ndarray) -> Self:
        X, y = self.X.iloc[indices], None if self.y is None else self.y[indices]
        times = None if self.times is None else self.times[indices]
        metadata = {name: values[indices] for name, values in self.metadata.items()}
        return dataclasses.replace(self, X=X, y=y, metadata=metadata, times=times)

    def drop_unlabeled_rows(self, hint: str) -> Self:
        """Drop the rows without a target, with a warning that ends in `hint`."""
        indices, row_count = np.flatnonzero(~pd.isna(self.y)), len(self.X)
        if not len(indices):
            raise ValueError("The target is missing in every row. Check the --target column.")
        if dropped_count := row_count - len(indices):
            message = f"{dropped_count:,} of {row_count:,} rows have no target. {hint}"
            warn_at_caller(message)
        return self.take_rows(indices)
