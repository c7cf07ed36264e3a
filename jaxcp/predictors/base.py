"""Base classes of the regression and classification predictors, and of their operations."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxcp.conformal.calibrators.base import Calibrator, Thresholds
from jaxcp.conformal.missing_values import NO_MASK, MaskedScores, MaskIndex
from jaxcp.conformal.partition import Binning, Partition
from jaxcp.conformal.ranks import Confidence, Level, Levels, parse_level
from jaxcp.conformal.sample_size_checks import CategoryNameGetter, warn_if_unbounded
from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.models.base import Model, ModelInputs
from jaxcp.runtime.arrays import Tensor, as_jax
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.runtime.pytrees import FlattenedPytree, Module

Codes: TypeAlias = Int[Array, " rows"] | None
"""Each row's encoded category, or None if the calibration has no categories."""


class Scoring(Module):
    """The stages that precede calibration. They do not depend on the calibration scores."""

    model: eqx.AbstractVar[Model]
    binning: eqx.AbstractVar[Binning]
    mask_index: MaskIndex | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def to_device(self) -> Self:
        """Return a copy whose large arrays are on the default device."""

    def is_incomplete(self, inputs: ModelInputs) -> Bool[Array, " rows"]:
        """Return whether each row is missing a feature that the calibration rows had."""
        if self.mask_index is None:
            return jnp.zeros(inputs.features.shape[0], bool)
        return self.mask_index.find_masks(inputs) != NO_MASK


class PredictionOp(Module):
    """A row-wise prediction operation, holding all state that does not depend on the rows.

    It is its compiled program's only argument besides the rows, so nothing else causes compilation.
    """

    @abc.abstractmethod
    def compute_outputs(self, inputs: ModelInputs, codes: Codes, row_data: PyTree) -> PyTree:
        """Compute per-row arrays under `jit`. `row_data` is any further input, such as targets."""

    def postprocess_outputs(self, outputs: PyTree) -> PyTree:
        """Convert `outputs` to final units: float64 for NumPy arrays, and float32 under `jit`."""
        return outputs

    @property
    @abc.abstractmethod
    def values_per_row(self) -> int:
        """The approximate number of intermediate values per row, which sets the chunk size."""

    def prepare(self) -> "PreparedOp":
        op = FlattenedPytree.from_pytree(self)
        return PreparedOp(op, self.values_per_row, self.postprocess_outputs)

    def run_on_host(
        self, inputs: ModelInputs | LazyRows, codes: Tensor | None = None, row_data: PyTree = None
    ) -> PyTree:
        return self.prepare().run_on_host(inputs, codes, row_data)

    def run_on_device(
        self, inputs: ModelInputs, codes: Tensor | None = None, row_data: PyTree = None
    ) -> PyTree:
        return self.prepare().run_on_device(inputs, codes, row_data)


class PreparedOp(NamedTuple):
    """A flattened `PredictionOp`, which is cheap to run repeatedly."""

    op: FlattenedPytree
    values_per_row: int
    postprocess_outputs: Callable[[PyTree], PyTree]

    def to_device(self) -> "PreparedOp":
        return self._replace(op=self.op.to_device())

    def run_on_host(
        self, inputs: ModelInputs | LazyRows, codes: Tensor | None = None, row_data: PyTree = None
    ) -> PyTree:
        arguments, postprocess = (self.op, inputs, codes, row_data), self.postprocess_outputs
        return map_rows(
            _compute_outputs,
            *arguments,
            values_per_row=self.values_per_row,
            postprocess=postprocess,
        )

    def run_on_device(
        self, inputs: ModelInputs, codes: Tensor | None = None, row_data: PyTree = None
    ) -> PyTree:
        arguments = self.op, inputs, codes, row_data
        outputs = map_rows(_compute_final_outputs, *arguments, values_per_row=self.values_per_row)
        return jax.tree.map(as_jax, outputs)


class CalibratedPredictor(Module):
    scoring: eqx.AbstractVar[Scoring]
    labels: eqx.AbstractVar[tuple[Hashable, ...]]
    calibrator: eqx.AbstractVar[Calibrator]
    masked: MaskedScores | None = eqx.field(default=None, kw_only=True)
    """The calibration for rows that are missing a feature that the calibration rows had."""

    exportable_methods: ClassVar[tuple[str, ...]]
    """The names of the methods that `export` accepts. The first is the default."""

    @property
    def forest(self) -> Model:
        """The model, of any type. A `Forest` is held without its bootstrap counts."""
        return self.scoring.model

    @property
    def partition(self) -> Partition:
        return Partition(self.labels, self.scoring.binning)

    def prepare_for_inference(self, model: Model) -> Self:
        """Return a copy that predicts with `model`, with its other large arrays on the device."""
        scoring = dataclasses.replace(self.scoring, model=model.strip_training_state()).to_device()
        return dataclasses.replace(self, scoring=scoring, calibrator=self.calibrator.to_device())

    def without_pools(self) -> Self:
        """Return a copy whose p-values are valid within every category, however small."""
        return dataclasses.replace(self, calibrator=self.calibrator.without_pools())

    def get_category_names(self) -> list[str]:
        return self.partition.get_category_names()

    def with_masked_scores(self, mask_index: MaskIndex, masked: MaskedScores) -> Self:
        scoring = dataclasses.replace(self.scoring, mask_index=mask_index)
        mask_count = int(mask_index.joint_masks.max()) + 1
        return dataclasses.replace(self, scoring=scoring, masked=masked.pad_slots(mask_count))

    def _compute_thresholds(
        self, levels: Levels, bands: Int[np.ndarray, " levels"], assurance: Level | None
    ) -> tuple[Thresholds, Thresholds | None]:
        """Return the thresholds of the ordinary scores and of the masked scores."""

        def make_thresholds(calibrator: Calibrator, bands: np.ndarray) -> Thresholds:
            if assurance is None:
                return calibrator.make_thresholds(levels, bands)
            exact_assurance = parse_level(assurance, "assurance")
            return calibrator.make_assured_thresholds(levels, bands, exact_assurance)

        thresholds = make_thresholds(self.calibrator, bands)
        return thresholds, self.masked and make_thresholds(self.masked.calibrator, 0 * bands)

    def _warn_if_unbounded(
        self, names: CategoryNameGetter, level: Fraction, assurance: Level | None
    ) -> None:
        exact_assurance = None if assurance is None else parse_level(assurance, "assurance")
        warn_if_unbounded(self.calibrator.get_sample_sizes(), names, level, exact_assurance)

    def _encode_inputs(
        self, X: Table, categories: Vector | None, prediction: Table | None
    ) -> tuple[ModelInputs, Tensor | None]:
        inputs = self.scoring.model.inputs_from_arrays(X, prediction)
        return inputs, self.partition.encode(categories, inputs.features.shape[0])


def move_levels_first(outputs: Tensor, confidence: Confidence) -> Tensor:
    """Swap the row and level axes of `outputs` if `confidence` has several levels."""
    return outputs.swapaxes(0, 1) if np.ndim(confidence) else outputs


def _compute_outputs(op: PredictionOp, *rows: PyTree) -> PyTree:
    return op.compute_outputs(*rows)


def _compute_final_outputs(op: PredictionOp, *rows: PyTree) -> PyTree:
    return op.postprocess_outputs(op.compute_outputs(*rows))
