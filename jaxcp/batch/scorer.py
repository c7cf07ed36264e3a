"""Converts batches of input rows to batches of predictions: intervals, or lists of class labels."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import is_classifier

from jaxcp.estimators.level_columns import expand_level_columns
from jaxcp.estimators.multioutput import get_targets
from jaxcp.tables.new_table import InputParser
from jaxcp.tables.parsing.format_inference import TableFormat
from jaxcp.tables.readers.parquet_table import cast_to_common_type
from jaxcp.tables.table import Shard

FLOAT32_DIGITS = 7
FLOAT64_DIGITS = 15
WIDTH_DIGITS = 4
UNBOUNDED_DIGITS = 11


@dataclasses.dataclass(frozen=True)
class TableScorer:
    """All the state that a worker needs to score any shard of one table."""

    model: Any
    confidence: float
    input_parser: InputParser
    table_format: TableFormat
    keep_schema: pa.Schema
    """The input columns that are copied to the output."""
    is_text_output: bool
    has_probabilities: bool
    quantile_levels: Sequence[float]

    def get_output_schema(self) -> pa.Schema:
        """Score an empty batch, which also validates `confidence`."""
        empty_batch = pa.record_batch({name: pa.nulls(0) for name in self._input_names})
        schema = self._score_batch(empty_batch, Path(), 0).schema
        if conflicts := [name for name in self.keep_schema.names if schema.names.count(name) > 1]:
            raise ValueError(f"jaxcp writes a column {conflicts[0]!r} itself. Rename the kept one.")
        return schema

    def score_shard(self, shard: Shard) -> Iterator[pa.RecordBatch]:
        first_row = shard.first_row
        for batch in shard.read_batches(self._input_names):
            yield self._score_batch(batch, shard.path, first_row)
            first_row += len(batch)

    @property
    def _input_names(self) -> list[str]:
        return list(dict.fromkeys([*self.input_parser.names, *self.keep_schema.names]))

    def _score_batch(self, batch: pa.RecordBatch, path: Path, first_row: int) -> pa.RecordBatch:
        chunks = self.table_format.create_chunks(batch, path, first_row)
        X, categories = self.input_parser.parse_inputs(chunks)
        if is_classifier(self.model):
            labels, sets = self.model.predict_with_set(X, self.confidence, categories=categories)
            outputs = _create_class_columns(self.model.classes_, labels, sets, self.is_text_output)
        else:
            frame = self.model.predict_table(X, self.confidence, categories=categories)
            frame = round_intervals(frame) if self.is_text_output else frame
            outputs = {name: pa.array(frame[name].to_numpy()) for name in frame}
        # These are not rounded, so that they equal the model's values in every format.
        distribution = self._predict_distribution(X, categories)
        outputs |= {name: pa.array(values) for name, values in distribution.items()}
        copied = [cast_to_common_type(batch[field.name], field, path) for field in self.keep_schema]
        return pa.record_batch([*copied, *outputs.values()], [*self.keep_schema.names, *outputs])

    def _predict_distribution(
        self, X: pd.DataFrame, categories: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Return the requested probability or quantile columns."""
        if self.has_probabilities:
            names = (f"probability_{label}" for label in self.model.classes_)
            return dict(zip(names, self.model.predict_proba(X).T, strict=True))
        if not (levels := self.quantile_levels):
            return {}
        targets, tables = get_targets(self.model), []
        for regressor in targets.estimators:
            quantiles = regressor.predict_quantiles(X, levels, categories=categories)
            tables.append(expand_level_columns({"quantile": quantiles.T}, levels))
        return targets.merge_tables(tables)


def _create_class_columns(
    classes: np.ndarray, predictions: np.ndarray, sets: np.ndarray, is_text_output: bool
) -> dict[str, pa.Array]:
    """Return a classifier's `prediction` and `set` columns. In text, a set is a JSON list."""
    labels = pa.array(classes.tolist())
    if is_text_output:
        packed = np.ascontiguousarray(np.packbits(sets, axis=1))
        keys = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        lists = [json.dumps(classes[sets[row]].tolist(), ensure_ascii=False) for row in first_rows]
        set_column = pa.array(lists, pa.string()).take(inverse)
    else:
        offsets = np.append(0, sets.sum(axis=1).cumsum())
        set_column = pa.ListArray.from_arrays(offsets, labels.take(np.nonzero(sets)[1]))
    return {"prediction": labels.take(np.searchsorted(classes, predictions)), "set": set_column}


def round_intervals(frame: pd.DataFrame) -> pd.DataFrame:
    """Round `prediction` to the nearest and the bounds outwards, so that no interval narrows.

    A multi-output `frame` has these three columns for each target.
    """
    values = frame.to_numpy(float)
    prediction, lower, upper = (values[:, part::3] for part in range(3))
    width = upper - lower
    prediction = _round_nearest(prediction, _choose_decimals(prediction, width))
    lower = _round_down(lower, _choose_decimals(lower, width))
    upper = 0.0 - _round_down(-upper, _choose_decimals(upper, width))
    rounded = np.stack([prediction, lower, upper], axis=2)
    return pd.DataFrame(rounded.reshape(values.shape), columns=frame.columns)


def _choose_decimals(values: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Return the decimals to keep. Targets are centered, so 1e9 ± 1 has over 7 valid digits."""
    integer_digits = _count_integer_digits(values)
    digits = integer_digits - _count_integer_digits(width) + WIDTH_DIGITS
    digits = np.clip(digits, FLOAT32_DIGITS, FLOAT64_DIGITS)
    return np.where(np.isinf(width), UNBOUNDED_DIGITS, digits) - integer_digits


def _count_integer_digits(values: np.ndarray) -> np.ndarray:
    return np.floor(np.log10(np.clip(np.abs(values), 1e-100, 1e100))) + 1


def _round_nearest(values: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    """Negative powers of ten are inexact, so divide by the positive power instead."""
    multiplier, divisor = 10.0 ** np.maximum(decimals, 0), 10.0 ** np.maximum(-decimals, 0)
    return np.round(values * multiplier / divisor) * divisor / multiplier


def _round_down(values: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    nearest = _round_nearest(values, decimals)
    return np.where(nearest > values, _round_nearest(nearest - 10.0**-decimals, decimals), nearest)
