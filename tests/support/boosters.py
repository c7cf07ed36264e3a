"""Small boosted models of every library, and data to fit them on."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import ensemble

COLOURS = ["red", "blue", "never", "green", "grey", "pink", "teal"]


def make_xgboost(model_class=xgboost.XGBRegressor, **parameters):
    return model_class(**{"n_estimators": 8, "max_depth": 4, "n_jobs": 1} | parameters)


def make_lightgbm(model_class=lightgbm.LGBMRegressor, **parameters):
    defaults = {"n_estimators": 8, "verbose": -1, "n_jobs": 1, "min_child_samples": 5}
    return model_class(**defaults | {"min_data_per_group": 5, "cat_smooth": 1} | parameters)


def make_catboost(model_class=catboost.CatBoostRegressor, **parameters):
    defaults = {"iterations": 8, "depth": 4, "verbose": 0, "thread_count": 1}
    return model_class(**defaults | {"allow_writing_files": False} | parameters)


def make_hist_boosting(model_class=ensemble.HistGradientBoostingRegressor, **parameters):
    return model_class(**{"max_iter": 8, "min_samples_leaf": 5} | parameters)


def make_gradient_boosting(model_class=ensemble.GradientBoostingRegressor, **parameters):
    return model_class(**{"n_estimators": 8, "random_state": 0} | parameters)


def make_edge_case_data(row_count, seed, missing=True):
    """Return rounded values, Unix times that collide in float32, zeros and codes, with y > 0."""
    generator = np.random.default_rng(seed)
    X = np.column_stack(
        [
            generator.normal(size=row_count).round(2),
            1.7e9 + generator.integers(600, size=row_count),
            generator.normal(size=row_count) * (generator.random(row_count) < 0.5),
            generator.integers(40, size=row_count),
        ]
    )
    effects = np.random.default_rng(0).normal(size=40)[X[:, 3].astype(int)]
    signal = X[:, 0] + np.sin(X[:, 1] / 50) + (X[:, 2] == 0) + X[:, 2] + effects
    if missing:
        X[generator.random(X.shape) < 0.1] = np.nan
    return X, np.exp((signal + 0.3 * generator.normal(size=row_count)) / 3)


def make_shop_frame(row_count, seed=0):
    """Return unordered, integer and ordered categoricals, and a column name with a space."""
    generator = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "floor area": generator.normal(size=row_count),
            "colour": pd.Categorical(
                generator.choice([*COLOURS[:2], *COLOURS[3:]], row_count), COLOURS
            ),
            "shop": pd.Categorical(generator.choice([30, 10, 20], row_count), [30, 10, 20]),
            "size": pd.Categorical(
                generator.choice(list("SML"), row_count), list("SML"), ordered=True
            ),
        }
    )
    signal = X["floor area"] + 3 * X.colour.isin(["red", "pink"]) + 2 * (X.shop == 20)
    return X, (signal + X["size"].cat.codes + 0.3 * generator.normal(size=row_count)).to_numpy()
