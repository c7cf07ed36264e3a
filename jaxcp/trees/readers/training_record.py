"""Reads the training statistics in a boosted model: leaf covers, loss and step settings.

Tree and node indices match the `Booster` that the library's reader returns.
"""

import json
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxcp.trees.booster import Booster
from jaxcp.trees.readers.catboost_reader import export_json, get_loss_name, list_nested_nodes
from jaxcp.trees.readers.common import is_from_library
from jaxcp.trees.readers.gradient_boosting_reader import EXACT_BOOSTING_TYPES
from jaxcp.trees.table import NO_CHILD

Loss = Literal["likelihood", "quantile"]

LOSSES: dict[str, Loss] = {
    **dict.fromkeys(("reg:squarederror", "reg:logistic", "binary:logistic"), "likelihood"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "likelihood"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "likelihood"),
    **dict.fromkeys(("regression", "binary", "multiclass", "cross_entropy"), "likelihood"),
    **dict.fromkeys(("squared_error", "log_loss", "poisson", "gamma", "tweedie"), "likelihood"),
    **dict.fromkeys(("RMSE", "Logloss", "CrossEntropy", "MultiClass"), "likelihood"),
    **dict.fromkeys(("reg:absoluteerror", "reg:quantileerror", "regression_l1"), "quantile"),
    **dict.fromkeys(("absolute_error", "quantile", "MAE", "Quantile"), "quantile"),
}
POISSON_HESSIAN_SCALE = float(np.exp(0.7))  # the default of XGBoost and of LightGBM
MAX_SOLVED_TREES = 32


class TrainingRecord(NamedTuple):
    get_covers: Callable[[int], Float[np.ndarray, " nodes"]]
    """Maps a tree index to the total weight of the training rows in each leaf."""
    row_count: float
    """The first tree's number of training rows, or infinity if sample weights hide it."""
    loss: Loss | None
    """None if the leaf values follow a formula that these fields do not describe."""
    learning_rate: float
    l2_penalty: float = 0.0
    l1_penalty: float = 0.0
    covers_are_hessians: bool = False
    hessian_scale: float = 1.0
    """The ratio of the library's Hessian to the true Hessian."""
    variance_power: float = 1.0
    """The Tweedie variance power, for a logarithmic link."""
    is_converged: bool = False
    """Whether leaf values result from several Newton steps instead of one."""


def read_training_record(model: Any, booster: Booster) -> TrainingRecord:
    readers = {"xgboost": _read_xgboost, "lightgbm": _read_lightgbm, "catboost": _read_catboost}
    matches = (read for library, read in readers.items() if is_from_library(library, model))
    return next(matches, _read_scikit_learn)(model, booster)


def _read_xgboost(model: Any, booster: Booster) -> TrainingRecord:
    native = model.get_booster() if hasattr(model, "get_booster") else model
    learner = json.loads(native.save_raw("json"))["learner"]
    objective, ensemble = learner["objective"], learner["gradient_booster"]
    trees = ensemble.get("gbtree", ensemble)["model"]["trees"]
    loss, settings = LOSSES.get(objective["name"]), native.save_config()
    if "weight_drop" in ensemble | ensemble.get("model", {}) or _is_constrained(settings):
        loss = None
    learning_rate, l2_penalty, l1_penalty = _find_setting(settings, "eta", 0.3), 0.0, 0.0
    if loss == "likelihood" and booster.tables[0].value.shape[1] == 1:
        learning_rate, l2_penalty, l1_penalty = _solve_step_settings(trees[-MAX_SOLVED_TREES:])
    is_poisson = objective["name"] == "count:poisson"
    power = _find_setting(json.dumps(objective), "tweedie_variance_power", 2.0 - is_poisson)
    first_hessian = 1.0
    if booster.link in ("binary", "softmax"):  # Every row starts from the same probability.
        is_binary = booster.link == "binary"
        probability = scipy.special.softmax(np.append(booster.bias, [0] * is_binary))[0]
        first_hessian = probability * (1 - probability) * (2 - is_binary)
    first_covers = np.array(trees[0]["sum_hessian"]) / first_hessian
    return TrainingRecord(
        lambda index: np.array(trees[index]["sum_hessian"], float),
        _count_rows(first_covers, total=float(first_covers[0])),
        loss,
        learning_rate,
        l2_penalty,
        l1_penalty,
        covers_are_hessians=True,
        hessian_scale=POISSON_HESSIAN_SCALE if is_poisson else 1.0 + (booster.link == "softmax"),
        variance_power=power,
    )


def _solve_step_settings(trees: list[dict[str, Any]]) -> tuple[float, float, float]:
    """Solve for the learning rate and the L2 and L1 penalties, which XGBoost's files omit.

    A node's gradient sum, `weight * (cover + l2) + l1 * sign(weight)`, equals its children's total.
    A leaf's weight is its value divided by the learning rate.
    """
    equations = []
    for tree in trees:
        left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
        is_split = left != NO_CHILD
        weights = np.where(is_split, tree["base_weights"], tree["split_conditions"])
        terms = np.stack([weights * tree["sum_hessian"], weights], axis=1)
        split_terms, leaf_terms = terms * is_split[:, None], terms * ~is_split[:, None]
        terms = np.column_stack([split_terms, np.sign(weights), leaf_terms])
        terms[weights == 0] = np.nan  # The L1 penalty hides such a node's gradient sum.
        equations.append(terms[is_split] - terms[left[is_split]] - terms[right[is_split]])
    matrix = np.vstack(equations)
    matrix = matrix[np.isfinite(matrix).all(axis=1)]
    rate, _, scaled_l1, l2 = np.linalg.lstsq(np.delete(matrix, 3, axis=1), -matrix[:, 3])[0]
    return (float(rate), float(l2), float(scaled_l1 / rate)) if rate > 0 else (1.0, 0.0, 0.0)


def _read_lightgbm(model: Any, booster: Booster) -> TrainingRecord:
    text = getattr(model, "booster_", model).model_to_string()
    header, settings = text.partition("\nTree=")[0], text.rpartition("\nend of trees")[2]
    objective = "".join(re.findall(r"^objective=(.*)", header, re.MULTILINE)).partition(" ")[0]
    loss = LOSSES.get(objective)
    if re.search(r"\[boosting: (dart|rf)", settings) or _is_constrained(settings):
        loss = None
    field = "leaf_weight" if loss == "likelihood" else "leaf_count"
    lines = re.findall(rf"^{field}=(.*)", text, re.MULTILINE)

    def get_covers(index: int) -> Float[np.ndarray, " nodes"]:
        covers = np.array(lines[index].split() if lines else [], float)
        return np.pad(covers, (booster.tables[index].n_nodes - len(covers), 0))

    power = _find_setting(settings, "tweedie_variance_power", 1.5)
    softmax_scale = _get_softmax_scale(booster)
    return TrainingRecord(
        get_covers,
        sum(map(int, "".join(re.findall(r"\nleaf_count=(.*)", text)[:1]).split())) or np.inf,
        loss,
        _find_setting(settings, "learning_rate", 0.1),
        _find_setting(settings, "lambda_l2", 0.0),
        _find_setting(settings, "lambda_l1", 0.0),
        covers_are_hessians=loss == "likelihood",
        hessian_scale=POISSON_HESSIAN_SCALE if objective == "poisson" else softmax_scale,
        variance_power={"poisson": 1.0, "gamma": 2.0}.get(objective, power),
    )


def _read_catboost(model: Any, booster: Booster) -> TrainingRecord:
    document = export_json(model)  # get_leaf_weights fails for several classes
    settings, trees = model.get_all_params(), document.get("oblivious_trees") or document["trees"]

    def get_covers(index: int) -> Float[np.ndarray, " nodes"]:
        if "leaf_values" in trees[index]:
            covers = np.array(trees[index].get("leaf_weights", []), float)
            return np.pad(covers, (booster.tables[index].n_nodes - len(covers), 0))
        nodes = list_nested_nodes(trees[index])
        return np.array([node.get("weight", 0) for node in nodes], float)

    return TrainingRecord(
        get_covers,
        _count_rows(get_covers(0), total=float(get_covers(0).sum())),
        None if settings.get("monotone_constraints") else LOSSES.get(get_loss_name(model)),
        float(settings.get("learning_rate", 1)),
        float(settings.get("l2_leaf_reg", 0)),
        is_converged=settings.get("leaf_estimation_iterations", 1) > 1,
    )


def _read_scikit_learn(model: Any, booster: Booster) -> TrainingRecord:
    loss = LOSSES.get(model.loss) if isinstance(model.loss, str) else None
    if isinstance(model, EXACT_BOOSTING_TYPES):
        covers = [member.tree_.weighted_n_node_samples for member in model.estimators_.ravel()]
        row_count = model.estimators_[0, 0].tree_.n_node_samples[0]
        rate, scale = model.learning_rate, _get_softmax_scale(booster)
        return TrainingRecord(covers.__getitem__, row_count, loss, rate, hessian_scale=scale)
    trees = [tree for iteration in model._predictors for tree in iteration]
    return TrainingRecord(
        lambda index: trees[index].nodes["count"].astype(float),
        trees[0].nodes["count"][0],
        loss if model.monotonic_cst is None else None,
        model.learning_rate,
        model.l2_regularization,
        variance_power=2.0 if model.loss == "gamma" else 1.0,
    )


def _count_rows(covers: Float[np.ndarray, " nodes"], total: float) -> float:
    """Return `total` if all covers are integers, and thus row counts; otherwise infinity."""
    return float(total) if total and np.allclose(covers, covers.round(), 1e-5, 1e-3) else np.inf


def _get_softmax_scale(booster: Booster) -> float:
    class_count = len(booster.bias)
    return class_count / (class_count - 1) if booster.link == "softmax" else 1.0


def _is_constrained(settings: str) -> bool:
    return bool(re.search(r'monotone_constraints"?: ?"?[-(0, ]*1', settings))


def _find_setting(settings: str, name: str, default: float) -> float:
    """Parse the numeric setting `name` from XGBoost's JSON or LightGBM's parameter list."""
    match = re.search(rf'["\[]{name}"?: ?"?([-+.\deE]+)', settings)
    return float(match[1]) if match else default
