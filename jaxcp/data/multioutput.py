"""Splits a multi-output `y` into one vector per target."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
import scipy.sparse

from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table, convert_to_pandas, is_dict, is_frame, to_table
from jaxcp.data.records import is_records, is_series_row, records_to_frame


class TargetNames(NamedTuple):
    names: tuple[Hashable, ...]
    are_explicit: bool
    """False if `y` was an array, whose targets get the default names y0, y1 and so on."""

    @classmethod
    def from_table(cls, Y: Table) -> Self | None:
        """Return None unless `Y` is a table with at least two columns."""
        table = _to_target_table(Y)
        if scipy.sparse.issparse(table):
            raise ValueError("y is a sparse matrix. Pass y.toarray().")
        if len(table.shape) != 2 or table.shape[1] < 2:
            return None
        if not is_frame(table):
            return cls(tuple(f"y{index}" for index in range(table.shape[1])), are_explicit=False)
        names = tuple(table.columns)
        if len(set(map(str, names))) < len(names):
            raise ValueError(f"Two of the targets {list(names)} share a name. Rename one.")
        return cls(names, are_explicit=True)

    def split_columns(self, Y: Table) -> list[Vector]:
        """Return one vector per target, matched by name if both `Y` and the model have names."""
        table = _to_target_table(Y)
        if is_frame(table):
            frame = convert_to_pandas(table)
            if self.are_explicit:
                self._check_names(list(frame.columns))
                frame = frame[list(self.names)]
            columns = [values for _, values in frame.items()]
        else:
            columns = list(table.T) if table.ndim == 2 else []
        if len(columns) != len(self.names):
            raise ValueError(
                f"y has shape {table.shape}, but the model has {len(self.names)} targets. Pass a "
                "column for each."
            )
        return columns

    def split_candidates(self, Y: Table) -> list[Vector]:
        """Like `split_columns`, but a target may be a scalar that applies to all rows."""
        if self.are_explicit and is_series_row(Y, len(self.names), self.names):
            Y = Y.to_dict()
        if self.are_explicit and is_dict(Y):
            self._check_names(list(Y))
            return [Y[name] for name in self.names]
        if is_frame(Y) or is_records(Y):
            return self.split_columns(Y)
        return split_by_target(Y, len(self.names), "y")

    def _check_names(self, column_names: Sequence[Hashable]) -> None:
        if missing_names := [name for name in self.names if name not in column_names]:
            raise ValueError(f"y lacks the targets {missing_names}. Add or rename those columns.")


def split_by_target(values: Table, target_count: int, name: str) -> list[Vector]:
    """Split a scalar, or an array of shape (targets,) or (rows, targets), by target."""
    array = values if isinstance(values, jax.Array) else np.asanyarray(values)
    if not array.ndim:
        return [values] * target_count
    if array.ndim > 2 or array.shape[-1] != target_count:
        raise ValueError(
            f"{name} has shape {array.shape}, but the model has {target_count} targets. Pass a "
            "column for each, or one number for each."
        )
    return [array[..., index] for index in range(target_count)]


def _to_target_table(Y: Table) -> Table:
    return records_to_frame(Y) if is_records(Y) else to_table(Y)
