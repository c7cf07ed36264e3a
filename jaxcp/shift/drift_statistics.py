"""Test martingales for drift in the nonconformity scores and in the features."""

from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from jaxcp.conformal.calibrators.rank import RankCalibrator, SortedScores
from jaxcp.conformal.calibrators.weighted import WeightedCalibrator
from jaxcp.data.arrays import HostFeatures, RowFloats, RowIndices, RowTargets
from jaxcp.data.columns import Columns
from jaxcp.decisions.prediction_batch import PredictionBatch
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.score_ops import ClassScoreOp, ObservedTargets, SignedScoreOp
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.shift.martingales import (
    CLASS_SCORE_BETS,
    FEATURE_BETS,
    SIGNED_SCORE_BETS,
    compute_interval_log_capital,
    compute_log_capital,
    compute_sequential_p_values,
)

# Out-of-bag and test scores are only approximately exchangeable. A pool of this size cannot detect
# the difference, and jitter of a tenth of their deviation hides differences in their ties.
MAX_POOL_SIZE = 1000
JITTER_FRACTION = 0.1
MIN_JITTER = 1e-4
JITTER_SAMPLE_SIZE = 64
VOCABULARY_FRACTION = 0.2  # of a text column's reference values, which define its known labels


def get_sorted_scores(predictor: Predictor | SetPredictor) -> SortedScores:
    """A regressor's signed calibration scores, or a classifier's scores of the true classes."""
    if isinstance(predictor, Predictor):
        return predictor.distribution.to_sorted()
    return cast(RankCalibrator | WeightedCalibrator, predictor.calibrator).to_sorted()


def compute_score_log_capital(
    predictor: Predictor | SetPredictor,
    batch: PredictionBatch,
    targets: RowTargets,
    generator: Generator,
) -> RowFloats:
    """The log capital of the score martingale. A classifier's `targets` are class indices."""
    if isinstance(predictor, SetPredictor):
        scores, categories = batch.run_op(ClassScoreOp(predictor.scoring), targets)
        bets = CLASS_SCORE_BETS
    else:
        uniforms = generator.spawn(1)[0].random(len(targets), np.float32)
        candidates = ObservedTargets(predictor.encode_candidates(targets, len(targets)), uniforms)
        scores, categories = batch.run_op(SignedScoreOp(predictor.scoring), candidates)
        bets = SIGNED_SCORE_BETS
    p_values = _compute_score_p_values(get_sorted_scores(predictor), scores, categories, generator)
    return compute_log_capital(p_values, bets)


def detect_feature_drift(
    columns: Columns,
    reference: Float[np.ndarray, "reference features"],
    features: HostFeatures,
    false_alarm_rate: float,
    generator: Generator,
) -> tuple[RowFloats, tuple[Hashable, ...]]:
    """The highest log capital of any feature after each row, and the features that drifted.

    Each feature gets an equal fraction of the capital, so an alarm always identifies a feature.
    """
    names = columns.names or list(range(features.shape[1]))
    kinds = [column.kind for column in columns.named_columns] or ["number"] * len(names)
    # Dates are excluded, because later rows always have later dates.
    indices = [index for index, kind in enumerate(kinds) if kind != "date"]
    is_text = [kinds[index] == "text" for index in indices]

    max_capital, peaks = np.full(len(features), -np.inf if indices else 0.0), {}
    reference, features = reference[:, indices], features[:, indices]
    capitals = compute_feature_log_capitals(reference, features, is_text, generator)
    for index, capital in zip(indices, capitals, strict=True):
        adjusted = capital - np.log(len(indices))
        max_capital, peaks[names[index]] = np.maximum(max_capital, adjusted), adjusted.max()
    drifted = [name for name, peak in peaks.items() if peak >= -np.log(false_alarm_rate)]
    return max_capital, tuple(sorted(drifted, key=lambda name: -peaks[name]))


def _compute_score_p_values(
    calibration: SortedScores, scores: RowFloats, categories: RowIndices, generator: Generator
) -> RowFloats:
    """Each test score's rank among the calibration and earlier test scores of its category."""
    boundaries = calibration.counts.cumsum()[:-1]
    category_scores = np.split(calibration.scores[0], boundaries)
    probabilities = np.split(calibration.weights[0] / calibration.unit, boundaries)
    # One generator per category keeps the draws of earlier rows independent of later rows.
    generators, p_values = generator.spawn(len(category_scores)), np.empty(len(scores))
    for category in np.unique(categories):
        rows, category_generator = categories == category, generators[category]
        # A probability is a weight relative to a test row's, so a group contributes about one row.
        draws = category_generator.random(len(probabilities[category]))
        sampled = category_scores[category][draws < probabilities[category]]
        reference = category_generator.permutation(sampled)[:MAX_POOL_SIZE]
        p_values[rows] = _compute_jittered_p_values(reference, scores[rows], category_generator)
    return p_values


def _compute_jittered_p_values(
    reference: Float[np.ndarray, " reference"], scores: RowFloats, generator: Generator
) -> RowFloats:
    # The scores that set the jitter are excluded from the pool, which keeps the test exact.
    sample, pool = np.split(reference, [min(JITTER_SAMPLE_SIZE, len(reference) // 4)])
    jitter = max(JITTER_FRACTION * _compute_robust_deviation(sample), MIN_JITTER)
    jitter_generator, rank_generator = generator.spawn(2)
    pool = pool + jitter * jitter_generator.normal(size=len(pool))
    scores = scores + jitter * jitter_generator.normal(size=len(scores))
    return compute_sequential_p_values(pool, scores, rank_generator)


def compute_feature_log_capitals(
    reference: Float[np.ndarray, "reference features"],
    features: HostFeatures,
    is_text: Sequence[bool],
    generator: Generator,
) -> Iterator[RowFloats]:
    """Yield the log capital of each feature's martingale."""
    for index, column_generator in enumerate(generator.spawn(features.shape[1])):
        pool, values = reference[:, index], features[:, index]
        if is_text[index]:
            pool, values = _merge_rare_labels(pool, values, column_generator)
        p_values = compute_sequential_p_values(pool, values, column_generator)
        capital = compute_log_capital(p_values, FEATURE_BETS)
        yield np.logaddexp(capital, compute_interval_log_capital(p_values)) - np.log(2)


def _merge_rare_labels(
    reference: Float[np.ndarray, " reference"], values: RowFloats, generator: Generator
) -> tuple[Float[np.ndarray, " pool"], RowFloats]:
    """Set to NaN, in both columns, the labels that a held-out part of `reference` lacks.

    A new row's rare label may be encoded as unseen, and a training row's never is. Without this
    step, the two would not be exchangeable.
    """
    vocabulary_size = int(VOCABULARY_FRACTION * len(reference))
    vocabulary, pool = np.split(generator.permutation(reference), [vocabulary_size])
    pool, values = (np.where(np.isin(part, vocabulary), part, np.nan) for part in (pool, values))
    return pool, values


def _compute_robust_deviation(scores: RowFloats) -> float:
    """The mean absolute deviation from the median, winsorised at its 90th percentile."""
    if not len(scores):
        return 0.0
    distances = np.abs(scores - np.median(scores))
    return float(np.minimum(distances, np.quantile(distances, 0.9)).mean())
