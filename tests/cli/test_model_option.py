"""`--model`: training a booster on the command line, and loading a booster's native file."""

import pickle

import catboost
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from jaxcp.cli.app import app
from tests.support.boosters import make_catboost, make_lightgbm, make_shop_frame, make_xgboost

FRAME, TARGET = make_shop_frame(600)


def run_cli(command_line):
    result = CliRunner().invoke(app, command_line.split())
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture(autouse=True)
def write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = FRAME.assign(sales=TARGET, busy=np.where(TARGET > 3, "yes", "no"))
    table[200:400].iloc[:, ::-1].to_csv("holdout.csv", index=False)
    table[400:].to_csv("new.csv", index=False)


def fit_and_predict(options):
    exit_code, output = run_cli(f"fit holdout.csv --output m.jaxcp {options}")
    assert exit_code == 0, output
    assert run_cli("predict m.jaxcp new.csv --output o.csv")[0] == 0
    return pd.read_csv("o.csv")


@pytest.mark.slow
def test_boosting_achieves_coverage_without_holdout():
    predictions = fit_and_predict(
        "--target sales --drop busy --model boosting --trees 20 --method absolute"
    )
    assert (
        0.84
        < ((predictions.lower <= TARGET[400:]) & (TARGET[400:] <= predictions.upper)).mean()
        < 0.98
    )
    assert np.median(predictions.upper - predictions.lower) < TARGET.std() * 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [(make_xgboost(enable_categorical=True), "booster.json"), (make_lightgbm(), "booster.txt")],
    ids=type,
)
def test_native_booster_file_preserves_predictions(model, name):
    features = FRAME[:200].drop(columns="size")
    getattr(model.fit(features, TARGET[:200]), "booster_", model).save_model(name)
    predictions = fit_and_predict(f"--target sales --model {name} --method absolute")
    np.testing.assert_allclose(
        predictions.prediction, model.predict(FRAME[400:][features.columns]), atol=1e-4
    )
    assert run_cli(f"fit holdout.csv --target sales --model {name} --output {name}")[0] == 1


def test_classifier_file_determines_task_and_labels():
    features = FRAME[["floor area"]]
    model = make_catboost(catboost.CatBoostClassifier).fit(
        features[:200], np.where(TARGET[:200] > 3, "yes", "no")
    )
    model.save_model("booster.cbm")
    assert (
        fit_and_predict("--target busy --model booster.cbm").prediction
        == model.predict(features[400:])
    ).all()


def test_invalid_model_file_error_states_cause(tmp_path):
    rows = pd.DataFrame({"height": TARGET})
    make_lightgbm().fit(rows, TARGET).booster_.save_model("other.txt")
    make_xgboost(objective="binary:hinge").fit(rows, TARGET > 3).save_model("hinge.json")
    (tmp_path / "truncated.txt").write_text((tmp_path / "other.txt").read_text()[:900])
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(make_lightgbm()))
    for model, message in {
        "other.txt": "lacks the columns ['height']",
        "hinge.json": "objective 'binary:hinge'",
        "truncated.txt": "damaged LightGBM model file",
        "model.pkl": "is a pickle",
        "boost": "Pass forest, boosting, or the file",
        "other.txt --calibration oob": "already trained",
    }.items():
        exit_code, output = run_cli(
            f"fit holdout.csv --target sales --output m.jaxcp --model {model}"
        )
        assert exit_code == 1
        assert message in output
    assert not (tmp_path / "m.jaxcp").exists()
