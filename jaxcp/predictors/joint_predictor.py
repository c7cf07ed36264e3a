"""The predictors of a multi-output regressor as one pytree."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcp.conformal.joint import JointCalibration
from jaxcp.conformal.ranks import Confidence, Level, parse_level, parse_levels
from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.data.multioutput import split_by_target
from jaxcp.predictors.predictor import Predictor
from jaxcp.runtime.pytrees import Module


class CoverageTarget(NamedTuple):
    """The confidence and assurance required of an interval."""

    confidence: Confidence
    assurance: Level | None

    def adjust_for_joint(self, joint: JointCalibration) -> "CoverageTarget":
        """Return the per-target requirement under which all targets meet this one jointly."""
        levels, assurance = parse_levels(self.confidence), None
        if self.assurance is None:
            target_levels = joint.compute_target_levels(levels)
        else:
            target_levels = [joint.compute_bonferroni_level(level) for level in levels]
            assurance = joint.compute_bonferroni_level(parse_level(self.assurance, "assurance"))
        confidence = target_levels if np.ndim(self.confidence) else target_levels[0]
        return CoverageTarget(confidence, assurance)


class JointPredictor(Module):
    """A `Predictor` for each target, and their joint calibration.

    It has the methods of `Predictor`. Their outputs have a target axis after the row axis, and `y`
    and `prediction` have a column for each target.
    """

    predictors: tuple[Predictor, ...]
    joint: JointCalibration = eqx.field(static=True)

    @property
    def labels(self) -> tuple[Hashable, ...]:
        return self.predictors[0].labels

    def predict(self, X: Table, *, prediction: Table | None = None) -> Float[Array, "rows targets"]:
        """Return the point prediction of each target for each row of `X`."""
        return self._map_targets(functools.partial(Predictor.predict, X=X), prediction=prediction)

    def interval(
        self,
        X: Table,
        confidence: Confidence = 0.9,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
        assurance: Level | None = None,
        joint: bool = True,
    ) -> Float[Array, "*levels rows targets 2"]:
        """Return bounds that cover a row's targets jointly, or marginally if `joint` is False."""
        coverage = CoverageTarget(confidence, assurance)
        options = (coverage.adjust_for_joint(self.joint) if joint else coverage)._asdict()
        method = functools.partial(Predictor.interval, X=X, categories=categories, **options)
        return self._map_targets(method, axis=-2, prediction=prediction)

    def quantiles(
        self,
        X: Table,
        levels: Confidence,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, "rows targets levels"]:
        """Return quantiles of each target's marginal predictive distribution."""
        method = functools.partial(Predictor.quantiles, X=X, levels=levels, categories=categories)
        return self._map_targets(method, prediction=prediction)

    def cdf(
        self,
        X: Table,
        y: Table,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, "rows targets"]:
        """Evaluate each target's marginal distribution function at its column of `y`."""
        method = functools.partial(Predictor.cdf, X=X, categories=categories)
        return self._map_targets(method, prediction=prediction, y=y)

    def p_values(
        self,
        X: Table,
        y: Table,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
    ) -> Float[Array, "rows targets"]:
        """Return each target's marginal p-value for its column of `y`."""
        method = functools.partial(Predictor.p_values, X=X, categories=categories)
        return self._map_targets(method, prediction=prediction, y=y)

    def _map_targets(self, method: Callable, axis: int = 1, **tables: Table | None) -> Array:
        """Stack the results of `method`, passing each predictor its column of each of `tables`."""
        columns = {
            name: split_by_target(table, len(self.predictors), name)
            for name, table in tables.items()
            if table is not None
        }
        outputs = [
            method(predictor, **{name: columns[name][index] for name in columns})
            for index, predictor in enumerate(self.predictors)
        ]
        return jnp.stack(outputs, axis)
