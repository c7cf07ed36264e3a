"""Learns the linear projection of the features that the kernel ridge regression uses.

The projection maximises the marginal likelihood of a small kernel regression on a subsample. This
stretches the directions that predict the target and shrinks the others.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcp.methods.fitting.optimization import minimize_loss
from jaxcp.runtime.arrays import Tensor, pad_rows, round_up_size
from jaxcp.runtime.compilation.stored_programs import jit_with_disk_cache

# Tuned on half of the paper's data sets.
SUBSAMPLE_SIZE = 2048
SUBSAMPLE_CENTRE_COUNT = 128
DIRECTION_COUNT = 32
INITIAL_RADIUS = 0.6  # the initial RMS norm of a projected row
WHITENING_OFFSET = 0.05  # directions with less variance than this are only partly whitened
STEP_COUNT = 40
LEARNING_RATE = 0.3
MIXING_RATE = 0.6
MIXING_PENALTY = 10.0
RELEVANCE_PENALTY = 0.5

MIN_PADDED_ROW_COUNT = 128
JITTER = 1e-4  # with MIN_STRENGTH, keeps float32 matrices positive definite
MIN_STRENGTH = 1e-3


class _Parameters(NamedTuple):
    relevance: Float[Tensor, " features"]
    """The logarithm of each feature's scale factor."""
    mixing: Float[Tensor, "features directions"]
    """An update that is added to the initial directions."""
    log_strength: Float[Tensor, ""]
    """Half the logarithm of the regression's penalty."""


class _Subsample(NamedTuple):
    """Padded with zeros, so that most samples reuse one compiled program."""

    X: Float[Tensor, "rows features"]
    y: Float[Tensor, " rows"]
    mask: Float[Tensor, " rows"]
    centres: Float[Tensor, "centres features"]
    directions: Float[Tensor, "features directions"]
    """The initial projection."""


def learn_projection(
    X: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, " rows"],
    candidates: Float[np.ndarray, "candidates features"],
) -> Float[np.ndarray, "features directions"]:
    """Fit on `X` and `y`. `candidates` are distinct rows that supply the kernel's centres."""
    X, y, feature_count = X[:SUBSAMPLE_SIZE], y[:SUBSAMPLE_SIZE], X.shape[1]
    whitening, directions = _initialize_projection(candidates)
    padded_width = round_up_size(max(feature_count, DIRECTION_COUNT // 2), DIRECTION_COUNT)

    def whiten_and_pad(rows: np.ndarray) -> np.ndarray:
        return np.pad(np.float32(rows @ whitening), ((0, 0), (0, padded_width - feature_count)))

    direction_padding = min(padded_width, DIRECTION_COUNT) - directions.shape[1]
    # Including `candidates` gives each half of a sample the same shape as the whole sample.
    row_count = round_up_size(max(len(X), len(candidates), MIN_PADDED_ROW_COUNT), SUBSAMPLE_SIZE)
    centre_count = min(SUBSAMPLE_CENTRE_COUNT, row_count // 2)
    padding = (0, padded_width - feature_count), (0, direction_padding)
    subsample = _Subsample(
        X=pad_rows(whiten_and_pad(X), row_count),
        y=pad_rows(((y - y.mean()) / (y.std() or 1)).astype(np.float32), row_count),
        mask=pad_rows(np.ones(len(X), np.float32), row_count),
        centres=whiten_and_pad(np.resize(candidates, (centre_count, feature_count))),
        directions=np.pad(directions.astype(np.float32), padding),
    )
    projection = np.asarray(_train_projection(subsample), float)
    projection = projection[:feature_count, : directions.shape[1]]
    return whitening @ (projection if np.isfinite(projection).all() else directions)


def compute_kernel_features(
    rows: Float[Array, "rows directions"], centres: Float[Tensor, "directions centres"]
) -> Float[Array, "rows centres"]:
    """Evaluate the kernel 1 / (1 + distance²) between `rows` and `centres`."""
    # A sum of broadcast differences would stall XLA's autotuner on a GPU.
    products = jnp.dot(rows, -2 * centres, precision="highest")
    norms_sq = jnp.square(rows).sum(axis=1)[:, None] + (1 + jnp.square(centres).sum(axis=0))[None]
    return 1 / (norms_sq + products)


def _initialize_projection(
    rows: Float[np.ndarray, "rows features"],
) -> tuple[np.ndarray, np.ndarray]:
    """Return a whitening matrix, and the directions: the features if few, otherwise random."""
    feature_count = rows.shape[1]
    if feature_count <= DIRECTION_COUNT:
        variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
        whitening = axes / np.sqrt(variances + WHITENING_OFFSET) @ axes.T
        directions = np.eye(feature_count)
    else:
        whitening = np.eye(feature_count)
        directions = np.random.default_rng(0).normal(size=(feature_count, DIRECTION_COUNT))
        directions /= DIRECTION_COUNT**0.5
    radius = np.sqrt((rows @ whitening @ directions).var(axis=0).sum())
    return whitening * (INITIAL_RADIUS / radius if radius > 0 else 0), directions


@jit_with_disk_cache
def _train_projection(subsample: _Subsample) -> Float[Array, "features directions"]:
    is_feature = jnp.any(subsample.directions != 0, axis=1)
    feature_count = is_feature.sum(dtype=jnp.float32)
    mixing_step = MIXING_RATE * jnp.minimum(feature_count, DIRECTION_COUNT) ** 0.5 / feature_count

    def compute_projection(parameters: _Parameters) -> Float[Array, "features directions"]:
        mixed = subsample.directions + mixing_step * parameters.mixing
        return jnp.exp(parameters.relevance)[:, None] * mixed

    def loss(parameters: _Parameters, _batch: None) -> Float[Array, ""]:
        relevance = is_feature * parameters.relevance
        variation = jnp.square(is_feature * (relevance - relevance.sum() / feature_count)).sum()
        mixing_norm = jnp.square(mixing_step * parameters.mixing).sum()
        strength = jnp.exp(2 * parameters.log_strength) + MIN_STRENGTH
        prior = (RELEVANCE_PENALTY * variation + MIXING_PENALTY * mixing_norm) / 2
        return _compute_marginal_nll(subsample, compute_projection(parameters), strength) + prior

    zeros = jnp.zeros_like(subsample.directions)
    initial = _Parameters(zeros[:, 0], zeros, jnp.float32(-1))
    trained = minimize_loss(loss, initial, STEP_COUNT, LEARNING_RATE, b1=0.8, b2=0.9)
    return compute_projection(trained)


def _compute_marginal_nll(
    subsample: _Subsample,
    projection: Float[Array, "features directions"],
    strength: Float[Array, ""],
) -> Float[Array, ""]:
    """Return the negative log marginal likelihood, with the noise variance profiled out."""
    dot = functools.partial(jnp.dot, precision="highest")
    centres = dot(subsample.centres, projection)
    identity = jnp.eye(len(centres), dtype=jnp.float32)
    prior = jnp.linalg.cholesky(compute_kernel_features(centres, centres.T) + JITTER * identity)
    rows = dot(subsample.X, projection)
    kernel = subsample.mask[:, None] * compute_kernel_features(rows, centres.T)
    basis = dot(kernel, solve_triangular(prior, identity, lower=True).T)

    posterior = jnp.linalg.cholesky(dot(basis.T, basis) + strength * identity)
    explained = solve_triangular(posterior, dot(subsample.y, basis), lower=True)
    row_count = subsample.mask.sum()
    total = dot(subsample.y, subsample.y)
    unexplained = jnp.maximum(total - dot(explained, explained), 1e-5 * row_count)
    complexity = jnp.log(jnp.diagonal(posterior) / jnp.sqrt(strength)).sum()
    return row_count / 2 * jnp.log(unexplained) + complexity
