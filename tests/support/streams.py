"""The data stream and helpers that the tests of `Online` share."""

import jax
import numpy as np

from tests.support.regression import make_regression_data

BATCH_SIZE = 16
X, Y = make_regression_data(8192, seed=1)
TRAINING_DATA = make_regression_data(4000)


def discretize_targets(y):
    return np.array(["high", "low", "middle"])[np.digitize(y, [1, 3]) - 2]


def are_pytrees_equal(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(left, right) for left, right in pairs)


def make_batch_indices(batch_count):
    return np.arange(batch_count * BATCH_SIZE).reshape(batch_count, BATCH_SIZE)
