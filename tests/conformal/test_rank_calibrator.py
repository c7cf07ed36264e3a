"""Conformal ranks and thresholds, with groups, categories and limits."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.ranks import (
    MAX_SCORE_COUNT,
    compute_ceil_products,
    compute_conformal_rank,
    parse_levels,
)
from tests.support.regression import calibrate_on_residuals

SINGLE_ROW = np.zeros((1, 1))


def compute_thresholds(scores, confidence, categories=0, groups=None):
    """Return thresholds of shape (levels, categories)."""
    categories = np.broadcast_to(categories, scores.shape).ravel()
    groups = np.arange(scores.size) if groups is None else groups
    calibrator = RankCalibrator.from_scores(
        CalibrationScores(scores.reshape(1, -1), categories, int(categories.max()) + 1, groups)
    )
    levels = parse_levels(confidence)
    return calibrator.make_thresholds(levels, np.zeros(len(levels), int)).table


@pytest.mark.parametrize(
    "score_count, confidence, threshold", [(6, 0.8, 6), (9, 0.9, 9), (19, 0.9, 18), (99, 0.9, 90)]
)
def test_threshold_is_score_at_conformal_rank(score_count, confidence, threshold):
    model = calibrate_on_residuals(np.arange(1.0, score_count + 1))
    for level in (confidence, np.float32(confidence)):
        np.testing.assert_allclose(
            model.predict_interval(SINGLE_ROW, level), [[-threshold, threshold]], 1e-5
        )


def test_too_few_scores_give_unbounded_interval_and_warn_with_required_count():
    model = calibrate_on_residuals(np.arange(1.0, 7))
    with pytest.warns(UserWarning, match="needs 9 calibration rows, but the model has 6"):
        np.testing.assert_array_equal(model.predict_interval(SINGLE_ROW, 0.9), [[-np.inf, np.inf]])


def test_coverage_with_six_scores_is_six_sevenths():
    scores = np.float32(np.random.default_rng(0).random((4000, 7)))
    actual = compute_thresholds(scores[:, :6], 0.8, np.arange(4000)[:, None])
    assert np.mean(scores[:, 6] <= actual[0]) == pytest.approx(6 / 7, abs=0.017)


@given(score_count=st.integers(1, 10**7), thousandths=st.integers(1, 999))
def test_conformal_rank_matches_integer_arithmetic(score_count, thousandths):
    (level,) = parse_levels(thousandths / 1000)
    assert level == Fraction(thousandths, 1000)
    assert compute_conformal_rank(score_count, level) == -(-(score_count + 1) * thousandths // 1000)


@given(total=st.integers(1, MAX_SCORE_COUNT), confidence=st.floats(1e-9, 1, exclude_max=True))
def test_ceil_products_are_exact_in_int32(total, confidence):
    levels = parse_levels([confidence, 0.9, 0.1 + 0.2])
    expected = [[math.ceil(total * level)] for level in levels]
    assert compute_ceil_products(np.int32([total]), levels).tolist() == expected
    assert (
        jax.jit(lambda t: compute_ceil_products(t, levels))(np.int32([total])).tolist() == expected
    )


def test_ranks_are_exact_with_millions_of_scores():
    actual = compute_thresholds(np.arange(1, 3_000_000, dtype=np.float32), [0.9, 0.999])
    np.testing.assert_array_equal(actual[:, 0], [2_700_000, 2_997_000])


@given(seed=st.integers(0, 10**6), percent=st.integers(1, 99))
def test_each_group_has_exactly_unit_weight(seed, percent):
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(29), generator.integers(1, 9, 29))
    scores = np.float32(generator.permutation(len(groups)))
    categories = generator.permutation(len(groups)) % 2
    actual = compute_thresholds(scores, percent / 100, categories, groups)[0]
    for category in (0, 1):
        row_indices = [row for row in np.argsort(scores) if categories[row] == category]
        cumulative_weights = np.cumsum(
            [Fraction(1, int((groups == groups[row]).sum())) for row in row_indices]
        )
        is_reached = cumulative_weights >= Fraction(percent, 100) * (cumulative_weights[-1] + 1)
        assert actual[category] == (
            scores[row_indices][is_reached][0] if is_reached.any() else np.inf
        )


def test_rank_counts_groups():
    residuals = np.arange(1.0, 28)
    model = calibrate_on_residuals(residuals, groups=np.arange(27) // 3)
    np.testing.assert_allclose(
        model.predict_interval(SINGLE_ROW, [0.5, 0.9])[:, 0, 1], [15, 27], 1e-5
    )
    assert model.predict_p_values(SINGLE_ROW, 25) == pytest.approx(0.2)
    assert model.predict_cdf(SINGLE_ROW, 3) == pytest.approx(0.15)
    with pytest.warns(UserWarning, match="needs 9 calibration groups, but the model has 5"):
        unbounded = calibrate_on_residuals(
            np.arange(150.0), groups=np.arange(150) // 30
        ).predict_interval(SINGLE_ROW)
    np.testing.assert_array_equal(unbounded, [[-np.inf, np.inf]])


def test_quantile_levels_are_calibrated_per_tail():
    with pytest.warns(UserWarning, match="needs 19"):
        bounds = calibrate_on_residuals(np.arange(-5.0, 13)).predict_quantiles(
            SINGLE_ROW, [0.05, 0.95]
        )
    np.testing.assert_array_equal(bounds, [[-np.inf, np.inf]])
    bounds = calibrate_on_residuals(np.arange(-5.0, 14)).predict_quantiles(SINGLE_ROW, [0.05, 0.95])
    np.testing.assert_allclose(bounds, [[-5, 13]], 1e-5)


def test_p_values_and_cdf_count_tied_scores():
    residuals = np.random.default_rng(0).integers(-9, 9, size=60) / 10
    candidates = np.r_[residuals, residuals + 0.05, -np.inf, np.inf]
    model, rows = calibrate_on_residuals(residuals), np.zeros((len(candidates), 1))
    greater_equal_counts = (np.abs(residuals) >= np.abs(candidates)[:, None] - 1e-12).sum(axis=1)
    np.testing.assert_array_equal(
        model.predict_p_values(rows, candidates), (1 + greater_equal_counts) / 61
    )
    less_equal_counts = (residuals <= candidates[:, None]).sum(axis=1)
    expected = np.r_[(less_equal_counts[:-2] + 0.5) / 61, 0, 1]
    np.testing.assert_array_equal(model.predict_cdf(rows, candidates), expected)


def test_single_undersized_category_is_pooled_with_warning():
    model = calibrate_on_residuals(np.arange(1.0, 49), ["few"] * 12 + ["many"] * 36)
    with pytest.warns(UserWarning, match="category 'few' has 12.*not guaranteed"):
        intervals = model.predict_interval(np.zeros((2, 1)), 0.95, categories=["few", "many"])
    np.testing.assert_allclose(intervals, [[-47, 47], [-48, 48]], 1e-5)


def test_unseen_category_is_unbounded_with_warning():
    model = calibrate_on_residuals(np.arange(40.0), np.array(["A", None] * 20))
    with pytest.warns(UserWarning, match="category 'C'"):
        intervals = model.predict_interval(np.zeros((3, 1)), categories=np.array(["C", "A", None]))
    np.testing.assert_allclose(intervals[:, 1], [np.inf, 36, 37], 1e-5)
    with pytest.raises(ValueError, match="Pass each row's label"):
        model.predict_interval(SINGLE_ROW)
    with pytest.raises(ValueError, match="without categories"):
        calibrate_on_residuals(np.arange(40.0)).predict_interval(SINGLE_ROW, categories=["A"])


def test_limits_clip_intervals_p_values_and_cdf():
    model = calibrate_on_residuals(np.arange(1.0, 20), limits=(0, None))
    np.testing.assert_allclose(model.predict_interval(SINGLE_ROW), [[0, 18]], 1e-5)
    assert model.predict_p_values(SINGLE_ROW, -1) == model.predict_cdf(SINGLE_ROW, -1) == 0
    with pytest.raises(ValueError, match="outside limits"):
        calibrate_on_residuals(np.arange(-1.0, 20), limits=(0, None))


@given(seed=st.integers(0, 10**6))
def test_band_widened_by_target_score_contains_target(seed):
    generator = np.random.default_rng(seed)
    low, targets = np.float32(
        generator.normal(size=(2, 500)) * 10.0 ** generator.integers(-4, 4, 500)
    )
    width, scale, skew = np.float32(generator.random((3, 500)))
    band = Band(low, low, low + width * (seed % 2), scale + 1e-3, 1.8 * skew - 0.9)
    lower, upper = band.widen(band.score(targets))
    assert ((lower <= targets) & (targets <= upper)).all()
    np.testing.assert_allclose(*band.widen(np.float32(-1e9)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("confidence", [0, 1, 90, np.nan, [], "0.9", None, [[0.9]]])
def test_confidence_outside_open_unit_interval_is_rejected(confidence):
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        parse_levels(confidence)
