"""Reads delimited text. Cells stay strings until their column's kind is known."""

import codecs
import contextlib
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxcp.tables.readers.header import MAX_HEADER_ROWS, Header, find_header, is_blank
from jaxcp.tables.readers.spreadsheet_table import SpreadsheetTable
from jaxcp.tables.table import KnownLabels, get_batch_row_count
from jaxcp.tables.table_options import TextFormat

DELIMITERS = ",;\t|"
EMPTY_AS_NULL = {"null_values": [""], "strings_can_be_null": True}
# utf-8-sig drops a byte-order mark. cp1252 adds the characters, such as €, that Windows writes.
CODEC_MAP = {"utf-8": "utf-8-sig", "iso8859-1": "cp1252"}

csv.field_size_limit(max(csv.field_size_limit(), 2**24))


class CsvLayout(NamedTuple):
    """The header and the first rows of a file, as split by one candidate delimiter."""

    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter."""
    header: Header
    header_end_line: int
    data_rows: list[list[str]]

    @classmethod
    def parse(cls, lines: list[str], delimiter: str, names: Collection[str]) -> "CsvLayout | None":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows, ends = [], []
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
        if (header := find_header(rows, names)) is None:
            return None
        end = ends[header.row_index]
        is_spaced = lines[end - 1].count(f"{delimiter} ") >= max(len(header.names) - 1, 1)
        data_rows = [row for row in rows[header.row_index + 1 :] if not is_blank(row)]
        return cls(delimiter, is_spaced, header, end, data_rows)

    def get_names(self) -> list[str]:
        """Return one name per field of a row, even if the header has one field more or fewer."""
        names, rows = self.header.names, self.data_rows
        widths = set(map(len, rows))
        if widths == {len(names) - 1} and not names[-1]:
            return names[:-1]
        if widths == {len(names) + 1} and is_blank([row[-1] for row in rows]):
            return [*names, ""]
        is_numbered = all(row[0].strip() == str(number) for number, row in enumerate(rows, 1))
        return ["", *names] if widths == {len(names) + 1} and is_numbered else names


class CsvTable(SpreadsheetTable):
    missing_column_hint = (
        " If many lines precede the header, pass --skip with their count. If the names are split "
        "incorrectly, pass --delimiter."
    )

    def __init__(
        self, path: Path, text_format: TextFormat, names: Collection[str], labels: KnownLabels
    ) -> None:
        super().__init__(path, text_format, labels)
        with self._open_lines() as lines:
            head = list(itertools.islice(lines, MAX_HEADER_ROWS))
            declared = re.match(r'"?sep=(.)', "".join(head[:1]), re.IGNORECASE)
            delimiters = text_format.delimiter or (declared[1] if declared else DELIMITERS)
            layouts = [CsvLayout.parse(head, delimiter, names) for delimiter in delimiters]
        if not any(layouts):
            raise ValueError(f"{path} is empty. Pass a table with a header and rows.")
        self._layout = max(filter(None, layouts), key=lambda layout: layout.header.score)
        self.schema = pa.schema((name, pa.string()) for name in self._layout.get_names())
        self.delimiter = self._layout.delimiter

    def _read_all_rows(self) -> Iterator[pa.RecordBatch]:
        line_offset = self._format.skip + self._layout.header_end_line
        with self._open_lines() as lines:
            rest = itertools.islice(lines, self._layout.header_end_line, None)
            while block := list(itertools.islice(rest, get_batch_row_count(len(self.schema)))):
                batch, line_count = self._parse_with_arrow(block), len(block)
                if batch is None:
                    remaining = itertools.chain(block, rest)
                    batch, line_count = self._parse_with_csv(remaining, len(block), line_offset)
                line_offset += line_count
                yield batch

    def _parse_with_arrow(self, block: list[str]) -> pa.RecordBatch | None:
        """Parse with Arrow if each line is one row, else return None.

        Arrow is fast, but after an unbalanced quote it would silently merge the following rows.
        """
        text, separator = "".join(block), re.escape(self._layout.delimiter)
        if self._layout.is_spaced or len(self.schema) == 1:
            return None
        field = rf'("([^"\r\n]|"")*"|[^"\r\n{separator}]*)'
        well_quoted = rf"^({field}[\r\n{separator}])*{field}$"
        if '"' in text and not pc.match_substring_regex(text, well_quoted).as_py():
            return None
        types = {str(index): pa.string() for index in range(len(self.schema))}
        options = {
            "read_options": pyarrow.csv.ReadOptions(column_names=list(types)),
            "parse_options": pyarrow.csv.ParseOptions(delimiter=self._layout.delimiter),
            "convert_options": pyarrow.csv.ConvertOptions(column_types=types, **EMPTY_AS_NULL),
        }
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(text.encode()), **options)
        except ValueError:
            return None
        return pa.record_batch([column.combine_chunks() for column in table.columns], self.schema)

    def _parse_with_csv(
        self, lines: Iterable[str], line_count: int, line_offset: int
    ) -> tuple[pa.RecordBatch, int]:
        """Return the rows that start in the first `line_count` lines, and the lines consumed."""
        rows, width = list[list[str | None]](), len(self.schema)
        delimiter, is_spaced = self._layout.delimiter, self._layout.is_spaced
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        while reader.line_num < line_count:
            line = line_offset + reader.line_num + 1
            try:
                row = next(reader)
            except csv.Error:
                raise ValueError(
                    f"Line {line} of {self.path} has a quote that is never closed, or text after "
                    'a closing quote. Write a quote inside a value as "".'
                ) from None
            if len(row) == width:
                # In a single column, "" distinguishes a missing value from a blank line.
                rows.append([cell or None for cell in row] if width > 1 else [row[0]])
            elif not is_blank(row):
                raise ValueError(
                    f"Line {line} of {self.path} has {len(row)} fields, but the header has "
                    f"{width}. Complete or remove the line, put quotes around a value that holds "
                    "the delimiter, and add a header for any column of row names."
                )
            elif width == 1 or len(row) > 1:
                rows.append([None] * width)
        columns = [[row[index] for row in rows] for index in range(width)]
        return pa.record_batch(columns, self.schema), reader.line_num

    @contextlib.contextmanager
    def _open_lines(self) -> Iterator[Iterator[str]]:
        codec = codecs.lookup(self._format.encoding).name
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, "rt", encoding=CODEC_MAP.get(codec, codec), newline="") as file:
                yield itertools.islice(file, self._format.skip, None)
        except UnicodeError:
            raise ValueError(
                f"{self.path} is not text in the encoding {self._format.encoding}. Specify its "
                "encoding with --encoding (Excel writes cp1252 or utf-16), or save it as UTF-8 CSV."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path} is damaged ({error}). Copy it again.") from None
        except csv.Error as error:
            raise ValueError(f"{self.path} is not CSV ({error}). Save it as CSV.") from None
