"""Routes validation sets, `sample_weight`, `groups` and other metadata to the steps and model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sklearn import get_config
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.models.external import Estimator
from jaxcp.training.wrappers.introspection import get_library
from jaxcp.training.wrappers.pipelines import PipelineComponents

# A model that is trained with one of these also needs it for every prediction.
OFFSET_PARAMETERS = {
    *("base_margin", "base_margin_eval_set", "init_score", "eval_init_score"),
    *("baseline", "exposure", "offset"),
}
# Maps each parameter of validation rows to the parameters of their targets and weights.
VALIDATION_FORMATS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "eval_set": (None, ("eval_sample_weight", "sample_weight_eval_set")),
    "eval_X": ("eval_y", ("eval_sample_weight",)),
    "X_val": ("y_val", ("sample_weight_val",)),
}
VALIDATION_PARAMETERS = {
    name
    for rows, (targets, weights) in VALIDATION_FORMATS.items()
    for name in (rows, targets, *weights)
}


class ValidationSet(NamedTuple):
    X: Table
    y: Vector
    """None if `X` is a CatBoost `Pool` or a path, which includes the targets."""
    weights: Vector


def check_fit_parameters(components: PipelineComponents, fit_params: Mapping[str, Any]) -> None:
    if components.frozen and fit_params:
        raise ValueError(
            f"The model is frozen, so the fit parameter {min(fit_params)!r} has no effect. "
            "Remove it."
        )
    for key in (key for key, value in fit_params.items() if value is not None):
        if key.rpartition("__")[2] in OFFSET_PARAMETERS:
            raise ValueError(
                f"{key!r} trains the model with an offset that jaxcp's predictions would omit. "
                "Pass the offset as a column of X instead. For an exposure, fit y / exposure with "
                "sample_weight=exposure."
            )
        if is_validation_parameter(key) and _transforms_inside(components.final):
            raise ValueError(
                f"{key!r} would skip the transformers inside {type(components.final).__name__}. "
                "Put the transformers outside it, or list the parameter in the pipeline's "
                "transform_input."
            )


def route_metadata(
    components: PipelineComponents, fit_params: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `fit_params` with a `step__name` entry for each value that a component consumes.

    `metadata` holds the `sample_weight` and `groups` that the user passed to `fit`.
    """
    if components.frozen or isinstance(components.final, list | tuple):
        return dict(fit_params)
    available, routed, consumed = {**metadata, **fit_params}, {}, set()
    consumers = [(step.name, step.transformer) for step in components.steps if not step.frozen]
    for prefix, estimator in [*consumers, (components.final_name, components.final)]:
        for name, source in _get_requests(estimator, available).items():
            routed[f"{prefix}__{name}" if prefix else name] = available[source]
            consumed.add(source)
    return {key: value for key, value in fit_params.items() if key not in consumed} | routed


def declines_sample_weight(estimator: Estimator) -> bool:
    """Whether `set_fit_request(sample_weight=False)` was called on `estimator`."""
    requests = getattr(getattr(_get_routing(estimator), "fit", None), "requests", {})
    return requests.get("sample_weight") is False


def find_weight_parameter(estimator: Estimator) -> str | None:
    """Return the keyword by which `estimator.fit` passes sample weights to its model, or None."""
    is_router = isinstance(_get_routing(estimator), MetadataRouter)
    if is_router or has_fit_parameter(estimator, "sample_weight"):
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        if any(hasattr(step, "fit_resample") for _, step in estimator.steps):
            return None  # A sampler resamples the rows but not their weights.
        name, last = estimator.steps[-1]
        keyword = find_weight_parameter(last)
        return keyword and f"{name}__{keyword}"
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    inner = _get_inner_estimator(estimator)
    return "sample_weight" if inner is None else find_weight_parameter(inner)


def _get_requests(estimator: Estimator, available: Mapping[str, Any]) -> dict[str, str]:
    """Map each keyword that `estimator` requests to the key of its value in `available`."""
    routing = _get_routing(estimator)
    if routing is None:
        keyword = _find_groups_parameter(estimator) if "groups" in available else None
        return {keyword: "groups"} if keyword else {}
    if isinstance(routing, MetadataRouter):  # It resolves aliases itself.
        names = routing.consumes("fit", available) | routing.consumes("fit_transform", available)
        return {name: name for name in names}
    requests = routing.fit.requests
    sources = {name: name if request is True else request for name, request in requests.items()}
    return {name: source for name, source in sources.items() if source in available}


def _get_routing(estimator: Estimator) -> Any:
    """Return None unless metadata routing is enabled and `estimator` supports it."""
    if not get_config()["enable_metadata_routing"]:
        return None
    try:
        return get_routing_for_object(estimator)
    except NotImplementedError:  # AdaBoost does not support routing.
        return None


def _find_groups_parameter(estimator: Estimator) -> str | None:
    """Return the keyword that passes groups to a group-aware splitter, without routing."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        keyword = _find_groups_parameter(last)
        return keyword and f"{name}__{keyword}"
    if hasattr(estimator, "fit") and has_fit_parameter(estimator, "groups"):
        return "groups"
    splitter = getattr(estimator, "cv", None)
    if not hasattr(splitter, "get_n_splits"):
        inner = _get_inner_estimator(estimator)
        return None if inner is None else _find_groups_parameter(inner)
    # scikit-learn's other splitters warn that they ignore groups.
    is_custom = get_library(type(splitter)) != "sklearn"
    reads_groups = is_custom or get_routing_for_object(splitter).consumes("split", ["groups"])
    return "groups" if reads_groups else None


def _transforms_inside(estimator: Estimator) -> bool:
    """Whether an opaque wrapper transforms `X` or `y`, but not the validation sets."""
    if isinstance(estimator, Pipeline):
        *steps, last = (step for _, step in estimator.steps)
        has_transformers = any(hasattr(step, "transform") for step in steps)
        return (has_transformers and not estimator.transform_input) or _transforms_inside(last)
    inner = _get_inner_estimator(estimator)
    is_target_wrapper = isinstance(estimator, TransformedTargetRegressor)
    return is_target_wrapper or (inner is not None and _transforms_inside(inner))


def _get_inner_estimator(wrapper: Estimator) -> Estimator:
    return getattr(wrapper, "estimator", getattr(wrapper, "regressor", None))


def is_validation_parameter(key: str) -> bool:
    return key.rpartition("__")[2] in VALIDATION_PARAMETERS


def map_validation_sets(
    convert: Callable[[ValidationSet], ValidationSet], fit_params: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `fit_params` with each validation set converted, in its original format."""
    result = dict(fit_params)
    for key, value in fit_params.items():
        name = key.rpartition("__")[2]
        if name not in VALIDATION_FORMATS or value is None:
            continue
        try:
            result |= _convert_parameter(convert, fit_params, key.removesuffix(name), name)
        except ValueError as error:
            raise ValueError(f"In {key}, which must have the form of X and y: {error}") from error
    return result


def _convert_parameter(
    convert: Callable, fit_params: Mapping[str, Any], prefix: str, name: str
) -> dict[str, Any]:
    target_name, weight_names = VALIDATION_FORMATS[name]
    key, target_key = prefix + name, f"{prefix}{target_name}"
    rows, targets = fit_params[key], fit_params.get(target_key)
    if target_name is None:
        entries = rows if isinstance(rows, list) else [rows]
        pairs = [pair if isinstance(pair, list | tuple) else (pair, None) for pair in entries]
    elif targets is None:
        raise ValueError(f"{target_name} is missing. Pass it too.")
    else:
        pairs = list(zip(rows, targets, strict=True)) if type(rows) is tuple else [(rows, targets)]

    weight_keys = [prefix + weight_name for weight_name in weight_names]
    weight_keys = [key for key in weight_keys if fit_params.get(key) is not None]
    weights = fit_params[weight_keys[0]] if weight_keys else {}
    if not isinstance(weights, dict):  # LightGBM also accepts a dict keyed by set index.
        weights = dict(enumerate([weights] if name == "X_val" else weights))
    sets = [convert(ValidationSet(X, y, weights.get(i))) for i, (X, y) in enumerate(pairs)]

    result: dict[str, Any] = {key: [X if y is None else (X, y) for X, y, _ in sets]}
    if target_name is not None and type(rows) is tuple:
        result = {key: tuple(X for X, _, _ in sets), target_key: tuple(y for _, y, _ in sets)}
    elif target_name is not None:
        result = {key: sets[0].X, target_key: sets[0].y}
    new_weights = sets[0].weights if name == "X_val" else [entry.weights for entry in sets]
    return result | dict.fromkeys(weight_keys[:1], new_weights)
