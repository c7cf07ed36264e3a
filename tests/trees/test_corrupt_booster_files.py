"""A corrupt booster file raises an error before it can crash the library that parses it."""

import contextlib
import json

import lightgbm
import numpy as np
import pytest
import xgboost

from jaxcp.trees.readers.registry import load_booster_file
from jaxcp.trees.readers.xgboost_validation import parse_ubjson, validate_model_file
from tests.support.boosters import make_lightgbm, make_shop_frame, make_xgboost

X, y = make_shop_frame(200)
X_NUMERIC = X[["floor area"]]
MODEL_FACTORIES = {
    "categories": lambda: make_xgboost(enable_categorical=True, n_estimators=2).fit(X, y),
    "vector leaves": lambda: make_xgboost(multi_strategy="multi_output_tree").fit(
        X_NUMERIC, np.c_[y, -y]
    ),
    "dart": lambda: make_xgboost(xgboost.XGBClassifier, booster="dart").fit(
        X_NUMERIC, y.astype(int) % 3
    ),
    "forest": lambda: make_xgboost(xgboost.XGBRFRegressor).fit(X_NUMERIC, y),
    "pruned": lambda: make_xgboost(tree_method="exact", gamma=15).fit(X_NUMERIC, y),
    "linear": lambda: xgboost.XGBRegressor(booster="gblinear", n_estimators=2).fit(X_NUMERIC, y),
}


@pytest.fixture(scope="module")
def booster():
    return MODEL_FACTORIES["categories"]().get_booster()


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_intact_xgboost_files_are_valid(name):
    booster = MODEL_FACTORIES[name]().get_booster()
    for file_format in "json", "ubj":
        validate_model_file(bytes(booster.save_raw(file_format)))


@pytest.mark.slow
def test_ubjson_with_bytes_removed_is_rejected(booster):
    contents = bytes(booster.save_raw("ubj"))
    for start in range(2, len(contents) - 64, 23):
        with pytest.raises((ValueError, KeyError)):
            validate_model_file(contents[:start] + contents[start + 1 + start % 64 :])
    with pytest.raises(ValueError, match="unexpected data"):
        parse_ubjson(contents + b"}")


@pytest.mark.slow
def test_ubjson_with_a_changed_byte_never_crashes(booster, tmp_path):
    contents, generator = booster.save_raw("ubj"), np.random.default_rng(0)
    for index in generator.choice(len(contents), 100):
        changed = bytearray(contents)
        changed[index] ^= generator.integers(1, 256)
        (tmp_path / "model").write_bytes(changed)
        with contextlib.suppress(ValueError):
            load_booster_file(tmp_path / "model").inplace_predict(np.ones((2, 4)))


@pytest.mark.parametrize(
    "path",
    [
        *(f"trees 0 {name} 1" for name in ("left_children", "right_children", "parents")),
        *(f"trees 0 {name} 0" for name in ("split_indices", "split_type", "default_left")),
        *(f"trees 0 categories_{name} 0" for name in ("nodes", "segments", "sizes")),
        "trees 0 right_children -1",
        "trees 1 id",
        "tree_info 0",
        "iteration_indptr 1",
        "cats enc 1 offsets 1",
        "cats feature_segments 2",
        "cats sorted_idx 0",
    ],
)
def test_xgboost_index_out_of_range_is_rejected(booster, path, tmp_path):
    document = json.loads(booster.save_raw("json"))
    *keys, last_key = (key if key[0].isalpha() else int(key) for key in path.split())
    container = document["learner"]["gradient_booster"]["model"]
    for key in keys:
        container = container[key]
    for value in -5, 99999:
        container[last_key] = value
        (tmp_path / "model").write_text(json.dumps(document))
        with pytest.raises(ValueError, match="damaged XGBoost model file"):
            load_booster_file(tmp_path / "model")


def test_xgboost_cycle_is_rejected(booster):
    document = json.loads(booster.save_raw("json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    tree["left_children"][1], tree["right_children"][1] = 1, 2
    with pytest.raises(ValueError, match="children and parents disagree"):
        validate_model_file(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("original", "replacement"),
    [("left_child=-1", "left_child=1"), ("num_tree_per_iteration=3", "num_tree_per_iteration=0")],
)
def test_inconsistent_lightgbm_file_is_rejected(original, replacement, tmp_path):
    model = make_lightgbm(lightgbm.LGBMClassifier, num_leaves=2).fit(X_NUMERIC, y.astype(int) % 3)
    text = model.booster_.model_to_string()
    (tmp_path / "model").write_text(text.replace(original, replacement))
    with pytest.raises(ValueError, match="damaged LightGBM model file"):
        load_booster_file(tmp_path / "model")
