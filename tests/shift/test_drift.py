"""`drift_test` and its test martingales."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression

import jaxcp
from jaxcp.shift import martingales
from jaxcp.shift.drift_statistics import compute_feature_log_capitals
from jaxcp.shift.martingales import compute_log_capital, compute_sequential_p_values
from tests import version_1
from tests.support.regression import make_forest, make_regression_data

ROW_COUNT = 1000
TRAINING_DATA, (X, Y) = make_regression_data(ROW_COUNT), make_regression_data(ROW_COUNT, seed=1)
IS_AFTER_CHANGE = np.arange(ROW_COUNT) >= 600
BETS = {
    name: getattr(martingales, name)
    for name in ("CLASS_SCORE_BETS", "SIGNED_SCORE_BETS", "FEATURE_BETS")
}


def fit_regressor(X, y, **arguments):
    return jaxcp.ConformalRegressor(make_forest(), method="absolute").fit(X, y, **arguments)


@pytest.fixture(scope="module")
def model():
    return fit_regressor(*TRAINING_DATA)


@pytest.mark.parametrize("row_count", [1, 2, 64, 333])
def test_sequential_p_values_rank_each_value_among_predecessors(row_count):
    values = np.random.default_rng(row_count).normal(size=10 + row_count)
    actual = compute_sequential_p_values(values[:10], values[10:], np.random.default_rng(0))
    expected_ranks = [np.sum(values[:index] < values[index]) for index in range(10, len(values))]
    assert np.floor(actual * np.arange(11, len(values) + 1)).tolist() == expected_ranks


def test_ties_and_missing_values_give_uniform_p_values():
    values = np.random.default_rng(0).choice([0.0, 1.0, np.nan], 5000, p=[0.8, 0.1, 0.1])
    p_values = compute_sequential_p_values(values[:5], values[5:], np.random.default_rng(1))
    assert scipy.stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("name", BETS)
def test_bets_have_unit_mean_and_capital_is_sum_of_stakes(name):
    bets, normals = BETS[name], np.linspace(-20, 20, 400_001)
    for bet in bets:
        mean = np.trapezoid(np.exp(bet(normals)) * scipy.stats.norm.pdf(normals), normals)
        assert mean == pytest.approx(1, abs=1e-4)

    p_values = np.random.default_rng(0).random(60) ** 0.5
    unstaked, stakes, expected = 1.0, np.zeros(len(bets)), []
    for row, normal in enumerate(scipy.stats.norm.ppf(p_values)):
        remaining = (1 - martingales.INITIAL_STAKE) / (
            1 + row / martingales.STAKE_DECAY_ROW_COUNT
        ) ** 0.5
        payoffs = np.exp([bet(np.array([normal]))[0] for bet in bets])
        stakes, unstaked = (stakes + (unstaked - remaining) / len(bets)) * payoffs, remaining
        expected.append(unstaked + stakes.sum())
    np.testing.assert_allclose(np.exp(compute_log_capital(p_values, bets)), expected)


def test_interval_bets_have_unit_mean_and_capital_is_sum_of_stakes():
    payoffs, priors = martingales.make_interval_bets()
    np.testing.assert_allclose([*payoffs.mean(axis=0), priors.sum()], 1)
    p_values = np.random.default_rng(0).random(60) ** 2
    # The reference implementation gives equal stakes, so each bet is evaluated alone.
    bins = (p_values * martingales.BIN_COUNT).astype(int)
    capitals = [
        compute_log_capital(p_values, [lambda _, bet=bet: np.log(bet[bins])]) for bet in payoffs.T
    ]
    actual = martingales.compute_interval_log_capital(p_values)
    np.testing.assert_allclose(np.exp(actual), priors @ np.exp(capitals))
    assert np.isfinite(martingales.compute_interval_log_capital(np.ones(5000))).all()


@pytest.mark.slow
@pytest.mark.parametrize("is_text", [False, True])
def test_feature_false_alarm_rate_is_bounded(is_text):
    """A long-tailed text column has unseen labels in new rows, which are encoded as NaN."""
    generator, max_log_capitals = np.random.default_rng(0), []
    for _ in range(200):
        reference, values = np.split(generator.zipf(1.5, (900, 1)).astype(float), [300])
        if is_text:
            values[~np.isin(values, reference)] = np.nan
        (capital,) = compute_feature_log_capitals(
            np.sort(reference, axis=0), values, [is_text], generator
        )
        max_log_capitals.append(capital.max())
    assert 0.02 < np.mean(np.exp(max_log_capitals) >= 5) <= 0.2


@pytest.mark.slow
def test_score_false_alarm_rate_is_bounded():
    generator, max_log_capitals = np.random.default_rng(0), []
    for _ in range(1000):
        scores = generator.standard_cauchy(600).round()
        p_values = compute_sequential_p_values(scores[:100], scores[100:], generator)
        max_log_capitals.append(compute_log_capital(p_values, martingales.SIGNED_SCORE_BETS).max())
    for rate in 0.05, 0.2:
        assert rate / 5 < np.mean(np.exp(max_log_capitals) >= 1 / rate) <= rate


@pytest.mark.parametrize("change_index", [0, 10_000])
def test_detection_delay_is_at_most_that_of_crepes(change_index):
    crepes_martingales = pytest.importorskip("crepes.martingales")
    baselines, delays = (crepes_martingales.SimpleJumper(), crepes_martingales.SleeperStayer()), []
    for seed in range(5):
        generator = np.random.default_rng(seed)
        scores = generator.normal(size=change_index + 400) + (
            np.arange(change_index + 400) >= change_index
        )
        p_values = compute_sequential_p_values(generator.normal(size=500), scores, generator)
        jaxcp_delay = np.argmax(
            compute_log_capital(p_values, martingales.SIGNED_SCORE_BETS) >= np.log(100)
        )
        delays.append([jaxcp_delay, *(baseline.apply(p_values, c=100) for baseline in baselines)])
    jaxcp_delay, *baseline_delays = np.median(delays, axis=0) - change_index
    assert 5 < jaxcp_delay <= min(baseline_delays)


def binarize_targets(y):
    return np.where(y > 2, "high", "low")


DATA_TRANSFORMS = {
    "plain": lambda X, y: (X, y),
    "ties": lambda X, y: (X.round(), y.round()),
    "exact": lambda X, y: (X, (X[:, 0] > 0.5) * 1.0),
    "gaps and outliers": lambda X, y: (np.where(X < 0.2, np.nan, X), y**7),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA_TRANSFORMS)
def test_exchangeable_rows_rarely_alarm_with_oob_calibration(name):
    model, reports = (
        fit_regressor(*DATA_TRANSFORMS[name](*TRAINING_DATA), groups=np.arange(ROW_COUNT)),
        [],
    )
    for seed in range(1, 7):
        X, y = DATA_TRANSFORMS[name](*make_regression_data(ROW_COUNT, seed=seed))
        reports.append(jaxcp.drift_test(model, X, y, false_alarm_rate=0.05, random_state=seed))
    assert sum(report.alarm is not None for report in reports) <= 1
    assert sum(bool(report.features) for report in reports) <= 1
    assert jaxcp.drift_test(model, X, y + np.std(y) * IS_AFTER_CHANGE).alarm >= 600


@pytest.mark.parametrize("change", [1, -1, "spread"])
def test_residual_shift_alarms_within_50_rows(model, change):
    noise = Y - 4 * X[:, -1]
    y = Y + IS_AFTER_CHANGE * (2 * noise if change == "spread" else change)
    report = jaxcp.drift_test(model, X, y)
    assert 600 <= report.alarm < 650 and report.p_value < 1e-9 and report.features == ()
    # The evidence on a prefix of the stream does not depend on later rows.
    prefix_report = jaxcp.drift_test(model, X[:900], y[:900])
    np.testing.assert_allclose(prefix_report.evidence, report.evidence[:900], atol=1e-3)


def test_classifier_drift_is_tested_per_category():
    forest = RandomForestClassifier(30, random_state=0)
    model = jaxcp.ConformalClassifier(forest, class_conditional=True)
    model.fit(
        TRAINING_DATA[0],
        binarize_targets(TRAINING_DATA[1]),
        categories=TRAINING_DATA[0][:, 0] > 0.5,
    )
    unshifted, shifted = (
        jaxcp.drift_test(model, X, binarize_targets(y), categories=X[:, 0] > 0.5)
        for y in (Y, np.where(IS_AFTER_CHANGE, 4 - Y, Y))
    )
    assert unshifted.alarm is None and unshifted.p_value > 0.05
    assert 600 <= shifted.alarm < 650


def test_report_lists_shifted_features():
    def make_frame(X, start):
        towns = np.array(list("abcdefgh"))[(8 * X[:, 2]).astype(int)]
        days = pd.date_range(start, periods=ROW_COUNT)
        return pd.DataFrame({"area": X[:, 0], "age": X[:, 1], "town": towns, "day": days})

    model, new_frame = (
        fit_regressor(make_frame(TRAINING_DATA[0], "2020"), TRAINING_DATA[1]),
        make_frame(X, "2024"),
    )
    assert jaxcp.drift_test(model, new_frame).alarm is None
    new_frame.loc[IS_AFTER_CHANGE, "age"] = np.nan
    new_frame.loc[IS_AFTER_CHANGE & (X[:, 3] < 0.3), "town"] = "d"
    report = jaxcp.drift_test(model, new_frame)
    assert report.features == ("age", "town") and 600 <= report.alarm < 620


def test_non_monotone_feature_changes_are_detected():
    def make_frame(X, labels):
        shops = np.array(list(labels))[(len(labels) * X[:, 2]).astype(int)]
        return pd.DataFrame({"area": X[:, 0], "age": X[:, 1], "shop": shops, "price": X[:, 3]})

    model = fit_regressor(make_frame(TRAINING_DATA[0], "abcdefg"), TRAINING_DATA[1])
    assert jaxcp.drift_test(model, make_frame(X, "abcdefg")).features == ()
    report = jaxcp.drift_test(model, make_frame(X, "abcefg"))
    assert report.features == ("shop",) and report.alarm < 400
    rounded = make_frame(X, "abcdefg").round({"age": 1})
    assert jaxcp.drift_test(model, rounded).features == ("age",)


def test_drift_test_of_online_uses_wrapped_model(model):
    actual = jaxcp.drift_test(jaxcp.Online(model), X, Y)
    np.testing.assert_array_equal(actual.evidence, jaxcp.drift_test(model, X, Y).evidence)


def test_drift_test_counts_each_group_once(model):
    noise = np.random.default_rng(0).normal(size=50).repeat(20)
    y, groups = 4 * X[:, -1] + (0.2 + X[:, 0]) * noise, np.arange(ROW_COUNT) // 20
    assert jaxcp.drift_test(model, X, y).alarm is not None
    assert jaxcp.drift_test(model, X, y, groups=groups).alarm is None
    assert jaxcp.drift_test(model, X, y + 3, groups=groups).alarm % 20 == 0


def test_version_1_model_tests_scores_and_rejects_feature_tests():
    model = jaxcp.load(version_1.FOLDER / "absolute.jaxcp")
    rows, _ = version_1.sales(12, seed=1)
    report = jaxcp.drift_test(model, rows, model.predict(rows) + 100)
    assert report.alarm is not None and report.features is None
    for call in jaxcp.drift_test, type(model).reweight:
        with pytest.raises(ValueError, match=r"release 0\.1\.0.*recalibrate"):
            call(model, rows)


def test_invalid_input_raises_with_hint(model):
    featureless_model = jaxcp.ConformalRegressor(
        LinearRegression(), method="absolute", calibration="split"
    )
    for message, call in {
        "was fitted on": lambda: jaxcp.drift_test(model, *TRAINING_DATA),
        "NaN": lambda: jaxcp.drift_test(model, X, np.where(IS_AFTER_CHANGE, np.nan, Y)),
        "one value for each row": lambda: jaxcp.drift_test(model, X, Y[1:]),
        "empty": lambda: jaxcp.drift_test(model, X[:0]),
        "false_alarm_rate": lambda: jaxcp.drift_test(model, X, false_alarm_rate=5),
        "none to compare": lambda: jaxcp.drift_test(featureless_model.fit(*TRAINING_DATA), X),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
