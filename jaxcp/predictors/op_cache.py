"""Caches each predictor's prepared ops, since building one costs more than predicting a row.

The cache is outside the predictor, so that prediction does not mutate it.
"""

import weakref
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from jaxcp.conformal.calibrators.base import SampleSizes
from jaxcp.conformal.ranks import parse_level
from jaxcp.conformal.sample_size_checks import has_enough_scores, warn_if_unbounded
from jaxcp.predictors.base import CalibratedPredictor, PredictionOp, PreparedOp
from jaxcp.runtime.compilation.programs import is_outermost

MAX_CACHED_OP_COUNT = 16


class _CacheEntry(NamedTuple):
    level: Fraction
    sizes: SampleSizes | None
    """None if the calibration set is large enough that no warning is needed."""
    op: PreparedOp


_caches: dict[int, dict[tuple[float, bool], _CacheEntry]] = {}
"""Keyed by the predictor's `id`, since its arrays are not hashable."""


def get_cached_op(
    predictor: CalibratedPredictor,
    make_op: Callable[[Any, Any], PredictionOp],
    confidence: object,
    assurance: object,
) -> PredictionOp | PreparedOp:
    """Return `make_op(confidence, assurance)`, an interval or set op, cached where possible."""
    is_cacheable = assurance is None and not predictor.calibrator.is_weighted
    if not (isinstance(confidence, float) and is_cacheable and is_outermost()):
        return make_op(confidence, assurance)
    if id(predictor) not in _caches:
        weakref.finalize(predictor, _caches.pop, id(predictor), None)
    cache, key = _caches.setdefault(id(predictor), {}), (confidence, jax.enable_x64.value)
    if (entry := cache.get(key)) is not None:
        warn_if_unbounded(entry.sizes, predictor.get_category_names, entry.level)
        return entry.op
    if len(cache) >= MAX_CACHED_OP_COUNT:
        cache.clear()
    op = make_op(confidence, None).prepare().to_device()
    level, sizes = parse_level(confidence, "confidence"), predictor.calibrator.get_sample_sizes()
    has_enough = sizes is None or has_enough_scores(sizes, level)
    cache[key] = _CacheEntry(level, None if has_enough else sizes, op)
    return op
