"""Decision procedures on raw scores, against reference implementations and in simulation."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats
from sklearn.isotonic import IsotonicRegression

from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.ranks import compute_assured_ranks, compute_min_assured_count
from jaxcp.decisions.risk_control import ErrorCurve, ErrorRateTarget, run_fixed_sequence_tests
from jaxcp.decisions.selection import compute_selection_p_values, run_benjamini_hochberg
from jaxcp.decisions.venn_abers import fit_step_function
from tests.support.regression import assert_coverage

GRID = (np.arange(4000) + 0.5) / 4000


def assert_failure_rate(failed, risk, min_failure_rate):
    tolerance = 3 * np.sqrt(risk * (1 - risk) / len(failed))
    assert min_failure_rate <= np.mean(failed) <= risk + tolerance


def compute_venn_abers_bounds(scores, is_positive, test_scores):
    steps = fit_step_function(scores, is_positive)
    return steps.bounds[steps.edges.searchsorted(test_scores, "right") - 1]


@pytest.mark.parametrize("seed", range(12))
def test_venn_abers_matches_two_isotonic_fits(seed):
    generator = np.random.default_rng(seed)
    row_count, level_count = generator.choice([1, 7, 80]), generator.choice([4, 1000])
    scores = np.float32(generator.integers(1, level_count, row_count) / level_count)
    probability = [scores, 1 - scores, scores / 20, 1][seed % 4]
    is_positive = generator.random(row_count) < probability
    test_scores = np.float32([1e-4, 1, *scores[:5], *generator.random(5)])

    def fit_isotonic(score, label):
        all_scores = np.append(scores, score).astype(float)
        return IsotonicRegression().fit_transform(all_scores, np.append(is_positive, label))[-1]

    expected = [[fit_isotonic(score, 0.0), fit_isotonic(score, 1.0)] for score in test_scores]
    np.testing.assert_allclose(
        compute_venn_abers_bounds(scores, is_positive, test_scores), expected, atol=1e-6
    )


@pytest.mark.parametrize(("exponent", "level_count"), [(1, 10**6), (49, 10**6), (1, 5)])
def test_venn_abers_probability_for_true_label_is_calibrated(exponent, level_count):
    """Calibration is exact under leave-one-out evaluation."""
    generator = np.random.default_rng(exponent)
    scores = np.float32(np.ceil(generator.random(200) * level_count) / level_count)
    is_positive = generator.random(200) < scores**exponent
    predictions = np.array(
        [
            compute_venn_abers_bounds(np.delete(scores, row), np.delete(is_positive, row), score)[
                int(is_positive[row])
            ]
            for row, score in enumerate(scores)
        ]
    ).round(5)
    assert len(set(predictions)) > 1
    for prediction in set(predictions):
        assert is_positive[predictions == prediction].mean() == pytest.approx(prediction, abs=1e-4)


# Error probability per score, number of distinct scores, `max_error`, and minimum power.
ERROR_CURVES = {
    "falling": (0.4 * (1 - GRID), 4000, 0.1, 0.6),
    "tied": (0.4 * (1 - GRID), 12, 0.1, 0.6),
    "2% class": (np.where(GRID > 0.98, 0.03, 0.999), 4000, 0.3, 0.75),
    "wrong at the top": (np.where(GRID > 0.99, 0.5, 0.4 * (1 - GRID)), 4000, 0.1, 0.35),
    "wavy": (0.1 + 0.09 * np.cos(40 * (1 - GRID)) + 0.004 * (GRID < 0.5), 4000, 0.1, 0),
    "just too wrong": (np.full(4000, 0.101), 4000, 0.1, 0),
}


@pytest.mark.slow_except("falling")
@pytest.mark.parametrize("name", ERROR_CURVES)
def test_error_rate_of_accepted_rows_holds_with_assurance(name):
    error_probabilities, level_count, max_error, min_power = ERROR_CURVES[name]
    scores, generator = np.floor(GRID * level_count), np.random.default_rng(0)
    failed, acceptance_rates = [], []
    for _ in range(300):
        indices = generator.integers(len(GRID), size=2000)
        curve = ErrorCurve.from_scores(
            scores[indices], generator.random(2000) < error_probabilities[indices]
        )
        is_accepted = scores >= curve.compute_threshold(ErrorRateTarget(max_error, 0.1))
        failed.append(is_accepted.any() and error_probabilities[is_accepted].mean() > max_error)
        acceptance_rates.append(is_accepted.mean())
    assert_failure_rate(
        failed, 0.1, min_failure_rate=0.01 if name in ("falling", "just too wrong") else 0
    )
    error_rates = error_probabilities[::-1].cumsum() / np.arange(1, 4001)
    assert np.mean(acceptance_rates) >= min_power * np.mean(error_rates <= max_error)


def test_fixed_sequence_stops_at_first_failure_and_propagates_alpha():
    p_values = np.array([0.0, 0.05, 0.05, 0.09, 0.2, 0.0, 0.06, 0.0])
    actual = run_fixed_sequence_tests(
        p_values, np.array([2, 4, 7]), failure_probability=0.15 + 1e-9
    )
    assert actual.tolist() == [False, True, True, True, False, False, False, False]


def test_min_row_count_is_tight():
    target = ErrorRateTarget(0.05, 0.1)
    for row_count, expected in (
        (target.min_row_count, -np.inf),
        (target.min_row_count - 1, np.inf),
    ):
        assert (
            ErrorCurve.from_scores(GRID[:row_count], np.zeros(row_count, bool)).compute_threshold(
                target
            )
            == expected
        )


def test_required_row_count_estimate_is_sufficient_and_within_factor_4():
    def make_error_curve(row_count):
        return ErrorCurve.from_scores(np.ones(row_count), np.arange(row_count) % 25 == 12)

    target = ErrorRateTarget(0.05, 0.1)
    required_count = int(make_error_curve(200).estimate_required_row_count(target))
    assert make_error_curve(required_count).compute_threshold(target) == -np.inf
    assert make_error_curve(required_count // 4).compute_threshold(target) == np.inf
    assert make_error_curve(200).estimate_required_row_count(ErrorRateTarget(0.03, 0.1)) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(("positive_rate", "level_count"), [(0.5, 10**6), (0.02, 10**6), (0.5, 4)])
def test_false_discovery_rate_is_bounded(positive_rate, level_count):
    generator, false_discovery_rates, recalls = np.random.default_rng(0), [], []
    for _ in range(300):
        is_positive = generator.random(2000) < positive_rate
        scores = np.round((generator.normal(size=2000) + 3.5 * is_positive) * level_count)
        p_values = compute_selection_p_values(scores[1000:], scores[:1000], ~is_positive[:1000])
        selected, is_positive = run_benjamini_hochberg(p_values, 0.2), is_positive[1000:]
        false_discovery_rates.append((selected & ~is_positive).sum() / max(selected.sum(), 1))
        recalls.append(selected[is_positive].mean())
    assert_coverage(false_discovery_rates, 0.8, over=0.035)
    assert np.mean(recalls) > 0.7


def test_benjamini_hochberg_matches_scipy():
    p_values = np.random.default_rng(0).random(500) ** 4
    for fdr in (0.01, 0.2):
        expected = stats.false_discovery_control(p_values) <= fdr
        np.testing.assert_array_equal(run_benjamini_hochberg(p_values, fdr), expected)
    assert run_benjamini_hochberg(np.array([0.1] * 3), 0.1).all()


@pytest.mark.parametrize(("confidence", "risk"), [(0.9, 0.05), (0.5, 0.3), (0.99, 0.1)])
def test_assured_rank_is_minimal_under_beta_distribution(confidence, risk):
    counts = np.arange(600)
    ranks = compute_assured_ranks(counts, confidence, risk)
    is_finite = ranks <= counts
    assert is_finite.argmax() == compute_min_assured_count(confidence, risk)
    assert (ranks[~is_finite] == counts[~is_finite] + 1).all()
    ranks, counts = ranks[is_finite], counts[is_finite]
    assert (stats.beta.cdf(confidence, ranks, counts + 1 - ranks) <= risk).all()
    assert (stats.beta.cdf(confidence, ranks - 1, counts + 2 - ranks) > risk).all()


@pytest.mark.parametrize(
    ("group_size", "level_count", "min_failure_rate"),
    [(1, 10**6, 0.05), (1, 45, 0.01), (3, 10**6, 0.005)],
)
def test_assured_coverage_holds_in_each_category(group_size, level_count, min_failure_rate):
    generator, category_count, group_count = np.random.default_rng(0), 500, 200
    groups = np.arange(category_count * group_count * group_size) // group_size
    values = (
        np.ceil(generator.random(category_count * group_count) * level_count)[groups] / level_count
    )
    calibrator = RankCalibrator.from_scores(
        CalibrationScores(values[None], groups // group_count, category_count, groups)
    )
    thresholds = calibrator.make_assured_thresholds(
        (Fraction(9, 10),), np.zeros(1, int), Fraction(9, 10)
    )
    assert_failure_rate(thresholds.table[0] < 0.9 - 1e-6, 0.1, min_failure_rate)
    assert thresholds.table.mean() < 0.945
