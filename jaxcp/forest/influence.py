"""Expresses each estimator of a forest's sampling variance as a quadratic form in its trees.

With `d` the trees' deviations from their mean at one row, the influence of training row `i` is
`scale[i] * sum_b in_bag[b, i] * d[b]`, and the variance is the sum of the squared influences. The
methods differ only in `scale`, and in whether a row sampled twice counts twice.
"""

import numpy as np
from jaxtyping import Float, Float32, Int, Integer

VARIANCE_METHODS = ("infinitesimal", "jackknife", "u-statistic")
MIN_TREE_COUNT = 4  # the bias correction divides by n_trees - 3
BLOCK_VALUE_COUNT = 2**22  # bootstrap counts converted to float at a time
# The z-score above which sampling counts as weighted. A lower value detects milder weights, but
# raises more false alarms.
WEIGHTED_Z_SCORE = 5

Counts = Integer[np.ndarray, "trees units"]
Gram = Float32[np.ndarray, "trees trees"]


def compute_influence_gram(in_bag: Counts, method: str, with_replacement: bool) -> Gram:
    """Compute the matrix `G` for which `d' G d` is the method's variance before bias correction."""
    n_trees = len(in_bag)
    tree_counts = sum((tree > 0 for tree in in_bag), np.zeros(in_bag.shape[1], np.int32))
    _validate_method(method, with_replacement, tree_counts, n_trees)
    shrinkage = np.sqrt(1 - 1 / len(tree_counts))
    with np.errstate(divide="ignore", invalid="ignore"):
        if method == "jackknife":
            scale = shrinkage / (n_trees - tree_counts)
        elif with_replacement:
            scale = np.full(len(tree_counts), 1 / n_trees)
        else:
            rates = tree_counts / n_trees
            is_weighted = is_weighted_bootstrap(in_bag)
            probability = rates if is_weighted else np.full_like(rates, rates.mean())
            weight = probability / tree_counts if method == "u-statistic" else shrinkage / n_trees
            scale = weight / (1 - probability)
    # A row that is in all trees or in none has no measurable influence.
    scale = np.where(np.isfinite(scale), scale, 0).astype(np.float32)
    gram = np.zeros((n_trees, n_trees), np.float32)
    block_size = max(1, BLOCK_VALUE_COUNT // n_trees)
    for start in range(0, len(scale), block_size):
        block = slice(start, start + block_size)
        counts = in_bag[:, block] if method == "infinitesimal" else in_bag[:, block] > 0
        loadings = counts.astype(np.float32)
        loadings -= loadings.mean(axis=0)
        loadings *= scale[block]
        gram += loadings @ loadings.T
    return gram


def compute_monte_carlo_bias(gram: Float[np.ndarray, "trees trees"]) -> Float[np.ndarray, " trees"]:
    """The weights `w` for which `(d' G d - w . d^2) B / (B - 3)` is unbiased with `B` trees.

    This is the U-centring of Székely and Rizzo (2014): it drops every product of a tree with
    itself. Wager, Hastie and Efron's `m v / B` is its leading term, but leaves `m v / B^2` behind,
    which rivals the variance itself when the training rows number `m = 10,000` and `B = 500`.
    """
    tree_count, diagonal = len(gram), np.diagonal(gram)
    return (tree_count * diagonal - diagonal.sum() / (tree_count - 1)) / (tree_count - 2)


def is_weighted_bootstrap(in_bag: Counts) -> bool:
    """Whether the rows had unequal sampling probabilities, with or without replacement.

    With equal probabilities the trees' counts are uncorrelated, so the variance over rows of their
    sum is the sum of their variances. A row that is favoured in every tree adds a covariance.
    """
    variance = in_bag.sum(axis=0).var()
    expected = sum(counts.var() for counts in in_bag)
    return bool(variance > expected * (1 + WEIGHTED_Z_SCORE * np.sqrt(2 / in_bag.shape[1])))


def _validate_method(
    method: str, with_replacement: bool, tree_counts: Int[np.ndarray, " units"], n_trees: int
) -> None:
    if method not in VARIANCE_METHODS:
        raise ValueError(f"method is {method!r}. Pass one of {list(VARIANCE_METHODS)}.")
    if n_trees < MIN_TREE_COUNT:
        raise ValueError(
            f"Standard errors need at least {MIN_TREE_COUNT} trees, and hundreds to be useful, but "
            f"the forest has {n_trees}. Grow more trees."
        )
    if np.isin(tree_counts, (0, n_trees)).all():
        raise ValueError(
            "Every tree drew the same rows, so sampling variance cannot be estimated. "
            "Fit on more rows with bootstrap=True, or a Bagging model with max_samples below 1."
        )
    if method == "u-statistic" and with_replacement:
        raise ValueError(
            "method='u-statistic' is for subsamples drawn without replacement, such as those of "
            "Bagging with bootstrap=False. Use 'infinitesimal' or 'jackknife' for this forest."
        )
