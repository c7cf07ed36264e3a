"""A new table is read with the number formats, date orders and units of the training table."""

import types

import pandas as pd
import pytest

from jaxcp.batch import TextFormat
from jaxcp.data.columns import Columns
from jaxcp.storage.specs import LabelSpec, MapOf
from jaxcp.tables.new_table import infer_new_table_format, open_new_table
from jaxcp.tables.table_options import ColumnFormat, TableOptions
from jaxcp.tables.training_table import ColumnRoles, TrainingTable

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


@pytest.fixture
def read_new_value(tmp_path):
    def read_value(training_text, new_text, **fit_options):
        """Return the first value of column x in the new table. " / " separates lines."""
        for name, text in (("past.csv", training_text), ("new.csv", new_text)):
            (tmp_path / name).write_text(text.replace(" / ", "\n"), "utf-8")
        training = TrainingTable.from_file(
            tmp_path / "past.csv", ColumnRoles("y"), TextFormat(**fit_options), "regression"
        )
        spec = MapOf(LabelSpec())
        model = types.SimpleNamespace(
            input_encoder_=types.SimpleNamespace(columns=Columns.from_table(training.X)),
            table_options_=spec.read(spec.write(training.table_options.to_dict()), "", {}),
        )
        columns = {column.name: column for column in model.input_encoder_.columns.named_columns}
        table = open_new_table(model, tmp_path / "new.csv", TextFormat())
        rows = table.read_rows(list(columns))
        table_format = infer_new_table_format(model, table, columns, TextFormat(), [rows])
        return table_format.create_chunk(rows, "x", table.path).parse_values(columns["x"].kind)[0]

    return read_value


def create_date(text):
    return pd.Timestamp(text, tz="UTC")


@pytest.mark.parametrize(
    ("training_text", "new_text", "expected"),
    [
        ("x|y / 12.500|1,5", "x|y / 88.500|", 88_500),
        ("x;y / 12,25;1", "x;y / 88,500;", 88.5),
        ('x,y / "1,234.5",1', 'x,y / "88,500",', 88_500),
        ("x|y / 12.500|1,5", "x|y / 88.5|", 88.5),
        ("x;y / 12,25;1", "x,y / 88.500,", 88.5),
        ("x|z|y / 12.500|1,5|1", "x|z / 88.500|2.5", 88.5),
        ("x|z|y / 12.500,5|1.5|1", "x|z / 88.500|2.5", 88_500),
        ("x,y / 31/01/2024,1", "x,y / 01/02/2024,", create_date("2024-02-01")),
        ("x,y / 31/01/2024,1", "x,y / 01/02/2024, / 01/13/2024,", create_date("2024-01-02")),
        ("x,y / 15%,1", "x,y / 20 %,", 20),
        ("x,y / 15%,1", "x,y / 0,", 0),
        ("x,y / $15,1", "x,y / 20,", 20),
        ("x,y / 15,1", "x,y / $20,", 20),
        ("x,y / kg,m / 15,1", "x,y / 20 kg,", 20),
    ],
)
def test_new_value_is_parsed_with_training_format(
    read_new_value, training_text, new_text, expected
):
    assert read_new_value(training_text, new_text) == expected


@pytest.mark.parametrize(
    ("training_text", "new_text", "message"),
    [
        ("x|y / 12,25|1", "x|y / 88.500|", "--decimal"),
        ("x;y / 12.500;1,5", "x,y / 88.500,", "--decimal"),
        ("x,y / 1234.5,1", "x;y / 1.234;", "--decimal"),
        ("x,y / 31.01.2024,1", "x,y / 01/02/2024,", "--date-format"),
        ("x,y / 15%,1", "x,y / 0.15,", "no unit here, '%' in training"),
        ("x,y / 0.15,1", "x,y / 15%,", "'%' here, no unit in training"),
        ("x,y / $15,1", "x,y / €15,", "'€' here, '\\$' in training"),
        ("x,y / 0.15,1", "x,y / %,m / 15,1", "'%' here, no unit in training"),
        ("x,y / 0.5,1", "x,y / 500 g,", "'g' here, no unit in training"),
        ("x,y / kg,m / 15,1", "x,y / lb,m / 33,1", "'lb' here, 'kg' in training"),
    ],
)
def test_ambiguous_value_or_changed_unit_is_rejected(
    read_new_value, training_text, new_text, message
):
    with pytest.raises(ValueError, match=f"Data row 1 .* column 'x'.*{message}"):
        read_new_value(training_text, new_text)


@pytest.mark.parametrize(
    ("cell", "fit_options", "expected"),
    [
        ("1_234", {"thousands": "_"}, 1234),
        ("2024|02|01", {"date_format": "%Y|%d|%m"}, create_date("2024-01-02")),
        ("1/31/55", {"max_year": 2030}, create_date("1955-01-31")),
    ],
)
def test_fit_options_apply_to_new_table(read_new_value, cell, fit_options, expected):
    assert read_new_value(f"x,y / {cell},1", f"x,y / {cell},", **fit_options) == expected


def test_percentages_of_format_version_2_are_units():
    stored = {"time": None, "missing": (), "percentages": ("x",)}
    options = TableOptions.from_model(types.SimpleNamespace(table_options_=stored))
    assert options.get_column_format("x") == ColumnFormat(unit="%")
