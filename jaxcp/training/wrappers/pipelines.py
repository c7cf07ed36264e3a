"""Splits a user's estimator into preprocessing steps, wrappers and the final model.

A `TransformedTargetRegressor` is unwrapped, so that calibration uses the model's target scale.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils import get_tags

from jaxcp.data.frames import Table, restore_list_input, to_table
from jaxcp.data.labels import DecisionThreshold
from jaxcp.data.target_scale import PiecewiseLinearTransform
from jaxcp.models.external import Estimator
from jaxcp.training.wrappers.introspection import overrides_method, overrides_prediction

THRESHOLD_WRAPPERS = FixedThresholdClassifier, TunedThresholdClassifierCV
# A fitted shift and scale change no tree's splits, so these leak no target information.
LEAK_FREE_TRANSFORMERS = FunctionTransformer, StandardScaler, MinMaxScaler, RobustScaler


class OutOfBagError(ValueError):
    """The model has no valid out-of-bag predictions of its training rows."""


class PipelineStep(NamedTuple):
    name: str
    """The prefix of its fit parameters."""
    transformer: Estimator
    frozen: bool

    def apply(self, X: Table, y: np.ndarray | None, fit_params: Mapping[str, Any]) -> Table:
        """Transform the rows, fitting on them first unless the step is frozen."""
        if self.frozen:
            return to_table(self.transformer.transform(restore_list_input(X)))
        step_params = _select_parameters(self.name, fit_params)
        return to_table(self.transformer.fit_transform(restore_list_input(X), y, **step_params))

    def apply_without_target(
        self, X: Table, y: np.ndarray, fit_params: Mapping[str, Any], hint: str
    ) -> Table:
        """Apply the step with `y=None`. Reject it if it needs `y`, even if its tags omit that."""
        leakage_error = OutOfBagError(
            f"The pipeline step {self.name!r}, {' '.join(repr(self.transformer).split())}, needs "
            f"the target, which would leak into the calibration rows. {hint}"
        )
        has_tags = hasattr(self.transformer, "__sklearn_tags__")
        if has_tags and get_tags(self.transformer).target_tags.required:
            raise leakage_error
        try:
            if self.frozen:
                clone(self.transformer, safe=False).fit(restore_list_input(X), None)
            return self.apply(X, None, fit_params)
        except Exception as error:
            # An error that is unrelated to the target is raised again here.
            clone(self.transformer, safe=False).fit(restore_list_input(X), y)
            raise leakage_error from error


class PipelineComponents(NamedTuple):
    """References to an estimator's components, so that fitting them fits the estimator.

    A wrapper that must fit itself, such as a search, is `final` until it is fitted. A wrapper that
    overrides `predict` is always `final`.
    """

    steps: tuple[PipelineStep, ...]
    final: Estimator
    frozen: bool
    """Whether the final model was passed already fitted."""
    final_name: str = ""
    """The prefix of its fit parameters."""
    resampled: bool = False
    """Whether a sampler changed the rows that the frozen model was trained on."""
    target_wrapper: TransformedTargetRegressor | None = None
    threshold_wrapper: Estimator = None

    @classmethod
    def from_estimator(cls, estimator: Estimator, frozen: bool = False) -> Self:
        if isinstance(estimator, FrozenEstimator):
            return cls.from_estimator(estimator.estimator, frozen=True)
        if isinstance(estimator, list | tuple):
            frozen = frozen or all(cls.from_estimator(member).frozen for member in estimator)
            return cls((), estimator, frozen)
        if overrides_prediction(estimator) or (not frozen and overrides_method(estimator, "fit")):
            return cls((), estimator, frozen or not hasattr(estimator, "fit"))
        if frozen and hasattr(estimator, "best_estimator_") and hasattr(estimator, "cv_results_"):
            return cls.from_estimator(estimator.best_estimator_, frozen)
        if isinstance(estimator, Pipeline):
            return cls.from_pipeline(estimator, frozen)
        if type(estimator) is TransformedTargetRegressor:
            inner = getattr(estimator, "regressor_", None) if frozen else estimator.regressor
            components = None if inner is None else cls.from_estimator(inner, frozen)
            if components is not None and components.target_wrapper is None:
                return components._replace(target_wrapper=estimator)
        if _thresholds_probabilities(estimator) and (frozen or hasattr(estimator, "threshold")):
            inner = getattr(estimator, "estimator_", estimator.estimator)
            return cls.from_estimator(inner, frozen)._replace(threshold_wrapper=estimator)
        return cls((), estimator, frozen or not hasattr(estimator, "fit"))

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline, frozen: bool) -> Self:
        """Split a pipeline, even if its class overrides `predict`."""
        *named_steps, (last_name, last) = pipeline.steps
        samplers = [name for name, step in named_steps if hasattr(step, "fit_resample")]
        if samplers and not frozen:
            return cls((), pipeline, frozen)
        steps = [
            PipelineStep(name, unwrap_frozen(step), frozen or isinstance(step, FrozenEstimator))
            for name, step in named_steps
            if step not in (None, "passthrough") and name not in samplers
        ]
        inner = cls.from_estimator(last, frozen)
        steps += [step._replace(name=f"{last_name}__{step.name}") for step in inner.steps]
        return inner._replace(
            steps=tuple(steps),
            final_name=f"{last_name}__{inner.final_name}".removesuffix("__"),
            resampled=inner.resampled or bool(samplers),
        )

    @property
    def transformers(self) -> tuple[Estimator, ...]:
        return tuple(step.transformer for step in self.steps)

    @property
    def learns_from_targets(self) -> bool:
        transformer = getattr(self.target_wrapper, "transformer", None)
        return transformer is not None and not isinstance(transformer, LEAK_FREE_TRANSFORMERS)

    def apply_steps(self, X: Table) -> Table:
        return apply_transformers(self.transformers, X)

    def transform_targets(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as the final model receives it."""
        return y if self.target_wrapper is None else transform_targets(self.target_wrapper, y)

    def get_final_parameters(self, fit_params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parameters prefixed with the final model's name, or with no step's name."""
        names = *(step.name for step in self.steps), self.final_name
        prefixes = tuple(f"{name}__" for name in names)
        shared = {key: value for key, value in fit_params.items() if not key.startswith(prefixes)}
        return shared | _select_parameters(self.final_name, fit_params)

    def get_threshold(self, classes: Sequence[Hashable]) -> DecisionThreshold | None:
        """Return the decision threshold of a fitted wrapper around a binary classifier."""
        wrapper = self.threshold_wrapper
        if wrapper is None:
            return None
        if len(classes) != 2:
            raise ValueError(f"{type(wrapper).__name__} needs two classes, not {len(classes)}.")
        threshold = wrapper.threshold if hasattr(wrapper, "threshold") else wrapper.best_threshold_
        # A tuned wrapper keeps its positive label only in its scorer.
        label = getattr(wrapper, "pos_label", None)
        label = wrapper._curve_scorer._get_pos_label() if hasattr(wrapper, "cv") else label
        label = classes[1] if label is None else label
        return DecisionThreshold(label, 0.5 if threshold == "auto" else float(threshold))


def unwrap_frozen(estimator: Estimator) -> Estimator:
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def _select_parameters(name: str, fit_params: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{name}__"
    keys = [key for key in fit_params if key.startswith(prefix)]
    return {key.removeprefix(prefix): fit_params[key] for key in keys}


def apply_transformers(transformers: Sequence[Estimator], X: Table) -> Table:
    """Apply fitted transformers. An empty batch skips them, since they would reject it."""
    for transformer in transformers if X.shape[0] else ():
        X = to_table(transformer.transform(restore_list_input(X)))
    return X


def _thresholds_probabilities(estimator: Estimator) -> bool:
    if not isinstance(estimator, THRESHOLD_WRAPPERS):
        return False
    if estimator.response_method == "decision_function" or not hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"This {type(estimator).__name__} thresholds a decision function, but jaxcp derives "
            "labels from probabilities. Pass its inner classifier, or threshold predict_proba."
        )
    return True


def fit_transformer(wrapper: TransformedTargetRegressor, y: np.ndarray) -> None:
    """Fit only the wrapper's transformer. Its regressor is fitted in place, separately."""
    regressor, wrapper.regressor = wrapper.regressor, DummyRegressor()
    try:
        wrapper.fit(np.zeros((len(y), 1)), y)
    finally:
        wrapper.regressor = wrapper.regressor_ = regressor


def transform_targets(wrapper: TransformedTargetRegressor, y: np.ndarray) -> np.ndarray:
    """Return `y` as the fitted `wrapper` passes it to its model."""
    with np.errstate(all="ignore"):
        return np.asarray(wrapper.transformer_.transform(y[:, None]), float).ravel()


def make_warp(wrapper: Estimator, y: np.ndarray) -> PiecewiseLinearTransform | None:
    """Return a fitted wrapper's transformation, or None unless it is increasing over `y`."""
    try:
        warped = transform_targets(wrapper, y)
    except ValueError:  # Some targets lie outside its domain.
        return None
    return PiecewiseLinearTransform.from_inverse(wrapper.transformer_.inverse_transform, warped)
