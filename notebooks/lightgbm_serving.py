# %% [markdown]
# # From a LightGBM model to served intervals
#
# This notebook takes a LightGBM model saved in its native format, calibrates prediction intervals,
# evaluates them, and serves them without LightGBM. It uses the diabetes data of Efron, Hastie,
# Johnstone and Tibshirani (2004), which ship with scikit-learn.

# %%
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.datasets import load_diabetes

import jaxcp
from jaxcp import evaluation
from jaxcp.batch import predict_file

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X["sex"] = X["sex"].astype(int).astype("category")
train, calibration, test = slice(200), slice(200, 340), slice(340, None)
temporary_directory = tempfile.TemporaryDirectory()
directory = Path(temporary_directory.name)

booster = LGBMRegressor(n_estimators=60, num_leaves=4, verbose=-1).fit(X[train], y[train])
_ = booster.booster_.save_model(directory / "booster.txt")

# %% [markdown]
# ## Calibrate
#
# `calibration="split"` declares that the model was not trained on the calibration rows. The point
# predictions remain those of LightGBM.

# %%
model = jaxcp.ConformalRegressor(
    directory / "booster.txt", method="absolute", calibration="split", limits=(0, None)
)
table = model.fit(X[calibration], y[calibration]).predict_table(X[test], confidence=0.9)
print("on the array path:", model.array_path_)
print("largest difference:", abs(table["prediction"] - booster.predict(X[test])).max())

# %% [markdown]
# ## Evaluate
#
# With about a hundred test rows, the coverage has a standard error of three percentage points.

# %%
intervals = table[["lower", "upper"]].to_numpy()
print(f"coverage {evaluation.coverage(y[test], intervals):.1%}")
evaluation.plot_intervals(y[test], intervals, table["prediction"])
plt.show()

# %% [markdown]
# ## Serve
#
# The model file contains the trees and the calibration. A server loads it once, and then scores
# single requests or whole files.

# %%
model.save(directory / "model.jaxcp")
loaded_model = jaxcp.load(directory / "model.jaxcp")

request = {"age": 54, "sex": 2, "bmi": 31.2, "bp": 98.0, "s1": 190, "s2": 115.0}
request |= {"s3": 41.0, "s4": 4.6, "s5": 4.9, "s6": None}
loaded_model.predict_table(pd.DataFrame([request])).round(1)

# %%
X[test].to_csv(directory / "patients.csv", index=False)
predict_file(loaded_model, directory / "patients.csv", directory / "intervals.csv", keep=["age"])
pd.read_csv(directory / "intervals.csv").head()

# %% [markdown]
# An exported program needs neither LightGBM nor jaxcp. Its input is the output of `encode`.

# %%
program = jax.export.deserialize(jaxcp.export(loaded_model.predictor_, confidence=0.9).serialize())
print(program.call(loaded_model.encode(X[test][:3])))
temporary_directory.cleanup()

# %% [markdown]
# If retraining is possible, `jaxcp.ConformalRegressor(LGBMRegressor()).fit(X, y)` uses
# cross-fitting instead of a held-out set, and its default method adapts the width to each row.
