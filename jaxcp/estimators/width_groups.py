"""Combines the factors of `explain_width` into a few groups."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

SIGNALS_BY_GROUP = {
    "noise in similar rows": (
        "errors of the neighbours",
        "targets of the neighbours",
        "errors of the smooth model",
    ),
    "model uncertainty": (
        "spread of the trees",
        "disagreement of the models",
        "size of the correction",
    ),
    "distance from the training rows": ("distance to the neighbours", "extrapolation"),
    "predicted value": ("level of the prediction", "transformation of the target"),
}


def group_width_factors(
    by_signal: Mapping[str, np.ndarray], by_feature: Float[np.ndarray, "rows features"]
) -> dict[str, np.ndarray]:
    """Multiply the factors within each group, which preserves each row's product."""
    remaining, ones = dict(by_signal), np.ones(len(by_feature))
    by_group = {
        group: np.prod([remaining.pop(signal, ones) for signal in signals], axis=0)
        for group, signals in SIGNALS_BY_GROUP.items()
    }
    # A custom method's signals belong to no group, so they keep their columns.
    return by_group | {"feature values": by_feature.prod(axis=1)} | remaining
