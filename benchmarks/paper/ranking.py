"""Rank tests of setups over data sets, following García and Herrera (JMLR 9, 2008)."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.stats


def compute_mean_ranks(table: pd.DataFrame) -> pd.Series:
    """Return each column's mean rank over the rows, where 1 is the smallest value."""
    return table.rank(axis=1).mean()


def compute_friedman_p_value(table: pd.DataFrame) -> float:
    """Return the p-value of the hypothesis that all columns have the same mean rank."""
    return float(scipy.stats.friedmanchisquare(*table.to_numpy().T).pvalue)


def compute_pairwise_p_values(ranks: pd.Series, dataset_count: int) -> pd.Series:
    """Return the Bergmann-Hommel adjusted p-value for the equality of each pair of mean ranks."""
    setup_count = len(ranks)
    differences = np.abs([a - b for a, b in itertools.combinations(ranks, 2)])
    p_values = 2 * scipy.stats.norm.sf(
        differences / np.sqrt(setup_count * (setup_count + 1) / (6 * dataset_count))
    )
    pairs = pd.MultiIndex.from_tuples(itertools.combinations(ranks.index, 2))
    return pd.Series(adjust_bergmann_hommel(p_values, setup_count), pairs)


def adjust_bergmann_hommel(p_values: np.ndarray, setup_count: int) -> np.ndarray:
    """Adjust the p-values of all pairs of `setup_count` setups, in `combinations` order.

    A pair is rejected only if Bonferroni's test rejects every set of pairs that contains it and
    could be the true hypotheses. Equality is transitive, so those sets are the partitions of the
    setups. As usual, no pair is rejected before one with a smaller p-value.
    """
    first, second = np.triu_indices(setup_count, 1)
    labels = np.array(list(_enumerate_partitions(setup_count)))
    is_null = labels[:, first] == labels[:, second]
    bonferroni = is_null.sum(axis=1) * np.where(is_null, p_values, 1).min(axis=1)
    adjusted = np.where(is_null, bonferroni[:, None], 0).max(axis=0)
    return np.where(p_values <= p_values[:, None], adjusted, 0).max(axis=1).clip(max=1)


def find_equivalent_groups(
    ranks: pd.Series, adjusted: pd.Series, alpha: float = 0.05
) -> list[list]:
    """Return the maximal runs of setups, in rank order, with no significantly different pair."""
    order, different = list(ranks.sort_values().index), adjusted.index[adjusted < alpha]
    runs = [order[a : b + 1] for a, b in itertools.combinations(range(len(order)), 2)]
    groups = [run for run in runs if not any(set(pair) <= set(run) for pair in different)]
    return [run for run in groups if not any(set(run) < set(other) for other in groups)]


def _enumerate_partitions(setup_count: int) -> Iterator[tuple[int, ...]]:
    """Yield each partition of the setups once, as the block index of each setup."""
    if setup_count == 1:
        yield (0,)
        return
    for labels in _enumerate_partitions(setup_count - 1):
        yield from ((*labels, block) for block in range(max(labels) + 2))
