"""`jaxcp monitor`, and `--time`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxcp
from jaxcp.cli.app import ALARM_EXIT_STATUS, app
from jaxcp.cli.cross_validation import split_by_time
from tests.support.regression import is_covered, make_regression_data

FAST_OPTIONS = "--trees", "30", "--method", "absolute"
UNSAFE_COLUMN = "<script>$x$"


def run_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def make_time_series(seed, start):
    X, y = make_regression_data(600, seed=seed)
    frame = pd.DataFrame(X, columns=[UNSAFE_COLUMN, "b", "c", "d"]).assign(load=y)
    return frame.assign(day=pd.date_range(start, periods=600).strftime("%d.%m.%Y"))


def write_shuffled_csv(frame, name="new.csv"):
    """Shuffle the rows, so that only the time column determines their order."""
    frame.sample(frac=1, random_state=0).to_csv(name, index=False)
    return name


TRAINING_FRAME, NEW_FRAME = make_time_series(0, "2020-01-01"), make_time_series(1, "2022-01-01")
IS_AFTER_DRIFT = NEW_FRAME.index >= 400


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    source = write_shuffled_csv(TRAINING_FRAME, directory / "past.csv")
    run_cli(
        "fit",
        source,
        "--target",
        "load",
        "--time",
        "day",
        "--output",
        directory / "m",
        *FAST_OPTIONS,
    )
    return directory / "m"


@pytest.mark.slow
def test_stationary_data_reports_coverage_and_no_alarm(model_path):
    loaded = jaxcp.load(model_path)
    assert "day" not in loaded.feature_names_in_
    coverage = is_covered(loaded.predict_interval(NEW_FRAME), NEW_FRAME["load"]).mean()
    stdout = run_cli(
        "monitor", model_path, write_shuffled_csv(NEW_FRAME), "--target", "load"
    ).stdout
    assert (
        "No alarm" in stdout and f"covered the true value in {coverage:.1%} of 600 rows" in stdout
    )
    assert "2022-01-01 to 2022-04-10" in stdout


def test_alarm_sets_exit_status_and_reports_row(model_path):
    drifted = NEW_FRAME.assign(load=NEW_FRAME["load"] + 3 * IS_AFTER_DRIFT)
    alarm_date = pd.Timestamp("2022") + pd.Timedelta(
        days=jaxcp.drift_test(jaxcp.load(model_path), drifted, drifted["load"]).alarm
    )
    drifted.loc[590:, "load"] = np.nan
    result = run_cli(
        "monitor",
        model_path,
        write_shuffled_csv(drifted),
        "--target",
        "load",
        exit_code=ALARM_EXIT_STATUS,
    )
    row_number = np.flatnonzero(pd.read_csv("new.csv")["day"] == f"{alarm_date:%d.%m.%Y}")[0] + 1
    assert f"Alarm at data row {row_number} ({alarm_date:%Y-%m-%d})" in result.stdout
    assert "10 of 600 rows have no target" in result.stderr
    assert "The coverage is no longer guaranteed" in result.stdout


def test_alarm_reports_when_coverage_is_maintained(model_path):
    biased = NEW_FRAME.assign(load=jaxcp.load(model_path).predict(NEW_FRAME) + 1)
    stdout = run_cli(
        "monitor",
        model_path,
        write_shuffled_csv(biased),
        "--target",
        "load",
        exit_code=ALARM_EXIT_STATUS,
    ).stdout
    assert "not clearly too low" in stdout


@pytest.mark.slow_except("target0")
@pytest.mark.parametrize("target", [(), ("--target", "load")])
def test_drifted_columns_are_listed_and_escaped_in_report(model_path, target):
    drifted = NEW_FRAME.assign(
        **{UNSAFE_COLUMN: NEW_FRAME[UNSAFE_COLUMN] + IS_AFTER_DRIFT},
        load=NEW_FRAME["load"] + 3 * IS_AFTER_DRIFT,
    )
    result = run_cli(
        "monitor",
        model_path,
        write_shuffled_csv(drifted),
        "--report",
        "r.html",
        *target,
        exit_code=ALARM_EXIT_STATUS,
    )
    assert f"the clearest first: {UNSAFE_COLUMN!r}." in result.stdout
    page = Path("r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page
    assert page.count("<img") == 1 + bool(target)


def test_target_and_time_use_training_formats(model_path):
    rows = NEW_FRAME[:12]  # Every date is ambiguous.
    assert (
        "No alarm"
        in run_cli("monitor", model_path, write_shuffled_csv(rows), "--target", "load").stdout
    )
    source = write_shuffled_csv(rows.assign(load=rows["load"].map("{:.1f}%".format)))
    assert (
        "'%' here" in run_cli("monitor", model_path, source, "--target", "load", exit_code=1).stderr
    )


@pytest.mark.slow
def test_monitor_supports_classifier():
    labelled = [
        frame.assign(load=np.where(frame["load"] > 2, "high", "low"))
        for frame in (TRAINING_FRAME, NEW_FRAME)
    ]
    options = "--target", "load", "--time", "day"
    run_cli("fit", write_shuffled_csv(labelled[0]), *options, "--output", "m", "--trees", 30)
    assert (
        "mean set size" in run_cli("monitor", "m", write_shuffled_csv(labelled[1]), *options).stdout
    )
    run_cli(
        "monitor",
        "m",
        write_shuffled_csv(labelled[1].assign(load="high")),
        *options,
        exit_code=ALARM_EXIT_STATUS,
    )


@pytest.mark.slow
def test_evaluate_with_time_column_tests_on_later_rows():
    source = write_shuffled_csv(
        TRAINING_FRAME.assign(load=TRAINING_FRAME["load"] + TRAINING_FRAME.index / 20)
    )
    options = source, "--target", "load", "--folds", 2, *FAST_OPTIONS
    assert "pass `--time day`" in run_cli("evaluate", *options).stderr
    result = run_cli("evaluate", *options, "--time", "day", "--report", "r.html")
    assert "miss the true value more often" in result.stderr and "jaxcp.Online" in result.stderr
    assert "of 400 rows, each predicted by a model fitted on earlier" in Path("r.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("counts", [[5] * 12, [50, 1, 1, 1], [1, 1, 1, 50], [1, 50, 1, 1, 1]])
def test_time_folds_train_only_on_earlier_times(counts):
    times = pd.Index(np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts)))
    folds = split_by_time(times, 3)
    assert all(times[fold.training].max() < times[fold.testing].min() for fold in folds)
    rows = np.concatenate([folds[0].training, *(fold.testing for fold in folds)])
    assert len(folds) == 3 and sorted(rows) == list(range(len(times)))


INVALID_TIMES = {
    "cannot be read as times": "monday",
    "has no time in column": NEW_FRAME["day"].mask(NEW_FRAME.index == 7),
    "which is not a date": NEW_FRAME["day"].mask(NEW_FRAME.index == 7, "31.02.2022"),
}


@pytest.mark.slow_except("cannot be read as times")
@pytest.mark.parametrize("message", INVALID_TIMES)
def test_invalid_time_is_rejected_and_output_is_unchanged(model_path, message):
    source = write_shuffled_csv(NEW_FRAME.assign(day=INVALID_TIMES[message]))
    Path("old").write_text("kept")
    options = source, "--target", "load", "--time", "day"
    for command in (
        ("evaluate", "--report"),
        ("fit", "--output"),
        ("monitor", model_path, "--report"),
    ):
        assert message in run_cli(*command, "old", *options, exit_code=1).stderr
    assert Path("old").read_text() == "kept"


def test_invalid_arguments_are_rejected(model_path):
    for message, arguments in {
        "was fitted on": (
            "monitor",
            model_path,
            write_shuffled_csv(TRAINING_FRAME, "past.csv"),
            "--target",
            "load",
        ),
        "no column 'lod'": (
            "monitor",
            model_path,
            write_shuffled_csv(NEW_FRAME),
            "--target",
            "lod",
        ),
        "predicts from 'b'": ("monitor", model_path, "new.csv", "--target", "b"),
        "also an input": ("monitor", model_path, "new.csv", "--report", "new.csv"),
        "1 distinct time": (
            "evaluate",
            write_shuffled_csv(NEW_FRAME.assign(day=1), "one.csv"),
            "--target",
            "load",
            "--time",
            "day",
        ),
    }.items():
        assert message in run_cli(*arguments, exit_code=1).stderr
