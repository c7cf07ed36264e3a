import datetime
import decimal
import io
import os
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxcp
from jaxcp.batch import TextFormat, predict_file
from jaxcp.batch.scorer import round_intervals
from jaxcp.tables import table
from jaxcp.tables.parsing.column_chunk import ColumnChunk
from jaxcp.tables.readers import parquet_table
from jaxcp.tables.readers.dispatch import open_table
from jaxcp.tables.training_table import ColumnRoles, TrainingTable
from jaxcp.tables.writers import open_batch_writer
from tests.support.regression import make_forest, make_regression_data
from tests.support.storage_fixtures import ROWS, VERSION_1_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore:Column 'colour' has values")


@pytest.fixture(scope="module")
def model():
    return jaxcp.load(VERSION_1_DIRECTORY / "absolute.jaxcp")


def test_csv_output_escapes_formulas_and_keeps_numbers():
    formulas = ["=1", "+A1", "-1+1", "@x", "\t=1", " =1", "-1\n=2", "-inf", "\uff1d1"]
    literals = ["-5", "+3", "-1.5e-3", "-1.234,5", "-5%", "-$5", "-.5", "-", "a=b"]
    batch = pa.record_batch({"=name": formulas + literals, "number": [-np.inf] * 18})
    with io.BytesIO() as file, open_batch_writer(file, batch.schema, ",") as write:
        write(batch)
        written = pd.read_csv(io.BytesIO(file.getvalue()), dtype=str)
    assert written["'=name"].tolist() == [f"'{text}" for text in formulas] + literals
    assert set(written["number"]) == {"-inf"}


def test_period_column_is_read_as_start_dates():
    periods = pa.array(pd.array(["2024-01", None, "2024-02"], "period[M]"))
    column = ColumnChunk(periods, "month", Path("t.parquet"), TextFormat())
    assert column.infer_kind() == "date"
    assert column.parse_values("date").dropna().strftime("%F").tolist() == [
        "2024-01-01",
        "2024-02-01",
    ]
    assert column.parse_values("text").dropna().tolist() == ["2024-01", "2024-02"]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_python_model_reads_every_column_kind(name, model, tmp_path):
    getattr(ROWS, f"to_{name[5:]}")(tmp_path / name)
    assert predict_file(model, tmp_path / name, tmp_path / "out.parquet") == len(ROWS)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), model.predict_table(ROWS)
    )


@pytest.mark.slow
def test_pipeline_with_integer_categories(tmp_path):
    X, y = make_regression_data(200)
    frame = pd.DataFrame(
        {"x": X[:, -1], "word": np.where(X[:, 0] < 0.5, " a", "NA"), "zone": np.arange(200) % 2}
    )
    transformer = make_column_transformer((OneHotEncoder(), ["word"]), remainder="passthrough")
    model = jaxcp.ConformalRegressor(make_pipeline(transformer, make_forest()), method="absolute")
    model.fit(frame, y, categories=frame["zone"])
    frame.to_csv(tmp_path / "in.csv")
    with pytest.raises(ValueError, match="--category"):
        predict_file(model, tmp_path / "in.csv", tmp_path / "out.parquet")
    predict_file(model, tmp_path / "in.csv", tmp_path / "out.parquet", category="zone")
    expected = model.predict_table(frame, categories=frame["zone"])
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)


def test_kept_parquet_columns_preserve_their_types(model, tmp_path):
    kept_columns = {
        "huge": pa.array([2**63 - 1, None] * 3),
        "money": pa.array([decimal.Decimal("1.10")] * 6),
        "day": pa.array([datetime.date(2024, 1, 1)] * 6),
        "nested": pa.array([[1], []] * 3),
        "coded": pa.array(["007", "b"] * 3).dictionary_encode(),
    }
    pq.write_table(
        pa.table({name: pa.array(ROWS[name]) for name in ROWS} | kept_columns), tmp_path / "in.pq"
    )
    predict_file(model, tmp_path / "in.pq", tmp_path / "out.pq", keep=list(kept_columns))
    assert pq.read_table(tmp_path / "out.pq", columns=list(kept_columns)).equals(
        pq.read_table(tmp_path / "in.pq", columns=list(kept_columns))
    )
    with pytest.raises(ValueError, match="'nested' is nested"):
        predict_file(model, tmp_path / "in.pq", tmp_path / "out.csv", keep=list(kept_columns))


def test_directory_is_read_in_order_with_partition_columns(model, tmp_path):
    rows = ROWS.drop(columns="colour")
    for part_number, name in [
        (2, "colour=red/part.2"),
        (10, "colour=red/part.10"),
        (1, "colour=gr%C3%BCn/a"),
    ]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        rows.assign(part=None if part_number == 1 else str(part_number)).to_parquet(
            tmp_path / "in" / name
        )
    (tmp_path / "in" / "_SUCCESS").touch()
    predict_file(model, tmp_path / "in", tmp_path / "out.parquet", keep=["part", "colour"])
    actual = pd.read_parquet(tmp_path / "out.parquet")
    assert actual["part"][::6].fillna("").tolist() == ["", "2", "10"]
    expected = model.predict(
        pd.concat(rows.assign(colour=colour) for colour in ["grün", "red", "red"])
    )
    np.testing.assert_array_equal(actual["prediction"], expected)

    rows.drop(columns="size").to_parquet(tmp_path / "in" / "colour=red" / "z")
    with pytest.raises(ValueError, match="z lacks the column 'size'"):
        predict_file(model, tmp_path / "in", tmp_path / "other.parquet")
    assert sorted(os.listdir(tmp_path)) == ["in", "out.parquet"]


def test_memory_scales_with_batch_size_not_row_group_size(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 4096)
    noise = np.random.default_rng(0).random((2, 2**20))
    pq.write_table(pa.table(list(noise), ["a", "b"]), tmp_path / "in.parquet", use_dictionary=False)
    initial_bytes, source = (
        pa.total_allocated_bytes(),
        open_table(tmp_path / "in.parquet", TextFormat()),
    )
    allocated_bytes = [
        pa.total_allocated_bytes() - initial_bytes
        for _ in source.shards[0].read_batches(["a", "b"])
    ]
    assert len(allocated_bytes) == 256 and max(allocated_bytes) < noise.nbytes / 3


def test_shards_partition_file_and_errors_report_global_row_number(model, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_table, "SHARD_ROW_COUNT", 4)
    ROWS.assign(size=[0, 1, 2, 3, 4, np.inf]).to_parquet(tmp_path / "in.parquet", row_group_size=2)
    source = open_table(tmp_path / "in.parquet", TextFormat())
    assert [shard.row_groups for shard in source.shards] == [range(2), range(2, 3)]
    with pytest.raises(ValueError, match="Data row 6 of"):
        predict_file(model, tmp_path / "in.parquet", tmp_path / "out.csv")


def test_kept_column_with_output_column_name_is_rejected(model, tmp_path):
    ROWS.assign(lower=1).to_csv(tmp_path / "in.csv")
    with pytest.raises(ValueError, match="'lower' itself"):
        predict_file(model, tmp_path / "in.csv", tmp_path / "out.csv", keep=["lower"])


def write_parts(directory, *id_columns):
    directory.mkdir()
    for index, values in enumerate(id_columns):
        part = pa.table(ROWS[:1]).append_column("id", values)
        pq.write_table(part, directory / f"{index}.parquet")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([7]), pa.array(["007"])),
        (pa.array([True]), pa.array([2])),
        (pa.array([0.5]), pa.array([2**53 + 1])),
        (pa.array([0.5]), pa.array([decimal.Decimal("0.1")])),
        (pa.array([b"a"]), pa.array(["a"])),
        (pa.array([0], pa.timestamp("s")), pa.array([0], pa.timestamp("s", "Asia/Tokyo"))),
        (pa.array([datetime.date(2024, 1, 1)]), pa.array([datetime.datetime(2024, 1, 1, 12)])),
    ],
    ids=range(7),
)
def test_lossy_cast_of_kept_column_between_parts_is_rejected(first, second, model, tmp_path):
    write_parts(tmp_path / "in", first, second)
    with pytest.raises(ValueError, match="would change its values"):
        predict_file(model, tmp_path / "in", tmp_path / "out.parquet", keep=["id"])
    assert predict_file(model, tmp_path / "in", tmp_path / "out.parquet") == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([7], pa.int8()), pa.array([2**60])),
        (pa.array([7]), pa.array([0.5])),
        (pa.array([None], pa.float64()), pa.array(["007"])),
        (pa.array(["a"]).dictionary_encode(), pa.array(["007"], pa.large_string())),
    ],
    ids=range(4),
)
def test_kept_column_is_cast_losslessly_to_common_type(first, second, model, tmp_path):
    write_parts(tmp_path / "in", first, second)
    predict_file(model, tmp_path / "in", tmp_path / "out.parquet", keep=["id"])
    actual = pq.read_table(tmp_path / "out.parquet")["id"].to_pylist()
    assert actual == first.to_pylist() + second.to_pylist()


def test_column_missing_from_first_part_is_rejected(tmp_path):
    pq.write_table(pa.table({"b": [1.0], "y": [0.5]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"size": [1.0], "b": [2.0], "y": [1.5]}), tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"0.parquet lacks the column 'size'.*--drop"):
        TrainingTable.from_file(tmp_path, ColumnRoles("y"), TextFormat(), None)
    training_table = TrainingTable.from_file(
        tmp_path, ColumnRoles("y", drop=["size"]), TextFormat(), None
    )
    assert training_table.X["b"].tolist() == [1, 2]


def test_links_are_followed_on_input_and_rejected_as_output(model, tmp_path):
    for name in ("in", "file", "directory"):
        write_parts(tmp_path / name, pa.array([name]))
    links = {"1.parquet": "../file/0.parquet", "more": "../directory", "loop": ".", "up": ".."}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    (tmp_path / "directory" / "back").symlink_to("../in")
    os.link(tmp_path / "directory" / "0.parquet", tmp_path / "hard.parquet")

    predict_file(model, tmp_path / "in", tmp_path / "out.csv", keep=["id"])
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == ["in", "file", "directory"]
    for output in (
        "file/0.parquet",
        "directory/0.parquet",
        "directory/new.parquet",
        "hard.parquet",
    ):
        with pytest.raises(ValueError, match="input"):
            predict_file(model, tmp_path / "in", tmp_path / output)

    (tmp_path / "file" / "0.parquet").unlink()
    with pytest.raises(ValueError, match=r"1\.parquet cannot be read"):
        predict_file(model, tmp_path / "in", tmp_path / "out.csv")


def test_non_string_text_columns_match_between_frame_and_file(tmp_path):
    frame = pd.DataFrame(
        {
            "opens": [datetime.time(9), None, datetime.time(10, 30)],
            "code": [b"a", None, b"\xff"],
            "band": pd.arrays.IntervalArray.from_tuples([(0.0, 1.5), None, (1.5, 2.0)]),
        }
    )
    frame.to_parquet(tmp_path / "in.parquet")
    stored = open_table(tmp_path / "in.parquet", TextFormat()).read_rows(list(frame))
    for name, values in frame.items():
        chunk = ColumnChunk(stored[name], name, tmp_path, TextFormat())
        assert chunk.infer_kind() == "text"
        assert chunk.parse_labels().dropna().tolist() == [str(value) for value in values.dropna()]


def test_kept_uuid_and_duration_are_formatted_in_csv(model, tmp_path):
    identifier = uuid.UUID(int=2**100 + 1)
    write_parts(tmp_path / "in", pa.array([identifier.bytes], pa.uuid()))
    predict_file(model, tmp_path / "in", tmp_path / "out.csv", keep=["id", "waited"])
    written = pd.read_csv(tmp_path / "out.csv")
    assert (written["id"][0], written["waited"][0]) == (str(identifier), "0 days 01:00:00")


def test_day_month_order_is_inferred_from_last_row(model, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 2)
    rows = ROWS.assign(sold=pd.to_datetime(["2024-03-01"] * 5 + ["2024-02-13"]))
    rows.to_csv(tmp_path / "in.csv", date_format="%d/%m/%Y")
    predict_file(model, tmp_path / "in.csv", tmp_path / "out.parquet")
    actual = pd.read_parquet(tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(actual, model.predict_table(rows))


def test_entirely_missing_column_warns(model, tmp_path):
    pd.concat([ROWS] * 20).assign(size=None).to_csv(tmp_path / "in.csv")
    with pytest.warns(UserWarning, match="'size' has no value in the first"):
        predict_file(model, tmp_path / "in.csv", tmp_path / "out.csv")


def test_percent_unit_absent_from_training_is_rejected(model, tmp_path):
    ROWS.assign(size="5%").to_csv(tmp_path / "in.csv")
    with pytest.raises(ValueError, match=r"'size'.*'%' here, no unit in training"):
        predict_file(model, tmp_path / "in.csv", tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("unrounded", "expected"),
    [
        ((196954.89453124985, 150000.06, 250000.01), (196954.9, 150000.0, 250000.1)),
        ((-1.23456789, -2.00000001, -0.1), (-1.234568, -2.000001, -0.1)),
        ((1e9 + 0.123456, 1e9 - 1.23456, 1e9 + 1.23412), (1e9 + 0.123, 1e9 - 1.235, 1e9 + 1.235)),
        ((1.23456789e-9, 0.0, 3.00000001e-9), (1.234568e-9, 0.0, 3.000001e-9)),
        ((0.123456789, 0.0, 3.0), (0.1234568, 0.0, 3.0)),
        ((7.0, 7.0, 7.0), (7.0, 7.0, 7.0)),
        ((1e9 + 0.5, -np.inf, np.inf), (1e9 + 0.5, -np.inf, np.inf)),
    ],
)
def test_round_intervals_keeps_significant_digits_and_rounds_outward(unrounded, expected):
    outputs = pd.DataFrame([unrounded], columns=["prediction", "lower", "upper"])
    assert tuple(round_intervals(outputs).iloc[0]) == expected
