"""Calibration rejects a model's training rows, and accepts rows that repeat by chance."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from jaxcp.data.row_hashes import TrainingRowHashes, hash_rows
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(400)
X_new, y_new = make_regression_data(400, seed=1)
TARGET_TRANSFORMS = {
    "continuous": lambda y: y,
    "tied": np.round,
    "classes": lambda y: np.where(y > 2, "a", "b"),
}


def make_split_model(estimator, kind):
    if kind == "classes":
        return ConformalClassifier(estimator, calibration="split", random_state=0)
    return ConformalRegressor(estimator, method="absolute", calibration="split", random_state=0)


@pytest.mark.parametrize(
    ("estimator", "calibration", "kind"),
    [
        (make_forest(min_samples_leaf=10), "oob", "tied"),
        (RandomForestClassifier(30, max_depth=4), "oob", "classes"),
        (KNeighborsRegressor(), "split", "continuous"),
        (LogisticRegression(), "split", "classes"),
    ],
)
def test_recalibrate_rejects_training_rows(estimator, calibration, kind):
    training_targets, new_targets = TARGET_TRANSFORMS[kind](y), TARGET_TRANSFORMS[kind](y_new)
    model = (
        make_split_model(estimator, kind)
        .set_params(calibration=calibration)
        .fit(X, training_targets)
    )
    original_predictor = model.predictor_
    mixed = np.r_[X[:60], X_new], np.r_[training_targets[:60], new_targets]
    for rows, targets in [
        (X[::-20], training_targets[::-20]),
        (pd.DataFrame(X[300:]), training_targets[300:]),
        mixed,
    ]:
        with pytest.raises(ValueError, match="trained on"):
            model.recalibrate(rows, targets)
    assert model.predictor_ is original_predictor
    model.recalibrate(np.r_[X[:3], X_new], np.r_[training_targets[:3], new_targets])
    assert model.predictor_.calibrator.get_sample_sizes().counts == [403]


@pytest.mark.slow
def test_leakage_check_supports_text_and_persists_without_storing_all_rows(tmp_path):
    documents = [f"film {index} " + "good " * int(4 * row[3]) for index, row in enumerate(X)]
    model = make_split_model(make_pipeline(CountVectorizer(), Ridge()), "tied").fit(documents, y)
    with pytest.raises(ValueError, match="trained on"):
        model.recalibrate(documents[:100], y[:100])

    X_large, targets = make_regression_data(12_000)
    model = ConformalRegressor(make_forest(max_depth=2), method="absolute").fit(X_large, targets)
    model.save(tmp_path / "model", include_calibration_rows=True)
    with pytest.raises(ValueError, match="trained on"):
        jaxcp.load(tmp_path / "model").recalibrate(X_large[:50], targets[:50])
    contents = (tmp_path / "model").read_bytes()
    stored = np.vstack([model.reference_rows_, model.predictor_.subsample.to_rows().features])
    expected = len(np.unique(stored, axis=0))
    assert sum(row.tobytes() in contents for row in np.float32(X_large)) == expected < 9300


def test_recalibrate_accepts_calibration_rows_unless_method_was_fitted_on_them():
    frozen = FrozenEstimator(Ridge().fit(X, y))
    model = make_split_model(frozen, "tied").fit(X_new[:200], y_new[:200]).recalibrate(X_new, y_new)
    assert model.predictor_.calibrator.get_sample_sizes().counts == [400]
    with pytest.raises(ValueError, match="trained on"):
        model.set_params(method="knn").fit(X_new[:200], y_new[:200]).recalibrate(X_new, y_new)


@pytest.mark.parametrize("distinct_count", [1, 5, 100, 1000, 20_000])
@pytest.mark.parametrize("skew", [0, 1])
def test_overlap_check_accepts_independent_samples_with_duplicates(distinct_count, skew):
    generator = np.random.default_rng(distinct_count)
    pool = generator.integers(2**64, size=distinct_count, dtype=np.uint64)
    weights = np.arange(1.0, distinct_count + 1) ** -skew
    for training_count, query_count in generator.integers(5, 2000, size=(30, 2)):
        rows = generator.choice(pool, training_count + query_count, p=weights / weights.sum())
        assert not TrainingRowHashes.from_hashes(rows[:training_count]).overlaps_with(
            rows[training_count:]
        )
    if distinct_count >= 1000:
        rows = generator.choice(pool, 1500, p=weights / weights.sum())
        assert TrainingRowHashes.from_hashes(rows).overlaps_with(rows[:400])


def test_row_hash_is_independent_of_container_and_dtype():
    rows = np.array([[0.1, 0, np.nan], [-0.0, 2, 3]])
    expected = hash_rows(rows, np.array([1.0, 2]))
    for table in (np.float32(rows), pd.DataFrame(rows), scipy.sparse.csr_array(rows)):
        np.testing.assert_array_equal(hash_rows(table, np.array([1, 2])), expected)
    assert (
        len(
            {
                *expected,
                *hash_rows(rows[:, ::-1], np.array([1, 2])),
                *hash_rows(rows, np.ones(2) * 3),
            }
        )
        == 6
    )
    # Model files store these hashes, so they must be stable across releases.
    assert hash_rows(rows, np.array(["a", "é"])).tolist() == [
        16986288332765368417,
        15017513710485975273,
    ]


@pytest.mark.slow_except("tied")
@pytest.mark.parametrize("kind", TARGET_TRANSFORMS)
def test_frozen_forest_rejects_subset_of_training_rows(kind):
    training_targets, new_targets = TARGET_TRANSFORMS[kind](y), TARGET_TRANSFORMS[kind](y_new)
    forest = RandomForestClassifier(100, random_state=0) if kind == "classes" else make_forest(100)
    model = make_split_model(FrozenEstimator(forest.fit(X, training_targets)), kind)
    with pytest.raises(ValueError, match="trained on"):
        model.fit(X[:200], training_targets[:200])
    assert model.fit(X_new, new_targets).predictor_.calibrator.get_sample_sizes().counts == [400]


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [1, 2])
@pytest.mark.parametrize("noise_scale", [0, 0.3])
def test_frozen_forest_accepts_new_rows_near_training_rows(feature_count, noise_scale):
    for seed in range(4):
        generator = np.random.default_rng(seed)
        rows = generator.random((1100, feature_count)).round(1 + seed)
        labels = np.int64(
            np.sin(20 * rows.sum(axis=1)) + noise_scale * generator.normal(size=1100) > 0
        )
        forest = RandomForestClassifier(64, random_state=seed).fit(rows[:100], labels[:100])
        model = make_split_model(FrozenEstimator(forest), "classes").fit(rows[100:], labels[100:])
        assert model.predictor_.calibrator.get_sample_sizes().counts == [1000]


def make_forest_classifier():
    return RandomForestClassifier(30, random_state=0)


@pytest.mark.slow_except("TransformedTargetRegressor-str", "VotingClassifier-str")
@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [
        (GridSearchCV(make_forest(), {"max_features": [1, 3]}, cv=2), "continuous"),
        (GridSearchCV(make_pipeline(StandardScaler(), make_forest()), {}, cv=2), "tied"),
        (TransformedTargetRegressor(make_forest(), transformer=StandardScaler()), "continuous"),
        (RFE(make_forest(), n_features_to_select=2, step=2), "continuous"),
        (FixedThresholdClassifier(make_forest_classifier(), threshold=0.3), "classes"),
        (CalibratedClassifierCV(make_forest_classifier(), cv=2, ensemble=False), "classes"),
        (
            VotingClassifier(
                [("a", make_forest_classifier()), ("b", LogisticRegression())], voting="soft"
            ),
            "classes",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_leakage_check_applies_to_nested_forest(wrapper, kind):
    training_targets, new_targets = TARGET_TRANSFORMS[kind](y), TARGET_TRANSFORMS[kind](y_new)
    model = make_split_model(FrozenEstimator(wrapper.fit(X, training_targets)), kind)
    with pytest.raises(ValueError, match="trained on"):
        model.fit(X, training_targets)
    model.fit(X_new, new_targets)
    with pytest.raises(ValueError, match="trained on"):
        model.recalibrate(X[::-1], training_targets[::-1])


def test_bootstrap_counts_of_modified_forest_are_validated():
    warm_started = (
        make_forest(70).fit(X, y).set_params(n_estimators=80, warm_start=True).fit(X_new, y_new)
    )
    for rows in ((X, y), (X_new, y_new)):
        with pytest.raises(ValueError, match="not the forest's training rows"):
            calibrate_forest(warm_started, *rows)
    bagging = BaggingRegressor(n_estimators=30, bootstrap=False, max_samples=0.5, random_state=0)
    expected = calibrate_forest(bagging.fit(X, y), X, y).oob_predictions_
    for parameters in ({"max_samples": 0.2}, {"max_samples": 0.5, "bootstrap": True}):
        forest = jaxcp.Forest.from_sklearn(bagging.set_params(**parameters))
        assert forest.in_bag is None or np.allclose(
            forest.predict_out_of_bag(X), expected, atol=1e-5
        )
