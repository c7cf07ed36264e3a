"""Infers each column's decimal mark or date order."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.tables.parsing.column_chunk import ColumnChunk, InvalidCellError
from jaxcp.tables.parsing.dates import get_day_texts, list_date_formats, parse_dates
from jaxcp.tables.parsing.numbers import list_number_formats, parse_numbers
from jaxcp.tables.parsing.strings import is_string_type
from jaxcp.tables.table import FileTable
from jaxcp.tables.table_options import ColumnFormat, TextFormat

SEPARATORS = {"number": ".,", "date": "./-"}


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """The formats and units with which to parse any batch of one table."""

    default_format: TextFormat
    inferred_formats: Mapping[str, TextFormat]
    """The format of each column that stores numbers or dates as strings."""
    header_units: Mapping[str, str]
    training_formats: Mapping[str, ColumnFormat]
    """Keyed by the table's column names, and empty for the training table itself."""

    def create_chunk(
        self, batch: pa.RecordBatch, name: str, path: Path, first_row: int = 0
    ) -> ColumnChunk:
        text_format = self.inferred_formats.get(name, self.default_format)
        unit, training_format = self.header_units.get(name, ""), self.training_formats.get(name)
        return ColumnChunk(batch[name], name, path, text_format, first_row, unit, training_format)

    def create_chunks(
        self, batch: pa.RecordBatch, path: Path, first_row: int = 0
    ) -> dict[str, ColumnChunk]:
        return {n: self.create_chunk(batch, n, path, first_row) for n in batch.schema.names}


def infer_table_format(
    table: FileTable,
    kinds: Mapping[str, str],
    options: TextFormat,
    batches: Iterable[pa.RecordBatch],
    training_formats: Mapping[str, ColumnFormat] | None = None,
    training_delimiter: str | None = None,
) -> TableFormat:
    """Consume `batches` until every column in `kinds` is resolved, or raise `InvalidCellError`."""
    trained, default = training_formats or {}, ColumnFormat()
    inferences = {
        name: _FormatInference(kind, options, table.delimiter, trained.get(name, default))
        for name, kind in kinds.items()
        if kind in SEPARATORS and is_string_type(table.schema.field(name).type)
    }
    first_row, resolved = 0, dict[str, TextFormat | None]()
    for batch in batches if inferences else ():
        for name, inference in inferences.items():
            cells = ColumnChunk(batch[name], name, table.path, options, first_row)
            inference.update_candidates(cells)
        first_row += len(batch)
        proven = [inference for inference in inferences.values() if len(inference.candidates) == 1]
        proven_formats = {inference.candidates[0] for inference in proven}
        has_conflict = any(inference.contradicts_training() for inference in proven)
        matches_training = table.delimiter == training_delimiter and not has_conflict
        resolved = {
            name: inference.resolve_format(proven_formats, matches_training)
            for name, inference in inferences.items()
        }
        if all(resolved.values()):
            break
    formats = {name: resolved[name] or inferences[name].raise_ambiguity() for name in resolved}
    return TableFormat(options, formats, table.header_units, trained)


def describe_formats(chunks: dict[str, ColumnChunk], kinds: dict[str, str]) -> dict:
    """Return the `ColumnFormat` of each numeric or date column of the training table."""
    return {n: _describe_format(chunks[n], kind) for n, kind in kinds.items() if kind in SEPARATORS}


def _describe_format(cells: ColumnChunk, kind: str) -> ColumnFormat:
    text_format = cells.text_format
    separators = _find_separators(cells.texts, kind) if is_string_type(cells.values.type) else ""
    if kind == "date":
        return ColumnFormat(date_format=text_format.date_format, separators=separators)
    unit = cells.unit or cells.header_unit
    return ColumnFormat(text_format.decimal, text_format.thousands, None, separators, unit)


@dataclasses.dataclass
class _FormatInference:
    """The formats that are consistent with the cells of one column so far."""

    kind: str
    options: TextFormat
    delimiter: str | None
    training: ColumnFormat
    candidates: list[TextFormat] = dataclasses.field(default_factory=list)
    """The formats that parse the most cells."""
    has_eliminated: bool = False
    """Whether a cell has eliminated a candidate."""
    ambiguous_cell: str | None = None
    """The location of a cell that the candidates parse differently."""
    ambiguous_separators: set[str] = dataclasses.field(default_factory=set)

    def update_candidates(self, cells: ColumnChunk) -> None:
        if len(self.candidates) == 1:
            return
        candidates = self.candidates or self._create_candidates(cells.texts)
        parsed = {candidate: self._parse_texts(cells.texts, candidate) for candidate in candidates}
        max_count = max(values.count() for values in parsed.values())
        self.candidates = [key for key, values in parsed.items() if values.count() == max_count]
        self.has_eliminated |= len(self.candidates) < len(parsed)
        values = pd.concat([parsed[candidate] for candidate in self.candidates], axis=1)
        differs = pa.array(values.min(axis=1) < values.max(axis=1))
        if self.kind == "number" and not self._may_group_with_points():
            differs = pc.and_(differs, pc.match_substring(cells.texts, ",").fill_null(False))
        if differs.true_count:
            row_index, texts = pc.index(differs, True).as_py(), cells.texts.filter(differs)
            self.ambiguous_cell = self.ambiguous_cell or cells.describe_cell(row_index)
            self.ambiguous_separators |= set(_find_separators(texts, self.kind))

    def contradicts_training(self) -> bool:
        was_text = self.training.decimal or self.training.date_format
        return bool(was_text) and self._find_training_candidate() is None

    def resolve_format(
        self, proven_formats: set[TextFormat], matches_training: bool
    ) -> TextFormat | None:
        """Use the column's cells, else its format in training, else the other columns' format.

        The training format applies only to separators that the training column had, and only if
        the table `matches_training` in its delimiter and in all its unambiguous columns.
        """
        if len(self.candidates) == 1:
            return self.candidates[0]
        has_known_separators = self.ambiguous_separators <= set(self.training.separators)
        applies = matches_training and has_known_separators and self.ambiguous_cell
        if applies and (candidate := self._find_training_candidate()):
            return candidate
        if len(shared := proven_formats.intersection(self.candidates)) == 1:
            return shared.pop()
        if self.ambiguous_cell:
            return None
        return self.candidates[0] if self.has_eliminated else self.options

    def raise_ambiguity(self) -> NoReturn:
        flag = f"--{self._field.replace('_', '-')}"
        options = dict.fromkeys(f"{flag} {getattr(c, self._field)}" for c in self.candidates)
        raise InvalidCellError(
            f"{self.ambiguous_cell}, which can be read in more than one way, and no other cell "
            f"determines the format. Pass `{'` or `'.join(options)}`."
        )

    def _create_candidates(self, texts: pa.Array) -> list[TextFormat]:
        """Return the standard formats, and any nonstandard one that was specified for training."""
        options, training = self.options, self.training
        if self.kind == "date":
            return list_date_formats(options, texts, training.date_format)
        is_standard = {training.decimal, training.thousands} <= {None, ".", ","}
        if is_standard or options.decimal or options.thousands:
            return list_number_formats(options)
        marks: dict[str, Any] = {"decimal": training.decimal, "thousands": training.thousands}
        return [dataclasses.replace(options, **marks), *list_number_formats(options)]

    @property
    def _field(self) -> str:
        """The option in which the candidates differ."""
        return "date_format" if self.kind == "date" else "decimal"

    def _find_training_candidate(self) -> TextFormat | None:
        expected = getattr(self.training, self._field)
        return next((c for c in self.candidates if getattr(c, self._field) == expected), None)

    def _may_group_with_points(self) -> bool:
        """Whether 1.234 may be 1234. Otherwise the point is the decimal mark, by convention."""
        if self.training.decimal == ",":
            return self.delimiter != "," or "." in self.training.separators
        return self.delimiter == ";"

    def _parse_texts(self, texts: pa.Array, text_format: TextFormat) -> pd.Series:
        if self.kind == "date":
            return parse_dates(texts, text_format)
        return parse_numbers(texts, text_format).to_pandas()


def _find_separators(texts: pa.Array, kind: str) -> str:
    texts = get_day_texts(texts) if kind == "date" else texts
    return "".join(mark for mark in SEPARATORS[kind] if pc.match_substring(texts, mark).true_count)
