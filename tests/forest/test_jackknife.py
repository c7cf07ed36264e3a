"""`jaxcp.jackknife`: pseudo-values, bias correction and confidence intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxcp

VALUES = np.fromstring(
    "8.26 6.33 10.4 5.27 5.35 5.61 6.12 6.19 5.2 7.01 8.74 7.78 7.02 6 6.5 5.8 5.12 7.41 6.52 "
    "6.21 12.28 5.6 5.38 6.6 8.74",
    sep=" ",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: np.std(x, ddof=1) / np.mean(x),
        lambda x: jnp.std(x, ddof=1) / jnp.mean(x),
        jax.jit(lambda x: jnp.std(x, ddof=1) / jnp.mean(x)),
        lambda x: jnp.std(np.sort(x), ddof=1) / jnp.mean(x),
        lambda x: jnp.std(x[x > 0], ddof=1) / jnp.mean(x),
    ],
    ids=["numpy", "jax", "jitted", "both", "untraceable"],
)
def test_coefficient_of_variation_interval_matches_reference(statistic):
    interval = jaxcp.jackknife(statistic, VALUES).interval(0.95)
    np.testing.assert_allclose(interval, [0.1504947, 0.3729806], atol=5e-8, rtol=0)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("mean", [np.mean, jnp.mean])
def test_pseudo_values_of_mean_equal_float32_inputs(mean):
    x = np.float32(1000 + np.random.default_rng(0).normal(size=2000))
    result = jaxcp.jackknife(mean, jnp.asarray(x))
    np.testing.assert_allclose(result.pseudo_values, x, atol=1e-6, rtol=0)
    assert result.standard_error == pytest.approx(scipy.stats.sem(x.astype(float)))


def test_estimate_removes_bias_of_variance():
    assert jaxcp.jackknife(np.var, list(VALUES)).estimate == pytest.approx(VALUES.var(ddof=1))


def test_jackknife_accepts_frames_and_vector_statistics():
    table = pd.DataFrame({"value": VALUES, "log": np.log(VALUES), "name": "text"}, VALUES)
    result = jaxcp.jackknife(lambda rows: rows[["value", "log"]].mean(), table)
    assert result.interval([0.5, 0.9, 0.99]).shape == (3, 2, 2)
    expected = scipy.stats.ttest_1samp(table["log"], 0).confidence_interval(0.9)
    np.testing.assert_allclose(result.interval(0.9)[1], expected)


def test_in_place_statistic_does_not_modify_input():
    def compute_min_in_place(x):
        x.sort()
        return x[0]

    x = np.array([3, 1, 2])
    np.testing.assert_allclose(jaxcp.jackknife(compute_min_in_place, x).pseudo_values, [1, -1, 1])
    assert x.tolist() == [3, 1, 2]


def test_jackknife_supports_jit():
    interval = jax.jit(lambda x: jaxcp.jackknife(jnp.var, x).interval(0.9))(VALUES)
    np.testing.assert_allclose(interval, jaxcp.jackknife(np.var, VALUES).interval(0.9), rtol=1e-3)


@pytest.mark.parametrize(
    ("x", "message"), [([1.0], "two rows"), (1.0, "two rows"), ([1, np.nan, 2], "NaN")]
)
def test_invalid_data_is_rejected(x, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.jackknife(np.mean, x)


def test_confidence_in_percent_is_rejected():
    with pytest.raises(ValueError, match="between 0 and 1"):
        jaxcp.jackknife(np.mean, VALUES).interval(95)
