"""`Online` and `backtest`. Shapes are reused, since each new one costs a compilation."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax import lax
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxcp
from jaxcp.evaluation.backtesting import backtest
from jaxcp.online.backtesting import SEGMENT_ROWS
from jaxcp.online.states import quantile_tracker
from jaxcp.online.states.learners import RidgeBank, RunningStandardizer
from jaxcp.runtime.compilation import programs
from tests import version_1
from tests.support.regression import is_covered, make_regression_data
from tests.support.streams import (
    BATCH_SIZE,
    TRAINING_DATA,
    X,
    Y,
    are_pytrees_equal,
    discretize_targets,
    make_batch_indices,
)

DELAY = 4
STEPS = np.arange(len(Y))
NOISE = Y - 4 * X[:, -1]


def fit_regressor(
    transform_targets=lambda y: y, transform_features=lambda X: X, row_count=4000, **settings
):
    X_train, targets = make_regression_data(row_count)
    settings = {"method": "linear", "calibration": "split", "random_state": 0} | settings
    return jaxcp.ConformalRegressor(LinearRegression(), **settings).fit(
        transform_features(X_train), transform_targets(targets)
    )


@pytest.fixture(scope="module")
def model():
    return fit_regressor()


@pytest.fixture(scope="module")
def classifier():
    X_train, y = make_regression_data(4000)
    model = jaxcp.ConformalClassifier(LogisticRegression(), calibration="split", random_state=0)
    return model.fit(X_train, discretize_targets(y))


STREAMS = {
    "jumps": Y + 8 * (STEPS // 2000 % 2),
    "growth": (Y + 5) * np.exp(STEPS / 1500),
    "bursts": Y + NOISE * 5 * (STEPS // 500 % 2),
    "turning": Y + 6 * np.sin(STEPS / 400) * X[:, 1],
    "cauchy": Y + np.random.default_rng(2).standard_cauchy(len(Y)),
    "counts": np.random.default_rng(3).poisson(1 + STEPS / 1000).astype(float),
}


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.2, 0.9, 0.99])
@pytest.mark.parametrize("name", STREAMS)
def test_drifting_streams_reach_nominal_coverage(model, name, confidence):
    result = backtest(model, X, STREAMS[name], confidence, batch=BATCH_SIZE)
    assert np.isfinite(result.online.answers).all()
    assert result.online.covered.mean() == pytest.approx(confidence, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMS)
def test_delayed_labels_preserve_coverage(model, name):
    result = backtest(model, X, STREAMS[name], batch=BATCH_SIZE, delay=DELAY)
    assert result.online.covered.mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jumps", "turning"])
def test_bias_correction_keeps_intervals_narrow(model, name):
    baseline_width = backtest(model, X, Y, batch=BATCH_SIZE).static.sizes.mean()
    assert (
        np.median(backtest(model, X, STREAMS[name], batch=BATCH_SIZE).online.sizes)
        < 1.3 * baseline_width
    )


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.2, 0.9, 0.99])
@pytest.mark.parametrize("exponent", [1, 3], ids=["normal", "heavy"])
def test_interval_score_is_near_static_on_exchangeable_rows(exponent, confidence):
    X_train, y = TRAINING_DATA
    y_train = 4 * X_train[:, -1] + (y - 4 * X_train[:, -1]) ** exponent
    y_stream = 4 * X[:, -1] + NOISE**exponent
    summary = backtest(
        fit_regressor(lambda _: y_train), X, y_stream, confidence, batch=BATCH_SIZE
    ).summary()
    assert (
        0.9 < summary.at["online", "interval score"] / summary.at["static", "interval score"] < 1.03
    )
    assert summary.at["online", "coverage"] == pytest.approx(confidence, abs=0.005)


def test_miscoverage_is_balanced_between_tails_for_skewed_errors(model):
    y = 4 * X[:, -1] + np.random.default_rng(0).exponential(size=len(Y)) ** 2
    lower, upper = backtest(model, X, y, batch=BATCH_SIZE).online.answers[2000:].T
    assert np.mean(y[2000:] < lower) == pytest.approx(0.05, abs=0.012)
    assert np.mean(y[2000:] > upper) == pytest.approx(0.05, abs=0.012)


@pytest.mark.parametrize("delay", [0, 300])
@pytest.mark.parametrize("radius", [3.0, 1e6])
def test_adversarial_miscoverage_is_within_theoretical_bound(delay, radius):
    """The adversary forces a miss if the margin is below `radius`, and all scores are 0."""
    step_count, initial_state = (
        200_000,
        jax.tree.map(jax.numpy.asarray, quantile_tracker.QuantileTracker.create(0.9, [0.0])),
    )

    def run_step(carry, index):
        state, pending = carry
        missed = state.compute_thresholds()[0] - state.quantiles[0] < radius
        pending = pending.at[(index + delay) % 301].set(missed)
        return (state.update(0 * state.quantiles, pending[index % 301]), pending), missed

    (final_state, _), missed = lax.scan(
        run_step, (initial_state, np.zeros(301, bool)), np.arange(step_count)
    )
    bound = (
        final_state.settings.knee
        * float(final_state.compute_integral_scale())
        * np.arcsinh(radius / final_state.settings.knee)
        + delay
        + 1
    )
    excess = np.asarray(missed)[: step_count - delay].sum() - 0.1 * (step_count - delay)
    assert 0.8 * bound < excess <= bound * 1.001  # the error integral is float32


@pytest.mark.slow
def test_long_run_coverage_holds_against_adaptive_adversary(model):
    """Each target lies 1e-3 outside its interval, on a random side, clipped to ±10."""
    online = jaxcp.Online(model)
    row = jax.tree.map(jax.numpy.asarray, online.stream.rows(X[:1], None))

    def run_step(state, is_above):
        issued = state.predict(row)
        target = jax.numpy.where(is_above, issued[:, 1] + 1e-3, issued[:, 0] - 1e-3).clip(-10, 10)
        in_interval = (issued[:, 0] <= target) & (target <= issued[:, 1])
        return state.update(row, target, issued), (in_interval, issued)

    sides = np.random.default_rng(0).random(20_000) < 0.5
    _, (in_interval, issued) = lax.scan(run_step, online.state, sides)
    assert np.isfinite(issued).all()
    assert not np.asarray(in_interval)[:20].any()
    assert np.mean(np.asarray(in_interval)) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("confidence", [0.2, 0.9])
@pytest.mark.parametrize("delay", [0, DELAY])
def test_sets_cover_after_class_drift(classifier, confidence, delay):
    result = backtest(
        classifier, X, discretize_targets(Y + 1.5), confidence, batch=BATCH_SIZE, delay=delay
    )
    assert result.static.covered.mean() < confidence - 0.03
    assert result.online.covered.mean() == pytest.approx(confidence, abs=0.015)
    assert result.online.sizes.mean() < 2.7


def test_initial_outputs_match_wrapped_model(model, classifier):
    actual = jaxcp.Online(model, 0.8).predict_table(X[:BATCH_SIZE])
    np.testing.assert_allclose(actual, model.predict_table(X[:BATCH_SIZE], 0.8), atol=1e-4)
    sets = jaxcp.Online(classifier, 0.8).predict_set(X[:BATCH_SIZE])
    assert (sets == classifier.predict_set(X[:BATCH_SIZE], 0.8)).all()


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, DELAY])
def test_backtest_matches_explicit_loop(model, delay):
    y, batches, online, issued = (
        STREAMS["turning"] + 3,
        make_batch_indices(40),
        jaxcp.Online(model),
        [],
    )
    for batch_index, rows in enumerate(batches):
        issued.append(online.predict_interval(X[rows]))
        if batch_index >= delay:
            delayed_rows = batches[batch_index - delay]
            online.update(
                X[delayed_rows], y[delayed_rows], issued[batch_index - delay] if delay else None
            )
    row_count = batches.size - 5  # the last batch is not full
    replayed = backtest(
        model, X[:row_count], y[:row_count], batch=BATCH_SIZE, delay=delay
    ).online.answers
    np.testing.assert_allclose(replayed, np.concatenate(issued)[:row_count], atol=2e-3)


def test_backtest_does_not_use_labels_before_delay(model):
    """The change spans the boundary between two segments."""
    change_index = SEGMENT_ROWS - BATCH_SIZE
    arrival_index = change_index + (DELAY + 1) * BATCH_SIZE
    original, changed = (
        backtest(model, X, y, batch=BATCH_SIZE, delay=DELAY).online.answers
        for y in (Y, Y + 50 * (change_index <= STEPS))
    )
    assert (original[:arrival_index] == changed[:arrival_index]).all()
    assert (original[arrival_index] != changed[arrival_index]).all()


@pytest.mark.slow
def test_out_of_order_labels_preserve_coverage(model):
    online, generator = jaxcp.Online(model), np.random.default_rng(0)
    y, issued, pending = STREAMS["jumps"] - 8, np.zeros((len(Y), 2)), np.zeros(0, int)
    for rows in make_batch_indices(128).reshape(32, -1):
        issued[rows] = online.predict_interval(X[rows])
        pending = generator.permutation(np.append(pending, rows))
        arrived, pending = np.split(pending, [min(64, len(pending) // 2)])
        online.update(X[arrived], y[arrived], issued[arrived])
    assert is_covered(issued[:2000], y[:2000]).mean() == pytest.approx(0.9, abs=0.04)


def test_tracker_integrates_errors_of_issued_intervals(model):
    online, rows = jaxcp.Online(model), slice(BATCH_SIZE)
    non_covering, covering = (
        np.add.outer(Y[rows], offsets) for offsets in ([0.01, 0.02], [-0.01, 0.01])
    )
    for issued, expected_error in (non_covering, 0.9 * BATCH_SIZE), (covering, -0.1 * BATCH_SIZE):
        frame = pd.DataFrame(issued, columns=["lower", "upper"]).assign(prediction=0.0)
        updated = copy.copy(online).update(X[rows], Y[rows], frame)
        assert updated.state.tracker.integrated_error == pytest.approx(expected_error, rel=1e-5)


def test_interval_score_is_scale_equivariant(model):
    y, feature_scales = STREAMS["turning"], np.array([1e-6, 1, 1e3, 1e9])
    rescaled = fit_regressor(lambda y: 1e9 + 1e4 * y, lambda X: X * feature_scales)
    expected = backtest(model, X, y, batch=BATCH_SIZE).summary().loc["online"]
    actual = (
        backtest(rescaled, X * feature_scales, 1e9 + 1e4 * y, batch=BATCH_SIZE)
        .summary()
        .loc["online"]
    )
    assert actual["interval score"] / 1e4 == pytest.approx(expected["interval score"], rel=0.01)


def test_limits_clip_intervals_and_boundary_target_is_covered():
    floored = fit_regressor(lambda y: np.maximum(y, 0.1), limits=(0.1, None))
    y = np.maximum(Y - 2, 0.1)
    result = backtest(floored, X, y, batch=BATCH_SIZE)
    assert result.online.answers.min() == 0.1
    assert result.online.covered.mean() == pytest.approx(0.9, abs=0.015)


def test_online_intervals_are_finite_when_static_ones_are_unbounded():
    result = backtest(fit_regressor(row_count=20), X, Y, batch=BATCH_SIZE)
    assert np.isinf(result.static.answers).all() and np.isfinite(result.online.answers).all()
    assert result.online.covered.mean() == pytest.approx(0.9, abs=0.012)


def test_state_recovers_from_constant_targets_and_outlier(model):
    y = np.where(STEPS < 4000, 2.0, Y)
    y[6000] = 1e11
    result = backtest(model, X, y, batch=BATCH_SIZE)
    assert result.online.covered[4000:].mean() == pytest.approx(0.9, abs=0.02)
    assert result.online.sizes[6200:].mean() < 1.2 * result.static.sizes.mean()


def test_ridge_bank_matches_weighted_least_squares():
    ridges, inputs = RidgeBank.create([10.0, 100.0], [[1.0] * 4, [3.0] * 4]), np.float32(X[:50])
    learned = lax.scan(lambda state, row: (state.update(*row), 0), ridges, (inputs, Y[:50]))[0]
    for actual, window, penalty in zip(
        learned.solve_coefficients().coefficients, (10, 100), (1, 3), strict=True
    ):
        weighted = X[:50].T * ((1 - 1 / window) ** STEPS[49::-1])[None]
        expected = np.linalg.solve(weighted @ X[:50] + penalty * np.eye(4), weighted @ Y[:50])
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_standardizer_handles_missing_constant_and_extreme_columns():
    with_missing = np.where(STEPS % 3, X[:, 0], np.nan)
    with_outlier = np.where(STEPS == 10, 3e38, X[:, 1])
    values = np.float32(
        np.c_[with_missing, np.nan * Y, 7 + 0 * Y, 3e38 * np.sign(NOISE), with_outlier]
    )

    def run_step(standardizer, row):
        return standardizer.update(row), standardizer.standardize(row)

    standardized = np.asarray(lax.scan(run_step, RunningStandardizer.create(5), values)[1])[500:]
    assert np.isfinite(standardized).all() and not standardized[:, 1:3].any()
    np.testing.assert_allclose(np.abs(standardized[:, [0, 4]]).mean(axis=0), [2 / 3, 1], atol=0.1)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_restored_state_resumes_exactly(model, classifier, is_classifier, tmp_path):
    wrapped, y = (classifier, discretize_targets(Y + 1)) if is_classifier else (model, Y + 3)
    online, (*earlier, last) = jaxcp.Online(wrapped, 0.8), make_batch_indices(5)
    for rows in earlier:
        online.update(X[rows], y[rows])
    online.save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 12_000
    copies = jaxcp.Online.load(tmp_path / "state", wrapped), pickle.loads(pickle.dumps(online))
    online.update(X[last], y[last])
    for restored in copies:
        with pytest.raises(ValueError, match="earlier update"):
            restored.update(X[rows], y[rows])
        assert are_pytrees_equal(restored.update(X[last], y[last]).state, online.state)
        assert (restored.confidence, restored.n_labels) == (0.8, 5 * BATCH_SIZE)


def test_state_file_is_validated_and_never_corrupted(model, tmp_path, monkeypatch):
    state_path, model_path = tmp_path / "state", tmp_path / "model"
    online = jaxcp.Online(model)
    online.save(state_path)
    model_path.write_bytes((version_1.FOLDER / "absolute.jaxcp").read_bytes())
    contents = state_path.read_bytes(), model_path.read_bytes()
    for message, call in {
        "another model": lambda: jaxcp.Online.load(state_path, fit_regressor(row_count=20)),
        "no online state": lambda: jaxcp.Online.load(model_path, model),
        "Online.load": lambda: jaxcp.load(state_path),
        "holds a model": lambda: online.save(model_path),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("The disk is full")))
    with pytest.raises(OSError, match="full"):
        online.update(X[:BATCH_SIZE], Y[:BATCH_SIZE]).save(state_path)
    assert (state_path.read_bytes(), model_path.read_bytes()) == contents


def test_update_compiles_once_and_state_size_is_constant(model):
    online = jaxcp.Online(model).update(X[:BATCH_SIZE], Y[:BATCH_SIZE])
    shapes, initial_misses = (
        jax.tree.map(np.shape, online.state),
        programs._get_jitted_function.cache_info().misses,
    )
    for row_count in range(1, BATCH_SIZE):
        online.update(X[100 * row_count :][:row_count], Y[100 * row_count :][:row_count])
    assert programs._get_jitted_function.cache_info().misses == initial_misses
    assert jax.tree.map(np.shape, online.state) == shapes


SECOND_BATCH = slice(BATCH_SIZE, 2 * BATCH_SIZE)
INVALID_UPDATES = {
    "NaN or infinity, first at row 3": (
        X[SECOND_BATCH],
        np.where(STEPS[:BATCH_SIZE] == 3, np.nan, Y[SECOND_BATCH]),
    ),
    "one value for each row": (X[SECOND_BATCH], Y[: BATCH_SIZE - 1]),
    "expecting 4 features": (X[SECOND_BATCH, :3], Y[SECOND_BATCH]),
    "earlier update": (X[:BATCH_SIZE][::-1], Y[:BATCH_SIZE][::-1]),
    "count twice": (X[: 2 * BATCH_SIZE], Y[: 2 * BATCH_SIZE]),
    "allow_repeats": (X[3:4], Y[3:4]),
    "was fitted on": (TRAINING_DATA[0][:200], TRAINING_DATA[1][:200]),
    "issued has shape": (X[SECOND_BATCH], Y[SECOND_BATCH], np.zeros((3, 2))),
    "issued holds NaN": (X[SECOND_BATCH], Y[SECOND_BATCH], np.full((BATCH_SIZE, 2), np.nan)),
    "end before they start": (X[SECOND_BATCH], Y[SECOND_BATCH], np.tile([1, 0], (BATCH_SIZE, 1))),
    "spreads from the training": (X[SECOND_BATCH], 1e30 + Y[SECOND_BATCH]),
}


@pytest.mark.parametrize("message", INVALID_UPDATES)
def test_invalid_update_raises_and_preserves_state(model, message):
    online = jaxcp.Online(model).update(X[:BATCH_SIZE], Y[:BATCH_SIZE])
    reference = copy.copy(online)
    with pytest.raises(ValueError, match=message):
        online.update(*INVALID_UPDATES[message])
    assert are_pytrees_equal(
        online.update(X[SECOND_BATCH], Y[SECOND_BATCH]).state,
        reference.update(X[SECOND_BATCH], Y[SECOND_BATCH]).state,
    )


def test_update_accepts_chance_duplicates_and_allow_repeats(model):
    online = jaxcp.Online(fit_regressor(np.round, np.round))
    for index in range(60):
        online.update(X[index : index + 1].round(), Y[index : index + 1].round())
    assert online.n_labels == 60
    online = jaxcp.Online(model).update(X[:1], Y[:1]).update(X[:0], Y[:0])
    assert online.update(X[:1], Y[:1], allow_repeats=True).n_labels == 2


def test_invalid_call_raises_with_hint(model, classifier):
    for error_type, message, call in [
        (TypeError, "Wrap it", lambda: jaxcp.Online(LinearRegression())),
        (ValueError, "not fitted", lambda: jaxcp.Online(jaxcp.ConformalRegressor())),
        (ValueError, "one confidence", lambda: jaxcp.Online(model, [0.8, 0.9])),
        (ValueError, "between 0 and 1", lambda: jaxcp.Online(model, 90)),
        (TypeError, "predict_interval", lambda: jaxcp.Online(model).predict_set(X)),
        (TypeError, "predict_set", lambda: jaxcp.Online(classifier).predict_interval(X)),
        (ValueError, "not seen in fit", lambda: jaxcp.Online(classifier).update(X[:1], ["new"])),
        (ValueError, "missing labels", lambda: jaxcp.Online(classifier).update(X[:1], [None])),
        (ValueError, "batch is 0", lambda: backtest(model, X, Y, batch=0)),
        (ValueError, "was fitted on", lambda: backtest(model, *TRAINING_DATA)),
    ]:
        with pytest.raises(error_type, match=message):
            call()


def test_backtest_result_supports_tables_and_plots(model):
    result = backtest(model, X, STREAMS["jumps"], batch=BATCH_SIZE)
    periods = result.by_period(4)
    assert periods["online coverage"][2] == result.online.covered[2048:4096].mean()
    assert result.summary(4).at["static", "worst period"] == periods["static coverage"].min()
    times = pd.date_range("2024", periods=len(Y), freq="h")
    coverage, width = result.plot(times, window=100, figure=Figure()).axes
    assert coverage.lines[0].get_ydata()[2500] == 0
    assert width.lines[1].get_ydata()[-1] == pytest.approx(result.online.sizes[-100:].mean())
