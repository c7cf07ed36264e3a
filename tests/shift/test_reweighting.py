"""`reweight`, and `recalibrate` with weights or after a shift in level."""

import math

import jax
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.conformal.bias_shift import estimate_bias_shift
from jaxcp.conformal.calibrators.weighted import compute_effective_sample_size
from jaxcp.shift.density_ratio import estimate_density_ratio
from tests.support.regression import assert_coverage, is_covered, make_forest

ROW_COUNT, LEVELS = 1000, [0.3, 0.9]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make_data(seed, shift=0.0, row_count=ROW_COUNT):
    """Feature 0 determines the noise scale, and its mean is `shift`."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(row_count, 4)) + np.array([shift, 0, 0, 0])
    X[:, 2] = np.where(X[:, 2] < -1, np.nan, X[:, 2].round())
    return X, 2 * X[:, 1] + np.exp(0.7 * X[:, 0]) * generator.normal(size=row_count)


def compute_true_ratio(X):
    return np.exp(0.7 * X[:, 0])


X, Y = make_data(1)
X_shifted, y_shifted = make_data(2, shift=0.7)


@pytest.fixture(scope="module")
def forest():
    return make_forest().fit(*make_data(0))


@pytest.fixture
def model(forest):
    frozen = FrozenEstimator(forest)
    return jaxcp.ConformalRegressor(frozen, method="absolute", calibration="split").fit(X, Y)


def compute_weighted_threshold(scores, weights, new_weight, confidence):
    order = np.argsort(scores)
    is_reached = weights[order].cumsum() >= confidence * (weights.sum() + new_weight)
    return scores[order][is_reached.argmax()] if is_reached.any() else np.inf


def test_reweighted_outputs_match_reference(model):
    residuals, weights = Y - model.predict(X), compute_true_ratio(X)
    X_test = np.vstack([X_shifted[:-1], [12, 0, 0, 0]])
    reweighted, centers = (
        model.reweight(X_shifted, weights=compute_true_ratio),
        model.predict(X_test),
    )
    test_weights = compute_true_ratio(X_test)

    def compute_thresholds(scores, level):
        return np.array(
            [compute_weighted_threshold(scores, weights, weight, level) for weight in test_weights]
        )

    def assert_mostly_equal(actual, expected):
        """Weights are quantized to integers, which occasionally changes a rank by 1."""
        assert np.isclose(actual, expected, atol=1e-3).mean() > 0.99
        np.testing.assert_allclose(actual, expected, atol=0.2)

    for level, actual in zip(LEVELS, reweighted.predict_interval(X_test, LEVELS), strict=True):
        assert_mostly_equal(actual[:, 1] - centers, compute_thresholds(np.abs(residuals), level))
        assert np.isinf(actual[-1]).all()
    low, high = reweighted.predict_quantiles(X_test, [0.1, 0.8]).T - centers[None]
    assert_mostly_equal(low, -compute_thresholds(-residuals, 0.9))
    assert_mostly_equal(high, compute_thresholds(residuals, 0.8))

    total_weights = weights.sum() + test_weights
    p_values = (weights[np.abs(residuals) >= 1].sum() + test_weights) / total_weights
    np.testing.assert_allclose(
        reweighted.predict_p_values(X_test, centers + 1), p_values, atol=1e-4
    )
    cdf = (weights[residuals <= 1].sum() + test_weights / 2) / total_weights
    np.testing.assert_allclose(reweighted.predict_cdf(X_test, centers + 1), cdf, atol=1e-4)
    assert reweighted.effective_rows_ == pytest.approx(
        weights.sum() ** 2 / (weights**2).sum(), 1e-4
    )
    assert model.effective_rows_ == ROW_COUNT


@pytest.mark.slow
def test_reweighting_restores_coverage_under_covariate_shift(model):
    miscoverage_rates = []
    for seed in range(12):
        model.recalibrate(*make_data(100 + seed))
        X_test, y = make_data(200 + seed, shift=0.7)
        models = model, model.reweight(X_test, weights=compute_true_ratio), model.reweight(X_test)
        miscoverage_rates.append(
            [1 - is_covered(m.predict_interval(X_test, LEVELS), y).mean(1) for m in models]
        )
    for level, (unweighted, exact, estimated) in zip(
        LEVELS, np.transpose(miscoverage_rates), strict=True
    ):
        assert unweighted.mean() > 1 - level + 0.04
        assert_coverage(exact, level, over=0.005)
        assert estimated.mean() == pytest.approx(exact.mean(), abs=0.01)


@pytest.mark.slow
def test_estimated_weights_are_nearly_uniform_without_shift(model):
    reweighted = model.reweight(X_shifted).reweight(make_data(3)[0])
    assert reweighted.effective_rows_ > 0.97 * ROW_COUNT
    widths = [
        np.diff(candidate.predict_interval(X_shifted, LEVELS)).mean(1)
        for candidate in (reweighted, model)
    ]
    np.testing.assert_allclose(*widths, rtol=0.03)


@pytest.mark.slow
def test_density_ratio_ignores_unshifted_features():
    X_source, X_target = np.random.default_rng(0).normal(size=(2, 200, 150))
    ratio = estimate_density_ratio(X_source, np.ones(200), X_target)
    terms = [
        np.interp(*arguments)
        for arguments in zip(X_source.T, ratio.knots, ratio.knot_values, strict=True)
    ]
    assert compute_effective_sample_size(np.exp(sum(terms))) > 180


@pytest.mark.slow
def test_sets_are_reweighted_per_category():
    def make_labeled_data(seed, shift=0.0):
        X, y = make_data(seed, shift, 4 * ROW_COUNT)
        return X, np.digitize(y, [-1, 1]), X[:, 3] > 0

    X_train, classes, categories = make_labeled_data(0)
    model = jaxcp.ConformalClassifier(RandomForestClassifier(30, max_depth=5), random_state=0)
    model.fit(X_train, classes, categories=categories)
    X_test, classes, categories = make_labeled_data(1, shift=0.7)
    unweighted, reweighted = (
        candidate.predict_set(X_test, 0.9, categories=categories)[np.arange(len(X_test)), classes]
        for candidate in (model, model.reweight(X_test))
    )
    assert unweighted.mean() < 0.87
    for mask in categories, ~categories:
        assert reweighted[mask].mean() == pytest.approx(0.9, abs=0.025)


def test_out_of_support_rows_warn(model):
    X_outlying = np.vstack([X_shifted[:800], X_shifted[800:] + np.array([8, 0, 0, 0])])
    reweighted = model.reweight(X_outlying, weights=compute_true_ratio)
    with pytest.warns(UserWarning, match="unbounded at confidence 0.9.*recalibrate") as records:
        unbounded = np.isinf(reweighted.predict_interval(X_outlying, LEVELS)[1, :, 1])
    assert f"Up to {math.ceil(100 * unbounded.mean())}%" in str(records[0].message)
    with pytest.warns(UserWarning, match="1,000 have an effective sample size"):
        model.reweight(make_data(3, shift=4)[0])


@pytest.mark.slow
def test_reweighted_model_supports_save_jit_and_drift_test(model, tmp_path):
    before = model.predict_interval(X_shifted, LEVELS)
    model.save(tmp_path / "plain", include_calibration_rows=True)
    reweighted = jaxcp.load(tmp_path / "plain").reweight(X_shifted)
    reweighted.save(tmp_path / "shifted")
    expected, loaded = (
        model.reweight(X_shifted).predict_interval(X_shifted, LEVELS),
        jaxcp.load(tmp_path / "shifted"),
    )
    assert (loaded.predict_interval(X_shifted, LEVELS) == expected).all()
    assert loaded.effective_rows_ == reweighted.effective_rows_
    assert (model.predict_interval(X_shifted, LEVELS) == before).all()
    jitted_intervals = jax.jit(lambda predictor, X: predictor.interval(X, LEVELS))(
        loaded.predictor_, X_shifted
    )
    np.testing.assert_allclose(jitted_intervals, expected, atol=1e-4)
    assert jaxcp.drift_test(model, X_shifted).features == (0,)
    assert jaxcp.drift_test(loaded, *make_data(3, shift=0.7)).alarm is None
    assert jaxcp.drift_test(loaded, make_data(3, shift=0.7)[0]).alarm is None
    with pytest.raises(TypeError, match="joblib"):
        model.reweight(X_shifted, weights=compute_true_ratio).save(tmp_path / "given")


def test_weighted_recalibrate_gives_test_row_max_weight(model, tmp_path):
    scores, weights = np.abs(Y - model.predict(X)), 7 * 0.99 ** np.arange(ROW_COUNT)[::-1]
    unweighted = model.predict_interval(X_shifted, LEVELS)
    model.recalibrate(X, Y, sample_weight=np.full(ROW_COUNT, 3))
    np.testing.assert_allclose(model.predict_interval(X_shifted, LEVELS), unweighted, atol=1e-6)
    model.recalibrate(X, Y, sample_weight=weights).save(tmp_path / "model")
    actual = (
        np.diff(jaxcp.load(tmp_path / "model").predict_interval(X_shifted, LEVELS))[:, 0, 0] / 2
    )
    expected = [compute_weighted_threshold(scores, weights, 7, level) for level in LEVELS]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert model.effective_rows_ == pytest.approx(199, abs=0.1)
    with pytest.warns(UserWarning, match="needs 199 calibration rows that weigh as much"):
        model.predict_interval(X_shifted, [0.3, 0.995])


@pytest.mark.slow
def test_weighted_model_rejects_guarantees_that_need_equal_weights(model):
    for weighted in (
        model.reweight(X_shifted),
        model.recalibrate(X, Y, sample_weight=compute_true_ratio(X)),
    ):
        for call in (
            lambda m: m.predict_interval(X_shifted, assurance=0.9),
            lambda m: m.select(X_shifted, above=0),
            lambda m: m.flag_surprises(X_shifted, y_shifted),
        ):
            with pytest.raises(ValueError, match="weight"):
                call(weighted)


def test_invalid_weights_raise_and_preserve_predictor(model):
    before = model.predictor_
    for error_type, message, call in [
        (
            TypeError,
            "function of the features",
            lambda: model.reweight(X_shifted, weights=np.ones(ROW_COUNT)),
        ),
        (ValueError, "not negative", lambda: model.reweight(X_shifted, weights=lambda X: X[:, 0])),
        (ValueError, "for each of 1000", lambda: model.reweight(X_shifted, weights=lambda X: 1.0)),
        (
            ValueError,
            "0 for every",
            lambda: model.reweight(X_shifted, weights=lambda X: X[:, 0] > 9),
        ),
        (ValueError, "needs 20 new rows", lambda: model.reweight(X_shifted[:5])),
        (ValueError, "not negative", lambda: model.recalibrate(X, Y, sample_weight=X[:, 0])),
        (ValueError, "one value", lambda: model.recalibrate(X, Y, sample_weight=[1, 2])),
    ]:
        with pytest.raises(error_type, match=message):
            call()
    assert model.predictor_ is before


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.45, 30])
def test_recalibrate_corrects_bias_shift_and_keeps_coverage(model, shift):
    """A shift of 0.45 is near the detection threshold."""
    X_test, y = make_data(3)
    baseline, miscoverage_rates, widths = model.predict_interval(X_test, LEVELS), [], []
    for seed in range(40):
        X_cal, targets = make_data(100 + seed, row_count=ROW_COUNT // 2)
        X_test, y = make_data(200 + seed)
        intervals = model.recalibrate(X_cal, targets + shift).predict_interval(X_test, LEVELS)
        miscoverage_rates.append(1 - is_covered(intervals, y + shift).mean(axis=1))
        widths.append(np.diff(intervals[1]).mean())
    for level, level_rates in zip(LEVELS, np.transpose(miscoverage_rates), strict=True):
        assert_coverage(level_rates, level, over=0.005)
    assert np.mean(widths) < 1.1 * np.diff(baseline[1]).mean()


def test_bias_shift_applies_to_all_outputs_and_is_saved(forest, tmp_path):
    settings = {"method": "absolute", "calibration": "split", "bins": 2, "random_state": 0}
    model = jaxcp.ConformalRegressor(FrozenEstimator(forest), **settings).fit(X, Y)
    before, (X_cal, y) = model.predict(X_shifted), make_data(3)
    assert (model.recalibrate(X_cal, y).predict(X_shifted) == before).all()
    model.recalibrate(X_cal, y + 30).save(tmp_path / "model")
    loaded = jaxcp.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict(X_shifted), before + 30, atol=0.4)
    np.testing.assert_allclose(
        loaded.predict_quantiles(X_shifted, [0.5, 0.8])[:, 0], before + 30, atol=0.5
    )
    assert loaded.predictor_.calibrator.get_sample_sizes().counts.min() > 300


def test_bias_shift_estimation_rows_are_not_scored():
    generator, groups = np.random.default_rng(0), np.arange(600) // 2
    residuals = 5 + generator.normal(size=600)
    shift, is_scored = estimate_bias_shift(residuals, groups, None)
    assert shift == pytest.approx(5, abs=0.2) and is_scored.sum() == 400
    assert (is_scored[::2] == is_scored[1::2]).all()
    assert estimate_bias_shift(np.where(is_scored, 1e6, residuals), groups, None).shift == shift
    skewed = generator.lognormal(size=600)
    for statistic in np.mean, np.median:
        assert estimate_bias_shift(skewed - statistic(skewed), groups, None).shift == 0
    recent = estimate_bias_shift(residuals * (groups >= 150), groups, 0.98 ** (300.0 - groups))
    assert recent.shift == pytest.approx(5, abs=0.6)
