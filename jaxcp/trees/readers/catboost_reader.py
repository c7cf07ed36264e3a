"""Reads CatBoost models. A row goes left if `feature <= border`, compared in float32."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.frames import Table
from jaxcp.trees.booster import Booster, InputSignature
from jaxcp.trees.readers import common
from jaxcp.trees.table import NO_CHILD, ExportError, TreeTable

LIBRARY_NAME = "CatBoost"
CASTING = CastingPolicy(infinity="keep")
MAX_LEAF_COUNT = 2**23  # oblivious trees are expanded here, to one split per leaf

LINKS = {
    **dict.fromkeys(("RMSE", "MAE", "MAPE", "Huber", "Lq", "LogCosh", "Expectile"), "identity"),
    **dict.fromkeys(("Quantile", "MultiQuantile", "LogLinQuantile", "MultiRMSE"), "identity"),
    **dict.fromkeys(("MultiRMSEWithMissingValues", "PythonUserDefinedPerObject"), "identity"),
    **dict.fromkeys(("Poisson", "Tweedie"), "exp"),
    **dict.fromkeys(("Logloss", "CrossEntropy", "Focal"), "binary"),
    **dict.fromkeys(("MultiClassOneVsAll", "MultiLogloss", "MultiCrossEntropy"), "sigmoid"),
    "MultiClass": "softmax",
    "RMSEWithUncertainty": "mean_and_variance",
}
PREDICTION_TYPES = {
    **dict.fromkeys(("binary", "sigmoid", "softmax"), "Probability"),
    "exp": "Exponent",
    "mean_and_variance": "RMSEWithUncertainty",
}


def accepts(model: Any) -> bool:
    return common.is_from_library("catboost", model)


def load_model_file(path: Path) -> Any:
    import catboost

    with path.open("rb") as file:
        is_binary = file.read(4) == b"CBM1"
    if not is_binary:  # CatBoost loads truncated JSON as a model without trees.
        json.loads(path.read_bytes())
    return catboost.CatBoost().load_model(str(path), "cbm" if is_binary else "json")


def get_feature_names(model: Any) -> tuple[str, ...] | None:
    feature_names = tuple(model.feature_names_)
    return None if feature_names == tuple(map(str, range(len(feature_names)))) else feature_names


def predict(model: Any, X: Table) -> np.ndarray:
    """The outputs to calibrate, which exclude the variance of `RMSEWithUncertainty`."""
    outputs = _predict_all_outputs(model, X)
    has_variance = np.ndim(outputs) == 2 and LINKS.get(get_loss_name(model)) == "mean_and_variance"
    return outputs[:, 0] if has_variance else outputs


def _predict_all_outputs(model: Any, X: Table) -> np.ndarray:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    if hasattr(model, "score"):  # The base class has no `score`, and returns raw sums by default.
        return model.predict(X)
    link = LINKS.get(get_loss_name(model), "")
    return model.predict(X, PREDICTION_TYPES.get(link, "RawFormulaVal"))


def read_model(model: Any) -> Booster:
    loss = get_loss_name(model)
    if loss not in LINKS:
        raise common.make_objective_error(LIBRARY_NAME, loss)
    if model.get_tree_leaf_counts().sum() > MAX_LEAF_COUNT:
        raise ExportError(f"This CatBoost model has more than {MAX_LEAF_COUNT:,} leaves")
    if hashed := sorted(model.get_cat_feature_indices() + model.get_text_feature_indices()):
        raise ExportError(f"CatBoost hashes the categories or texts of the features {hashed}")
    borders, document = model.get_borders(), export_json(model)
    if document["features_info"].get("embedding_features"):
        raise ExportError("CatBoost derives features from embeddings")

    conditions = [  # indexed by a split's `split_index`
        feature | {"border": border}
        for feature in document["features_info"]["float_features"]
        for border in borders[feature["flat_feature_index"]]
    ]
    scale, bias = document["scale_and_bias"]
    tables = [_read_oblivious(tree, conditions) for tree in document.get("oblivious_trees", ())]
    tables += [_read_nested(tree, conditions) for tree in document.get("trees", ())]
    sum_count = tables[0].value.shape[1]
    has_classes = LINKS[loss] == "binary" or loss.startswith("MultiClass")
    return Booster(
        tables=[table._replace(value=scale * table.value) for table in tables],
        groups=np.zeros(len(tables), int),
        bias=np.broadcast_to(np.array(bias, float), sum_count),
        link=LINKS[loss],
        signature=InputSignature(len(model.feature_names_), get_feature_names(model), CASTING),
        predict=functools.partial(_predict_all_outputs, model),
        classes=common.get_classes(model, sum_count) if has_classes else None,
        gives_quantiles=loss == "MultiQuantile",
    )


def export_json(model: Any) -> dict[str, Any]:
    """CatBoost cannot write an infinite border as JSON, so it exports a copy with finite ones."""
    import catboost

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        borders = model.get_borders().values()
        arrays = [np.array(values, "<f4") for values in borders if np.isinf(values).any()]
        if arrays:
            model.save_model(str(path))
            contents = path.read_bytes()
            for array in arrays:  # A .cbm file stores an array after its length.
                length = len(array).to_bytes(4, "little")
                finite = np.nan_to_num(array)
                contents = contents.replace(length + array.tobytes(), length + finite.tobytes())
            model = catboost.CatBoost().load_model(blob=contents)
        model.save_model(str(path), format="json")
        return json.loads(path.read_bytes())


def get_loss_name(model: Any) -> str:
    return str(model.get_all_params().get("loss_function", "RMSE")).partition(":")[0]


def _make_table(
    tests: list[dict[str, Any]], test_indices: np.ndarray, left: np.ndarray, values: np.ndarray
) -> TreeTable:
    """Node `i` gets the condition `test_indices[i]`, which for a leaf may be `len(tests)`."""
    features = np.array([*(test["flat_feature_index"] for test in tests), 0])
    borders = np.array([*(test["border"] for test in tests), 0], np.float32).astype(float)
    nan_goes_left = np.array([*(test["nan_value_treatment"] != "AsTrue" for test in tests), True])
    columns = features[test_indices], borders[test_indices], nan_goes_left[test_indices]
    return TreeTable(left, left + 1, *columns, values)


def _read_oblivious(tree: dict[str, Any], conditions: list[dict[str, Any]]) -> TreeTable:
    """Expand an oblivious tree. Split `i` sets bit `i` of the leaf index; the last is the root."""
    splits = [conditions[split["split_index"]] for split in reversed(tree["splits"] or [])]
    leaf_count = 2 ** len(splits)
    levels = np.repeat(np.arange(len(splits) + 1), 2 ** np.arange(len(splits) + 1))
    left = np.where(levels < len(splits), 2 * np.arange(len(levels)) + 1, NO_CHILD)
    values = np.array(tree["leaf_values"], float).reshape(leaf_count, -1)
    values = np.pad(values, ((leaf_count - 1, 0), (0, 0)))
    return _make_table(splits, levels, left, values)


def list_nested_nodes(root: dict[str, Any]) -> list[dict[str, Any]]:
    nodes = [root]
    for node in nodes:  # breadth first: the loop extends the list
        nodes += [node["left"], node["right"]] if "split" in node else []
    return nodes


def _read_nested(root: dict[str, Any], conditions: list[dict[str, Any]]) -> TreeTable:
    nodes = list_nested_nodes(root)
    is_split = np.array(["split" in node for node in nodes])
    earlier_splits = np.cumsum(is_split) - is_split
    left = np.where(is_split, 2 * earlier_splits + 1, NO_CHILD)
    values = np.zeros((len(nodes), np.size(nodes[-1]["value"])))
    values[~is_split] = [np.atleast_1d(node["value"]) for node in nodes if "split" not in node]
    splits = [conditions[node["split"]["split_index"]] for node in nodes if "split" in node]
    return _make_table(splits, earlier_splits, left, values)
