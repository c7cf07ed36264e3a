"""The sections of the HTML report of an evaluation."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, root_mean_squared_error

from jaxcp.evaluation import plots
from jaxcp.evaluation.reports.breakdowns import infer_column_kinds
from jaxcp.evaluation.reports.diagnostics import Diagnostics
from jaxcp.evaluation.reports.formatting import (
    FORMATTERS,
    format_html_table,
    format_percent,
    format_value,
)
from jaxcp.evaluation.reports.page import (
    render_axes,
    render_element,
    render_header,
    render_heading,
    render_paragraph,
    render_problems,
    render_settings,
    write_page,
)
from jaxcp.evaluation.reports.results import EvaluationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SUBGROUP_COUNT = 12
MAX_DRIVER_COUNT = 5
MAX_PLOTTED_ROW_COUNT = 120
MIN_EXPLAINED_VARIANCE = 0.02


def write_evaluation_page(
    path: str | os.PathLike, diagnostics: Diagnostics, settings: dict
) -> None:
    results = diagnostics.results
    kind = "intervals" if results.classes is None else "sets"
    feature_kinds = pd.DataFrame(
        infer_column_kinds(results.X).items(), columns=["column", "read as"]
    )
    parts = [
        *_render_outcome(diagnostics),
        render_heading("How accurate the predictions are"),
        *(_render_errors if results.classes is None else _render_accuracy)(results),
        *_render_subgroups(diagnostics),
        *_render_drivers(diagnostics),
        *_render_levels(results),
        render_settings(settings),
        render_heading("Columns") + format_html_table(feature_kinds),
    ]
    write_page(path, f"Prediction {kind} for {settings['target']}", parts)


def _render_outcome(diagnostics: Diagnostics) -> Iterator[str]:
    problems = list(diagnostics.find_problems())
    outcome, statistics = diagnostics.describe_outcome(), diagnostics.describe_statistics()
    yield render_header(outcome, statistics, bool(problems))
    yield render_paragraph(diagnostics.describe_scope())
    if problems:
        yield render_heading("What to change")
        if len(problems) > 1:
            yield render_paragraph("Start with the first, since one cause can explain several.")
        yield render_problems(problems)


def _render_errors(results: EvaluationResult) -> Iterator[str]:
    y, intervals = results.y, results.regions[results.level_index]
    error = np.abs(y - results.predictions).mean()
    baseline_error = np.abs(y - np.median(y)).mean()
    yield render_paragraph(
        f"A prediction is off by {format_value(error)} on average. Always predicting the median "
        f"would be off by {format_value(baseline_error)}. The root mean squared error is "
        f"{format_value(root_mean_squared_error(y, results.predictions))}, and R² is "
        f"{r2_score(y, results.predictions):.2f}."
    )
    draw = functools.partial(plots.plot_intervals, y, intervals, results.predictions)
    description = "Intervals and targets of rows, ordered by their prediction"
    yield render_axes(description, lambda ax: draw(max_rows=MAX_PLOTTED_ROW_COUNT, ax=ax))
    if len(y) > MAX_PLOTTED_ROW_COUNT:
        yield render_paragraph(
            f"The plot shows a sample of {MAX_PLOTTED_ROW_COUNT} of the {len(y):,} rows, evenly "
            "spaced in the order of their predictions. All figures in the text use every row."
        )


def _render_accuracy(results: EvaluationResult) -> Iterator[str]:
    def draw_set_sizes(ax: Axes) -> None:
        counts = np.bincount(results.level_sizes, minlength=3)
        ax.bar(np.arange(len(counts)), counts, color=plots.INTERVAL_COLOR)
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="classes in the set", ylabel="rows")

    accuracy = np.mean(results.predictions == results.y)
    baseline_accuracy = pd.Series(results.y).value_counts(normalize=True).max()
    yield render_paragraph(
        f"The predicted class is correct in {accuracy:.1%} of the rows. Always predicting the "
        f"most frequent class would be correct in {baseline_accuracy:.1%}."
    )
    yield format_html_table(results.summarize_classes())
    yield render_paragraph(
        "Precision is the fraction of a class's predictions that are correct, and recall is the "
        "fraction of its rows that are predicted correctly. AUC is the chance that a row of the "
        "class has a higher probability for it than a row of another class: 0.5 is random, and 1 "
        "is perfect. n/a means that there are no rows to compute the value from."
    )
    yield render_axes("Rows by the size of their set", draw_set_sizes)


def _render_subgroups(diagnostics: Diagnostics) -> Iterator[str]:
    pairs, level = diagnostics.rank_subgroups(), format_percent(diagnostics.results.confidence)
    yield render_heading("Coverage by subgroup, worst first")
    if not pairs:
        yield render_paragraph("There are too few rows to measure it.")
        return
    get_marker = diagnostics.get_marker
    rows = [
        {
            "where": f"{breakdown.name} is {subgroup.label} {get_marker(subgroup)}".rstrip(),
            "rows": subgroup.row_count,
            "coverage": subgroup.coverage.fraction,
            f"mean {diagnostics.results.size_name}": subgroup.mean_size,
        }
        for breakdown, subgroup in pairs[:MAX_SUBGROUP_COUNT]
    ]
    yield render_paragraph(
        "Coverage is the fraction of rows whose prediction interval or set contained the true "
        f"value. These are the worst {len(rows)} of {len(pairs):,} subgroups. Some will be "
        f"below {level} by chance. Any that chance does not explain come first, marked ▲. Those "
        "marked △ miss at least twice as often as they should, which is unlikely for any one "
        "subgroup, but can happen by chance among so many."
    )
    yield format_html_table(pd.DataFrame(rows))


def _render_drivers(diagnostics: Diagnostics) -> Iterator[str]:
    size_name = diagnostics.results.size_name
    format_size = FORMATTERS.get(f"mean {size_name}", format_value)
    drivers = [b for b in diagnostics.breakdowns if b.explained_variance >= MIN_EXPLAINED_VARIANCE]
    drivers.sort(key=lambda breakdown: -breakdown.explained_variance)
    yield render_heading(f"What drives the {size_name}")
    if not drivers:
        yield render_paragraph(f"The {size_name} does not clearly depend on any one column.")
        return
    yield render_paragraph("Each is measured separately, so related columns overlap.")
    yield "<ul>"
    for breakdown in drivers[:MAX_DRIVER_COUNT]:
        lowest, *_, highest = breakdown.sort_by_size()
        text = (
            f" explains {breakdown.explained_variance:.0%} of the variance. The mean {size_name} "
            f"is {format_size(lowest.mean_size)} where it is {lowest.label}, and "
            f"{format_size(highest.mean_size)} where it is {highest.label}."
        )
        yield f"<li>{render_element('b', breakdown.name)}{html.escape(text)}</li>"
    yield "</ul>"


def _render_levels(results: EvaluationResult) -> Iterator[str]:
    def draw_coverage(ax: Axes) -> None:
        levels, measured = 100 * summary["confidence"], 100 * summary["coverage"]
        ax.plot(levels, levels, "--", color="0.5", linewidth=1, label="nominal")
        ax.plot(levels, measured, "o-", markersize=4, label="measured")
        ax.set(xlabel="confidence (%)", ylabel="coverage (%)")
        ax.legend()

    summary = results.summarize_levels()
    yield render_heading("At other confidence levels") + format_html_table(summary)
    if results.classes is None:
        yield render_paragraph("The interval score adds a penalty for misses to the width.")
    yield render_axes("Coverage against confidence", draw_coverage)
