"""The HTML report of `monitor`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxcp.cli.monitoring import MonitoringResult
from jaxcp.evaluation import plots
from jaxcp.evaluation.reports.formatting import format_html_table
from jaxcp.evaluation.reports.page import (
    render_axes,
    render_figure,
    render_header,
    render_heading,
    render_paragraph,
    render_problems,
    render_settings,
    write_page,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def write_monitor_report(
    path: str | os.PathLike, result: MonitoringResult, settings: dict[str, object]
) -> None:
    outcome, statistics = result.describe_outcome(), result.describe_statistics()
    body = [render_header(outcome, statistics, result.has_alarm)]
    if problems := list(result.find_problems()):
        body += [render_heading("What to do"), render_problems(problems)]
    body += [*_render_periods(result), *_render_evidence(result), render_settings(settings)]
    write_page(path, f"Monitoring {settings['model']} on {settings['data']}", body)


def _render_periods(result: MonitoringResult) -> Iterator[str]:
    yield render_heading("Results over time") + format_html_table(result.summarize_periods())
    if result.table.y is None:
        return
    outputs, times = result.outputs, result.table.times
    covered = pd.DataFrame({"measured": outputs.covered}, times)
    sizes = pd.DataFrame({"measured": outputs.sizes}, times)
    arguments = outputs.size_name, result.confidence, plots.choose_window(len(covered))
    draw = functools.partial(plots.plot_over_time, covered, sizes, *arguments)
    yield render_figure(f"Coverage and {outputs.size_name} over time", draw, height=4.2)


def _render_evidence(result: MonitoringResult) -> Iterator[str]:
    drift, times = result.drift, result.table.times
    threshold = -np.log10(drift.false_alarm_rate)

    def draw_evidence(ax: Axes) -> None:
        evidence = pd.Series(drift.evidence, times)
        ax.plot(evidence, color=plots.LINE_COLOR, linewidth=1.2, label="evidence")
        ax.axhline(threshold, color=plots.MISS_COLOR, linestyle="--", linewidth=1, label="alarm")
        if evidence.max() > 50 * threshold:  # Keep the threshold visible.
            ax.set_yscale("symlog", linthresh=10)
            ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.set(ylabel="evidence, in powers of ten")
        plots.label_time_axis(ax, evidence.index)
        ax.legend()

    yield render_heading("The evidence of drift")
    yield render_paragraph(
        "The evidence grows while rows differ from the calibration rows. If nothing has changed, "
        f"the chance that it ever triggers the alarm is at most {drift.false_alarm_rate:g}, "
        "however many rows are tested. Errors that are correlated over time also increase it."
    )
    yield render_axes("The evidence of drift over time", draw_evidence)
