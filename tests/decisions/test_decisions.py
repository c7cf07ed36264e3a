"""The estimators' decision methods. `test_procedures.py` tests the procedures on scores."""

import copy
import functools
import math

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.decisions import scenarios
from jaxcp.conformal.class_scores import RAPS
from jaxcp.storage.container import ModelFileError, write_container
from jaxcp.storage.model_file import read_document
from tests.support.classification import IdentityClassifier
from tests.support.regression import (
    assert_coverage,
    calibrate_forest,
    make_forest,
    make_regression_data,
)
from tests.support.storage_fixtures import ROWS, VERSION_1_DIRECTORY

CLASSES = np.array(["a", "b", "c"])


def make_probability_data(row_count, seed):
    """Each row's features are its classes' true probabilities."""
    generator = np.random.default_rng(seed)
    X = generator.dirichlet([0.3] * 3, row_count).astype(np.float32)
    return X, CLASSES[(generator.random((row_count, 1)) > X.cumsum(axis=1)[:, :2]).sum(axis=1)]


X, y = make_probability_data(1000, 0)
X_new, y_new = make_probability_data(1000, 1)
IS_TRUE_CLASS = y_new[:, None] == CLASSES
CATEGORIES = np.resize(["left", "right"], 1000)
X_regression, y_regression = make_regression_data(1000)
X_regression_new, y_regression_new = make_regression_data(1000, seed=1)


def fit_identity_classifier(row_count=1000, labels=y, **settings):
    metadata = {key: settings.pop(key) for key in ("groups", "categories") if key in settings}
    frozen = FrozenEstimator(IdentityClassifier().fit(X, y))
    model = jaxcp.ConformalClassifier(frozen, calibration="split", random_state=0, **settings)
    return model.fit(X[:row_count], labels[:row_count], **metadata)


@functools.cache
def get_forest_classifier():
    forest = RandomForestClassifier(30, min_samples_leaf=5)
    model = jaxcp.ConformalClassifier(forest, method=RAPS(0.05), random_state=0)
    return model.fit(X, y, categories=np.arange(1000) % 2)


@functools.cache
def get_regressor():
    return calibrate_forest(
        make_forest().fit(X_regression, y_regression), X_regression, y_regression, "spread"
    )


@pytest.mark.slow
@pytest.mark.parametrize("calibration", ["oob", "split"])
@pytest.mark.parametrize("name", ["2% class", "ties"])
@pytest.mark.usefixtures("unchecked")
def test_classifier_guarantees_hold_with_sufficient_power(name, calibration):
    scenario, has_rare_class = scenarios.SCENARIOS[name], name == "2% class"
    setting = scenarios.Setting(calibration, 4000 if has_rare_class else 1000, 25, 4096)
    results = scenarios.run_trials(
        scenarios.run_classification_trial,
        scenario._replace(max_error=scenario.max_error * 1.5),
        setting,
        10,
    )
    means = results.mean()
    assert means.filter(like="fails").max() <= 0.4  # three standard errors above 0.1
    assert means.filter(like="fails").mean() <= 0.2
    assert_coverage(results["select FDR"], 1 - scenarios.FDR, over=0.08)
    assert_coverage(1 - results["randomised coverage"], scenarios.CONFIDENCE, over=0.01)
    assert means["decide accepts"] > (0.4 if calibration == "oob" else 0.15)
    assert means[["select power", "recall specificity"]].min() > 0.4
    assert means["precision power"] > (0.05 if has_rare_class else 0.7)
    assert means["assured coverage"] < (0.98 if has_rare_class else 0.95)
    assert means["Venn-Abers ECE"] < (0.01 if has_rare_class else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("calibration", ["oob", "split"])
@pytest.mark.parametrize("name", ["2% class", "ties"])
def test_regressor_guarantees_hold_with_sufficient_power(name, calibration):
    setting = scenarios.Setting(calibration, 1000, 25, 4096)
    results = scenarios.run_trials(
        scenarios.run_regression_trial, scenarios.SCENARIOS[name], setting, 10
    )
    assert_coverage(results["select FDR"], 1 - scenarios.FDR, over=0.15)
    # Out-of-bag predictions use a third of the 25 trees, so their errors have heavier tails.
    max_overcoverage = 0.16 if calibration == "oob" else 0.08
    assert_coverage(results["flag FDR"], 1 - scenarios.FDR, over=max_overcoverage)
    assert results["select power"].mean() > (0.1 if name == "2% class" else 0.7)
    assert results["flag power"].mean() > 0.9
    assert results["assurance fails"].mean() <= 0.4
    assert 0.9 < results["assured coverage"].mean() < (0.965 if calibration == "oob" else 0.95)


def test_decide_accepts_rows_at_or_above_error_threshold():
    model = fit_identity_classifier()
    labels, accepted = model.decide(X_new, 0.15)
    np.testing.assert_array_equal(labels, model.predict(X_new))
    expected = model.predict_proba(X_new).max(axis=1) >= model.error_threshold(0.15)
    np.testing.assert_array_equal(accepted, expected)
    assert accepted.mean() > 0.5
    assert 0.1 < 1 - X_new.max(axis=1)[accepted].mean() < 0.15
    assert model.decide(X_new, 0.5).accepted.all()


def test_decisions_are_calibrated_per_category():
    labels = np.where(CATEGORIES == "left", y, np.roll(y, 2))
    model, is_left = (
        fit_identity_classifier(labels=labels, categories=CATEGORIES, bins=2),
        CATEGORIES == "left",
    )
    with pytest.warns(UserWarning, match="certified: category 'right' has"):
        accepted = model.decide(X_new, 0.15, categories=CATEGORIES).accepted
        thresholds = model.precision_threshold("a", 0.8, categories=["right", "left"])
    assert accepted[is_left].mean() > 0.4 and not accepted[~is_left].any()
    assert thresholds[0] == np.inf and 0.3 < thresholds[1] < 0.8
    selected = model.select(X_new, "a", false_share=0.3, categories=CATEGORIES)
    assert selected[is_left].sum() > 3 * selected[~is_left].sum()
    assert model.select(X_new, "a", false_share=0.3, categories=["right"] * 1000).sum() < 20
    errors = np.abs(
        model.predict_calibrated_proba(X_new, categories=CATEGORIES)
        - np.where(is_left[:, None], X_new, 1 / 3)
    )
    assert errors.mean() < 0.06
    with pytest.warns(UserWarning) as records:
        assert not model.decide(X_new, 0.9, categories=["new"] * 1000).accepted.any()
        assert (model.predict_proba_interval(X_new, categories=["new"] * 1000) == [0, 1]).all()
    assert "No calibration row has the category 'new'" in str(records[0].message)
    with pytest.raises(ValueError, match="per category"):
        model.recall_threshold("a")


def test_sample_size_requirements_count_groups():
    model = fit_identity_classifier(groups=np.arange(1000) // 50)
    with pytest.warns(UserWarning, match="needs 46 calibration groups, but the model has 20"):
        assert not model.decide(X_new).accepted.any()
    with pytest.warns(UserWarning, match="needs 32 calibration groups, but the model has 20"):
        assert model.predict_set(X_new, assurance=0.9).all()
    assert np.diff(model.predict_proba_interval(X_new)).min() >= 1 / 21


def test_unreachable_target_warns_with_required_row_count():
    model = fit_identity_classifier(row_count=40)
    with pytest.warns(UserWarning, match="needs 231 calibration rows, but the model has 40"):
        assert model.precision_threshold("a", 0.99) == np.inf
    with pytest.warns(UserWarning, match="needs 22 calibration rows, but class 'a' has 1"):
        assert model.recall_threshold("a") == 0
    with pytest.warns(UserWarning, match="needs 99 calibration rows"):
        assert not model.select(X_new, "a", false_share=0.01).any()
    with pytest.warns(UserWarning, match=r"smallest p-value that 40 .* needs at least \d+ rows"):
        assert not model.flag_surprises(X_new, y_new).any()
    with pytest.warns(UserWarning, match=r"has 40 calibration rows and would need about \d+"):
        assert not model.decide(X_new, 0.06).accepted.any()
    with pytest.warns(UserWarning, match="too many errors at every threshold"):
        mislabeled_model = fit_identity_classifier(labels=CLASSES[X.argmin(axis=1)])
        assert not mislabeled_model.decide(X_new).accepted.any()
    with pytest.warns(UserWarning, match="0.999 with assurance 0.9 needs 3301 calibration rows"):
        assert np.isinf(
            get_regressor().predict_interval(X_regression_new, 0.999, assurance=0.9)
        ).all()


def test_votes_below_margin_floor_are_ignored():
    """Trees are unanimous on all calibration rows, so votes below the margin floor count as 0."""
    rows = np.float32(np.resize([[0, 0, 0], [1, 1, 1]], (1000, 3)) + X / 10)
    model = jaxcp.ConformalClassifier(RandomForestClassifier(30), random_state=0)
    model.fit(rows, rows[:, 0] > 0.5)
    assert model.recall_threshold(True) == pytest.approx(1 - 2.5 / 30, abs=1e-5)
    boundary_rows = np.float32(np.linspace(0.548, 0.552, 1000)[:, None] + np.zeros((1, 3)))
    votes = model.predict_proba(boundary_rows)[:, 1]
    selected, is_below_floor = model.select(boundary_rows, True), (votes > 0) & (votes < 2.5 / 30)
    assert (
        is_below_floor.any() and not selected[is_below_floor].any() and selected[votes > 0.5].all()
    )


def test_venn_abers_recalibrates_distorted_probabilities():
    def sharpen_probabilities(rows):
        return rows**3 / (rows**3).sum(axis=1, keepdims=True)

    model = fit_identity_classifier().recalibrate(sharpen_probabilities(X), y)
    probabilities = model.predict_calibrated_proba(sharpen_probabilities(X_new))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (
        np.abs(probabilities - X_new).mean()
        < 0.04
        < 0.07
        < np.abs(sharpen_probabilities(X_new) - X_new).mean()
    )


@pytest.mark.slow
def test_venn_abers_supports_jit_and_export():
    model, categories = get_forest_classifier(), np.arange(1000, dtype=np.int32) % 2
    expected = model.predict_calibrated_proba(X_new, categories=categories)
    jitted = jax.jit(
        lambda predictor, rows, labels: predictor.calibrated_proba(rows, categories=labels)
    )
    np.testing.assert_allclose(jitted(model.predictor_, X_new, categories), expected, atol=1e-6)
    program = jaxcp.export(model.predictor_, platforms=["cpu", "cuda"], answer="proba_interval")
    np.testing.assert_array_equal(
        program.call(X_new, categories), model.predict_proba_interval(X_new, categories=categories)
    )


def test_raps_matches_reference():
    def compute_scores(rows):
        is_more_probable = rows[:, None] > rows[:, :, None]
        return (rows[:, None] * is_more_probable).sum(axis=2) + 0.3 * np.maximum(
            is_more_probable.sum(axis=2) - 1, 0
        )

    calibration_scores = np.sort(compute_scores(X)[y[:, None] == CLASSES])
    expected = compute_scores(X_new) <= calibration_scores[math.ceil(1001 * 0.99) - 1]
    model = (
        fit_identity_classifier(method="raps")
        .set_params(method__penalty=0.3, method__free_ranks=2)
        .fit(X, y)
    )
    np.testing.assert_array_equal(model.predict_set(X_new, 0.99), expected)
    assert (expected != fit_identity_classifier(method="aps").predict_set(X_new, 0.99)).any()
    tied = np.asarray(RAPS(0.5)(jax.numpy.array([[0.5, 0.5, 0], [1, 0, 0]])))
    assert tied.tolist() == [[-2, -2, 0], [-2, 0, 0]]


@pytest.mark.slow_except("aps")
@pytest.mark.parametrize("method", ["lac", "aps", "raps"])
def test_randomized_p_values_are_uniform_with_ties(method):
    def quantize_probabilities(rows):
        return np.float32(np.where(rows == rows.max(axis=1, keepdims=True), 0.5, 0.25))

    model, rows = (
        fit_identity_classifier(method=method).recalibrate(
            quantize_probabilities(X), y, groups=np.arange(1000)
        ),
        quantize_probabilities(X_new),
    )
    p_values = model.predict_p_values(rows, random_state=0)
    assert stats.kstest(p_values[IS_TRUE_CLASS], "uniform").statistic < 0.07
    assert stats.kstest(model.predict_p_values(rows)[IS_TRUE_CLASS], "uniform").statistic > 0.5
    sets = model.predict_set(rows, [0.5, 0.75], random_state=0)
    np.testing.assert_array_equal(sets, [p_values > 0.5, p_values > 0.25])
    assert (model.predict_p_values(rows, random_state=1) != p_values).any()


@pytest.mark.parametrize("options", [{}, {"assurance": 0.8}, {"random_state": 0}])
def test_per_class_confidence_matches_scalar_confidence(options):
    model, levels = fit_identity_classifier(class_conditional=True), {"c": 0.5, "a": 0.99, "b": 0.5}
    sets = model.predict_set(X_new, levels, **options)
    for column, label in enumerate(CLASSES):
        expected = model.predict_set(X_new, levels[label], **options)
        np.testing.assert_array_equal(sets[:, column], expected[:, column])
        assert sets[y_new == label, column].mean() == pytest.approx(levels[label], abs=0.1)


def test_per_class_confidence_warns_only_for_undersized_class():
    with pytest.warns(UserWarning, match=r"999 calibration rows, but class 'b' has \d+\. Those"):
        fit_identity_classifier(class_conditional=True).predict_set(
            X_new, {"a": 0.9, "b": 0.999, "c": 0.9}
        )


def test_predict_table_contains_predictions_and_sets():
    model = fit_identity_classifier()
    table = model.predict_table(X_new, 0.95)
    sets = model.predict_set(X_new, 0.95)
    assert list(table) == ["prediction", "probability", "set_size", *(f"in_set_{c}" for c in "abc")]
    np.testing.assert_array_equal(table.iloc[:, 3:], sets)
    np.testing.assert_array_equal(table["set_size"], sets.sum(axis=1))
    np.testing.assert_array_equal(table["prediction"], model.predict(X_new))
    np.testing.assert_array_equal(table["probability"], model.predict_proba(X_new).max(axis=1))
    assert model.predict_table(pd.DataFrame(X_new, index=range(5, 1005))).index[0] == 5
    assert isinstance(model.predict_table(pl.DataFrame(X_new)), pl.DataFrame)


def test_flag_surprises_detects_mislabeled_rows():
    labels = np.where(np.arange(1000) < 100, CLASSES[X_new.argmin(axis=1)], y_new)
    flagged = fit_identity_classifier().flag_surprises(X_new, labels, false_share=0.2)
    assert flagged[:100].mean() > 0.5 and flagged[100:].sum() < 0.3 * flagged.sum()
    labels[:100] = "z"
    np.testing.assert_array_equal(
        fit_identity_classifier().flag_surprises(X_new, labels, false_share=0.2), flagged
    )
    with pytest.warns(UserWarning, match="No row is selected"):
        assert (
            not fit_identity_classifier(class_conditional=True).flag_surprises(X_new, labels).any()
        )


@pytest.mark.parametrize("side", ["above", "below"])
def test_regressor_select_matches_reference(side):
    forest, sign = get_regressor().estimator.estimator, 1 if side == "above" else -1
    rounded = y_regression_new.round()  # some targets tie with the threshold, which is exclusive
    model = calibrate_forest(forest, X_regression_new, rounded, calibration="split")
    rows = make_regression_data(1000, seed=2)[0]
    null_scores = sign * forest.predict(X_regression_new)[sign * rounded <= sign * 2]
    p_values = (1 + (null_scores >= sign * forest.predict(rows)[:, None]).sum(axis=1)) / 1001
    expected = stats.false_discovery_control(p_values) <= 0.15
    assert expected.sum() > 100
    np.testing.assert_array_equal(model.select(rows, **{side: 2}, false_share=0.15), expected)


def test_assurance_uses_binomial_rank_in_every_band_and_under_jit():
    model = get_regressor()
    rank = stats.binom.isf(0.05 / np.e, 1000, 0.9) + 1  # out of bag, the risk is divided by e
    expected = model.predict_interval(X_regression_new, (rank - 0.5) / 1001)
    np.testing.assert_array_equal(
        model.predict_interval(X_regression_new, assurance=0.95), expected
    )
    np.testing.assert_array_equal(
        model.predict_table(X_regression_new, assurance=0.95).iloc[:, 1:], expected
    )
    actual = jax.jit(lambda rows: model.predictor_.interval(rows, assurance=0.95))(X_regression_new)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(TypeError, match="close over the predictor"):
        jax.jit(lambda predictor: predictor.interval(X_regression_new, assurance=0.95))(
            model.predictor_
        )
    calibrator = jaxcp.load(VERSION_1_DIRECTORY / "quantile.jaxcp").predictor_.calibrator
    levels, bands = jaxcp.conformal.ranks.parse_levels([0.5, 0.6]), np.array([0, 10])
    batched = calibrator.make_assured_thresholds(levels, bands, levels[1]).table
    np.testing.assert_array_equal(
        batched[1:], calibrator.make_assured_thresholds(levels[1:], bands[1:], levels[1]).table
    )


def collect_decisions(model):
    if not hasattr(model, "classes_"):
        return model.select(X_regression_new, above=2), model.predict_interval(
            X_regression_new, assurance=0.9
        )
    metadata = {"categories": np.arange(1000) % 2}
    return (
        *model.decide(X_new, 0.2, **metadata),
        model.select(X_new, "a", false_share=0.3, **metadata),
        model.recall_threshold("b", **metadata),
        model.predict_proba_interval(X_new, **metadata),
        model.predict_p_values(X_new, random_state=0, **metadata),
    )


@pytest.mark.slow
@pytest.mark.parametrize("get_model", [get_forest_classifier, get_regressor])
def test_decisions_are_identical_after_save_and_load(get_model, tmp_path):
    get_model().save(tmp_path / "model")
    loaded = jaxcp.load(tmp_path / "model")
    assert loaded.method == get_model().method
    np.testing.assert_equal(collect_decisions(loaded), collect_decisions(get_model()))


@pytest.mark.parametrize(
    ("field", "corrupt", "message"),
    [
        ("targets", lambda targets: targets + 1, "class is out of range"),
        ("counts", lambda counts: counts + 1, "do not match their counts"),
        ("counts", lambda counts: counts[:2].copy(), "do not match the categories"),
        ("outputs", lambda outputs: outputs * np.nan, "not finite"),
    ],
)
def test_load_rejects_corrupt_calibration_outputs(field, corrupt, message, tmp_path):
    get_forest_classifier().save(tmp_path / "model")
    document = copy.deepcopy(read_document(tmp_path / "model"))
    rows = document["predictor"]["evidence"]["rows"]
    rows[field] = corrupt(rows[field])
    write_container(tmp_path / "damaged", document)
    with pytest.raises(ModelFileError, match=message):
        jaxcp.load(tmp_path / "damaged")


@pytest.mark.filterwarnings("ignore:Column 'colour' has values", "ignore:.*calibration rows")
def test_version_1_model_requires_recalibrate_for_decisions():
    model = jaxcp.load(VERSION_1_DIRECTORY / "aps.jaxcp")
    metadata = {"categories": [model.predictor_.labels[0]] * 6} if model.predictor_.labels else {}
    for call in (model.decide, model.predict_calibrated_proba):
        with pytest.raises(ValueError, match="Call recalibrate"):
            call(ROWS, **metadata)
    with pytest.raises(ValueError, match="Call recalibrate"):
        jaxcp.load(VERSION_1_DIRECTORY / "absolute.jaxcp").select(ROWS, above=0)
    model.recalibrate(ROWS, np.resize(model.classes_, 6))
    assert model.predict_calibrated_proba(ROWS).shape == (6, len(model.classes_))


def test_empty_batch_returns_empty_decisions():
    model, X_empty = fit_identity_classifier(), X_new[:0]
    assert model.decide(X_empty, 0.2).accepted.shape == model.select(X_empty, "a").shape == (0,)
    assert model.predict_calibrated_proba(X_empty).shape == (0, 3)
    assert get_regressor().select(X_regression_new[:0], above=1).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_identity_classifier().decide(X_new, 5), "max_error is 5"),
        (
            lambda: fit_identity_classifier().decide(X_new, assurance=1.0),
            "assurance must lie strictly",
        ),
        (
            lambda: fit_identity_classifier().select(X_new, "d"),
            "no class 'd'. Pass any of 'a', 'b', 'c'",
        ),
        (lambda: fit_identity_classifier().select(X_new, ["a"]), "Pass one label, not a list"),
        (lambda: fit_identity_classifier().flag_surprises(X_new, [None] * 1000), "missing labels"),
        (
            lambda: fit_identity_classifier().predict_set(X_new, {"a": 0.9}),
            "class_conditional=True",
        ),
        (
            lambda: fit_identity_classifier(class_conditional=True).predict_set(X_new, {"a": 0.9}),
            "for 'b', 'c'",
        ),
        (
            lambda: fit_identity_classifier().predict_set(X_new, assurance=0.9, random_state=0),
            "Pass one of them",
        ),
        (lambda: fit_identity_classifier().predict_set(X_new, random_state=False), "Pass a seed"),
        (lambda: RAPS(penalty=-1), "penalty from 0 to 1"),
        (lambda: get_regressor().select(X_regression_new), "Pass one of them"),
        (lambda: get_regressor().select(X_regression_new, above=1, below=2), "Pass one of them"),
        (
            lambda: get_regressor().select(X_regression_new, above=y_regression),
            "single finite number",
        ),
        (
            lambda: get_regressor().select(X_regression_new, above=1, false_share=[0.1]),
            "one fraction",
        ),
        (
            lambda: jaxcp.load(VERSION_1_DIRECTORY / "jackknife+.jaxcp").predict_interval(
                ROWS, assurance=0.9
            ),
            "jackknife",
        ),
    ],
)
def test_invalid_input_raises_with_hint(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_recall_threshold_before_fit_raises():
    with pytest.raises(NotFittedError):
        jaxcp.ConformalClassifier().recall_threshold("a")
