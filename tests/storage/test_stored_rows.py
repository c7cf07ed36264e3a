"""The data rows stored in a model file, and the operations that work when they are omitted."""

import pickle

import joblib
import numpy as np
import pytest
import safetensors.numpy
from sklearn.ensemble import RandomForestClassifier

import jaxcp
from jaxcp.storage.container import ModelFileError, write_container
from jaxcp.storage.model_file import read_document
from tests import version_2
from tests.support.regression import make_forest, make_regression_data

X, y = make_regression_data(200)
X_NEW, Y_NEW = make_regression_data(200, seed=1)
X_SHIFTED = X_NEW + np.array([0.3, 0, 0, 0])


def fit_regressor(targets=y):
    return jaxcp.ConformalRegressor(make_forest(), method="absolute").fit(X, targets)


def fit_classifier():
    return jaxcp.ConformalClassifier(RandomForestClassifier(30), random_state=0).fit(X, y > 2)


MODEL_FACTORIES = {
    "regressor": fit_regressor,
    "classifier": fit_classifier,
    "reweighted": lambda: fit_regressor().reweight(X_NEW[X_NEW[:, 1] > 0.3]),
    "targets": lambda: fit_regressor(np.column_stack([y, y**2])),
}


def count_training_rows(path):
    """Return the maximum number of rows of `X` in any one array of the file."""
    training_rows = set(map(tuple, X.astype(np.float32)))
    tables = [array for array in safetensors.numpy.load_file(path).values() if array.ndim == 2]
    return max(len(training_rows & set(map(tuple, table))) for table in tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_default_file_omits_rows_and_gives_the_same_outputs(name, tmp_path):
    model, path = MODEL_FACTORIES[name](), tmp_path / "model"
    model.save(path, include_calibration_rows=True)
    assert count_training_rows(path) == len(X)
    jaxcp.load(path).save(path)
    assert count_training_rows(path) == 0
    jaxcp.load(path).save(path, include_calibration_rows=True)

    loaded = jaxcp.load(path)
    if name == "targets":
        model, loaded = model.regressors_[1], loaded.regressors_[1]
    assert not hasattr(loaded, "oob_predictions_")
    actual, expected = (jaxcp.drift_test(estimator, X_SHIFTED) for estimator in (loaded, model))
    assert actual.features[0] == 0
    np.testing.assert_array_equal(actual.evidence, expected.evidence)
    for method in "infinitesimal", "jackknife":
        np.testing.assert_array_equal(
            loaded.predict_standard_error(X_NEW, method=method),
            model.predict_standard_error(X_NEW, method=method),
        )


def test_reweight_after_default_save_suggests_alternatives(tmp_path):
    fit_regressor().save(tmp_path / "model")
    loaded = jaxcp.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"include_calibration_rows=True.*recalibrate"):
        loaded.reweight(X_NEW)
    assert (
        loaded.recalibrate(X_NEW, Y_NEW).reweight(X, weights=lambda X: X[:, 0]).effective_rows_
        > 100
    )


def test_released_file_preserves_stored_rows(tmp_path):
    released = jaxcp.load(version_2.FOLDER / "pooled.jaxcp")
    released.save(tmp_path / "model", include_calibration_rows=True)
    loaded = jaxcp.load(tmp_path / "model")
    np.testing.assert_equal(
        loaded.predictor_.subsample.to_rows(), released.predictor_.subsample.to_rows()
    )
    np.testing.assert_array_equal(loaded.reference_rows_, released.reference_rows_, strict=True)
    np.testing.assert_array_equal(loaded.oob_predictions_, released.oob_predictions_)


def test_subsample_without_weights_is_rejected(tmp_path):
    document = read_document(version_2.FOLDER / "pooled.jaxcp")
    document["predictor"]["kept"]["weights"] = None
    write_container(tmp_path / "model", document)
    with pytest.raises(ModelFileError, match="subsample is incomplete"):
        jaxcp.load(tmp_path / "model")


@pytest.mark.parametrize("compression", ["pickle", 0, 3, "gzip", "bz2", "xz"])
def test_joblib_file_is_not_reported_as_damaged(compression, tmp_path):
    path = tmp_path / "model"
    if compression == "pickle":
        path.write_bytes(pickle.dumps(X))
    else:
        joblib.dump(X, path, compress=compression)
    with pytest.raises(ModelFileError, match=r"joblib\.load\(path\).*save\(path\)") as raised:
        jaxcp.load(path)
    assert "damaged" not in str(raised.value).removeprefix(str(path))


def test_truncated_file_with_pickle_like_header_is_reported_as_damaged(tmp_path):
    (tmp_path / "model").write_bytes((0x0480).to_bytes(8, "little") + b'{"__metadata__"')
    with pytest.raises(ModelFileError, match="truncated or damaged"):
        jaxcp.load(tmp_path / "model")
