import dataclasses
import os
import stat

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import jaxcp
from jaxcp.methods import KNN, METHODS, Absolute
from jaxcp.runtime.atomic_write import open_atomic
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(200)
X_NEW, Y_NEW = make_regression_data(40, seed=1)


@pytest.fixture(scope="module")
def forest():
    return make_forest().fit(X, y)


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip(model):
        model.save(tmp_path / "model.jaxcp", include_calibration_rows=True)
        return jaxcp.load(tmp_path / "model.jaxcp")

    return round_trip


def assert_same_pytree(loaded, saved):
    """Skips `index.labels`, which is used only in training and is not saved."""
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    loaded_leaves = jax.tree.leaves_with_path(loaded)
    for (path, array), original in zip(loaded_leaves, jax.tree.leaves(saved), strict=True):
        assert isinstance(array, jax.Array) == isinstance(original, jax.Array)
        if not jax.tree_util.keystr(path).endswith("index.labels"):
            np.testing.assert_array_equal(array, original, strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_round_trips_exactly(method, forest, save_and_load):
    model = calibrate_forest(forest, X, y, METHODS[method]())
    loaded = save_and_load(model)
    assert_same_pytree(loaded.predictor_, model.predictor_)
    assert loaded.method == model.method
    assert loaded.forest_.trees.nodes is loaded.predictor_.forest.trees.nodes
    np.testing.assert_array_equal(
        loaded.forest_.get_bootstrap_counts(), model.forest_.get_bootstrap_counts()
    )


@pytest.mark.slow
def test_adaptive_with_principal_axes_round_trips(save_and_load):
    X_wide, targets = make_regression_data(100, feature_count=40)
    model = jaxcp.ConformalRegressor(make_forest(), method="adaptive").fit(X_wide, targets)
    assert_same_pytree(save_and_load(model).predictor_, model.predictor_)


@pytest.mark.slow
def test_parameters_and_all_outputs_round_trip(save_and_load):
    labels = np.array(["a", None, 3, 2.5], object)[np.arange(200) % 4]
    model = jaxcp.ConformalRegressor(
        make_forest(),
        method=KNN(3, feature_weights=[1, 2, 1, 1]),
        bins=jaxcp.Bins(2, "difficulty"),
        limits=(-np.inf, 2e9),
        random_state=np.int64(4),
    ).fit(X, 1e9 + y, groups=np.arange(200) // 2, categories=labels)
    loaded = save_and_load(model)
    assert clone(loaded).get_params() == model.get_params(deep=False) | {"estimator": None}
    np.testing.assert_array_equal(loaded.oob_predictions_, model.oob_predictions_, strict=True)
    for predict in (
        lambda estimator: estimator.predict_interval(X_NEW, [0.5, 0.8], categories=labels[:40]),
        lambda estimator: estimator.predict_standard_error(X_NEW),
        lambda estimator: estimator.recalibrate(X_NEW, 1e9 + Y_NEW).predict_interval(X_NEW, 0.8),
    ):
        np.testing.assert_array_equal(predict(loaded), predict(model), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [np.array(["x", "é"]), np.array(["x", "y"], object), np.array([False, True]), [7, 3]]
)
def test_class_labels_preserve_dtype(names, save_and_load):
    labels = np.asarray(names)[(y > 2).astype(int)]
    model = jaxcp.ConformalClassifier(RandomForestClassifier(30), random_state=0).fit(X, labels)
    loaded = save_and_load(model)
    np.testing.assert_array_equal(loaded.classes_, model.classes_, strict=True)
    assert_same_pytree(loaded.predictor_, model.predictor_)


@pytest.mark.slow
def test_frozen_and_unfrozen_forests_round_trip(forest, save_and_load):
    frame = pd.DataFrame(X, columns=["a", 1, "c", "d"]).rename(columns=str)
    bagging = BaggingRegressor(n_estimators=30, random_state=np.random.RandomState(0))
    for model in (
        calibrate_forest(forest, X_NEW, Y_NEW, "spread", calibration="split"),
        jaxcp.ConformalRegressor(
            bagging, method="absolute", random_state=np.random.default_rng(0)
        ).fit(frame, y),
    ):
        loaded = save_and_load(model)
        assert loaded.input_encoder_.columns == model.input_encoder_.columns
        assert_same_pytree(loaded.predictor_, model.predictor_)
        assert model.estimator is not None and hasattr(model, "estimator_")


@dataclasses.dataclass(frozen=True)
class CustomMethod(Absolute):
    pass


class RegressorSubclass(jaxcp.ConformalRegressor):
    pass


@pytest.mark.parametrize(
    ("model", "class_name"),
    [
        (jaxcp.ConformalRegressor(make_pipeline(PCA(), make_forest())), "PCA"),
        (jaxcp.ConformalRegressor(Ridge(), calibration="split"), "Ridge"),
        (jaxcp.ConformalRegressor(make_forest(), method=CustomMethod()), "CustomMethod"),
        (RegressorSubclass(make_forest()), "RegressorSubclass"),
    ],
)
def test_unsupported_object_error_suggests_joblib(model, class_name, tmp_path):
    if isinstance(model.method, str):
        model.set_params(method="absolute")
    with pytest.raises(TypeError, match=f"{class_name}.*joblib"):
        model.fit(X, y).save(tmp_path / "model")
    assert not os.listdir(tmp_path)


def test_save_rejects_unfitted_model(tmp_path):
    with pytest.raises(NotFittedError):
        jaxcp.ConformalRegressor().save(tmp_path / "model")


@pytest.mark.slow
def test_text_levels_may_exceed_safetensors_header_limit(save_and_load):
    levels = [letter * 26_000_000 for letter in "abcd"]
    frame = pd.DataFrame({"text": pd.Categorical.from_codes(np.arange(40) % 4, levels)})
    model = jaxcp.ConformalRegressor(make_forest(), method="absolute").fit(frame, y[:40])
    assert save_and_load(model).input_encoder_.columns.named_columns[0].levels == tuple(levels)


@pytest.mark.slow
def test_large_leaf_does_not_pad_other_leaves(tmp_path):
    rows, targets = make_regression_data(2000)
    rows[:1000] = 0
    calibrate_forest(make_forest(max_depth=8).fit(rows, targets), rows, targets, "quantile").save(
        tmp_path / "model"
    )
    assert (tmp_path / "model").stat().st_size < 25 * 2000 * 30


def test_failed_write_preserves_existing_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model"], b"old")


def test_open_atomic_follows_symlink_and_preserves_mode(tmp_path):
    path, link = tmp_path / "model", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with open_atomic(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
