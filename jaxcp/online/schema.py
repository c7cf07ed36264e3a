"""The schema of the file that `Online.save` writes.

Array lengths are named axes, and each component stores its settings. The literal settings below
are those of format version 2, whose files store none. Never change them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxcp.online.issued_log import IssuedLog, IssuedRows
from jaxcp.online.recent_rows import RecentRows
from jaxcp.online.states.base import OnlineState
from jaxcp.online.states.forecasters import (
    AutoregressionSettings,
    AutoregressiveCorrection,
    BiasForecaster,
    BiasSettings,
    ScaleForecaster,
    ScaleSettings,
)
from jaxcp.online.states.intervals import IntervalSettings, IntervalState
from jaxcp.online.states.learners import (
    ExpertMixture,
    ExpertSettings,
    RidgeBank,
    RunningStandardizer,
    StandardizerSettings,
)
from jaxcp.online.states.quantile_tracker import QuantileTracker, TrackerSettings
from jaxcp.online.states.sets import SetState
from jaxcp.storage.specs import (
    SCALAR,
    ArraySpec,
    FloatArray,
    ListOf,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Spec,
    require,
)


class OnlineCheckpoint(NamedTuple):
    """Everything that an `Online` holds, except its model."""

    training_fingerprint: str
    calibration_fingerprint: str | None
    """None in a file of version 2."""
    confidence: float
    state: OnlineState
    recent: RecentRows
    issued: IssuedLog
    revision: int = 0
    """The time of the save in nanoseconds. It detects a second writer."""


def _make_component_record(
    fields: dict[str, Spec],
    build: Callable,
    settings_type: type,
    version_2_settings: dict[str, Any],
    defaults: dict[str, Any] | None = None,
) -> Record:
    """Add the key "settings", with the keys and value types of `version_2_settings`."""
    positive = ScalarSpec(float, 1e-38, 1e38)
    specs = {int: ScalarSpec(int, 1, 2**30), float: positive, list: ListOf(positive)}
    settings = {key: specs[type(value)] for key, value in version_2_settings.items()}
    return Record(
        fields | {"settings": Record(settings, settings_type)},
        build,
        defaults=(defaults or {}) | {"settings": version_2_settings},
    )


def _make_tracker_record(side_axis: str) -> Record:
    return _make_component_record(
        {
            "miss_rate": SCALAR,
            "quantiles": FloatArray(side_axis),
            "debt as integrated_error": SCALAR,
        }
        | dict.fromkeys(
            ("labels as label_count", "largest_batch as max_batch_size"), ArraySpec(np.int32, "")
        ),
        QuantileTracker,
        TrackerSettings,
        {
            "step_size": 0.006,
            "min_integral_scale": 300.0,
            "integral_scale_growth": 3.0,
            "min_miss_deviation": 0.02,
            "heavy_tail_quantile": 2.0,
            "knee": 4.0,
            "anti_windup_limit": 0.25,
            "max_exponent": 44.0,
        },
    )


def _make_mixture_record(expert_axis: str) -> Record:
    return _make_component_record(
        {"regrets": FloatArray(expert_axis)},
        ExpertMixture,
        ExpertSettings,
        {"window": 500.0, "learning_rate": 0.05, "max_regret": 3.0},
    )


def _make_ridge_record(regression_axis: str, input_axis: str) -> Record:
    shape = f"{regression_axis} {input_axis}"
    return Record(
        {"memories as windows": FloatArray(regression_axis)}
        | dict.fromkeys(("penalties", "moments", "coefficients"), FloatArray(shape))
        | {"grams": FloatArray(f"{shape} {input_axis}")},
        RidgeBank,
    )


def _build_interval_state(**fields: Any) -> IntervalState:
    """Check the relations between lengths that named axes cannot express."""
    state = IntervalState(**fields)
    bias, scale, correction = state.bias, state.scale, state.bias.autoregression
    trend_count, input_count = bias.trends.moments.shape
    column_count, bin_count = correction.bin_sums.shape
    require(
        len(bias.mixture.regrets) == 1 + trend_count
        and input_count == 1 + column_count > 2
        and bin_count > 0
        and len(correction.recent_means) == len(correction.settings.windows)
        and correction.ridge.moments.shape[1] == len(correction.recent_means) + column_count
        and len(scale.mixture.regrets) == 2 * len(scale.errors) == 2 * len(scale.settings.windows)
        and len(scale.errors) > 0,
        "the state's arrays have inconsistent shapes",
    )
    return state


def _build_recent_rows(**fields: Any) -> RecentRows:
    recent = RecentRows(**fields)
    require(recent.part_hashes.shape[1] > 1, "part_hashes has fewer than 2 columns")
    return recent


STANDARDIZER = _make_component_record(
    # Features may be as large as any float32.
    dict.fromkeys(("mean", "deviation"), ArraySpec(np.float32, "columns", finite=False))
    | {"counts": ArraySpec(np.int32, "columns")},
    RunningStandardizer,
    StandardizerSettings,
    {"window": 4096, "clip_limit": 4.0, "max_step": 1e30},
)

AUTOREGRESSION = _make_component_record(
    {
        "latest as recent_means": FloatArray("lags"),
        "ridge": _make_ridge_record("1", "residual_inputs"),
    }
    | dict.fromkeys(
        ("totals as bin_sums", "counts as bin_counts"), FloatArray("binned_columns bins")
    ),
    AutoregressiveCorrection,
    AutoregressionSettings,
    {"windows": [1.5, 24.0], "bin_window": 240.0, "bin_range": 2.0, "max_input": 8.0},
)

BIAS = _make_component_record(
    {
        "scale as standardizer": STANDARDIZER,
        "trends": _make_ridge_record("trends", "inputs"),
        "mixture": _make_mixture_record("bias_experts"),
        "echo as autoregression": AUTOREGRESSION,
        "trust as gain": SCALAR,
    },
    BiasForecaster,
    BiasSettings,
    {"gain_learning_rate": 0.002, "min_gain": 0.05},
)

SCALE = _make_component_record(
    dict.fromkeys(("ratios", "errors"), FloatArray("windows"))
    | {"mixture": _make_mixture_record("scale_experts")},
    ScaleForecaster,
    ScaleSettings,
    {"windows": [16.0, 128.0, 1024.0], "prior_row_count": 50}
    | {"max_error": 6.0, "min_scale": 1e-6, "max_scale": 1e13},
)

INTERVAL_STATE = _make_component_record(
    {
        "tracker": _make_tracker_record("2"),
        "centre as bias": BIAS,
        "spread as scale": SCALE,
        "reach as margin_factor": SCALAR,
    }
    | dict.fromkeys(("limits", "widest_limits"), ArraySpec(np.float32, "2", finite=False))
    | {"is_limit_attained": ArraySpec(np.bool_, "2"), "staleness": SCALAR},
    _build_interval_state,
    IntervalSettings,
    {"min_score_count": 50, "max_residual": 4.0, "staleness_window": 64.0},
    defaults={"is_limit_attained": np.ones(2, bool), "staleness": np.zeros((), np.float32)},
)

SET_STATE = Record({"tracker": _make_tracker_record("1")}, SetState)

RECENT_ROWS = Record(
    {
        "hashes": ArraySpec(np.uint64, "recent"),
        "repeats as repeat_count": ScalarSpec(int, 0),
        "rows as row_count": ScalarSpec(int, 0),
        "part_hashes": ArraySpec(np.uint32, "part_rows parts"),
    },
    _build_recent_rows,
    defaults={"part_hashes": np.zeros((0, 4), np.uint32)},
)

ISSUED_ROWS = Record(
    {
        "keys": ArraySpec(np.uint64, "pending"),
        "call_indices": ArraySpec(np.int64, "pending"),
        "answers as outputs": ArraySpec(np.generic, "pending output_columns", finite=False),
    },
    IssuedRows,
)

ISSUED_LOG = Record(
    {"chunks": ListOf(ISSUED_ROWS)}
    | dict.fromkeys(("call_count", "evicted_count", "delay"), ScalarSpec(int, 0))
    | {"key_sample": ArraySpec(np.uint64, "sampled_keys"), "has_recurring_keys": ScalarSpec(bool)},
    IssuedLog,
    lambda log: log.merge_chunks()._asdict(),
)

CHECKPOINT = Record(
    {
        "fingerprint as training_fingerprint": ScalarSpec(str),
        "confidence": ScalarSpec(float, 0, 1),
        "state": OneOf(
            {"intervals": (IntervalState, INTERVAL_STATE), "sets": (SetState, SET_STATE)}
        ),
        "recent": RECENT_ROWS,
        "calibration_fingerprint": OptionalSpec(ScalarSpec(str)),
        "issued": ISSUED_LOG,
        "revision": ScalarSpec(int, 0),
    },
    OnlineCheckpoint,
    defaults={
        "calibration_fingerprint": None,
        "issued": ISSUED_LOG.write(IssuedLog()),
        "revision": 0,
    },
)

STATE_FILE = OneOf({"online": (OnlineCheckpoint, CHECKPOINT)})
