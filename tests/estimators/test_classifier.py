"""`ConformalClassifier`: prediction sets, p-values and label handling."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from jaxcp import ConformalClassifier
from tests.support.regression import assert_coverage, make_regression_data


def make_classification_data(row_count, seed=0):
    X, y = make_regression_data(row_count, seed=seed)
    return X, np.array(["low", "mid", "high"])[np.digitize(y, [2, 3.8])]


def make_forest_classifier(**settings):
    return RandomForestClassifier(40, **{"random_state": 0} | settings)


X, y = make_classification_data(400)
X_new, y_new = make_classification_data(2000, seed=1)


def compute_coverage_mask(model, X, y, **arguments):
    return model.predict_set(X, **arguments)[model.classes_ == np.asarray(y)[:, None]]


def compute_reference_scores(method, probabilities):
    if method == "lac":
        return 1 - probabilities
    is_more_probable = probabilities[:, None] > probabilities[:, :, None] + 1e-9
    return (probabilities[:, None] * is_more_probable).sum(axis=2)


@pytest.mark.slow_except("False-lac", "True-aps")
@pytest.mark.parametrize("method", ["lac", "aps"])
@pytest.mark.parametrize("class_conditional", [False, True])
def test_sets_and_p_values_match_reference(method, class_conditional):
    forest = make_forest_classifier(oob_score=True).fit(X, y)
    settings = {"method": method, "class_conditional": class_conditional}
    model = ConformalClassifier(FrozenEstimator(forest), **settings).fit(X, y)
    np.testing.assert_allclose(model.oob_predictions_, forest.oob_decision_function_, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(X_new), forest.predict_proba(X_new), atol=1e-6)
    np.testing.assert_array_equal(model.predict(X_new), forest.predict(X_new))
    calibration_scores = compute_reference_scores(method, forest.oob_decision_function_)[
        forest.classes_ == y[:, None]
    ]
    calibration_scores = np.maximum(
        calibration_scores, 2.5 / 40
    )  # margin floor: 2.5 of the 40 trees
    test_scores = compute_reference_scores(method, forest.predict_proba(X_new)) - 1e-9
    sets, p_values = model.predict_set(X_new, 0.9), model.predict_p_values(X_new)
    for column, label in enumerate(model.classes_):
        scores = np.sort(
            calibration_scores[y == label] if class_conditional else calibration_scores
        )
        threshold = scores[math.ceil((len(scores) + 1) * 0.9) - 1]
        np.testing.assert_array_equal(sets[:, column], test_scores[:, column] <= threshold)
        expected = (1 + (scores >= test_scores[:, [column]]).sum(axis=1)) / (len(scores) + 1)
        np.testing.assert_array_equal(p_values[:, column], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"estimator": make_forest_classifier()},
        {
            "estimator": make_forest_classifier(class_weight="balanced_subsample"),
            "method": "aps",
            "bins": 2,
        },
        {"estimator": LogisticRegression(), "calibration": "split"},
    ],
)
@pytest.mark.usefixtures("unchecked")
def test_sets_reach_nominal_coverage(settings):
    miscoverage_rates = []
    for seed in range(20):
        model = ConformalClassifier(random_state=seed, **settings).fit(
            *make_classification_data(200, seed + 2)
        )
        miscoverage_rates.append(1 - compute_coverage_mask(model, X_new, y_new).mean())
    assert_coverage(miscoverage_rates, 0.9, over=0.04)


@pytest.mark.slow
def test_class_conditional_calibration_covers_rare_class():
    marginal = ConformalClassifier(make_forest_classifier()).fit(X_new, y_new)
    conditional = ConformalClassifier(make_forest_classifier(), class_conditional=True).fit(
        X_new, y_new
    )
    X_test, y_test = make_classification_data(5000, seed=2)
    assert compute_coverage_mask(marginal, X_test, y_test)[y_test == "high"].mean() < 0.75
    assert compute_coverage_mask(conditional, X_test, y_test)[y_test == "high"].mean() > 0.85


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_zero_probability_classes_are_excluded_from_sets(method):
    class PassthroughClassifier(DummyClassifier):
        def predict_proba(self, X):
            return np.asarray(X)

    probabilities = np.array([[1 - 2e-9, 1e-9, 1e-9], [0.1, 0.2, 0.7], [1, 0, 0]] * 20)
    labels = np.tile([1, 2, 0], 20)
    frozen = FrozenEstimator(PassthroughClassifier().fit(probabilities, labels))
    model = ConformalClassifier(frozen, method=method, calibration="split").fit(
        probabilities, labels
    )
    np.testing.assert_array_equal(model.predict_set([[1, 0, 0]], 0.95), [[True, False, False]])


@pytest.mark.slow_except("labels0", "labels1")
@pytest.mark.parametrize(
    "labels", [y == "low", (y == "low") * 7 - 2, pd.Categorical(y), pd.array(y == "low", "Int64")]
)
def test_fit_accepts_any_label_dtype_and_string_columns(labels):
    frame = pd.DataFrame(X).assign(text=np.where(X[:, 0] < 0.5, "a", None))
    model = ConformalClassifier(make_forest_classifier()).fit(
        frame, labels, categories=X[:, 1] < 0.5
    )
    assert set(model.predict(frame)) == set(model.classes_) == set(labels)
    assert model.predict_set(frame[:0], [0.5, 0.9], categories=X[:0, 1] < 0.5).shape == (
        2,
        0,
        len(set(labels)),
    )


def test_class_absent_from_training_gets_output_column():
    is_training_row = y != "high"
    frozen = FrozenEstimator(make_forest_classifier().fit(X[is_training_row], y[is_training_row]))
    model = ConformalClassifier(frozen, calibration="split").fit(X_new[:1000], y_new[:1000])
    assert list(model.classes_) == ["high", "low", "mid"]
    assert not model.predict_proba(X)[:, 0].any()
    assert compute_coverage_mask(model, X_new[1000:], y_new[1000:], confidence=0.95).mean() > 0.93


def test_undersized_class_warns_and_is_in_every_set():
    labels = np.r_[["rare"], y[1:]]
    model = ConformalClassifier(make_forest_classifier(), class_conditional=True).fit(X, labels)
    with pytest.warns(UserWarning, match="class 'rare' has 1"):
        assert model.predict_set(X_new)[:, -1].all()


def test_grouped_fit_and_recalibrate_reach_coverage():
    groups = np.repeat(np.arange(200), 4)
    model = ConformalClassifier(make_forest_classifier()).fit(X[groups], y[groups], groups=groups)
    assert compute_coverage_mask(model, X_new, y_new).mean() > 0.85
    model.recalibrate(X_new[:1000], y_new[:1000])
    assert model.predictor_.calibrator.get_sample_sizes().counts == [1000]
    assert 0.87 < compute_coverage_mask(model, X_new[1000:], y_new[1000:]).mean() < 0.94


def test_fit_rejects_invalid_labels():
    frozen = FrozenEstimator(make_forest_classifier().fit(X, y))
    with pytest.raises(ValueError, match="not the targets"):
        ConformalClassifier(frozen).fit(X, np.roll(y, 1))
    with pytest.raises(ValueError, match="trained on"):
        ConformalClassifier(frozen, calibration="split").fit(X, y)
    with pytest.raises(ValueError, match="missing labels"):
        ConformalClassifier().fit(X, np.where(X[:, 0] < 0.5, y, None))
    with pytest.raises(ValueError, match="continuous"):
        ConformalClassifier().fit(X, X[:, 0])
