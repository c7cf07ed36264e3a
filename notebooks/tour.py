# %% [markdown]
# # A first tour
#
# One fitted forest gives intervals, distributions and prediction sets. The regression data is the
# diabetes study of Efron et al. (2004), which ships with scikit-learn.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, load_digits
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

import jaxcp

TREE_COUNT = 40 if os.environ.get("JAXCP_SMALL") else 500

X, y = load_diabetes(return_X_y=True, as_frame=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
forest = RandomForestRegressor(TREE_COUNT, max_features=1 / 3)
model = jaxcp.ConformalRegressor(forest, random_state=0).fit(X_train, y_train)
table = model.predict_table(X_test, confidence=0.9).assign(actual=y_test)
table.head().round(0)

# %% [markdown]
# ## Intervals
#
# The coverage should be about 90%. On so few test rows, sampling error is a few percentage points.

# %%
ordered = table.sort_values("prediction").reset_index(drop=True)
is_covered = ordered["actual"].between(ordered["lower"], ordered["upper"])
figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
axes.vlines(
    ordered.index, ordered["lower"], ordered["upper"], "#b9cfe6", lw=3, label="90% interval"
)
axes.plot(ordered["prediction"], color="#1f5c99", label="prediction")
axes.plot(
    ordered["actual"][is_covered], ".", color="#333333", label=f"inside ({is_covered.mean():.0%})"
)
axes.plot(ordered["actual"][~is_covered], "x", color="#c8401e", label="outside")
axes.set(xlabel="held-out patients, by prediction", ylabel="disease progression", xticks=[])
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=4, frameon=False)
plt.show()

# %% [markdown]
# ## Other methods on the same forest
#
# A frozen forest is not refitted.

# %%
results = {}
for method in ["absolute", "spread", "knn", "quantile", "jackknife+"]:
    regressor = jaxcp.ConformalRegressor(
        FrozenEstimator(model.estimator_), method=method, random_state=0
    )
    lower, upper = regressor.fit(X_train, y_train).predict_interval(X_test, 0.9).T
    results[method] = {
        "coverage": y_test.between(lower, upper).mean(),
        "width": np.mean(upper - lower),
    }
pd.DataFrame(results).T.round(2)

# %% [markdown]
# ## Predictive distributions

# %%
levels = np.arange(1, 100) / 100
patients = table["prediction"].agg(["idxmin", "idxmax"])
_, axes = plt.subplots(figsize=(6, 3), layout="constrained")
for patient, quantiles in zip(
    patients, model.predict_quantiles(X_test.loc[patients], levels), strict=True
):
    axes.step(quantiles, levels, label=f"patient {patient}")
axes.set(xlabel="disease progression", ylabel="probability of at most this")
axes.legend()
plt.show()

# %% [markdown]
# ## Prediction sets
#
# The handwritten digits are the UCI set of Alpaydin and Kaynak. The plot shows the largest sets.

# %%
images, digits = load_digits(return_X_y=True)
classifier = jaxcp.ConformalClassifier(RandomForestClassifier(TREE_COUNT), random_state=0)
sets = classifier.fit(images[::2], digits[::2]).predict_set(images[1::2], confidence=0.99)
print(f"coverage {sets[np.arange(len(sets)), digits[1::2]].mean():.1%}")
print(f"mean size {sets.sum(axis=1).mean():.2f}")

_, panels = plt.subplots(1, 6, figsize=(8, 1.7), layout="constrained")
for panel, row in zip(panels, np.argsort(-sets.sum(axis=1)), strict=False):
    panel.imshow(images[1::2][row].reshape(8, 8), cmap="gray_r")
    panel.set(title=str(classifier.classes_[sets[row]]), xticks=[], yticks=[])
plt.show()
