"""Benchmark cases: each public call and its baselines, on the same rows and all CPU cores."""

import contextlib
import copy
import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import crepes
import faiss
import forestci
import jax
import joblib
import numpy as np
import pandas as pd
from crepes.extras import DifficultyEstimator
from mapie.calibration import VennAbersCalibrator
from mapie.classification import SplitConformalClassifier
from mapie.regression import JackknifeAfterBootstrapRegressor, TimeSeriesRegressor
from quantile_forest import RandomForestQuantileRegressor
from scipy.spatial import KDTree
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeRegressor

import jaxcp
from benchmarks.timing import make_default_forest, make_friedman_data
from jaxcp.cli.app import app

NEIGHBOR_COUNT = 25
QUANTILE_LEVELS = [0.05, 0.5, 0.95]

# The jaxcp call, and the baseline calls by name.
BenchmarkCase = tuple[Callable[[], Any], dict[str, Callable[[], Any]]]


class ModelPair(NamedTuple):
    jaxcp_model: Any
    baseline_model: Any


@dataclasses.dataclass
class Workload:
    """Friedman data and a forest. Models are fitted lazily and shared between cases."""

    row_count: int = 8192
    feature_count: int = 8
    tree_count: int = 500
    max_depth: int | None = None
    missing_rate: float = 0.0
    class_count: int = 2

    def make_data(self, row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        X, y = make_friedman_data(row_count, self.feature_count, seed)
        if self.missing_rate:
            X[np.random.default_rng(seed + 1).random(X.shape) < self.missing_rate] = np.nan
        return X, y

    @functools.cached_property
    def training_data(self) -> tuple[np.ndarray, np.ndarray]:
        return self.make_data(self.row_count, 0)

    @functools.cached_property
    def forest(self) -> Any:
        forest = make_default_forest(self.tree_count, max_depth=self.max_depth, oob_score=True)
        return forest.fit(*self.training_data)

    @functools.cached_property
    def serial_forest(self) -> Any:
        """For small batches, scikit-learn's thread overhead exceeds the gain."""
        return copy.copy(self.forest).set_params(n_jobs=1)

    @functools.cached_property
    def default_model(self) -> jaxcp.ConformalRegressor:
        return self.fit_regressor(jaxcp.methods.Adaptive(recenter=True))

    @functools.cached_property
    def crepes_model(self) -> Any:
        return self.fit_crepes(cps=False)

    @functools.cached_property
    def quantile_models(self) -> ModelPair:
        forest = make_default_forest(self.tree_count, max_depth=self.max_depth, min_samples_leaf=5)
        shared_names = ("n_estimators", "max_depth", "max_features", "min_samples_leaf", "n_jobs")
        parameters = {name: getattr(forest, name) for name in shared_names}
        baseline = RandomForestQuantileRegressor(max_samples_leaf=None, **parameters)
        X, y = self.training_data
        return ModelPair(jaxcp.quantile_forest(forest.fit(X, y), X, y), baseline.fit(X, y))

    @functools.cached_property
    def jackknife_models(self) -> ModelPair:
        tree = DecisionTreeRegressor(max_features=1 / 3, max_depth=self.max_depth)
        baseline = JackknifeAfterBootstrapRegressor(
            tree, resampling=self.tree_count, n_jobs=-1, random_state=0
        )
        baseline.fit_conformalize(*self.training_data)
        return ModelPair(self.fit_regressor("jackknife+"), baseline)

    @functools.cached_property
    def held_out_class_data(self) -> tuple[np.ndarray, np.ndarray]:
        X, y = self.make_data(2000, 3)
        return X, self.make_labels(y)

    @functools.cached_property
    def classifiers(self) -> ModelPair:
        """A `ConformalClassifier` calibrated on the held-out rows, and the forest it wraps."""
        forest = RandomForestClassifier(
            self.tree_count, max_depth=self.max_depth, n_jobs=-1, random_state=0
        )
        forest.fit(self.training_data[0], self.make_labels(self.training_data[1]))
        model = jaxcp.ConformalClassifier(FrozenEstimator(forest), calibration="split")
        return ModelPair(model.fit(*self.held_out_class_data), forest)

    def make_labels(self, y: np.ndarray) -> np.ndarray:
        levels = np.arange(1, self.class_count) / self.class_count
        return np.digitize(y, np.quantile(self.training_data[1], levels))

    def fit_regressor(self, method: Any) -> jaxcp.ConformalRegressor:
        frozen = FrozenEstimator(self.forest)
        model = jaxcp.ConformalRegressor(frozen, method=method, random_state=0)
        return model.fit(*self.training_data)

    def fit_crepes(self, cps: bool) -> Any:
        X, y = self.training_data
        # crepes' neighbour search rejects NaN, so use the variance across trees in that case.
        difficulty_options = {"learner": self.forest, "oob": True}
        if not self.missing_rate:
            difficulty_options = {"residuals": y - self.forest.oob_prediction_, "k": NEIGHBOR_COUNT}
        difficulty = DifficultyEstimator().fit(X=X, **difficulty_options)
        if not self.missing_rate:
            difficulty.nn.set_params(n_jobs=-1)
        return crepes.WrapRegressor(self.forest).calibrate(X, y, de=difficulty, oob=True, cps=cps)


def make_forest_case(workload: Workload, X: Any) -> BenchmarkCase:
    forest = jaxcp.Forest.from_sklearn(workload.forest)
    baselines = {"scikit-learn": lambda: workload.forest.predict(X)}
    if len(X) <= 1000:
        baselines["scikit-learn, one thread"] = lambda: workload.serial_forest.predict(X)
    return lambda: forest.predict(X), baselines


def make_pure_jax_forest_case(workload: Workload, X: Any) -> BenchmarkCase:
    run_jaxcp, baselines = make_forest_case(workload, X)

    def run_pure_jax() -> None:
        with jaxcp.backend("jax"):
            run_jaxcp()

    return run_pure_jax, baselines


def make_neighbors_case(workload: Workload, X: Any) -> BenchmarkCase:
    """Every library builds its index inside the timed call, as `nearest_neighbors` does."""
    references, X = np.nan_to_num(workload.training_data[0]), np.nan_to_num(X)

    def run_faiss() -> Any:
        index = faiss.IndexFlatL2(workload.feature_count)
        index.add(references)
        return index.search(X, NEIGHBOR_COUNT)

    baselines = {"faiss IndexFlatL2": run_faiss}
    if workload.feature_count <= 16:
        baselines["SciPy KDTree"] = lambda: KDTree(references).query(X, NEIGHBOR_COUNT, workers=-1)
    return lambda: jaxcp.nearest_neighbors(references, X, NEIGHBOR_COUNT), baselines


def make_prebuilt_index_case(workload: Workload, X: Any) -> BenchmarkCase:
    references, X = np.nan_to_num(workload.training_data[0]), np.nan_to_num(X)
    index = jaxcp.ReferenceIndex.of(references)
    faiss_index = faiss.IndexFlatL2(workload.feature_count)
    faiss_index.add(references)
    baselines = {"faiss IndexFlatL2": lambda: faiss_index.search(X, NEIGHBOR_COUNT)}
    if workload.feature_count <= 16:
        tree, worker_count = KDTree(references), -1 if len(X) > 1000 else 1
        baselines["SciPy KDTree"] = lambda: tree.query(X, NEIGHBOR_COUNT, workers=worker_count)
    return lambda: jaxcp.nearest_neighbors(index, X, NEIGHBOR_COUNT), baselines


def make_knn_interval_case(workload: Workload, X: Any) -> BenchmarkCase:
    model = workload.fit_regressor("knn")
    return lambda: model.predict_interval(X), make_interval_case(workload, X)[1]


def make_interval_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, baseline = workload.default_model, workload.crepes_model
    baselines = {"crepes": lambda: baseline.predict_int(X, confidence=0.9)}
    return lambda: model.predict_interval(X), baselines


def make_predictor_case(workload: Workload, X: Any) -> BenchmarkCase:
    rows, model = jax.device_put(np.float32(X)), workload.default_model.predictor_
    interval = jax.jit(lambda model, rows: model.interval(rows))
    return lambda: interval(model, rows).block_until_ready(), make_interval_case(workload, X)[1]


def make_file_case(workload: Workload, X: Any) -> BenchmarkCase:
    """Score Parquet to Parquet in a running process, including loading the saved model."""
    directory = tempfile.TemporaryDirectory()
    column_names = [f"x{column}" for column in range(workload.feature_count)]
    model_path, input_path, output_path = (
        f"{directory.name}/{name}" for name in ("m", "in.parquet", "out.parquet")
    )
    frame = pd.DataFrame(workload.training_data[0], columns=column_names)
    clone(workload.default_model).fit(frame, workload.training_data[1]).save(model_path)
    pd.DataFrame(np.asarray(X), columns=column_names).to_parquet(input_path)

    joblib.dump(workload.crepes_model, f"{model_path}.crepes")

    def run_jaxcp() -> None:
        Path(directory.name, "out.parquet").unlink(missing_ok=True)
        with contextlib.redirect_stderr(io.StringIO()):
            app(["predict", model_path, input_path, "--output", output_path], standalone_mode=False)

    def run_baseline() -> None:
        baseline = joblib.load(f"{model_path}.crepes")
        bounds = baseline.predict_int(pd.read_parquet(input_path).to_numpy())
        pd.DataFrame(bounds, columns=["lower", "upper"]).to_parquet(output_path)

    return run_jaxcp, {"pandas and crepes": run_baseline}


def make_distribution_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, baseline = workload.fit_regressor("knn"), workload.fit_crepes(cps=True)
    percentiles = {"lower_percentiles": [5], "higher_percentiles": [50, 95]}
    return lambda: model.predict_quantiles(X, QUANTILE_LEVELS), {
        "crepes": lambda: baseline.predict_percentiles(X, **percentiles)
    }


def make_quantile_forest_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, baseline = workload.quantile_models
    return lambda: model.predict(X, QUANTILE_LEVELS), {
        "quantile-forest": lambda: baseline.predict(X, QUANTILE_LEVELS, weighted_leaves=True)
    }


def make_jackknife_plus_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, baseline = workload.jackknife_models
    return lambda: model.predict_interval(X), {"MAPIE": lambda: baseline.predict_interval(X)}


def make_standard_error_case(workload: Workload, X: Any) -> BenchmarkCase:
    """Start from the scikit-learn forest in every call, as forestci does."""
    shape = workload.row_count, workload.feature_count
    return lambda: jaxcp.standard_error(workload.forest, X), {
        "forestci": lambda: forestci.random_forest_error(workload.forest, shape, X, calibrate=False)
    }


def make_sampling_variance_case(workload: Workload, X: Any) -> BenchmarkCase:
    """forestci can reuse only the bootstrap counts between calls, so they are precomputed."""
    forest, shape = workload.forest, (workload.row_count, workload.feature_count)
    variance = jaxcp.SamplingVariance.of(forest)
    options = {"inbag": forestci.calc_inbag(workload.row_count, forest), "calibrate": False}
    baselines = {"forestci": lambda: forestci.random_forest_error(forest, shape, X, **options)}
    return lambda: variance.standard_error(X), baselines


def make_prediction_set_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, forest = workload.classifiers
    crepes_model = crepes.WrapClassifier(forest).calibrate(*workload.held_out_class_data)
    mapie_model = SplitConformalClassifier(forest, prefit=True)
    mapie_model.conformalize(*workload.held_out_class_data)
    options = {"labels": False, "confidence": 0.9, "smoothing": False}
    return lambda: model.predict_set(X), {
        "crepes": lambda: crepes_model.predict_set(X, **options),
        "MAPIE": lambda: mapie_model.predict_set(X),
    }


def make_venn_abers_case(workload: Workload, X: Any) -> BenchmarkCase:
    model, forest = workload.classifiers
    baseline = VennAbersCalibrator(forest, cv="prefit").fit(*workload.held_out_class_data)
    return lambda: model.predict_calibrated_proba(X), {"MAPIE": lambda: baseline.predict_proba(X)}


def make_decision_case(workload: Workload, X: Any) -> BenchmarkCase:
    """The baseline's threshold is precomputed, so it costs only `predict_proba`."""
    model, forest = workload.classifiers
    return lambda: model.decide(X, max_error=0.2), {
        "scikit-learn": lambda: forest.predict_proba(X).max(axis=1) >= 0.5
    }


def make_online_case(workload: Workload, X: Any) -> BenchmarkCase:
    """One step of a stream: predict intervals, then update with the labels."""
    y = workload.make_data(len(X), 1)[1]
    adapter = jaxcp.Online(workload.default_model)
    baseline = TimeSeriesRegressor(workload.serial_forest, method="aci", cv="prefit")
    baseline.fit(*workload.make_data(2000, 3))

    def run_jaxcp() -> None:
        adapter.update(X, y, issued=adapter.predict_interval(X), allow_repeats=True)

    def run_baseline() -> None:
        baseline.predict(X, confidence_level=0.9, allow_infinite_bounds=True)
        baseline.adapt_conformal_inference(np.asarray(X), y, gamma=0.01, confidence_level=0.9)

    return run_jaxcp, {"MAPIE": run_baseline}
