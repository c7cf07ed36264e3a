# %% [markdown]
# # Learning a difficulty model through calibration
#
# Unnormalised conformal intervals have the same width for every row. Here a small network learns a
# difficulty estimate, by gradient descent on the interval score of the *calibrated* intervals. The
# intervals are then calibrated exactly, on rows used to train neither the forest nor the network.
#
# The data are synthetic: the noise increases with the first feature, and in a band of the second.

# %%
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

import jaxcp
from jaxcp.differentiable import BandFunction, Learned, smooth_interval_score, smooth_quantile
from jaxcp.evaluation import coverage, interval_score, mean_width

SMALL = os.environ.get("JAXCP_SMALL") == "1"
ROW_COUNT, TREE_COUNT, STEP_COUNT = (600, 30, 20) if SMALL else (6000, 200, 300)
CONFIDENCE = 0.9
generator = np.random.default_rng(0)


def sample_data(row_count):
    X = generator.random((row_count, 5))
    noise = 0.2 + 1.5 * X[:, 0] ** 2 + 1.5 * np.exp(-(((X[:, 1] - 0.5) / 0.1) ** 2))
    y = 3 * np.sin(3 * X[:, 2]) + 2 * X[:, 3] + noise * generator.normal(size=row_count)
    return X, y, noise


X, y, _ = sample_data(ROW_COUNT)
X_test, y_test, noise = sample_data(ROW_COUNT)

# %% [markdown]
# ## Train, then calibrate
#
# With `calibration="split"`, a quarter of the rows is held out. The network trains on the
# out-of-bag errors of the remaining rows.

# %%
forest = RandomForestRegressor(TREE_COUNT, max_features=0.6, min_samples_leaf=5)
network = eqx.nn.MLP(5, "scalar", width_size=16, depth=2, key=jax.random.key(0))
methods = {"before": "absolute", "after": Learned(network, confidence=CONFIDENCE, steps=STEP_COUNT)}
intervals = {
    name: jaxcp.ConformalRegressor(forest, method=method, calibration="split", random_state=0)
    .fit(X, y)
    .predict_interval(X_test, CONFIDENCE)
    for name, method in methods.items()
}
pd.DataFrame(
    {
        name: {
            "coverage": coverage(y_test, bounds),
            "mean width": mean_width(bounds),
            "interval score": interval_score(y_test, bounds, CONFIDENCE),
        }
        for name, bounds in intervals.items()
    }
).T.round(3)

# %%
figure, (width_axes, coverage_axes) = plt.subplots(
    1, 2, figsize=(9, 3.4), dpi=80, layout="constrained"
)
quintiles = pd.qcut(noise, 5, labels=False)
for name, bounds in intervals.items():
    width_axes.plot(noise[:1000], np.diff(bounds)[:1000], ".", markersize=3, label=name)
    coverages = [
        coverage(y_test[quintiles == index], bounds[quintiles == index]) for index in range(5)
    ]
    coverage_axes.plot(range(1, 6), coverages, "o-", label=name)
width_axes.set(xlabel="true standard deviation of the noise", ylabel="width")
coverage_axes.axhline(CONFIDENCE, color="0.5", linestyle="--", linewidth=1)
coverage_axes.set(
    xlabel="fifth of the rows, from quiet to noisy", ylabel="coverage", xticks=range(1, 6)
)
width_axes.legend(markerscale=3)
plt.show()

# %% [markdown]
# Both methods have a marginal coverage of about 90%. The constant width overcovers low-noise rows
# and undercovers high-noise rows. The learned widths track the noise, and are smaller on average.
#
# ## A custom training loop
#
# The loss is also differentiable in the parameters of the built-in methods. This loop learns the
# feature weights of the nearest-neighbour distance on a separate tuning set.

# %%
knn = jaxcp.ConformalRegressor(forest, method=jaxcp.methods.KNN(k=25), random_state=0).fit(X, y)
X_tune, y_tune, _ = sample_data(ROW_COUNT // 3)
optimizer = optax.adam(0.05)


def compute_loss(log_weights, bands):
    band = bands(X_tune, feature_weights=jnp.exp(log_weights))
    threshold = smooth_quantile(band.score(y_tune), CONFIDENCE, temperature=0.1)
    return smooth_interval_score(band, y_tune, threshold, CONFIDENCE, temperature=0.1)


@jax.jit
def update_weights(log_weights, state, bands):
    updates, state = optimizer.update(jax.grad(compute_loss)(log_weights, bands), state)
    return optax.apply_updates(log_weights, updates), state


bands, log_weights = BandFunction.of(knn), jnp.zeros(5)
state = optimizer.init(log_weights)
for _ in range(STEP_COUNT // 10):
    log_weights, state = update_weights(log_weights, state, bands)
weights = np.exp(log_weights - log_weights.max()).tolist()
print("feature weights:", np.round(weights, 2))

# %% [markdown]
# The two features that drive the noise get the largest weights. The weights depend on the tuning
# set, so the final model is calibrated on an independent one.

# %%
X_calibration, y_calibration, _ = sample_data(ROW_COUNT // 3)
for name, feature_weights in (("equal", None), ("learned", weights)):
    knn.set_params(method=jaxcp.methods.KNN(k=25, feature_weights=feature_weights)).fit(X, y)
    bounds = knn.recalibrate(X_calibration, y_calibration).predict_interval(X_test, CONFIDENCE)
    score = interval_score(y_test, bounds, CONFIDENCE)
    print(f"{name} weights: coverage {coverage(y_test, bounds):.3f}, interval score {score:.2f}")
