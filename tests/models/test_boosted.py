"""`BoostedTrees` reproduces the leaf indices and predictions of each source library."""

import dataclasses
import pickle

import catboost
import jax
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn import ensemble
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

import jaxcp
from jaxcp import BoostedTrees
from jaxcp.kernels.boosting import cpu, sum_leaves_for_rows
from jaxcp.kernels.boosting.cpu import sum_leaves_on_host
from jaxcp.trees.boosted_packing import pack_booster
from jaxcp.trees.readers.registry import read_booster
from jaxcp.trees.table import NO_CHILD
from tests.support.boosters import (
    make_catboost,
    make_edge_case_data,
    make_gradient_boosting,
    make_hist_boosting,
    make_lightgbm,
    make_shop_frame,
    make_xgboost,
)

X, y = make_edge_case_data(400, 0)
X_FILLED = np.nan_to_num(X)
MULTICLASS_Y = np.digitize(y, np.quantile(y, [0.3, 0.7]))
BINARY_Y = MULTICLASS_Y // 2
CATEGORICAL_PARAMETERS = {"feature_types": ["q", "q", "q", "c"], "enable_categorical": True}


def make_boundary_rows(booster, row_count, seed):
    """Return thresholds, their float32 and float64 neighbours, NaN and invalid category codes."""
    generator = np.random.default_rng(seed)
    rows = make_edge_case_data(row_count, seed + 1, booster.accepts_nan)[0]
    special_values = [0, -0.0, 1e-36, -1e-35, 1e-40, -0.5, -1, -3, 2.5, 40, 77, 5000]
    for feature in range(4):
        thresholds = np.concatenate(
            [table.threshold[table.feature == feature] for table in booster.tables]
            + [special_values]
        )
        thresholds = thresholds[np.abs(thresholds) < 1e30]
        adjacent_values = [
            np.nextafter(thresholds.astype(dtype), direction)
            for dtype in "fd"
            for direction in (-np.inf, np.inf)
        ]
        mask = generator.random(row_count) < 0.6
        rows[mask, feature] = generator.choice(
            np.concatenate([thresholds, *adjacent_values]), mask.sum()
        )
    return rows


def pack_with_leaf_indices(booster, by_node):
    """Pack the trees with one output each, and the library's leaf indices as leaf values."""
    leaf_indices = [
        np.arange(table.n_nodes) if by_node else np.cumsum(table.left == NO_CHILD) - 1
        for table in booster.tables
    ]
    tables = [
        table._replace(value=indices[:, None] * 1.0)
        for table, indices in zip(booster.tables, leaf_indices, strict=True)
    ]
    return pack_booster(tables, np.arange(len(tables)), len(tables), 4)


def find_hist_leaves(model, rows):
    """HistGradientBoosting has no `apply`, so overwrite its leaf values with node indices."""
    for (tree,) in model._predictors:
        tree.nodes["value"] = np.arange(len(tree.nodes))
    staged = np.array(list(model.staged_predict(rows))) - model._baseline_prediction.item()
    return np.diff(staged, axis=0, prepend=0).T.round()


def fit_random_model(library, seed):
    generator = np.random.default_rng(seed)
    depth, choose = int(generator.integers(1, 11)), lambda *options: options[seed % len(options)]
    X, y = make_edge_case_data(
        1500 if depth > 8 else 300, seed, missing=library != "exact" and seed % 4 > 0
    )
    if library == "xgboost":
        parameters = choose(
            CATEGORICAL_PARAMETERS, {"missing": 0.0}, {"tree_method": "exact", "gamma": 0.05}
        )
        X = np.nan_to_num(X) if "missing" in parameters else X
        return make_xgboost(max_depth=depth, min_child_weight=0, **parameters).fit(X, y)
    if library == "lightgbm":
        parameters = choose({}, {"zero_as_missing": True}, {"use_missing": False})
        model = make_lightgbm(num_leaves=2**depth, min_child_samples=2, **parameters)
        return model.fit(X, y, categorical_feature=choose([3], []))
    if library == "catboost":
        return make_catboost(depth=depth, nan_mode=choose("Min", "Max")).fit(X, y)
    if library == "hist":
        model = make_hist_boosting(max_leaf_nodes=2**depth, min_samples_leaf=1)
        return model.set_params(categorical_features=choose([3], None)).fit(X, y)
    return make_gradient_boosting(max_depth=depth).fit(X, y)


LIBRARY_LEAF_FINDERS = {
    "xgboost": lambda model, rows: model.apply(rows),
    "lightgbm": lambda model, rows: model.predict(rows, pred_leaf=True),
    "catboost": lambda model, rows: model.calc_leaf_indexes(rows),
    "hist": find_hist_leaves,
    "exact": lambda model, rows: model.apply(rows),
}


@pytest.mark.slow_except(
    "xgboost-0",
    "xgboost-1",
    "lightgbm-0",
    "lightgbm-1",
    "catboost-0",
    "catboost-1",
    "hist-0",
    "hist-1",
    "exact-0",
    "exact-1",
)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("library", LIBRARY_LEAF_FINDERS)
def test_random_models_match_library_leaves(library, seed, monkeypatch):
    model = fit_random_model(library, seed)
    booster = read_booster(model)
    rows = make_boundary_rows(booster, 1100, seed)
    grid, rounds, centres, unit = pack_with_leaf_indices(
        booster, library not in ("lightgbm", "catboost")
    )
    grid.validate(4)
    rounds.validate(grid)
    expected = LIBRARY_LEAF_FINDERS[library](model, rows)
    cast_rows = rows.astype(booster.signature.casting.get_float_type(rows.dtype))
    packed = grid.pad(), rounds.pad(grid)

    for max_bins in 0, np.inf:  # binary search, then a comparison with each edge
        monkeypatch.setattr(cpu, "MAX_BINS_TO_COMPARE", max_bins)
        np.testing.assert_array_equal(
            sum_leaves_on_host(*packed, cast_rows) * unit + centres, expected
        )
        float32_rows = cast_rows.astype(np.float32)
        np.testing.assert_array_equal(
            sum_leaves_on_host(*packed, float32_rows),
            sum_leaves_on_host(*packed, float32_rows.astype(float)),
        )
    per_row_sums = np.vstack([sum_leaves_on_host(*packed, row[None]) for row in cast_rows[:200]])
    np.testing.assert_array_equal(per_row_sums * unit + centres, expected[:200])


@pytest.mark.parametrize("first_feature", range(4))
def test_categorical_splits_match_for_any_feature_count(first_feature):
    rows = np.float32(X[:, first_feature:])
    model = make_xgboost(
        **CATEGORICAL_PARAMETERS
        | {"feature_types": CATEGORICAL_PARAMETERS["feature_types"][first_feature:]}
    ).fit(rows, y)
    assert_close(BoostedTrees.from_model(model).predict(rows), model.predict(rows))


@pytest.mark.slow
def test_random_models_include_trees_with_over_256_leaves():
    assert (
        max(read_booster(fit_random_model("hist", seed)).tables[0].n_leaves for seed in range(12))
        > 256
    )


@pytest.mark.parametrize("library", ["lightgbm", "catboost"])
def test_compiled_programs_match_library_leaves_for_float32_rows(library, backend):
    model = fit_random_model(library, 10)
    booster = read_booster(model)
    rows = make_boundary_rows(booster, 300, 0).astype(np.float32)
    grid, rounds, centres, unit = pack_with_leaf_indices(booster, by_node=False)
    sums = sum_leaves_for_rows(grid.pad(), rounds.pad(grid), rows)
    np.testing.assert_array_equal(
        np.asarray(sums) * unit + centres, LIBRARY_LEAF_FINDERS[library](model, rows)
    )


def fit_with_early_stopping(model, **arguments):
    noise = np.random.default_rng(0).permutation(y)
    return model.fit(X[:300], y[:300], eval_set=[(X[300:], noise[300:])], **arguments)


MODEL_FACTORIES = {
    **{
        f"xgboost {objective}": lambda objective=objective: make_xgboost(objective=objective).fit(
            X, y
        )
        for objective in ("reg:absoluteerror", "count:poisson", "reg:gamma", "survival:cox")
    },
    "xgboost large targets": lambda: make_xgboost().fit(X, 1e4 + y),
    "xgboost logistic": lambda: make_xgboost(objective="reg:logistic").fit(X, y / y.max()),
    "xgboost quantiles": lambda: make_xgboost(
        objective="reg:quantileerror", quantile_alpha=[0.45, 0.5]
    ).fit(X, y),
    "xgboost targets": lambda: make_xgboost().fit(X, np.c_[y, 1e3 - y]),
    "xgboost vector leaves": lambda: make_xgboost(multi_strategy="multi_output_tree").fit(
        X, np.c_[y, -y]
    ),
    "xgboost dart": lambda: make_xgboost(booster="dart", rate_drop=0.5).fit(X, y),
    "xgboost forest": lambda: make_xgboost(xgboost.XGBRFClassifier).fit(X, MULTICLASS_Y),
    "xgboost two": lambda: make_xgboost(xgboost.XGBClassifier).fit(X, BINARY_Y),
    "xgboost softmax": lambda: make_xgboost(xgboost.XGBClassifier, objective="multi:softmax").fit(
        X, MULTICLASS_Y
    ),
    "xgboost labels": lambda: make_xgboost(xgboost.XGBClassifier).fit(
        X, np.c_[BINARY_Y, MULTICLASS_Y % 2]
    ),
    "xgboost stopped": lambda: fit_with_early_stopping(
        make_xgboost(early_stopping_rounds=3), verbose=False
    ),
    **{
        f"lightgbm {objective}": lambda o=objective: make_lightgbm(objective=o).fit(X, y / y.max())
        for objective in ("quantile", "tweedie", "cross_entropy", "cross_entropy_lambda")
    },
    "lightgbm huge targets": lambda: make_lightgbm().fit(X, 1e9 + 1e3 * y),
    "lightgbm sqrt": lambda: make_lightgbm(reg_sqrt=True).fit(X, y - 1),
    "lightgbm dart": lambda: make_lightgbm(boosting_type="dart", skip_drop=0).fit(X, y),
    "lightgbm forest": lambda: make_lightgbm(
        lightgbm.LGBMClassifier, boosting_type="rf", subsample=0.5, subsample_freq=1
    ).fit(X, MULTICLASS_Y),
    "lightgbm two": lambda: make_lightgbm(lightgbm.LGBMClassifier, sigmoid=0.5).fit(X, BINARY_Y),
    "lightgbm one against all": lambda: make_lightgbm(lightgbm.LGBMClassifier, objective="ova").fit(
        X, MULTICLASS_Y
    ),
    "lightgbm no splits": lambda: make_lightgbm(min_child_samples=999).fit(X, y),
    "lightgbm custom loss": lambda: make_lightgbm(objective=lambda y, p: (p - y, 0 * p + 1)).fit(
        X, y
    ),
    "lightgbm stopped": lambda: fit_with_early_stopping(
        make_lightgbm(), callbacks=[lightgbm.early_stopping(3, verbose=False)]
    ),
    **{
        f"catboost {loss}": lambda loss=loss: make_catboost(loss_function=loss).fit(X, y)
        for loss in ("MAE", "Poisson", "MultiQuantile:alpha=0.1,0.9", "RMSEWithUncertainty")
    },
    "catboost lossguide": lambda: make_catboost(grow_policy="Lossguide").fit(X, y),
    "catboost two": lambda: make_catboost(catboost.CatBoostClassifier).fit(X, BINARY_Y),
    "catboost three": lambda: make_catboost(
        catboost.CatBoostClassifier, grow_policy="Depthwise"
    ).fit(X, MULTICLASS_Y),
    "catboost stopped": lambda: fit_with_early_stopping(make_catboost(), early_stopping_rounds=3),
    "hist poisson": lambda: make_hist_boosting(loss="poisson").fit(X, y),
    "hist quantile": lambda: make_hist_boosting(loss="quantile", quantile=0.9).fit(X, y),
    "hist two": lambda: make_hist_boosting(ensemble.HistGradientBoostingClassifier).fit(
        X, BINARY_Y
    ),
    "hist three": lambda: make_hist_boosting(ensemble.HistGradientBoostingClassifier).fit(
        X, MULTICLASS_Y
    ),
    "exact stopped": lambda: make_gradient_boosting(
        n_estimators=99, n_iter_no_change=1, tol=0.01
    ).fit(X_FILLED, y),
    "exact exponential": lambda: make_gradient_boosting(
        ensemble.GradientBoostingClassifier, loss="exponential"
    ).fit(X_FILLED, BINARY_Y),
    "exact three": lambda: make_gradient_boosting(ensemble.GradientBoostingClassifier).fit(
        X_FILLED, MULTICLASS_Y
    ),
}


def predict_with_library(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-6 * max(np.ptp(expected), 1e-3))


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_objectives_and_modes_match_library_predictions(name):
    """Runs on the host only: other tests cover the compiled programs."""
    model, rows = (
        MODEL_FACTORIES[name](),
        make_edge_case_data(200, 1, missing=not name.startswith("exact"))[0],
    )
    trees = BoostedTrees.from_model(model)
    assert_close(trees.predict(rows), predict_with_library(model, rows))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xgboost quantiles", "lightgbm two", "catboost three"])
def test_predictions_match_on_host_under_jit_and_in_pure_jax(name):
    model, rows = MODEL_FACTORIES[name](), make_edge_case_data(200, 1)[0].astype(np.float32)
    trees, expected = BoostedTrees.from_model(model), predict_with_library(model, rows)
    assert trees.predict(rows).dtype == np.float64
    assert trees.predict(rows[:0]).shape == expected[:0].shape
    assert_close(trees.predict(rows), expected)
    assert_close(jax.jit(BoostedTrees.predict)(trees, rows), expected)
    with jaxcp.backend("jax"):
        assert_close(
            jax.vmap(trees.predict)(rows.reshape(2, 100, 4)).reshape(expected.shape), expected
        )


@pytest.mark.parametrize("name", ["xgboost quantiles", "lightgbm two", "catboost three", "plain"])
def test_predictions_are_bitwise_independent_of_batch(name):
    trees = BoostedTrees.from_model(
        MODEL_FACTORIES.get(name, lambda: make_lightgbm(n_estimators=50).fit(X, y))()
    )
    per_row_predictions = [trees.predict(row[None])[0] for row in X[:30]]
    for batch in X, np.tile(X, (3, 1)):  # one block of rows, then several
        np.testing.assert_array_equal(per_row_predictions, trees.predict(batch)[:30])


def test_forest_with_high_feature_to_tree_ratio_has_no_bitvector_forest():
    model = ensemble.RandomForestClassifier(7, min_samples_leaf=3, random_state=0).fit(X, BINARY_Y)
    assert jaxcp.Forest.from_sklearn(model).bitvector_forest is None


@pytest.mark.slow_except("five")
@pytest.mark.parametrize("labels", [BINARY_Y, np.arange(400) % 5], ids=["two", "five"])
def test_bitvector_forest_matches_routing_bitwise(labels):
    model = ensemble.RandomForestClassifier(21, min_samples_leaf=3, random_state=0).fit(X, labels)
    forest, rows = (
        jaxcp.Forest.from_sklearn(model),
        make_edge_case_data(1024, 1)[0].astype(np.float32),
    )
    assert forest.bitvector_forest is not None
    routed = dataclasses.replace(forest, bitvector_forest=None)
    np.testing.assert_array_equal(forest.predict(rows), routed.predict(rows))
    np.testing.assert_allclose(forest.predict(rows), model.predict_proba(rows), atol=1e-6)

    def sum_predictions(values):
        return (
            dataclasses.replace(forest, leaf_values=values).predict(jax.numpy.asarray(rows)).sum()
        )

    value, gradient = jax.value_and_grad(sum_predictions)(2 * forest.leaf_values)
    np.testing.assert_allclose(
        [value, gradient.sum()], [2 * 1024, 1024 * forest.n_outputs], rtol=1e-4
    )


def test_float64_and_integer_rows_match_lightgbm():
    model = make_lightgbm().fit(X_FILLED, y)
    trees, integer_rows = BoostedTrees.from_model(model), X_FILLED.astype(np.int64)
    assert np.abs(model.predict(X_FILLED) - model.predict(X_FILLED.astype(np.float32))).max() > 0.01
    for rows in X_FILLED, integer_rows, pd.DataFrame(integer_rows), np.asfortranarray(X_FILLED):
        assert_close(trees.predict(rows), model.predict(rows))


@pytest.mark.parametrize("make_model", [make_xgboost, make_lightgbm])
def test_implicit_sparse_entries_match_library(make_model):
    rows = scipy.sparse.csr_matrix(X_FILLED)
    model = make_model().fit(rows, y)
    assert_close(BoostedTrees.from_model(model).predict(rows), model.predict(rows))


@pytest.mark.parametrize(
    "model",
    [make_xgboost(enable_categorical=True), make_lightgbm(), make_hist_boosting()],
    ids=type,
)
def test_frames_are_matched_by_name_and_label(model):
    frame, target = make_shop_frame(400)
    trees, expected = BoostedTrees.from_model(model.fit(frame, target)), model.predict(frame)
    recoded = frame.assign(
        colour=frame.colour.astype(str).astype("category"),
        shop=frame.shop.cat.reorder_categories([10, 20, 30]),
        other=1,
    )
    assert_close(trees.predict(recoded.iloc[:, ::-1]), expected)
    unseen = frame.assign(colour=pd.Categorical(["mauve"] * 400))
    with pytest.warns(UserWarning, match="mauve"):
        actual = trees.predict(unseen)
    assert_close(actual, model.predict(frame.assign(colour=frame.colour.where([False] * 400))))
    with pytest.raises(ValueError, match=r"lacks the columns.*colour"):
        trees.predict(frame.drop(columns="colour"))
    with pytest.raises(ValueError, match=r"has 3 features.*expecting 4"):
        trees.predict(X_FILLED[:, :3])


@pytest.fixture(scope="module")
def models_by_path(tmp_path_factory):
    """Map the path of each saved file to its model."""
    directory = tmp_path_factory.mktemp("boosters")
    xgboost_model, lightgbm_model, catboost_model = (
        MODEL_FACTORIES[name]() for name in ("xgboost stopped", "lightgbm two", "catboost two")
    )
    xgboost_model.save_model(directory / "x.json")
    xgboost_model.save_model(directory / "x.ubj")
    lightgbm_model.booster_.save_model(directory / "l.txt")
    (directory / "windows.txt").write_bytes(
        (directory / "l.txt").read_bytes().replace(b"\n", b"\r\n")
    )
    catboost_model.save_model(str(directory / "c.cbm"))
    catboost_model.save_model(str(directory / "c.json"), format="json")
    models_by_initial = {
        "x": xgboost_model,
        "l": lightgbm_model,
        "w": lightgbm_model,
        "c": catboost_model,
    }
    return {path: models_by_initial[path.name[0]] for path in directory.iterdir()}


def test_model_files_and_native_boosters_are_read(models_by_path):
    for path, model in models_by_path.items():
        assert_close(
            BoostedTrees.from_model(path).predict(X[:16]), predict_with_library(model, X[:16])
        )
    native = MODEL_FACTORIES[
        "xgboost stopped"
    ]().get_booster()  # includes the trees after best_iteration
    assert_close(BoostedTrees.from_model(native).predict(X[:16]), native.inplace_predict(X[:16]))


def test_corrupt_files_are_rejected(models_by_path, tmp_path):
    for path in models_by_path:
        (tmp_path / "truncated").write_bytes(path.read_bytes()[: path.stat().st_size // 3])
        with pytest.raises(ValueError, match=r"damaged (XGBoost|LightGBM|CatBoost) model file"):
            BoostedTrees.from_model(tmp_path / "truncated")
    text = next(path for path in models_by_path if path.name == "l.txt").read_text()
    for field in "left_child=", "split_feature=", "leaf_value=":
        (tmp_path / "edited").write_text(text.replace(field, field + "9999 ", 1))
        with pytest.raises(ValueError, match="damaged LightGBM"):
            BoostedTrees.from_model(tmp_path / "edited")


@pytest.mark.slow
def test_truncated_ubjson_is_rejected_before_xgboost_parses_it(models_by_path, tmp_path):
    contents = next(path for path in models_by_path if path.name == "x.ubj").read_bytes()
    ends = [
        *range(32, len(contents), len(contents) // 200),
        *range(len(contents) - 64, len(contents)),
    ]
    for end in ends:
        (tmp_path / "truncated").write_bytes(contents[:end])
        with pytest.raises(ValueError, match=r"damaged XGBoost model file \(it is truncated\)"):
            BoostedTrees.from_model(tmp_path / "truncated")


def test_non_booster_files_are_rejected_without_loading(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(Ridge()))
    joblib.dump(Ridge(), tmp_path / "b", compress=3)
    (tmp_path / "c").write_text("x,y\n1,2\n")
    for name, message in ("a", "pickle"), ("b", "pickle"), ("c", "not a boosted model's file"):
        with pytest.raises(ValueError, match=message):
            BoostedTrees.from_model(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no model file"):
        BoostedTrees.from_model(tmp_path / "absent")


class DoublingRegressor(ensemble.GradientBoostingRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


UNEXPORTABLE_MODELS = {
    "objective 'binary:hinge'": lambda: make_xgboost(objective="binary:hinge").fit(
        X_FILLED, BINARY_Y
    ),
    "no trees": lambda: xgboost.XGBRegressor(booster="gblinear", n_estimators=3).fit(
        X_FILLED[:, ::2], y
    ),
    "linear trees": lambda: make_lightgbm(linear_tree=True).fit(X_FILLED, y),
    "hashes the categories": lambda: make_catboost(cat_features=[3]).fit(X_FILLED.astype(int), y),
    "something other than the sum": lambda: DoublingRegressor(n_estimators=3).fit(X_FILLED, y),
}


@pytest.mark.parametrize("reason", UNEXPORTABLE_MODELS)
def test_unexportable_model_reports_reason_and_falls_back_to_predict(reason, tmp_path):
    model = UNEXPORTABLE_MODELS[reason]()
    with pytest.raises(ValueError, match=reason):
        BoostedTrees.from_model(model)
    rows = X_FILLED.astype(int)[:, :: 2 if reason == "no trees" else 1]
    conformal = jaxcp.ConformalRegressor(
        FrozenEstimator(model), method="absolute", calibration="split"
    )
    np.testing.assert_allclose(conformal.fit(rows, y).predict(rows), model.predict(rows), atol=1e-5)
    assert not conformal.array_path_
    assert reason in conformal.array_obstacle_
    with pytest.raises(TypeError, match=reason):
        conformal.save(tmp_path / "model.jaxcp")


def test_unfitted_and_non_boosted_models_are_rejected():
    for model in make_xgboost(), make_lightgbm(), make_catboost(), make_hist_boosting():
        with pytest.raises(ValueError, match="not fitted"):
            BoostedTrees.from_model(model)
    with pytest.raises(TypeError, match="Ridge is not a boosted model"):
        BoostedTrees.from_model(Ridge().fit(X_FILLED, y))
