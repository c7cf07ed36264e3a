"""`jaxcp evaluate --model` with a saved model, and a classifier's printed metrics."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.model_selection import GroupKFold

import jaxcp
from jaxcp.evaluation import coverage
from tests.cli.test_commands import (
    FAST_OPTIONS,
    TRAINING_FRAME,
    ParsedPage,
    make_sales_frame,
    run_cli,
)

HELD_OUT_FRAME = make_sales_frame(200, 1)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    TRAINING_FRAME.to_csv(directory / "past.csv", index=False)
    HELD_OUT_FRAME.to_csv(directory / "held.csv", index=False, sep=";", decimal=",")
    command = "fit", directory / "past.csv", "--drop", "id"
    run_cli(*command, "--target", "price", "--output", directory / "m", *FAST_OPTIONS)
    run_cli(*command, "--target", "new", "--output", directory / "c.jaxcp", "--trees", 25)
    return directory


@pytest.fixture(autouse=True)
def use_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def parse_rows(stdout):
    return {line.split()[0]: line.split()[1:] for line in stdout.splitlines() if line}


def format_class_metrics(is_actual, is_predicted, probabilities):
    values = (
        metrics.precision_score(is_actual, is_predicted),
        metrics.recall_score(is_actual, is_predicted),
        metrics.roc_auc_score(is_actual, probabilities),
    )
    return [str(is_actual.sum()), *map("{:.3f}".format, values)]


def test_saved_regressor_is_evaluated_without_fitting(monkeypatch):
    monkeypatch.setattr(jaxcp.ConformalRegressor, "fit", None)
    result = run_cli(
        "evaluate", "held.csv", "--model", "m", "--confidence", 0.7, "--report", "r.html"
    )
    intervals = jaxcp.load("m").predict_interval(HELD_OUT_FRAME, 0.7)
    expected = f"{coverage(HELD_OUT_FRAME['price'], intervals):.1%}"
    assert parse_rows(result.stdout)["70%"][0] == expected and "AUC" not in result.stdout
    assert {expected, "Prediction intervals for price"} <= set(ParsedPage("r.html").texts)


def test_saved_model_reads_target_time_and_group_columns():
    rows = HELD_OUT_FRAME.assign(paid=HELD_OUT_FRAME["price"].mask(HELD_OUT_FRAME.index < 5))
    rows.drop(columns="price").to_parquet("renamed.parquet")
    options = "--target", "paid", "--time", "sold", "--group", "town"
    result = run_cli("evaluate", "renamed.parquet", "--model", "m", *options)
    model, groups = jaxcp.load("m"), rows[5:].groupby("town")
    expected = np.mean([coverage(g["paid"], model.predict_interval(g)) for _, g in groups])
    assert parse_rows(result.stdout)["90%"][0] == f"{expected:.1%}"
    assert "5 of 200 rows have no target" in result.stderr


def test_saved_classifier_prints_class_metrics():
    model, y = jaxcp.load("c.jaxcp"), HELD_OUT_FRAME["new"]
    rows = parse_rows(run_cli("evaluate", "held.csv", "--model", "c.jaxcp").stdout)
    is_predicted = model.predict(HELD_OUT_FRAME) == model.classes_[1]
    expected = format_class_metrics(y, is_predicted, model.predict_proba(HELD_OUT_FRAME)[:, 1])
    assert rows[str(model.classes_[1])] == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
def test_cross_validation_prints_class_metrics_of_pooled_folds():
    options = "--target", "town", "--drop", "id", "--trees", 25, "--folds", 2
    rows = parse_rows(run_cli("evaluate", "past.csv", *options).stdout)
    X, y = TRAINING_FRAME.drop(columns=["id", "town"]), TRAINING_FRAME["town"]
    model = jaxcp.ConformalClassifier(random_state=0).set_params(estimator__n_estimators=25)
    probabilities = np.zeros((len(y), 3))
    for train, test in GroupKFold(2, shuffle=True, random_state=0).split(X, groups=X.index):
        probabilities[test] = model.fit(X.iloc[train], y[train]).predict_proba(X.iloc[test])
    is_predicted = probabilities.argmax(axis=1) == 0
    assert rows["Bern"] == format_class_metrics(y == "Bern", is_predicted, probabilities[:, 0])


def test_model_from_python_requires_target():
    model = jaxcp.load("m")
    del model.table_options_
    model.save("python.jaxcp")
    command = "evaluate", "held.csv", "--model", "python.jaxcp"
    assert "Pass it as --target" in run_cli(*command, expect_failure=True).stderr
    run_cli(*command, "--target", "price")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate past.csv --model m", "trained on"),
        ("evaluate past.csv --model c.jaxcp", "trained on"),
        ("evaluate held.csv --model m --folds 5", "Omit --folds,"),
        ("evaluate held.csv --model m --log-target --drop id", "Omit --drop, --log-target,"),
        ("evaluate held.csv --model m --report m", "also an input"),
        ("evaluate held.csv --model absent.jaxcp", "no model file"),
        ("evaluate held.csv --model boosting", "Missing option"),
        ("fit held.csv --target price --model m --output other", "already calibrated"),
    ],
)
def test_invalid_arguments_print_error(arguments, message):
    result = run_cli(*arguments.split(), expect_failure=True)
    assert message in result.stderr and result.stdout == ""
