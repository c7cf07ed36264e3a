"""The schema of a multi-output regressor, and the root of the model file's schema."""

from typing import NamedTuple

from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.joint import JointCalibration
from jaxcp.data.multioutput import TargetNames
from jaxcp.storage.schema.calibration import make_scores_record
from jaxcp.storage.schema.estimators import (
    CLASSIFIER,
    REGRESSOR,
    SavedClassifier,
    SavedEstimator,
    SavedRegressor,
)
from jaxcp.storage.specs import (
    LabelSpec,
    ListOf,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Scoped,
    require,
)


class SavedMultiOutput(NamedTuple):
    names: TargetNames
    regressors: tuple[SavedEstimator, ...]
    joint: JointCalibration


def _build_multi_output(
    names: TargetNames, regressors: tuple[SavedEstimator, ...], calibrator: RankCalibrator | None
) -> SavedMultiOutput:
    require(len(set(map(str, names.names))) == len(regressors) > 1, "the targets are not distinct")
    if calibrator is not None:
        levels = calibrator.to_sorted().scores
        require(((levels >= 0) & (levels <= 1)).all(), "a joint score is outside [0, 1]")
    return SavedMultiOutput(names, regressors, JointCalibration(len(regressors), calibrator))


TARGET_NAMES = Record(
    {"names": ListOf(LabelSpec(), axis="targets"), "are_given as are_explicit": ScalarSpec(bool)},
    TargetNames,
)

MULTI_OUTPUT_REGRESSOR = Record(
    {
        "names": TARGET_NAMES,
        "regressors": ListOf(Scoped(REGRESSOR, shared=("features",)), axis="targets"),
        "joint as joint.calibrator": OptionalSpec(make_scores_record("1", "scored")),
    },
    _build_multi_output,
)

ESTIMATOR = OneOf(
    {
        "regressor": (SavedRegressor, REGRESSOR),
        "classifier": (SavedClassifier, CLASSIFIER),
        "targets": (SavedMultiOutput, MULTI_OUTPUT_REGRESSOR),
    }
)
