"""Restricts a method to the densest columns of a sparse matrix that is too large to densify."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int

from jaxcp.conformal.band import Band
from jaxcp.methods.base import (
    Rule,
    RuleWithCorrection,
    RuleWithWidthFactors,
    StandardErrorModel,
    WidthFactors,
    get_standard_error_model,
)
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import LazyRows

CHUNK_VALUE_COUNT = 2**21
# A column selected for one or two nonzero values is denser in these rows than in new ones.
MIN_NONZERO_COUNT = 20


class ColumnSubsetRule(RuleWithWidthFactors, RuleWithCorrection):
    rule: Rule
    columns: Int[Tensor, " columns"]

    def __call__(self, rows: Rows) -> Band:
        return self.rule(self._select_columns(rows))

    def compute_width_factors(self, rows: Rows) -> WidthFactors:
        rule = RuleWithWidthFactors.from_rule(self.rule)
        factors = rule.compute_width_factors(self._select_columns(rows))
        by_feature = jnp.zeros_like(rows.features).at[:, self.columns].set(factors.by_feature)
        return factors._replace(by_feature=by_feature)

    @property
    def standard_error_model(self) -> StandardErrorModel | None:
        return get_standard_error_model(self.rule)

    def _select_columns(self, rows: Rows) -> Rows:
        return rows._replace(features=rows.features[:, self.columns])


def select_densest_columns(inputs: LazyRows, max_count: int) -> Int[np.ndarray, " columns"]:
    """Return the sorted indices of up to `max_count` columns with most nonzero, non-NaN values."""
    if not max_count:
        return np.zeros(0, np.int32)
    nonzero_counts = np.zeros(inputs.shape[1], int)
    for chunk in _iterate_chunks(inputs):
        nonzero_counts += (abs(chunk) > 0).sum(axis=0)
    column_count = np.clip(np.count_nonzero(nonzero_counts >= MIN_NONZERO_COUNT), 1, max_count)
    return np.sort(np.argsort(-nonzero_counts, kind="stable")[:column_count]).astype(np.int32)


def densify_columns(
    inputs: LazyRows, columns: Int[np.ndarray, " columns"] | slice
) -> Float32[np.ndarray, "rows _"]:
    return np.concatenate([chunk[:, columns] for chunk in _iterate_chunks(inputs)])


def _iterate_chunks(inputs: LazyRows) -> Iterator[np.ndarray]:
    row_count, column_count = inputs.shape
    chunk_size = max(1, CHUNK_VALUE_COUNT // column_count)
    for start in range(0, row_count, chunk_size):
        yield inputs[start : start + chunk_size].features
