"""Parses dates in ISO 8601, regional and spreadsheet serial formats."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Callable, Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.tables.table_options import TextFormat

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "%d/%m/%Y", "%m/%d/%Y", "%y-%m-%d"
UNAMBIGUOUS_DAY_FORMATS = "%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d"
TWELVE_HOUR_FORMATS = "%I:%M%p", "%I:%M:%S%p"
DAY_TIME_PATTERN = r"^(?P<day>.*?)(?:[ T,]+(?P<time>\d\d?:\d\d.*))?$"
AFFIX_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b"
ZONE_PATTERN = r"\d[T ]\d.*[Z+-]"
UTC_NAME_PATTERN = r"\s*(?:UTC|GMT)([+-]\d\d:?\d\d)?$"
AMBIGUOUS_YEARS = 2040, 2068  # strptime's result for 40 to 68, which may mean 1940 to 1968
SERIAL_PATTERN = r"^\d{5}([.,]\d+)?$"
SERIAL_ORIGIN = pd.Timestamp("1899-12-30", tz="UTC")

# Matches text that resembles a date, even if it cannot be parsed.
DATE_LIKE_PATTERN = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d{4}-\d\d$"
    r"|(\pL+,? )?(\d\d?\w*[-/. ]+\pL{3,}\.?|\pL{3,}\.? \d\d?\w*,?)[-/ ](\d\d){1,2})([ T,].*)?$"
)


def list_date_formats(options: TextFormat, texts: pa.Array, custom: str | None) -> list[TextFormat]:
    """Return a candidate for each order of day, month and year, and for a `custom` format."""
    orders = [DAY_FIRST, MONTH_FIRST]
    if custom is not None and custom not in orders:
        orders.insert(0, custom)
    if pc.match_substring_regex(texts, r"^\d\d-\d\d-\d\d\b").true_count:
        orders.append(YEAR_FIRST)
    if options.date_format:
        orders = [options.date_format]
    return [dataclasses.replace(options, date_format=order) for order in orders]


def parse_dates(texts: pa.Array, text_format: TextFormat) -> pd.Series:
    """Return UTC timestamps, or NaT for an invalid date. The first parser that succeeds applies."""
    date_format = text_format.date_format
    parsers: list[Callable[[pa.Array], pd.Series]] = [
        lambda unparsed: parse_with_format(unparsed, date_format),
        lambda unparsed: _parse_iso_dates(_remove_utc_name(unparsed)),
        lambda unparsed: _parse_iso_dates(_convert_to_iso(_remove_utc_name(unparsed), date_format)),
        _parse_serial_dates,
    ]
    dates = pd.Series(pd.NaT, range(len(texts)), "datetime64[us, UTC]")
    for parse in parsers[0 if date_format else 1 :]:
        # Require a digit, or pandas would parse "now" and "today" as the current time.
        is_unparsed = pc.and_(pa.array(dates.isna()), pc.match_substring_regex(texts, r"\d"))
        if is_unparsed.true_count:
            dates = dates.fillna(parse(pc.if_else(is_unparsed, texts, None)).dt.as_unit("us"))
    return dates


def parse_with_format(texts: pa.Array, date_format: str | None) -> pd.Series:
    return pd.to_datetime(texts.to_pandas(), format=date_format, utc=True, errors="coerce")


def get_day_texts(texts: pa.Array) -> pa.Array:
    """Return each text without its time of day."""
    return pc.struct_field(pc.extract_regex(texts, DAY_TIME_PATTERN), "day")


def has_two_digit_year(texts: pa.Array, date_format: str | None) -> pd.Series:
    is_short = pc.invert(pc.match_substring_regex(get_day_texts(texts), r"\d{4}"))
    if date_format and "%y" in date_format:
        is_short = pc.or_(is_short, pa.array(parse_with_format(texts, date_format).notna()))
    return is_short.fill_null(False).to_pandas()


def _parse_iso_dates(texts: pa.Array) -> pd.Series:
    """Parse dates with and without a zone separately: pandas 2 reuses the previous row's offset."""
    has_zone = pc.match_substring_regex(texts, ZONE_PATTERN)
    with_zone = parse_with_format(pc.if_else(has_zone, texts, None), "ISO8601")
    without_zone = parse_with_format(pc.if_else(has_zone, None, texts), "ISO8601")
    return with_zone.dt.as_unit("us").fillna(without_zone.dt.as_unit("us"))


def _remove_utc_name(texts: pa.Array) -> pa.Array:
    """Keep an offset after the name. Other zone names are ambiguous, and fail to parse."""
    return pc.replace_substring_regex(texts, UTC_NAME_PATTERN, r"\1")


def _parse_serial_dates(texts: pa.Array) -> pd.Series:
    """Parse a spreadsheet's serial dates, which count days from `SERIAL_ORIGIN`."""
    serials = pc.if_else(pc.match_substring_regex(texts, SERIAL_PATTERN), texts, None)
    days = pc.replace_substring(serials, ",", ".").cast(pa.float64()).to_pandas()
    return SERIAL_ORIGIN + pd.to_timedelta((days * 86_400).round(), unit="s")


def _convert_to_iso(texts: pa.Array, date_format: str | None) -> pa.Array:
    """Rewrite dates in ISO 8601. Days and times repeat, so each distinct one is converted once."""
    formats = [_normalize_separators(date_format)] if date_format else []
    formats += UNAMBIGUOUS_DAY_FORMATS
    formats += [pattern.replace("%Y", "%y") for pattern in formats if pattern.endswith("%Y")]
    days, times = pc.extract_regex(texts, DAY_TIME_PATTERN).flatten()
    days = _map_distinct(days, lambda day: _convert_day(day, formats))
    return pc.binary_join_element_wise(days, _map_distinct(times, _convert_time), " ")


def _convert_day(text: str, formats: Sequence[str]) -> str | None:
    day = _parse_datetime(_normalize_separators(re.sub(AFFIX_PATTERN, "", text)), formats)
    return day.date().isoformat() if day else None


def _convert_time(text: str) -> str:
    time = _parse_datetime("".join(text.split()), TWELVE_HOUR_FORMATS)
    return time.time().isoformat() if time else text or "00:00"


def _parse_datetime(text: str, formats: Sequence[str]) -> datetime.datetime | None:
    for date_format in formats:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(text, date_format)
    return None


def _normalize_separators(text: str) -> str:
    return re.sub(r"[-/.,\s]+", " ", text).strip()


def _map_distinct(texts: pa.Array, convert: Callable[[str], str | None]) -> pa.Array:
    encoded = texts.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
