"""Metrics and plots for prediction intervals."""

import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from jaxcp import evaluation

Y = np.array([0.0, 1.0, 5.0, -2.0])
INTERVALS = np.array([[-1.0, 1.0], [1.0, 1.0], [0.0, 4.0], [0.0, 6.0]])
UNBOUNDED = np.tile([-np.inf, np.inf], (4, 1))


def test_interval_metrics_match_expected_values():
    assert evaluation.coverage(Y, INTERVALS) == 0.5
    assert evaluation.mean_width(INTERVALS) == 3
    assert evaluation.interval_score(Y, INTERVALS, 0.9) == pytest.approx(3 + 20 * (1 + 2) / 4)


def test_metrics_return_one_value_per_level():
    stacked = np.stack([INTERVALS, UNBOUNDED])
    assert evaluation.coverage(Y, stacked).tolist() == [0.5, 1]
    assert evaluation.interval_score(Y, stacked, [0.5, 0.9]).tolist() == [6, np.inf]


def test_true_quantiles_minimize_interval_score():
    y = np.random.default_rng(0).normal(size=50_000)
    half_widths = [1.3, 1.5, 1.645, 1.8, 2.0]
    scores = [evaluation.interval_score(y, np.tile([-h, h], (len(y), 1)), 0.9) for h in half_widths]
    assert np.argmin(scores) == 2


def test_coverage_by_group_aligns_by_position_and_keeps_missing_group():
    groups = pd.Series(["a", "a", None, "a"], index=[3, 2, 1, 0])
    table = evaluation.coverage_by_group(pd.Series(Y), INTERVALS, groups=groups)
    np.testing.assert_allclose(table, [[3, 2 / 3, 8 / 3], [1, 0, 4]])


def test_coverage_by_width_orders_bins_ascending():
    table = evaluation.coverage_by_width(Y, INTERVALS, bins=2)
    np.testing.assert_allclose(table, [[2, 1, 1], [2, 0, 5]])


def test_widths_equal_up_to_rounding_form_one_bin():
    y = np.random.default_rng(0).normal(size=100).astype(np.float32)
    assert len(evaluation.coverage_by_width(y, np.stack([y - 0.3, y + 0.3], axis=1))) == 1
    assert evaluation.coverage_by_width(Y, UNBOUNDED)["rows"].tolist() == [4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluation.coverage(Y, INTERVALS.T), "shape"),
        (lambda: evaluation.coverage(Y[:3], INTERVALS), "y"),
        (lambda: evaluation.coverage(Y * np.nan, INTERVALS), "NaN"),
        (lambda: evaluation.mean_width(INTERVALS[:0]), "at least one"),
        (lambda: evaluation.mean_width(INTERVALS[:, ::-1]), "end before"),
        (lambda: evaluation.interval_score(Y, INTERVALS, 95), "between 0 and 1"),
        (lambda: evaluation.interval_score(Y, INTERVALS, [0.8, 0.9]), "2 level"),
        (lambda: evaluation.coverage_by_group(Y, INTERVALS[None], groups=Y), "several levels"),
        (lambda: evaluation.coverage_by_width(Y, INTERVALS, bins=0), "bins"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def get_line_data(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_plot_intervals_marks_misses_in_prediction_order():
    ax = evaluation.plot_intervals(Y, INTERVALS, [3, 2, 1, 0], ax=Figure().subplots())
    assert get_line_data(ax)["missed"] == [[0, -2], [1, 5]]
    assert get_line_data(ax)["inside"] == [[2, 1], [3, 0]]


def test_plot_intervals_subsamples_rows_and_draws_unbounded_intervals():
    ax = evaluation.plot_intervals(Y, UNBOUNDED, max_rows=2, ax=Figure().subplots())
    assert [bar[:, 1].tolist() for bar in ax.collections[0].get_segments()] == [[-2, 5]] * 2


def test_plot_coverage_draws_diagonal_once():
    ax, stacked = Figure().subplots(), np.stack([UNBOUNDED, INTERVALS])
    for label in ("first", r"$\costs$"):
        evaluation.plot_coverage(Y, stacked, [0.9, 0.6], label=label, ax=ax)
    assert len(ax.lines) == 3
    assert get_line_data(ax)["first"] == [[0.6, 0.5], [0.9, 1]]
    ax.figure.draw_without_rendering()


def test_missing_matplotlib_error_names_plot_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxcp\[plot\]"):
        evaluation.plot_intervals(Y, INTERVALS)
