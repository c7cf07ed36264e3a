"""Reads a Parquet file, or a directory of them with optional Hive partitions (`column=value`).

`pyarrow.dataset` only parses the partitions. Its reader fails on a partition column that the files
also store, and fills a column that one file lacks with nulls.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from jaxcp.tables.parsing.strings import is_binary_type, is_string_type
from jaxcp.tables.paths import walk_paths
from jaxcp.tables.table import FileTable, get_batch_row_count

SHARD_ROW_COUNT = 2**20
READ_BUFFER_BYTES = 2**18

# Until pandas has converted a period, Arrow reads periods and intervals as their raw storage.
pa.array(pd.array([], "period[D]"))


@dataclasses.dataclass(frozen=True)
class ParquetShard:
    path: Path
    first_row: int
    row_groups: range
    keys: dict[str, str | None]
    """The partition columns, from the names of the file's parent directories."""

    def read_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with _open_parquet(self.path) as file:
            present = set(file.schema_arrow.names)
            stored = [name for name in names if name in present]
            if absent := set(names) - present - set(self.keys):
                raise ValueError(
                    f"{self.path} lacks the column {min(absent)!r}, which other files have. "
                    "Write every file with the same columns, or exclude it with --drop."
                )
            batch_size = get_batch_row_count(len(names))
            for batch in file.iter_batches(batch_size, list(self.row_groups), stored):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name in set(names) - present:
                    columns[name] = pa.repeat(pa.scalar(self.keys[name], pa.string()), len(batch))
                yield pa.record_batch([columns[name] for name in names], list(names))


class ParquetTable(FileTable):
    def __init__(self, path: Path) -> None:
        self.path, self.row_count = path, 0
        shards: list[ParquetShard] = []
        schemas = []
        for file_path in _list_files(path) if path.is_dir() else [path]:
            keys = _parse_partition_keys(file_path.relative_to(path))
            with _open_parquet(file_path) as file:
                schema, metadata = file.schema_arrow, file.metadata
            added = [pa.field(key, pa.string()) for key in keys if key not in schema.names]
            schemas.append(pa.schema([*schema, *added]))
            shards += _split_into_shards(file_path, metadata, keys)
            self.row_count += metadata.num_rows
        self.shards, self.schema = shards, _merge_schemas(schemas)


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    # Without a buffer, or with pre_buffer, memory grows with the size of a row group.
    try:
        source = pa.OSFile(str(path))
        with pq.ParquetFile(source, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _list_files(directory: Path) -> list[Path]:
    """List the files in natural order (part.2 before part.10). A broken link fails when opened."""
    files = [path for path in walk_paths(directory) if path.is_file() or not path.exists()]
    if not files:
        raise ValueError(f"{directory} contains no files. Pass a file or a Parquet directory.")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _parse_partition_keys(relative: Path) -> dict[str, str | None]:
    """Every partition column is a string, since type inference would parse 007 as 7."""
    names = (part.partition("=")[0] for part in relative.parent.parts if "=" in part)
    types = dict.fromkeys(map(urllib.parse.unquote, names), pa.string())
    keys = ds.get_partition_keys(ds.HivePartitioning(pa.schema(types)).parse(relative.as_posix()))
    return {name: keys[name] for name in types}


def _split_into_shards(path: Path, metadata: pq.FileMetaData, keys: dict) -> Iterator[ParquetShard]:
    first_group = first_row = end_row = 0
    for end_group in range(1, metadata.num_row_groups + 1):
        end_row += metadata.row_group(end_group - 1).num_rows
        if end_row - first_row >= SHARD_ROW_COUNT or end_group == metadata.num_row_groups:
            yield ParquetShard(path, first_row, range(first_group, end_group), keys)
            first_group, first_row = end_group, end_row


def _merge_schemas(schemas: list[pa.Schema]) -> pa.Schema:
    """Return the union of the columns. A duplicate name is preserved, to be rejected on lookup."""
    types = collections.defaultdict[str, list[pa.DataType]](list)
    for field in itertools.chain(*schemas):
        if field.type not in types[field.name]:
            types[field.name].append(field.type)
    in_first = set(schemas[0].names)
    names = [*schemas[0].names, *(name for name in types if name not in in_first)]
    # Incompatible types matter only for a --keep column. String is the best fallback.
    return pa.schema((name, _promote_types(types[name]) or pa.string()) for name in names)


def _promote_types(types: list[pa.DataType]) -> pa.DataType | None:
    """Return the type to which all `types` can be promoted, or None."""
    if len(types) > 1:
        types = [dtype.value_type if pa.types.is_dictionary(dtype) else dtype for dtype in types]
    try:
        schemas = [pa.schema([("", dtype)]) for dtype in types]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None


def cast_to_common_type(values: pa.Array, field: pa.Field, path: Path) -> pa.Array:
    """Cast one file's `values` to the type of `field`, or raise if that would change any value."""
    if values.type == field.type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    # Arrow allows these promotions, although they round a decimal or turn text into bytes.
    rounds = pa.types.is_decimal(values.type) and pa.types.is_floating(field.type)
    is_lossy = rounds or (is_string_type(values.type) and is_binary_type(field.type))
    if not is_lossy and _promote_types([values.type, field.type]) == field.type:
        with contextlib.suppress(pa.ArrowException):
            return values.cast(field.type)
    raise ValueError(
        f"Column {field.name!r} is {values.type} in {path}, but of another type in other files, "
        "so keeping it would change its values. Write every file with the same types."
    )
