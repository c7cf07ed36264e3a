"""A calibrated classifier as one pytree."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from jaxcp.conformal.calibration_outputs import (
    NO_CALIBRATION_OUTPUTS_MESSAGE,
    CalibrationOutputs,
    LabeledOutputs,
)
from jaxcp.conformal.calibration_subsample import CalibrationSubsample, SubsampleArrays
from jaxcp.conformal.calibrators.base import CalibrationScores, Calibrator
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.calibrators.weighted import WeightedCalibrator, WeightFunction, make_calibrator
from jaxcp.conformal.partition import Partition, find_distinct_labels
from jaxcp.conformal.ranks import Confidence, Level, Levels, parse_levels
from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.decisions.venn_abers import VennAbers, merge_probability_intervals
from jaxcp.predictors.base import CalibratedPredictor, move_levels_first
from jaxcp.predictors.class_scoring import ClassScoring
from jaxcp.predictors.classification_ops import (
    ClassProbabilityOp,
    ClassPValueOp,
    RandomizedPValueOp,
    SetOp,
    VennAbersOp,
)
from jaxcp.predictors.op_cache import get_cached_op
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.runtime.pytrees import Module

# No user seed yields this stream, so new rows do not repeat the calibration rows' draws.
CALIBRATION_SEED = np.random.SeedSequence(0, spawn_key=(2**31,))


class ClassCalibrationRows(NamedTuple):
    outputs: Float[np.ndarray, "rows outputs"]
    """From a model, or ensemble members, trained without these rows."""
    classes: Int[np.ndarray, " rows"]
    categories: Shaped[np.ndarray, " rows"] | None
    groups: Int[np.ndarray, " rows"]
    max_probability: float
    """Scores are clipped at the score of this probability; see `jaxcp.conformal.margin_floor`."""
    features: Float32[np.ndarray, "rows features"] | None
    weights: Float[np.ndarray, " rows"] | None
    cross_fitted: bool


class ClassCalibrationOutputs(Module):
    """The calibration data for decisions, Venn-Abers probabilities and randomised sets."""

    rows: CalibrationOutputs
    """The calibration rows' class probabilities and true classes."""
    randomized: RankCalibrator
    venn_abers: VennAbers

    @classmethod
    def from_outputs(
        cls, rows: CalibrationOutputs, randomized: RankCalibrator, max_probability: float
    ) -> Self:
        venn_abers = VennAbers.from_outputs(rows.split_by_category(), max_probability)
        return cls(rows, randomized, venn_abers)

    @property
    def max_probability(self) -> Float[Tensor, ""]:
        """As in `ClassCalibrationRows`, but at most 1."""
        return self.venn_abers.max_probability


class SetPredictor(CalibratedPredictor):
    """A model, a class score and their calibration.

    Its methods take the same arguments as those of `Predictor`, and return JAX arrays with a column
    for each of the estimator's `classes_`.

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import load_wine
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> X, y = load_wine(return_X_y=True)
        >>> model = jaxcp.ConformalClassifier(RandomForestClassifier(30)).fit(X, y)
        >>> model.predictor_.predict_set(X[:2], 0.9).shape
        (2, 3)
    """

    scoring: ClassScoring
    labels: tuple[Hashable, ...] = eqx.field(static=True)
    calibrator: Calibrator
    class_names: tuple[str, ...] = eqx.field(static=True)
    calibration_outputs: ClassCalibrationOutputs | None = None
    """None if the rows are weighted or come from a version 1 file."""
    subsample: CalibrationSubsample | None = None
    """A subsample of the calibration features and scores, for `reweight` and drift tests."""

    exportable_methods: ClassVar = (
        "predict_set",
        "predict_proba",
        "p_values",
        "calibrated_proba",
        "proba_interval",
    )

    @classmethod
    def _from_calibration_rows(
        cls, scoring: ClassScoring, rows: ClassCalibrationRows, class_names: tuple[str, ...]
    ) -> Self:
        partition = Partition(find_distinct_labels(rows.categories), scoring.binning)
        codes = partition.encode(rows.categories, len(rows.classes))
        scorer, categories = map_rows(ClassScoring.score_outputs, scoring, rows.outputs, codes)
        true_class = np.arange(len(rows.classes)), rows.classes
        category_count = partition.category_count * scoring.categories_per_partition

        def build_scores(values: np.ndarray, max_probability: float) -> CalibrationScores:
            values = scoring.clip_scores(max_probability, values)
            metadata = rows.groups, rows.weights, rows.cross_fitted
            return CalibrationScores(values, categories[true_class], category_count, *metadata)

        values = scorer.compute_scores(rows.classes)
        scores, outputs = build_scores(values, rows.max_probability), None
        if rows.weights is None:
            max_probability = min(rows.max_probability, 1.0)
            draws = np.random.default_rng(CALIBRATION_SEED).random(len(rows.classes), np.float32)
            spans = scoring.score.get_randomization_range(scorer.probabilities[true_class])
            randomized_scores = build_scores(values + draws * spans, max_probability)
            randomized = RankCalibrator.from_scores(randomized_scores)
            probabilities = scorer.probabilities.astype(np.float32)
            labeled = LabeledOutputs(probabilities, rows.classes.astype(np.int32))
            grouped = CalibrationOutputs.from_groups(labeled, codes, partition.n_codes, rows.groups)
            outputs = ClassCalibrationOutputs.from_outputs(grouped, randomized, max_probability)
        subsample = CalibrationSubsample.from_scores(rows.features, scores)
        pools = partition.assign_pools(codes, scoring.categories_per_partition)
        calibrator = make_calibrator(scores._replace(pools=pools))
        return cls(scoring, partition.labels, calibrator, class_names, outputs, subsample)

    def with_weights(self, rows: SubsampleArrays, weight_function: WeightFunction) -> Self:
        """Return a copy calibrated on the weighted subsample `rows`."""
        category_count = self.partition.category_count * self.scoring.categories_per_partition
        scores = rows.to_scores(slice(None), category_count)
        calibrator = WeightedCalibrator.from_scores(scores, weight_function)
        return dataclasses.replace(self, calibrator=calibrator, calibration_outputs=None)

    def predict_proba(
        self, X: Table, *, prediction: Table | None = None
    ) -> Float[Array, "rows classes"]:
        """Return the model's class probabilities for each row of `X`."""
        inputs = self.forest.inputs_from_arrays(X, prediction)
        return self.make_probability_op().run_on_device(inputs)

    def predict_set(
        self,
        X: Table,
        confidence: Confidence = 0.9,
        *,
        categories: Vector | None = None,
        prediction: Table | None = None,
        assurance: Level | None = None,
    ) -> Bool[Array, "*levels rows classes"]:
        """Return each class's membership in each row's set, at one or several confidences."""
        op = get_cached_op(self, self.make_set_op, confidence, assurance)
        sets = op.run_on_device(*self._encode_inputs(X, categories, prediction))
        return move_levels_first(sets.members, confidence)

    def p_values(
        self, X: Table, *, categories: Vector | None = None, prediction: Table | None = None
    ) -> Float[Array, "rows classes"]:
        """Return the conformal p-value of each class for each row of `X`."""
        return self.make_p_value_op().run_on_device(*self._encode_inputs(X, categories, prediction))

    def calibrated_proba(
        self, X: Table, *, categories: Vector | None = None, prediction: Table | None = None
    ) -> Float[Array, "rows classes"]:
        """Return the Venn-Abers probability of each class for each row of `X`."""
        intervals = self.proba_interval(X, categories=categories, prediction=prediction)
        return merge_probability_intervals(intervals)

    def proba_interval(
        self, X: Table, *, categories: Vector | None = None, prediction: Table | None = None
    ) -> Float[Array, "rows classes 2"]:
        """Return the lower and upper Venn-Abers probability of each class for each row of `X`."""
        op = self.make_venn_abers_op()
        return op.run_on_device(*self._encode_inputs(X, categories, prediction))

    def make_probability_op(self) -> ClassProbabilityOp:
        return ClassProbabilityOp(self.scoring)

    def make_set_op(self, confidence: Confidence, assurance: Level | None = None) -> SetOp:
        levels = parse_levels(confidence)
        thresholds = self._compute_thresholds(levels, np.zeros(len(levels), np.int32), assurance)
        self._warn_if_unbounded(self.get_category_names, max(levels), assurance)
        return SetOp(self.scoring, *thresholds, np.shape(confidence))

    def make_per_class_set_op(self, class_levels: Levels, assurance: Level | None) -> SetOp:
        """Build a set op with one confidence per class, for class-conditional calibration."""
        levels = tuple(sorted(set(class_levels)))
        thresholds = self._compute_thresholds(levels, np.zeros(len(levels), np.int32), assurance)
        for level in levels:
            names = functools.partial(self._get_names_at_level, class_levels, level)
            self._warn_if_unbounded(names, level, assurance)
        level_indices = np.array([levels.index(level) for level in class_levels], np.int32)
        return SetOp(self.scoring, *thresholds, (), level_indices)

    def make_randomized_op(self) -> RandomizedPValueOp:
        outputs = self.get_calibration_outputs()
        masked = self.masked and self.masked.calibrator
        return RandomizedPValueOp(self.scoring, outputs.randomized, masked, outputs.max_probability)

    def make_venn_abers_op(self) -> VennAbersOp:
        return VennAbersOp(self.scoring, self.get_calibration_outputs().venn_abers)

    def get_calibration_outputs(self) -> ClassCalibrationOutputs:
        if self.calibration_outputs is None:
            raise ValueError(NO_CALIBRATION_OUTPUTS_MESSAGE)
        return self.calibration_outputs

    def make_p_value_op(self) -> ClassPValueOp:
        return ClassPValueOp(self.scoring, self.calibrator, self.masked and self.masked.calibrator)

    def get_category_names(self) -> list[str]:
        prefixes = self.partition.get_category_names()
        if not self.scoring.class_conditional:
            return prefixes
        pairs = itertools.product(prefixes, self.class_names)
        return [f"{prefix} class {name}".strip() for prefix, name in pairs]

    def _get_names_at_level(self, class_levels: Levels, level: Fraction) -> Sequence[str | None]:
        """Return the category names, with None where the class's confidence is not `level`."""
        named = zip(self.get_category_names(), itertools.cycle(class_levels))
        return [name if class_level == level else None for name, class_level in named]
