"""Multi-output regression, with joint or per-target coverage."""

import math
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, MultiTaskLasso
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcp
from jaxcp.batch import predict_file
from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.joint import JointCalibration, ScoredTarget
from jaxcp.conformal.ranks import parse_levels
from tests.support.regression import is_covered, make_forest


def make_two_target_data(row_count, seed):
    """Return two targets with different scales and highly correlated noise."""
    generator = np.random.default_rng(seed)
    X = pd.DataFrame(generator.random((row_count, 4)), columns=list("abcd"))
    noise = generator.normal(size=(row_count, 1)) + 0.2 * generator.normal(size=(row_count, 2))
    Y = (X[["a", "b"]].to_numpy() + noise) * [1, 100]
    return X, pd.DataFrame(Y, columns=["heat", "cool"])


X, Y = make_two_target_data(300, seed=0)
X_new, Y_new = make_two_target_data(300, seed=1)


def make_regressor(estimator=None, **settings):
    estimator = make_forest(random_state=None) if estimator is None else estimator
    return jaxcp.ConformalRegressor(
        estimator, **{"method": "absolute", "random_state": 0} | settings
    )


@pytest.fixture(scope="module")
def model():
    return make_regressor().fit(X, Y)


def make_joint_calibration(scores, labels=None, confidences=()):
    """`scores` has shape (targets, bands, rows)."""
    row_indices = np.arange(scores.shape[2])
    labels = np.zeros(len(row_indices), int) if labels is None else labels
    per_target = [
        CalibrationScores(target_scores, labels, int(labels.max()) + 1, row_indices)
        for target_scores in scores
    ]
    return JointCalibration.from_targets(
        [ScoredTarget(target_scores, row_indices, confidences, 1) for target_scores in per_target]
    )


def compute_target_level(joint, confidence):
    return joint.compute_target_levels(parse_levels(confidence))[0]


@pytest.mark.slow_except("0.95")
@pytest.mark.parametrize("correlation", [0, 0.95])
def test_joint_leave_one_out_coverage_is_nominal(correlation):
    """Leave-one-out over 100 rows, so the coverage has no sampling error."""
    generator = np.random.default_rng(0)
    common_noise, independent_noise = generator.normal(size=100), generator.normal(size=(3, 100))
    scores = np.abs(correlation**0.5 * common_noise + (1 - correlation) ** 0.5 * independent_noise)
    covered, levels = [], []
    for test_index in range(100):
        calibration_scores = np.delete(scores, test_index, axis=1)
        levels.append(
            compute_target_level(make_joint_calibration(calibration_scores[:, None]), 0.8)
        )
        thresholds = np.sort(calibration_scores)[:, math.ceil(100 * levels[-1]) - 1]
        covered.append((scores[:, test_index] <= thresholds).all())
    assert 80 <= sum(covered) <= 84
    assert max(levels) <= (0.89 if correlation else 0.93333334)


def test_target_rank_is_order_statistic_of_max_ranks_plus_one():
    ranks = np.arange(1.0, 20)
    swapped = np.concatenate([ranks[:14], [16, 15, 17, 18, 19]])
    for second_ranks, expected_rank in ((ranks, 16), (swapped, 17)):
        assert (
            math.ceil(
                20
                * compute_target_level(
                    make_joint_calibration(np.array([[ranks], [second_ranks]] * 2)), 0.75
                )
            )
            == expected_rank
        )


def test_least_correlated_category_determines_target_level():
    ranks = np.arange(99.0)
    scores = np.array([[np.tile(ranks, 2)], [np.concatenate([ranks, ranks[::-1]])]])
    assert compute_target_level(make_joint_calibration(scores[..., :99]), 0.8) < 0.81
    assert compute_target_level(make_joint_calibration(scores, np.repeat([0, 1], 99)), 0.8) == 0.9


def test_target_level_uses_scores_of_matching_band():
    ranks = np.arange(199.0)
    scores = np.array([[ranks, ranks], [ranks[::-1], ranks]])
    joint = make_joint_calibration(scores, confidences=(0.5, 0.9))
    assert 0.8 < compute_target_level(joint, 0.8) < 0.81
    assert compute_target_level(joint, 0.3) == 0.65


@pytest.mark.slow
def test_per_target_outputs_match_single_target_model(model):
    single_target = make_regressor().fit(X, Y["cool"])
    assert model.target_names_ == ["heat", "cool"]
    assert model.array_path_ and model.feature_names_in_.tolist() == list("abcd")
    reordered, levels = Y_new[["cool", "heat"]], [0.5, 0.9]
    pairs = [
        (model.predict(X_new), single_target.predict(X_new)),
        (model.predict_interval(X_new, joint=False), single_target.predict_interval(X_new)),
        (model.predict_quantiles(X_new, levels), single_target.predict_quantiles(X_new, levels)),
        (model.predict_cdf(X_new, reordered), single_target.predict_cdf(X_new, Y_new["cool"])),
        (model.predict_standard_error(X_new), single_target.predict_standard_error(X_new)),
        (model.predict_cdf(X_new, [0, 50]), single_target.predict_cdf(X_new, 50)),
        (
            model.predict_p_values(X_new, {"cool": 9, "heat": 0}),
            single_target.predict_p_values(X_new, 9),
        ),
    ]
    for actual, expected in pairs:
        assert actual.shape[:2] == (300, 2)
        np.testing.assert_array_equal(actual[:, 1], expected)


def test_joint_intervals_cover_and_are_narrower_than_bonferroni(model):
    X_test, Y_test = make_two_target_data(4000, seed=2)
    intervals = model.predict_interval(X_test, [0.5, 0.8])
    assert intervals.shape == (2, 4000, 2, 2)
    coverages = is_covered(intervals, Y_test.to_numpy()).all(axis=2).mean(axis=1)
    np.testing.assert_allclose(coverages, [0.5, 0.8], atol=0.06)
    assert 0.8 < model.confidence_for_each_target(0.8) < 0.88
    assert (np.diff(intervals[1]) < np.diff(model.predict_interval(X_test, 0.9, joint=False))).all()
    np.testing.assert_array_equal(
        model.predict_interval(X_new, 0.8, assurance=0.9),
        model.predict_interval(X_new, 0.9, assurance=0.95, joint=False),
    )


def test_table_columns_are_prefixed_with_target_names(model, tmp_path):
    table = model.predict_table(pl.from_pandas(X_new))
    suffixes = "prediction", "lower", "upper"
    assert table.columns == [f"{name}_{suffix}" for name in Y for suffix in suffixes]
    np.testing.assert_array_equal(table["cool_upper"], model.predict_interval(X_new)[:, 1, 1])
    X_new.to_csv(tmp_path / "in.csv", index=False)
    predict_file(model, tmp_path / "in.csv", tmp_path / "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), table.to_pandas(), atol=1e-4)


@pytest.mark.slow
def test_save_pickle_and_jit_preserve_intervals(tmp_path):
    X_categorical = X.assign(d=X["d"] > 0.5)
    limits = [(None, 50), (-900, None)]
    fitted = make_regressor(categories="d", limits=limits).fit(
        X_categorical, Y, groups=np.arange(300) // 2
    )
    expected = fitted.predict_interval(X_categorical)
    assert [target_regressor.limits for target_regressor in fitted.regressors_] == limits
    fitted.save(tmp_path / "model")
    for restored in (jaxcp.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert restored.limits == limits and restored.target_names_ == ["heat", "cool"]
        np.testing.assert_array_equal(restored.predict_interval(X_categorical), expected)
    jitted = jax.jit(
        lambda predictor, rows, labels: predictor.interval(rows, 0.9, categories=labels)
    )
    actual = jitted(
        fitted.predictor_, fitted.encode(X_categorical), X_categorical["d"].to_numpy(int)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_recalibrate_updates_joint_level_atomically(model):
    fitted = pickle.loads(pickle.dumps(model)).set_params(limits=[None, (-900, 900)])
    with pytest.raises(ValueError, match="outside limits"):
        fitted.recalibrate(X_new, Y_new * 10)
    np.testing.assert_array_equal(fitted.predict_interval(X_new), model.predict_interval(X_new))

    def shift_targets(rows, targets):
        """Shift one target and remove the correlation between the targets' errors."""
        return rows, targets.assign(cool=targets["cool"].to_numpy()[::-1] + 200)

    fitted.recalibrate(*shift_targets(X_new, Y_new))
    rows, Y_test = shift_targets(*make_two_target_data(3000, seed=2))
    assert fitted.confidence_for_each_target(0.8) > 0.88
    coverage = is_covered(fitted.predict_interval(rows, 0.8), Y_test.to_numpy()).all(axis=1).mean()
    assert 0.75 < coverage < 0.87


@pytest.mark.slow_except("forest", "linear")
@pytest.mark.parametrize(
    ("estimator", "calibration", "is_compiled"),
    [
        (make_forest(), "oob", True),
        (MultiOutputRegressor(make_forest()), "oob", True),
        (make_pipeline(StandardScaler(), make_forest()), "split", True),
        (make_pipeline(StandardScaler(), LinearRegression()), "split", False),
    ],
    ids=["forest", "wrapper", "pipeline", "linear"],
)
def test_frozen_multioutput_model_keeps_its_predictions(estimator, calibration, is_compiled):
    expected = estimator.fit(X, Y).predict(X_new)
    frozen = make_regressor(FrozenEstimator(estimator), calibration=calibration)
    rows, targets = (X, Y) if calibration == "oob" else (X_new, Y_new)
    frozen.fit(rows[list("dcba")], targets)
    assert frozen.array_path_ == is_compiled
    np.testing.assert_allclose(frozen.predict(X_new), expected, atol=1e-3)
    np.testing.assert_array_equal(estimator.predict(X_new), expected)
    with pytest.raises(ValueError, match=r"predicts 2 target\(s\), but y has 3"):
        frozen.fit(rows, targets.assign(third=1.0))
    if calibration == "oob":
        with pytest.raises(ValueError, match="not the targets"):
            frozen.fit(X, Y[["cool", "heat"]])


def test_frozen_multioutput_model_accepts_dict_records():
    records, new_records = X.to_dict("records"), X_new.to_dict("records")
    pipeline = make_pipeline(DictVectorizer(), LinearRegression()).fit(records, Y)
    for estimator in (
        FrozenEstimator(pipeline),
        make_pipeline(pipeline[0], FrozenEstimator(pipeline[1])),
    ):
        fitted = make_regressor(estimator, calibration="split").fit(new_records, Y_new)
        np.testing.assert_allclose(fitted.predict(records[0]), pipeline.predict(records[:1]), 1e-4)


@pytest.mark.slow
def test_duplicate_detection_compares_all_targets():
    rows, targets = pd.concat([X[:100]] * 2), pd.concat([Y[:100]] * 2)
    fitted = make_regressor().fit(rows, targets.assign(cool=Y["cool"][:200].to_numpy()))
    assert [target_regressor.effective_rows_ for target_regressor in fitted.regressors_] == [
        200,
        200,
    ]
    with pytest.warns(UserWarning, match="exact copies"):
        assert make_regressor().fit(rows, targets).effective_rows_ == pytest.approx(100)


def test_refit_on_single_column_removes_multioutput_state():
    wrapper = MultiOutputRegressor(make_regressor()).fit(X, Y)
    assert wrapper.estimators_[1].predict_interval(X).shape == (300, 2)
    fitted = make_regressor().fit(X.to_numpy(), Y.to_numpy())
    assert fitted.target_names_ == ["y0", "y1"]
    with pytest.warns(UserWarning, match="column-vector"):
        assert fitted.fit(X, Y[["heat"]]).predict_interval(X).shape == (300, 2)
    assert not hasattr(fitted, "regressors_")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.select(X_new, above=0), r"select supports only one.*regressors_\[0\]"),
        (lambda model: jaxcp.Online(model), r"regressors_\[0\]"),
        (lambda model: jaxcp.drift_test(model, X_new), r"regressors_\[0\]"),
        (lambda model: jaxcp.export(model.predictor_), "confidence_for_each_target"),
        (lambda model: model.predict_cdf(X_new, Y_new["heat"].to_numpy()), "has 2 targets"),
        (lambda model: model.recalibrate(X_new, Y_new[["heat"]]), r"lacks the targets \['cool'\]"),
        (lambda _: make_regressor().fit(X, Y.assign(cool=np.nan)), "target 'cool': y contains NaN"),
        (lambda _: make_regressor(limits=[(0, 1)] * 3).fit(X, Y), "limits has 3 entries"),
        (lambda _: make_regressor(MultiTaskLasso()).fit(X, Y), "FrozenEstimator"),
    ],
)
def test_invalid_call_raises_with_hint(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)


def test_encode_rejects_per_target_feature_transformers():
    pipeline = make_pipeline(SelectKBest(f_regression, k=1), make_forest())
    fitted = make_regressor(pipeline, calibration="split").fit(X, Y)
    with pytest.raises(ValueError, match="features of its own"):
        fitted.encode(X)
