# %% [markdown]
# # The study of Johansson et al., and a custom setup
#
# The first half reads the committed results of `python -m benchmarks.paper` on the paper's 33 data
# sets. The second half runs a small study on generated data, with a new setup and jaxcp's default
# beside the paper's.

# %%
import os
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

import jaxcp

# `benchmarks` is next to the package, in a checkout installed with `pip install -e`.
sys.path.insert(0, str(Path(jaxcp.__file__).parents[1]))

import benchmarks
from benchmarks.paper import models
from benchmarks.paper.diagrams import plot_rank_diagrams
from benchmarks.paper.journal import Journal
from benchmarks.paper.protocol import Dataset, Protocol
from benchmarks.paper.published import NORMALISED, PUBLISHED, calibrate
from benchmarks.paper.results import Results
from benchmarks.paper.setups import LIBRARY
from benchmarks.paper.study import run_study

SMALL = os.environ.get("JAXCP_SMALL") == "1"
plt.rcParams["figure.dpi"] = 80

# %% [markdown]
# ## Empirical and nominal error rates
#
# Each dot is a data set. RFok's outlier is `plastic`, where a neighbour's out-of-bag error leaks
# the target of the row being scored. jaxcp's `knn` is the same method without the leakage.

# %%
results = pd.read_csv(Path(benchmarks.__file__).parent / "results/paper.csv")
results = results.query("confidence == 0.95")
error_rates = results.pivot(index="dataset", columns="setup", values="error_rate")
setup_names = ["RFi", "RFo", "RFia", "RFoa", "RFok", "ANN", "ANNa", "kNN", "kNNc", "knn"]

_, ax = plt.subplots(figsize=(8, 3))
ax.plot(setup_names, error_rates[setup_names].T, ".", color="C0", alpha=0.4)
ax.axhline(0.05, color="0.3", linewidth=1)
ax.set_ylabel("error rate at 95%")
plt.show()

# %% [markdown]
# ## Ranking by interval width
#
# Setups are ranked on each data set, 1 being the narrowest. A bar joins those that Bergmann and
# Hommel's procedure does not separate at the 5% level.

# %%
widths = results.pivot(index="dataset", columns="setup", values="mean_width")
plot_rank_diagrams({"Width at 95%": widths[[*NORMALISED, "knn"]]})

# %% [markdown]
# ## Add a setup
#
# A setup is a function from a fold, which contains no test targets, to predictions and intervals.
# This one uses the shared out-of-bag forest, with sigma proportional to the prediction.


# %%
def proportional(fold):
    model = models.fit_out_of_bag_forest(fold)
    return calibrate(model, sigma=np.abs(model.prediction) + 0.01)


X, signal = make_friedman1(600 if SMALL else 3000, n_features=5, random_state=0)
noise = np.random.default_rng(0).normal(size=len(signal))
datasets = [
    Dataset("even noise", X, signal + 3 * noise),
    Dataset("growing noise", X, signal * np.exp(0.25 * noise)),
]
setups = {"RFo": PUBLISHED["RFo"], "RFok": PUBLISHED["RFok"], "proportional": proportional}
if not SMALL:
    setups["default"] = LIBRARY["adaptive"]
protocol = Protocol(folds=3, trees=50 if SMALL else 200)

with tempfile.TemporaryDirectory() as directory:
    journal = Journal(Path(directory) / "journal.sqlite", protocol)
    run_study(journal, datasets, setups, progress=False)
    study = Results(journal.read_records(datasets), protocol.folds, repeat_count=1)

metrics = ["error_rate", "mean_width", "interval_score"]
study.medians.xs(0.95, level="confidence")[metrics].round(3)

# %% [markdown]
# Every sigma keeps the error rate near 5%, but only one that matches the noise improves the score.
# To run a setup on the 33 data sets, put it in `mine.py` and run
# `python -m benchmarks.paper --setups published mine:proportional`.
