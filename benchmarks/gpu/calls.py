"""The public calls that `benchmarks.gpu` checks and times, and the models they run on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.gpu.baselines import NEIGHBOR_COUNT, load_forest_baselines, make_neighbor_baselines
from benchmarks.timing import make_default_forest, make_friedman_data
from jaxcp.methods import METHODS

QUANTILE_LEVELS = [0.05, 0.5, 0.95]
CLASS_EDGES = [10, 14, 18]
TYPICAL_TARGET = 14.0  # Close to the mean target.


class Workload(NamedTuple):
    row_count: int
    tree_count: int


class ModelSpec(NamedTuple):
    """A hashable recipe for a fitted model: its factory and the factory's extra arguments."""

    factory: Callable
    arguments: tuple = ()


class Call(NamedTuple):
    model_spec: ModelSpec
    from_host: Callable[[Any, Any], Any]
    """Takes the fitted model and the rows."""
    from_device: Callable[[Any, Any], Any] | None = None
    feature_count: int = 8
    max_batch_size: int = 10**7
    is_row_wise: bool = True
    """Whether each row's output is independent of the batch, so a subsample can be checked."""
    make_baselines: Callable[[Workload, np.ndarray, bool], dict[str, Callable]] | None = None


def get_sklearn_forest(workload: Workload, max_depth: int | None = None, leaf_size: int = 1) -> Any:
    """Pass every argument by position, so that equal calls have the same cache key."""
    return _fit_sklearn_forest(workload, max_depth, leaf_size)


@functools.cache
def _fit_sklearn_forest(workload: Workload, max_depth: int | None, leaf_size: int) -> Any:
    forest = make_default_forest(
        workload.tree_count, max_depth=max_depth, min_samples_leaf=leaf_size
    )
    return forest.fit(*make_friedman_data(workload.row_count))


def make_forest(workload: Workload, max_depth: int | None) -> Any:
    return jaxcp.Forest.from_sklearn(get_sklearn_forest(workload, max_depth))


def make_boosted_trees(workload: Workload) -> Any:
    model = HistGradientBoostingRegressor(max_iter=workload.tree_count, early_stopping=False)
    return jaxcp.BoostedTrees.from_model(model.fit(*make_friedman_data(workload.row_count)))


def make_references(workload: Workload, feature_count: int) -> np.ndarray:
    return make_friedman_data(workload.row_count, feature_count)[0]


def make_index(workload: Workload, feature_count: int) -> Any:
    return jaxcp.ReferenceIndex.of(make_references(workload, feature_count))


def fit_regressor(workload: Workload, method: str) -> Any:
    forest = get_sklearn_forest(workload, leaf_size=5 if method == "quantile" else 1)
    model = jaxcp.ConformalRegressor(FrozenEstimator(forest), method=method, random_state=0)
    return model.fit(*make_friedman_data(workload.row_count))


def fit_boosted_regressor(workload: Workload) -> Any:
    model = HistGradientBoostingRegressor(max_iter=workload.tree_count // 5, early_stopping=False)
    X, y = make_friedman_data(workload.row_count)
    return jaxcp.ConformalRegressor(model, random_state=0).fit(X, y)


def fit_classifier(workload: Workload) -> Any:
    X, y = make_friedman_data(workload.row_count)
    model = RandomForestClassifier(workload.tree_count, n_jobs=-1, random_state=0)
    return jaxcp.ConformalClassifier(model, random_state=0).fit(X, np.digitize(y, CLASS_EDGES))


def make_sampling_variance(workload: Workload) -> Any:
    return jaxcp.SamplingVariance.of(get_sklearn_forest(workload))


def make_quantile_forest(workload: Workload) -> Any:
    forest = get_sklearn_forest(workload, leaf_size=5)
    return jaxcp.quantile_forest(forest, *make_friedman_data(workload.row_count))


def make_deferred_fit(workload: Workload) -> Any:
    return functools.partial(fit_regressor, workload, "knn")


def bind_method(name: str, *arguments: Any, **options: Any) -> Callable:
    return lambda model, rows: getattr(model, name)(rows, *arguments, **options)


def make_array_call(model_spec: ModelSpec, run: Callable, **options: Any) -> Call:
    return Call(model_spec, run, run, **options)


def make_estimator_call(
    model_spec: ModelSpec, estimator_method: str, predictor_method: str, *arguments: Any
) -> Call:
    run = bind_method(predictor_method, *arguments)
    return Call(
        model_spec,
        bind_method(estimator_method, *arguments),
        lambda model, rows: run(model.predictor_, rows),
    )


def make_forest_call(max_depth: int | None) -> Call:
    def make_baselines(workload: Workload, rows: np.ndarray, on_host: bool) -> dict[str, Callable]:
        return load_forest_baselines(get_sklearn_forest(workload, max_depth))(rows, on_host)

    return make_array_call(
        ModelSpec(make_forest, (max_depth,)), bind_method("predict"), make_baselines=make_baselines
    )


def make_neighbors_call(feature_count: int, max_batch_size: int) -> Call:
    def make_baselines(workload: Workload, rows: np.ndarray, on_host: bool) -> dict[str, Callable]:
        return make_neighbor_baselines(make_references(workload, feature_count), rows, on_host)

    def run(index: Any, rows: Any) -> Any:
        return jaxcp.nearest_neighbors(index, rows, NEIGHBOR_COUNT)

    model_spec = ModelSpec(make_index, (feature_count,))
    return make_array_call(
        model_spec,
        run,
        feature_count=feature_count,
        max_batch_size=max_batch_size,
        make_baselines=make_baselines,
    )


def make_batch_call(model_spec: ModelSpec, run: Callable) -> Call:
    return Call(model_spec, run, max_batch_size=2**16, is_row_wise=False)


def make_targets(rows: np.ndarray) -> np.ndarray:
    return 2 * TYPICAL_TARGET * np.asarray(rows[:, 3], float)


def predict_reweighted(model: Any, rows: np.ndarray) -> np.ndarray:
    return model.reweight(make_friedman_data(1000)[0] ** 1.2).predict_interval(rows)


FOREST, REGRESSOR = ModelSpec(make_forest, (None,)), ModelSpec(fit_regressor, ("adaptive",))
CLASSIFIER, VARIANCE = ModelSpec(fit_classifier), ModelSpec(make_sampling_variance)

CALLS = {
    "Forest.predict": make_forest_call(None),
    "Forest.predict, depth 6": make_forest_call(6),
    "Forest.apply": make_array_call(FOREST, bind_method("apply"), max_batch_size=10**6),
    "Forest.predict_trees": make_array_call(
        FOREST, bind_method("predict_trees"), max_batch_size=10**6
    ),
    "BoostedTrees.predict": make_array_call(ModelSpec(make_boosted_trees), bind_method("predict")),
    "nearest_neighbors": make_neighbors_call(8, 10**7),
    "nearest_neighbors, 32 features": make_neighbors_call(32, 10**7),
    "nearest_neighbors, 200 features": make_neighbors_call(200, 10**6),
    **{
        f"predict_interval, {name}": make_estimator_call(
            ModelSpec(fit_regressor, (name,)), "predict_interval", "interval"
        )
        for name in METHODS
    },
    "predict_interval, boosted": make_estimator_call(
        ModelSpec(fit_boosted_regressor), "predict_interval", "interval"
    ),
    "predict": make_estimator_call(REGRESSOR, "predict", "predict"),
    "predict_quantiles": make_estimator_call(
        REGRESSOR, "predict_quantiles", "quantiles", QUANTILE_LEVELS
    ),
    "predict_cdf": make_estimator_call(REGRESSOR, "predict_cdf", "cdf", TYPICAL_TARGET),
    "predict_p_values": make_estimator_call(
        REGRESSOR, "predict_p_values", "p_values", TYPICAL_TARGET
    ),
    "predict_table": Call(REGRESSOR, lambda model, rows: model.predict_table(rows).to_numpy()),
    "predict_standard_error": Call(REGRESSOR, bind_method("predict_standard_error")),
    "predict, classifier": Call(CLASSIFIER, bind_method("predict")),
    "predict_with_set": Call(CLASSIFIER, bind_method("predict_with_set")),
    "predict_proba": make_estimator_call(CLASSIFIER, "predict_proba", "predict_proba"),
    "predict_set": make_estimator_call(CLASSIFIER, "predict_set", "predict_set"),
    "predict_p_values, classifier": make_estimator_call(CLASSIFIER, "predict_p_values", "p_values"),
    "predict_calibrated_proba": make_estimator_call(
        CLASSIFIER, "predict_calibrated_proba", "calibrated_proba"
    ),
    "predict_proba_interval": make_estimator_call(
        CLASSIFIER, "predict_proba_interval", "proba_interval"
    ),
    "decide": Call(CLASSIFIER, bind_method("decide", max_error=0.4)),
    "standard_error": make_array_call(VARIANCE, bind_method("standard_error")),
    "mean_confidence_interval": make_array_call(VARIANCE, bind_method("mean_confidence_interval")),
    "QuantileForest.predict": make_array_call(
        ModelSpec(make_quantile_forest), bind_method("predict", QUANTILE_LEVELS)
    ),
    "Online.predict_interval": Call(
        REGRESSOR, lambda model, rows: jaxcp.Online(model).predict_interval(rows)
    ),
    "select": make_batch_call(REGRESSOR, bind_method("select", above=TYPICAL_TARGET)),
    "select, classifier": make_batch_call(CLASSIFIER, bind_method("select", 0)),
    "reweight and predict_interval": make_batch_call(REGRESSOR, predict_reweighted),
    "flag_surprises": make_batch_call(
        REGRESSOR, lambda model, rows: model.flag_surprises(rows, make_targets(rows))
    ),
    "drift_test": make_batch_call(
        REGRESSOR,
        lambda model, rows: np.array([jaxcp.drift_test(model, rows, make_targets(rows)).p_value]),
    ),
    "fit and predict_interval, knn": Call(
        ModelSpec(make_deferred_fit),
        lambda fit, rows: fit().predict_interval(rows),
        max_batch_size=2**16,
    ),
}
