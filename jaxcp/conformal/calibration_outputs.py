"""The calibration rows' outputs and targets, from which decision thresholds are computed."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxcp.conformal.calibrators.base import SampleSizes
from jaxcp.conformal.calibrators.rank import compute_slot_count
from jaxcp.data.arrays import RowIndices
from jaxcp.data.groups import sample_per_group
from jaxcp.runtime.arrays import Tensor, pad_rows
from jaxcp.runtime.pytrees import Module

NO_CALIBRATION_OUTPUTS_MESSAGE = (
    "This call needs equally weighted calibration rows, which a weighted model or a file from "
    "release 0.1.0 does not store. Call recalibrate with new rows and no weights, or fit again."
)


class LabeledOutputs(NamedTuple):
    outputs: Float[np.ndarray, "rows outputs"]
    """Each row's held-out model outputs."""
    targets: Real[np.ndarray, " rows"]
    """Class indices, or a regressor's targets in their original units."""

    def take(self, indices: Int[np.ndarray, " chosen"] | slice) -> Self:
        return type(self)(self.outputs[indices], self.targets[indices])


class CalibrationOutputs(Module):
    """One random row per group, so that the rows are independent. The arrays stay on the host."""

    outputs: Float[Tensor, "slots outputs"]
    """Sorted by category, in random order within each, and followed by padding."""
    targets: Real[Tensor, " slots"]
    counts: Int[Tensor, " categories"]
    """The row count of each user label. Bins are ignored."""
    grouped: Bool[Tensor, ""]

    @classmethod
    def from_groups(
        cls,
        rows: LabeledOutputs,
        codes: Int[Tensor, " rows"] | None,
        n_categories: int,
        groups: RowIndices,
    ) -> Self:
        categories = np.zeros(len(groups), int) if codes is None else np.asarray(codes)
        indices = sample_per_group(groups, 1, seed=0)
        indices = indices[np.argsort(categories[indices], kind="stable")]
        counts = np.bincount(categories[indices], minlength=n_categories)
        return cls.from_rows(rows.take(indices), counts, len(indices) < len(groups))

    @classmethod
    def from_rows(
        cls, rows: LabeledOutputs, counts: Int[np.ndarray, " categories"], grouped: bool
    ) -> Self:
        outputs, targets = pad_to_slots(rows)
        return cls(outputs, targets, counts.astype(np.int32), np.asarray(grouped))

    def to_rows(self) -> LabeledOutputs:
        padded = LabeledOutputs(np.asarray(self.outputs), np.asarray(self.targets))
        return padded.take(slice(np.asarray(self.counts).sum()))

    def split_by_category(self) -> list[LabeledOutputs]:
        rows, counts = self.to_rows(), np.asarray(self.counts)
        ends = counts.cumsum()
        return [rows.take(slice(*span)) for span in zip(ends - counts, ends, strict=True)]

    def make_sample_sizes(self, counts: Sequence[int]) -> SampleSizes:
        """The sample sizes of a test that uses `counts` rows of each category."""
        return SampleSizes(np.asarray(counts, float), "groups" if self.grouped else "rows")


def pad_to_slots(arrays: Sequence[np.ndarray], max_length: int = sys.maxsize) -> list[np.ndarray]:
    """Pad arrays of equal length, so that recalibrating rarely changes their shapes."""
    slot_count = min(compute_slot_count(len(arrays[0])), max_length)
    return [pad_rows(array, slot_count) for array in arrays]
