"""Models that combine other models: one per cross-validation fold, or one per quantile."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.data.arrays import HostFeatures
from jaxcp.data.frames import Table
from jaxcp.data.target_scale import TargetScale
from jaxcp.models.base import MemberMask, Model, ModelInputs, ModelOutputs
from jaxcp.runtime.arrays import Tensor

MAX_SORTING_NETWORK_SIZE = 12  # beyond this, a sort compiles faster than a sorting network


class ModelEnsemble(Model):
    """A model whose members all receive the same features."""

    members: tuple[Model, ...]
    target_scale: TargetScale
    member_scales: tuple[TargetScale, ...]
    """Each maps one member's normalized outputs to this model's normalized scale."""

    @classmethod
    def from_members(
        cls, members: Sequence[Model], target_scale: TargetScale, **fields: object
    ) -> Self:
        scales = tuple(member.target_scale.relative_to(target_scale) for member in members)
        return cls(
            members=tuple(members), target_scale=target_scale, member_scales=scales, **fields
        )

    @property
    def fallback_reason(self) -> str | None:
        return next(filter(None, (member.fallback_reason for member in self.members)), None)

    @property
    def is_classifier(self) -> bool:
        return self.members[0].is_classifier

    @property
    def n_features(self) -> int:
        return self.members[0].require_feature_count()

    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        return _merge_inputs([member.inputs_from_table(table, features) for member in self.members])

    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        if self.fallback_reason or prediction is not None:
            return self.inputs_from_prediction(X, prediction)
        return _merge_inputs([member.inputs_from_arrays(X, None) for member in self.members])

    def strip_training_state(self) -> Self:
        members = tuple(member.strip_training_state() for member in self.members)
        return dataclasses.replace(self, members=members)

    def to_device(self) -> Self:
        members = tuple(member.to_device() for member in self.members)
        return dataclasses.replace(self, members=members)

    def _evaluate_members(self, inputs: ModelInputs) -> list[ModelOutputs]:
        members, converted = self.members, []
        for member, scale, rows in zip(members, self.member_scales, inputs.members, strict=True):
            values, spread = member.evaluate(rows._replace(features=inputs.features))
            spread = None if spread is None else scale.denormalize_difference(spread)
            converted.append(ModelOutputs(scale.denormalize(values), spread))
        return converted


class FoldEnsemble(ModelEnsemble):
    """Predicts a calibration row with the member that held it out, and a new row with the median.

    The median is within a given distance of the target whenever most members are. The mean has no
    such bound: one inaccurate member would shift it for new rows but not for most calibration rows.
    """

    columns: Int[Tensor, "members classes"] | None = None
    """Each class's index in each member's output; one past the end if it lacks the class."""

    @property
    def n_outputs(self) -> int:
        return self.members[0].n_outputs if self.columns is None else self.columns.shape[1]

    @property
    def has_quantiles(self) -> bool:
        return self.members[0].has_quantiles

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        """If given, `allowed` selects exactly one member per row."""
        if inputs.outputs is not None:
            return ModelOutputs(inputs.outputs, None)
        outputs = self._evaluate_members(inputs)

        def combine_members(parts: Sequence[Array]) -> Array:
            if allowed is None:
                return _compute_median(parts)
            return jnp.stack(parts)[allowed.argmax(axis=1), jnp.arange(len(allowed))]

        spreads = [output.spread for output in outputs if output.spread is not None]
        spread = combine_members(spreads) if len(spreads) == len(outputs) else None
        if self.columns is None:
            return ModelOutputs(combine_members([output.values for output in outputs]), spread)
        padded = [jnp.pad(output.values, ((0, 0), (0, 1))) for output in outputs]
        by_class = [values[:, index] for values, index in zip(padded, self.columns, strict=True)]
        medians = combine_members(by_class)
        # If the members have no class in common, every median is zero.
        probabilities = jnp.where(medians.any(axis=1, keepdims=True), medians, sum(by_class))
        return ModelOutputs(probabilities / probabilities.sum(axis=1, keepdims=True), spread)

    def select_members(self, selection: slice) -> Self:
        members, scales = self.members[selection], self.member_scales[selection]
        columns = None if self.columns is None else self.columns[selection]
        return dataclasses.replace(self, members=members, member_scales=scales, columns=columns)

    def predict_members(self, inputs: ModelInputs) -> Float[Array, "rows members"]:
        if not inputs.members:
            raise ValueError("CV+ needs the prediction of each fold. Call the estimator itself.")
        return jnp.stack([output.values[:, 0] for output in self._evaluate_members(inputs)], axis=1)


class QuantileEnsemble(ModelEnsemble):
    """Combines quantile models of one target into the middle, lowest and highest quantile.

    Its spread is half the distance between the lowest and the highest.
    """

    @property
    def n_outputs(self) -> int:
        return 3

    @property
    def has_quantiles(self) -> bool:
        return True

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        quantiles = inputs.outputs
        if quantiles is None:
            quantiles = jnp.hstack([output.values for output in self._evaluate_members(inputs)])
        lowest, highest = quantiles.min(axis=1), quantiles.max(axis=1)
        middle = _compute_median(list(quantiles.T))
        return ModelOutputs(jnp.stack([middle, lowest, highest], axis=1), (highest - lowest) / 2)


def _compute_median(parts: Sequence[Tensor]) -> Array:
    """Use a sorting network, which XLA fuses; XLA's sort calls a function per comparison."""
    ordered = list(parts)
    if len(ordered) > MAX_SORTING_NETWORK_SIZE:
        return jnp.median(jnp.stack(ordered), axis=0)
    for sweep in range(len(ordered)):
        for index in range(sweep % 2, len(ordered) - 1, 2):
            pair = ordered[index], ordered[index + 1]
            ordered[index : index + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return jnp.asarray(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _merge_inputs(inputs: Sequence[ModelInputs]) -> ModelInputs:
    members = tuple(member._replace(features=None) for member in inputs)
    return ModelInputs(inputs[0].features, members=members)
