"""A small random boosted model and rows, for the self-tests of the CUDA kernels."""

import numpy as np
from jaxtyping import Int32

from jaxcp.kernels.boosting.layout import FEATURE, FIRST, HIGH, LOW, MIDDLE, STOP, PackedEnsemble

ROWS, GROUPS, TREES, BINS = 40, 2, 8, 6  # more rows than a warp
SPLIT_LEAVES = [[0, 2, 5], [0, 1, 2], [2, 4, 5], [2, 3, 4]]  # first, middle and stop, in every tree


def make_bin_inputs() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys = np.array([0, 7, 2**31 - 1, 2**31, 2**31 + 9, 2**32 - 1], np.uint32)
    edges = np.concatenate([keys[1::2], keys])
    starts = np.array([0, len(keys) // 2, len(edges)], np.int32)
    return edges, starts, np.random.default_rng(0).choice(keys, (ROWS, 2))


def make_sum_inputs(used: int, width: int) -> tuple[PackedEnsemble, Int32[np.ndarray, "rows used"]]:
    generator, split_count = np.random.default_rng(0), TREES * len(SPLIT_LEAVES)
    splits = np.zeros((split_count, STOP + 1), np.int32)
    splits[:, FEATURE] = generator.integers(used, size=split_count)
    splits[:, [LOW, HIGH]] = np.sort(generator.integers(BINS + 1, size=(split_count, 2)))
    splits[::3, [LOW, HIGH]] = BINS + 1, BINS  # These splits test the first category set.
    splits[::5, [LOW, HIGH]] = BINS + 2, BINS
    splits[:, [FIRST, MIDDLE, STOP]] = np.tile(SPLIT_LEAVES, (TREES, 1))
    ensemble = PackedEnsemble(
        splits=splits,
        tree_starts=np.arange(TREES + 1, dtype=np.int32) * len(SPLIT_LEAVES),
        leaf_values=generator.random((width, split_count + TREES), np.float32),
        boundaries=np.array([1, 2, 4, 0, 3], np.int32),
        set_starts=np.array([0, 3, 5], np.int32),
        n_bins=np.asarray(BINS, np.int32),
        groups=GROUPS,
        depth=len(SPLIT_LEAVES),
    )
    return ensemble, generator.integers(BINS, size=(ROWS, used), dtype=np.int32)
