"""Calibrates for new rows with missing values, by predicting held-out rows with columns masked."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from jaxtyping import Float

from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.missing_values import MAX_ROW_COUNT, NO_MASK, MaskedScores, MaskIndex
from jaxcp.data.columns import ColumnMask, find_missing_values, mask_columns
from jaxcp.data.groups import sample_per_group
from jaxcp.models.base import Model
from jaxcp.predictors.class_scoring import ClassScoring
from jaxcp.predictors.predictor import Predictor
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.training.holdouts import CalibrationSplit, HeldOutPredictions
from jaxcp.training.wrappers.input_encoder import InputEncoder

MAX_BLOCK_COUNT = 32  # Further columns are masked in blocks, which is conservative.
# The main calibration already covers a column that is missing at least this often.
MIN_MISSING_FRACTION = 0.01

Scores = Float[np.ndarray, "masks rows"]


class HeldOutModel(NamedTuple):
    """A model and its encoder, with rows that are held out from it or from the selected members."""

    encoder: InputEncoder
    model: Model
    rows: HeldOutPredictions

    @classmethod
    def from_split(cls, split: CalibrationSplit) -> Self:
        trained = split.scoring_model or split.trained
        return cls(trained.encoder, trained.model, split.scored)


class _MaskedRows(NamedTuple):
    mask_index: MaskIndex
    scores: Scores
    """Under each single mask, and then under each joint mask of two or more blocks."""
    targets: np.ndarray


def calibrate_masked_intervals(predictor: Predictor, held_out: HeldOutModel) -> Predictor:
    def compute_residuals(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        predictions = held_out.model.target_scale.denormalize(outputs[:, 0])
        centres = predictor.target_scale.normalize(predictions) + predictor.scoring.shift
        return predictor.target_scale.normalize(targets) - centres

    masked = _score_masked_rows(held_out, compute_residuals, np.abs)
    if masked is None:
        return predictor
    signed, row_count = np.sort(masked.scores), len(masked.targets)
    is_upper = np.arange(row_count) >= row_count / 2
    signed = np.where(is_upper, _bound_joint_scores(signed), -_bound_joint_scores(-signed))
    absolute = _bound_joint_scores(np.sort(np.abs(masked.scores)))
    rankings = (_rank_scores(scores, np.zeros(row_count, int), 1) for scores in (absolute, signed))
    return predictor.with_masked_scores(masked.mask_index, MaskedScores(*rankings))


def calibrate_masked_sets(
    predictor: SetPredictor, held_out: HeldOutModel, classes: np.ndarray, max_probability: float
) -> SetPredictor:
    scoring = predictor.scoring

    def compute_scores(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scorer = map_rows(ClassScoring.score_outputs, scoring, outputs, None).scorer
        (scores,) = scorer.compute_scores(np.searchsorted(classes, labels))
        return scoring.clip_scores(max_probability, scores)

    masked = _score_masked_rows(held_out, compute_scores, np.positive)
    if masked is None:
        return predictor
    stratum_count = scoring.categories_per_partition
    strata = np.searchsorted(classes, masked.targets) % stratum_count
    scores = np.stack([scores[np.lexsort((scores, strata))] for scores in masked.scores])
    ranked = _rank_scores(_bound_joint_scores(scores), np.sort(strata), stratum_count)
    return predictor.with_masked_scores(masked.mask_index, MaskedScores(ranked))


def _bound_joint_scores(scores: Scores) -> Scores:
    """Raise each joint mask's sorted scores to those of every mask that it contains.

    Masking more columns can make the tail of the scores shorter, as when a prediction is constant.
    """
    singles, joints = np.split(scores, [(len(scores) + 1) // 2])
    envelope = np.maximum.accumulate(np.maximum(singles, np.vstack([singles[:1], joints])))
    return np.vstack([singles, envelope[1:]])


def _rank_scores(scores: Scores, strata: np.ndarray, stratum_count: int) -> RankCalibrator:
    """Each score counts once, since a category holds at most one row of each group."""
    categories = (stratum_count * np.arange(len(scores))[:, None] + strata).ravel()
    category_count, groups = len(scores) * stratum_count, np.arange(scores.size)
    pooled = CalibrationScores(scores.reshape(1, -1), categories, category_count, groups)
    return RankCalibrator.from_scores(pooled)


def _score_masked_rows(
    held_out: HeldOutModel, compute_scores: Callable, to_loss: np.ufunc
) -> _MaskedRows | None:
    """Apply `compute_scores(outputs, targets)` under each mask.

    Return None if no column is complete, or if the model rejects missing values in all.
    """
    encoder, model, rows = held_out
    if encoder.columns.column_count is None or scipy.sparse.issparse(rows.dataset.X):
        return None
    is_missing = find_missing_values(rows.dataset.X, encoder.columns)
    if not encoder.has_steps and encoder.encoding is not None and rows.features is not None:
        is_missing = is_missing | np.isnan(rows.features)  # includes labels masked as unseen
    (complete_columns,) = np.nonzero(is_missing.mean(axis=0) < MIN_MISSING_FRACTION)
    sample_indices = sample_per_group(rows.dataset.groups, 1, seed=0)[:MAX_ROW_COUNT]
    rows = rows.take(np.isin(np.arange(len(rows.dataset)), sample_indices))
    member_mask = rows.left_out_by if rows.out_of_bag is None else rows.out_of_bag
    reads_table, serving_model = encoder.hides_missing_values(model), model.strip_training_state()
    with warnings.catch_warnings(action="ignore"):  # Held-out rows may have unseen labels.
        table = rows.dataset.X if reads_table else encoder.encode(rows.dataset.X).features

    def score_masks(masks: list[ColumnMask]) -> np.ndarray:
        masked = mask_columns(table, masks)
        with warnings.catch_warnings(action="ignore"):
            converted = encoder.encode(masked) if reads_table else (masked, masked)
            inputs = model.inputs_from_table(*converted)
        outputs = map_rows(type(model).evaluate, serving_model, inputs, member_mask)
        return compute_scores(outputs.values, rows.dataset.y)

    blocks = filter(len, np.array_split(complete_columns, MAX_BLOCK_COUNT))
    singles = [result for block in blocks if (result := _score_block(score_masks, encoder, block))]
    if not singles:
        return None
    singles.sort(key=lambda result: to_loss(result[1]).mean())
    masks, scores = map(list, zip(*singles, strict=True))
    # A joint mask combines a block with all the blocks of lower loss.
    scores += [score_masks(masks[:stop]) for stop in range(2, len(masks) + 1)]
    single_masks, joint_masks = np.full((2, encoder.columns.column_count), NO_MASK, np.int32)
    for index, mask in enumerate(masks):
        single_masks[mask.columns] = index
        joint_masks[mask.columns] = len(masks) + index - 1 if index else 0
    mask_index = MaskIndex(single_masks, joint_masks, reads_features=not encoder.has_steps)
    return _MaskedRows(mask_index, np.stack(scores), rows.dataset.y)


def _score_block(
    score_masks: Callable[[list[ColumnMask]], np.ndarray], encoder: InputEncoder, block: np.ndarray
) -> tuple[ColumnMask, np.ndarray] | None:
    """Score a masked block. If the model rejects NaN, shuffled labels emulate unseen ones."""
    named = encoder.columns.named_columns
    can_be_incomplete = len(block) > 1 or (named and named[block[0]].kind == "text")
    for shuffles in (False, True) if can_be_incomplete else (False,):
        mask = ColumnMask(block, shuffles=shuffles)
        try:
            return mask, score_masks([mask])
        except Exception:  # The user's model raises the same error for such a new row.
            continue
    return None
