"""A subset of the coverage benchmark, with two-sided bounds."""

import numpy as np
import pytest

from benchmarks.coverage import problems
from benchmarks.coverage.simulation import LEVELS, Setting, simulate_coverage
from tests.support.regression import assert_coverage

pytestmark = pytest.mark.usefixtures("unchecked")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "row_count", "calibration", "methods", "max_overcoverage"),
    [
        (problems.mistyped_target, 150, "oob", ["absolute", "adaptive", "knn"], 0.06),
        (problems.cauchy_noise, 150, "oob", ["adaptive"], 0.02),
        (problems.heavy_weights, 150, "oob", ["absolute", "quantile", "jackknife+"], 0.02),
        (problems.unequal_groups, 150, "oob", ["absolute", "jackknife+"], 0.03),
        (problems.unequal_groups, 300, "split", ["absolute"], 0.04),
        (problems.grouped_classes, 150, "oob", ["lac"], 0.04),
        (problems.oversampled_class, 150, "oob", ["lac"], 0.05),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_coverage_is_nominal_on_adversarial_data(
    problem, row_count, calibration, methods, max_overcoverage
):
    outcomes = simulate_coverage(Setting(problem, row_count, 40, calibration), methods, range(20))
    for method_index in range(len(methods)):
        for level_index, confidence in enumerate(LEVELS[:3]):
            assert_coverage(
                1 - outcomes.coverage[:, method_index, level_index], confidence, max_overcoverage
            )


@pytest.mark.slow
def test_rare_class_with_balanced_weights_is_covered():
    coverage = simulate_coverage(
        Setting(problems.rare_class, 600, 50, "oob"), ["lac"], range(15)
    ).coverage
    for level_index in (2, 3):
        assert_coverage(1 - coverage[:, 0, level_index], LEVELS[level_index])


def test_assert_coverage_detects_undercoverage_and_overcoverage():
    noise = np.random.default_rng(0).normal(0, 0.02, 20)
    assert_coverage(0.1 + noise, 0.9)
    for miscoverage_rates in (0.13 + noise, np.zeros(20)):
        with pytest.raises(AssertionError):
            assert_coverage(miscoverage_rates, 0.9)
