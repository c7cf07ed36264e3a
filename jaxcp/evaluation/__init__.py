"""Metrics for intervals, distributions and sets. The plots and the report require matplotlib."""

from jaxcp.evaluation.backtesting import Backtest, backtest
from jaxcp.evaluation.class_metrics import (
    calibration_error,
    coverage_by_class,
    coverage_by_set_size,
    mean_set_size,
    reliability,
    set_coverage,
)
from jaxcp.evaluation.metrics import (
    WorstBin,
    coverage,
    coverage_by_group,
    coverage_by_score,
    coverage_by_width,
    crps,
    interval_score,
    interval_scorer,
    mean_width,
    worst_coverage,
)
from jaxcp.evaluation.plots import (
    plot_coverage,
    plot_intervals,
    plot_reliability,
    plot_standard_errors,
)
from jaxcp.evaluation.reports.held_out import write_report

__all__ = [
    "Backtest",
    "WorstBin",
    "backtest",
    "calibration_error",
    "coverage",
    "coverage_by_class",
    "coverage_by_group",
    "coverage_by_score",
    "coverage_by_set_size",
    "coverage_by_width",
    "crps",
    "interval_score",
    "interval_scorer",
    "mean_set_size",
    "mean_width",
    "plot_coverage",
    "plot_intervals",
    "plot_reliability",
    "plot_standard_errors",
    "reliability",
    "set_coverage",
    "worst_coverage",
    "write_report",
]
