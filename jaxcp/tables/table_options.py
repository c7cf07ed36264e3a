"""The options for reading a table: the user's, and those that a model stores from training."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """Each field is the command-line option of the same name. None infers it from the file."""

    delimiter: str | None = None
    skip: int = 0
    """The number of lines to skip before searching for the header."""
    encoding: str = "utf-8"
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    """A `strptime` format, for ambiguous dates."""
    missing: tuple[str, ...] = ()
    """Markers of a missing value, in addition to the defaults such as `NA`."""
    sheet: str | None = None
    """The name of a workbook's sheet."""
    max_year: int | None = None
    """The latest year that a two-digit year can mean."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", tuple(self.missing))  # Must be hashable.
        try:
            "a".encode(self.encoding)
        except LookupError:
            hint = "Pass one such as cp1252 or utf-16."
            raise ValueError(f"--encoding is {self.encoding!r}. {hint}") from None
        for option in ("delimiter", "decimal", "thousands"):
            mark = getattr(self, option)
            if mark is not None and (len(mark) != 1 or mark.isalnum() or mark in '"\r\n'):
                raise ValueError(f"--{option} is {mark!r}. Pass one character, such as ','.")
        if self.decimal is not None and self.decimal == self.thousands:
            hint = "For 1.234,5 pass --thousands . --decimal ,"
            raise ValueError(f"--thousands and --decimal are both {self.decimal!r}. {hint}")
        if self.max_year is not None and not 1999 <= self.max_year <= 2099:
            raise ValueError(f"--max-year is {self.max_year}. Pass a year from 1999 to 2099.")
        if self.date_format is not None and "%" not in self.date_format:
            raise ValueError(f"--date-format is {self.date_format!r}. Pass one such as %d/%m/%Y.")


@dataclasses.dataclass(frozen=True)
class ColumnFormat:
    """The format of one numeric or date column. The field names are keys in model files."""

    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    separators: str = ""
    """The separator characters that occurred in the column's cells."""
    unit: str | None = None
    """From the cells or a row of units: "" if there was none, and None if that is unknown."""


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The field names are keys in model files. The defaults apply to a model fitted in Python."""

    target: str | None = None
    time: str | None = None
    missing: tuple[str, ...] = ()
    max_year: int | None = None
    delimiter: str | None = None
    columns: Mapping[str, ColumnFormat] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Any) -> Self:
        stored = dict(getattr(model, "table_options_", None) or {})
        try:
            # Format versions 1 and 2 list only the columns that had percent signs.
            columns = dict.fromkeys(stored.pop("percentages", ()), ColumnFormat(unit="%"))
            for name, *fields in stored.pop("columns", ()):
                columns[name] = ColumnFormat(**dict(fields))
            return cls(**stored, columns=columns)
        except (TypeError, ValueError) as error:
            message = f"The model's table_options are invalid ({error}). Fit the model again."
            raise ValueError(message) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the options as scalars and nested tuples, which a model file can store."""
        columns = tuple((name, *vars(column).items()) for name, column in self.columns.items())
        return vars(self) | {"columns": columns}

    def get_column_format(self, name: object) -> ColumnFormat:
        return self.columns.get(str(name), ColumnFormat())

    def apply_to(self, text_format: TextFormat) -> TextFormat:
        """Return `text_format` with the stored `missing` and `max_year` options added."""
        missing = *text_format.missing, *self.missing
        max_year = text_format.max_year or self.max_year
        return dataclasses.replace(text_format, missing=missing, max_year=max_year)
