"""`Online` state under delayed labels, concurrent threads and writers, and model changes."""

import copy
import dataclasses
import pickle
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import jaxcp
from jaxcp.data.row_hashes import TrainingRowHashes
from jaxcp.evaluation import backtest
from jaxcp.online import issued_log
from jaxcp.online.issued_log import IssuedLog
from jaxcp.online.recent_rows import BatchHashes, RecentRows
from jaxcp.predictors.support_scope import SupportScope
from tests import version_2
from tests.support.regression import is_covered
from tests.support.streams import (
    BATCH_SIZE,
    TRAINING_DATA,
    X,
    Y,
    are_pytrees_equal,
    discretize_targets,
    make_batch_indices,
)

FOREST_SETTINGS = {"n_estimators": 30, "max_depth": 4}
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def regressor():
    forest = RandomForestRegressor(**FOREST_SETTINGS)
    model = jaxcp.ConformalRegressor(forest, method="absolute", random_state=0)
    return model.fit(TRAINING_DATA[0][:400], TRAINING_DATA[1][:400])


@pytest.fixture(scope="module")
def classifier():
    model = jaxcp.ConformalClassifier(RandomForestClassifier(**FOREST_SETTINGS), random_state=0)
    return model.fit(TRAINING_DATA[0][:400], discretize_targets(TRAINING_DATA[1][:400]))


@pytest.fixture(params=["regressor", "classifier"])
def model_and_labels(request):
    labels = Y + 2 if request.param == "regressor" else discretize_targets(Y + 2)
    return request.getfixturevalue(request.param), labels


def predict_outputs(online, rows):
    is_classifier = hasattr(online.stream.model, "classes_")
    return online.predict_set(rows) if is_classifier else online.predict_interval(rows)


@pytest.mark.slow
def test_issued_log_matches_delayed_shuffled_labels_across_save_and_load(
    model_and_labels, tmp_path
):
    (model, y), path = model_and_labels, tmp_path / "state"
    reference, generator = jaxcp.Online(model), np.random.default_rng(0)
    jaxcp.Online(model).save(path)
    issued, pending = [], np.zeros(0, int)
    for rows in make_batch_indices(12):
        online = jaxcp.Online.load(path, model)
        issued.extend(predict_outputs(reference, X[rows]))
        np.testing.assert_array_equal(predict_outputs(online, X[rows]), issued[-BATCH_SIZE:])
        pending = generator.permutation(np.append(pending, rows))
        arrived, pending = np.split(pending, [BATCH_SIZE // 2])
        reference.update(X[arrived], y[arrived], np.array(issued)[arrived])
        online.update(X[arrived], y[arrived]).save(path)
    assert are_pytrees_equal(online.state, reference.state)
    assert [file.name for file in tmp_path.iterdir()] == ["state"]


@pytest.mark.slow
def test_delayed_labels_with_identical_features_match_backtest(regressor):
    batches, delay = make_batch_indices(30), 5
    rows, y = (
        X[:BATCH_SIZE],
        np.tile(Y[:BATCH_SIZE], len(batches)) + np.linspace(0, 20, batches.size),
    )
    online, issued = jaxcp.Online(regressor), []
    for index in range(len(batches)):
        issued.append(online.predict_interval(rows))
        if index >= delay:
            online.update(rows, y[batches[index - delay]])
    replayed = backtest(
        regressor, np.tile(rows, (len(batches), 1)), y, batch=BATCH_SIZE, delay=delay
    )
    np.testing.assert_allclose(np.concatenate(issued), replayed.online.answers, atol=0.01)


@pytest.mark.slow
def test_random_walk_with_long_delay_has_near_nominal_coverage(regressor):
    """A short sequence of small delayed errors must not narrow the intervals."""
    walks = np.random.default_rng(0).normal(0, 0.2, (4, 4000)).cumsum(axis=1)
    results = [backtest(regressor, X[:4000], Y[:4000] + walk, batch=20, delay=15) for walk in walks]
    summary = sum(result.summary().loc["online"] for result in results) / len(walks)
    assert 0.86 < summary["coverage"] < 0.9
    assert summary["interval score"] < 31


@pytest.mark.slow
def test_label_matches_logged_row_across_input_formats_and_categories():
    frame = pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > X[0, 1], "a", "b")})
    stores = np.arange(len(Y)) % 2
    forest = RandomForestRegressor(**FOREST_SETTINGS)
    model = jaxcp.ConformalRegressor(forest, method="absolute", random_state=0)
    online = jaxcp.Online(model.fit(frame[-400:], Y[-400:], categories=stores[-400:]))
    online.predict_table(frame.iloc[[0, 0]][["town", "size"]].assign(extra=1), categories=[0, 1])
    online.update(frame.iloc[0].to_dict(), Y[0], categories=[1])
    (pending,) = online._issued.chunks
    rows = online.stream.rows(frame[:1], [0])
    assert pending.keys.tolist() == online.stream.hash_features(frame[:1], [0], rows).tolist()


def replay_calls(calls):
    """Return the index of the predict call matched to each label. Negative keys are labels."""
    log, matched = IssuedLog(), []
    for keys in calls:
        hashes = np.abs(keys).astype(np.uint64)
        if keys[0] > 0:
            log = log.add_call(hashes, np.full((len(keys), 1), log.call_count))
        else:
            log, indices, outputs = log.pop_outputs(hashes)
            matched.extend(outputs[np.argsort(indices), 0])
    return matched


def test_label_matches_latest_output_of_repredicted_row():
    assert replay_calls([[1], [2], [3], [1], [-1], [2], [-2], [3], [-3]]) == [3, 4, 5]


def test_identical_features_match_outputs_in_fifo_order():
    calls = [[7, 7]] * 3 + [[-7, -7], [7, 7]] * 3
    assert replay_calls(calls) == [0, 0, 1, 1, 2, 2]
    # When the first label arrives, its key is not yet known to recur.
    assert replay_calls([[7]] + [[7], [-7]] * 4) == [1, 1, 2, 3]


def test_unlabeled_rows_do_not_cause_stale_matches():
    assert replay_calls([[7, 7, 7], [-7]] * 100) == list(range(100))


def test_issued_log_is_bounded_and_warns_on_evicted_rows(regressor, monkeypatch, tmp_path):
    monkeypatch.setattr(issued_log, "MAX_ROW_COUNT", 2 * BATCH_SIZE)
    online, batches = jaxcp.Online(regressor), make_batch_indices(10)
    for rows in batches:
        online.predict_interval(X[rows])
        assert sum(len(chunk.keys) for chunk in online._issued.chunks) <= 4 * BATCH_SIZE
    online.save(tmp_path / "state")
    online = jaxcp.Online.load(tmp_path / "state", regressor)
    with warnings.catch_warnings(action="error", category=UserWarning):
        online.update(X[batches[-2]], Y[batches[-2]])
    with pytest.warns(UserWarning, match="no logged output for 16"):
        online.update(X[batches[-3]], Y[batches[-3]])


def test_concurrent_updates_count_all_labels_and_preserve_warning_filters(model_and_labels):
    model, y = model_and_labels
    online, filters = jaxcp.Online(model), list(warnings.filters)

    def run_round(rows):
        predict_outputs(online, X[rows])
        return copy.copy(online.update(X[rows], y[rows])).n_labels

    with ThreadPoolExecutor(4) as pool:
        label_counts = list(pool.map(run_round, make_batch_indices(24)))
    assert online.n_labels == max(label_counts) == 24 * BATCH_SIZE
    assert len(online._issued.chunks[0].keys) == 0
    assert warnings.filters == filters


def test_copies_preserve_pending_outputs(regressor):
    online, (first, second) = jaxcp.Online(regressor), make_batch_indices(2)
    issued = online.predict_interval(X[first])
    online.update(X[second], Y[second] + 30)
    copies = copy.copy(online), copy.deepcopy(online), pickle.loads(pickle.dumps(online))
    online.update(X[first], Y[first], issued)
    assert all(
        are_pytrees_equal(copied.update(X[first], Y[first]).state, online.state)
        for copied in copies
    )


@pytest.mark.parametrize("is_loaded", [True, False])
def test_exactly_one_concurrent_writer_succeeds(regressor, is_loaded, tmp_path):
    path, batches = tmp_path / "state", make_batch_indices(4)
    if is_loaded:
        jaxcp.Online(regressor).save(path)
    writers = [
        (jaxcp.Online.load(path, regressor) if is_loaded else jaxcp.Online(regressor)).update(
            X[rows], Y[rows]
        )
        for rows in batches
    ]
    barrier = threading.Barrier(len(writers), timeout=TIMEOUT_SECONDS)

    def save_state(online):
        barrier.wait()
        online.save(path)

    with ThreadPoolExecutor(len(writers)) as pool:
        errors = [future.exception() for future in [pool.submit(save_state, w) for w in writers]]
    successful_writer = writers.pop(errors.index(None))
    assert sum(isinstance(error, RuntimeError) for error in errors) == len(writers)
    assert are_pytrees_equal(jaxcp.Online.load(path, regressor).state, successful_writer.state)
    successful_writer.save(path)
    writers[0].save(path, overwrite=True)
    with pytest.raises(RuntimeError, match="Another writer"):
        successful_writer.save(path)


def test_overwriting_state_with_fewer_labels_warns(regressor, tmp_path):
    path = tmp_path / "state"
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(2):
            jaxcp.Online(regressor).update(X[:BATCH_SIZE], Y[:BATCH_SIZE]).save(path)
    with pytest.warns(UserWarning, match="with 16 labels"):
        jaxcp.Online(regressor).save(path)


MODEL_CHANGES = {
    "recalibrate": lambda model, y: model.recalibrate(X[-400:], y[-400:]),
    "refit": lambda model, y: model.set_params(random_state=1).fit(
        TRAINING_DATA[0][:400],
        TRAINING_DATA[1][:400]
        if y.dtype.kind == "f"
        else discretize_targets(TRAINING_DATA[1][:400]),
    ),
    "reweight": lambda model, y: model.reweight(
        X[:400], weights=lambda rows: np.exp(rows[:, 0] / 9)
    ),
}


@pytest.mark.slow_except("regressor-recalibrate", "classifier-refit", "regressor-reweight")
@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_model_change_is_detected(model_and_labels, change, tmp_path):
    model, y = copy.copy(model_and_labels[0]), model_and_labels[1]
    online = jaxcp.Online(model).update(X[:BATCH_SIZE], y[:BATCH_SIZE])
    model.save(tmp_path / "model")
    changed = MODEL_CHANGES[change](model, y)
    online.save(tmp_path / "state")
    with pytest.raises(ValueError, match="recalibrated, refitted or reweighted"):
        jaxcp.Online.load(tmp_path / "state", changed)
    assert (
        jaxcp.Online.load(tmp_path / "state", jaxcp.load(tmp_path / "model")).n_labels == BATCH_SIZE
    )
    if changed is model:
        for call in lambda: predict_outputs(online, X[:1]), lambda: online.update(X[-1:], y[-1:]):
            with pytest.raises(ValueError, match=r"Start again with Online\(model\)"):
                call()


def test_version_2_state_detects_concurrent_writer_and_recalibration(tmp_path):
    model = jaxcp.load(version_2.FOLDER / "adaptive.jaxcp")
    path = shutil.copy(version_2.FOLDER / "adaptive.online", tmp_path)
    first, second = (jaxcp.Online.load(path, model) for _ in range(2))
    first.save(path)
    with pytest.raises(RuntimeError, match="Another writer"):
        second.save(path)
    model.recalibrate(version_2.sales(120, seed=5)[0], Y[:120])
    with pytest.raises(ValueError, match="recalibrated"):
        jaxcp.Online.load(version_2.FOLDER / "adaptive.online", model)


def make_counts(row_count, seed):
    """Poisson counts whose rate spans two orders of magnitude."""
    generator = np.random.default_rng(seed)
    rows = generator.random((row_count, 4))
    return rows, generator.poisson(0.3 * 200 ** rows[:, 0]).astype(float)


@pytest.fixture(scope="module")
def count_model():
    forest = RandomForestRegressor(30, min_samples_leaf=5)
    return jaxcp.ConformalRegressor(forest, random_state=0).fit(*make_counts(600, seed=0))


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.2, 0.9])
def test_initial_count_intervals_match_wrapped_model(count_model, confidence):
    rows, y = make_counts(600, seed=1)
    expected = count_model.predict_interval(rows, confidence)
    table = jaxcp.Online(count_model, confidence).predict_table(rows)
    actual = table[["lower", "upper"]].to_numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(is_covered(actual, y), is_covered(expected, y))
    assert table["prediction"].between(table["lower"], table["upper"]).all()


@pytest.mark.slow
def test_decreasing_level_does_not_collapse_intervals_of_small_counts(count_model):
    rows, y = make_counts(100 * BATCH_SIZE, seed=2)
    y, online, tables = 1 + np.round(y * np.linspace(1, 0.3, len(y))), jaxcp.Online(count_model), []
    for batch in make_batch_indices(100):
        tables.append(online.predict_table(rows[batch]))
        online.update(rows[batch], y[batch])
    prediction, lower, upper = np.concatenate(tables).T
    assert ((lower <= prediction) & (prediction <= upper)).all()
    assert upper.min() > 0
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.02)
    assert np.abs(prediction - y).mean() < 0.5 * np.abs(count_model.predict(rows) - y).mean()


def test_inferred_cap_respects_support_scope(regressor):
    model, predictor = copy.copy(regressor), regressor.predictor_
    scope = SupportScope(
        predictor.target_scale.normalize(np.array([-np.inf, 3.0])), np.float32([-np.inf, np.inf])
    )
    model.predictor_ = dataclasses.replace(
        predictor,
        scoring=dataclasses.replace(predictor.scoring, support_scope=scope),
        support=predictor.support.replace_bounds(None, 2.0),
    )
    is_exempt = model.predict_interval(X[:BATCH_SIZE])[:, 1] > 2
    assert 0 < is_exempt.sum() < BATCH_SIZE
    online = jaxcp.Online(model).update(X[-BATCH_SIZE:], np.minimum(Y[-BATCH_SIZE:], 2))
    np.testing.assert_array_equal(online.predict_interval(X[:BATCH_SIZE])[:, 1] > 2, is_exempt)


@pytest.mark.slow
def test_prediction_is_within_low_confidence_interval_for_skewed_errors(regressor):
    online = jaxcp.Online(regressor, 0.1)
    y = 4 * X[:, -1] + np.random.default_rng(0).exponential(size=len(Y)) ** 2
    for rows in make_batch_indices(40):
        table = online.update(X[rows], y[rows]).predict_table(X[rows + 1000])
        assert table["prediction"].between(table["lower"], table["upper"]).all()


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("has_entity_features", [False, True])
def test_recent_rows_accept_chance_duplicates_and_detect_repeated_batch(has_entity_features):
    generator = np.random.default_rng(0)
    rows = generator.integers(0, [[12, 5, 30]], (900, 3)).astype(float)
    if has_entity_features:
        rows = generator.random((400, 6))[generator.integers(0, 400, 900)]
    y = generator.poisson(30, len(rows))
    recent = RecentRows.from_training_rows(
        TrainingRowHashes.from_hashes(np.arange(200, dtype=np.uint64) << np.uint64(32))
    )
    for index in range(len(y)):
        hashes = BatchHashes.from_rows(rows[index : index + 1], y[index : index + 1])
        assert not recent.overlaps_with(hashes)
        recent = recent.add_batch(hashes)
    assert recent.repeat_count > 3
    assert recent.overlaps_with(BatchHashes.from_rows(rows[-BATCH_SIZE:], y[-BATCH_SIZE:]))


def test_backtest_rejects_online_instance(regressor):
    with pytest.raises(TypeError, match="estimator that it wraps"):
        backtest(jaxcp.Online(regressor), X, Y)
