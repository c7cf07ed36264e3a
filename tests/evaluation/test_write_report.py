"""`write_report`, and a classifier's metrics in it."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxcp
from jaxcp.evaluation import coverage, write_report
from jaxcp.evaluation.reports.held_out import evaluate_model
from tests.cli.test_commands import UNSAFE_COLUMN, UNSAFE_LABELS, ParsedPage
from tests.support.regression import make_forest, make_regression_data
from tests.support.storage_fixtures import VERSION_1_DIRECTORY

X, y = make_regression_data(300)
X_new, y_new = make_regression_data(300, seed=1)
LABELS = np.array(sorted(UNSAFE_LABELS.values()))
labels, labels_new = (LABELS[np.digitize(values, [1.5, 3])] for values in (y, y_new))


def make_regressor(estimator=None, **settings):
    estimator = make_forest() if estimator is None else estimator
    return jaxcp.ConformalRegressor(estimator, method="absolute", random_state=0, **settings)


def write_page(model, X, y, **arguments):
    write_report(model, X, y, "r.html", **arguments)
    page = ParsedPage("r.html")
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(values["src"].startswith("data:") for tag, values in page.tags if tag == "img")
    return " ".join(page.texts)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def regressor():
    return make_regressor().fit(X, y)


@pytest.fixture(scope="module")
def classifier():
    forest = RandomForestClassifier(30, random_state=0)
    return jaxcp.ConformalClassifier(forest, random_state=0).fit(X, labels)


@pytest.mark.slow
def test_regressor_report_matches_the_model_after_loading(regressor):
    regressor.save("m.jaxcp")
    target = pd.Series(y_new, name=UNSAFE_COLUMN)
    text = write_page(jaxcp.load("m.jaxcp"), X_new, target, confidence=0.7)
    expected = coverage(y_new, regressor.predict_interval(X_new, 0.7))
    assert f"in {expected:.1%} of 300 rows" in text and f"intervals for {UNSAFE_COLUMN}" in text
    assert f"R² is {metrics.r2_score(y_new, regressor.predict(X_new)):.2f}" in text
    assert (
        "Where column 0 is" in text and "categories=" in text and "--" not in text.split("What")[1]
    )


def test_class_metrics_match_scikit_learn(classifier):
    table = evaluate_model(classifier, X_new, labels_new, 0.9).summarize_classes()
    predictions, probabilities = classifier.predict(X_new), classifier.predict_proba(X_new)
    expected = {
        "precision": metrics.precision_score(labels_new, predictions, average=None),
        "recall": metrics.recall_score(labels_new, predictions, average=None),
        "AUC": metrics.roc_auc_score(labels_new, probabilities, multi_class="ovr", average=None),
    }
    np.testing.assert_allclose(table[list(expected)], pd.DataFrame(expected))
    text = write_page(classifier, X_new, labels_new)
    for label, row_count, *values in table.itertuples(index=False):
        assert " ".join([label, str(row_count), *map("{:.3f}".format, values)]) in text


@pytest.mark.filterwarnings("error::sklearn.exceptions.UndefinedMetricWarning")
def test_absent_and_unseen_classes_have_undefined_metrics(classifier):
    replaced = np.where(labels_new == LABELS[0], "unseen", labels_new)
    results = evaluate_model(classifier, X_new, replaced, 0.9)
    table = results.summarize_classes().set_index("class")
    np.testing.assert_array_equal(table.loc[LABELS[0]], [0, 0, np.nan, np.nan])
    np.testing.assert_array_equal(table.loc["unseen"][1:], [np.nan, 0, 0.5])
    assert not results.covered[:, replaced == "unseen"].any()
    assert "n/a n/a" in write_page(classifier, X_new, np.full(300, LABELS[1]))


def make_mixed_frame(X):
    return pd.DataFrame(
        {
            "x": X[:, -1],
            UNSAFE_COLUMN: LABELS[(3 * X[:, 0]).astype(int)],
            "count": pd.Series((100 * X[:, 1]).astype(int), dtype="Int64").mask(X[:, 2] < 0.1),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta((300 * X[:, 2]).round(), "D"),
        }
    ).set_axis(range(len(X), 0, -1))


@pytest.mark.slow
@pytest.mark.parametrize("is_outer", [False, True])
def test_pipeline_report_has_the_raw_columns(is_outer):
    step = make_column_transformer((OneHotEncoder(), [UNSAFE_COLUMN]), ("passthrough", ["x"]))
    if is_outer:
        model = make_pipeline(step, make_regressor())
    else:
        model = make_regressor(make_pipeline(step, make_forest()))
    model.fit(make_mixed_frame(X), y)
    text = write_page(model, make_mixed_frame(X_new), y_new)
    assert f"{UNSAFE_COLUMN} is {LABELS[2]}" in text and "day date" in text
    with pytest.raises(ValueError, match="trained on"):
        write_report(model, make_mixed_frame(X), y, "r.html")


@pytest.mark.slow
@pytest.mark.parametrize("convert", [pl.DataFrame, scipy.sparse.csr_array])
def test_categories_apply_to_other_inputs(convert):
    model = make_regressor().fit(convert(X), y, categories=X[:, 0] > 0.5)
    categories = X_new[:, 0] > 0.5
    expected = coverage(y_new, model.predict_interval(convert(X_new), categories=categories))
    text = write_page(model, convert(X_new), y_new, categories=categories)
    assert f"in {expected:.1%} of 300 rows" in text and "category" in text


def test_training_rows_are_rejected(regressor, classifier, tmp_path):
    frozen = make_regressor(FrozenEstimator(regressor.estimator_), calibration="split")
    for model, rows, targets in [
        (regressor, np.vstack([X[:100], X_new]), np.append(y[:100], y_new)),
        (regressor, X.repeat(2, axis=0), y.repeat(2)),
        (classifier, X, labels),
        (frozen.fit(X_new, y_new), X, y),
    ]:
        with pytest.raises(ValueError, match="trained on"):
            write_report(model, rows, targets, "r.html")
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_are_rejected(regressor):
    multioutput = jaxcp.load(VERSION_1_DIRECTORY.with_name("version-2") / "targets.jaxcp")
    with pytest.raises(ValueError, match=r"only one target.*regressors_"):
        write_report(multioutput, X_new, y_new, "r.html")
    with pytest.raises(TypeError, match="Wrap it in ConformalRegressor"):
        write_report(regressor.estimator_, X_new, y_new, "r.html")
    with pytest.raises(NotFittedError):
        write_report(make_regressor(), X_new, y_new, "r.html")
    with pytest.raises(ValueError, match="Pass one fraction"):
        write_report(regressor, X_new, y_new, "r.html", confidence=[0.8, 0.9])
    with pytest.raises(ValueError, match="X is empty"):
        write_report(regressor, X_new[:0], y_new[:0], "r.html")


def test_missing_matplotlib_error_names_plot_extra(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"jaxcp\[plot\]"):
        write_report(regressor, X_new, y_new, "r.html")
