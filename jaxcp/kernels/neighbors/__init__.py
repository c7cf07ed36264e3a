"""Exact k-nearest-neighbour search. Ties go to the lower reference index on every device."""

from jaxcp.kernels.neighbors.index import NeighborIndex
from jaxcp.kernels.neighbors.nearest import MAX_NEIGHBORS, ReferenceIndex, nearest_neighbors
from jaxcp.kernels.neighbors.reference import Neighbors, search_neighbors

__all__ = [
    "MAX_NEIGHBORS",
    "NeighborIndex",
    "Neighbors",
    "ReferenceIndex",
    "nearest_neighbors",
    "search_neighbors",
]
