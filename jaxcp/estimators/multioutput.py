"""One interface over an estimator's targets, with implementations for one target and for several.

With several targets, a regressor is fitted for each, and a joint calibration combines them.
"""

import abc
import copy
import dataclasses
import functools
import inspect
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from jaxtyping import Float32
from sklearn.utils.validation import check_is_fitted

from jaxcp.conformal.joint import JointCalibration
from jaxcp.data.arrays import Vector, validate_targets
from jaxcp.data.frames import Table
from jaxcp.data.multioutput import TargetNames
from jaxcp.models.base import Model
from jaxcp.models.external import Estimator
from jaxcp.predictors.joint_predictor import CoverageTarget, JointPredictor
from jaxcp.shift.reweighting import reweight_predictor
from jaxcp.storage.schema.estimators import SavedEstimator
from jaxcp.storage.schema.multioutput import SavedMultiOutput
from jaxcp.storage.specs import make_unstorable_error
from jaxcp.training.datasets import RowMetadata
from jaxcp.training.planning import draw_seed
from jaxcp.training.wrappers.adapter import OutputSelector, select_estimator_output
from jaxcp.training.wrappers.fit_parameters import ValidationSet, map_validation_sets
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.trees.readers.registry import load_booster_file

Function = TypeVar("Function", bound=Callable)


class Targets(abc.ABC):
    """The operations of a `ConformalEstimator` that depend on its number of targets."""

    estimators: tuple[Estimator, ...]
    """A single-target estimator for each target."""

    def encode_features(self, X: Table) -> Float32[np.ndarray, "rows features"]:
        first, *others = self.estimators
        encoder: InputEncoder = first.input_encoder_
        features = encoder.encode_features(X, type(first).__name__).astype(np.float32, copy=False)
        if encoder.has_steps and not all(
            np.array_equal(features, other.encode(X), equal_nan=True) for other in others
        ):
            raise ValueError(
                "The pipeline's steps are fitted on the target, so each target has features of its "
                "own. Use encode and predictor_ of each regressor in model.regressors_."
            )
        return features

    @abc.abstractmethod
    def split_targets(self, y: Table) -> list[Vector]:
        """Return the column of `y` for each of `estimators`."""

    @abc.abstractmethod
    def call_for_each(self, method: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call `method` on each estimator with its column of any `y`, and stack on axis 1."""

    @abc.abstractmethod
    def stack_results(self, results: Sequence[np.ndarray], axis: int) -> np.ndarray:
        """Combine one result per estimator. Only several targets add an axis."""

    @abc.abstractmethod
    def merge_tables(self, tables: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Combine one table per estimator. Only several targets prefix the column names."""

    @abc.abstractmethod
    def get_marginal_coverage(self, coverage: CoverageTarget) -> CoverageTarget:
        """Return the coverage that each target needs for all of them to have `coverage` jointly."""

    @abc.abstractmethod
    def make_generators(self, seed: int) -> list[np.random.Generator]:
        """Return an independent random generator for each estimator."""

    @abc.abstractmethod
    def recalibrate(self, owner: Estimator, X: Table, y: Table, metadata: RowMetadata) -> None:
        """Recalibrate `owner`, the estimator that has these targets, with its current settings."""

    @abc.abstractmethod
    def reweight(self, owner: Estimator, X: Table, weights: object) -> Estimator:
        """Return a reweighted copy of `owner`."""

    @abc.abstractmethod
    def load_model(self) -> Model:
        """Build `model_` on first use, so that `jaxcp.load` does not initialize JAX."""

    @abc.abstractmethod
    def load_predictor(self) -> Any:
        """Build `predictor_` on first use. Raise NotFittedError before `fit`."""

    @abc.abstractmethod
    def to_saved(self) -> SavedEstimator | SavedMultiOutput: ...


class SingleTarget(Targets):
    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.estimators = estimator, (estimator,)

    def split_targets(self, y: Table) -> list[Vector]:
        return [y]

    def call_for_each(self, method: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        return method(self.estimator, *args, **kwargs)

    def stack_results(self, results: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return results[0]

    def merge_tables(self, tables: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return tables[0]

    def get_marginal_coverage(self, coverage: CoverageTarget) -> CoverageTarget:
        return coverage

    def make_generators(self, seed: int) -> list[np.random.Generator]:
        return [np.random.default_rng(seed)]

    def recalibrate(self, owner: Estimator, X: Table, y: Table, metadata: RowMetadata) -> None:
        owner._recalibrate(X, y, metadata)

    def reweight(self, owner: Estimator, X: Table, weights: object) -> Estimator:
        result, predictor, name = copy.copy(owner), owner.predictor_, type(owner).__name__
        result.predictor_ = reweight_predictor(predictor, owner.input_encoder_, X, weights, name)
        return result

    def load_model(self) -> Model:
        saved: SavedEstimator = self.estimator._loaded
        return saved.model.to_device()

    def load_predictor(self) -> Any:
        check_is_fitted(self.estimator)
        saved: SavedEstimator = self.estimator._loaded
        return saved.predictor.prepare_for_inference(self.estimator.model_)

    def to_saved(self) -> SavedEstimator:
        estimator, encoder = self.estimator, self.estimator.input_encoder_
        # A subclass would not load as itself.
        saved_type: type[SavedEstimator] | None = vars(type(estimator)).get("_saved_type")
        if saved_type is None:
            raise make_unstorable_error(estimator)
        if reason := encoder.find_unstorable_reason(estimator.model_):
            raise TypeError(
                f"{reason}, so a jaxcp model file cannot store it. "
                "Save it with joblib.dump(model, path) instead."
            )
        parameters, calibration = estimator.get_params(deep=False), estimator.calibration
        del parameters["estimator"]
        if not isinstance(estimator.random_state, numbers.Integral):
            parameters["random_state"] = None
        if not isinstance(calibration, str):
            parameters["calibration"] = "split" if isinstance(calibration, float) else "cross"
        return saved_type(
            parameters=parameters,
            encoder=encoder,
            model=estimator.model_,
            predictor=estimator.predictor_,
            seen_rows=estimator.seen_rows_,
            classes=getattr(estimator, "classes_", None),
            reference_rows=estimator.reference_rows_,
            prior_settings=estimator.prior_settings_,
            oob_predictions=getattr(estimator, "oob_predictions_", None),
            table_options=getattr(estimator, "table_options_", None),
            cutoff=getattr(estimator, "cutoff_", None),
        )


@dataclasses.dataclass(frozen=True)
class MultipleTargets(Targets):
    names: TargetNames
    estimators: tuple[Estimator, ...]
    joint: JointCalibration

    def attach_to(self, owner: Estimator) -> Estimator:
        """Make these targets the fitted state of `owner`, and return it."""
        public = {"regressors_": list(self.estimators), "target_names_": list(self.names.names)}
        owner._set_fitted_state(self.estimators[0].input_encoder_, public | {"_targets": self})
        return owner

    def split_targets(self, y: Table) -> list[Vector]:
        return self.names.split_columns(y)

    def call_for_each(self, method: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        arguments = inspect.signature(method).bind(None, *args, **kwargs).arguments
        calls = [arguments | {"self": estimator} for estimator in self.estimators]
        if "y" in arguments:
            candidates = self.names.split_candidates(arguments["y"])
            calls = [call | {"y": y} for call, y in zip(calls, candidates, strict=True)]
        return np.stack([method(**call) for call in calls], axis=1)

    def stack_results(self, results: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return np.stack(results, axis)

    def merge_tables(self, tables: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {
            f"{target_name}_{column_name}": values
            for target_name, table in zip(self.names.names, tables, strict=True)
            for column_name, values in table.items()
        }

    def get_marginal_coverage(self, coverage: CoverageTarget) -> CoverageTarget:
        return coverage.adjust_for_joint(self.joint)

    def make_generators(self, seed: int) -> list[np.random.Generator]:
        parent = np.random.default_rng(seed)
        return [np.random.default_rng(draw_seed(parent)) for _ in self.estimators]

    def recalibrate(self, owner: Estimator, X: Table, y: Table, metadata: RowMetadata) -> None:
        # Recalibrate copies, so that an error in a later target leaves `owner` unchanged.
        copies = tuple(map(copy.copy, self.estimators))
        for index, estimator in enumerate(copies):
            estimator.set_params(**_get_calibration_settings(owner, index, len(copies)))
        columns, metadata = _split_and_check_targets(self.names, y, metadata)
        scored = [
            estimator._recalibrate(X, column, metadata)
            for estimator, column in zip(copies, columns, strict=True)
        ]
        MultipleTargets(self.names, copies, JointCalibration.from_targets(scored)).attach_to(owner)

    def reweight(self, owner: Estimator, X: Table, weights: object) -> Estimator:
        """The joint scores are dropped, because they describe the old distribution."""
        estimators = tuple(estimator.reweight(X, weights=weights) for estimator in self.estimators)
        targets = MultipleTargets(self.names, estimators, JointCalibration(len(estimators), None))
        return targets.attach_to(copy.copy(owner))

    def load_model(self) -> Model:
        raise AttributeError("Each target has a separate model. Read it from regressors_.")

    def load_predictor(self) -> JointPredictor:
        predictors = tuple(estimator.predictor_ for estimator in self.estimators)
        return JointPredictor(predictors, self.joint)

    def to_saved(self) -> SavedMultiOutput:
        regressors = tuple(SingleTarget(estimator).to_saved() for estimator in self.estimators)
        return SavedMultiOutput(self.names, regressors, self.joint)


def get_targets(model: object) -> Targets:
    return getattr(model, "_targets", None) or SingleTarget(model)


def check_single_target(model: object, feature_name: str) -> None:
    if len(get_targets(model).estimators) > 1:
        raise ValueError(
            f"{feature_name} supports only one target, but this model has several. Use that "
            "target's regressor, such as model.regressors_[0]."
        )


def map_over_targets(method: Function) -> Function:
    """Extend a single-target method to several targets, with `Targets.call_for_each`."""

    @functools.wraps(method)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        return get_targets(model).call_for_each(method, args, kwargs)

    return cast(Function, wrapper)


def fit_targets(
    owner: Estimator, X: Table, y: Table, metadata: RowMetadata, fit_params: Mapping[str, Any]
) -> None:
    """Fit `owner` itself on a single target, or a copy of it on each of several."""
    names = TargetNames.from_table(y) if owner._supports_multiple_targets else None
    if names is None:
        owner._fit(X, y, metadata, fit_params)
        return
    # A shared seed gives every target the same bootstrap samples, folds and held-out rows.
    seed, target_count = draw_seed(owner.random_state), len(names.names)
    estimators = tuple(
        _make_target_estimator(owner, index, target_count, seed) for index in range(target_count)
    )
    columns, metadata = _split_and_check_targets(names, y, metadata)
    scored = [
        estimator._fit(X, columns[index], metadata, _select_target(fit_params, names, index))
        for index, estimator in enumerate(estimators)
    ]
    MultipleTargets(names, estimators, JointCalibration.from_targets(scored)).attach_to(owner)


def _make_target_estimator(owner: Estimator, index: int, target_count: int, seed: int) -> Estimator:
    estimator = owner.estimator
    if isinstance(estimator, str | os.PathLike):
        estimator = load_booster_file(estimator)
    if estimator is not None:
        estimator = select_estimator_output(estimator, OutputSelector(index, target_count))
    parameters = owner.get_params(deep=False) | {"estimator": estimator, "random_state": seed}
    return type(owner)(**parameters | _get_calibration_settings(owner, index, target_count))


def _get_calibration_settings(owner: Estimator, index: int, target_count: int) -> dict[str, Any]:
    """Return the parameters that `recalibrate` reads, with the `limits` of one target."""
    limits = owner.limits
    if isinstance(limits, list | tuple | np.ndarray) and any(map(np.iterable, limits)):
        if len(limits) != target_count:
            raise ValueError(
                f"limits has {len(limits)} entries, but y has {target_count} targets. Pass "
                "one (lowest, highest) for all, or a list with one for each."
            )
        limits = limits[index]
    shared = {name: getattr(owner, name) for name in ("bins", "categories", "n_jobs")}
    return shared | {"limits": limits}


def _select_target(fit_params: Mapping[str, Any], names: TargetNames, index: int) -> dict[str, Any]:
    """Return `fit_params` with only the target `index` in each validation set."""

    def select_column(validation: ValidationSet) -> ValidationSet:
        return validation._replace(y=names.split_columns(validation.y)[index])

    return map_validation_sets(select_column, fit_params)


def _split_and_check_targets(
    names: TargetNames, y: Table, metadata: RowMetadata
) -> tuple[list[np.ndarray], RowMetadata]:
    columns = []
    for name, values in zip(names.names, names.split_columns(y), strict=True):
        try:
            columns.append(validate_targets(values, len(values)))
        except ValueError as error:
            raise ValueError(f"In the target {name!r}: {error}") from None
    return columns, metadata._replace(all_targets=np.column_stack(columns))
