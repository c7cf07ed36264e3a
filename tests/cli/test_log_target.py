"""`--log-target`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor

import jaxcp
from jaxcp.evaluation import coverage
from tests.cli.test_commands import FAST_OPTIONS, run_cli
from tests.support.regression import make_forest, make_regression_data

X, log_y = make_regression_data(600)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(price=np.exp(log_y))
OPTIONS = "past.csv", "--target", "price", "--log-target", *FAST_OPTIONS


@pytest.fixture(autouse=True)
def write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME[:300].to_csv("past.csv", index=False)
    FRAME[300:].to_csv("new.csv", index=False)


def fit_and_predict(*options):
    run_cli("fit", *OPTIONS, "--output", "m", *options)
    run_cli("predict", "m", "new.csv", "--output", "out.parquet")
    table = pd.read_parquet("out.parquet")
    assert 0.83 < coverage(FRAME["price"][300:], table[["lower", "upper"]]) < 0.97
    assert (table["lower"] > 0).all()
    return table


@pytest.mark.slow
def test_saved_forest_matches_scikit_learn_in_target_units():
    model = jaxcp.ConformalRegressor(make_forest(25, max_features=1 / 3, random_state=None))
    model.set_params(method="absolute", random_state=0).fit(X[:300], log_y[:300])
    expected = np.exp(model.estimator_.predict(X[300:]))
    np.testing.assert_allclose(fit_and_predict()["prediction"], expected, rtol=1e-4)


@pytest.mark.slow
def test_saved_booster_matches_python_api():
    booster = HistGradientBoostingRegressor(max_iter=25, learning_rate=0.3, early_stopping=False)
    wrapper = TransformedTargetRegressor(booster, func=np.log, inverse_func=np.exp)
    model = jaxcp.ConformalRegressor(wrapper, method="absolute", random_state=0)
    expected = model.fit(X[:300], FRAME["price"][:300]).predict_table(X[300:])
    pd.testing.assert_frame_equal(fit_and_predict("--model", "boosting"), expected)


@pytest.mark.slow
def test_evaluate_reports_widths_in_target_units():
    def compute_mean_width(scale):
        FRAME.assign(price=scale * FRAME["price"]).to_csv("past.csv", index=False)
        stdout = run_cli("evaluate", *OPTIONS, "--folds", 2, "--limits", 0, "inf").stdout
        return float(stdout.splitlines()[3].split()[2])

    assert compute_mean_width(10) == pytest.approx(10 * compute_mean_width(1), rel=0.05)


@pytest.mark.parametrize("command", [["fit", "--output", "m"], ["evaluate"]])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.append([0, -1], FRAME["price"][2:]), "in 2 of 600 rows. Omit --log-target"),
        (1 + np.arange(600) % 2, "is for regression. Omit it, or pass --task regression"),
    ],
    ids=["non-positive", "classes"],
)
def test_invalid_target_error_names_the_remedy(command, target, message):
    FRAME.assign(price=target).to_csv("past.csv", index=False)
    assert message in run_cli(*command, *OPTIONS, expect_failure=True).stderr
