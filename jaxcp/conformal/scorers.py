"""Scorers: the nonconformity score of a candidate target, and the targets within a threshold."""

import abc
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxcp.conformal.band import RELATIVE_TOLERANCE, Band, Bounds
from jaxcp.conformal.class_scores import PerClass
from jaxcp.conformal.mixture import Mixture
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

Candidates: TypeAlias = Shaped[Array, "rows *classes"]
Scores: TypeAlias = Float[Array, " *rows"]
Categories: TypeAlias = Int[Array, " *rows"]


class Scorer(Module):
    """Scores the targets of one batch of rows. A larger score means a less conforming target.

    Scores have a leading axis of bands, because a row may have one band per confidence level.
    """

    @abc.abstractmethod
    def compute_scores(self, targets: Shaped[Tensor, " rows"]) -> Float[Tensor, "bands rows"]:
        """The scores of calibration rows, in NumPy or JAX."""

    @abc.abstractmethod
    def invert_thresholds(self, thresholds: Float[Array, "levels rows *classes"]) -> PyTree:
        """The targets whose scores are within each threshold. Rounding errs towards inclusion."""

    @abc.abstractmethod
    def compute_min_threshold(self, candidates: Candidates) -> Float[Array, "rows *classes"]:
        """The smallest threshold at which `invert_thresholds` includes each candidate (band 0)."""


class BandScorer(Scorer):
    """The distance of the target outside the band, in units of that side's scale."""

    band: Band
    min_half_width: Float[Tensor, " rows"]
    """Targets this close to the prediction are covered at any threshold. -inf disables this."""

    def compute_scores(self, targets: Float[Tensor, " rows"]) -> Float[Tensor, "bands rows"]:
        return self._apply_margin_floor(_add_band_axis(self.band).score(targets[None]), targets)

    def invert_thresholds(self, thresholds: Float[Array, "levels rows"]) -> Bounds:
        lower, upper = _add_band_axis(self.band).widen(thresholds)
        centre, floor = self.band.prediction[None], self.min_half_width[None]
        return Bounds(jnp.minimum(lower, centre - floor), jnp.maximum(upper, centre + floor))

    def compute_min_threshold(self, candidates: Float[Array, " rows"]) -> Float[Array, " rows"]:
        band = _add_band_axis(self.band)
        residuals = candidates - self.band.prediction
        tolerance = band.compute_tolerance(residuals[None]) / 2
        widened = band._replace(low=band.low - tolerance, high=band.high + tolerance)
        return jnp.asarray(self._apply_margin_floor(widened.score(candidates[None]), candidates))[0]

    def _apply_margin_floor(
        self, scores: Float[Tensor, "bands rows"], targets: Float[Tensor, " rows"]
    ) -> Float[Tensor, "bands rows"]:
        is_within_floor = abs(targets - self.band.prediction) < self.min_half_width
        return get_namespace(scores).where(is_within_floor[None], -np.inf, scores)


class SignedScorer(Scorer):
    """The signed residual in units of that side's scale. A threshold gives a target quantile."""

    band: Band
    """Has zero width."""
    min_half_width: Float[Tensor, " rows"]
    """The minimum distance of a quantile from the prediction. -inf disables this."""

    def compute_scores(self, targets: Float[Tensor, " rows"]) -> Float[Tensor, "1 rows"]:
        return self._scale_residuals(targets - self.band.prediction)[None]

    def invert_thresholds(self, thresholds: Float[Array, "levels rows"]) -> Bounds:
        """Each quantile as a lower and as an upper bound, which differ by the tolerance."""
        band = _add_band_axis(self.band)
        shift = thresholds * jnp.where(thresholds < 0, *band.get_side_scales())
        tolerance = band.compute_tolerance(jnp.where(jnp.isinf(shift), 0, shift))
        floor = self.min_half_width[None]
        is_within_floor = jnp.abs(shift) < floor
        lower = band.prediction + jnp.where(is_within_floor, -floor, shift) - tolerance
        upper = band.prediction + jnp.where(is_within_floor, floor, shift) + tolerance
        return Bounds(lower, upper)

    def compute_min_threshold(self, candidates: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return self.compute_threshold_range(candidates).lower

    def compute_threshold_range(self, candidates: Float[Array, " rows"]) -> Bounds:
        """Each candidate's score twice, or the scores at ±`min_half_width` if it lies within."""
        residuals = candidates + self.band.compute_tolerance(candidates) / 2 - self.band.prediction
        is_within_floor = (-self.min_half_width <= residuals) & (residuals < self.min_half_width)
        lowest = jnp.where(is_within_floor, -self.min_half_width, residuals)
        highest = jnp.where(is_within_floor, self.min_half_width, residuals)
        return Bounds(self._scale_residuals(lowest), self._scale_residuals(highest))

    def _scale_residuals(self, residuals: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        xp = get_namespace(residuals)
        return residuals / xp.where(residuals < 0, *self.band.get_side_scales())


class SignedMixtureScorer(SignedScorer):
    """The logit of the row's mixture CDF at the target (Chernozhukov, Wüthrich and Zhu 2021).

    Calibration replaces each nominal level by its empirical counterpart on held-out rows. A
    threshold gives a target quantile. The mixture already accounts for the margin floor.
    """

    def compute_scores(self, targets: Float[Tensor, " rows"]) -> Float[Tensor, "1 rows"]:
        return _get_mixture(self.band).compute_logits(targets)[None]

    def invert_thresholds(self, thresholds: Float[Array, "levels rows"]) -> Bounds:
        quantiles = _get_mixture(self.band).compute_quantiles(thresholds)
        tolerance = _get_tolerance(self.band, quantiles)
        return Bounds(quantiles - tolerance, quantiles + tolerance)

    def compute_threshold_range(self, candidates: Float[Array, " rows"]) -> Bounds:
        tolerance = _get_tolerance(self.band, candidates[None])[0] / 2
        (scores,) = self.compute_scores(candidates + tolerance)
        return Bounds(scores, scores)


class MixtureScorer(BandScorer):
    """Both bounds move outwards from the prediction along the mixture's quantiles."""

    def compute_scores(self, targets: Float[Tensor, " rows"]) -> Float[Tensor, "1 rows"]:
        logits = _get_mixture(self.band).compute_logits(targets)
        scores = get_namespace(logits).where(targets > self.band.prediction, logits, -logits)
        return self._apply_margin_floor(scores[None], targets)

    def invert_thresholds(self, thresholds: Float[Array, "levels rows"]) -> Bounds:
        logits = jnp.concatenate([-thresholds, thresholds])
        lower, upper = jnp.split(_get_mixture(self.band).compute_quantiles(logits), 2)
        centre, floor = self.band.prediction[None], jnp.maximum(self.min_half_width, 0)[None]
        lower, upper = jnp.minimum(lower, centre - floor), jnp.maximum(upper, centre + floor)
        lower -= _get_tolerance(self.band, lower)
        return Bounds(lower, upper + _get_tolerance(self.band, upper))

    def compute_min_threshold(self, candidates: Float[Array, " rows"]) -> Float[Array, " rows"]:
        tolerance = _get_tolerance(self.band, candidates[None])[0] / 2
        adjusted = jnp.clip(self.band.prediction, candidates - tolerance, candidates + tolerance)
        (scores,) = self.compute_scores(adjusted)
        return jnp.where(adjusted == self.band.prediction, -np.inf, scores)


class ClassScorer(Scorer):
    """A score for each class of each row, computed from the class probabilities."""

    probabilities: Float[Tensor, "rows classes"]
    scores: Float[Tensor, "rows classes"]
    """At most 0, so that small probabilities keep their precision."""

    def compute_scores(self, targets: Int[Tensor, " rows"]) -> Float[Tensor, "1 rows"]:
        xp = get_namespace(self.scores, targets)
        return xp.take_along_axis(self.scores, targets[:, None], 1).T

    def invert_thresholds(
        self, thresholds: Float[Array, "levels rows classes"]
    ) -> Bool[Array, "levels rows classes"]:
        return self._add_tolerance()[None] <= thresholds

    def compute_min_threshold(self, candidates: Int[Array, "rows classes"]) -> PerClass:
        return jnp.take_along_axis(self._add_tolerance(), candidates, axis=1)

    def _add_tolerance(self) -> PerClass:
        return jnp.asarray(self.scores) * (1 + RELATIVE_TOLERANCE)


def make_interval_scorer(band: Band, min_half_width: Float[Tensor, " rows"]) -> BandScorer:
    """A band with separate bounds for each level uses those bounds instead of its mixture."""
    follows_mixture = band.mixture is not None and band.low.ndim == 1
    return (MixtureScorer if follows_mixture else BandScorer)(band, min_half_width)


def make_signed_scorer(scorer: BandScorer) -> SignedScorer:
    """The scorer for the predictive distributions of the same rows."""
    band, min_half_width = scorer.band, scorer.min_half_width
    if band.mixture is None:
        return SignedScorer(Band.around(band.prediction, band.scale, band.skew), min_half_width)
    no_floor = get_namespace(min_half_width).full_like(min_half_width, -np.inf)
    return SignedMixtureScorer(band, no_floor)


def _get_mixture(band: Band) -> Mixture:
    assert band.mixture is not None
    return band.mixture


def _get_tolerance(band: Band, bounds: Float[Array, "levels rows"]) -> Float[Array, "levels rows"]:
    """Bound the float32 rounding error of `bounds`, so that a tied target stays covered."""
    mean_distance = _get_mixture(band).estimate_mean_distance(band.prediction)
    magnitudes = (jnp.abs(band.prediction) + mean_distance)[None]
    return RELATIVE_TOLERANCE * (magnitudes + jnp.abs(jnp.where(jnp.isinf(bounds), 0, bounds)))


def _add_band_axis(band: Band) -> Band:
    fields = band.prediction, band.low, band.high, band.scale, band.skew
    return Band(*map(get_namespace(*fields).atleast_2d, fields))
