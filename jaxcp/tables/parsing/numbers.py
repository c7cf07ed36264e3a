"""Parses numbers with regional separators, currencies and units."""

import dataclasses
import re

import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.tables.table_options import TextFormat

FLOAT_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
UNIT_PREFIX_PATTERN = r"^([-+(\x{2212}]?)([A-Z]{0,2}\p{Sc}\pZ*|[A-Z]{3}\pZ)"
UNIT_SUFFIX_PATTERN = r"([\d)-])(\pZ*[\p{Sc}%]|\pZ\pL{1,3})(\)?)$"
GROUPING_CHARACTERS = r"\pZ'\x{2019}"
REWRITES = {
    "\N{MINUS SIGN}": "-",
    r"^\((.*)\)$": r"-\1",
    r"^(.*\d)-$": r"-\1",
    "^true$": "1",
    "^false$": "0",
}

# Matches text that resembles a number, even if it cannot be parsed.
NUMBER_LIKE_PATTERN = (
    r"""^([A-Z]{3}\pZ|[A-Z]{1,2}\p{Sc})?[\p{Sc}\pZ(+\x{2212}'="-]*[.,]?"""
    r"""\p{Nd}[\p{Nd}\pZ.,'\x{2019}]*([eE][+-]?\d+)?[\p{Sc}\pZ%)"-]*(\pZ\pL{1,3})?$"""
)


def list_number_formats(options: TextFormat) -> list[TextFormat]:
    """Return a candidate for each decimal mark that `options` allows."""
    marks = [options.decimal] if options.decimal else [m for m in ".," if m != options.thousands]
    return [dataclasses.replace(options, decimal=mark) for mark in marks]


def parse_numbers(texts: pa.Array, text_format: TextFormat) -> pa.Array:
    """Return float64, or null for an invalid number. Units are dropped, so 27.9% is 27.9."""
    try:
        return _normalize_decimal_mark(texts, text_format).cast(pa.float64())
    except pa.ArrowInvalid:
        texts = pc.utf8_lower(_remove_units(texts))
    for pattern, replacement in REWRITES.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = _normalize_decimal_mark(_remove_grouping(texts, text_format), text_format)
    is_number = pc.match_substring_regex(texts, FLOAT_PATTERN)
    return pc.if_else(is_number, texts, None).cast(pa.float64())


def extract_units(texts: pa.Array) -> pa.Array:
    """Return each number's currency, percent sign or unit, or null."""
    units = pc.replace_substring_regex(texts, r"[eE][+-]?\d|[^\p{Sc}\pL%]", "")
    return pc.if_else(pc.equal(texts, _remove_units(texts)), None, units)


def is_currency(unit: str) -> bool:
    return pc.match_substring_regex(unit, r"\p{Sc}$|^[A-Z]{3}$").as_py()


def _remove_units(texts: pa.Array) -> pa.Array:
    texts = pc.replace_substring_regex(texts, UNIT_PREFIX_PATTERN, r"\1")
    return pc.replace_substring_regex(texts, UNIT_SUFFIX_PATTERN, r"\1\3")


def _remove_grouping(texts: pa.Array, text_format: TextFormat) -> pa.Array:
    """Remove thousands separators. A point is one only with a decimal comma, and vice versa."""
    decimal = text_format.decimal
    mark = text_format.thousands or {".": ",", ",": "."}.get(decimal or "", "")
    marks = f"[{GROUPING_CHARACTERS}{re.escape(mark.strip())}]"
    integer = rf"[1-9]\d{{0,2}}({marks}\d{{2,3}})*{marks}\d{{3}}"  # Indian notation has pairs.
    grouped = pc.match_substring_regex(texts, rf"^[+-]?{integer}({re.escape(decimal or '.')}\d*)?$")
    return pc.if_else(grouped, pc.replace_substring_regex(texts, marks, ""), texts)


def _normalize_decimal_mark(texts: pa.Array, text_format: TextFormat) -> pa.Array:
    if text_format.decimal in (None, "."):
        return texts
    masked = pc.replace_substring(texts, ".", "!")
    return pc.replace_substring(masked, text_format.decimal, ".")
