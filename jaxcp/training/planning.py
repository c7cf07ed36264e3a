"""Resolves the settings of one `fit` call into a plan, and trains the model by it."""

import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.utils import check_array, check_random_state

from jaxcp.conformal.joint import ScoredTarget
from jaxcp.conformal.partition import Bins
from jaxcp.data.arrays import to_features
from jaxcp.data.frames import Table, is_dict, is_frame, select_fitted_columns, to_table
from jaxcp.data.records import is_records, records_to_frame
from jaxcp.models.boosted import BoostedTrees, get_fitted_feature_names
from jaxcp.models.external import Estimator, StoredPredictions
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.folds import CrossFitHoldout
from jaxcp.training.holdouts import CalibrationSplit, Holdout
from jaxcp.training.trainers.base import Trainer, TrainingOptions
from jaxcp.training.trainers.boosters import BoostedTrainer
from jaxcp.training.trainers.ensembles import QuantilesTrainer
from jaxcp.training.trainers.external import ExternalTrainer, StoredTrainer
from jaxcp.training.trainers.forests import ForestTrainer
from jaxcp.training.wrappers import pipelines
from jaxcp.training.wrappers.cloning import clone_estimator
from jaxcp.training.wrappers.fit_parameters import check_fit_parameters, route_metadata
from jaxcp.training.wrappers.introspection import accepts_records, overrides_prediction
from jaxcp.training.wrappers.pipelines import OutOfBagError, PipelineComponents
from jaxcp.trees.readers.forest_reader import is_forest
from jaxcp.trees.readers.registry import find_reader, load_booster_file

DEFAULT_TREE_COUNT = 500  # as in Johansson et al. (2014)
# The fractions of held-out rows that fit the method or the bin edges, if no training row can.
METHOD_FRACTION = 0.5
BINS_FRACTION = 0.2

Calibration: TypeAlias = Any
"""A name, a fraction to hold out, a number of folds, or any `cv` value of scikit-learn."""
RandomState = int | np.integer | np.random.RandomState | np.random.Generator | None


class FitPlan(NamedTuple):
    """The settings of one `fit` call, resolved before any training."""

    trainer: Trainer
    holdout: Holdout
    bins: Bins
    seed: int


class CalibrationResult(NamedTuple):
    predictor: Any
    attributes: dict[str, object]
    """The fitted attributes that are specific to a regressor or to a classifier."""
    scored: ScoredTarget | None = None
    """A regressor's scores in row order, for the joint calibration of several targets."""


def draw_seed(random_state: object) -> int:
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def clone_with_defaults(estimator: Estimator, seed: int, n_jobs: int | None) -> Estimator:
    """Clone `estimator`, and fill in each unset `random_state` and a forest's unset `n_jobs`."""
    estimator = _clone_if_trainable(estimator)
    components = PipelineComponents.from_estimator(estimator)
    final = components.final
    unfitted = [step.transformer for step in components.steps if not step.frozen]
    if not components.frozen:
        unfitted += final if isinstance(final, list | tuple) else [final]
    for component in unfitted:
        parameters = component.get_params() if hasattr(component, "get_params") else {}
        seed_keys = [key for key in parameters if key.endswith("random_state")]
        if seeds := {key: seed for key in seed_keys if parameters[key] is None}:
            component.set_params(**seeds)
    if not components.frozen and is_forest(final) and final.n_jobs is None:
        final.n_jobs = n_jobs
    return estimator


def check_training_table(X: Table, estimator: Estimator, owner_name: str) -> Table:
    """Validate `X`, and convert it to the form in which `estimator` is trained."""
    components = PipelineComponents.from_estimator(estimator)
    if is_records(X) and (is_dict(X) or not accepts_records(estimator)):
        X = records_to_frame(X)
    X = to_table(X)
    if isinstance(components.final, StoredPredictions) and len(X.shape) == 1:
        X = X[:, None]
    if not is_frame(X) and not components.steps and is_forest(components.final):
        X = to_features(X) if X.dtype.kind in "OmM" and X.ndim == 2 else X
        return check_array(X, accept_sparse="csr", ensure_all_finite=False, estimator=owner_name)
    if not X.shape or 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}. Pass at least one row and one feature.")
    first = components.steps[0].transformer if components.steps else components.final
    # An overriding `predict` may read columns that the model was not fitted on.
    has_fitted_names = components.frozen and is_frame(X) and not overrides_prediction(first)
    names = get_fitted_feature_names(first) if has_fitted_names else None
    return X if names is None else select_fitted_columns(X, names)


def select_trainer(estimator: Estimator, options: TrainingOptions, y: np.ndarray) -> Trainer:
    components = PipelineComponents.from_estimator(estimator)
    trainer_class = _get_trainer_class(components.final)
    if components.target_wrapper is not None and not _is_unwrappable(components.target_wrapper, y):
        components = PipelineComponents((), estimator, components.frozen)
        trainer_class = ExternalTrainer
    check_fit_parameters(components, options.fit_params)
    fit_params = route_metadata(components, options.fit_params, options.metadata)
    options = options._replace(fit_params=fit_params)
    return trainer_class(estimator, components, options, select_trainer)


def train_and_split(
    plan: FitPlan,
    dataset: LabeledDataset,
    calibration: Calibration,
    check_plan: Callable[[FitPlan, np.ndarray], None],
) -> tuple[FitPlan, CalibrationSplit]:
    """Return the final plan and its split. "auto" falls back from out-of-bag to cross-fitting."""
    trainer = plan.trainer
    fraction = BINS_FRACTION if plan.bins.count > 1 else 0.0
    fraction = METHOD_FRACTION if trainer.options.needs_features else fraction
    try:
        return plan, plan.holdout.fit_and_split(trainer, dataset, fraction, plan.seed)
    except OutOfBagError:
        is_auto = isinstance(calibration, str) and calibration == "auto"
        if not is_auto or trainer.components.frozen:
            raise
    plan = plan._replace(holdout=CrossFitHoldout())
    check_plan(plan, dataset.y)
    return plan, plan.holdout.fit_and_split(trainer, dataset, fraction, plan.seed)


def _clone_if_trainable(estimator: Estimator) -> Estimator:
    """An object without `fit`, such as a native booster, is treated as frozen."""
    if isinstance(estimator, list | tuple):
        return [_clone_if_trainable(member) for member in estimator]
    if isinstance(estimator, str | os.PathLike):
        return load_booster_file(estimator)
    return clone_estimator(estimator) if hasattr(estimator, "fit") else estimator


def _get_trainer_class(model: Estimator) -> type[Trainer]:
    if is_forest(model):
        return ForestTrainer
    if isinstance(model, BoostedTrees) or find_reader(model) is not None:
        return BoostedTrainer
    if isinstance(model, StoredPredictions):
        return StoredTrainer
    return QuantilesTrainer if isinstance(model, list | tuple) else ExternalTrainer


def _is_unwrappable(wrapper: Estimator, y: np.ndarray) -> bool:
    if not hasattr(wrapper, "transformer_"):
        wrapper = clone_estimator(wrapper)
        pipelines.fit_transformer(wrapper, y)
    return pipelines.make_warp(wrapper, y) is not None
