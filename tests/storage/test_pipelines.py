"""A model with pipeline steps is saved as data, and predicts as the pipeline does."""

import lightgbm
import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer

import jaxcp
from jaxcp.storage.container import ModelFileError, write_container
from jaxcp.storage.model_file import read_document
from tests.support.boosters import make_lightgbm, make_xgboost
from tests.support.pipelines import make_listing_encoder, make_listings

pytestmark = pytest.mark.filterwarnings("ignore:Column 'city' has values that training did not")

(X, y), (X_held, y_held), (X_new, y_new) = (make_listings(400, seed) for seed in range(3))
X_new.loc[1, "city"], X_new.loc[2, "city"], X_new.loc[3, "age"] = "Nice", np.nan, np.nan


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model.jaxcp")
    return jaxcp.load(tmp_path / "model.jaxcp")


def fit_frozen(pipeline):
    frozen = FrozenEstimator(pipeline.fit(X, y))
    model = jaxcp.ConformalRegressor(frozen, method="absolute", calibration="split")
    return model.fit(X_held, y_held)


def fit_regressor(*steps, method="absolute", **options):
    model = jaxcp.ConformalRegressor(make_pipeline(*steps), method=method, random_state=0)
    return model.set_params(**options).fit(X, y)


@pytest.mark.slow_except("lightgbm")
@pytest.mark.parametrize("make_booster", [make_lightgbm, make_xgboost], ids=["lightgbm", "xgboost"])
def test_loaded_frozen_pipeline_predicts_as_the_pipeline(make_booster, tmp_path):
    pipeline = make_pipeline(make_listing_encoder(True, sparse_threshold=1), make_booster())
    loaded = save_and_load(fit_frozen(pipeline), tmp_path)
    assert loaded.array_path_
    np.testing.assert_allclose(loaded.predict(X_new), pipeline.predict(X_new), rtol=1e-5)


MODELS = {
    "out of bag": lambda: fit_regressor(
        make_listing_encoder(), RandomForestRegressor(30), method="spread"
    ),
    "folds": lambda: fit_regressor(make_listing_encoder(True), make_lightgbm(n_estimators=40)),
    "default method": lambda: fit_regressor(
        make_listing_encoder(True), make_lightgbm(n_estimators=40), method="adaptive"
    ),
    "target transformer": lambda: fit_regressor(
        make_listing_encoder(),
        TransformedTargetRegressor(make_lightgbm(n_estimators=40), transformer=PowerTransformer()),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_loaded_pipeline_is_accurate_and_matches_for_frames_and_dicts(name, tmp_path):
    model = MODELS[name]()
    loaded, expected = save_and_load(model, tmp_path), model.predict_interval(X_new)
    np.testing.assert_array_equal(loaded.predict_interval(X_new), expected)
    assert 0.85 < jaxcp.evaluation.coverage(y_new, expected) < 0.96
    assert np.std(loaded.predict(X_new) - y_new) < 0.55 * y_new.std()

    records = X_new[:8].to_dict("records")
    records[2]["city"] = None
    for record, bounds in zip(records, expected, strict=False):
        np.testing.assert_allclose(loaded.predict_interval(record)[0], bounds, rtol=1e-4)

    for estimator in model, loaded:
        estimator.recalibrate(X_held, y_held)
    reloaded = save_and_load(loaded, tmp_path)
    np.testing.assert_array_equal(reloaded.predict_interval(X_new), model.predict_interval(X_new))

    jaxcp.Online(model).update(X_new[:50], y_new[:50]).save(tmp_path / "state")
    with pytest.raises(ValueError, match=r"already|repeat"):
        jaxcp.Online.load(tmp_path / "state", reloaded).update(X_new[:50], y_new[:50])


@pytest.mark.slow
def test_loaded_folds_predict_the_median_of_the_pipelines(tmp_path):
    model = MODELS["folds"]()
    expected = np.median([pipeline.predict(X_new) for pipeline in model.estimators_], axis=0)
    np.testing.assert_allclose(save_and_load(model, tmp_path).predict(X_new), expected, rtol=1e-5)


@pytest.mark.slow
def test_loaded_classifier_with_steps_per_fold_matches(tmp_path):
    pipeline = make_pipeline(make_listing_encoder(True), make_lightgbm(lightgbm.LGBMClassifier))
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [5.2, 6.2])]
    model = jaxcp.ConformalClassifier(pipeline, random_state=0).fit(X, labels)
    loaded = save_and_load(model, tmp_path)
    for name in "predict", "predict_proba", "predict_set":
        np.testing.assert_array_equal(getattr(loaded, name)(X_new), getattr(model, name)(X_new))


@pytest.mark.slow
@pytest.mark.parametrize("calibration", ["split", "cross"])
def test_save_names_an_unsupported_step(calibration, tmp_path):
    steps = make_listing_encoder(), TruncatedSVD(3), make_lightgbm()
    with pytest.raises(TypeError, match=r"has a TruncatedSVD.*joblib"):
        fit_regressor(*steps, calibration=calibration).save(tmp_path / "model.jaxcp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("part", "key", "corrupt"),
    [
        ("blocks", "sources", lambda indices: indices + 7),
        ("blocks", "outputs", lambda indices: indices + 1),
        ("blocks", "operations", lambda names: ["eval"] * len(names)),
        ("lookups", "labels", lambda labels: labels[1:]),
        ("lookups", "changed_outputs", lambda indices: indices - 99),
    ],
)
def test_inconsistent_steps_are_rejected(part, key, corrupt, frozen_model, tmp_path):
    frozen_model.save(path := tmp_path / "model.jaxcp")
    document = read_document(path)
    record = document["conversion"]["preprocessor"][part][0]
    record[key] = corrupt(record[key])
    write_container(path, document)
    with pytest.raises(ModelFileError):
        jaxcp.load(path)


@pytest.fixture(scope="module")
def frozen_model():
    return fit_frozen(make_pipeline(make_listing_encoder(True), make_lightgbm()))
