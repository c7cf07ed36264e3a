"""The interface of a method: fit on a `Sample`, and return a `Rule` that computes bands.

Predictions, targets and scales are float32 on the normalised scale of `TargetScale`.
"""

import abc
import dataclasses
import enum
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibrators.base import CalibrationScores, Calibrator
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.data.support import CensoringIntervals
from jaxcp.models.base import Model, Rows
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

FOLD_COUNT = 5
MIN_BETA = 1e-7  # keeps scales positive when beta is 0


class Need(enum.StrEnum):
    """A method's requirement on the model and on how rows are held out."""

    ANY_MODEL = "any model"
    FOREST = "forest"
    TRAINING_ROWS = "training rows"
    OUT_OF_BAG = "out of bag"
    LEFT_OUT = "left out"
    """For every row, some ensemble members (trees or fold models) were trained without it."""


class TrainingRows(NamedTuple):
    """A forest's training set, in its original order."""

    features: Float32[np.ndarray, "training_rows features"]
    targets: Float32[np.ndarray, " training_rows"]


@dataclasses.dataclass(frozen=True)
class Sample:
    """A method's training data, in NumPy. Each prediction is out of sample for its row's group."""

    rows: Rows
    targets: Float32[np.ndarray, " rows"]
    groups: Int[np.ndarray, " rows"]
    """Group indices, from 0. Dependent rows have the same index."""
    target_range: float
    out_of_bag: Bool[np.ndarray, "rows trees"] | None
    """The trees that each prediction averages. None for held-out rows, which use all trees."""
    training: TrainingRows | None
    """None unless the model is a forest whose training rows are known."""
    frozen: bool
    """Whether the model was prefitted, in which case its predictions should not be corrected."""
    seed: int
    constrained: bool = False
    """Whether the model does not estimate the plain mean, e.g. it is monotonic or weighted."""
    leaf_weights: Float[np.ndarray, " training_rows"] | None = None
    """Each training row's weight in its leaves, for `Need.TRAINING_ROWS`. None if uniform."""
    left_out_by: Bool[np.ndarray, "rows folds"] | None = None
    """The fold model that made each prediction, if the model is an ensemble of fold models."""
    cells: CensoringIntervals | None = None
    """Each target's censoring interval, if targets are clipped or rounded."""
    floor_edge: float = -np.inf
    """Latent values below this are observed as the lowest possible target."""

    @property
    def unseen_by(self) -> Bool[np.ndarray, "rows members"] | None:
        """The members (trees or fold models) that made each prediction. None means all."""
        return self.left_out_by if self.out_of_bag is None else self.out_of_bag

    @property
    def forest(self) -> Model | None:
        return self.rows.forest

    @property
    def residuals(self) -> Float32[np.ndarray, " rows"]:
        return self.targets - self.rows.prediction

    def folds(self, count: int = FOLD_COUNT) -> Int[np.ndarray, " rows"]:
        """Return each row's fold index, below `count`. A group stays in one fold."""
        unique_groups, groups = np.unique(self.groups, return_inverse=True)
        return np.random.default_rng(self.seed).permutation(len(unique_groups))[groups] % count

    def fold_masks(self) -> Iterator[Bool[np.ndarray, " rows"]]:
        """Yield the row mask of each non-empty fold."""
        folds = self.folds()
        return (folds == fold for fold in np.unique(folds))


class Rule(Module):
    """A fitted method: a pytree that is called under `jit`."""

    @abc.abstractmethod
    def __call__(self, rows: Rows) -> Band:
        """Compute the band of each new row."""

    @property
    def confidences(self) -> tuple[float, ...]:
        """The levels at which the band is calibrated. Empty if it does not depend on the level."""
        return ()


class Method(abc.ABC):
    """The hyperparameters of a method."""

    learns: ClassVar[bool] = True
    """Whether `fit` reads the targets. Held-out rows are then split between it and calibration."""
    learns_support: ClassVar[bool] = False
    """Whether outputs respect the floor, cap and grid inferred from the training targets."""
    constant_difficulty: ClassVar[bool] = False
    """Whether all bands have the same width and scale, which rules out difficulty bins."""
    needs: ClassVar[str] = Need.ANY_MODEL
    """A `Need`, or its value: `"any model"`, `"forest"`, `"training rows"` or `"out of bag"`."""
    most_features: ClassVar[int | None] = None
    """How many of a large sparse matrix's densest columns the method reads. None means all."""

    @abc.abstractmethod
    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        """Return the rule for new rows, and the bands of the rows in `sample`.

        Out-of-bag calibration scores those bands, so a row's band must not depend on its target or
        its group's targets: cross-fit whatever is learned, over `sample.folds()`.
        """

    def calibrator(self, scores: CalibrationScores, sample: Sample) -> Calibrator:
        """Build the calibrator that turns the calibration `scores` into thresholds."""
        return RankCalibrator.from_scores(scores)


class OptionalCapability(Rule):
    """The base of operations that only some rules support. A rule declares one by subclassing."""

    unsupported_message: ClassVar[str]

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        """Return `rule`, or raise ValueError if it lacks this capability."""
        if not isinstance(rule, cls):
            raise ValueError(cls.unsupported_message)
        return rule


class RuleWithBeta(OptionalCapability):
    """A rule that adds a constant to every scale, as Johansson et al. (2014) do."""

    beta: eqx.AbstractVar[Float[Tensor, ""]]
    """On the normalised scale."""
    target_range: eqx.AbstractVar[Float[Tensor, ""]]

    unsupported_message = "The model's method has no beta. Fit it with method='knn'."

    def with_beta(self, beta: Tensor | np.number | float) -> Self:
        """Return a copy with `beta`, a fraction of the target's range, which may be traced."""
        return dataclasses.replace(self, beta=jnp.asarray(beta * self.target_range))


def normalize_beta(beta: float | int | np.number, sample: Sample) -> Float32[np.ndarray, ""]:
    """Convert `beta` from a fraction of the target's range to the normalised scale."""
    if not 0 <= beta < np.inf:
        raise ValueError(f"beta is {beta}. Pass a fraction of the target's range, such as 0.01.")
    return np.asarray(max(float(beta), MIN_BETA) * sample.target_range, np.float32)


class RuleWithFeatureWeights(OptionalCapability):
    unsupported_message = "The model's method has no feature_weights. Fit it with method='knn'."

    @abc.abstractmethod
    def with_feature_weights(self, weights: Float[Array, " features"]) -> Self:
        """Return a copy whose distance scales the features by `weights`, which may be traced."""


class WidthFactors(NamedTuple):
    """Log factors that sum to the log ratio of a row's width to an average row's width."""

    by_signal: dict[str, Float[Tensor, " rows"]]
    by_feature: Float[Tensor, "rows features"]


class RuleWithWidthFactors(OptionalCapability):
    unsupported_message = (
        "Only the adaptive method can explain interval widths, and only if it was fitted on at "
        "least 30 rows. Fit the model again with method='adaptive'."
    )

    @abc.abstractmethod
    def compute_width_factors(self, rows: Rows) -> WidthFactors:
        """Attribute the log width of each new row's band to its inputs."""


class StandardErrorModel(Module):
    @abc.abstractmethod
    def compute_standard_error(
        self, forest_errors: Float[np.ndarray, " rows"], scales: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " rows"]:
        """Convert the forest's standard errors to those of the corrected prediction."""


class RuleWithCorrection(Rule):
    """A rule that may correct the model's prediction."""

    @property
    @abc.abstractmethod
    def standard_error_model(self) -> StandardErrorModel | None:
        """None if the forest's standard errors apply unchanged."""


def get_standard_error_model(rule: Rule) -> StandardErrorModel | None:
    return rule.standard_error_model if isinstance(rule, RuleWithCorrection) else None
