"""Recovers how often each tree of a scikit-learn forest sampled each training row."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int, UInt

from jaxcp.data.arrays import RowFloats
from jaxcp.models.external import Estimator
from jaxcp.trees.readers.forest_reader import BAGGING_TYPES

InBagCounts: TypeAlias = UInt[np.ndarray, "trees training_rows"]


class BootstrapCounts(NamedTuple):
    counts: InBagCounts | None
    """None if the forest's recorded samples no longer match its trees."""
    group_rows: Int[np.ndarray, " groups"] | None = None
    """The index of one training row per group, if the trees sampled whole groups."""


def record_bootstrap_counts(trees: list[Estimator], bootstrap: BootstrapCounts) -> None:
    """Store custom bootstrap counts on the trees, so that refitting the forest discards them."""
    assert bootstrap.counts is not None
    for tree, counts in zip(trees, bootstrap.counts, strict=True):
        tree.drawn_counts_ = counts
        tree.drawn_units_ = bootstrap.group_rows


def read_bootstrap_counts(model: Estimator, weights: RowFloats | None = None) -> BootstrapCounts:
    """Read the counts. `weights` marks zero-weight rows, which scikit-learn < 1.9 also samples."""
    trees = model.estimators_
    if uses_samplers(model):
        return BootstrapCounts(_count_resampled(model))
    has_counts = [hasattr(tree, "drawn_counts_") for tree in trees]
    if all(has_counts):
        counts = np.stack([tree.drawn_counts_ for tree in trees])
        return BootstrapCounts(counts, trees[0].drawn_units_)
    return BootstrapCounts(None if any(has_counts) else _count_samples(model, weights))


def uses_samplers(model: Estimator) -> bool:
    """Whether `model` is an imbalanced-learn forest, whose samplers select each tree's rows."""
    return hasattr(model, "sampling_strategy")


def _count_resampled(model: Estimator) -> InBagCounts | None:
    """Count the samplers' rows, or return None if the trees bootstrapped those again.

    The forest does not record its row count, so the result ends at the last sampled row.
    """
    if isinstance(model, BAGGING_TYPES) or model.bootstrap:
        return None
    samples_by_tree = [sampler.sample_indices_ for sampler in model.samplers_]
    row_count = 1 + max(rows.max() for rows in samples_by_tree)
    counts = np.array([np.bincount(rows, minlength=row_count) for rows in samples_by_tree])
    return counts.astype(np.min_scalar_type(counts.max()))


def _count_samples(model: Estimator, weights: np.ndarray | None) -> InBagCounts | None:
    """Count `estimators_samples_`. They are regenerated from seeds, so verify them at the roots."""
    samples = model.estimators_samples_
    if len(samples) != len(model.estimators_):
        return None
    # No public attribute has the row count, and the last rows may never have been sampled.
    row_count = model._n_samples
    takes_subsets = model.bootstrap or isinstance(model, BAGGING_TYPES)
    in_bag = np.empty((len(samples), row_count), np.uint8)
    for index, (tree, sample) in enumerate(zip(model.estimators_, samples, strict=True)):
        rows = sample if weights is None else sample[weights[sample] > 0]
        counts = np.bincount(rows, minlength=row_count)
        if takes_subsets and np.count_nonzero(counts) != tree.tree_.n_node_samples[0]:
            return None
        if counts.max() > np.iinfo(in_bag.dtype).max:
            in_bag = in_bag.astype(np.uint32)
        in_bag[index] = counts
    return in_bag
