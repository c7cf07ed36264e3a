"""Standard errors of a forest's predictions: their variation over resampled training sets.

The variance across trees is precise, but the sampling variance's ratio to it is noisy. That ratio
is shrunk towards a prior, which is fitted once per forest and does not depend on the batch.
"""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.forest import influence
from jaxcp.forest.synthetic_rows import interpolate_rows, sample_rows_from_leaves
from jaxcp.models.external import Estimator
from jaxcp.models.forest import Features, Forest
from jaxcp.runtime.arrays import Tensor, get_namespace, safe_sqrt
from jaxcp.runtime.batching.batches import is_traced, map_rows
from jaxcp.runtime.batching.tiles import map_tiles
from jaxcp.runtime.compilation.programs import is_outermost, jit_with_lru_cache
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.pytrees import Module

TILE_BYTES = 2**25  # on a CPU; larger tiles reuse each tree more, but exceed the cache
MAX_PROBABILITY_VARIANCE = 0.25
MAX_RELATIVE_NOISE = 0.5  # relative to the variance, or 25% of the standard error
MAX_REQUIRED_TREE_COUNT = 1e9  # fits int32

Ratios = Float[Array, " *shape"]
PerRow = Float[Tensor, "rows *outputs"]


class VarianceReport(NamedTuple):
    """A forest's sampling variance. Fields have shape (rows,) or (rows, classes or outputs)."""

    prediction: PerRow
    standard_error: PerRow
    """The square root of the shrunken variance plus the variance due to finitely many trees."""
    uncorrected_variance: PerRow
    """The method's sum of squares, which Monte Carlo noise inflates."""
    unbiased_variance: PerRow
    """That sum minus its Monte Carlo bias, before shrinkage. It may be negative."""
    monte_carlo_noise: PerRow
    """The standard deviation of `unbiased_variance` over forests grown on the same rows."""
    noisy: Bool[Tensor, "rows *outputs"]
    """Whether that noise exceeds half the variance, so that the estimate depends on the prior."""
    trees_needed: Int[Tensor, "rows *outputs"]
    """The approximate number of trees at which `noisy` becomes False."""


class PriorSettings(NamedTuple):
    """The tuned constants of the prior. Model files store them."""

    shape: float = 3.0  # of the gamma; larger values give stabler but more uniform estimates
    default_fraction: float = 0.05  # of the maximum ratio; matters only if noise dominates all rows
    min_row_count: int = 16
    max_row_count: int = 1024  # more rows give a more stable prior, but take longer
    max_value_count: int = 2**23  # limits the rows for many features, trees or classes
    neighbor_count: int = 10  # more gives more varied synthetic rows, but further from the data
    tree_count: int = 16  # for rows sampled from leaves; more trees constrain more features


class VarianceRatioPrior(NamedTuple):
    """The prior of a forest's variance ratio, and the Monte Carlo noise of its estimates."""

    ratio: Float[Array, ""]
    pair_noise: Float[Array, ""]
    """The Monte Carlo variance of an estimate whose true ratio is zero. Scales as 1 / trees²."""
    noise_per_ratio: Float[Array, ""]
    """The additional variance per unit of the true ratio. Scales as 1 / trees."""
    shape: Float[Array, ""]

    def compute_noise(self, ratio: Ratios) -> Ratios:
        return self.pair_noise + self.noise_per_ratio * ratio

    def shrink_estimate(self, estimate: Ratios) -> Ratios:
        return _shrink_ratio(estimate, self.shape * self.compute_noise(self.ratio), self.ratio)

    def estimate_required_trees(self, ratio: Ratios, n_trees: int) -> Int[Array, " *shape"]:
        """Return the tree count at which the relative noise falls to `MAX_RELATIVE_NOISE`."""
        # With g times the trees, the noise is pair_noise / g² + linear / g: quadratic in 1 / g.
        linear, max_noise = self.noise_per_ratio * ratio, jnp.square(MAX_RELATIVE_NOISE * ratio)
        growth = (linear + jnp.sqrt(linear**2 + 4 * max_noise * self.pair_noise)) / (2 * max_noise)
        return jnp.ceil(jnp.minimum(n_trees * growth, MAX_REQUIRED_TREE_COUNT)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class ReferenceSummary:
    """The priors fitted to a forest's reference rows, which can be stored instead of the rows."""

    priors: Mapping[str, VarianceRatioPrior]
    """The prior of each method that applies to the forest."""

    @classmethod
    def from_rows(
        cls, forest: Forest, reference: Table, settings: PriorSettings
    ) -> "ReferenceSummary":
        priors = {}
        for method in influence.VARIANCE_METHODS:
            with contextlib.suppress(ValueError):  # The method does not apply to this forest.
                priors[method] = make_sampling_variance(forest, method, reference, settings)._prior
        return cls(priors)

    def get_prior(self, method: str) -> VarianceRatioPrior:
        if method not in self.priors:
            raise ValueError(
                f"reference has no prior for method={method!r}, so it belongs to another forest. "
                "Pass this forest's training rows, or None."
            )
        return self.priors[method]


class SamplingVariance(Module):
    """The precomputed state for a forest's standard errors. It is a pytree, usable under `jit`.

    Create it with `SamplingVariance.of`. NumPy arrays and data frames give NumPy float64 results,
    and JAX arrays give JAX arrays.
    """

    forest: Forest
    """Without bootstrap counts, so that no compiled program depends on the training row count."""
    _gram: Float[Tensor, "trees trees"]
    _bias: Float[Tensor, " trees"]
    _prior: VarianceRatioPrior

    @classmethod
    def of(
        cls,
        forest: Estimator,
        method: str = "infinitesimal",
        reference: Table | None = None,
        *,
        units: Vector | None = None,
    ) -> "SamplingVariance":
        """Precompute everything that depends on the training rows.

        Args:
            forest: a fitted RandomForest, ExtraTrees or Bagging-of-trees model, or a `Forest`.
            method: as for `standard_error`.
            reference: representative rows, such as the training rows, for fitting the prior. An
                estimator's `reference_rows_` is accepted, also after `jaxcp.load`.
            units: if the trees sampled whole groups, the index of one training row per group.
                A forest fitted by jaxcp records these.

        Returns:
            An object that gives standard errors, diagnostics and confidence intervals.

        Example:
            >>> import jaxcp
            >>> from sklearn.datasets import make_friedman1
            >>> from sklearn.ensemble import RandomForestRegressor
            >>> X, y = make_friedman1(103, random_state=0)
            >>> forest = RandomForestRegressor(50, random_state=0).fit(X[3:], y[3:])
            >>> variance = jaxcp.SamplingVariance.of(forest, reference=X[3:])
            >>> variance.mean_confidence_interval(X[:3]).shape
            (3, 2)
        """
        return make_sampling_variance(forest, method, reference, PriorSettings(), units)

    def standard_error(self, X: Table) -> PerRow:
        """Return standard errors of shape (rows,) or (rows, classes or outputs)."""
        return self._map_rows(X, _compute_standard_error, _denormalize_spread)

    def report(self, X: Table) -> VarianceReport:
        """Return the standard errors with their components and Monte Carlo diagnostics."""
        return self._map_rows(X, _compute_report, _denormalize_report)

    def mean_confidence_interval(
        self, X: Table, confidence: Any = 0.95
    ) -> Float[Tensor, "rows *outputs 2"]:
        """Return bounds (last axis of 2) on the expected prediction over training sets.

        This is not a prediction interval: it covers neither a new target nor the forest's bias.
        """
        if np.ndim(confidence) or not 0 < confidence < 1:
            raise ValueError(f"confidence is {confidence!r}. Pass one fraction, such as 0.95.")
        z_score = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
        return self._map_rows(X, _compute_report, _denormalize_interval, z_score)

    def _map_rows(self, X: Table, compute: Callable, denormalize: Callable, *args: float) -> PyTree:
        """Map `compute` over `X`. Denormalize host input in float64, JAX input on device."""
        features = self.forest.prepare_features(X)
        values_per_row = len(VarianceReport._fields) * self.forest.n_outputs
        run = functools.partial(map_rows, values_per_row=values_per_row)
        if isinstance(features, jax.Array):
            return run(_compute_denormalized, (self, args), features, steps=(compute, denormalize))
        postprocess = functools.partial(denormalize, self.forest, *args)
        return run(compute, self, features, postprocess=postprocess)


def standard_error(
    forest: Estimator, X: Table, method: str = "infinitesimal", reference: Table | None = None
) -> PerRow:
    """Estimate the standard deviation of a forest's prediction over training sets.

    It is not the spread of a new observation; for that, use `ConformalRegressor`. To predict more
    than once, or for diagnostics and confidence intervals, use `SamplingVariance`.

    Args:
        forest: a fitted RandomForest, ExtraTrees or Bagging-of-trees model, or a `Forest`.
        X: the rows to predict. A row's result does not depend on the others.
        method: `"infinitesimal"` for the infinitesimal jackknife, `"jackknife"` for the
            jackknife-after-bootstrap (both Wager, Hastie and Efron 2014), or, for subsamples drawn
            without replacement, `"u-statistic"` (Zhou, Mentch and Hooker 2021).
        reference: representative rows, such as the training rows, for fitting the prior.

    Returns:
        Standard errors of shape (rows,), or (rows, classes or outputs).

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(103, random_state=0)
        >>> forest = RandomForestRegressor(50, random_state=0).fit(X[3:], y[3:])
        >>> jaxcp.standard_error(forest, X[:3], reference=X[3:]).shape
        (3,)
    """
    return SamplingVariance.of(forest, method, reference).standard_error(X)


def make_sampling_variance(
    forest: Estimator,
    method: str,
    reference: Table | None,
    settings: PriorSettings,
    units: Vector | None = None,
) -> SamplingVariance:
    if is_traced((forest, reference)):
        raise TypeError(
            "The forest and the reference rows cannot be traced. Call SamplingVariance.of "
            "outside jit, and pass its result in."
        )
    # The set-up needs concrete values, even inside a user's `jit`.
    with contextlib.nullcontext() if is_outermost() else jax.ensure_compile_time_eval():
        forest = forest if isinstance(forest, Forest) else Forest.from_sklearn(forest)
        units = forest.bootstrap_groups if units is None else units
        in_bag = forest.get_bootstrap_counts()
        in_bag = in_bag if units is None else in_bag[:, np.asarray(units)]
        gram = influence.compute_influence_gram(in_bag, method, forest.with_replacement)
        is_summary = isinstance(reference, ReferenceSummary)
        rows = None if is_summary else _make_prior_rows(forest, reference, settings)
    forest = forest.strip_training_state()
    gram, bias = to_device((gram, influence.compute_monte_carlo_bias(gram)))
    if isinstance(reference, ReferenceSummary):
        return SamplingVariance(forest, gram, bias, to_device(reference.get_prior(method)))
    constants = np.array([settings.shape, settings.default_fraction], np.float32)
    prior = _fit_prior(forest, gram, bias, rows, constants)
    return SamplingVariance(forest, gram, bias, prior)


def _make_prior_rows(
    forest: Forest, reference: Table | None, settings: PriorSettings
) -> np.ndarray:
    values_per_row = max(forest.n_features, forest.n_trees * forest.n_outputs)
    row_count = max(settings.max_value_count // values_per_row, settings.min_row_count)
    row_count = min(row_count, settings.max_row_count)
    if reference is None:
        return sample_rows_from_leaves(forest, row_count, settings.tree_count)
    reference = np.asarray(reference) if isinstance(reference, jax.Array) else reference
    rows = forest.prepare_features(reference)
    if not rows.shape[0]:
        raise ValueError("reference is empty. Pass some of the training rows, or None.")
    stride = -(-rows.shape[0] // row_count)
    return interpolate_rows(np.asarray(rows[::stride]), row_count, settings.neighbor_count)


def _compute_variances(state: SamplingVariance, X: Features) -> tuple[PerRow, ...]:
    """Return the prediction, the variance across trees, and the quadratic forms of `influence`."""
    forest, bias, n_trees = state.forest, state._bias, state.forest.n_trees
    mean, deviations = _compute_deviations(forest, X)
    uncorrected = (deviations * _matmul(state._gram, deviations)).sum(axis=0)
    # As a matrix product, these weighted sums avoid a large broadcast that stalls GPU autotuning.
    weights = jnp.stack([jnp.full_like(bias, 1 / n_trees), bias])
    tree_variance, excess = _matmul(weights, jnp.square(deviations))
    unbiased = (uncorrected - excess) * n_trees / (n_trees - 3)
    fields = mean, tree_variance, uncorrected, unbiased
    return tuple(field.reshape(-1, forest.n_outputs) for field in fields)


def _compute_report(state: SamplingVariance, X: Features) -> VarianceReport:
    """Compute the report on the normalized scale, always with an output axis."""
    forest, prior, n_trees = state.forest, state._prior, state.forest.n_trees
    compute_tile = functools.partial(_compute_variances, state)
    row_bytes = 4 * n_trees * (1 + 3 * forest.n_outputs)
    estimates = map_tiles(compute_tile, X, row_bytes=row_bytes, cpu_bytes=TILE_BYTES)
    prediction, tree_variance, uncorrected, unbiased = estimates

    has_variance = tree_variance > 0
    ratio = prior.shrink_estimate(unbiased / jnp.where(has_variance, tree_variance, 1))
    variance = tree_variance * (ratio + 1 / (n_trees - 1))  # sampling + Monte Carlo
    if forest.is_classifier:
        variance = jnp.minimum(variance, MAX_PROBABILITY_VARIANCE)
    required_trees = prior.estimate_required_trees(ratio, n_trees)
    required_trees = jnp.where(has_variance, required_trees, jnp.minimum(required_trees, n_trees))
    noise = tree_variance * jnp.sqrt(prior.compute_noise(ratio))
    error, is_noisy = safe_sqrt(variance), required_trees > n_trees
    return VarianceReport(prediction, error, uncorrected, unbiased, noise, is_noisy, required_trees)


def _compute_standard_error(state: SamplingVariance, X: Features) -> PerRow:
    return _compute_report(state, X).standard_error


def _compute_denormalized(shared: tuple, X: Features, steps: tuple[Callable, Callable]) -> PyTree:
    (state, args), (compute, denormalize) = shared, steps
    return denormalize(state.forest, *args, compute(state, X))


def _denormalize_spread(forest: Forest, spread: Float[Tensor, "rows columns"]) -> PerRow:
    return _squeeze_outputs(forest, forest.target_scale.denormalize_difference(spread))


def _denormalize_report(forest: Forest, report: VarianceReport) -> VarianceReport:
    rescale = forest.target_scale.denormalize_difference
    restored = report._replace(
        prediction=forest.target_scale.denormalize(report.prediction),
        standard_error=rescale(report.standard_error),
        uncorrected_variance=rescale(rescale(report.uncorrected_variance)),
        unbiased_variance=rescale(rescale(report.unbiased_variance)),
        monte_carlo_noise=rescale(rescale(report.monte_carlo_noise)),
    )
    return VarianceReport(*(_squeeze_outputs(forest, field) for field in restored))


def _denormalize_interval(
    forest: Forest, z_score: float | Float[Array, ""], report: VarianceReport
) -> Float[Tensor, "rows *outputs 2"]:
    report = _denormalize_report(forest, report)
    margin = z_score * report.standard_error
    sides = [report.prediction - margin, report.prediction + margin]
    bounds = get_namespace(margin).stack(sides, -1)
    return bounds.clip(0, 1) if forest.is_classifier else bounds


def _squeeze_outputs(forest: Forest, values: Tensor) -> Shaped[Tensor, "rows *outputs"]:
    return values if forest.is_classifier or forest.n_outputs > 1 else values[:, 0]


@jit_with_lru_cache
def _fit_prior(
    forest: Forest, gram: Tensor, bias: Tensor, rows: Tensor, constants: Tensor
) -> VarianceRatioPrior:
    """Estimate one ratio, pooled over all `rows` and outputs."""
    n_trees, (shape, default_fraction) = forest.n_trees, constants
    # The unbiased variance is `d' pairs d`, which has no product of a tree with itself.
    diagonal = jnp.diagonal(gram) - bias
    pairs = gram - jnp.diag(bias) - (diagonal[:, None] + diagonal[None]) / 2
    pairs = pairs * n_trees / (n_trees - 3)
    pair_noise = 2 * jnp.square(pairs).sum()
    max_ratio = n_trees * pair_noise / (2 * jnp.trace(gram))

    # Cap each row's influence at that of the 90th percentile of the variance across trees.
    _, deviations = _compute_deviations(forest, jnp.asarray(rows))
    spread = jnp.square(deviations).mean(axis=0)
    cap = jnp.nanquantile(jnp.where(spread > 0, spread, jnp.nan), 0.9)
    weights = jnp.where(spread > 0, jnp.minimum(1 / cap, 1 / spread), 0)
    pooled = _matmul(deviations * weights[None], deviations.T)
    terms = pairs * pooled / jnp.maximum(jnp.trace(pooled) / n_trees, 1e-30)

    default = default_fraction * max_ratio
    noise = jnp.maximum(2 * jnp.square(terms).sum(), pair_noise / len(spread))
    ratio = jnp.where(weights.any(), _shrink_ratio(terms.sum(), shape * noise, default), default)
    return VarianceRatioPrior(ratio, pair_noise, 4 * max_ratio / n_trees, shape)


def _compute_deviations(forest: Forest, X: Features) -> tuple[Array, Float[Array, "trees cells"]]:
    """Return the trees' mean and their deviations, which are exactly zero where all trees agree.

    Rows and outputs are flattened into one axis, where XLA's CPU sums are much faster.
    """
    values = lax.collapse(forest.leaf_values[forest.find_leaves(X)], 1)
    offsets = values - values[:1]
    shift = offsets.mean(axis=0, keepdims=True)
    return values[0] + shift[0], offsets - shift


def _matmul(left: Float[Tensor, "i j"], right: Float[Tensor, "j k"]) -> Float[Array, "i k"]:
    """Multiply in full precision. By default, a GPU rounds the factors to ten bits."""
    return jnp.matmul(left, right, precision="highest")


def _shrink_ratio(
    estimate: Ratios, strength: Float[Array, ""], prior_mean: Float[Array, ""]
) -> Ratios:
    """Return the posterior mode on the log scale, for a gamma prior.

    `strength` is the prior's shape times the noise variance. The mode is positive, and moves from
    `prior_mean` to `estimate` as `strength` decreases.
    """
    slope = estimate - strength / prior_mean
    root = jnp.sqrt(jnp.square(slope) + 4 * strength)
    return jnp.where(slope >= 0, (root + slope) / 2, 2 * strength / (root + jnp.abs(slope)))
