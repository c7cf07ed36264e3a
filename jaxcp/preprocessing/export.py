"""Builds a `Preprocessor` from fitted steps, and checks that it reproduces their output exactly.

Encoders are not reimplemented: the steps run on each label, and their outputs are stored.
"""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float

from jaxcp.data.columns import Columns
from jaxcp.data.frames import Table, convert_to_pandas, is_frame, replace_column, take_rows
from jaxcp.preprocessing.preprocessor import LabelLookup, NumericBlock, Preprocessor
from jaxcp.preprocessing.tracing import (
    Feature,
    Features,
    UnsupportedStepError,
    append_operation,
    trace_steps,
)

MAX_TABULATED_VALUE_COUNT = 2**24  # labels of one column times features; bounds the memory
UNSEEN_TEXT = "<a label that no encoder has>"

FeatureValues = Float[np.ndarray, "rows features"]


@dataclasses.dataclass(frozen=True)
class StepExporter:
    apply_steps: Callable[[Table], Table]
    columns: Columns
    """The layout of the steps' input."""
    encoding: Columns
    """The layout of their output."""
    rows: Table
    """A sample of the input that includes every label and each column's extremes."""

    def export(self, steps: Sequence[Any]) -> Preprocessor:
        """Raise `UnsupportedStepError`, with the reason, if there is no exact equivalent."""
        inputs = [Feature(index) for index in range(self.columns.column_count or 0)]
        try:
            with warnings.catch_warnings(action="ignore"):  # Encoders warn of unseen labels.
                return self._build_preprocessor(trace_steps(steps, inputs))
        except UnsupportedStepError:
            raise
        except Exception as error:  # The fit must succeed, since the steps themselves work.
            reason = f"jaxcp's copy of the pipeline raises {type(error).__name__} ({error})"
            raise UnsupportedStepError(reason) from error

    def _build_preprocessor(self, features: Features) -> Preprocessor:
        self._check_layouts()
        table = self.apply_steps(self.rows)
        if scipy.sparse.issparse(table) and self.encoding.casting.absent_is_missing:
            features = append_operation(features, "mask", 0)
        lookups, expected = self._make_lookups(features), self.encoding.encode(table)
        is_float32: Any = np.zeros(len(features), bool)
        for _ in range(2):  # Retry the features that differ in single precision.
            blocks = _make_numeric_blocks(features, is_float32)
            preprocessor = Preprocessor(len(features), blocks, lookups)
            actual = self.encoding.encode(preprocessor.transform(self.rows))
            is_float32 = _find_differences(actual, expected).any(axis=0)
            if not is_float32.any():
                return preprocessor
        raise UnsupportedStepError("jaxcp's copy of the pipeline differs from its own output")

    def _check_layouts(self) -> None:
        if self.columns.column_count is None or scipy.sparse.issparse(self.rows):
            raise UnsupportedStepError("The pipeline's input is not a data frame or a dense array")
        if names := self.encoding.non_numeric_names:
            raise UnsupportedStepError(f"The pipeline leaves the column {names[0]!r} unencoded")

    def _make_lookups(self, features: Features) -> tuple[LabelLookup, ...]:
        import pandas as pd

        outputs: dict[int, list[int]] = collections.defaultdict(list)
        label_sets: dict[int, dict[int, tuple]] = collections.defaultdict(dict)
        for index, (source, _, categories) in enumerate(features):
            if categories is not None:
                outputs[source].append(index)
                label_sets[source][id(categories)] = categories  # shared by one-hot features
        labels, unseen, missing = {}, {}, {}
        for source, by_id in label_sets.items():
            values = dict.fromkeys(value for categories in by_id.values() for value in categories)
            labels[source] = [value for value in values if not pd.isna(value)]
            is_text = self._is_text(source, labels[source])
            unseen[source] = UNSEEN_TEXT if is_text else max(labels[source], default=0) + 1
            # scikit-learn distinguishes None from NaN. All markers get the one used in training.
            missing[source] = None if None in values else np.nan
            if len(values) * len(features) > MAX_TABULATED_VALUE_COUNT:
                name = self._get_name(source)
                raise UnsupportedStepError(f"Column {name!r} has too many labels ({len(values):,})")
        known_values = self._encode_values(labels)
        unseen_rows = self._encode_if_accepted(unseen)
        missing_rows = self._encode_if_accepted(missing)

        def make_lookup(source: int) -> LabelLookup:
            indices = np.array(outputs[source])
            defaults = known_values[0]
            extra = [rows.get(source, defaults)[indices] for rows in (unseen_rows, missing_rows)]
            entries = np.vstack([known_values[: len(labels[source]), indices], *extra])
            is_changed = _find_differences(entries, defaults[indices])
            changed = np.argsort(~is_changed, axis=1)[:, : is_changed.sum(axis=1).max()]
            return LabelLookup(
                source=source,
                name=self._get_name(source),
                labels=tuple(labels[source]),
                outputs=indices,
                defaults=defaults[indices].astype(float),
                changed_outputs=indices[changed],
                changed_values=np.take_along_axis(entries, changed, axis=1).astype(float),
                rejects_unseen=source not in unseen_rows,
                rejects_missing=source not in missing_rows,
            )

        return tuple(map(make_lookup, outputs))

    def _encode_if_accepted(self, values: Mapping[int, Hashable]) -> dict[int, np.ndarray]:
        """Return the features of each column's value, except for those that the steps reject."""
        with contextlib.suppress(ValueError, TypeError):
            (row,) = self._encode_values({source: [value] for source, value in values.items()})
            return dict.fromkeys(values, np.asarray(row))
        rows: dict[int, np.ndarray] = {}
        for source, value in values.items() if len(values) > 1 else ():
            rows |= self._encode_if_accepted({source: value})
        return rows

    def _encode_values(self, values: Mapping[int, list]) -> FeatureValues:
        """Run the steps on copies of the first row, in which columns cycle through `values`."""
        import pandas as pd

        row_count = max([1, *map(len, values.values())])
        rows = take_rows(self.rows, np.zeros(row_count, int))
        if not is_frame(rows):
            rows = rows.astype(object if rows.dtype.kind in "OUS" else np.result_type(rows, 0.0))
        for source, labels in filter(lambda item: item[1], values.items()):
            dtype = object if self._is_text(source, labels) else None
            column = np.resize(np.array(labels, dtype), row_count)
            if is_frame(rows):
                rows = replace_column(rows, self._get_name(source), pd.Series(column, dtype=dtype))
            else:
                rows[:, source] = column
        return self.encoding.encode(self.apply_steps(rows))

    def _is_text(self, source: int, labels: list) -> bool:
        rows = self.rows
        column = convert_to_pandas(rows).iloc[:, source] if is_frame(rows) else rows[:, source]
        return any(isinstance(value, str) for value in [*labels, *column])

    def _get_name(self, source: int) -> Hashable:
        return self.columns.names[source] if self.columns.named_columns else source


def _make_numeric_blocks(
    features: Features, is_float32: Bool[np.ndarray, " features"]
) -> tuple[NumericBlock, ...]:
    groups = collections.defaultdict(list)
    for index, (source, operations, labels) in enumerate(features):
        if labels is None:
            names, constants = zip(*operations, strict=True) if operations else ((), ())
            groups[names, bool(is_float32[index])].append((source, index, constants))
    blocks = []
    for (names, is_rounded), members in groups.items():
        sources, outputs, values = map(np.array, zip(*members, strict=True))
        blocks.append(NumericBlock(sources, outputs, names, values.T.astype(float), is_rounded))
    return tuple(blocks)


def _find_differences(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left != right) & ~(np.isnan(left) & np.isnan(right))
