"""The schema of the user's columns, and of the pipeline steps that turn them into features."""

from collections.abc import Hashable
from typing import Any, get_args

import numpy as np

from jaxcp.data.arrays import CastingPolicy, InfinityPolicy
from jaxcp.data.columns import Column, ColumnKind, Columns
from jaxcp.preprocessing.preprocessor import OPERATIONS, LabelLookup, NumericBlock, Preprocessor
from jaxcp.storage.specs import (
    ArraySpec,
    LabelSpec,
    ListOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Scoped,
    Spec,
    require,
)
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.trees.packing import MAX_FEATURES


def _build_casting(infinity: Any, **fields: Any) -> CastingPolicy:
    require(infinity in get_args(InfinityPolicy), f"the infinity policy {infinity!r} is unknown")
    return CastingPolicy(infinity=infinity, **fields)


def _build_column(name: Hashable, kind: Any, levels: tuple[str, ...], **fields: Any) -> Column:
    are_distinct = len(set(levels)) == len(levels)
    require(kind in get_args(ColumnKind) and are_distinct, "a column is malformed")
    return Column(name, kind, levels, **fields)


def _has_valid_names(columns: Columns) -> bool:
    names = {column.name for column in columns.named_columns}
    return len(columns.named_columns) == len(names) in (0, columns.column_count)


def _has_valid_outputs(preprocessor: Preprocessor) -> bool:
    """Whether exactly one block or lookup writes each feature."""
    parts: tuple = *preprocessor.blocks, *preprocessor.lookups
    outputs = sorted(index for part in parts for index in part.outputs.tolist())
    return outputs == list(range(preprocessor.feature_count))


def _has_valid_entries(lookup: LabelLookup) -> bool:
    has_all_entries = len(lookup.changed_outputs) == len(lookup.labels) + 2
    return has_all_entries and bool(np.isin(lookup.changed_outputs, lookup.outputs).all())


def build_encoder(columns: Columns, conversion: dict[str, Any] | None) -> InputEncoder:
    if conversion is None:
        return InputEncoder(columns, (), columns, normalizes_labels=False)
    encoding, preprocessor = conversion["encoding"], conversion["preprocessor"]
    has_steps = preprocessor is not None
    encoder = InputEncoder(columns, (), encoding, has_steps, preprocessor)
    require(encoder.feature_count == conversion["feature_count"], FEATURE_COUNT_ERROR)
    if has_steps:
        require(
            encoding and preprocessor.feature_count == encoding.column_count, FEATURE_COUNT_ERROR
        )
        sources = [index for block in preprocessor.blocks for index in block.sources]
        sources += [lookup.source for lookup in preprocessor.lookups]
        is_in_range = all(0 <= index < columns.column_count for index in sources)
        require(is_in_range, "a pipeline step reads a column that does not exist")
    else:
        require(encoding is None or encoding.names == columns.names, FEATURE_COUNT_ERROR)
    return encoder


def serialize_encoder(encoder: InputEncoder) -> dict[str, Any]:
    is_direct = encoder.preprocessor is None and encoder.encoding == encoder.columns
    return {"columns": encoder.columns, "conversion": None if is_direct else encoder}


FEATURE_COUNT_ERROR = "the columns do not match the model's features"
FEATURE_COUNT = ScalarSpec(int, 1, MAX_FEATURES, axis="features")

CASTING = Record(
    dict.fromkeys(("keeps_float64", "rounds_integer_arrays", "absent_is_missing"), ScalarSpec(bool))
    | {"infinity": ScalarSpec(str)},
    _build_casting,
    defaults={"infinity": "reject"},
)

COLUMN = Record(
    {
        "name": LabelSpec(),
        "kind": ScalarSpec(str),
        "levels": ListOf(ScalarSpec(str)),
        "origin": ScalarSpec(float),
        "was_empty": ScalarSpec(bool),
        "is_ordered": ScalarSpec(bool),
        "is_free_text": ScalarSpec(bool),
    },
    _build_column,
    defaults={"is_free_text": False},
)

COLUMNS = Record(
    {
        "count as column_count": FEATURE_COUNT,
        "named as named_columns": ListOf(COLUMN),
        "casting": CASTING,
    },
    Columns,
    checks={FEATURE_COUNT_ERROR: _has_valid_names},
)

NUMERIC_BLOCK = Record(
    dict.fromkeys(("sources", "outputs"), ArraySpec(np.int64, "block"))
    | {
        "operations": ListOf(ScalarSpec(str), axis="operations"),
        "constants": ArraySpec(np.float64, "operations block", finite=False),
        "is_float32": ScalarSpec(bool),
    },
    NumericBlock,
    checks={"an operation is unknown": lambda block: set(block.operations) <= set(OPERATIONS)},
)

LABEL_LOOKUP = Record(
    {
        "source": ScalarSpec(int, 0),
        "name": LabelSpec(),
        "labels": ListOf(LabelSpec()),
        "outputs": ArraySpec(np.int64, "outputs"),
        "defaults": ArraySpec(np.float64, "outputs", finite=False),
        "changed_outputs": ArraySpec(np.int64, "entries changes"),
        "changed_values": ArraySpec(np.float64, "entries changes", finite=False),
        "rejects_unseen": ScalarSpec(bool),
        "rejects_missing": ScalarSpec(bool),
    },
    LabelLookup,
    checks={"an encoder's table does not match its labels": _has_valid_entries},
)

PREPROCESSOR = Record(
    {
        "feature_count": FEATURE_COUNT,
        "blocks": ListOf(Scoped(NUMERIC_BLOCK)),
        "lookups": ListOf(Scoped(LABEL_LOOKUP)),
    },
    Preprocessor,
    checks={"the pipeline's steps do not match the features": _has_valid_outputs},
)

CONVERSION = Record(
    {
        "feature_count": FEATURE_COUNT,
        "encoding": OptionalSpec(COLUMNS),
        "preprocessor": OptionalSpec(PREPROCESSOR),
    },
    dict,
)

ENCODER_FIELDS: dict[str, Spec] = {
    "columns": Scoped(COLUMNS),
    "conversion": OptionalSpec(CONVERSION),  # None if the columns are the model's features
}
