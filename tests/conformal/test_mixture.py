"""The mixture distribution's CDF, quantiles and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxcp.conformal.mixture import Mixture


def make_random_mixture(seed, row_count=50):
    generator = np.random.default_rng(seed)
    weights = generator.dirichlet(np.ones(3), row_count).T
    centers, log_scales = 3 * generator.normal(size=(2, 3, row_count))
    return Mixture(*np.float32([weights, centers, np.exp(log_scales / 2)]))


@given(st.integers(0, 99))
def test_cdf_matches_scipy_and_quantiles_invert_it(seed):
    mixture = make_random_mixture(seed)
    logits = np.float32(np.outer([-25, -3, -1e-3, 0, 0.5, 25], np.ones(50)))
    quantiles = np.asarray(jax.jit(Mixture.compute_quantiles)(mixture, logits))
    assert (np.diff(quantiles, axis=0) >= 0).all()
    for values, expected in zip(quantiles, logits, strict=True):
        distribution = stats.t(4, mixture.centres.astype(float), mixture.scales.astype(float))
        lower_tail, upper_tail = (
            (mixture.weights * tail(values)).sum(0) for tail in (distribution.cdf, distribution.sf)
        )
        np.testing.assert_allclose(np.log(lower_tail / upper_tail), expected, atol=1e-3)
        np.testing.assert_allclose(mixture.compute_logits(values), expected, atol=1e-3)


@pytest.mark.slow
def test_quantile_gradient_matches_scale_equivariance():
    mixture = jax.tree.map(jnp.asarray, make_random_mixture(0))

    def compute_quantiles(factor):
        scaled = Mixture(mixture.weights, factor * mixture.centres, factor * mixture.scales)
        return scaled.compute_quantiles(jnp.full((1, 50), 2.0))

    np.testing.assert_allclose(
        jax.jacrev(compute_quantiles)(1.0), compute_quantiles(1.0), rtol=2e-3, atol=2e-3
    )
