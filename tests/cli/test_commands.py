import csv
import gzip
import html.parser
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import jaxcp
from jaxcp.cli.app import app
from jaxcp.evaluation.reports.diagnostics import Diagnostics
from jaxcp.evaluation.reports.hints import Hints, format_cli_option
from jaxcp.evaluation.reports.results import EvaluationResult
from jaxcp.evaluation.reports.sections import write_evaluation_page
from jaxcp.methods import METHODS
from jaxcp.tables import table

FAST_OPTIONS = "--trees", "25", "--method", "absolute"
CLI_HINTS = Hints(format_cli_option, requires_refit=False)


def run_cli(*arguments, expect_failure=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code != 0) == expect_failure, result.stderr
    return result


def make_sales_frame(row_count, seed):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{index:03}" for index in range(row_count)],
            "area": (1000 + 2000 * generator.random(row_count)).round(1),
            "town": generator.choice(["Århus", "Bern", "Cork"], row_count),
            "sold": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(generator.integers(300, size=row_count), "D"),
            "new": generator.random(row_count) < 0.5,
        }
    )
    signal = frame["area"] / 500 + 3 * (frame["town"] == "Bern") + frame["sold"].dt.month / 3
    frame["price"] = (signal + frame["new"] + 0.3 * generator.normal(size=row_count)).round(2)
    frame.loc[3, "area"] = np.nan
    return frame


TRAINING_FRAME, NEW_FRAME = make_sales_frame(200, 0), make_sales_frame(30, 1)
CLEAN_CSV = NEW_FRAME.to_csv(index=False)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAINING_FRAME.to_csv("past.csv", index=False)
    NEW_FRAME.to_csv("new.csv", index=False)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    TRAINING_FRAME.to_csv(directory / "past.csv", index=False)
    run_cli(
        "fit",
        directory / "past.csv",
        "--target",
        "price",
        "--drop",
        "id",
        "--output",
        directory / "m",
        *FAST_OPTIONS,
    )
    return directory / "m"


@pytest.fixture(scope="module")
def expected(model_path):
    return jaxcp.load(model_path).predict_table(NEW_FRAME)


def run_fit(source, *options, expect_failure=False):
    return run_cli(
        "fit",
        source,
        "--target",
        "price",
        "--output",
        "m",
        *FAST_OPTIONS,
        *options,
        expect_failure=expect_failure,
    )


def run_predict(model_path, contents, *options, expect_failure=False, name="in.csv"):
    with open(name, "wb") as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)
    result = run_cli(
        "predict",
        model_path,
        name,
        "--output",
        "out.parquet",
        *options,
        expect_failure=expect_failure,
    )
    assert os.path.exists("out.parquet") != expect_failure
    return result.stderr if expect_failure else pd.read_parquet("out.parquet")


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
def test_cli_matches_python_api(model_path, expected):
    python_model = jaxcp.ConformalRegressor(method="absolute", random_state=0)
    python_model.set_params(estimator__n_estimators=25)
    python_model.fit(TRAINING_FRAME.drop(columns=["id", "price"]), TRAINING_FRAME["price"])
    pd.testing.assert_frame_equal(python_model.predict_table(NEW_FRAME), expected, check_exact=True)


@pytest.mark.slow_except("csv-csv", "tsv-parquet", "parquet-tsv")
@pytest.mark.parametrize("source", ["csv", "tsv", "parquet"])
@pytest.mark.parametrize("output", ["csv", "tsv", "parquet"])
def test_every_format_preserves_row_order_and_ids(
    source, output, model_path, expected, monkeypatch
):
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 16)
    NEW_FRAME.to_csv("new.tsv", sep="\t", index=False)
    NEW_FRAME.to_parquet("new.parquet", row_group_size=7)
    result = run_cli(
        "predict", model_path, f"new.{source}", "--output", f"out.{output}", "--keep", "id"
    )
    assert result.stdout == "" and "30 rows" in result.stderr
    if output == "parquet":
        actual = pd.read_parquet("out.parquet")
    else:
        separator = "," if output == "csv" else "\t"
        actual = pd.read_csv(f"out.{output}", sep=separator, dtype={"id": str})
    pd.testing.assert_frame_equal(actual, pd.concat([NEW_FRAME["id"], expected], axis=1), rtol=1e-6)


def test_kept_cells_are_written_verbatim(model_path):
    ids = ["007", "1.50", " a ", "NA", "", '"x,y"', '"say ""hi"""', '"two\nlines"', "=1"]
    run_predict(
        model_path, "id,area,town,sold,new\n" + "".join(f"{cell},1,Bern,,1\n" for cell in ids)
    )
    run_cli("predict", model_path, "in.csv", "--output", "out.csv", "--keep", "id")
    with open("out.csv", newline="") as file:
        assert re.sub(r"(,[^,\n]+){3}\n", "|", file.read()).split("|") == [
            "id",
            *ids[:-1],
            "'=1",
            "",
        ]


def insert_lines(text, index, *inserted):
    parts = text.splitlines()
    return "\n".join([*parts[:index], *inserted, *parts[index:]]) + "\n"


EQUIVALENT_FILES = {
    "semicolons": NEW_FRAME.to_csv(index=False, sep=";"),
    "bom and crlf": "\ufeff" + NEW_FRAME.iloc[:, 1:].to_csv(index=False, lineterminator="\r\n"),
    "empty rows": "\n" + insert_lines(CLEAN_CSV, 4, "", "  ") + ",,,,,\n",
    "title": insert_lines(CLEAN_CSV, 0, "Sales, 2024", ""),
    "decimal commas": NEW_FRAME.to_csv(index=False, sep=";", decimal=","),
    "grouped digits": NEW_FRAME.assign(area=NEW_FRAME["area"].map("{:,}".format)).to_csv(
        index=False
    ),
    "day first": NEW_FRAME.to_csv(index=False, date_format="%d/%m/%Y"),
    "serial dates": NEW_FRAME.assign(
        sold=NEW_FRAME["sold"].sub(pd.Timestamp("1899-12-30")).dt.days
    ).to_csv(),
    "totals": CLEAN_CSV + f"Total,{NEW_FRAME['area'].sum():.1f},,,,\n",
    "NA": NEW_FRAME.to_csv(index=False, na_rep="NA"),
    "question mark": NEW_FRAME.to_csv(index=False, na_rep=" ? "),
    "other order and an index": NEW_FRAME.iloc[:, ::-1].to_csv(),
    "spaces and capitals": NEW_FRAME.rename(columns=str.upper)
    .to_csv(index=False)
    .replace(",", ", "),
    "decomposed accents": CLEAN_CSV.replace("Å", "A\u030a"),
    "comment-like ids": CLEAN_CSV.replace("\n004", "\n#4")
    .replace("\n005", "\n'5")
    .replace("\n007", "\n7'"),
}
AMBIGUOUS_FILES = {
    "long title": (insert_lines(CLEAN_CSV, 0, *["Notes"] * 60), "--skip", 60),
    "dash": (NEW_FRAME.to_csv(index=False, na_rep="-"), "--missing", "-"),
    "latin-1": (CLEAN_CSV.encode("latin-1"), "--encoding", "latin-1"),
    "utf-16": (CLEAN_CSV.encode("utf-16"), "--encoding", "utf-16"),
    "colons": (NEW_FRAME.to_csv(index=False, sep=":"), "--delimiter", ":"),
}


@pytest.mark.slow_except("semicolons", "totals", "serial dates", "other order and an index")
@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_identical_predictions(name, model_path, expected):
    pd.testing.assert_frame_equal(
        run_predict(model_path, EQUIVALENT_FILES[name]), expected, check_exact=True
    )


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_ambiguous_file_error_names_required_option(name, model_path, expected):
    contents, option, value = AMBIGUOUS_FILES[name]
    assert option in run_predict(model_path, contents, expect_failure=True)
    assert option in run_fit("in.csv", expect_failure=True).stderr
    pd.testing.assert_frame_equal(
        run_predict(model_path, contents, option, value), expected, check_exact=True
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (insert_lines(CLEAN_CSV, 5, "1,2"), "Line 6 of"),
        (insert_lines(CLEAN_CSV, 5, "1,2").replace(",", ";"), "Line 6 of"),
        (insert_lines(CLEAN_CSV, 5, "1,2,Bern,2024-01-01,True,3,4"), "Line 6 of"),
        (insert_lines(CLEAN_CSV, 5, '1,2,Bern,2024-01-01,True,"3'), "Line 6 of"),
        (insert_lines(CLEAN_CSV, 20, "1,big,Bern,2024-01-01,True,3"), "row 20 of"),
        (insert_lines(CLEAN_CSV, 20, "1,inf,Bern,2024-01-01,True,3"), "not a finite number"),
        (insert_lines(CLEAN_CSV, 20, "1,2,Bern,today,True,3"), "'today' in column 'sold'"),
        (CLEAN_CSV.replace("area", "areas"), "Is it 'areas'?"),
        (CLEAN_CSV.replace("price", "area"), "several columns named 'area'"),
        ("", "is empty"),
    ],
    ids=itertools.count(),
)
def test_malformed_file_error_reports_location(contents, message, model_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 16)
    assert message in run_predict(model_path, contents, expect_failure=True)
    assert sorted(os.listdir()) == ["in.csv", "new.csv", "past.csv"]


def test_short_row_late_in_file_reports_line_number(model_path):
    contents = CLEAN_CSV + CLEAN_CSV.partition("\n")[2] * 1000 + "1,2\n"
    assert "Line 30032 of" in run_predict(model_path, contents, expect_failure=True)


@pytest.mark.slow
def test_column_kind_from_fit_applies_at_prediction(monkeypatch):
    codes = {"Århus": "007", "Bern": "7", "Cork": "NA"}
    TRAINING_FRAME.replace(codes).to_csv("past.csv", index=False)
    assert (
        "text columns: 'town'" in run_fit("past.csv", "--text", "town", "--missing", "-999").stderr
    )
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 1)
    rows = NEW_FRAME.replace(codes)
    actual = run_predict("m", rows.fillna({"area": -999}).to_csv(index=False))
    expected = jaxcp.load("m").predict_table(rows.astype({"id": float}))
    pd.testing.assert_frame_equal(actual, expected)


def test_unseen_label_is_treated_as_missing_and_warns_once(model_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 16)
    NEW_FRAME.assign(town="Dijon").to_csv("new.csv", index=False)
    result = run_cli("predict", model_path, "new.csv", "--output", "out.parquet")
    assert result.stderr.count("'town' has values that training did not") == 1
    expected = jaxcp.load(model_path).predict_table(NEW_FRAME.assign(town=None))
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


def test_predict_reads_gzip_file(model_path, expected):
    actual = run_predict(model_path, gzip.compress(CLEAN_CSV.encode()), name="in.csv.gz")
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_header_only_file_gives_empty_output_and_fails_fit(model_path):
    assert list(run_predict(model_path, CLEAN_CSV.partition("\n")[0])) == [
        "prediction",
        "lower",
        "upper",
    ]
    assert "no rows" in run_fit("in.csv", expect_failure=True).stderr


def test_fit_reports_dropped_rows_and_columns():
    TRAINING_FRAME.assign(
        price=TRAINING_FRAME["price"].mask(TRAINING_FRAME.index < 3), notes=None
    ).to_csv("past.csv")
    stderr = run_fit("past.csv").stderr
    assert all(
        part in stderr for part in ("3 of 200 rows", "'notes'", "without a name", "197 rows")
    )
    assert list(jaxcp.load("m").feature_names_in_) == ["id", "area", "town", "sold", "new"]


def test_all_missing_row_gets_finite_outputs(model_path, expected):
    actual = run_predict(model_path, insert_lines(CLEAN_CSV, 4, ",,,,,"))
    pd.testing.assert_frame_equal(actual.drop(index=3).reset_index(drop=True), expected)
    assert np.isfinite(actual.loc[3]).all()


@pytest.mark.slow
def test_weight_group_and_category_options_are_passed_to_model():
    TRAINING_FRAME.assign(
        w=(TRAINING_FRAME.index >= 10) * 1, site=TRAINING_FRAME.index // 2
    ).to_parquet("past.parquet")
    run_fit(
        "past.parquet", "--drop", "id", "--weight", "w", "--group", "site", "--category", "town"
    )
    loaded = jaxcp.load("m")
    bootstrap_counts = loaded.forest_.get_bootstrap_counts()
    assert (
        not bootstrap_counts[:, :10].any()
        and (bootstrap_counts[:, ::2] == bootstrap_counts[:, 1::2]).all()
    )
    assert list(loaded.feature_names_in_) == ["area", "town", "sold", "new"]
    pd.testing.assert_frame_equal(
        run_predict("m", CLEAN_CSV),
        loaded.predict_table(NEW_FRAME, 0.9, categories=NEW_FRAME["town"]),
    )
    pd.testing.assert_frame_equal(run_predict("m", CLEAN_CSV), loaded.predict_table(NEW_FRAME))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (["1", "2.0"], [], [1, 2]),
        (["007", "7"], [], ["007", "7"]),
        (["NA", "EU"], ["--text", "price"], ["EU", "NA"]),
        (["0.5", "1.5"], ["--task", "classification"], ["0.5", "1.5"]),
        (["0.5", "1.5"], [], None),
        (["1", "2"], ["--task", "regression"], None),
    ],
)
def test_task_is_inferred_from_target_and_reported(labels, options, classes):
    TRAINING_FRAME.assign(price=np.array(labels)[TRAINING_FRAME["new"] * 1]).to_csv(
        "past.csv", index=False
    )
    stderr = run_cli(
        "fit",
        "past.csv",
        "--target",
        "price",
        "--output",
        "m",
        "--trees",
        25,
        *options,
        *([] if classes else ["--method", "absolute"]),
    ).stderr
    assert f"Task: {'classification' if classes else 'regression'}" in stderr
    assert getattr(jaxcp.load("m"), "classes_", np.array(None)).tolist() == classes


UNSAFE_LABELS = {
    "Århus": '=HYPERLINK("x")',
    "Bern": "<script>alert(1)</script>",
    "Cork": r"$\bad{$",
}
UNSAFE_COLUMN = "<img src=x>'\"); DROP TABLE t; --"


def test_labels_and_column_names_are_escaped():
    source = "it's [1]*.csv"
    TRAINING_FRAME.replace(UNSAFE_LABELS).rename(columns={"town": UNSAFE_COLUMN}).to_csv(
        source, index=False
    )
    TRAINING_FRAME[:5].to_csv("it's 1.csv")
    run_cli("fit", source, "--target", UNSAFE_COLUMN, "--output", "m", "--trees", 25)
    for output in ("out.csv", "out.parquet"):
        run_cli(
            "predict",
            "m",
            source,
            "--output",
            output,
            "--keep",
            UNSAFE_COLUMN,
            "--confidence",
            0.99,
        )
    with open("out.csv", newline="", encoding="utf-8") as file:
        written = pd.DataFrame(csv.DictReader(file))
    parquet_columns = pq.read_table("out.parquet").to_pydict()
    assert parquet_columns[UNSAFE_COLUMN] == TRAINING_FRAME["town"].replace(UNSAFE_LABELS).tolist()
    for name in (UNSAFE_COLUMN, "prediction"):
        assert written[name].tolist() == [
            label.replace("=H", "'=H") for label in parquet_columns[name]
        ]
    assert set(parquet_columns["prediction"]) == set(UNSAFE_LABELS.values())
    loaded = jaxcp.load("m")
    sets = loaded.predict_set(TRAINING_FRAME.astype({"id": float}), 0.99)
    assert (
        written["set"].map(json.loads).tolist()
        == parquet_columns["set"]
        == [list(loaded.classes_[mask]) for mask in sets]
    )


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--target", UNSAFE_COLUMN],
        ["--target", "price", "--category", UNSAFE_COLUMN, *FAST_OPTIONS],
    ],
)
def test_evaluate_prints_coverage_and_writes_escaped_report(options):
    TRAINING_FRAME.replace(UNSAFE_LABELS).rename(columns={"town": UNSAFE_COLUMN}).to_csv(
        "past.csv", index=False
    )
    result = run_cli(
        "evaluate",
        "past.csv",
        "--folds",
        2,
        "--trees",
        25,
        "--confidence",
        0.7,
        "--report",
        "r.html",
        *options,
    )
    coverage = dict(line.split()[:2] for line in result.stdout.splitlines() if line)
    assert 58 < float(coverage["70%"].rstrip("%")) < 85
    page = ParsedPage("r.html")
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 2 and all(source.startswith("data:image/png") for source in sources)
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert coverage["70%"] in page.texts
    assert any(f"is {label}" in " ".join(page.texts) for label in UNSAFE_LABELS.values())


def test_limits_bins_and_calibration_options_apply_to_model_and_output():
    low, high = TRAINING_FRAME["price"].min(), TRAINING_FRAME["price"].max()
    run_fit(
        "past.csv", "--drop", "id", "--limits", low, high, "--bins", 2, "--calibration", "split"
    )
    loaded = jaxcp.load("m")
    assert (tuple(loaded.limits), loaded.bins, loaded.calibration) == ((low, high), 2, "split")
    run_cli("predict", "m", "new.csv", "--output", "out.csv", "--confidence", 0.99)
    written = pd.read_csv("out.csv")
    assert (written["lower"] == low).all() and (written["upper"] == high).all()


@pytest.mark.slow
def test_fit_reports_percentages_and_possible_serial_dates():
    days = TRAINING_FRAME["sold"].sub(pd.Timestamp("1899-12-30")).dt.days
    rows = TRAINING_FRAME.assign(
        sold=days, area=TRAINING_FRAME["area"].map("{}%".format, na_action="ignore")
    )
    rows.to_csv("past.csv", index=False)
    stderr = run_fit("past.csv", "--drop", "id").stderr
    assert "as 27.9: 'area'" in stderr and "pass --date: 'sold'" in stderr
    assert "percent" not in run_cli("predict", "m", "past.csv", "--output", "out.csv").stderr
    assert "pass --date to fit" in run_predict(
        "m", rows.assign(sold="2024-01-31").to_csv(), expect_failure=True
    )
    assert "no unit here, '%' in training" in run_predict("m", CLEAN_CSV, expect_failure=True)


def test_joblib_file_error_suggests_save(model_path):
    joblib.dump(jaxcp.load(model_path), "model.joblib")
    stderr = run_predict("model.joblib", CLEAN_CSV, expect_failure=True)
    assert "joblib or pickle" in stderr and "save(" in stderr and "damaged" not in stderr


def make_heteroscedastic_data():
    generator = np.random.default_rng(0)
    region = generator.choice(["big city", "isle"], 600, p=[0.85, 0.15])
    noise = generator.normal(size=600) * np.where(region == "isle", 8, 1)
    return pd.DataFrame({"shop region": region, "x": generator.integers(2, size=600)}), noise


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_options_suggested_by_evaluate_resolve_diagnostics(task):
    rows, noise = make_heteroscedastic_data()
    if task == "regression":
        rows, options, expected_options = (
            rows.assign(y=np.abs(1 + noise)),
            FAST_OPTIONS,
            ["--category", "--limits"],
        )
    else:
        rows = rows[["x"]].assign(y=np.where(rows["shop region"] == "isle", "rare", "usual"))
        options, expected_options = FAST_OPTIONS[:2], ["--class-conditional"]
    rows.to_csv("past.csv", index=False)
    command = "evaluate", "past.csv", "--target", "y", "--folds", 2, *options
    stderr = run_cli(*command).stderr
    suggested_options = [shlex.split(option) for option in re.findall("`(.*?)`", stderr)]
    assert "not in every subgroup" in stderr and {option[0] for option in suggested_options} >= set(
        expected_options
    )
    extra_arguments = [
        argument
        for option in suggested_options
        if option[0] in expected_options
        for argument in option
    ]
    rerun_stderr = run_cli(*command, *extra_arguments).stderr
    assert "as often as they should" in rerun_stderr and "`" not in rerun_stderr


def test_report_lists_worst_subgroup_and_top_width_feature_first():
    rows, noise = make_heteroscedastic_data()
    half_width = 1.7 + (rows["x"].to_numpy() > 0.5)
    intervals = np.stack([-half_width, half_width], axis=1)[None]
    results = EvaluationResult(
        0.9, [0.9], rows, noise, np.arange(600), np.zeros(600), intervals, None
    )
    write_evaluation_page("r.html", Diagnostics(results, CLI_HINTS), {"target": "y"})
    texts = [text for text in ParsedPage("r.html").texts if text.strip()]
    is_isle_covered = (np.abs(noise) <= half_width)[rows["shop region"] == "isle"]
    first_row = texts[texts.index("mean width") + 1 :][:3]
    assert first_row == [
        "shop region is isle ▲",
        str(len(is_isle_covered)),
        f"{is_isle_covered.mean():.1%}",
    ]
    assert texts[texts.index("What drives the width") + 2] == "x"
    assert f"off by {np.abs(noise).mean():.4g} on average" in " ".join(texts)


def test_singleton_classes_do_not_mask_undercoverage_in_report():
    y = np.array(["usual"] * 300 + ["missed"] * 30 + [f"lone {n}" for n in range(15)])
    classes, rows = np.unique(y), pd.DataFrame({"x": np.arange(len(y)) % 2})
    sets = np.outer(y == "usual", classes == "usual")[None]
    results = EvaluationResult(
        0.9, [0.9], rows, y, np.arange(len(y)), y, sets, classes, sets[0] * 1.0
    )
    diagnostics = Diagnostics(results, CLI_HINTS)
    write_evaluation_page("r.html", diagnostics, {"target": "y"})
    texts = [text for text in ParsedPage("r.html").texts if text.strip()]
    assert texts[texts.index("mean set size") + 1] == "true class is missed ▲"
    assert "is 0.00 where it is missed, and 1.00 where it is usual" in " ".join(texts)
    assert "sets are empty" in next(diagnostics.find_problems()).message


@pytest.mark.slow
def test_fit_reports_inferred_support_and_csv_bounds_are_integers():
    small_frame = TRAINING_FRAME[
        :29
    ]  # below the minimum for fitting a distribution, so the fit is fast
    small_frame.assign(price=(5 * small_frame["price"].rank()).round().clip(upper=90)).to_csv(
        "past.csv"
    )
    command = "fit", "past.csv", "--target", "price", "--drop", "id", "--trees", 25, "--output", "m"
    stderr = run_cli(*command).stderr
    assert (
        "no interval will extend below 0 or above 90." in stderr
        and "grid of whole numbers" in stderr
    )
    run_cli("predict", "m", "new.csv", "--output", "out.csv")
    written = pd.read_csv("out.csv", dtype=str)
    assert (written["lower"] + written["upper"]).str.isdigit().all()
    assert "no interval will" not in run_cli(*command, "--limits", "-inf", "inf").stderr


def make_diagnostics(miss_count, date_columns=()):
    """Of 100 subgroups of 46 rows, one has `miss_count` misses, and each other has 4."""
    group_indices, row_indices = np.divmod(np.arange(4600), 46)
    y = 2.0 * (row_indices < np.where(group_indices == 0, miss_count, 4))
    intervals = np.tile([-1.0, 1.0], (1, len(y), 1))
    X = pd.DataFrame({"town": pd.Categorical(group_indices)})
    results = EvaluationResult(
        0.9, [0.9], X, y, np.arange(len(y)), 0 * y, intervals, None, has_limits=True
    )
    return Diagnostics(results, CLI_HINTS, date_columns)


def test_report_marks_severe_undercoverage_among_many_subgroups():
    assert not list(make_diagnostics(miss_count=8).find_problems())
    write_evaluation_page("r.html", make_diagnostics(miss_count=12), {"target": "y"})
    page = ParsedPage("r.html")
    assert ("header", {"class": "problems"}) in page.tags and "town is 0 △" in page.texts
    assert "a sample of 120 of the 4,600 rows" in " ".join(page.texts)


def test_shuffled_folds_make_no_claim_about_later_dates():
    diagnostics = make_diagnostics(miss_count=4, date_columns=["sold on"])
    assert (
        "not tested on later dates" in diagnostics.describe_outcome()
        and "hold" not in diagnostics.describe_outcome()
    )
    assert "--time 'sold on'" in next(diagnostics.find_problems()).hint


def test_coverage_weights_groups_equally():
    y, groups = np.array([0.0] * 8 + [5.0]), np.array([0] * 8 + [1])
    results = EvaluationResult(
        0.9, [0.9], pd.DataFrame(), y, groups, y, np.tile([-1.0, 1.0], (1, 9, 1)), None
    )
    assert results.summarize_levels()["coverage"][0] == results.estimate_coverage().fraction == 0.5


@pytest.mark.slow
def test_evaluate_keeps_each_group_in_one_fold():
    duplicated_rows = (
        TRAINING_FRAME[:100]
        .loc[np.arange(200) // 2]
        .assign(price=np.random.default_rng(0).normal(size=100).repeat(2))
    )
    duplicated_rows.to_csv("past.csv", index=False)

    def compute_median_width(*options):
        result = run_cli(
            "evaluate", "past.csv", "--target", "price", "--folds", 2, *FAST_OPTIONS, *options
        )
        return float(result.stdout.splitlines()[1].split()[2])

    assert compute_median_width("--group", "id") > 1.3 * compute_median_width("--drop", "id")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit past.csv --target prize --output m", "no column 'prize'"),
        ("fit past.csv --target sold --output m", "is a date"),
        ("fit past.csv --target town --task regression --output m", "--task classification"),
        ("fit past.csv --target price --method lac --output m", "'adaptive'"),
        ("fit past.csv --target price --class-conditional --output m", "is for classification"),
        ("fit past.csv --target town --limits 0 1 --output m", "is for regression"),
        ("fit past.csv --target price --limits -inf 1 --output m", "outside limits"),
        ("fit past.csv --target price --encoding ansi2 --output m", "--encoding"),
        ("fit past.csv --target price --weight price --output m", "cannot also be"),
        ("fit past.csv --target price --thousands . --decimal . --output m", "--decimal"),
        ("fit past.csv --target price --output ./past.csv", "also an input"),
        ("fit past.csv --target price --output nowhere/m", "does not exist"),
        ("fit absent.csv --target price --output m", "no file"),
        ("fit http://127.0.0.1/a.csv --target price --output m", "is a URL"),
        ("predict MODEL file:///a.parquet --output out.csv", "is a URL"),
        ("predict MODEL new.csv --output link.csv", "also an input"),
        ("fit new.csv --target price --output link.csv", "also an input"),
        ("predict MODEL new.csv --output MODEL", "also an input"),
        ("predict MODEL . --output out.csv", "inside the input"),
        ("predict MODEL new.csv --output out.xlsx", "must end in"),
        ("predict MODEL new.csv --output out.csv --confidence 90", "0.9"),
        ("predict MODEL new.csv --output out.csv --keep name", "--keep"),
        ("predict MODEL new.csv --output out.csv --category town", "without categories"),
        ("predict MODEL new.csv --output out.csv --scheduler tcp://127.0.0.1:1", "only Parquet"),
        ("predict past.csv new.csv --output out.csv", "not a jaxcp model"),
        ("evaluate new.csv --target price --folds 50", "--folds"),
        ("evaluate new.csv --target price --report new.csv", "also an input"),
    ],
)
def test_invalid_arguments_print_error_and_modify_no_files(arguments, message, model_path):
    os.symlink("new.csv", "link.csv")
    result = run_cli(
        *(model_path if argument == "MODEL" else argument for argument in arguments.split()),
        expect_failure=True,
    )
    assert message in result.stderr and result.stdout == ""
    assert sorted(os.listdir()) == ["link.csv", "new.csv", "past.csv"]
    assert pd.read_csv("new.csv").shape == NEW_FRAME.shape


def test_help_lists_every_method():
    assert all(method in run_cli("fit", "--help").stdout for method in METHODS)


@pytest.mark.slow
@pytest.mark.skipif(
    os.name != "posix" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, reason="sends SIGHUP"
)
def test_sighup_preserves_existing_output(model_path):
    pq.write_table(pa.concat_tables([pa.table(TRAINING_FRAME)] * 500), "part.parquet")
    os.mkdir("many")
    for index in range(300):
        os.link("part.parquet", f"many/{index}.parquet")
    command = [sys.executable, "-m", "jaxcp", "predict", model_path, "many", "--output", "new.csv"]
    initial_files = set(os.listdir())
    with subprocess.Popen(command) as process:
        while set(os.listdir()) == initial_files and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP
    assert set(os.listdir()) == initial_files and pd.read_csv("new.csv").shape == NEW_FRAME.shape
