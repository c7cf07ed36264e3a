"""Selects the reader for a path."""

import os
from collections.abc import Collection

from jaxcp.tables.paths import PARQUET_SUFFIXES, resolve_local_path
from jaxcp.tables.readers.csv_table import CsvTable
from jaxcp.tables.readers.parquet_table import ParquetTable
from jaxcp.tables.readers.workbook_table import WorkbookTable
from jaxcp.tables.table import FileTable, KnownLabels
from jaxcp.tables.table_options import TextFormat

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_table(
    source: str | os.PathLike,
    text_format: TextFormat,
    expected_names: Collection[str] = (),
    labels: KnownLabels | None = None,
) -> FileTable:
    """Open a table. `expected_names` identify the header row and, in a workbook, the sheet.

    `labels` prevents a data row from being mistaken for a row of units or of totals.
    """
    path = resolve_local_path(source)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory at {source}.")
    if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        return ParquetTable(path)
    if not path.is_file():
        raise ValueError(f"{source} is not a regular file. Save the table as one.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return WorkbookTable(path, text_format, expected_names, labels or {})
    return CsvTable(path, text_format, expected_names, labels or {})
