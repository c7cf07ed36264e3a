"""The validated rows passed to `fit`, with their weights, groups and categories."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt64

from jaxcp.data.arrays import RowMask, Vector, validate_numeric_vector, validate_vector
from jaxcp.data.frames import Table, take_rows
from jaxcp.data.row_hashes import has_duplicate_rows, hash_rows
from jaxcp.runtime.user_warnings import warn_at_caller

FoldMask = Bool[np.ndarray, "rows folds"]
RowCodes = Int[np.ndarray, " rows"]
Targets = Shaped[np.ndarray, " rows"]


class RowMetadata(NamedTuple):
    """Optional per-row arguments of `fit` and `recalibrate`."""

    sample_weight: Vector | None = None
    groups: Vector | None = None
    categories: Vector | None = None
    all_targets: Float[np.ndarray, "rows targets"] | None = None
    """Set for one of several targets. Rows are duplicates only if all their targets are equal."""

    def to_fit_arguments(self, row_count: int) -> dict[str, np.ndarray]:
        """Return the metadata that scikit-learn estimators consume, keyed by parameter name."""
        arguments = {}
        if self.sample_weight is not None:
            arguments["sample_weight"] = check_sample_weight(self.sample_weight, row_count)
        if self.groups is not None:
            arguments["groups"] = validate_vector(self.groups, row_count, "groups")
        return arguments


@dataclasses.dataclass(frozen=True)
class LabeledDataset:
    X: Table
    y: Targets
    hashes: UInt64[np.ndarray, " rows"]
    groups: RowCodes
    """Group codes from 0. Without `groups`, each row is a separate group."""
    weights: Float[np.ndarray, " rows"] | None
    categories: Shaped[np.ndarray, " rows"] | None
    row_indices: RowCodes
    """The index of each row in the user's `X`."""
    groups_are_duplicates: bool = False
    """Whether the groups were inferred from duplicate rows."""

    @classmethod
    def from_arrays(cls, X: Table, y: Targets, metadata: RowMetadata, strata: RowCodes) -> Self:
        """`strata` holds a classifier's class indices, or zeros for a regressor."""
        row_count, hashes = len(y), hash_rows(X, y)
        weights = categories = None
        if metadata.sample_weight is not None:
            weights = check_sample_weight(metadata.sample_weight, row_count)
        if metadata.categories is not None:
            categories = validate_vector(metadata.categories, row_count, "categories")
        row_indices = np.arange(row_count, dtype=np.int32)
        dataset = cls(X, y, hashes, row_indices, weights, categories, row_indices)
        if metadata.groups is not None:
            return dataclasses.replace(dataset, groups=encode_groups(metadata.groups, row_count))
        if metadata.all_targets is not None:
            hashes = hash_rows(X, strata) ^ hash_rows(metadata.all_targets, strata)
        if not has_duplicate_rows(X, hashes, strata):
            return dataset
        groups = encode_groups(hashes, row_count)
        warn_at_caller(
            f"{row_count - groups.max() - 1} of {row_count} rows are exact copies of other rows, "
            "as after oversampling or a join, so the copies of a row are treated as one group. "
            "If new rows will also repeat these, pass groups=np.arange(len(y))."
        )
        return dataclasses.replace(dataset, groups=groups, groups_are_duplicates=True)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_grouped(self) -> bool:
        return len(np.unique(self.groups)) < len(self)

    def take(self, is_selected: RowMask) -> Self:
        if is_selected.all():
            return self
        indices = np.flatnonzero(is_selected)
        return dataclasses.replace(
            self,
            X=take_rows(self.X, indices),
            y=self.y[indices],
            hashes=self.hashes[indices],
            groups=self.groups[indices],
            weights=None if self.weights is None else self.weights[indices],
            categories=None if self.categories is None else self.categories[indices],
            row_indices=self.row_indices[indices],
        )

    def sample_groups(self, fraction: float, seed: int) -> RowMask:
        """Return a row mask for a random `fraction` of the groups: at least one, and never all."""
        groups = np.unique(self.groups)
        if len(groups) < 2:
            raise ValueError(
                "Split calibration needs at least two rows or groups, but there is 1 sample. "
                "Pass more rows."
            )
        group_count = max(1, int(fraction * len(groups)))
        return np.isin(self.groups, np.random.default_rng(seed).permutation(groups)[:group_count])


def check_sample_weight(sample_weight: Vector, row_count: int) -> Float[np.ndarray, " rows"]:
    weights = validate_numeric_vector(sample_weight, row_count, "sample_weight")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError("sample_weight must be finite and not negative, and not all weights zero.")
    return weights


def encode_groups(groups: Vector, row_count: int) -> RowCodes:
    import pandas as pd

    codes = pd.factorize(validate_vector(groups, row_count, "groups"))[0]
    if (codes < 0).any():
        raise ValueError("groups has missing values. Assign a unique group to each such row.")
    return codes.astype(np.int32)
