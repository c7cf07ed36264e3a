"""A second calibration for test rows with missing values that the calibration rows did not have.

Such rows are not exchangeable with the calibration rows. So the calibration rows are predicted
again with columns masked (Zaffran, Dieuleveut, Josse and Romano 2023). Each mask is a Mondrian
category.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcp.conformal.calibrators.base import CalibratorQuery, IntegerRatio
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.models.base import ModelInputs
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

NO_MASK = -1
MAX_ROW_COUNT = 1023  # for each mask; enough for a confidence of 0.999


class MaskIndex(Module):
    """Maps each row to a mask index. A joint mask contains all masks with a lower index."""

    single_masks: Int[Tensor, " columns"]
    """For a row missing only this column. `NO_MASK` if it was often missing in calibration too."""
    joint_masks: Int[Tensor, " columns"]
    """For a row missing this column and other, less important ones."""
    reads_features: bool = eqx.field(static=True)
    """Whether the features are the user's columns, with no pipeline step between them."""

    def find_masks(self, inputs: ModelInputs) -> Int[Array, " rows"]:
        is_missing, (row_count, feature_count) = inputs.is_missing, inputs.features.shape
        if is_missing is None:
            if not self.reads_features or feature_count != len(self.single_masks):
                return jnp.full(row_count, NO_MASK, jnp.int32)
            is_missing = ~jnp.isfinite(inputs.features)
        single = jnp.where(is_missing, self.single_masks[None], NO_MASK)
        joint = jnp.where(is_missing, self.joint_masks[None], NO_MASK)
        has_several_missing = (single != NO_MASK).sum(axis=1, keepdims=True) > 1
        return jnp.where(has_several_missing, joint, single).max(axis=1)


class MaskedScores(NamedTuple):
    calibrator: RankCalibrator
    distribution: RankCalibrator | None = None
    """The calibrator of a regressor's signed scores."""

    def pad_slots(self, mask_count: int) -> "MaskedScores":
        """Pad to the maximum row count, so that a different row count does not recompile."""
        slot_count = (MAX_ROW_COUNT + 1) * 2 ** (mask_count - 1).bit_length()
        distribution = self.distribution and self.distribution.pad_slots(slot_count)
        return MaskedScores(self.calibrator.pad_slots(slot_count), distribution)


class MaskedQuery(NamedTuple):
    query: CalibratorQuery
    """Its categories index those of `MaskedScores`."""
    is_incomplete: Bool[Array, " rows"]

    def combine_p_values(self, p_values: IntegerRatio, masked: IntegerRatio) -> IntegerRatio:
        """An incomplete row gets the larger p-value, because its output is the union of both."""
        is_larger = masked.to_float() > p_values.to_float()
        return p_values.replace_where(self.broadcast_mask(is_larger) & is_larger, masked)

    def combine_bounds(
        self,
        values: Float[Array, "rows *shape"],
        masked: Float[Array, "rows *shape"],
        is_upper: Bool[Tensor, " *broadcast"],
    ) -> Float[Array, "rows *shape"]:
        """An incomplete row gets the higher of two upper bounds and the lower of two lower ones."""
        outer = jnp.where(is_upper, jnp.maximum(values, masked), jnp.minimum(values, masked))
        return jnp.where(self.broadcast_mask(values), outer, values)

    def combine_cdfs(self, cdf: IntegerRatio, masked: IntegerRatio) -> IntegerRatio:
        """The median of `cdf`, `masked` and 1/2: the inverse of `combine_bounds` on quantiles."""
        offset, masked_offset = cdf.to_float() - 0.5, masked.to_float() - 0.5
        half = IntegerRatio(jnp.ones_like(cdf.numerator), jnp.full_like(cdf.numerator, 2))
        cdf = cdf.replace_where(self.is_incomplete & (abs(masked_offset) < abs(offset)), masked)
        return cdf.replace_where(self.is_incomplete & (offset * masked_offset < 0), half)

    def broadcast_mask(self, values: Shaped[Tensor, "rows *shape"]) -> Bool[Array, "rows *ones"]:
        """`is_incomplete`, with as many dimensions as `values`."""
        return jnp.expand_dims(self.is_incomplete, tuple(range(1, values.ndim)))
