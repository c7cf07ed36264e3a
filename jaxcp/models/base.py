"""The `Model` interface, with its input and output types."""

import abc
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxcp.data.arrays import METHOD_CASTING, HostFeatures, make_lazy_features
from jaxcp.data.frames import Table
from jaxcp.data.target_scale import TargetScale
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import LazyRows
from jaxcp.runtime.pytrees import Module

MemberMask: TypeAlias = Bool[Array, "rows members"]


class ModelInputs(NamedTuple):
    """The per-row arrays that `Model.evaluate` receives."""

    features: Float[Tensor, "rows features"]
    """Float32, with NaN for missing values. Before `map_rows`, it may be `LazyRows`."""
    outputs: Float[Tensor, "rows outputs"] | None = None
    """Normalized outputs of a model that runs outside JAX."""
    bin_indices: Int32[Tensor, "rows used"] | None = None
    """For boosted trees, each feature's bin, found on the host before rounding to float32."""
    members: tuple["ModelInputs", ...] = ()
    """The inputs of an ensemble's members. Their `features` are None, since they share these."""
    is_missing: Bool[Tensor, "rows columns"] | None = None
    """The missing values in the user's original columns, if `features` does not show them."""


class ModelOutputs(NamedTuple):
    """A model's per-row outputs, on the normalized scale."""

    values: Float[Tensor, "rows outputs"]
    spread: Float[Tensor, " rows"] | None
    """The standard deviation across the model's members, or None if it has no members."""


class Model(Module):
    """Maps rows to outputs: a regressor's predictions or a classifier's probabilities."""

    target_scale: eqx.AbstractVar[TargetScale]
    is_bagged: ClassVar[bool] = False

    if TYPE_CHECKING:  # Subclasses define these as fields or as properties.

        @property
        def n_features(self) -> int: ...

        @property
        def n_outputs(self) -> int: ...

        @property
        def is_classifier(self) -> bool: ...

    @property
    def has_quantiles(self) -> bool:
        """Whether the outputs are the middle, lowest and highest quantile, in that order."""
        return False

    @property
    def fallback_reason(self) -> str | None:
        """Why the model cannot run entirely in JAX, or None if it can."""
        return None

    @abc.abstractmethod
    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        """Do the host-side part of prediction, for rows already transformed by any pipeline."""

    @abc.abstractmethod
    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        """Validate and convert the arguments of a direct call to a predictor."""

    @abc.abstractmethod
    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        """Compute the outputs under `jit`, using only the `allowed` members if that is given."""

    def predict_members(self, inputs: ModelInputs) -> Float[Array, "rows members"]:
        """Compute the first output of each member (a tree or a fold's model) under `jit`."""
        raise TypeError(f"{type(self).__name__} has no members.")

    def strip_training_state(self) -> Self:
        """Return a copy with only what `evaluate` needs, so that similar models compile once."""
        return self

    def to_device(self) -> Self:
        """Return a copy whose large arrays are on the default device."""
        return self

    def require_feature_count(self) -> int:
        """Return `n_features`, or raise TypeError if the model runs outside JAX."""
        if self.fallback_reason:
            raise TypeError(
                f"{self.fallback_reason}, so it runs outside JAX and cannot be exported."
            )
        return self.n_features

    def inputs_from_prediction(self, X: Table, prediction: Table | None) -> ModelInputs:
        """Build the inputs of a direct predictor call that supplies `prediction`."""
        if prediction is None:
            raise ValueError(f"{self.fallback_reason}, so pass the model's output as prediction=.")
        outputs = self.target_scale.normalize(get_namespace(prediction).asarray(prediction))
        features = make_lazy_features(X, np.shape(X)[-1], "the predictor", METHOD_CASTING)
        return ModelInputs(features, outputs[:, None] if outputs.ndim == 1 else outputs)


class Rows(NamedTuple):
    """The features and predictions of some rows: JAX arrays, or NumPy arrays in a `Sample`."""

    features: Float[Tensor, "rows features"]
    """NaN where a value is missing."""
    prediction: Float[Tensor, " rows"]
    spread: Float[Tensor, " rows"] | None
    """A forest's standard deviation, or half the range of a model's quantiles; otherwise None."""
    model: Model
    confidence: Float[Tensor, " levels"] | None = None
    """For each requested confidence level, the nearest of the fitted method's `confidences`."""
    outputs: Float[Tensor, "rows outputs"] | None = None
    """All of the model's outputs. `prediction` is the first."""
    inputs: ModelInputs | LazyRows | None = None
    """The inputs from which the model computed `outputs`."""

    @property
    def forest(self) -> Model | None:
        """The model if it is a `Forest`, and otherwise None."""
        return self.model if self.model.is_bagged else None
