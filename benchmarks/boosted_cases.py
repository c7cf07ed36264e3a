"""Benchmark cases for boosted trees and cross-fitting, sized by a `Workload`."""

import dataclasses
import functools
from typing import Any

import catboost
import lightgbm
import xgboost
from mapie.regression import CrossConformalRegressor

import jaxcp
from benchmarks.cases import BenchmarkCase, Workload


@dataclasses.dataclass
class BoostedWorkload(Workload):
    """Boosters are classifiers if `class_count > 2`. Cross-fitted models are always regressors."""

    @functools.cached_property
    def boosters(self) -> dict[str, Any]:
        kind = "Classifier" if self.class_count > 2 else "Regressor"
        X, y = self.training_data
        y = self.make_labels(y) if self.class_count > 2 else y
        parameters = {"n_estimators": self.tree_count, "max_depth": self.max_depth}
        # CatBoost's trees are complete, so deep ones take minutes to fit.
        catboost_parameters = parameters | {
            "max_depth": min(self.max_depth or 6, 8),
            "border_count": 32,
        }
        logging_options = {"verbose": 0, "allow_writing_files": False}
        models = {
            "XGBoost": getattr(xgboost, f"XGB{kind}")(**parameters, max_bin=64),
            "LightGBM": self.make_lightgbm(kind),
            "CatBoost": getattr(catboost, f"CatBoost{kind}")(
                **catboost_parameters, **logging_options
            ),
        }
        return {library: model.fit(X, y) for library, model in models.items()}

    @functools.cached_property
    def mapie_cv_plus(self) -> Any:
        baseline = CrossConformalRegressor(
            self.make_lightgbm(), method="plus", cv=5, random_state=0
        )
        return baseline.fit_conformalize(*self.training_data)

    @functools.cached_property
    def cross_fitted_models(self) -> dict[str, jaxcp.ConformalRegressor]:
        model = functools.partial(jaxcp.ConformalRegressor, self.make_lightgbm(), random_state=0)
        return {
            name: model(method=name).fit(*self.training_data) for name in ("adaptive", "jackknife+")
        }

    def make_lightgbm(self, kind: str = "Regressor") -> Any:
        leaf_count = min(2 ** (self.max_depth or 5), 256)
        parameters = {
            "n_estimators": self.tree_count,
            "max_depth": self.max_depth or -1,
            "num_leaves": leaf_count,
        }
        return getattr(lightgbm, f"LGBM{kind}")(**parameters, max_bin=63, verbose=-1)


def make_booster_case(library: str, workload: BoostedWorkload, X: Any) -> BenchmarkCase:
    model = workload.boosters[library]
    ensemble = jaxcp.BoostedTrees.from_model(model)
    predict = getattr(model, "predict_proba", model.predict)
    return lambda: ensemble.predict(X), {library: lambda: predict(X)}


def make_cv_plus_case(method: str, workload: BoostedWorkload, X: Any) -> BenchmarkCase:
    model, baseline = workload.cross_fitted_models[method], workload.mapie_cv_plus
    return lambda: model.predict_interval(X), {"MAPIE": lambda: baseline.predict_interval(X)}
