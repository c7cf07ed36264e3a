"""The version-1 model files in tests/data, and the inputs of their recorded outputs."""

from pathlib import Path

import numpy as np
import pandas as pd

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "data" / "version-1"
NAMES = sorted(
    path.stem for path in VERSION_1_DIRECTORY.glob("*.jaxcp") if not path.stem.startswith("with-")
)

ROWS = pd.DataFrame(
    {
        "size": [0.1, 0.35, np.nan, 0.8, 0.55, 2.0],
        "colour": ["red", "grün", "blue", None, "never seen", "red"],
        "sold": pd.to_datetime(
            ["2024-01-05", None, "2024-02-20", "2024-03-30", "2023-01-01", None]
        ),
        "waited": pd.to_timedelta([1, 30, 12, None, 47, 5], unit="h"),
        "new": [True, False, True, True, False, False],
    }
)
REGIONS = ["north", "south"] * 3


def collect_outputs(model):
    """Return the model's outputs for `ROWS`, as arrays by name."""
    categories = REGIONS if model.predictor_.partition.labels else None
    if hasattr(model, "classes_"):
        predictions, sets = model.predict_with_set(ROWS, 0.8, categories=categories)
        return {"prediction": predictions, "set": sets}
    table = model.predict_table(ROWS, 0.8, categories=categories)
    return {name: table[name].to_numpy() for name in table}
