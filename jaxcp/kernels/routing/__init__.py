"""Tree routing: the leaf that each row reaches, and the moments of the leaf values."""

from jaxcp.kernels.routing.nodes import Trees
from jaxcp.kernels.routing.reference import (
    Moments,
    compute_leaf_moments,
    compute_tree_moments,
    find_leaves,
)

__all__ = ["Moments", "Trees", "compute_leaf_moments", "compute_tree_moments", "find_leaves"]
