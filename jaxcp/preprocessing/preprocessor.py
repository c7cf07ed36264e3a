"""A pipeline's fitted steps as data. Each output feature depends on one input column."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float64, Int

from jaxcp.data.frames import Table, convert_to_pandas, is_frame

FUNCTIONS = (
    *(np.log, np.log1p, np.log2, np.log10, np.exp, np.expm1, np.sqrt, np.cbrt, np.square),
    *(np.absolute, np.sign, np.negative, np.floor, np.ceil, np.sin, np.cos, np.tanh, np.arcsinh),
)
ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum
# Each maps the values and one constant per column to new values. Model files store the names.
OPERATIONS: dict[str, Callable] = {
    **{function.__name__: function for function in ARITHMETIC},
    **{function.__name__: lambda values, _, f=function: f(values) for function in FUNCTIONS},
    "fill": lambda values, constants: np.where(np.isnan(values), constants, values),
    "mask": lambda values, constants: np.where(values == constants, np.nan, values),
}
UNSEEN_ROW, MISSING_ROW = -2, -1

Output = Float64[np.ndarray, "rows features"]


class NumericBlock(NamedTuple):
    """Features that apply the same operations to their source columns, with their own constants."""

    sources: Int[np.ndarray, " block"]
    outputs: Int[np.ndarray, " block"]
    operations: tuple[str, ...]
    constants: Float64[np.ndarray, "operations block"]
    is_float32: bool
    """Whether the steps rounded after each operation. That decides splits at training values."""

    def write_features(self, X: Table, output: Output) -> None:
        dtype = np.float32 if self.is_float32 else np.float64
        columns = X[:, self.sources] if isinstance(X, np.ndarray) else X.iloc[:, self.sources]
        values = np.asarray(columns.astype(dtype))
        for name, constants in zip(self.operations, self.constants.astype(dtype), strict=True):
            values = OPERATIONS[name](values, constants)
        output[:, self.outputs] = values


@dataclasses.dataclass(frozen=True, eq=False)
class LabelLookup:
    """The features of one encoded column, for each label, then any unseen and any missing value.

    Rows are stored as differences from `defaults`, so that a one-hot encoding takes linear space.
    """

    source: int
    name: Hashable
    labels: tuple[Hashable, ...]
    outputs: Int[np.ndarray, " outputs"]
    defaults: Float64[np.ndarray, " outputs"]
    changed_outputs: Int[np.ndarray, "entries changes"]
    changed_values: Float64[np.ndarray, "entries changes"]
    rejects_unseen: bool
    rejects_missing: bool

    def write_features(self, X: Table, output: Output) -> None:
        entries = self._find_entries(X)
        output[:, self.outputs] = self.defaults
        row_indices = np.arange(len(output))[:, None]
        output[row_indices, self.changed_outputs[entries]] = self.changed_values[entries]

    def _find_entries(self, X: Table) -> Int[np.ndarray, " rows"]:
        import pandas as pd

        column = X[:, self.source] if isinstance(X, np.ndarray) else X.iloc[:, self.source]
        codes, distinct = pd.factorize(column)
        entries = [self._entry_by_label.get(label, UNSEEN_ROW) for label in distinct.tolist()]
        if self.rejects_unseen and UNSEEN_ROW in entries:
            raise ValueError(
                f"Column {self.name!r} has the value {distinct[entries.index(UNSEEN_ROW)]!r}, "
                "which is among the unknown categories that the pipeline's encoder rejects. Pass a "
                "training label, or set the encoder's handle_unknown and fit again."
            )
        if self.rejects_missing and (codes < 0).any():
            raise ValueError(
                f"Column {self.name!r} has a missing value, which the pipeline rejects. Fill it, "
                "or add an imputer or set the encoder's handle_unknown, and fit again."
            )
        return np.array([*entries, MISSING_ROW])[codes]

    @functools.cached_property
    def _entry_by_label(self) -> dict[Hashable, int]:
        return {label: entry for entry, label in enumerate(self.labels)}


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    feature_count: int
    blocks: tuple[NumericBlock, ...]
    lookups: tuple[LabelLookup, ...]

    def transform(self, X: Table) -> Output:
        """`X` has the training columns, in training order."""
        X = X.toarray() if scipy.sparse.issparse(X) else X
        X = convert_to_pandas(X) if is_frame(X) else np.asarray(X)
        output = np.zeros((len(X), self.feature_count))
        with np.errstate(all="ignore"):  # The model handles NaN and infinity, as after the steps.
            for block in self.blocks:
                block.write_features(X, output)
        for lookup in self.lookups:
            lookup.write_features(X, output)
        return output
