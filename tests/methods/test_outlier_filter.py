"""Selection of the rows that a method is fitted on."""

import numpy as np

from jaxcp.methods.adaptive.outlier_filter import find_outliers, sample_balanced_rows


def test_find_outliers_flags_only_dominant_errors():
    errors = np.random.default_rng(0).normal(size=200)
    assert not find_outliers(errors).any()
    errors[:4] = 50, -50, 50, 1e4  # The first three would mask each other.
    assert np.flatnonzero(find_outliers(errors)).tolist() == [0, 1, 2, 3]


def test_sample_balanced_rows_subsamples_large_groups():
    groups = np.r_[np.zeros(100, int), np.arange(2, 42) // 2]
    assert np.bincount(groups[sample_balanced_rows(groups, seed=0)]).tolist() == [6] + [2] * 20
