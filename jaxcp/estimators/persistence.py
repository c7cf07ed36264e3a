"""Loads an estimator from a model file, and strips an estimator for transfer to a worker."""

import copy
import dataclasses
import os
from typing import TypeVar

from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from jaxcp.estimators.base import ConformalEstimator
from jaxcp.estimators.classifier import ConformalClassifier
from jaxcp.estimators.multioutput import MultipleTargets, get_targets
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.storage.model_file import read_model
from jaxcp.storage.schema.estimators import SavedEstimator
from jaxcp.storage.schema.multioutput import SavedMultiOutput

EstimatorType = TypeVar("EstimatorType", bound=ConformalEstimator)


def load(path: str | os.PathLike) -> ConformalRegressor | ConformalClassifier:
    """Read a model file, without running any code from it and without initializing JAX.

    Args:
        path: a file that `save` or `jaxcp fit` wrote, in this release or an earlier one.

    Returns:
        The estimator, which predicts exactly as the saved one. It has no scikit-learn model:
        `estimator` is None and `estimator_` is absent. It has `oob_predictions_` and supports
        `reweight` only if the file includes the calibration rows.

    Raises:
        ValueError: the file is not a model, is damaged, or comes from a newer release.

    Example:
        >>> import tempfile
        >>> from sklearn.datasets import load_wine
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> model = ConformalClassifier(RandomForestClassifier(30)).fit(*load_wine(return_X_y=True))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(f"{directory}/wine.jaxcp")
        ...     load(f"{directory}/wine.jaxcp").classes_
        array([0, 1, 2])
    """
    saved = read_model(path)
    if not isinstance(saved, SavedMultiOutput):
        return _restore_estimator(saved)
    regressors = tuple(map(_restore_estimator, saved.regressors))
    limits = [regressor.limits for regressor in regressors]
    model = clone(regressors[0]).set_params(limits=limits if len(set(limits)) > 1 else limits[0])
    return MultipleTargets(saved.names, regressors, saved.joint).attach_to(model)


def strip_training_estimators(model: EstimatorType) -> EstimatorType:
    """Return a shallow copy that predicts identically, without the scikit-learn model."""
    check_is_fitted(model)
    model = copy.copy(model)
    vars(model).pop("estimator_", None)
    vars(model).pop("estimators_", None)
    model.estimator = None
    if isinstance(targets := get_targets(model), MultipleTargets):
        estimators = tuple(map(strip_training_estimators, targets.estimators))
        dataclasses.replace(targets, estimators=estimators).attach_to(model)
    return model


def _restore_estimator(saved: SavedEstimator) -> ConformalRegressor | ConformalClassifier:
    """The arrays stay on the host until the first use of `model_` or `predictor_`."""
    estimator_type = ConformalRegressor if saved.classes is None else ConformalClassifier
    estimator = estimator_type(**saved.parameters)
    optional = {
        "classes_": saved.classes,
        "oob_predictions_": saved.oob_predictions,
        "table_options_": saved.table_options,
        "cutoff_": saved.cutoff,
    }
    attributes: dict[str, object] = {"_loaded": saved, "seen_rows_": saved.seen_rows}
    attributes["reference_rows_"] = saved.reference_rows
    attributes["prior_settings_"] = saved.prior_settings
    attributes |= {name: value for name, value in optional.items() if value is not None}
    estimator._set_fitted_state(saved.encoder, attributes)
    return estimator
