"""Selects the rows for a least-squares fit, so that no single row or group dominates it.

Cross-fitting assumes that a fit without one fold is no better than the fit on all rows. One outlier
violates that: its fold is scored by the only clean fit, while new rows get a contaminated one. Such
rows are therefore scored, but not fitted on.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcp.data.groups import sample_per_group

# A row dominates if its squared error exceeds this fraction of the sum of all smaller ones.
# Omitting any other row changes the estimated noise by less than a quarter.
DOMINANCE_RATIO = 0.5
MAX_OUTLIER_FRACTION = 0.05  # more outliers than this are spread over all folds
MAX_GROUP_SIZE_RATIO = 3  # relative to the median group size


def find_outliers(errors: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Flag the largest errors, down to the smallest that dominates all errors below it."""
    squares = np.square(errors, dtype=float)
    ascending = np.sort(squares)
    sums_below = np.cumsum(ascending) - ascending
    max_count = max(2, int(MAX_OUTLIER_FRACTION * len(errors)))
    tail = ascending[-max_count:]
    dominating = tail[tail > DOMINANCE_RATIO * sums_below[-max_count:]]
    return squares >= dominating.min(initial=np.inf)


def sample_balanced_rows(
    groups: Int[np.ndarray, " rows"], seed: int
) -> Int[np.ndarray, " selected"]:
    """Return shuffled row indices, subsampling groups that are far larger than the median."""
    group_sizes = np.bincount(groups)
    max_group_size = MAX_GROUP_SIZE_RATIO * float(np.median(group_sizes[group_sizes > 0]))
    return sample_per_group(groups, max_group_size, seed)
