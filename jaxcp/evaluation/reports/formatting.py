"""Formats values and data frames as plain text or HTML."""

import html
from collections.abc import Callable

import pandas as pd


def format_value(value: object) -> str:
    if pd.isna(value):
        return "(missing)"
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d}"
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def format_time(time: object) -> str:
    """Keep enough digits to distinguish the times of consecutive rows."""
    if isinstance(time, pd.Timestamp):
        return f"{time:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    return f"{time:.12g}" if isinstance(time, float) else str(time)


def format_percent(level: float) -> str:
    return f"{100 * level:g}%"


def format_metric(value: float) -> str:
    return "n/a" if pd.isna(value) else f"{value:.3f}"


FORMATTERS: dict[str, Callable] = {
    "precision": format_metric,
    "recall": format_metric,
    "AUC": format_metric,
    "confidence": format_percent,
    "coverage": "{:.1%}".format,
    "empty sets": "{:.1%}".format,
    "mean set size": "{:.2f}".format,
    "rows": "{:,}".format,
}


def format_text_table(frame: pd.DataFrame) -> str:
    columns = _format_columns(frame)
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def format_html_table(frame: pd.DataFrame) -> str:
    def format_row(tag: str, cells: tuple) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    header, *rows = zip(*_format_columns(frame), strict=True)
    lines = [format_row("th", header), *(format_row("td", row) for row in rows)]
    return "\n".join(["<table>", *lines, "</table>"])


def _format_columns(frame: pd.DataFrame) -> list[list[str]]:
    return [[name, *map(FORMATTERS.get(name, format_value), frame[name])] for name in frame]
