"""Writes record batches as Parquet, CSV or TSV."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxcp.tables.parsing.strings import cast_to_strings
from jaxcp.tables.paths import PARQUET_SUFFIXES

SUFFIX_DELIMITERS = {".csv": ",", ".tsv": "\t"}
QUOTING_PATTERN = r'[",;\t\r\n]'  # A spreadsheet may assume any of these delimiters.
FORMULA_PATTERN = r"^([\t\r]|[\s\pZ]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
SIGNED_NUMBER = r"^ *[+-](\p{Sc}?[.,]?\d+([.,']\d+|\pZ\d{3})*\.?([eE][+-]?\d+)?\pZ?[%\p{Sc}]?)? *$"


def get_output_delimiter(output: str | os.PathLike) -> str | None:
    """Return the delimiter for the suffix of `output`, or None for Parquet."""
    suffix = Path(output).suffix.lower()
    if suffix not in (*SUFFIX_DELIMITERS, *PARQUET_SUFFIXES):
        raise ValueError(f"The output {output} must end in .csv, .tsv or .parquet.")
    return SUFFIX_DELIMITERS.get(suffix)


@contextlib.contextmanager
def open_batch_writer(
    file: BinaryIO, schema: pa.Schema, delimiter: str | None
) -> Iterator[Callable[[pa.RecordBatch], Any]]:
    """Yield a function that appends a batch to `file`."""
    if delimiter is None:
        # Floats rarely repeat, so dictionary encoding would only slow them down.
        encoded_names = [field.name for field in schema if not pa.types.is_floating(field.type)]
        with pq.ParquetWriter(file, schema, use_dictionary=encoded_names) as writer:
            yield writer.write_batch
        return
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        raise ValueError(f"Column {nested[0]!r} is nested, which CSV cannot store. Use Parquet.")
    file.write(_encode_lines([pa.array([name]) for name in schema.names], delimiter))
    yield lambda batch: file.write(_encode_lines(batch.columns, delimiter))


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each text that a spreadsheet would evaluate, except to a number."""
    is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
    if not is_formula.true_count:
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, SIGNED_NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _encode_lines(columns: list[pa.Array], delimiter: str) -> bytes:
    """Quote only where necessary. Arrow's CSV writer would quote every string."""

    def format_cells(column: pa.Array) -> pa.Array:
        texts = cast_to_strings(column).fill_null("")
        if pa.types.is_floating(column.type):
            return texts
        texts = _escape_formulas(texts)
        enclosed = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(texts, QUOTING_PATTERN), enclosed, texts)

    lines = pc.binary_join_element_wise(*map(format_cells, columns), delimiter)
    return "\n".join([*lines.to_pylist(), ""]).encode()
