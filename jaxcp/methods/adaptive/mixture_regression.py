"""A mixture whose parameters are linear in a row's inputs, fitted by penalised likelihood."""

import abc
import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcp.conformal.band import Band
from jaxcp.conformal.mixture import Mixture, Thinning, compute_t_cdf, compute_t_density
from jaxcp.data.support import CensoringIntervals
from jaxcp.methods.base import FOLD_COUNT
from jaxcp.methods.cross_fitting import CrossFitResult, FitIndices, Folds, Masks, cross_fit
from jaxcp.methods.fitting.optimization import minimize_loss, pad_training_rows
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.runtime.arrays import Tensor, get_namespace, pad_rows, round_up_size
from jaxcp.runtime.compilation.stored_programs import jit_with_disk_cache
from jaxcp.runtime.pytrees import Module

# Tuned on half of the paper's data sets.
INITIAL_CENTRES = -0.8, -0.25, 0.25, 0.8  # the initial mixture is approximately normal
INITIAL_SCALES = 0.7, 0.5, 0.5, 0.7
SCALE_PENALTY = 0.5  # multiplies each input's penalty
SHAPE_PENALTY = 1.0
CONSTANT_PENALTY = 15.0
THINNING_PENALTY = 1.0
MIN_SCALE = 0.01  # a fraction of the mean absolute error
MAX_INPUT_Z_SCORE = 4.0  # standard deviations
MAX_EXPONENT = 6.0
STEP_COUNT = 300
MIN_BATCH_SIZE = 256
LEARNING_RATE = 0.03

MIN_PADDED_INPUT_COUNT = 32  # fewer inputs are padded, to reuse one compiled program
MIN_INTERVAL_WIDTH = 0.2  # in scales; a narrower interval uses the density at its midpoint
CLIP_LIMIT = 1e9  # in mean absolute errors; replaces an infinite end of an interval
PATH_POINT_COUNT = 8  # not tuned: this midpoint rule defines the factors of a width


class ResidualDistribution(Module):
    """Maps a row's inputs to a band around its prediction."""

    standardizer: eqx.AbstractVar[Standardizer]
    weights: eqx.AbstractVar[Tensor]

    @abc.abstractmethod
    def predict_band(
        self,
        prediction: Float[Tensor, " rows"],
        inputs: Float[Tensor, "rows inputs"],
        added_scale: Float[Tensor, " rows"] | float,
    ) -> Band:
        """`added_scale` is the scale of an independent error, which widens the band."""

    @abc.abstractmethod
    def compute_width_slopes(self, inputs: Float[Array, "rows inputs"], logit: float) -> Array:
        """Differentiate the log width between the quantiles at ±`logit` by standardised input."""


class MixtureRegression(ResidualDistribution):
    standardizer: Standardizer
    weights: Float[Tensor, "outputs one_and_inputs"]
    """The outputs are a common log scale; the components' logits, centres and log scales; and the
    logit of the fraction of the mass below `floor` that is retained.
    """
    unit: Float[Tensor, ""]
    """The mean absolute error."""
    floor: Float[Tensor, ""]
    """Values below it are observed as the lowest target. Very negative if there is no floor."""
    min_scale: float = eqx.field(static=True)
    max_exponent: float = eqx.field(static=True)

    def compute_outputs(
        self, inputs: Float[Tensor, "rows inputs"]
    ) -> Float[Tensor, "rows outputs"]:
        return _apply_weights(self.weights, _prepend_constant(self.standardizer(inputs))).T

    def build_band(
        self,
        prediction: Float[Tensor, " rows"],
        outputs: Float[Tensor, "rows outputs"],
        added_scale: Float[Tensor, " rows"] | float = 0.0,
    ) -> Band:
        weights, centres, scales, _ = self._to_mixture(outputs.T)
        xp = get_namespace(prediction, outputs)
        ones = xp.ones_like(prediction)
        scales = xp.sqrt(xp.square(self.unit * scales) + xp.square(added_scale * ones)[None])
        mixture = Mixture(weights, prediction[None] + self.unit * centres, scales)
        floors = self.floor * ones
        thinning = _build_thinning(mixture, floors, outputs.T, self.max_exponent)
        return Band.from_mixture(prediction, mixture._replace(thinning=thinning))

    def predict_band(
        self,
        prediction: Float[Tensor, " rows"],
        inputs: Float[Tensor, "rows inputs"],
        added_scale: Float[Tensor, " rows"] | float,
    ) -> Band:
        return self.build_band(prediction, self.compute_outputs(inputs), added_scale)

    def compute_width_slopes(
        self, inputs: Float[Array, "rows inputs"], logit: float
    ) -> Float[Array, "rows inputs"]:
        """Average the gradient along the line from the mean row to each row.

        Slopes times inputs then sum to the total change in log width (integrated gradients).
        """
        mean_outputs, row_outputs = self.weights[:, :1], self.compute_outputs(inputs).T
        ends = jnp.broadcast_to(jnp.float32([[-logit], [logit]]), (2, len(inputs)))

        def sum_log_widths(outputs: Float[Array, "outputs rows"]) -> Float[Array, ""]:
            lower, upper = self._to_mixture(outputs).compute_quantiles(ends)
            return jnp.log(upper - lower).sum()

        fractions = (jnp.arange(PATH_POINT_COUNT, dtype=jnp.float32) + 0.5) / PATH_POINT_COUNT
        gradient, path = jax.grad(sum_log_widths), row_outputs - mean_outputs
        slopes = lax.map(lambda fraction: gradient(mean_outputs + fraction * path), fractions)
        return jnp.dot(slopes.mean(axis=0).T, self.weights[:, 1:], precision="highest")

    def _to_mixture(self, outputs: Float[Tensor, "outputs rows"]) -> Mixture:
        return _build_mixture(outputs, self.min_scale, self.max_exponent)


class _TrainingExamples(NamedTuple):
    inputs: Float[Tensor, "rows columns"]
    residuals: CensoringIntervals
    floors: Float[Tensor, " rows"]
    """Relative to each row's prediction, like `residuals`."""
    masks: Bool[Tensor, "rows models"]


class _Prior(NamedTuple):
    """An independent normal prior on each weight. Training starts at its mean."""

    means: Float[Tensor, "outputs columns"]
    precisions: Float[Tensor, "outputs columns"]

    @classmethod
    def from_penalties(cls, penalties: Float[np.ndarray, " inputs"]) -> "_Prior":
        logits = np.zeros_like(INITIAL_CENTRES)
        constants = np.hstack([0, logits, INITIAL_CENTRES, np.log(INITIAL_SCALES), 0])
        means = np.pad(constants[:, None], ((0, 0), (0, len(penalties))))
        scale_row = np.hstack([0, SCALE_PENALTY * penalties])
        shape_row = np.hstack([CONSTANT_PENALTY, SHAPE_PENALTY * penalties])
        thinning_row = np.hstack([THINNING_PENALTY, shape_row[1:]])
        precisions = np.vstack([scale_row, *[shape_row] * (len(constants) - 2), thinning_row])
        return cls(means.astype(np.float32), precisions.astype(np.float32))


class CensoredTargets(NamedTuple):
    """The data that a distribution is fitted to, on the normalised scale."""

    prediction: Float[np.ndarray, " rows"]
    cells: CensoringIntervals
    floor: float = -np.inf


def fit_mixture_regression(
    inputs: Float[np.ndarray, "rows inputs"],
    penalties: Float[np.ndarray, " inputs"],
    observed: CensoredTargets,
    folds: Folds,
    fit_indices: FitIndices,
    unit: float,
) -> CrossFitResult:
    """Cross-fit a `MixtureRegression` on `fit_indices`. `held_out` is from `compute_outputs`.

    `penalties` shrink each input's weights towards zero, and `unit` is the mean absolute error.
    """
    standardizer = Standardizer.from_features(inputs[fit_indices], limit=MAX_INPUT_Z_SCORE)
    design = _prepend_constant(standardizer(inputs[fit_indices]))
    column_count = design.shape[1]
    padded_count = round_up_size(max(column_count, MIN_PADDED_INPUT_COUNT), MIN_PADDED_INPUT_COUNT)
    prior = _Prior.from_penalties(pad_rows(penalties, padded_count - 1))
    floor = np.asarray(max(observed.floor, -CLIP_LIMIT * unit), np.float32)
    untrained = MixtureRegression(
        standardizer, prior.means, np.asarray(unit, np.float32), floor, MIN_SCALE, MAX_EXPONENT
    )

    def to_residuals(values: np.ndarray) -> Float[np.ndarray, " fit_rows"]:
        return np.asarray((values - observed.prediction)[fit_indices] / unit, np.float32)

    def fit(masks: Masks) -> list[MixtureRegression]:
        examples = _TrainingExamples(
            inputs=np.pad(design, ((0, 0), (0, padded_count - column_count))),
            residuals=CensoringIntervals(*map(to_residuals, observed.cells)),
            floors=to_residuals(floor),
            masks=masks.T[fit_indices],
        )
        examples = jax.tree.map(pad_training_rows, examples)
        trained = _train_weights(examples, _make_batches(len(fit_indices)), prior)
        weights_by_model = np.ascontiguousarray(np.asarray(trained)[..., :column_count])
        return [dataclasses.replace(untrained, weights=weights) for weights in weights_by_model]

    return cross_fit(
        folds, FOLD_COUNT, fit, lambda fitted, rows: fitted.compute_outputs(inputs[rows])
    )


def _make_batches(row_count: int) -> Int[np.ndarray, "steps batch"]:
    """Return shuffled epochs, in batches large enough for every row to be used."""
    batch_size = max(MIN_BATCH_SIZE, 1 << (row_count // STEP_COUNT).bit_length())
    epoch_count = -(-STEP_COUNT * batch_size // row_count)
    epochs = np.tile(np.arange(row_count, dtype=np.int32), (epoch_count, 1))
    shuffled = np.random.default_rng(0).permuted(epochs, axis=1)
    return shuffled.ravel()[: STEP_COUNT * batch_size].reshape(STEP_COUNT, batch_size)


@jit_with_disk_cache
def _train_weights(
    examples: _TrainingExamples, batches: Int[Tensor, "steps batch"], prior: _Prior
) -> Float[Array, "models outputs columns"]:
    """Find the maximum a posteriori weights for each column of `examples.masks`."""

    def train_model(mask: Bool[Array, " rows"]) -> Float[Array, "outputs columns"]:
        precisions = prior.precisions / jnp.maximum(mask.sum(dtype=jnp.float32), 1)
        # Adam moves all weights equally fast, so heavily penalised ones are scaled down.
        scale = lax.rsqrt(1 + 4 * precisions)

        def loss(updates: Float[Array, "outputs columns"], rows: Int[Array, " batch"]) -> Array:
            outputs = _apply_weights(prior.means + scale * updates, examples.inputs[rows])
            mixture = _build_mixture(outputs, MIN_SCALE, MAX_EXPONENT)
            thinning = _build_thinning(mixture, examples.floors[rows], outputs, MAX_EXPONENT)
            cells = CensoringIntervals(*(end[rows] for end in examples.residuals))
            is_on_floor, _ = cells.find_unbounded_ends()
            retained = jnp.where(is_on_floor, thinning.retained_fraction, 1) / thinning.total_mass
            likelihoods = retained * _compute_likelihoods(mixture, cells)
            weights = jnp.float32(mask[rows])
            nll = -(weights * jnp.log(likelihoods)).sum() / jnp.maximum(weights.sum(), 1)
            return nll + (precisions * jnp.square(scale * updates)).sum() / 2

        initial = jnp.zeros_like(scale)
        updates = minimize_loss(loss, initial, STEP_COUNT, LEARNING_RATE, batches, b2=0.95)
        return prior.means + scale * updates

    return jax.vmap(train_model)(examples.masks.T)


def _compute_likelihoods(mixture: Mixture, cells: CensoringIntervals) -> Float[Array, " rows"]:
    """Return the probability of each censoring interval, or the density if it is a point."""
    start, end = (edge.clip(-CLIP_LIMIT, CLIP_LIMIT)[None] for edge in cells)
    low, high = ((edge - mixture.centres) / mixture.scales for edge in (start, end))
    # An interval above the centre is mirrored, because the lower tail is more precise.
    is_above = low + high > 0
    upper, lower = jnp.where(is_above, -low, high), jnp.where(is_above, -high, low)
    mass = compute_t_cdf(upper) - compute_t_cdf(lower)
    width = jnp.where(end > start, end - start, 1)
    density = compute_t_density((low + high) / 2) / mixture.scales * width
    parts = jnp.where(high - low < MIN_INTERVAL_WIDTH, density, mass)
    return (mixture.weights * parts).sum(axis=0) + 1e-18


def _apply_weights(
    weights: Float[Tensor, "outputs columns"], design: Float[Tensor, "rows columns"]
) -> Float[Tensor, "outputs rows"]:
    on_host = get_namespace(design, weights) is np
    dot = np.dot if on_host else functools.partial(jnp.dot, precision="highest")
    return dot(weights, design.T)


def _build_mixture(
    outputs: Float[Tensor, "outputs rows"], min_scale: float, max_exponent: float
) -> Mixture:
    """Return the residual's distribution before thinning, in mean absolute errors."""
    xp = get_namespace(outputs)

    def safe_exp(exponents: Tensor) -> Tensor:
        return xp.exp(exponents.clip(-2 * max_exponent, max_exponent))

    common, (logits, centres, log_scales) = outputs[:1], xp.split(outputs[1:-1], 3)
    odds = safe_exp(logits)
    scales = safe_exp(common + log_scales) + min_scale
    return Mixture(odds / odds.sum(axis=0, keepdims=True), safe_exp(common) * centres, scales)


def _build_thinning(
    mixture: Mixture,
    floors: Float[Tensor, " rows"],
    outputs: Float[Tensor, "outputs rows"],
    max_exponent: float,
) -> Thinning:
    odds_against = get_namespace(outputs).exp(-outputs[-1].clip(-max_exponent, max_exponent))
    return Thinning(mixture.compute_cdf(floors), 1 / (1 + odds_against))


def _prepend_constant(inputs: Float[Tensor, "rows inputs"]) -> Float[Tensor, "rows inputs+1"]:
    xp = get_namespace(inputs)
    return xp.column_stack([xp.ones_like(inputs[:, 0]), inputs])
