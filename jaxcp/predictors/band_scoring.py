"""Applies a regressor's model and rule to new rows, to compute their bands and categories."""

import dataclasses
from typing import NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibrators.base import CalibratorQuery
from jaxcp.conformal.margin_floor import EnsembleMarginFloor
from jaxcp.conformal.missing_values import NO_MASK, MaskedQuery
from jaxcp.conformal.partition import Binning, Bins
from jaxcp.conformal.ranks import Levels
from jaxcp.conformal.scorers import BandScorer, make_interval_scorer, make_signed_scorer
from jaxcp.data.arrays import mask_infinities
from jaxcp.methods.base import Rule
from jaxcp.models.base import Model, ModelInputs, Rows
from jaxcp.predictors.base import Codes, Scoring
from jaxcp.predictors.support_scope import SupportScope
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.runtime.devices import to_device

CENTRAL_CONFIDENCE = 0.9  # selects the band for ops that have no confidence
MIN_CATEGORY_SIZE = 10
RULE_VALUES_PER_ROW = 128  # intermediate values, such as neighbours

BandIndices: TypeAlias = Int[Tensor, " levels"]


class BandQuery(NamedTuple):
    """A `CalibratorQuery` whose scorer is a `BandScorer`."""

    rows: Rows
    scorer: BandScorer
    categories: Int[Array, " rows"]

    def to_two_sided(self) -> CalibratorQuery:
        return CalibratorQuery(self.rows, self.scorer, self.categories)

    def to_signed(self) -> CalibratorQuery:
        return CalibratorQuery(self.rows, make_signed_scorer(self.scorer), self.categories)


class BandScoring(Scoring):
    model: Model
    rule: Rule
    margin_floor: EnsembleMarginFloor
    binning: Binning
    central_band: int = eqx.field(static=True)
    """The index of the band that p-values and difficulty bins use."""
    shift: Float[Tensor, ""]
    """The offset that `recalibrate` has added to every band."""
    support_scope: SupportScope = eqx.field(default_factory=SupportScope.create_unlimited)
    min_category_size: int = eqx.field(static=True, default=MIN_CATEGORY_SIZE)
    """A category with fewer scores draws its samples from the scores of all categories."""

    @classmethod
    def from_rule(
        cls, model: Model, rule: Rule, margin_floor: EnsembleMarginFloor, bins: Bins, band: Band
    ) -> Self:
        """`band` holds all bands of the rows from which the bin edges are computed."""
        central = int(find_nearest_bands(rule, (CENTRAL_CONFIDENCE,))[0])
        binning = Binning.from_values(bins, np.asarray(_get_binning_value(band, bins, central)))
        return cls(
            model=model.strip_training_state(),
            rule=rule,
            margin_floor=margin_floor,
            binning=binning,
            central_band=central,
            shift=np.zeros((), np.float32),
        )

    def to_device(self) -> Self:
        # A user's rule may have leaves that are not arrays.
        arrays, static = eqx.partition(self.rule, eqx.is_array)
        rule = eqx.combine(to_device(arrays), static)
        return dataclasses.replace(self, rule=rule, margin_floor=to_device(self.margin_floor))

    def shift_by(self, shift: float) -> Self:
        """Return a copy with `shift` added to every band. Every row stays in its bin."""
        edges = self.binning.edges + np.float32(shift * (self.binning.bins.by == "prediction"))
        binning = dataclasses.replace(self.binning, edges=edges)
        total = np.asarray(self.shift + shift, np.float32)
        return dataclasses.replace(self, binning=binning, shift=total)

    def compute_band(self, rows: Rows) -> Band:
        return self.support_scope.remove_thinning(self.rule(rows).shift_by(self.shift))

    def evaluate_model(self, inputs: ModelInputs, bands: BandIndices | None = None) -> Rows:
        """Build the rule's input for the band indices `bands`, by default the central band."""
        outputs = self.model.evaluate(inputs)
        confidence = None
        if self.rule.confidences:
            band_indices = np.array([self.central_band]) if bands is None else bands
            confidence = jnp.asarray(self.rule.confidences, jnp.float32)[band_indices]
        features, (values, spread) = mask_infinities(inputs.features), outputs
        return Rows(features, values[:, 0], spread, self.model, confidence, values, inputs)

    def build_query(
        self, inputs: ModelInputs, codes: Codes, bands: BandIndices | None = None
    ) -> BandQuery:
        rows = self.evaluate_model(inputs, bands)
        central = band = self.compute_band(rows)
        if self.rule.confidences and self.binning.bins.by == "difficulty":
            # Bins must not depend on the requested confidence.
            central = self.compute_band(self.evaluate_model(inputs))
        binning_values = _get_binning_value(central, self.binning.bins, 0)
        categories = self.binning.assign_categories(codes, binning_values)
        min_half_width = jnp.maximum(
            self.margin_floor.compute_min_half_width(rows.spread, rows.prediction),
            self.support_scope.compute_min_half_width(band.prediction),
        )
        # A user's rule may return a non-positive scale. That row's interval is unbounded.
        min_half_width = jnp.where(band.scale > 0, min_half_width, np.inf)
        return BandQuery(rows, make_interval_scorer(band, min_half_width), jnp.asarray(categories))

    def build_masked_query(
        self, inputs: ModelInputs, rows: Rows, signed: bool = False
    ) -> MaskedQuery:
        """Masked scores are the model's raw residuals, since the rule was fitted on those rows."""
        assert self.mask_index is not None
        masks, centre = self.mask_index.find_masks(inputs), rows.prediction + self.shift
        scorer = BandScorer(Band.around(centre), jnp.full_like(centre, -np.inf))
        query = BandQuery(rows, scorer, masks.clip(0))
        return MaskedQuery(query.to_signed() if signed else query.to_two_sided(), masks != NO_MASK)

    def assign_categories(
        self, band: Band, codes: Int[Tensor, " rows"] | None
    ) -> Int[np.ndarray, " rows"]:
        """Return the category indices of calibration rows. `band` holds all their bands."""
        values = _get_binning_value(band, self.binning.bins, self.central_band)
        codes = None if codes is None else np.asarray(codes)
        return np.asarray(self.binning.assign_categories(codes, values))

    def compute_all_bands(self, inputs: ModelInputs | LazyRows) -> Band:
        """Compute every band of the rule, for rows that neither it nor the model was fitted on."""
        by_row = map_rows(_compute_bands_by_row, self, inputs, values_per_row=RULE_VALUES_PER_ROW)
        return jax.tree.map(lambda field: field.T, by_row)


def find_nearest_bands(
    rule: Rule, levels: Levels | tuple[float, ...]
) -> Int[np.ndarray, " levels"]:
    """Return the index of the band whose confidence is nearest to each of `levels`."""
    differences = np.subtract.outer([float(level) for level in levels], rule.confidences or [0])
    return np.abs(differences).argmin(axis=1).astype(np.int32)


def _get_binning_value(band: Band, bins: Bins, central: int) -> Float[Tensor, " rows"]:
    if bins.by == "prediction":
        return band.prediction
    width = band.high - band.low
    return (width[central] if width.ndim == 2 else width) + band.scale


def _compute_bands_by_row(scoring: BandScoring, inputs: ModelInputs) -> Band:
    all_bands = np.arange(len(scoring.rule.confidences))
    band = scoring.compute_band(scoring.evaluate_model(inputs, all_bands))
    band = band._replace(skew=jnp.broadcast_to(band.skew, band.prediction.shape))
    return jax.tree.map(lambda field: field.T, band)
