"""The base of CSV and workbook readers, which drops unit rows, totals and trailing empty rows."""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.data.labels import format_item_list
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.tables import table
from jaxcp.tables.parsing.column_chunk import ColumnChunk
from jaxcp.tables.parsing.strings import cast_to_strings
from jaxcp.tables.readers import totals
from jaxcp.tables.table import FileTable, KnownLabels, normalize_name
from jaxcp.tables.table_options import TextFormat

NONEMPTY_PATTERN = r"\S|^$"  # An empty cell is null, except in a line of only "".
MIN_DISTINCT_UNIT_COUNT = 2  # One word above numbers may be a typing error, or mean "missing".
UNIT_SYMBOL_PATTERN = r"[\pL\p{Sc}%°]"


class SpreadsheetTable(FileTable):
    """A table that may have been edited by hand. It is read as a single shard."""

    first_row = 0

    def __init__(self, path: Path, text_format: TextFormat, labels: KnownLabels) -> None:
        self.path, self.shards, self._format = path, [self], text_format
        self._labels = {normalize_name(name): levels for name, levels in labels.items()}

    @functools.cached_property
    def header_units(self) -> Mapping[str, str]:
        head: list[pa.RecordBatch] = []
        for batch in self._read_all_rows():
            head.append(batch[: table.SAMPLE_ROW_COUNT])
            if sum(map(len, head)) >= table.SAMPLE_ROW_COUNT:
                break
        if units := self._parse_unit_row(pa.concat_batches(head)) if head else {}:
            message = "Left out the row below the header, which holds the units"
            warn_at_caller(f"{message} {table.format_names(list(units.values()))}.")
        return units

    def read_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows to predict. Sums are computed only once a row is labeled as a total."""

        def filter_batches() -> Iterator[pa.RecordBatch]:
            excluded, start = None, 0
            for batch in self._read_data_rows():
                if excluded is None and totals.has_total_label(batch, self._labels):
                    excluded = self._prediction_totals
                yield _exclude_rows(batch, start, excluded or ())
                start += len(batch)

        return self._select_columns(filter_batches(), names)

    def _scan_training_rows(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        batches = list(self._read_data_rows())
        excluded = _report_totals(totals.find_training_totals(batches, self._labels))
        starts = itertools.accumulate(map(len, batches), initial=0)
        filtered = map(_exclude_rows, batches, starts, itertools.repeat(excluded))
        return self._select_columns(filtered, names)

    @abc.abstractmethod
    def _read_all_rows(self) -> Iterator[pa.RecordBatch]:
        """Yield all columns of all rows below the header."""

    @functools.cached_property
    def _prediction_totals(self) -> list[int]:
        return _report_totals(totals.find_prediction_totals(self._read_data_rows(), self._labels))

    def _parse_unit_row(self, head: pa.RecordBatch) -> dict[str, str]:
        """Return the units in the first row of `head` by column name, or {} for a data row.

        A row of units has no number, date or label: only words above numeric or date columns.
        """
        units = {}
        for name, values in zip(head.schema.names, head.columns, strict=True):
            first = ColumnChunk(values[:1], name, self.path, self._format)
            rest = ColumnChunk(values[1:], name, self.path, self._format)
            if not pc.match_substring_regex(first.texts, rf"\pN|{UNIT_SYMBOL_PATTERN}").true_count:
                continue
            if first.infer_kind() != "text" or normalize_name(name) in self._labels:
                return {}
            if rest.texts.null_count == len(rest.texts) or rest.infer_kind() == "text":
                return {}
            units[name] = first.texts[0].as_py().strip("[]()")
        return units if len(set(units.values())) >= MIN_DISTINCT_UNIT_COUNT else {}

    def _read_data_rows(self) -> Iterator[pa.RecordBatch]:
        skipped_count = 1 if self.header_units else 0
        for batch in _drop_trailing_empty_rows(self._read_all_rows()):
            if len(batch) > skipped_count:
                yield batch[skipped_count:]
            skipped_count = 0

    def _select_columns(
        self, batches: Iterable[pa.RecordBatch], names: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Also drop the empty rows that preceded a final row of totals."""
        indices = self._get_column_indices(names)
        return (batch.select(indices) for batch in _drop_trailing_empty_rows(batches))

    def _get_column_indices(self, names: Sequence[str]) -> list[int]:
        indices = {name: index for index, name in enumerate(self.schema.names)}
        return [indices[name] for name in names]


def _report_totals(row_indices: list[int]) -> list[int]:
    if row_indices:
        row_numbers = format_item_list([str(index + 1) for index in row_indices])
        reason = "hold totals of other rows, or notes below the totals"
        warn_at_caller(f"Left out data row(s) {row_numbers}, which {reason}.")
    return row_indices


def _exclude_rows(batch: pa.RecordBatch, start: int, row_indices: Sequence[int]) -> pa.RecordBatch:
    """`start` is the index of the batch's first row."""
    is_excluded = np.isin(start + np.arange(len(batch)), row_indices)
    return batch.filter(~is_excluded) if is_excluded.any() else batch


def _drop_trailing_empty_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """An empty row before a non-empty one is kept, as a row of missing values."""
    empty: list[pa.RecordBatch] = []
    for batch in batches:
        if end := _find_data_end(batch):
            yield from empty
            yield batch[:end]
            empty = []
        if end < len(batch):
            empty.append(batch[end:])


def _find_data_end(batch: pa.RecordBatch) -> int:
    for start in (max(len(batch) - 1, 0), 0):  # Checking the last row usually suffices.
        columns = map(cast_to_strings, batch[start:].columns)
        masks = (pc.match_substring_regex(texts, NONEMPTY_PATTERN) for texts in columns)
        is_nonempty = functools.reduce(pc.or_kleene, masks)
        if is_nonempty.true_count:
            return start + pc.indices_nonzero(is_nonempty)[-1].as_py() + 1
    return 0
