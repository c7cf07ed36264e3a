"""Computes prediction sets: plain, with an assurance, randomised, or with a level per class."""

import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Shaped

from jaxcp.conformal.ranks import Confidence, Level, Levels, parse_level, parse_levels
from jaxcp.data.labels import find_class_indices, format_item_list
from jaxcp.decisions.prediction_batch import PredictionBatch
from jaxcp.predictors.base import move_levels_first
from jaxcp.predictors.classification_ops import PredictionSets, RandomizedPValues
from jaxcp.predictors.op_cache import get_cached_op
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.training.planning import RandomState

ClassConfidence: TypeAlias = Confidence | Mapping[Any, Level]


def predict_sets(
    predictor: SetPredictor,
    classes: Shaped[np.ndarray, " classes"],
    batch: PredictionBatch,
    confidence: ClassConfidence,
    assurance: Level | None = None,
    random_state: RandomState = None,
) -> PredictionSets:
    """Return the probabilities and the sets, with any level axis first."""
    if random_state is not None and assurance is not None:
        raise ValueError(
            "random_state makes the coverage exact on average, and assurance makes it higher. "
            "Pass one of them."
        )
    if isinstance(confidence, Mapping):
        class_levels = _parse_class_levels(confidence, predictor, classes)
        if random_state is None:
            return batch.run_op(predictor.make_per_class_set_op(class_levels, assurance))
        levels = np.array(class_levels, float)
    elif random_state is None:
        sets = batch.run_op(get_cached_op(predictor, predictor.make_set_op, confidence, assurance))
        return sets._replace(members=move_levels_first(sets.members, confidence))
    else:
        levels = np.array(parse_levels(confidence), float).reshape(*np.shape(confidence), 1, 1)
    probabilities, p_values = compute_randomized_p_values(predictor, batch, random_state)
    return PredictionSets(probabilities, p_values > 1 - levels)


def compute_randomized_p_values(
    predictor: SetPredictor, batch: PredictionBatch, random_state: RandomState
) -> RandomizedPValues:
    is_negative = isinstance(random_state, numbers.Integral) and random_state < 0
    if is_negative or isinstance(random_state, bool):
        raise ValueError(f"random_state is {random_state!r}. Pass a seed, such as 0, or None.")
    generator = np.random.default_rng(random_state)  # type: ignore[arg-type]
    uniforms = generator.random((batch.row_count, 2), np.float32)
    result = batch.run_op(predictor.make_randomized_op(), uniforms)
    return result._replace(p_values=result.p_values.astype(float))


def _parse_class_levels(
    confidence: Mapping, predictor: SetPredictor, classes: Shaped[np.ndarray, " classes"]
) -> Levels:
    if not predictor.scoring.class_conditional:
        raise ValueError(
            "A confidence for each class requires separate calibration of each class. Fit with "
            "class_conditional=True."
        )
    indices = find_class_indices(list(confidence), classes)
    levels = dict(zip(indices, confidence.values(), strict=True))
    if missing := [name for index, name in enumerate(predictor.class_names) if index not in levels]:
        raise ValueError(
            f"confidence has no level for {format_item_list(missing)}. Pass one for each class."
        )
    return tuple(parse_level(levels[index], "confidence") for index in range(len(classes)))
