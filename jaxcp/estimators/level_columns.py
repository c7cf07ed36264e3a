"""Names the columns of a table that holds several confidences or quantile levels."""

from collections.abc import Mapping

import numpy as np

from jaxcp.conformal.ranks import parse_levels


def expand_level_columns(
    columns: Mapping[str, np.ndarray], levels: object
) -> dict[str, np.ndarray]:
    """Split each array of shape (levels, rows) into columns named `NAME_LEVEL`.

    If `levels` is not a list, the arrays have no level axis, and keep their names.
    """
    if not np.ndim(levels):  # type: ignore[arg-type]
        return dict(columns)
    return {
        f"{name}_{float(level)}": values[index]
        for index, level in enumerate(parse_levels(levels))
        for name, values in columns.items()
    }
