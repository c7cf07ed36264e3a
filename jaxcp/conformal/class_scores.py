"""The nonconformity scores that a classifier's `method` selects. All are at most zero."""

import abc
import dataclasses
import numbers
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.tiles import map_tiles

PerClass: TypeAlias = Float[Array, "rows classes"]


class ClassScore(abc.ABC):
    """Converts class probabilities into class scores."""

    @abc.abstractmethod
    def __call__(self, probabilities: PerClass) -> PerClass:
        """The score of each class."""

    def get_min_score(self, class_count: int) -> float:
        """The score of a class with probability 1."""
        return -1.0

    def get_randomization_range(self, probabilities: Float[Tensor, " *shape"]) -> Tensor:
        """A randomised score adds a uniform random fraction of this value."""
        return probabilities


@dataclasses.dataclass(frozen=True)
class LAC(ClassScore):
    """Least ambiguous sets (Sadinle, Lei and Wasserman 2019): the negated class probability."""

    def __call__(self, probabilities: PerClass) -> PerClass:
        return -probabilities

    def get_randomization_range(self, probabilities: Float[Tensor, " *shape"]) -> Tensor:
        return 0 * probabilities


@dataclasses.dataclass(frozen=True)
class APS(ClassScore):
    """The total probability of all likelier classes (Romano, Sesia and Candès 2020), minus one.

    It is summed from the least likely class, so only a class of probability 0 scores exactly 0.
    """

    def __call__(self, probabilities: PerClass) -> PerClass:
        def score_tile(probabilities: Float[Array, "tile classes"]) -> Float[Array, "tile classes"]:
            others = probabilities[:, :, None]
            return -jnp.where(others <= probabilities[:, None], others, 0).sum(axis=1)

        return map_tiles(score_tile, probabilities, row_bytes=4 * probabilities.shape[1] ** 2)


@dataclasses.dataclass(frozen=True)
class RAPS(ClassScore):
    """The `"aps"` score with a penalty on the class's rank, which keeps unlikely classes out.

    See Angelopoulos, Bates, Malik and Jordan (2021). Coverage holds for any parameters that were
    not tuned on the calibration rows.

    Args:
        penalty: the score added for each rank beyond `free_ranks`, from 0 to 1.
        free_ranks: the number of top-ranked classes that have no penalty.

    Example:
        >>> RAPS(penalty=0.1)
        RAPS(penalty=0.1, free_ranks=1)
    """

    penalty: float = 0.01
    free_ranks: int = 1

    def __post_init__(self) -> None:
        is_valid = isinstance(self.free_ranks, numbers.Integral) and self.free_ranks >= 1
        if not (is_valid and isinstance(self.penalty, numbers.Real) and 0 <= self.penalty <= 1):
            raise ValueError(
                f"Invalid {self!r}. Pass a penalty from 0 to 1 and a positive integer free_ranks."
            )

    def __call__(self, probabilities: PerClass) -> PerClass:
        """Subtract the penalties that a class avoids, so that no sum mixes signs."""
        max_count = self._count_penalised_ranks(probabilities.shape[1])

        def count_tile(probabilities: Float[Array, "tile classes"]) -> Int[Array, "tile classes"]:
            # Tied classes get their worst rank, unless they are tied for first.
            less_likely = (probabilities[:, :, None] < probabilities[:, None]).sum(axis=1)
            is_likeliest = probabilities == probabilities.max(axis=1, keepdims=True)
            return jnp.where(is_likeliest, max_count, jnp.minimum(less_likely, max_count))

        counts = map_tiles(count_tile, probabilities, row_bytes=4 * probabilities.shape[1] ** 2)
        return APS()(probabilities) - float(self.penalty) * counts.astype(probabilities.dtype)

    def get_min_score(self, class_count: int) -> float:
        return -1.0 - float(self.penalty) * self._count_penalised_ranks(class_count)

    def _count_penalised_ranks(self, class_count: int) -> int:
        return max(class_count - int(self.free_ranks), 0)


CLASS_SCORES: dict[str, type[ClassScore]] = {"lac": LAC, "aps": APS, "raps": RAPS}
