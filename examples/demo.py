"""Intervals for the diabetes data of Efron et al. (2004), which ships with scikit-learn."""

import time

import jax
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

import jaxcp

LEVELS = [0.8, 0.9, 0.95]
BATCH_SIZE = 1_000_000

X, y = load_diabetes(return_X_y=True, as_frame=True)
intervals = np.empty((len(LEVELS), len(y), 2))
for train, test in KFold(5, shuffle=True, random_state=0).split(X):
    model = jaxcp.ConformalRegressor(random_state=0).fit(X.iloc[train], y.iloc[train])
    intervals[:, test] = model.predict_interval(X.iloc[test], LEVELS)

print("Disease progression after a year, with 90% intervals, for held-out patients:")
print(model.predict_table(X.iloc[test[:8]], 0.9).assign(actual=y).round(0).to_string(), "\n")

print(f"All {len(y)} patients, each held out once:")
for level, (lower, upper) in zip(LEVELS, intervals.swapaxes(1, 2), strict=True):
    coverage, width = np.mean((lower <= y) & (y <= upper)), np.mean(upper - lower)
    print(f"  confidence {level:.0%}, coverage {coverage:.1%}, mean width {width:.0f}")

batch = np.random.default_rng(0).multivariate_normal(X.mean(), X.cov(), BATCH_SIZE)
model.predict_interval(batch)  # Warm-up call, which compiles.
start = time.perf_counter()
model.predict_interval(batch)
rate = BATCH_SIZE / (time.perf_counter() - start)
print(f"\n{BATCH_SIZE:,} simulated rows, {jax.default_backend()}: {rate:,.0f} intervals/s")
