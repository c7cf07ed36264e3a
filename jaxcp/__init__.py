"""Conformal prediction intervals, prediction sets and standard errors for tree models."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING

import lazy_loader

# Public names are imported on first use, so that the command line starts without JAX.
_SUBMODULES = ["batch", "differentiable", "evaluation", "methods"]
_ATTRIBUTE_PATHS = [
    "jaxcp.conformal.class_scores.RAPS",
    "jaxcp.forest.jackknife.jackknife",
    "jaxcp.conformal.partition.Bins",
    "jaxcp.estimators.classifier.ConformalClassifier",
    "jaxcp.estimators.drift.drift_test",
    "jaxcp.online.estimator.Online",
    "jaxcp.estimators.persistence.load",
    "jaxcp.estimators.regressor.ConformalRegressor",
    "jaxcp.forest.quantile_forest.quantile_forest",
    "jaxcp.forest.standard_errors.SamplingVariance",
    "jaxcp.forest.standard_errors.standard_error",
    "jaxcp.kernels.neighbors.ReferenceIndex",
    "jaxcp.kernels.neighbors.nearest_neighbors",
    "jaxcp.models.boosted.BoostedTrees",
    "jaxcp.models.forest.Forest",
    "jaxcp.models.external.StoredPredictions",
    "jaxcp.predictors.export.export",
    "jaxcp.runtime.dispatch.backend",
]

if TYPE_CHECKING:
    from jaxcp import batch as batch
    from jaxcp import differentiable as differentiable
    from jaxcp import evaluation as evaluation
    from jaxcp import methods as methods
    from jaxcp.conformal.class_scores import RAPS as RAPS
    from jaxcp.conformal.partition import Bins as Bins
    from jaxcp.estimators.classifier import ConformalClassifier as ConformalClassifier
    from jaxcp.estimators.drift import drift_test as drift_test
    from jaxcp.estimators.persistence import load as load
    from jaxcp.estimators.regressor import ConformalRegressor as ConformalRegressor
    from jaxcp.forest.jackknife import jackknife as jackknife
    from jaxcp.forest.quantile_forest import quantile_forest as quantile_forest
    from jaxcp.forest.standard_errors import SamplingVariance as SamplingVariance
    from jaxcp.forest.standard_errors import standard_error as standard_error
    from jaxcp.kernels.neighbors import ReferenceIndex as ReferenceIndex
    from jaxcp.kernels.neighbors import nearest_neighbors as nearest_neighbors
    from jaxcp.models.boosted import BoostedTrees as BoostedTrees
    from jaxcp.models.external import StoredPredictions as StoredPredictions
    from jaxcp.models.forest import Forest as Forest
    from jaxcp.online.estimator import Online as Online
    from jaxcp.predictors.export import export as export
    from jaxcp.runtime.dispatch import backend as backend
else:
    _attributes = {}
    for _path in _ATTRIBUTE_PATHS:
        _module, _, _name = _path.removeprefix("jaxcp.").rpartition(".")
        _attributes.setdefault(_module, []).append(_name)
    _load_attribute, __dir__, __all__ = lazy_loader.attach(__name__, _SUBMODULES, _attributes)

    def __getattr__(name: str) -> object:
        # Imports create many objects and little garbage, so collection would only slow them.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _load_attribute(name)
        finally:
            if was_enabled:
                gc.enable()


def _record_fork() -> None:
    """Let a child detect that JAX was initialized, even if its parent used no public name."""
    if "jax" in sys.modules:
        importlib.import_module("jaxcp.runtime.devices").record_owner_pid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_fork)
