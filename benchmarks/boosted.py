"""Time boosted trees against their native libraries and daal4py, and intervals against MAPIE.

python -m benchmarks.boosted [--only NAME ...] [--write]
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.timing import (
    compare_timings,
    describe_cpu,
    describe_versions,
    format_table,
    make_friedman_data,
    publish_results,
)

TREE_COUNT, TRAINING_ROW_COUNT, TEST_ROW_COUNT = 500, 20_000, 2**17


class Dataset(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any

    @classmethod
    def create(
        cls, feature_count: int = 12, class_count: int = 0, categorical_count: int = 0
    ) -> "Dataset":
        X, y = make_friedman_data(TRAINING_ROW_COUNT + TEST_ROW_COUNT, feature_count)
        if class_count:
            y = np.searchsorted(np.quantile(y, np.arange(1, class_count) / class_count), y)
        if categorical_count:
            X = pd.DataFrame(X).add_prefix("x")
            category_codes = np.random.default_rng(0).permutation(30)
            for name in X.columns[:categorical_count]:
                X[name] = pd.Categorical(category_codes[(30 * X[name]).astype(int)])
        return cls(X[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT], X[TRAINING_ROW_COUNT:])


class BoostedCase(NamedTuple):
    name: str
    baseline_name: str
    run_jaxcp: Callable[[], Any]
    run_baseline: Callable[[], Any]


def make_xgboost(is_classifier: bool = False, **parameters: Any) -> Any:
    model_class = xgboost.XGBClassifier if is_classifier else xgboost.XGBRegressor
    return model_class(**{"n_estimators": TREE_COUNT, "learning_rate": 0.05} | parameters)


def make_lightgbm(is_classifier: bool = False, **parameters: Any) -> Any:
    model_class = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
    return model_class(**{"n_estimators": TREE_COUNT, "verbose": -1} | parameters)


def make_native_case(name: str, library: str, model: Any, dataset: Dataset) -> BoostedCase:
    trees = jaxcp.BoostedTrees.from_model(model.fit(dataset.X, dataset.y))
    predict_native = getattr(model, "predict_proba", model.predict)
    X = dataset.X_test
    np.testing.assert_allclose(trees.predict(X[:999]), predict_native(X[:999]), atol=1e-3)
    return BoostedCase(name, library, lambda: trees.predict(X), lambda: predict_native(X))


def make_default_cases() -> Iterator[BoostedCase]:
    dataset = Dataset.create()
    models = {
        "XGBoost": make_xgboost(),
        "LightGBM": make_lightgbm(),
        "HistGradientBoosting": HistGradientBoostingRegressor(
            max_iter=TREE_COUNT, early_stopping=False
        ),
        "CatBoost": catboost.CatBoostRegressor(TREE_COUNT, verbose=0, allow_writing_files=False),
    }
    for library, model in models.items():
        case = make_native_case(f"{library}'s default trees", library, model, dataset)
        yield case
        if library in ("XGBoost", "LightGBM") and importlib.util.find_spec("daal4py"):
            from daal4py import mb

            converted = mb.convert_model(model)
            yield case._replace(
                baseline_name="daal4py",
                run_baseline=lambda daal=converted: daal.predict(dataset.X_test),
            )


def make_variant_cases() -> Iterator[BoostedCase]:
    deep = {"max_depth": 10}
    multiclass = {"is_classifier": True, "n_estimators": TREE_COUNT // 10}
    variants = {  # The parameters of the data, of XGBoost and of LightGBM.
        "100 features": ({"feature_count": 100}, {}, {}),
        "depth 10": ({}, deep, deep | {"num_leaves": 2**10}),
        "4 columns of 30 categories": ({"categorical_count": 4}, {"enable_categorical": True}, {}),
        "10 classes": ({"class_count": 10}, multiclass, multiclass),
    }
    for name, (data_parameters, xgboost_parameters, lightgbm_parameters) in variants.items():
        dataset = Dataset.create(**data_parameters)
        yield make_native_case(name, "XGBoost", make_xgboost(**xgboost_parameters), dataset)
        yield make_native_case(name, "LightGBM", make_lightgbm(**lightgbm_parameters), dataset)


def make_interval_cases() -> Iterator[BoostedCase]:
    from mapie.regression import SplitConformalRegressor

    dataset, held_out = Dataset.create(), make_friedman_data(TRAINING_ROW_COUNT // 4, 12, seed=1)
    model = make_lightgbm().fit(dataset.X, dataset.y)
    regressor = jaxcp.ConformalRegressor(FrozenEstimator(model), calibration="split").fit(*held_out)
    baseline = SplitConformalRegressor(model, prefit=True).conformalize(*held_out)
    yield BoostedCase(
        "default intervals for LightGBM",
        "MAPIE's plain split intervals",
        lambda: regressor.predict_interval(dataset.X_test),
        lambda: baseline.predict_interval(dataset.X_test),
    )


CASE_GROUPS = {
    "default": make_default_cases,
    "others": make_variant_cases,
    "intervals": make_interval_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASE_GROUPS, default=list(CASE_GROUPS))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    table_rows = []
    for case in (case for group in options.only for case in CASE_GROUPS[group]()):
        baselines = {case.baseline_name: case.run_baseline}
        timing = compare_timings(case.run_jaxcp, baselines, budget_seconds=1)
        jaxcp_time, _, speed_up = timing.format_values()
        table_rows.append([case.name, jaxcp_time, case.baseline_name, speed_up])
    libraries = describe_versions(
        "xgboost", "xgboost-cpu", "lightgbm", "catboost", "scikit-learn-intelex"
    )
    text = format_table(["Trees", "jaxcp", "Baseline", "Speed-up"], table_rows)
    publish_results(
        "boosted", f"{text}\n\nMeasured on {describe_cpu()}, with {libraries}.", options.write
    )


if __name__ == "__main__":
    main()
