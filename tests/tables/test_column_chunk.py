"""Type inference and parsing of one column of cells."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from jaxcp.batch import TextFormat
from jaxcp.tables.parsing.column_chunk import ColumnChunk


def make_chunk(*values, **text_format):
    return ColumnChunk(pa.array(values), "x", Path("t.csv"), TextFormat(**text_format))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", " +2.5e3 ", "NA", None, "007"], "number"),
        (["True", "false", "\N{MINUS SIGN}1"], "number"),
        (["2024-01-31", "2024-02-01T10:00:00+02:00", ""], "date"),
        (["a", "b", "3"], "text"),
        (["10-19", "20-29"], "text"),
        (["today", "now"], "text"),
    ],
)
def test_column_kind_is_inferred(values, kind):
    assert make_chunk(*values).infer_kind() == kind
    assert pd.notna(make_chunk(*values).parse_values(kind)[:2]).all()


@pytest.mark.parametrize(
    "values",
    [
        ["1,5", "2,5"],
        ["12,-", "13,-"],
        ["1", "2", "#DIV/0!"],
        ["01/02/2024", "03/02/2024"],
        ["5 Jan 2024", "3 März 2024"],
    ],
)
def test_malformed_numbers_and_dates_are_not_inferred_as_text(values):
    with pytest.raises(ValueError, match=r"Data row \d of t.csv"):
        make_chunk(*values).parse_values(make_chunk(*values).infer_kind())


def test_separators_are_accepted_only_in_valid_positions():
    european_format = {"decimal": ",", "thousands": "."}
    assert make_chunk(
        "1.234,5", "-1.234.567", ",5", **european_format
    ).parse_numbers().tolist() == [
        1234.5,
        -1234567,
        0.5,
    ]
    assert make_chunk("1\u202f234.5", thousands=" ").parse_numbers().tolist() == [1234.5]
    for invalid_chunk in (make_chunk("1.5", **european_format), make_chunk("1,5", thousands=",")):
        with pytest.raises(ValueError, match="not a number"):
            invalid_chunk.parse_numbers()
