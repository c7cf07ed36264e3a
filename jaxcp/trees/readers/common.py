"""Helpers that the readers of boosted models share."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxcp.trees.table import ExportError, get_previous_float


def is_from_library(library: str, model: object) -> bool:
    """Whether the class of `model`, or one of its base classes, is defined in `library`."""
    return any(base.__module__.partition(".")[0] == library for base in type(model).__mro__)


def make_boundaries(codes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the category boundaries that send `codes` right. Fractional values are floored."""
    starts = np.asarray(codes, float)
    return get_previous_float(np.setxor1d(starts, starts + 1))


def get_classes(model: object, sum_count: int) -> tuple[Hashable, ...]:
    """Return a wrapper's `classes_`, or the class indices for a native booster."""
    return tuple(np.asarray(getattr(model, "classes_", range(max(sum_count, 2)))).tolist())


def make_objective_error(library: str, name: str) -> ExportError:
    return ExportError(f"jaxcp does not know the link function of {library}'s objective {name!r}")
