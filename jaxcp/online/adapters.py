"""Converts between a fitted estimator's inputs and outputs and those of an online state."""

import abc
import contextlib
import copy
import dataclasses
import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, PyTree, Shaped, UInt64

from jaxcp.data.arrays import (
    ClassValues,
    RowFloats,
    RowIndices,
    RowTargets,
    Vector,
    mask_infinities,
)
from jaxcp.data.frames import Table, convert_to_pandas, is_frame, take_rows
from jaxcp.data.row_hashes import hash_rows
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.estimators.stream_checks import WARNING_FILTER_LOCK, encode_known_classes
from jaxcp.online.states.base import OnlineState
from jaxcp.online.states.intervals import (
    MAX_NORMALIZED_TARGET,
    IntervalState,
    ModelIntervals,
    compute_margin_factor,
)
from jaxcp.online.states.sets import SetState
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.regression_ops import Intervals
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.shift.drift_statistics import get_sorted_scores

MIN_P_VALUE = 1e-12  # a weighted p-value may round to 0


class OnlineAdapter(abc.ABC):
    """Wraps a model at one confidence. `model` is a copy, unaffected by changes to the original."""

    def __init__(self, model: Any, confidence: float) -> None:
        self._source, self._predictor = model, model.predictor_
        self.model = copy.copy(model)
        self.confidence = confidence

    def select_inputs(self, X: Table, categories: Vector | None) -> tuple[Table, Vector | None]:
        """Return the model's columns of `X`, and the categories, which may be another column."""
        selected = self.model.input_encoder_.columns.select(X, type(self.model).__name__)
        return selected, self.model._resolve_categories(X, categories)

    def compute_training_fingerprint(self) -> str:
        """Hash the model's training rows. The result is the same after `save` and `load`."""
        scale = self.model.model_.target_scale
        classes = np.asarray(getattr(self.model, "classes_", [])).tolist()
        feature_count = self.model.input_encoder_.feature_count
        header = repr((float(scale.origin), float(scale.unit), feature_count, classes)).encode()
        return hashlib.sha256(header + self.model.seen_rows_.hashes.tobytes()).hexdigest()

    def compute_calibration_fingerprint(self) -> str:
        return _hash_calibration(self._predictor)

    def check_model_unchanged(self) -> None:
        predictor = getattr(self._source, "predictor_", None)
        if predictor is self._predictor:
            return
        if predictor is None or _hash_calibration(predictor) != _hash_calibration(self._predictor):
            raise ValueError(
                "The model was recalibrated or refitted after this Online was created, and the "
                "state corrects its earlier errors. Start again with Online(model), or call "
                "recalibrate and fit on copy.copy(model) to keep this Online."
            )
        self._predictor = predictor

    def rows(self, X: Table, categories: Vector | None = None) -> PyTree:
        """Return the model's outputs for `X`, as the state's `predict` and `update` take them."""
        with _ignore_unbounded_warnings():
            return self._compute_rows(X, categories)

    def hash_features(
        self, X: Table, categories: Vector | None, rows: PyTree, start: int = 0
    ) -> UInt64[np.ndarray, " hashed"]:
        """Hash each row from index `start`. Rows that the model encodes equally hash equally."""
        X, categories = self.select_inputs(X, categories)
        with _ignore_unbounded_warnings():
            codes = self._predictor.partition.encode(categories, X.shape[0])
        tail = slice(max(start, 0), None)
        codes = np.zeros(X.shape[0], np.int32) if codes is None else np.asarray(codes)
        encoder = self.model.input_encoder_
        # A pipeline's output can depend on the batch size in its last digit.
        if encoder.encoding is None or encoder.has_steps or scipy.sparse.issparse(X):
            return hash_rows(take_rows(X, tail), codes[tail])
        if isinstance(rows, ModelIntervals):
            return hash_rows(rows.features[tail], codes[tail])
        return hash_rows(self.model.encode(take_rows(X, tail)), codes[tail])

    @abc.abstractmethod
    def _compute_rows(self, X: Table, categories: Vector | None) -> PyTree: ...

    @abc.abstractmethod
    def create_state(self) -> OnlineState:
        """Return the state before any label."""

    def matches_calibration(self, state: OnlineState) -> bool:
        """Check `state` against the model, for a version-2 file, which has no fingerprint."""
        return True

    @abc.abstractmethod
    def targets(self, y: RowTargets) -> RowTargets:
        """Encode validated targets for the state's `update`."""

    @abc.abstractmethod
    def encode_issued(self, issued: Table, row_count: int) -> Shaped[np.ndarray, "rows columns"]:
        """Validate the `issued` argument of `Online.update`, and encode it for the state."""

    @abc.abstractmethod
    def answers(self, outputs: Shaped[np.ndarray, "rows columns"]) -> np.ndarray:
        """Convert the state's outputs to the target's units."""

    @abc.abstractmethod
    def compute_model_outputs(self, rows: PyTree) -> np.ndarray:
        """Return the model's uncorrected intervals or sets, in the format of `answers`."""


class RegressionAdapter(OnlineAdapter):
    def __init__(self, model: ConformalRegressor, confidence: float) -> None:
        super().__init__(model, confidence)
        self.scale = model.predictor_.target_scale
        self.limits = np.asarray(model.predictor_.limits)
        support = model.predictor_.support
        self.initial_limits = np.array([support.minimum, support.maximum]).clip(*self.limits)
        with _ignore_unbounded_warnings():
            self._interval_op = model.predictor_.make_interval_op(confidence)
        # The width of a clipped interval no longer reflects the row's difficulty.
        no_limits = np.array([-np.inf, np.inf])
        self.model.predictor_ = dataclasses.replace(
            model.predictor_, limits=no_limits, support=support.remove_bounds()
        )

    def _compute_rows(self, X: Table, categories: Vector | None) -> ModelIntervals:
        table = self.model.predict_table(X, self.confidence, categories=categories)
        normalized = self.scale.normalize(table.to_numpy())
        unlimited = Intervals(normalized[:, 0], normalized[:, 1:])
        final_bounds = self.scale.normalize(self._interval_op.postprocess_outputs(unlimited).bounds)
        return ModelIntervals(*unlimited, mask_infinities(self.model.encode(X)), final_bounds)

    def create_state(self) -> IntervalState:
        limits = self.scale.normalize(self.initial_limits), self.scale.normalize(self.limits)
        feature_count = self.model.input_encoder_.feature_count
        scores = get_sorted_scores(self._predictor).scores[0]
        return IntervalState.create(self.confidence, scores, feature_count, *limits)

    def matches_calibration(self, state: OnlineState) -> bool:
        if not isinstance(state, IntervalState):
            return False
        # Only `margin_factor` depends on the scores. The state's own settings reproduce it.
        scores = get_sorted_scores(self._predictor).scores[0]
        expected = compute_margin_factor(self.confidence, scores, state.scale, state.settings)
        return bool(np.isclose(np.float32(expected), state.margin_factor))

    def targets(self, y: RowFloats) -> RowFloats:
        distances = np.abs(self.scale.apply_transform(y) - self.scale.origin)
        is_out_of_range = distances > MAX_NORMALIZED_TARGET * self.scale.unit
        if is_out_of_range.any():
            index = is_out_of_range.argmax()
            raise ValueError(
                f"y is {y[index]} at row {index}, over {MAX_NORMALIZED_TARGET:.0e} "
                "spreads from the training targets. Drop the row, or fit the model again."
            )
        return self.scale.normalize(y)

    def encode_issued(self, issued: Table, row_count: int) -> Float[np.ndarray, "rows 3"]:
        if is_frame(issued) and {"lower", "upper"} <= set(issued.columns):
            issued = convert_to_pandas(issued)[["lower", "upper"]]
        bounds, shape = np.asarray(issued), (row_count, 2)
        if bounds.shape != shape or bounds.dtype.kind not in "fiu":
            raise _make_issued_error(bounds, f"{shape}", "predict_interval or predict_table")
        with np.errstate(over="ignore"):
            normalized = self.scale.normalize(bounds)
        if not (np.isfinite(normalized).all() and (bounds[:, 0] <= bounds[:, 1]).all()):
            raise ValueError(
                "issued holds NaN or infinity, or intervals that end before they start. "
                "Pass what predict_interval or predict_table returned for these rows."
            )
        return np.pad(normalized, ((0, 0), (0, 1)))  # the issued prediction is not read

    def answers(self, outputs: Float[np.ndarray, "rows 3"]) -> Float[np.ndarray, "rows 3"]:
        bounds = self.scale.denormalize_bounds(outputs[:, :2])
        restored = np.column_stack([bounds, self.scale.denormalize(outputs[:, 2])])
        # float32 rounds a limit, but a target that equals it must stay inside the interval.
        limits = np.concatenate([self.initial_limits, self.limits])
        for limit, normalized in zip(limits, self.scale.normalize(limits), strict=True):
            restored[outputs == normalized] = limit
        restored[:, 2] = restored[:, 2].clip(restored[:, 0], restored[:, 1])
        return restored.clip(*self.limits)

    def compute_model_outputs(self, rows: ModelIntervals) -> Float[np.ndarray, "rows 3"]:
        unlimited = Intervals(rows.prediction, rows.bounds)
        prediction, bounds = self._interval_op.postprocess_outputs(unlimited)
        return np.column_stack([bounds, prediction])


class ClassificationAdapter(OnlineAdapter):
    def _compute_rows(self, X: Table, categories: Vector | None) -> ClassValues:
        p_values = self.model.predict_p_values(X, categories=categories)
        return -np.log(np.maximum(p_values, MIN_P_VALUE)).astype(np.float32)

    def create_state(self) -> SetState:
        return SetState.create(self.confidence)

    def targets(self, y: RowTargets) -> RowIndices:
        return encode_known_classes(y, self.model.classes_)

    def encode_issued(self, issued: Table, row_count: int) -> Bool[np.ndarray, "rows classes"]:
        sets, shape = np.asarray(issued), (row_count, len(self.model.classes_))
        if sets.shape != shape or not np.isin(sets, (0, 1)).all():
            raise _make_issued_error(sets, f"{shape}, true or false", "predict_set")
        return sets.astype(bool)

    def answers(self, outputs: Bool[np.ndarray, "rows classes"]) -> np.ndarray:
        return outputs

    def compute_model_outputs(self, rows: ClassValues) -> np.ndarray:
        return rows < self.create_state().tracker.quantiles


def _hash_calibration(predictor: Predictor | SetPredictor) -> str:
    """Hash only values that a model file stores. State files hold the digest: never change it."""
    scores, weights, counts, *_ = get_sorted_scores(predictor)
    constants: list = [0]
    if isinstance(predictor, Predictor):
        constants = [predictor.scoring.shift, *predictor.limits]
    values = np.concatenate([scores.ravel(), weights.ravel(), counts, constants], dtype="<f8")
    return hashlib.sha256(values.tobytes()).hexdigest()


@contextlib.contextmanager
def _ignore_unbounded_warnings() -> Iterator[None]:
    """Online intervals are finite even where the model's intervals are not."""
    with WARNING_FILTER_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unbounded")
        yield


def _make_issued_error(issued: np.ndarray, expected: str, method_name: str) -> ValueError:
    return ValueError(
        f"issued has shape {issued.shape} and dtype {issued.dtype}, but must be {expected}. "
        f"Pass what {method_name} returned for these rows."
    )
