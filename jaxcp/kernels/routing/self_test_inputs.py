"""A small random forest and rows, for the self-tests of the CUDA kernels."""

import numpy as np
from jaxtyping import Float32

from jaxcp.kernels.routing.nodes import Trees, to_order_keys

ROWS, TREES, SPLITS = 40, 5, 20  # more rows than a warp, and leaves at two depths
VALUES = np.array([-1.5, -1e-40, 0, 0.25, 3, np.nan], np.float32)  # rows tie with thresholds


def make_leaf_inputs(features: int, rows: int = ROWS) -> tuple[Trees, np.ndarray]:
    generator, bits = np.random.default_rng(0), features.bit_length()
    shape = TREES, SPLITS
    columns = 1 + generator.integers(features, size=shape)
    nan_goes_left = generator.integers(2, size=shape)
    jumps = 1 + np.arange(SPLITS)  # as in a heap, the children of node i start at 2i + 1
    nodes = np.zeros((TREES, 2 * SPLITS + 1, 2), np.uint32)
    nodes[:, :SPLITS, 0] = to_order_keys(generator.choice(VALUES[:-1], shape))
    nodes[:, :SPLITS, 1] = columns | nan_goes_left << bits | jumps << bits + 1
    nodes[:, SPLITS:, 0] = np.arange(TREES * (SPLITS + 1)).reshape(TREES, -1)
    roots = np.arange(TREES, dtype=np.uint32) * nodes.shape[1]
    trees = Trees(nodes.reshape(-1, 2), roots, features, SPLITS.bit_length(), nodes.shape[1])
    return trees, generator.choice(VALUES, (rows, features))


def make_moment_inputs(features: int, outputs: int) -> tuple[Trees, np.ndarray, np.ndarray]:
    trees, rows = make_leaf_inputs(features)
    return trees, make_leaf_values(outputs), rows


def make_leaf_values(outputs: int) -> Float32[np.ndarray, "leaves outputs"]:
    return np.random.default_rng(0).random((TREES * (SPLITS + 1), outputs), np.float32)
