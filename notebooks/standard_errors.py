# %% [markdown]
# # Standard errors of a forest's predictions
#
# A forest predicts that a network connection is an attack with probability 0.6. Is that 0.6 ± 0.05
# or 0.6 ± 0.15? This notebook plots the predicted probability against its standard error, for
# forests of 50 to 1,000 trees.
#
# The saved results are for the 20% training file of NSL-KDD (Canadian Institute for Cybersecurity;
# Tavallaee et al. 2009). To use it, set `JAXCP_TRAFFIC_CSV` to a copy with a header row, a `label`
# column and no difficulty column. Otherwise scikit-learn downloads KDD Cup 1999, from which NSL-KDD
# was derived. `JAXCP_SMALL=1` uses a few generated rows.

# %%
import os

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import fetch_kddcup99, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import jaxcp
from jaxcp.evaluation import plot_standard_errors

SMALL = os.environ.get("JAXCP_SMALL") == "1"
TREE_COUNTS = (10, 20) if SMALL else (50, 100, 500, 1000)


def load_traffic():
    """Return numeric features, and whether each connection is an attack."""
    if SMALL:
        X, y = make_classification(600, random_state=0)
        return X, y == 1
    if path := os.environ.get("JAXCP_TRAFFIC_CSV"):
        table = pd.read_csv(path)
        is_attack = table.pop("label") != "normal"
    else:
        table = fetch_kddcup99(as_frame=True).frame.drop_duplicates()
        table = table.sample(25_000, random_state=0).infer_objects()
        is_attack = table.pop("labels") != b"normal."
    return pd.get_dummies(table), is_attack.to_numpy()


X, is_attack = load_traffic()
X_train, X_test, y_train, y_test = train_test_split(X, is_attack, test_size=0.3, random_state=0)
print(f"{len(y_train):,} training rows, {len(y_test):,} test rows, {is_attack.mean():.0%} attacks")

# %% [markdown]
# `SamplingVariance.report` applies the infinitesimal jackknife, and returns the standard errors
# together with their Monte Carlo diagnostics.

# %%
figure, axes = plt.subplots(
    len(TREE_COUNTS) // 2,
    2,
    figsize=(9, 6.5),
    dpi=80,
    sharex=True,
    sharey=True,
    layout="constrained",
)
summary = {}
for tree_count, ax in zip(TREE_COUNTS, axes.ravel(), strict=True):
    forest = RandomForestClassifier(tree_count, n_jobs=-1, random_state=0).fit(X_train, y_train)
    report = jaxcp.SamplingVariance.of(forest, reference=X_train).report(X_test)
    probability, standard_error = report.prediction[:, 1], report.standard_error[:, 1]
    is_correct = forest.predict(X_test) == y_test
    plot_standard_errors(probability, standard_error, is_correct, ax=ax)
    ax.set(title=f"{tree_count:,} trees", xlabel="predicted probability of an attack")
    ax.label_outer()

    is_uncertain = (probability > 0.1) & (probability < 0.9)
    summary[tree_count] = {
        "accuracy": is_correct.mean(),
        "sensitivity": is_correct[y_test].mean(),
        "specificity": is_correct[~y_test].mean(),
        "mean SE, correct": standard_error[is_correct].mean(),
        "mean SE, incorrect": standard_error[~is_correct].mean(),
        "noisy, of uncertain": report.noisy[is_uncertain, 1].mean(),
        "median trees needed": pd.Series(report.trees_needed[is_uncertain, 1]).median(),
    }
plt.show()

# %%
pd.DataFrame(summary).T.rename_axis("trees").round(4)

# %% [markdown]
# On NSL-KDD, accuracy hardly depends on the number of trees, and misclassified rows have far larger
# standard errors than correct ones. A probability of 0.6 is 0.6 ± 0.09 with 1,000 trees.
#
# The points lie close to an arch because all the uncertain rows, those with a probability from 0.1
# to 0.9, are flagged as noisy. With this many training rows, 1,000 trees determine the average
# standard error, but cannot distinguish two rows of equal probability. That needs about ten times
# as many trees. Where all trees agree the standard error is zero, even if they are all wrong.
