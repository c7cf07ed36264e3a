"""Traces each output feature of fitted scikit-learn transformers back to one input column."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import sklearn.utils
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from jaxcp.preprocessing.preprocessor import FUNCTIONS


class UnsupportedStepError(ValueError):
    """A pipeline's steps cannot be expressed as a `Preprocessor`."""


class Feature(NamedTuple):
    source: int
    operations: tuple[tuple[str, Any], ...] = ()
    """The name and the constant of each operation on the source column."""
    labels: tuple[Hashable, ...] | None = None
    """If set, the feature is equal for all other present values, so it can be tabulated."""


Features = list[Feature]


def trace_steps(steps: Iterable[Any], features: Features) -> Features:
    for step in steps:
        while type(step) is FrozenEstimator:
            step = step.estimator
        if type(step) in TRACERS:  # A subclass may transform differently.
            features = TRACERS[type(step)](step, features)
        elif getattr(type(step), "transform", None) is SelectorMixin.transform:
            features = [features[index] for index in step.get_support(indices=True)]
        elif step not in (None, "passthrough"):
            raise UnsupportedStepError(f"The pipeline has a {type(step).__name__}")
    return features


def append_operation(features: Features, name: str, constants: Any) -> Features:
    """`constants` has one value, or one per feature. None skips the operation."""
    if constants is None:
        return features
    pairs = zip(features, np.broadcast_to(constants, len(features)).tolist(), strict=True)
    return [
        feature._replace(operations=(*feature.operations, (name, constant)))
        for feature, constant in pairs
    ]


def _tabulate_feature(feature: Feature, labels: list[Hashable]) -> Feature:
    if feature.labels is not None:
        return feature
    if any(name not in ("fill", "mask") for name, _ in feature.operations):
        raise UnsupportedStepError("The pipeline encodes a column after computing with it")
    markers = [constant for name, constant in feature.operations if name == "mask"]
    return Feature(feature.source, labels=(*labels, *markers))


def _trace_column_transformer(step: ColumnTransformer, features: Features) -> Features:
    import pandas as pd

    indices = pd.DataFrame([range(len(features))], columns=getattr(step, "feature_names_in_", None))
    outputs: Features = []
    for name, transformer, columns in step.transformers_:
        if step.output_indices_[name].stop > step.output_indices_[name].start:
            selected = np.ravel(sklearn.utils._safe_indexing(indices, columns, axis=1))
            traced = trace_steps([transformer], [features[index] for index in selected])
            weight = (step.transformer_weights or {}).get(name)
            outputs += append_operation(traced, "multiply", weight)
    return outputs


def _trace_imputer(step: SimpleImputer, features: Features) -> Features:
    import pandas as pd

    if not pd.isna(step.missing_values):
        features = append_operation(features, "mask", step.missing_values)
    filled = append_operation(features, "fill", step.statistics_)
    kept = [filled[index] for index in np.flatnonzero(~pd.isna(step.statistics_))]
    indicated = step.indicator_.features_ if step.add_indicator else ()
    return kept + [_tabulate_feature(features[index], []) for index in indicated]


def _trace_encoder(step: Any, features: Features, widths: Iterable[int]) -> Features:
    outputs: Features = []
    for feature, labels, width in zip(features, step.categories_, widths, strict=True):
        outputs += [_tabulate_feature(feature, labels.tolist())] * width
    return outputs


def _trace_one_hot_encoder(step: preprocessing.OneHotEncoder, features: Features) -> Features:
    widths = np.array([len(labels) for labels in step.categories_])
    for index, infrequent in enumerate(getattr(step, "infrequent_categories_", ())):
        widths[index] -= 0 if infrequent is None else len(infrequent) - 1
    if step.drop_idx_ is not None:
        widths -= [index is not None for index in step.drop_idx_]
    return _trace_encoder(step, features, widths.tolist())


def _trace_target_encoder(step: preprocessing.TargetEncoder, features: Features) -> Features:
    return _trace_encoder(step, features, [len(step.encodings_) // len(features)] * len(features))


def _trace_function(step: preprocessing.FunctionTransformer, features: Features) -> Features:
    if step.func is None:
        return features
    name = getattr(step.func, "__name__", type(step.func).__name__)
    if step.func not in FUNCTIONS or step.kw_args:
        raise UnsupportedStepError(f"The pipeline has a FunctionTransformer of {name}")
    return append_operation(features, name, 0)


def _trace_standard_scaler(step: preprocessing.StandardScaler, features: Features) -> Features:
    features = append_operation(features, "subtract", step.mean_ if step.with_mean else None)
    return append_operation(features, "divide", step.scale_)


def _trace_robust_scaler(step: preprocessing.RobustScaler, features: Features) -> Features:
    features = append_operation(features, "subtract", step.center_)
    return append_operation(features, "divide", step.scale_)


def _trace_min_max_scaler(step: preprocessing.MinMaxScaler, features: Features) -> Features:
    features = append_operation(features, "multiply", step.scale_)
    features = append_operation(features, "add", step.min_)
    return _clip_features(features, *step.feature_range) if step.clip else features


def _trace_max_abs_scaler(step: preprocessing.MaxAbsScaler, features: Features) -> Features:
    features = append_operation(features, "divide", step.scale_)
    return _clip_features(features, -1, 1) if getattr(step, "clip", False) else features


def _clip_features(features: Features, low: float, high: float) -> Features:
    return append_operation(append_operation(features, "maximum", low), "minimum", high)


TRACERS: dict[type, Callable[[Any, Features], Features]] = {
    Pipeline: lambda step, features: trace_steps((inner for _, inner in step.steps), features),
    ColumnTransformer: _trace_column_transformer,
    SimpleImputer: _trace_imputer,
    preprocessing.OneHotEncoder: _trace_one_hot_encoder,
    preprocessing.OrdinalEncoder: lambda step, features: _trace_encoder(
        step, features, [1] * len(features)
    ),
    preprocessing.TargetEncoder: _trace_target_encoder,
    preprocessing.FunctionTransformer: _trace_function,
    preprocessing.StandardScaler: _trace_standard_scaler,
    preprocessing.RobustScaler: _trace_robust_scaler,
    preprocessing.MinMaxScaler: _trace_min_max_scaler,
    preprocessing.MaxAbsScaler: _trace_max_abs_scaler,
}
