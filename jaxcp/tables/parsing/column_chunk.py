"""Parses a column of a table file as numbers, dates, durations or labels."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.data.labels import UNKNOWN_INDEX, find_label_indices, normalize_text
from jaxcp.tables.parsing import dates, numbers
from jaxcp.tables.parsing.strings import (
    cast_to_strings,
    is_string_type,
    recode_labels,
)
from jaxcp.tables.table_options import ColumnFormat, TextFormat

ColumnValues: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray

NA_VALUES = ("NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?")
MAX_FLOAT32 = float(np.finfo(np.float32).max)
MISSING_HINT = "If the value means missing, pass it as --missing."
PARSE_HINTS = {
    "number": f"Correct it, or set the separators with --decimal or --thousands. {MISSING_HINT}",
    "date": f"Correct it, or pass a --date-format, such as %d/%m/%Y. {MISSING_HINT}",
    "duration": "Write durations like '1 days 02:30:00'.",
}


class InvalidCellError(ValueError):
    """A cell cannot be parsed as its column's kind."""


@dataclasses.dataclass(frozen=True)
class ColumnChunk:
    """Consecutive cells of one column, with their location for error messages."""

    values: pa.Array
    name: str
    path: Path
    text_format: TextFormat
    first_row: int = 0
    header_unit: str = ""
    """The column's entry in a row of units below the header."""
    training_format: ColumnFormat | None = None
    """None if these are the cells of the training table."""
    allows_infinity: bool = False

    @functools.cached_property
    def texts(self) -> pa.Array:
        """The cells as trimmed strings, with null for a missing value."""
        texts = pc.utf8_trim_whitespace(self._cast_to_strings())
        markers = pa.array(("", *NA_VALUES, *self.text_format.missing))
        return pc.if_else(pc.is_in(texts, markers), None, texts)

    @functools.cached_property
    def unit(self) -> str:
        """The currency, percent sign or unit of the first number that has one, or ""."""
        if _get_type_kind(self.values.type) == "number":
            return ""
        texts = self.texts.filter(pc.match_substring_regex(self.texts, r"[^\d.,eE+-]"))
        units = numbers.extract_units(texts).drop_null() if len(texts) else texts
        return units[0].as_py() if len(units) else ""

    def infer_kind(self) -> str:
        """Infer a whole column's kind. Half of its distinct values suffice for dates or numbers."""
        if not is_string_type(self.values.type):
            return _get_type_kind(self.values.type)
        distinct = self.texts.unique().drop_null()
        is_date = pc.match_substring_regex(distinct, dates.DATE_LIKE_PATTERN)
        if date_format := self.text_format.date_format:
            is_date = pc.or_(
                is_date, pa.array(dates.parse_with_format(distinct, date_format).notna())
            )
        if len(distinct) and 2 * is_date.true_count >= len(distinct):
            return "date"
        is_number = numbers.parse_numbers(distinct, self.text_format).is_valid()
        is_number = pc.or_(
            is_number, pc.match_substring_regex(distinct, numbers.NUMBER_LIKE_PATTERN)
        )
        return "number" if 2 * is_number.true_count >= len(distinct) else "text"

    def parse_values(self, kind: str, levels: Sequence[str] = ()) -> ColumnValues:
        """Parse the cells as `kind`. `levels` are the training labels of a text column."""
        if kind == "text":
            return self.parse_labels(levels)
        if kind == "number":
            return self.parse_numbers()
        if _get_type_kind(self.values.type) == kind:
            times = self.values.to_pandas(date_as_object=False)
            return (times.dt.start_time if _is_period(self.values.type) else times).array
        if kind == "date":
            times = self._resolve_centuries(dates.parse_dates(self.texts, self.text_format))
        else:
            times = pd.to_timedelta(self.texts.to_pandas(), errors="coerce")
        is_invalid = pc.and_(pa.array(times.isna()), self.texts.is_valid())
        self._reject_cells(is_invalid, f"a {kind}", PARSE_HINTS[kind])
        return times.array

    def parse_times(self, kind: str) -> pd.Index:
        """Return a date or a number for every row, by which the rows can be sorted."""
        if kind == "text":
            raise ValueError(
                f"{self.describe_cell(0)}, and that column cannot be read as times. Use a column "
                "of dates or numbers as --time, or pass a --date-format, such as %d/%m/%Y."
            )
        times = pd.Index(self.parse_values(kind))
        if times.hasnans:
            row = f"Data row {times.isna().argmax() + 1} of {self.path}"
            hint = "Fill it in, or remove the row."
            raise ValueError(f"{row} has no time in column {self.name!r}. {hint}")
        return times

    def parse_numbers(self) -> np.ndarray:
        """Return float64 values, with NaN for a missing value."""
        if _get_type_kind(self.values.type) == "number":
            parsed = self.values.cast(pa.float64(), safe=False)
        else:
            parsed = numbers.parse_numbers(self.texts, self.text_format)
            self._reject_non_numbers(parsed)
        floats = parsed.to_numpy(zero_copy_only=False)
        if self.text_format.missing:
            markers = numbers.parse_numbers(pa.array(self.text_format.missing), self.text_format)
            floats = np.where(np.isin(floats, markers.drop_null()), np.nan, floats)
        needs_unit = pa.array(np.abs(floats) > 0)
        self._check_uniform_unit(needs_unit)
        self._check_training_unit(needs_unit)
        if not self.allows_infinity:
            too_large = pa.array(np.abs(floats) > MAX_FLOAT32)
            self._reject_cells(too_large, "a finite number", "Clip it, or pass it as --missing.")
        return floats

    def parse_labels(
        self, known_labels: Sequence[str] = (), verbatim: bool = False
    ) -> pd.Categorical:
        """Return normalized labels. `NA_VALUES` are missing, unless known or `verbatim`."""
        codes, distinct = pd.factorize(self._cast_to_strings().to_pandas())
        texts, known = distinct.tolist(), {normalize_text(label): label for label in known_labels}
        markers = {"", *self.text_format.missing, *(() if verbatim else NA_VALUES)}
        overrides = dict.fromkeys(markers) | known | {label: label for label in known_labels}
        texts = [text if text in overrides else normalize_text(text) for text in texts]
        if known:
            spellings = list(known.values())
            matches = zip(texts, find_label_indices(texts, tuple(known)), strict=True)
            matched = {text: spellings[i] for text, i in matches if i != UNKNOWN_INDEX}
            overrides = matched | overrides
        return recode_labels(codes, [overrides.get(text, text) for text in texts])

    def describe_cell(self, row_index: int) -> str:
        number, text = self.first_row + row_index + 1, self._cast_to_strings()[row_index].as_py()
        return f"Data row {number} of {self.path} has {text!r:.80} in column {self.name!r}"

    def _cast_to_strings(self) -> pa.Array:
        try:
            return cast_to_strings(self.values)
        except pa.ArrowException:
            raise ValueError(
                f"Column {self.name!r} of {self.path} has type {self.values.type}, which is not "
                "numeric, a date or text. Exclude it from the model with --drop."
            ) from None

    def _reject_non_numbers(self, parsed: pa.Array) -> None:
        is_invalid = pc.and_(parsed.is_null(), self.texts.is_valid())
        hint = PARSE_HINTS["number"]
        if pc.match_substring_regex(
            self.texts.filter(is_invalid), dates.DATE_LIKE_PATTERN
        ).true_count:
            hint = "If training had these dates as spreadsheet serial numbers, pass --date to fit."
        self._reject_cells(is_invalid, "a number", hint)

    def _check_uniform_unit(self, needs_unit: pa.BooleanArray) -> None:
        """A currency may be omitted from some cells, but no other unit."""
        if self.unit:
            differs = pc.not_equal(numbers.extract_units(self.texts), self.unit)
            is_invalid = pc.and_(differs.fill_null(not numbers.is_currency(self.unit)), needs_unit)
            self._reject_cells(is_invalid, f"in the column's unit {self.unit!r}", "Use one unit.")

    def _check_training_unit(self, needs_unit: pa.BooleanArray) -> None:
        training = self.training_format
        if training is None:
            return
        actual, expected = self.unit or self.header_unit, training.unit
        if actual and expected:
            matches = actual == expected
        elif expected:
            matches = expected != "%"  # Both 15 and 0.15 can stand for 15%.
        elif expected is None:
            matches = actual != "%"
        else:
            matches = not actual or numbers.is_currency(actual)
        if not matches:
            here, trained = (repr(unit) if unit else "no unit" for unit in (actual, expected))
            self._reject_cells(
                needs_unit,
                f"in the unit of training ({here} here, {trained} in training)",
                "Convert the column to the unit and notation of training, or fit again on a table "
                "that is written like this one.",
            )

    def _resolve_centuries(self, times: pd.Series) -> pd.Series:
        """Move each two-digit year into the 100 years that end with --max-year."""
        max_year, years = self.text_format.max_year, times.dt.year
        if max_year is None:
            is_affected = years.between(*dates.AMBIGUOUS_YEARS)
        else:
            is_affected = (years > max_year) | (years <= max_year - 100)
        if not is_affected.any():
            return times
        is_affected &= dates.has_two_digit_year(self.texts, self.text_format.date_format)
        if max_year is None:
            hint = "Pass --max-year with the latest year that the table can hold, such as 2030."
            self._reject_cells(pa.array(is_affected), "a date with a known century", hint)
            return times
        shift = pd.DateOffset(years=100 if max_year > dates.AMBIGUOUS_YEARS[1] else -100)
        return times.mask(is_affected, times[is_affected] + shift)

    def _reject_cells(self, is_invalid: pa.BooleanArray, expected: str, hint: str) -> None:
        if is_invalid.true_count:
            location = self.describe_cell(pc.index(is_invalid, True).as_py())
            raise InvalidCellError(f"{location}, which is not {expected}. {hint}")


def _get_type_kind(data_type: pa.DataType) -> str:
    types = pa.types
    checks = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null
    if any(check(data_type) for check in checks):
        return "number"
    if types.is_date(data_type) or types.is_timestamp(data_type) or _is_period(data_type):
        return "date"
    return "duration" if types.is_duration(data_type) else "text"


def _is_period(data_type: pa.DataType) -> bool:
    return getattr(data_type, "extension_name", None) == "pandas.period"
