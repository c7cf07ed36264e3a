"""Mondrian categories: subsets of the data that are calibrated separately."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxcp.conformal.calibrators.base import NO_POOL
from jaxcp.data.arrays import RowIndices, Vector, validate_vector
from jaxcp.data.labels import UNKNOWN_INDEX, find_label_indices, format_item_list
from jaxcp.runtime.arrays import AxisSize, Tensor, get_namespace
from jaxcp.runtime.pytrees import Module
from jaxcp.runtime.user_warnings import warn_at_caller

RARE_LABEL_ROW_COUNT = 10  # if a label has fewer rows, unseen labels are expected too

Codes: TypeAlias = Int[Tensor, " rows"]


@dataclasses.dataclass(frozen=True)
class Bins:
    """Calibrate separately in equal-frequency bins of the prediction or the difficulty.

    Args:
        count: the number of bins. Tied values stay in one bin, so there may be fewer.
        by: `"prediction"`, or `"difficulty"` for the width of the band. A classifier always bins
            its highest probability.

    Example:
        >>> Bins(4, by="difficulty")
        Bins(count=4, by='difficulty')
    """

    count: int
    by: str = "prediction"

    def __post_init__(self) -> None:
        is_valid_count = isinstance(self.count, int | np.integer) and self.count >= 1
        if not is_valid_count or self.by not in ("prediction", "difficulty"):
            raise ValueError(
                f"Cannot make {self.count!r} bins by {self.by!r}. Pass a positive integer, or "
                "Bins(count, by='prediction') or Bins(count, by='difficulty')."
            )


class Binning(Module):
    edges: Float[Tensor, " edges"]
    """Ascending. A value on an edge is in the lower bin."""
    bins: Bins = eqx.field(static=True)

    @classmethod
    def from_values(cls, bins: Bins, values: Float[np.ndarray, " rows"]) -> Self:
        bin_count = min(bins.count, len(values))
        distinct = np.unique(values)
        quantiles = np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower")
        upper_indices = np.searchsorted(distinct, quantiles, "right")
        upper_indices = np.unique(upper_indices[upper_indices < len(distinct)])
        # An edge between two values keeps ties in one bin, however they are rounded.
        edges = (distinct[upper_indices - 1] + distinct[upper_indices]) / 2
        return cls(edges.astype(np.float32), bins)

    @property
    def n_bins(self) -> int:
        return len(self.edges) + 1

    def assign_categories(self, codes: Codes | None, values: Float[Tensor, " rows"]) -> Codes:
        """Each row's category index, from its label code and the binned value."""
        xp = get_namespace(values)
        bins = xp.zeros(values.shape, xp.int32)
        if len(self.edges):  # JAX 0.11 crashes on an empty input to a sharded program
            bins = (values[:, None] > self.edges[None]).sum(axis=1, dtype=xp.int32)
        return bins if codes is None else codes * self.n_bins + bins


class Partition(NamedTuple):
    """Indexes the (label, bin) pairs. All unseen labels map to one extra label without rows."""

    labels: tuple[Hashable, ...]
    """Empty if the model was calibrated without `categories`."""
    binning: Binning

    @property
    def n_codes(self) -> int:
        return len(self.labels) + 1 if self.labels else 1

    @property
    def category_count(self) -> int:
        return self.n_codes * self.binning.n_bins

    def encode(self, categories: Vector | None, row_count: AxisSize) -> Codes | None:
        """Each row's index in `labels`, or None for a model without labels."""
        if categories is None and self.labels:
            raise ValueError(
                "The model was calibrated per category. Pass each row's label as categories=."
            )
        if categories is None:
            return None
        if not self.labels:
            raise ValueError(
                "The model was calibrated without categories. Pass them to fit as well."
            )
        if isinstance(categories, jax.Array):
            return self._encode_on_device(categories)
        codes, labels = _factorize(validate_vector(categories, row_count, "categories"))
        indices = self._find_label_indices(labels)
        if unseen := [repr(labels[index]) for index in np.flatnonzero(indices == UNKNOWN_INDEX)]:
            warn_at_caller(
                f"No calibration row has the category {format_item_list(unseen)}. Such rows join "
                "the pool of rare categories, and are unbounded if there is none. Calibrate on "
                "rows of every category."
            )
        return np.where(indices == UNKNOWN_INDEX, np.int32(len(self.labels)), indices)[codes]

    def assign_pools(
        self, codes: Codes | None, class_count: int = 1
    ) -> Int[np.ndarray, " categories"] | None:
        """Each category's pool index, given the label codes of the calibration rows.

        With class-conditional calibration, each of the `class_count` classes has a separate pool.
        """
        if self.category_count == 1:
            return None
        pools = np.tile(np.arange(class_count, dtype=np.int32), self.category_count)
        if codes is not None and np.bincount(codes).min() >= RARE_LABEL_ROW_COUNT:
            pools[-self.binning.n_bins * class_count :] = NO_POOL
        return pools

    def get_label_names(self) -> list[str]:
        return [f"category {label!r}" for label in self.labels] or [""]

    def get_category_names(self) -> list[str]:
        """The display name of each category that can have scores."""
        bin_count = self.binning.n_bins
        bins = [f"bin {index + 1}" for index in range(bin_count)] if bin_count > 1 else [""]
        return [f"{label} {bin}".strip() for label in self.get_label_names() for bin in bins]

    def _find_label_indices(self, labels: list[Hashable]) -> Int[np.ndarray, " labels"]:
        """Also match by text: the command line stores 1.5 as a string, and a frame as a number."""
        indices = find_label_indices(labels, self.labels)
        if (is_unknown := indices == UNKNOWN_INDEX).any():
            texts = [str(label) if isinstance(label, int | float) else label for label in labels]
            return np.where(is_unknown, find_label_indices(texts, self.labels), indices)
        return indices

    def _encode_on_device(self, categories: Shaped[Array, " rows"]) -> Int[Array, " rows"]:
        if not all(isinstance(label, int) for label in self.labels):
            raise ValueError("categories can be a JAX array only for integer labels. Use NumPy.")
        matches = categories[:, None] == jnp.asarray(self.labels)[None]
        return jnp.where(matches.any(axis=1), matches.argmax(axis=1), len(self.labels))


def find_distinct_labels(categories: Shaped[np.ndarray, " rows"] | None) -> tuple[Hashable, ...]:
    """The distinct labels, sorted so that their order does not depend on the row order."""
    return () if categories is None else tuple(sorted(set(_factorize(categories)[1]), key=repr))


def _factorize(categories: Shaped[np.ndarray, " rows"]) -> tuple[RowIndices, list[Hashable]]:
    """Return codes and labels, as Python scalars that can be saved. A missing label is None."""
    import pandas as pd

    def to_scalar(label: object) -> Hashable:
        if pd.isna(label):
            return None
        if isinstance(label, np.integer | np.floating | np.bool_ | np.str_):
            label = label.item()
        return label if isinstance(label, str | int | float) else str(label)

    codes, labels = pd.factorize(categories, use_na_sentinel=False)
    return codes, [to_scalar(label) for label in labels]
