"""Subsamples grouped rows, so that large groups do not outweigh small ones."""

import numpy as np
from jaxtyping import Int


def sample_per_group(
    groups: Int[np.ndarray, " rows"], max_group_size: float, seed: int
) -> Int[np.ndarray, " chosen"]:
    """Return shuffled row indices, with at most `max_group_size` random rows per group."""
    shuffled = np.random.default_rng([seed, 1]).permutation(len(groups))
    sizes = np.bincount(groups)
    if sizes.max() <= max_group_size:
        return shuffled
    group_order = np.argsort(groups[shuffled], kind="stable")
    index_in_group = np.empty_like(shuffled)
    index_in_group[group_order] = np.arange(len(groups)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return shuffled[index_in_group < max_group_size]
