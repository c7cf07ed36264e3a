"""Conformalised quantile regression (Romano, Patterson and Candès 2019) on the forest's leaves."""

import dataclasses
from typing import ClassVar, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float

from jaxcp.conformal.band import Band, Bounds
from jaxcp.conformal.mixture import Mixture
from jaxcp.data.support import CensoringIntervals
from jaxcp.forest.quantile_forest import build_leaf_contents, compute_quantile_ranks
from jaxcp.kernels.order_statistics import LeafContents
from jaxcp.methods.base import Method, Need, Rule, Sample
from jaxcp.models.base import Rows
from jaxcp.models.forest import Forest
from jaxcp.runtime.arrays import Tensor, get_namespace, pad_rows, round_up_size
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.pytrees import Module

CONFIDENCE_GRID = (*(percent / 100 for percent in range(50, 100)), 0.975, 0.995, 0.999)
# A row's mixture has one component at each of these quantiles of its leaves' targets.
KNOT_LEVELS = tuple(scipy.special.expit(np.sinh(np.linspace(-2.3, 2.3, 17))).tolist())
MIN_SCALE = 1e-3  # a fraction of the median absolute error
GAP_FRACTION = 0.5  # a component's scale, as a fraction of the gap between centres
CENSORED_OFFSET = 10.0  # in scales; moves a component on the floor or cap beyond it
MAX_PADDING_TARGET_COUNT = 2**16  # padding is never read, so it costs only memory


@dataclasses.dataclass(frozen=True)
class Quantile(Method):
    """Widen or shrink the quantile forest's central interval.

    The band is calibrated at each whole percent from 50 to 99, and at 97.5, 99.5 and 99.9. Any
    other confidence uses the nearest band with the exact rank for that confidence, so it is equally
    valid. Quantiles and the distribution function are the quantile forest's, calibrated.
    """

    learns: ClassVar[bool] = False
    learns_support: ClassVar[bool] = True
    needs: ClassVar[str] = Need.TRAINING_ROWS

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        assert sample.training is not None
        forest = cast(Forest, sample.forest)
        contents = build_leaf_contents(forest, *sample.training, sample.leaf_weights)
        targets = np.sort(sample.training.targets)
        smoothing = QuantileSmoothing.from_sample(sample)
        rule = QuantileRule.from_leaf_contents(contents, targets, CONFIDENCE_GRID, smoothing)
        rule = to_device(rule)
        arguments = (rule, forest.strip_training_state()), sample.rows.features, sample.out_of_bag
        level_count = 2 * len(CONFIDENCE_GRID) + len(KNOT_LEVELS)
        bounds, knots = map_rows(_compute_bounds_and_knots, *arguments, values_per_row=level_count)
        return rule, rule.build_band(sample.rows.prediction, bounds, knots)


class QuantileSmoothing(Module):
    """Converts a row's quantiles at `levels` to a mixture."""

    min_scale: Float[Tensor, ""]
    censoring_bounds: Float[Tensor, "2"]
    """The floor and the cap if targets lie on them, and otherwise -inf and inf."""
    levels: tuple[float, ...] = eqx.field(static=True)
    gap_fraction: float = eqx.field(static=True)
    censored_offset: float = eqx.field(static=True)

    @classmethod
    def from_sample(cls, sample: Sample) -> "QuantileSmoothing":
        targets = sample.targets
        intervals = sample.cells or CensoringIntervals(targets, targets)
        on_floor, on_cap = intervals.find_unbounded_ends()
        floor = targets[on_floor].max(initial=-np.inf)
        cap = targets[on_cap].min(initial=np.inf)
        min_scale = MIN_SCALE * np.median(np.abs(sample.residuals)) + 1e-6
        bounds = np.array([floor, cap], np.float32)
        return cls(
            np.asarray(min_scale, np.float32), bounds, KNOT_LEVELS, GAP_FRACTION, CENSORED_OFFSET
        )

    def build_mixture(self, knots: Float[Tensor, "levels rows"]) -> Mixture:
        xp, levels = get_namespace(knots), np.array(self.levels, np.float32)
        floor, cap = xp.asarray(self.censoring_bounds)
        weights = np.diff(np.hstack([0, (levels[:-1] + levels[1:]) / 2, 1]).astype(np.float32))
        scales = self.gap_fraction * xp.gradient(knots, axis=0) + xp.asarray(self.min_scale)
        signed_scales = xp.where(knots <= floor, -scales, xp.where(knots >= cap, scales, 0))
        centres = knots + self.censored_offset * signed_scales
        return Mixture(xp.broadcast_to(weights[:, None], knots.shape), centres, scales)


class QuantileRule(Rule):
    contents: LeafContents
    sorted_targets: Float[Tensor, " ranks"]
    """The training targets, followed by padding."""
    smoothing: QuantileSmoothing
    grid: tuple[float, ...] = eqx.field(static=True)

    @classmethod
    def from_leaf_contents(
        cls,
        contents: LeafContents,
        sorted_targets: Float[np.ndarray, " training_rows"],
        grid: tuple[float, ...],
        smoothing: QuantileSmoothing,
    ) -> "QuantileRule":
        capacity = round_up_size(len(sorted_targets), MAX_PADDING_TARGET_COUNT)
        padded = pad_rows(sorted_targets, capacity, sorted_targets[-1])
        return cls(contents, padded, smoothing, grid)

    @property
    def confidences(self) -> tuple[float, ...]:
        return self.grid

    def __call__(self, rows: Rows) -> Band:
        assert rows.confidence is not None
        forest = cast(Forest, rows.model)
        bounds = self.compute_bounds(forest, rows.confidence, rows.features)
        # jit removes whichever of the two searches the op does not use.
        return self.build_band(rows.prediction, bounds, self.compute_knots(forest, rows.features))

    def build_band(
        self, prediction: Float[Tensor, " rows"], bounds: Bounds, knots: Float[Tensor, "rows knots"]
    ) -> Band:
        mixture = self.smoothing.build_mixture(knots.T)
        ones = get_namespace(prediction).ones_like(prediction)
        return Band(prediction, bounds.lower.T, bounds.upper.T, ones, mixture=mixture)

    def compute_bounds(
        self, forest: Forest, confidence: Tensor, X: Array, tree_mask: Array | None = None
    ) -> Bounds:
        """Return the lower and upper quantiles, each of shape (rows, levels)."""
        levels = jnp.concatenate([1 - confidence, 1 + confidence]) / 2
        ranks = compute_quantile_ranks(forest, self.contents, levels, X, tree_mask)
        return Bounds(*jnp.split(self.sorted_targets[ranks], 2, axis=1))

    def compute_knots(self, forest: Forest, X: Array, tree_mask: Array | None = None) -> Array:
        """Return the quantiles at which the mixture's components are centred, as (rows, knots)."""
        levels = jnp.asarray(self.smoothing.levels, jnp.float32)
        ranks = compute_quantile_ranks(forest, self.contents, levels, X, tree_mask)
        return self.sorted_targets[ranks]


def _compute_bounds_and_knots(
    shared: tuple[QuantileRule, Forest],
    X: Float[Array, "rows features"],
    tree_mask: Bool[Array, "rows trees"] | None,
) -> tuple[Bounds, Float[Array, "rows knots"]]:
    rule, forest = shared
    bounds = rule.compute_bounds(forest, jnp.asarray(rule.grid, jnp.float32), X, tree_mask)
    return bounds, rule.compute_knots(forest, X, tree_mask)
