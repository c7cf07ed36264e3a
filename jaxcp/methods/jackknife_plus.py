"""Jackknife+-after-bootstrap (Kim, Xu and Barber 2020) on a forest's trees, and CV+ on folds."""

import dataclasses
from typing import ClassVar

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibrators.base import CalibrationScores, Calibrator
from jaxcp.conformal.calibrators.jackknife_plus import JackknifePlusCalibrator
from jaxcp.methods.absolute import Absolute
from jaxcp.methods.base import Method, Need, Rule, Sample


@dataclasses.dataclass(frozen=True)
class JackknifePlus(Method):
    """Rank each training row's error around the prediction of the members trained without it.

    At confidence c, coverage is typically near c and provably at least 2c - 1.
    """

    learns: ClassVar[bool] = False
    most_features: ClassVar[int] = 0
    constant_difficulty: ClassVar[bool] = True
    needs: ClassVar[str] = Need.LEFT_OUT

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        return Absolute().fit(sample)

    def calibrator(self, scores: CalibrationScores, sample: Sample) -> Calibrator:
        if sample.unseen_by is None:  # A single model predicts, so there are no members.
            return super().calibrator(scores, sample)
        errors = abs(sample.residuals)
        return JackknifePlusCalibrator.from_scores(scores, errors, sample.unseen_by, sample.seed)
