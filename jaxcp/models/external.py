"""Models that predict outside JAX: any estimator, and predictions stored in columns of `X`."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeAlias

import equinox as eqx
import jax
import numpy as np

from jaxcp.data.arrays import CastingPolicy, HostFeatures, to_features, validate_table_shape
from jaxcp.data.frames import Table
from jaxcp.data.target_scale import TargetScale
from jaxcp.models.base import MemberMask, Model, ModelInputs, ModelOutputs

Estimator: TypeAlias = Any
"""An object with scikit-learn's `fit` and `predict` or `transform`, of any class."""

STORED_CASTING = CastingPolicy(keeps_float64=True, infinity="mask")


class ExternalModel(Model):
    """Calls the estimator on the host, and passes its outputs to compiled programs as inputs."""

    target_scale: TargetScale
    estimator: Estimator = eqx.field(static=True)
    """None if `predict` runs a jaxcp model."""
    predict: Callable[[Table], np.ndarray] | None = eqx.field(static=True)
    """Returns shape (rows, outputs), in target units. None after `strip_training_state`."""
    n_outputs: int = eqx.field(static=True)
    is_classifier: bool = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    """Why the model could not be exported to arrays."""

    @property
    def fallback_reason(self) -> str:
        return self.reason

    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        assert self.predict is not None
        shape = len(features), self.n_outputs
        # scikit-learn rejects an empty batch.
        outputs = np.asarray(self.predict(table), float) if len(features) else np.zeros(shape)
        if outputs.size != np.prod(shape) or not np.isfinite(outputs).all():
            name = "The model" if self.estimator is None else type(self.estimator).__name__
            raise ValueError(
                f"{name} must give one finite prediction for each row. "
                "Fit it on a single target, and impute what it cannot handle."
            )
        features = features.astype(np.float32, copy=False)
        return ModelInputs(features, self.target_scale.normalize(outputs.reshape(shape)))

    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        return self.inputs_from_prediction(X, prediction)

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        assert inputs.outputs is not None
        return ModelOutputs(inputs.outputs, None)

    def strip_training_state(self) -> Self:
        return dataclasses.replace(self, estimator=None, predict=None)


@dataclasses.dataclass(frozen=True)
class StoredPredictions:
    """An estimator placeholder for a model whose predictions are already columns of `X`.

    Args:
        columns: the name or index of the prediction column; or a list of them, for several
            quantiles or for the probability of each class. None selects all columns. The conformal
            method may use every column of `X` as a feature.
        classes: a classifier's label for each column. Defaults to the sorted labels of `y`.
            With two classes, one column may hold the probability of the second.

    Example:
        >>> import jaxcp
        >>> predictions = np.arange(100.0)
        >>> model = jaxcp.ConformalRegressor(
        ...     StoredPredictions(), method="absolute", calibration="split"
        ... )
        >>> model.fit(predictions, predictions + 2).predict_interval([50.0]).round(2)
        array([[48., 52.]])
    """

    columns: Hashable | Sequence[Hashable] | None = None
    classes: Sequence[Hashable] | np.ndarray | None = None

    def find_column_indices(self, names: Sequence[Hashable]) -> tuple[int, ...]:
        """Return the indices of the prediction columns among the column `names` of `X`."""
        selection = names if self.columns is None else self.columns
        required = list(selection) if isinstance(selection, list | tuple | range) else [selection]
        identity = {index: index for index in range(len(names))}
        indices = identity | {name: index for index, name in enumerate(names)}
        if missing := [name for name in required if name not in indices]:
            raise ValueError(
                f"X lacks the columns {missing}. Set columns= to the prediction columns."
            )
        return tuple(indices[name] for name in required)


class StoredPredictionModel(Model):
    target_scale: TargetScale
    column_indices: tuple[int, ...] = eqx.field(static=True)
    n_features: int = eqx.field(static=True)
    is_classifier: bool = eqx.field(static=True)

    @property
    def n_outputs(self) -> int:
        return max(len(self.column_indices), 2) if self.is_classifier else len(self.column_indices)

    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        stored = features[:, self.column_indices]
        if np.isnan(stored).any():
            row = np.isnan(stored).any(axis=1).argmax()
            raise ValueError(
                f"A stored prediction is missing or infinite, first in row {row}. Drop such rows."
            )
        if self.is_classifier and not ((stored >= 0) & (stored <= 1)).all():
            raise ValueError("A stored prediction is not between 0 and 1. Pass probabilities.")
        return ModelInputs(features.astype(np.float32), self.target_scale.normalize(stored))

    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        if prediction is not None:
            return self.inputs_from_prediction(X, prediction)
        X = validate_table_shape(X, self.n_features, "the predictor")
        features = to_features(X, casting=STORED_CASTING)
        if not isinstance(features, jax.Array):
            return self.inputs_from_table(X, features)
        stored = features[:, np.array(self.column_indices)]
        return ModelInputs(features, self.target_scale.normalize(stored))

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        assert inputs.outputs is not None
        if inputs.outputs.shape[1] < self.n_outputs:
            return ModelOutputs(jax.numpy.hstack([1 - inputs.outputs, inputs.outputs]), None)
        return ModelOutputs(inputs.outputs, None)
