"""A row's uncalibrated predictive distribution: a mixture of Student's t components.

With four degrees of freedom, the tails are heavy enough that outliers neither dominate a fit nor
underflow, and the CDF needs only a square root. Probabilities are represented as logits, which keep
their precision in both tails.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jaxcp.data.support import CensoringIntervals
from jaxcp.kernels.order_statistics import find_last_key, key_to_float
from jaxcp.runtime.arrays import Tensor, get_namespace

MAX_Z_SCORE = 1e7  # the tail probability there is still a normal float32
MIN_PROBABILITY = 1e-35  # below the tail probability at MAX_Z_SCORE


class Thinning(NamedTuple):
    """Keeps only a fraction of the mass below the target's lower limit, and renormalises.

    Otherwise, components that extend past the limit would create a spurious point mass on it.
    """

    mass_below_limit: Float[Tensor, " rows"]
    """The mixture's probability below the lower limit, before thinning."""
    retained_fraction: Float[Tensor, " rows"]

    @property
    def total_mass(self) -> Float[Tensor, " rows"]:
        return 1 - (1 - self.retained_fraction) * self.mass_below_limit

    def apply(self, below: Float[Tensor, " rows"], above: Float[Tensor, " rows"]) -> Tensor:
        """The thinned logit of a value, from the unthinned probabilities below and above it."""
        xp = get_namespace(below, self.mass_below_limit)
        excess = xp.maximum(below - self.mass_below_limit, 0)
        retained = self.retained_fraction * xp.minimum(below, self.mass_below_limit) + excess
        return xp.log(retained) - xp.log(above - self._compute_removed_mass(below))

    def invert_logits(self, logits: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Convert thinned logits to unthinned logits."""
        lower, upper = (self.total_mass * jax.nn.sigmoid(side * logits) for side in (1, -1))
        at_limit = self.retained_fraction * self.mass_below_limit
        excess = jnp.maximum(lower - at_limit, 0)
        below = jnp.minimum(lower, at_limit) / self.retained_fraction + excess
        above = upper + self._compute_removed_mass(below)
        below, above = jnp.maximum(below, MIN_PROBABILITY), jnp.maximum(above, MIN_PROBABILITY)
        return jnp.log(below) - jnp.log(above)

    def _compute_removed_mass(self, below: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """The mass that thinning removes between a value and the lower limit."""
        xp = get_namespace(below, self.mass_below_limit)
        return (1 - self.retained_fraction) * xp.maximum(self.mass_below_limit - below, 0)


class Mixture(NamedTuple):
    weights: Float[Tensor, "components rows"]
    """Sum to 1 in each row."""
    centres: Float[Tensor, "components rows"]
    scales: Float[Tensor, "components rows"]
    thinning: Thinning | None = None

    def shift_by(self, shift: Float[Tensor, ""] | float) -> "Mixture":
        return self._replace(centres=self.centres + shift)

    def reflect(self) -> "Mixture":
        return self._replace(centres=-self.centres)

    def estimate_mean_distance(self, centre: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """Approximate the mean absolute distance of the target from `centre`."""
        distances = get_namespace(centre).hypot(self.centres - centre[None], self.scales)
        return (self.weights * distances).sum(axis=0)

    def compute_cdf(self, values: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """The CDF before thinning."""
        # XLA fuses an unrolled sum into one loop, but not a reduction over components.
        terms = zip(self.weights, self.centres, self.scales, strict=True)
        return sum(weight * compute_t_cdf((values - loc) / scale) for weight, loc, scale in terms)

    def compute_logits(self, values: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """The logit of the CDF at `values`, after thinning."""
        xp = get_namespace(values, self.centres)
        below, above = self.compute_cdf(values), self.reflect().compute_cdf(-values)
        return self.thinning.apply(below, above) if self.thinning else xp.log(below) - xp.log(above)

    def compute_quantiles(self, logits: Float[Array, "levels rows"]) -> Float[Array, "levels rows"]:
        """The inverse of `compute_logits`: exact in float32, and non-decreasing in the level."""
        mixture = jax.tree.map(jnp.asarray, self._replace(thinning=None))
        finite = jnp.where(jnp.isinf(logits), 0, logits)
        finite = jax.vmap(self.thinning.invert_logits)(finite) if self.thinning else finite
        quantiles = jax.vmap(_compute_quantiles, (None, 0))(mixture, finite)
        return jnp.where(jnp.isinf(logits), logits, quantiles)

    def sample_truncated(
        self, intervals: CensoringIntervals, uniforms: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Sample each row's distribution, truncated to its censoring interval."""
        reflected, (low, high), complement = self.reflect(), intervals, 1 - uniforms
        below = complement * self.compute_cdf(low) + uniforms * self.compute_cdf(high)
        above = complement * reflected.compute_cdf(-low) + uniforms * reflected.compute_cdf(-high)
        logits = jnp.log(below) - jnp.log(above)
        # Thinning does not change the conditional distribution within an interval.
        (samples,) = self._replace(thinning=None).compute_quantiles(logits[None])
        return samples.clip(low, high)


def compute_t_cdf(z: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    """The CDF of Student's t distribution with four degrees of freedom."""
    xp = get_namespace(z)
    distance = xp.minimum(abs(z), MAX_Z_SCORE)
    root = xp.sqrt(4 + distance * distance)
    complement = 4 / (root * (root + distance))
    tail = complement * complement * (3 - complement) / 4
    return xp.where(z < 0, tail, 1 - tail)


def compute_t_density(z: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    return 12 * lax.rsqrt(4 + jnp.square(z.clip(-MAX_Z_SCORE, MAX_Z_SCORE))) ** 5


@jax.custom_jvp
def _compute_quantiles(mixture: Mixture, logits: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """Compute upper-tail quantiles as lower-tail quantiles of the reflected mixture."""
    side = jnp.where(logits > 0, -1, 1).astype(logits.dtype)
    reflected = mixture._replace(centres=side[None] * mixture.centres)
    tail = jax.nn.sigmoid(side * logits)

    def is_too_low(keys: UInt32[Array, " rows"]) -> Bool[Array, " rows"]:
        return reflected.compute_cdf(key_to_float(keys)) < tail

    keys = find_last_key(is_too_low, jnp.zeros_like(reflected.centres[0], jnp.uint32))
    quantiles = key_to_float(keys)
    return side * jnp.where(jnp.isnan(quantiles), -np.inf, quantiles)


@_compute_quantiles.defjvp
def _compute_jvp(primals: tuple[Mixture, Array], tangents: tuple[Mixture, Array]) -> tuple:
    """Implicit differentiation: the logit at the quantile stays equal to the level."""
    (mixture, logits), (mixture_tangent, logits_tangent) = primals, tangents
    quantiles = _compute_quantiles(mixture, logits)
    _, logit_change = jax.jvp(lambda m: m.compute_logits(quantiles), (mixture,), (mixture_tangent,))
    _, slope = jax.jvp(mixture.compute_logits, (quantiles,), (jnp.ones_like(quantiles),))
    return quantiles, (logits_tangent - logit_change) / jnp.where(slope > 0, slope, np.inf)
