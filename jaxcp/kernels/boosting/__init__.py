"""Boosted trees: the bin index of each feature of a row, and the sum of its leaf values."""

from jaxcp.kernels.boosting.layout import BinEdges, PackedEnsemble
from jaxcp.kernels.boosting.reference import sum_leaves_for_bins, sum_leaves_for_rows

__all__ = ["BinEdges", "PackedEnsemble", "sum_leaves_for_bins", "sum_leaves_for_rows"]
