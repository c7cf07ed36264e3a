"""Metrics and plots for prediction sets and class probabilities."""

import matplotlib
import numpy as np
import pytest

from jaxcp import evaluation

matplotlib.use("agg")

CLASSES = np.array(["a", "b"])
y = ["a", "b", "b", "unseen"]
SETS = np.array([[1, 0], [1, 0], [1, 1], [1, 1]], bool)
PROBABILITIES = np.array([[1, 0], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]])


def test_set_metrics_match_expected_values():
    stacked = np.stack([SETS, np.ones_like(SETS)])
    assert evaluation.set_coverage(y, stacked, CLASSES).tolist() == [0.5, 0.75]
    assert evaluation.mean_set_size(stacked).tolist() == [1.5, 2]
    assert evaluation.coverage_by_class(y, SETS, CLASSES).to_dict("index") == {
        "a": {"rows": 1, "coverage": 1, "mean_size": 1},
        "b": {"rows": 2, "coverage": 0.5, "mean_size": 1.5},
        "unseen": {"rows": 1, "coverage": 0, "mean_size": 2},
    }
    by_size = evaluation.coverage_by_set_size(y[:3], SETS[:3], CLASSES)
    assert by_size["coverage"].to_dict() == {1: 0.5, 2: 1}


def test_probability_metrics_and_reliability_plot_match_expected_values():
    table = evaluation.reliability(y, PROBABILITIES, CLASSES, label="b", bins=2)
    np.testing.assert_allclose(table, [[2, 0.1, 0.5], [2, 0.65, 0.5]])
    assert evaluation.calibration_error(
        y, PROBABILITIES, CLASSES, label="b", bins=2
    ) == pytest.approx(0.275)
    assert evaluation.calibration_error(y, PROBABILITIES, CLASSES, bins=4) == pytest.approx(0.275)
    assert evaluation.calibration_error(y, PROBABILITIES, CLASSES, bins=100) == pytest.approx(0.425)
    ax = evaluation.plot_reliability(table, label="raw")
    np.testing.assert_allclose(np.float64(ax.lines[1].get_data()), [[0.1, 0.65], [0.5, 0.5]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluation.mean_set_size(PROBABILITIES), "Pass booleans"),
        (lambda: evaluation.set_coverage(y, SETS, ["a"]), "classes_"),
        (lambda: evaluation.set_coverage([0, 1, 1, 0], SETS, CLASSES), "None of y's labels"),
        (lambda: evaluation.coverage_by_class(y, SETS[None], CLASSES), "several levels"),
        (lambda: evaluation.reliability(y, PROBABILITIES[:, 1], CLASSES), "rows, classes"),
        (lambda: evaluation.reliability(y, PROBABILITIES, CLASSES, label="c"), "no class 'c'"),
        (lambda: evaluation.plot_reliability(PROBABILITIES), "a table from reliability"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
