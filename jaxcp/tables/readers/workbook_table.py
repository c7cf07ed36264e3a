"""Reads one sheet of an Excel or OpenDocument workbook into memory."""

import datetime
import posixpath
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from jaxcp.tables.readers.header import MAX_HEADER_ROWS, Header, find_header
from jaxcp.tables.readers.spreadsheet_table import SpreadsheetTable
from jaxcp.tables.table import KnownLabels, format_names
from jaxcp.tables.table_options import TextFormat

CellIndex: TypeAlias = tuple[int, int]
"""A zero-based row index and column index."""
CellRange: TypeAlias = tuple[CellIndex, CellIndex]
"""The first and the last cell."""

MARKUP_ERRORS = ElementTree.ParseError, KeyError, zipfile.BadZipFile, zlib.error
TABLE_XMLNS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
OFFICE_XMLNS = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


class Worksheet(NamedTuple):
    name: str
    header: Header
    rows: list[list[Any]]
    """All cells from A1. `header.row_index` is an index into this list."""
    merged_ranges: Sequence[CellRange]


class WorkbookTable(SpreadsheetTable):
    missing_column_hint = " If many rows precede the header, pass --skip with their count."

    def __init__(
        self, path: Path, text_format: TextFormat, names: Collection[str], labels: KnownLabels
    ) -> None:
        super().__init__(path, text_format, labels)
        try:
            sheet = _select_sheet(list(_read_sheets(path, text_format, names)), path)
            markup = _read_sheet_markup(path, sheet.name)
        except (CalamineError, *MARKUP_ERRORS) as error:
            message = f"{path} cannot be read as a workbook ({error}). Save it again."
            raise ValueError(message) from None
        header_index = _fill_merged_cells(sheet, [*sheet.merged_ranges, *markup.merged_ranges])
        names = [str(_restore_integer(cell)).strip() for cell in sheet.rows[header_index]]
        data_rows = sheet.rows[header_index + 1 :]
        columns = [_create_column([row[index] for row in data_rows]) for index in range(len(names))]
        self._batch = pa.record_batch(columns, names)
        self.schema = self._batch.schema
        uncached = reversed(markup.uncached_formulas)
        self._first_uncached_rows = {column: row for row, column in uncached if row > header_index}

    def _read_all_rows(self) -> Iterator[pa.RecordBatch]:
        yield self._batch

    def _get_column_indices(self, names: Sequence[str]) -> list[int]:
        indices = super()._get_column_indices(names)
        for name, index in zip(names, indices, strict=True):
            if index in self._first_uncached_rows:
                raise ValueError(
                    f"Row {self._first_uncached_rows[index] + 1} of {self.path} has a formula "
                    f"without a computed value in column {name!r}. Open the workbook in a "
                    "spreadsheet program, recalculate it and save it."
                )
        return indices


def _read_sheets(
    path: Path, text_format: TextFormat, expected_names: Collection[str]
) -> Iterator[Worksheet]:
    with CalamineWorkbook.from_path(path) as book:
        names = [info.name for info in book.sheets_metadata if info.typ == SheetTypeEnum.WorkSheet]
        if text_format.sheet not in (None, *names):
            hint = f"Pass one of {format_names(names)}."
            raise ValueError(f"--sheet is {text_format.sheet!r}. {hint}")
        skip, has_merged_ranges = text_format.skip, not _is_open_document(path)
        for name in [text_format.sheet] if text_format.sheet else names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=has_merged_ranges)
            rows = sheet.to_python(skip_empty_area=False)
            first_rows = rows[skip : skip + MAX_HEADER_ROWS]
            head = [[str(_restore_integer(cell)) for cell in row] for row in first_rows]
            if header := find_header(head, expected_names):
                header = header._replace(row_index=skip + header.row_index)
                merged_ranges = sheet.merged_cell_ranges if has_merged_ranges else []
                yield Worksheet(name, header, rows, merged_ranges)


def _fill_merged_cells(sheet: Worksheet, merged_ranges: Sequence[CellRange]) -> int:
    """Copy each merged range's value to its cells, and return the header's last row index.

    A range is not filled sideways in the header, or if it is the only value in its row (a note).
    """
    rows, header_index = sheet.rows, sheet.header.row_index
    header_ends = [end for (start, _), (end, _) in merged_ranges if start <= header_index <= end]
    header_index = min(max([header_index, *header_ends]), len(rows) - 1)
    for (top, left), (bottom, right) in sorted(merged_ranges):
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value = rows[top][left]
        if top <= header_index or sum(cell != "" for cell in rows[top]) == 1:
            right = left
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = [value] * len(row[left : right + 1])
    return header_index


def _select_sheet(sheets: list[Worksheet], path: Path) -> Worksheet:
    if not sheets:
        raise ValueError(f"{path} is empty. Pass a table with a header and rows.")
    best = max(sheets, key=lambda sheet: sheet.header.score)
    match_count = best.header.score.match_count
    tied_names = [sheet.name for sheet in sheets if sheet.header.score.match_count == match_count]
    if match_count and len(tied_names) > 1:
        names = format_names(tied_names)
        raise ValueError(f"The sheets {names} of {path} all match. Select one with --sheet.")
    return best


def _create_column(cells: list[object]) -> pa.Array:
    """Keep the cells' type if they have only one. Mixed types become strings, as in a CSV file."""
    values = [None if cell == "" else _restore_integer(cell) for cell in cells]
    types = {type(value) for value in values if value is not None}
    if len(types) <= 1 or types == {int, float}:
        return pa.array(values)
    texts = pa.array([None if value is None else str(value) for value in values])
    return texts.cast(pa.timestamp("us")) if types == {datetime.date, datetime.datetime} else texts


def _restore_integer(cell: object) -> object:
    """Convert a whole float to int, since a workbook stores integers as floats."""
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if is_whole else cell  # type: ignore[call-overload]


class SheetMarkup(NamedTuple):
    """What python-calamine omits, and is read from the workbook's XML instead."""

    uncached_formulas: list[CellIndex]
    """The formulas whose results the file does not store, in row order."""
    merged_ranges: list[CellRange]
    """Only for OpenDocument. python-calamine reports those of the other formats."""


def _is_open_document(path: Path) -> bool:
    return path.suffix.lower() == ".ods"


def _read_sheet_markup(path: Path, sheet_name: str) -> SheetMarkup:
    if path.suffix.lower() in (".xls", ".xlsb"):  # These binary formats store every result.
        return SheetMarkup([], [])
    with zipfile.ZipFile(path) as archive:
        if _is_open_document(path):
            return _read_open_document_markup(archive, sheet_name)
        return SheetMarkup(_find_uncached_xlsx_formulas(archive, sheet_name), [])


def _find_uncached_xlsx_formulas(archive: zipfile.ZipFile, sheet_name: str) -> list[CellIndex]:
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    contents = archive.read(_find_sheet_path(archive, workbook, sheet_name))
    if not re.search(rb"[<:]f[\s>/]", contents):
        return []
    results: dict[CellIndex, str | None] = {}
    row_index = -1
    for row in ElementTree.fromstring(contents).iterfind("{*}sheetData/{*}row"):
        row_index, column_index = int(row.get("r", row_index + 2)) - 1, -1
        for cell in row.iterfind("{*}c"):
            reference = cell.get("r")
            column_index = _parse_column_index(reference) if reference else column_index + 1
            if cell.find("{*}f") is not None:
                text = cell.findtext("{*}v", cell.findtext("{*}is"))
                results[row_index, column_index] = text if cell.get("t") == "str" else text or None
    # XlsxWriter stores 0 for every formula, and requests a recalculation.
    is_stale = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    has_placeholders = is_stale and set(results.values()) <= {"0", None}
    return [index for index, result in results.items() if result is None or has_placeholders]


def _find_sheet_path(archive: zipfile.ZipFile, workbook: ElementTree.Element, name: str) -> str:
    sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind("{*}sheets/{*}sheet")}
    attributes = {key.rpartition("}")[2]: value for key, value in sheets[name].items()}
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {item.get("Id"): item.get("Target", "") for item in relationships}
    return posixpath.normpath(posixpath.join("/xl", targets[attributes["id"]])).lstrip("/")


def _parse_column_index(reference: str) -> int:
    """Return 0 for "A7" and 26 for "AA7"."""
    letters = reference.upper().rstrip("0123456789")[::-1]
    return sum((ord(letter) - ord("@")) * 26**power for power, letter in enumerate(letters)) - 1


def _read_open_document_markup(archive: zipfile.ZipFile, sheet_name: str) -> SheetMarkup:
    def get_count(element: ElementTree.Element, name: str) -> int:
        return int(element.get(f"{TABLE_XMLNS}number-{name}", 1))

    document = ElementTree.fromstring(archive.read("content.xml"))
    sheets = {t.get(f"{TABLE_XMLNS}name"): t for t in document.iter(f"{TABLE_XMLNS}table")}
    markup, top = SheetMarkup([], []), 0
    for row in sheets[sheet_name].iter(f"{TABLE_XMLNS}table-row"):
        left = 0
        for cell in row:
            bottom = top + get_count(cell, "rows-spanned") - 1
            right = left + get_count(cell, "columns-spanned") - 1
            if (bottom, right) != (top, left):
                markup.merged_ranges.append(((top, left), (bottom, right)))
            office_keys = [key for key in cell.attrib if key.startswith(OFFICE_XMLNS)]
            has_result = len(cell) or not all(key.endswith("type") for key in office_keys)
            if cell.get(f"{TABLE_XMLNS}formula") and not has_result:
                markup.uncached_formulas.append((top, left))
            left += get_count(cell, "columns-repeated")
        top += get_count(row, "rows-repeated")
    return markup
