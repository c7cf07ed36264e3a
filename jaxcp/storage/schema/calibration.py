"""The schema of the calibrators, class scores, bins and target support."""

from typing import Any

import numpy as np

from jaxcp.conformal.calibration_outputs import CalibrationOutputs, LabeledOutputs
from jaxcp.conformal.calibrators.base import NO_POOL
from jaxcp.conformal.calibrators.jackknife_plus import JackknifePlusCalibrator, LeftOutRows
from jaxcp.conformal.calibrators.rank import RankCalibrator, SortedScores
from jaxcp.conformal.class_scores import APS, LAC, RAPS
from jaxcp.conformal.margin_floor import EnsembleMarginFloor
from jaxcp.conformal.missing_values import MaskedScores, MaskIndex
from jaxcp.conformal.partition import Binning, Bins
from jaxcp.conformal.ranks import MAX_SCORE_COUNT
from jaxcp.data.support import Support
from jaxcp.predictors.support_scope import SupportScope
from jaxcp.storage.specs import (
    SCALAR,
    ArraySpec,
    FloatArray,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Scoped,
    require,
)


def _build_rank_calibrator(weights: np.ndarray | None, **fields: Any) -> RankCalibrator:
    scores, counts = fields["scores"], fields["counts"]
    weights = np.ones(scores.shape, np.int32) if weights is None else weights
    has_scores = scores.size and _are_counts_valid(counts, scores.shape[1])
    require(has_scores, "the scores do not match their counts")
    max_total = weights.sum(axis=1).max() + fields["unit"]
    is_in_range = weights.min() >= 0 and max_total <= MAX_SCORE_COUNT
    require(is_in_range, "the scores' weights are out of range")
    for category_scores in np.split(scores, np.cumsum(counts)[:-1], axis=1):
        is_sorted = (category_scores[:, :-1] <= category_scores[:, 1:]).all()
        require(is_sorted and not np.isnan(category_scores).any(), "the scores are not sorted")
    _check_pools(fields["pools"])
    return RankCalibrator.from_sorted(SortedScores(weights=weights, **fields))


def _are_counts_valid(counts: np.ndarray, row_count: int) -> bool:
    is_in_range = (counts >= 0) & (counts <= MAX_SCORE_COUNT)
    return bool(is_in_range.all() and counts.sum() == row_count > 0)


def _check_pools(pools: np.ndarray | None) -> None:
    is_valid = pools is None or (pools.min() >= NO_POOL and 0 <= pools.max() < len(pools))
    require(is_valid, "a category's pool index is out of range")


def _serialize_rank_calibrator(calibrator: RankCalibrator) -> dict[str, object]:
    """Omit the weights if they are all 1."""
    scores = calibrator.to_sorted()
    return scores._asdict() | {"weights": None if (scores.weights == 1).all() else scores.weights}


def _build_jackknife_calibrator(**fields: Any) -> JackknifePlusCalibrator:
    rows = LeftOutRows(**fields)
    # Compared as bytes, since only some operations treat a boolean byte above 1 as true.
    masks = rows.is_out_of_bag.view(np.uint8)
    has_trees = masks.size and (masks.max(axis=1) == 1).all()
    require(has_trees, "a calibration row has no out-of-bag tree")
    is_in_range = (rows.categories >= 0) & (rows.categories < rows.n_categories)
    require(is_in_range.all(), "a calibration row's category is out of range")
    _check_pools(rows.pools)
    return JackknifePlusCalibrator.from_rows(rows)


def _build_calibration_outputs(
    outputs: np.ndarray, targets: np.ndarray, counts: np.ndarray, grouped: bool
) -> CalibrationOutputs:
    is_valid = _are_counts_valid(counts, len(targets))
    require(is_valid, "the calibration outputs do not match their counts")
    return CalibrationOutputs.from_rows(LabeledOutputs(outputs, targets), counts, grouped)


def _build_support(**fields: np.ndarray) -> Support:
    support = Support(**fields)
    is_valid = support.minimum <= support.maximum and min(support.step, support.tolerance) >= 0
    require(is_valid, "the target's support has reversed bounds, or a negative step or tolerance")
    return support


def make_outputs_record(output_axis: str, target_type: type) -> Record:
    return Record(
        {
            "outputs": FloatArray(f"known {output_axis}"),
            "targets": ArraySpec(target_type, "known"),
            "counts": ArraySpec(np.int64, "codes"),
            "grouped": ScalarSpec(bool),
        },
        _build_calibration_outputs,
        lambda outputs: outputs.to_rows()._asdict(),
    )


def make_scores_record(band_axis: str, row_axis: str) -> Record:
    return Record(
        {
            "scores": FloatArray(f"{band_axis} {row_axis}", finite=False),
            "weights": OptionalSpec(ArraySpec(np.int32, f"{band_axis} {row_axis}")),
            "counts": ArraySpec(np.int64, "categories"),
            "unit": ScalarSpec(int, 1, MAX_SCORE_COUNT),
            "cross_fitted": ScalarSpec(bool),
            "pools": OptionalSpec(ArraySpec(np.int32, "categories")),
        },
        _build_rank_calibrator,
        _serialize_rank_calibrator,
    )


JACKKNIFE_CALIBRATOR = Record(
    {
        "unseen_by as is_out_of_bag": ArraySpec(np.bool_, "scored members"),
        "errors": FloatArray("scored"),
        "categories": ArraySpec(np.int32, "scored"),
        "n_categories": ScalarSpec(int, 1, MAX_SCORE_COUNT, axis="categories"),
        "pools": OptionalSpec(ArraySpec(np.int32, "categories")),
    },
    _build_jackknife_calibrator,
    lambda calibrator: calibrator.to_rows()._asdict(),
)

CALIBRATOR = OneOf(
    {
        "ranked": (RankCalibrator, make_scores_record("bands", "scored")),
        "plus": (JackknifePlusCalibrator, JACKKNIFE_CALIBRATOR),
    }
)

MASK_INDEX = Record(
    dict.fromkeys(("single_masks", "joint_masks"), ArraySpec(np.int32, "masked_columns"))
    | {"reads_features": ScalarSpec(bool)},
    MaskIndex,
)

_MASK_SCORES = make_scores_record("1", "scored")
MASKED_SCORES = Scoped(
    Record({"calibrator": _MASK_SCORES, "distribution": OptionalSpec(_MASK_SCORES)}, MaskedScores)
)

SUPPORT_SCOPE = Record(
    dict.fromkeys(("prediction_range", "point_masses"), FloatArray("2", finite=False)), SupportScope
)

CLASS_SCORE = OneOf(
    {
        "lac": (LAC, Record({}, LAC)),
        "aps": (APS, Record({}, APS)),
        "raps": (RAPS, Record({"penalty": ScalarSpec(float), "free_ranks": ScalarSpec(int)}, RAPS)),
    }
)

BINS = Record({"count": ScalarSpec(int, 1), "by": ScalarSpec(str)}, Bins)

BINNING = Record({"edges": FloatArray("edges"), "bins": BINS}, Binning)

SUPPORT = Record(
    dict.fromkeys(
        ("lowest as minimum", "highest as maximum"), ArraySpec(np.float64, "", finite=False)
    )
    | dict.fromkeys(("origin", "step", "slack as tolerance"), ArraySpec(np.float64, "")),
    _build_support,
)

MARGIN_FLOOR = Record(
    {"reach as margin_factor": SCALAR, "least_spread as min_spread": FloatArray("", finite=False)},
    EnsembleMarginFloor,
)
