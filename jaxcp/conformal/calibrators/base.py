"""The calibrator interface, which converts scores into thresholds and p-values."""

import abc
import math
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcp.conformal.ranks import Levels
from jaxcp.conformal.scorers import Candidates, Scorer
from jaxcp.data.arrays import HostFeatures, RowFloats
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

NO_POOL = -1

BandIndices: TypeAlias = Int[np.ndarray, " levels"]
"""For each level, the index of the band whose scores it uses."""


class CalibrationScores(NamedTuple):
    """The input of a calibrator: the scores of held-out rows."""

    values: Float[np.ndarray, "bands rows"]
    categories: Int[np.ndarray, " rows"]
    """Indices in `range(n_categories)`."""
    n_categories: int
    groups: Int[np.ndarray, " rows"]
    """Dependent rows have the same group index. Each group counts as one observation."""
    weights: Float[np.ndarray, " rows"] | None = None
    """Each row's weight as a fraction of the unit weight. None if all weights are equal."""
    cross_fitted: bool = False
    """Whether each row was predicted by members that were trained on the other scored rows."""
    pools: Int[np.ndarray, " categories"] | None = None
    """Each category's pool index. A small category falls back on the scores of its pool."""


class CalibratorQuery(NamedTuple):
    rows: Rows
    scorer: Scorer
    categories: Int[Array, "rows *classes"]


class IntegerRatio(NamedTuple):
    """A probability as a ratio of integers, so that the host can divide in float64."""

    numerator: Int[Tensor, " *rows"]
    denominator: Int[Tensor, " *rows"]

    def to_float(self) -> Float[Tensor, " *rows"]:
        return get_namespace(self.numerator).divide(self.numerator, self.denominator)

    def replace_where(self, condition: Bool[Tensor, " *rows"], other: "IntegerRatio") -> Self:
        where = get_namespace(condition).where
        numerator = where(condition, other.numerator, self.numerator)
        return type(self)(numerator, where(condition, other.denominator, self.denominator))


class SampleSizes(NamedTuple):
    counts: Float[np.ndarray, " categories"]
    unit: str
    """What `counts` counts, such as "rows" or "groups"."""
    cross_fitted: bool = False
    pools: Int[np.ndarray, " categories"] | None = None
    """As in `CalibrationScores`."""
    out_of_support_counts: Float[np.ndarray, " categories"] | float = 0.0
    """How many of `counts` have an infinite score, which no finite threshold covers."""

    def compute_failure_probability(self, assurance: Fraction) -> float:
        """The binomial tail probability that guarantees `assurance`.

        A group can be partly covered, and the tail of a sum of such fractions is at most e times
        the binomial tail (Bentkus 2004). Cross-fitted scores are dependent, mostly where rows share
        leaves. The same factor allows for nearly twice the binomial variance.
        """
        is_binomial = self.unit == "rows" and not self.cross_fitted
        return float(1 - assurance) / (1 if is_binomial else math.e)


class Thresholds(Module):
    """A calibrator bound to fixed confidence levels, with precomputed ranks."""

    @abc.abstractmethod
    def apply(self, query: CalibratorQuery) -> PyTree:
        """Invert the query's scorer at each level, giving intervals, sets or quantiles."""


class Calibrator(Module):
    """Stores the calibration scores. Its arrays may be traced."""

    is_weighted: ClassVar[bool] = False
    """Whether rows have unequal weights, so that p-values are not plain ranks."""
    has_threshold_table: ClassVar[bool] = False
    """Whether a threshold depends only on the level and the category, not on the test row."""

    @property
    def band_count(self) -> int:
        return 1

    def get_effective_sample_size(self) -> float:
        """The number of equally weighted rows that would give equally precise thresholds."""
        sizes = self.get_sample_sizes()
        assert sizes is not None
        return float(sizes.counts.sum())

    def compute_relative_weights(self, features: HostFeatures) -> RowFloats:
        """The weight that each row would have as a test row, as a fraction of the unit weight."""
        return np.ones(len(features))

    @abc.abstractmethod
    def get_sample_sizes(self) -> SampleSizes | None:
        """The sample size of each category, or None if the calibrator is traced."""

    @abc.abstractmethod
    def make_thresholds(self, levels: Levels, bands: BandIndices) -> Thresholds:
        """The thresholds at `levels`."""

    def make_assured_thresholds(
        self, levels: Levels, bands: BandIndices, assurance: Fraction
    ) -> Thresholds:
        """As `make_thresholds`, with training-conditional coverage at probability `assurance`."""
        raise ValueError(
            "assurance needs a threshold at a single rank, which jackknife+ and similar "
            "calibrations do not have. Omit assurance, or use another method."
        )

    @abc.abstractmethod
    def compute_p_values(self, query: CalibratorQuery, candidates: Candidates) -> IntegerRatio:
        """Each candidate's conformal p-value, using the scores of the first band."""

    def without_pools(self) -> Self:
        """A copy in which each category uses only its own scores."""
        return self

    def select_band(self, band: int) -> Self:
        """A copy with only the scores of `band`. Override this if there can be several bands."""
        return self

    def to_device(self) -> Self:
        """A copy whose per-batch arrays, if it has any, are on the default device."""
        return self
