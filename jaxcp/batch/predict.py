"""Scores a table file of any size in batches, and writes the results to another file."""

import contextlib
import os
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from jaxcp.batch.scorer import TableScorer
from jaxcp.conformal.ranks import parse_levels
from jaxcp.estimators.persistence import strip_training_estimators
from jaxcp.runtime.atomic_write import open_atomic
from jaxcp.tables.new_table import InputParser, infer_new_table_format, open_new_table
from jaxcp.tables.paths import resolve_output_path
from jaxcp.tables.readers.parquet_table import ParquetTable
from jaxcp.tables.table import FileTable
from jaxcp.tables.table_options import TextFormat
from jaxcp.tables.writers import get_output_delimiter, open_batch_writer


def predict_file(
    model: Any,
    source: str | os.PathLike,
    output: str | os.PathLike,
    *,
    confidence: float = 0.9,
    probabilities: bool = False,
    quantiles: Sequence[float] = (),
    keep: Sequence[str] = (),
    category: str | None = None,
    text_format: TextFormat | None = None,
    scheduler: Any = None,
) -> int:
    """Write a prediction for each row of `source`, in order, and return the number of rows.

    The output has the `keep` columns, then `prediction`, `lower` and `upper`, or `prediction` and
    `set` for a classifier. A multi-output model has the columns of `predict_table`. The file is
    written atomically. In CSV and TSV, predictions and bounds have about seven significant digits,
    and bounds are rounded outwards.

    Args:
        model: an estimator that was fitted on a data frame. Columns are matched by name.
        source: a CSV, TSV, Excel or Parquet file, or a directory of Parquet files.
        output: a file name ending in `.csv`, `.tsv` or `.parquet`.
        probabilities: for a classifier, add a column `probability_LABEL` for each class, with the
            values of `predict_proba`.
        quantiles: for a regressor, levels between 0 and 1. Each adds a column such as
            `quantile_0.95`, with the values of `predict_quantiles`.
        keep: columns to copy. In CSV and TSV, text that a spreadsheet would evaluate as a formula
            gets a leading apostrophe.
        category: the column with each row's category, if the model does not store its name.
        text_format: the delimiter, encoding and value formats of `source`.
        scheduler: a Dask scheduler's address or a `distributed.Client`. Its workers then read and
            score `source`, which must be Parquet on a shared file system.

    Example:
        `predict_file(model, "new.csv", "intervals.parquet", confidence=0.95, keep=["id"])`
    """
    text_format, keep = text_format or TextFormat(), [keep] if isinstance(keep, str) else keep
    check_is_fitted(model)
    levels = list(map(float, parse_levels(quantiles, "--quantiles"))) if np.size(quantiles) else []
    _check_outputs(model, confidence, probabilities, levels)
    table = open_new_table(model, source, text_format, keep)
    path, delimiter = resolve_output_path(output, [source]), get_output_delimiter(output)
    model, parser = strip_training_estimators(model), InputParser.from_model(model, table, category)
    keep_names = dict.fromkeys(table.find_column(name, "which --keep specifies") for name in keep)
    keep_schema = pa.schema([table.schema.field(name) for name in keep_names])
    columns = dict(parser.features)
    batches = table.scan_batches(list(columns))
    formats = infer_new_table_format(model, table, columns, text_format, batches)
    is_text_output = delimiter is not None
    scorer = TableScorer(
        model, confidence, parser, formats, keep_schema, is_text_output, probabilities, levels
    )
    schema, row_count = scorer.get_output_schema(), 0
    progress = {"unit": " rows", "unit_scale": True, "leave": False, "disable": None}
    with (
        contextlib.closing(_score_table(scorer, table, scheduler)) as results,
        open_atomic(path) as file,
        open_batch_writer(file, schema, delimiter) as write,
        tqdm(total=table.row_count, **progress) as bar,
    ):
        for batch in results:
            write(batch)
            bar.update(len(batch))
            row_count += len(batch)
    return row_count


def _check_outputs(
    model: Any, confidence: float, probabilities: bool, quantiles: Sequence[float]
) -> None:
    if np.ndim(confidence):
        raise ValueError(f"confidence is {confidence!r}. Pass one level, or use predict_table.")
    if probabilities and not is_classifier(model):
        hint = "Omit it, or pass --quantiles."
        raise ValueError(f"--probabilities is for a classifier, but this is a regressor. {hint}")
    if quantiles and is_classifier(model):
        hint = "Omit it, or pass --probabilities."
        raise ValueError(f"--quantiles is for a regressor, but this is a classifier. {hint}")


def _score_table(
    scorer: TableScorer, table: FileTable, scheduler: Any
) -> Generator[pa.RecordBatch]:
    if scheduler is None:
        for shard in table.shards:
            yield from scorer.score_shard(shard)
        return
    if not isinstance(table, ParquetTable):
        raise ValueError(f"--scheduler supports only Parquet. Convert {table.path} to Parquet.")
    from jaxcp.batch.cluster import score_on_cluster

    yield from score_on_cluster(scheduler, scorer, table.shards)
