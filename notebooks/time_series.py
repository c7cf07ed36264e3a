# %% [markdown]
# # Intervals for a time series
#
# The stream is Google's daily share price from 2004 to 2008, which ships with matplotlib as sample
# data. Each day's closing price is predicted from the days before. The price later climbs far above
# the range of the training targets, and a forest cannot extrapolate.

# %%
import os

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.cbook import get_sample_data
from sklearn.ensemble import RandomForestRegressor

import jaxcp
from jaxcp.evaluation import backtest

SMALL = bool(os.environ.get("JAXCP_SMALL"))

prices = pd.DataFrame(get_sample_data("goog.npz")["price_data"]).set_index("date")
X = pd.DataFrame(
    {
        "last close": prices["close"].shift(1),
        "mean of a week": prices["close"].shift(1).rolling(5).mean(),
        "last range": (prices["high"] - prices["low"]).shift(1),
        "last volume": prices["volume"].shift(1),
    }
).dropna()
y = prices["close"][X.index]
is_training = X.index < "2006-08-01"

forest = RandomForestRegressor(30 if SMALL else 500)
model = jaxcp.ConformalRegressor(forest, method="absolute", random_state=0)
model.fit(X[is_training], y[is_training])
X_test, y_test = X[~is_training], y[~is_training]

# %% [markdown]
# ## Drift detection
#
# Given targets, the test monitors the model's errors. The report also lists the shifted features.

# %%
report = jaxcp.drift_test(model, X_test, y_test)
print(f"alarm on {X_test.index[report.alarm]:%Y-%m-%d}; shifted features: {report.features}")

# %% [markdown]
# ## Backtesting online updates
#
# The backtest predicts each day's interval before it observes that day's price.

# %%
result = backtest(model, X_test, y_test, confidence=0.9)
result.summary(periods=4).round(2)

# %%
result.plot(X_test.index, window=60)
plt.show()

# %%
_, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
for name, run, color in ("static", result.static, "#fdbe85"), ("online", result.online, "#6baed6"):
    axes.fill_between(X_test.index, *run.answers.T, color=color, alpha=0.7, lw=0, label=name)
axes.plot(y_test, color="#222222", lw=0.7, label="close")
axes.set(ylabel="dollars")
axes.legend()
plt.show()

# %% [markdown]
# ## Online prediction
#
# `Online` gives the same intervals one day at a time. Here it processes the first month.

# %%
online = jaxcp.Online(model, confidence=0.9)
for day in X_test.index[:20]:
    issued = online.predict_table(X_test.loc[[day]])
    online.update(X_test.loc[[day]], y_test.loc[[day]], issued=issued)
issued.assign(close=y_test).round(1)

# %% [markdown]
# Predicting each day's *change* would suit a forest better, leaving `Online` less bias to correct.
# A better model narrows the intervals. The long-run coverage does not depend on it.
