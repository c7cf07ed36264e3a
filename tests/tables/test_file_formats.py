"""Every file format parses to the same rows, or raises an error that names the required option."""

import datetime
import functools
import gzip
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxcp.batch import TextFormat
from jaxcp.tables import table
from jaxcp.tables.readers.dispatch import open_table
from jaxcp.tables.training_table import ColumnRoles, TrainingTable

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:In column")

generator = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "town": generator.choice(["Århus", "New York", "Cork"], 30),
        "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(generator.permutation(30) * 11, "D"),
        "weight": generator.integers(1000, 5000, 30),
        "change": generator.normal(size=30).round(2),
        "price": generator.uniform(900, 90_000, 30).round(2),
    }
)
CLEAN_CSV = SALES.to_csv(index=False)
HEADER, *LINES = CLEAN_CSV.splitlines()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "MAX_BATCH_ROW_COUNT", 8)


def write_file(contents, name="t.csv"):
    with open(name, "wb") as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)
    return name


def read_training_table(name, target="price", roles=(), **text_format):
    training_table = TrainingTable.from_file(
        name, ColumnRoles(target, **dict(roles)), TextFormat(**text_format), None
    )
    return training_table.X.assign(**{target: training_table.y})


@functools.cache
def read_clean_table():
    return read_training_table(write_file(CLEAN_CSV, "clean.csv"))


def assert_equals_clean_table(actual):
    expected = read_clean_table()
    pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_dtype=False)
    assert expected["price"].tolist() == SALES["price"].tolist()
    assert (expected["sold"].dt.tz_localize(None) == SALES["sold"]).all()


def read_cells(contents):
    source = open_table(write_file(contents), TextFormat(), ["a"])
    return source.read_rows(source.schema.names).to_pydict()


def format_csv(sep=",", **formatters):
    formatted_columns = {name: SALES[name].map(formatter) for name, formatter in formatters.items()}
    return SALES.assign(**formatted_columns).to_csv(
        index=False, sep=sep, decimal="," if sep == ";" else "."
    )


def format_csv_with_dates(date_format):
    return SALES.to_csv(index=False, date_format=date_format)


def format_european_number(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def join_lines(*lines):
    return "\n".join(lines) + "\n"


SUMS = f"{SALES['weight'].sum()},{SALES['change'].sum():.2f},{SALES['price'].sum():.2f}"
UNAMBIGUOUS_FILES = {
    "title": "Sales, by town\nExported in March\n\n" + CLEAN_CSV,
    "padded title that names the target": "price,,,,\n,,,,\n" + CLEAN_CSV,
    "sep line": "sep=:\n" + SALES.to_csv(index=False, sep=":"),
    "decimal commas": format_csv(";"),
    "points that other columns show to be thousands": format_csv(
        ";", weight=format_european_number
    ),
    "euros": format_csv(";", price=lambda price: f"{format_european_number(price)}\u00a0€"),
    "commas that other columns show to be thousands": format_csv(weight="{:,}".format),
    "dollars": format_csv(price="${:,.2f}".format),
    "francs": format_csv(price=lambda price: f"CHF {price:,}".replace(",", "'")),
    "percent": format_csv(change="{}%".format),
    "a unit": format_csv(weight="{} kg".format),
    "brackets": format_csv(change=lambda x: f"(${-x})" if x < 0 else f"${x}"),
    "trailing minus": format_csv(change=lambda x: f"{-x}-" if x < 0 else x),
    "short month first": format_csv(sold=lambda day: f"{day.month}/{day.day}/{day:%y}"),
    "dotted": format_csv_with_dates("%d.%m.%Y"),
    "month names": format_csv_with_dates("%d %b %Y").replace("Sep", "Sept"),
    "short month names": format_csv_with_dates("%d-%b-%y"),
    "weekdays": format_csv_with_dates("%A, %B %d, %Y"),
    "twelve hours": format_csv_with_dates("%m/%d/%Y %I:%M %p"),
    "year first": format_csv_with_dates("%Y/%m/%d"),
    "mixed line ends": CLEAN_CSV.replace("\n", "\r\n", 3)
    .replace("\n", "\r", 1)
    .replace("\r\r", "\r"),
    "lines of spaces": join_lines("  ", HEADER, *LINES[:9], " \t ", *LINES[9:], " "),
    "row numbers of R": join_lines(HEADER, *(f'"{n}",{line}' for n, line in enumerate(LINES, 1))),
    "a delimiter after each row": join_lines(HEADER, *(f"{line}," for line in LINES)),
    "a delimiter after the header": join_lines(f"{HEADER},", *LINES),
    "spaces before quotes": SALES.to_csv(index=False, quoting=1).replace('","', '", "'),
    "named totals": CLEAN_CSV + f"Total,,{SUMS}\n,,,,\n",
    "totals named among dates": CLEAN_CSV + f",Grand total,{SUMS}\n",
    "unnamed totals": CLEAN_CSV + f",,{SUMS}\n",
    "totals first": join_lines(HEADER, f"Total,,{SUMS}", *LINES),
    "unnamed totals first": join_lines(HEADER, f"All,,{SUMS}", *LINES),
    "totals above a footer": CLEAN_CSV + f",,,,\nTotal,,{SUMS}\nAverage,,3,0,9\nSource: x,,,,\n",
    "unnamed totals above a footer": CLEAN_CSV + f",,{SUMS}\nSource: x,,,,\n",
    "subtotals": join_lines(
        HEADER,
        *LINES[:12],
        f"North total,,,,{SALES['price'][:12].sum():.0f}",
        *LINES[12:],
        f"South total,,,,{SALES['price'][12:].sum():.0f}",
        f"Grand total,,{SUMS}",
    ),
    "row of units": join_lines(HEADER, "-,,[kg],%,EUR", *LINES),
    "zone name": format_csv_with_dates("%Y-%m-%d %H:%M:%S UTC"),
    "zone name and offset": format_csv_with_dates("%d %b %Y 02:00 GMT+0200"),
    "ISO dates of JSON": format_csv_with_dates("%Y-%m-%dT%H:%M:%S.000Z"),
    "letter case": CLEAN_CSV.replace("Cork", "CORK ", 2).replace("New York", "new\u00a0york", 1),
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_FILES)
def test_unambiguous_file_needs_no_option(name):
    assert_equals_clean_table(read_training_table(write_file(UNAMBIGUOUS_FILES[name])))


@pytest.mark.slow_except("0", "3")
@pytest.mark.parametrize(
    ("name", "contents", "encoding"),
    [
        ("t.tsv.gz", gzip.compress(format_csv("\t").encode()), "utf-8"),
        ("T.CSV.GZ", gzip.compress(CLEAN_CSV.encode()), "utf-8"),
        ("t.csv", ("\ufeff" + CLEAN_CSV).encode("utf-16-be"), "utf-16"),
        ("t.csv", UNAMBIGUOUS_FILES["euros"].encode("cp1252"), "cp1252"),
        ("t.csv", UNAMBIGUOUS_FILES["euros"].encode("cp1252"), "latin-1"),
    ],
    ids=range(5),
)
def test_compressed_and_encoded_files_are_read(name, contents, encoding):
    assert_equals_clean_table(read_training_table(write_file(contents, name), encoding=encoding))


GZIP_CONTENTS = gzip.compress((CLEAN_CSV + join_lines(*LINES) * 20).encode())


@pytest.mark.parametrize(
    "contents",
    [
        GZIP_CONTENTS[:-1],
        GZIP_CONTENTS[: len(GZIP_CONTENTS) // 2],
        GZIP_CONTENTS[:-8] + b"0000" + GZIP_CONTENTS[-4:],
    ],
    ids=["last byte lost", "half lost", "wrong checksum"],
)
def test_corrupt_gzip_file_is_rejected(contents):
    with pytest.raises(ValueError, match="is damaged"):
        read_training_table(write_file(contents, "t.csv.gz"))


def test_column_names_may_contain_another_delimiter():
    actual = read_training_table(write_file("size, m;cost, EUR\n1,5;2,5\n3,5;4,25\n"), "cost, EUR")
    assert actual.to_dict("list") == {"size, m": [1.5, 3.5], "cost, EUR": [2.5, 4.25]}


@pytest.mark.parametrize(
    ("cells", "expected_by_option"),
    [
        (["1,234", "5"], {",": 1.234, ".": 1234}),
        (["1.234", "5"], {",": 1234, ".": 1.234}),
        (
            ["1/2/2024 9:30", "3/3/2024"],
            {"%d/%m/%Y": "2024-02-01 09:30", "%m/%d/%Y": "2024-01-02 09:30"},
        ),
        (["23-01-31", "24-02-03"], {"%d/%m/%Y": "2031-01-23", "%y-%m-%d": "2023-01-31"}),
    ],
)
def test_each_suggested_option_resolves_ambiguous_column(cells, expected_by_option):
    write_file(join_lines("x;price", *(f"{cell};1" for cell in cells)))
    with pytest.raises(ValueError, match=r"Data row 1 .* more than one way") as raised:
        read_training_table("t.csv")
    suggestions = re.findall(r"`--(\S+) (\S+)`", str(raised.value))
    assert {value for _, value in suggestions} == set(expected_by_option)
    for option, value in suggestions:
        expected = (
            expected_by_option[value]
            if option == "decimal"
            else pd.Timestamp(expected_by_option[value], tz="UTC")
        )
        assert read_training_table("t.csv", **{option.replace("-", "_"): value})["x"][0] == expected


def test_point_is_decimal_separator_in_comma_delimited_file():
    assert read_training_table(write_file("x,price\n1.234,1\n2.345,2\n"))["x"].tolist() == [
        1.234,
        2.345,
    ]


@pytest.mark.parametrize(
    "cells",
    [["$1", "€2"], ["50%", "0.5"], ["1 kg", "500 g"], ["1.5", "2,5"], ["13/1/2024", "1/13/2024"]],
)
def test_column_with_mixed_formats_is_rejected(cells):
    with pytest.raises(ValueError, match=r"Data row \d .* in column 'x'"):
        read_training_table(write_file(join_lines("x\tprice", *(f"{cell}\t1" for cell in cells))))


def test_serial_numbers_are_parsed_in_declared_date_column():
    write_file(format_csv(sold=lambda day: (day - pd.Timestamp("1899-12-30")).days))
    assert_equals_clean_table(read_training_table("t.csv", roles={"date": ["sold"]}))


def test_naive_date_is_utc_regardless_of_previous_rows():
    actual = read_training_table(
        write_file("x,price\n2024-01-01 12:00+02:00,1\n2024-01-01 12:00,2\n2024-01-01,3\n")
    )
    assert actual["x"].dt.hour.tolist() == [10, 12, 0]


def test_case_variants_are_merged_with_warning_unless_column_is_declared_text():
    write_file("gene,price\nAa,yes\naa,no\naa,Yes\nAA,yes\n")
    with pytest.warns(UserWarning) as warning_records:
        merged = read_training_table("t.csv")
    assert merged.to_dict("list") == {
        "gene": ["aa"] * 4,
        "price": ["yes", "no", "yes", "yes"],
    }
    assert re.search("'gene', 2 label.*'Aa' as 'aa'.*--text", str(warning_records[0].message))
    assert read_training_table("t.csv", roles={"text": ["gene"]})["gene"].tolist() == [
        "Aa",
        "aa",
        "aa",
        "AA",
    ]


@pytest.mark.parametrize(
    "last_row",
    ["Total,40", ",3", "shell,31.5"],
    ids=["a firm named Total", "a sum by chance", "a large value"],
)
def test_last_row_resembling_totals_is_kept(last_row):
    rows = [f"firm,{amount}" for amount in [3, -3] * 8 + [3]]
    assert len(read_cells(join_lines("a,b", *rows, last_row))["a"]) == 18


def test_label_equal_to_column_name_is_not_detected_as_header():
    actual = read_training_table(
        write_file(",text,spam\nm1,hello,ham\nm2,buy,spam\nm3,hi,ham\n"), "spam"
    )
    assert actual["spam"].tolist() == ["ham", "spam", "ham"]


@pytest.mark.parametrize(
    ("contents", "labels", "row_count"),
    [
        ("a,b\nWinter,10\nSpring,20\nSummer,30\n", {}, 3),
        ("a,b\nBP,10\nShell,20\nTotal Energies,30\n", {}, 3),
        ("a,b\nBP,10\nShell,20\nTotal,30\n", {"A": ["total"]}, 3),
        ("a,b\n" + "x,1\n" * 20 + "y,20\n", {}, 21),
        ("a,b\nK,Q\n2,3\n", {"a": []}, 2),
        ("a,b\nBP,10\nShell,20\nTotal,30\nEni,5\n", {}, 3),
        ("a,b\n" + "x,1\n" * 7 + "Total,7\nSource: x,\n", {}, 7),
    ],
    ids=range(7),
)
def test_prediction_keeps_every_data_row(contents, labels, row_count):
    source = open_table(write_file(contents), TextFormat(), ["a"], labels)
    assert sum(map(len, source.scan_batches(["a"]))) == row_count


def test_two_digit_year_in_either_century_requires_max_year():
    write_file("born,price\n1/31/05,1\n1/31/55,2\n2055-01-31,3\n")
    with pytest.raises(ValueError, match=r"Data row 2 .* '1/31/55' in column 'born'.*--max-year"):
        read_training_table("t.csv")
    assert read_training_table("t.csv", max_year=2030)["born"].dt.year.tolist() == [
        2005,
        1955,
        2055,
    ]
    assert read_training_table("t.csv", max_year=2080)["born"].dt.year.tolist() == [
        2005,
        2055,
        2055,
    ]


def test_ambiguous_zone_name_is_rejected():
    with pytest.raises(ValueError, match=r"CST' in column 'sold'"):
        read_training_table(write_file(format_csv_with_dates("%Y-%m-%d %H:%M CST")))


def test_only_trailing_empty_rows_are_dropped():
    actual = read_cells("a,b\n,\n1,2\n" + ",\n" * 20 + "\n3,4\n" + ",\n" * 20 + " , \n,,,\n")
    assert actual["a"] == [None, "1", *[None] * 20, "3"]
    assert read_cells("a\n1\n\n3\n\n") == {"a": ["1", None, "3"]}
    assert read_cells('a\n1\n""\n \n') == {"a": ["1", ""]}


def test_multiline_value_may_span_batch_boundary():
    actual = read_cells("a,b\n" + "1,2\n" * 7 + '3,"x\r\ny,z"\n' + '4,5" disk\n')
    assert actual["b"] == ["2"] * 7 + ["x\r\ny,z", '5" disk']


@pytest.mark.parametrize("following_lines", ["", "3,4\n", '3,"4"\n5,6\n'])
def test_unclosed_quote_is_rejected(following_lines):
    with pytest.raises(ValueError, match=r"Line 12 of .* never closed"):
        read_cells("a,b\n" + "0,0\n" * 10 + '1,"2\n' + following_lines)


def write_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


SHEET_ROWS = [list(SALES), *SALES.to_numpy().tolist()]


def test_workbook_with_notes_title_margin_and_totals_is_read():
    totals = ["Total", None, None, None, SALES["price"].sum()]
    shifted = [[None, *row] for row in [["Sales"], [], *SHEET_ROWS, totals]]
    assert_equals_clean_table(
        read_training_table(write_workbook(notes=[["Read me"]], sales=shifted))
    )


def test_workbook_with_two_matching_sheets_requires_sheet_option():
    write_workbook(old=SHEET_ROWS[:5], new=SHEET_ROWS)
    with pytest.raises(ValueError, match=r"'old', 'new'.*--sheet"):
        read_training_table("t.xlsx")
    assert_equals_clean_table(read_training_table("t.xlsx", sheet="new"))


def test_workbook_cells_of_mixed_types_are_preserved():
    noon = datetime.datetime(2024, 1, 2, 12)
    rows = [["at", "rooms", "price"], [noon.date(), 1, "$2.5"], [noon, "3+", 1.5]]
    actual = read_training_table(write_workbook(sales=rows), roles={"text": ["rooms"]})
    assert actual["at"].dt.hour.tolist() == [0, 12]
    assert (actual["rooms"].tolist(), actual["price"].tolist()) == (["1", "3+"], [2.5, 1.5])


def test_merged_cells_apply_to_their_whole_range():
    book = openpyxl.Workbook()
    rows = [["Sales"], ["town", "size", None, "price"], [None, "width", "depth"]]
    for row in [*rows, ["Cork", 1, None, 1.5], [None, 2, 3, 2.5], ["Bern", 4, 5, 3.5]]:
        book.active.append(row)
    for cell_range in ("A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A5", "B4:C4"):
        book.active.merge_cells(cell_range)
    book.save("t.xlsx")
    assert read_training_table("t.xlsx").to_dict("list") == {
        "town": ["Cork", "Cork", "Bern"],
        "width": [1, 2, 4],
        "depth": [1, 3, 5],
        "price": [1.5, 2.5, 3.5],
    }


def replace_in_sheet(pattern, replacement):
    with zipfile.ZipFile("t.xlsx") as source, zipfile.ZipFile("edited.xlsx", "w") as output:
        for name in source.namelist():
            output.writestr(name, re.sub(pattern, replacement, source.read(name)))
    return "edited.xlsx"


def test_formula_without_cached_value_is_rejected_if_its_column_is_used():
    write_workbook(notes=[["=1"]], sales=[["a", "b", "price"], [1, 2, 1.5], [2, "=A3*2", 2.5]])
    for name in ("t.xlsx", replace_in_sheet(rb"<v ?/>|<v></v>", b"<v>0</v>")):
        with pytest.raises(ValueError, match=r"Row 3 .* formula without a computed value .* 'b'"):
            read_training_table(name)
    assert list(read_training_table("t.xlsx", roles={"drop": ["b"]})) == ["a", "price"]
    assert read_training_table(replace_in_sheet(rb"<v ?/>|<v></v>", b"<v>4</v>"))["b"].tolist() == [
        2,
        4,
    ]


def test_open_document_merged_cells_and_formulas():
    def create_cell(value, attributes=""):
        text = f"<text:p>{value}</text:p>"
        return (
            f'<table:table-cell office:value-type="string" {attributes}>{text}</table:table-cell>'
        )

    rows = [
        create_cell("town") + create_cell("price") + create_cell("b"),
        create_cell("Cork", 'table:number-rows-spanned="2"') + create_cell(1.5),
        f'<table:covered-table-cell/>{create_cell(2.5)}<table:table-cell table:formula="of:=1"/>',
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><table:table table:name="sales">{body}'
            "</table:table></office:document-content>",
        )
    assert read_training_table("t.ods", roles={"drop": ["b"]})["town"].tolist() == ["Cork", "Cork"]
    with pytest.raises(ValueError, match=r"Row 3 .* formula without a computed value .* 'b'"):
        read_training_table("t.ods")


def test_invalid_workbook_is_rejected():
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read_training_table(write_file(CLEAN_CSV, "t.xlsx"))
