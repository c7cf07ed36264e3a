"""The version-1 model files in tests/data, their inputs, and their recorded outputs.

The record scripts in tests/data are frozen, so the names that they import cannot change.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

FOLDER = Path(__file__).parent / "data" / "version-1"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jaxcp"))
CONFIDENCES = [0.5, 0.8, 0.93]
QUANTILES = [0.1, 0.3, 0.5, 0.8]
WIDE_FEATURE_COUNT = 40


def sales(row_count, seed):
    """Return a frame with every column kind, and each row's region."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": np.where(
                generator.random(row_count) < 0.1, np.nan, generator.random(row_count)
            ),
            "colour": generator.choice(["red", "grün", "blue"], row_count),
            "sold": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(generator.integers(90, size=row_count), unit="D"),
            "waited": pd.to_timedelta(generator.integers(48, size=row_count), unit="h"),
            "new": generator.random(row_count) < 0.5,
        }
    )
    return frame, np.resize(["north", "south"], row_count)


def wide_rows(row_count, seed):
    return np.random.default_rng(seed).normal(size=(row_count, WIDE_FEATURE_COUNT))


def make_candidate_targets(predictions):
    """Return targets on both sides of `predictions`, rounded to be platform-independent."""
    return (predictions + np.linspace(-1.1, 1.1, 12)).round(1) + 0.0137


def every_answer(model):
    """Return every output of `model` for twelve fixed rows, keyed by output name."""
    rows, regions = sales(12, seed=1)
    if model.n_features_in_ == WIDE_FEATURE_COUNT:
        rows = wide_rows(12, seed=1)
    categories = regions if model.predictor_.partition.labels else None
    outputs = {
        "features": model.encode(rows),
        "prediction": model.predict(rows),
        "standard error": model.predict_standard_error(rows),
        "jackknife standard error": model.predict_standard_error(rows, method="jackknife"),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unbounded")
        if hasattr(model, "classes_"):
            return outputs | {
                "probability": model.predict_proba(rows),
                "set": model.predict_set(rows, CONFIDENCES, categories=categories),
                "p-value": model.predict_p_values(rows, categories=categories),
            }
        targets = make_candidate_targets(outputs["prediction"])
        return outputs | {
            "interval": model.predict_interval(rows, CONFIDENCES, categories=categories),
            "quantile": model.predict_quantiles(rows, QUANTILES, categories=categories),
            "distribution function": model.predict_cdf(rows, targets, categories=categories),
            "p-value": model.predict_p_values(rows, targets, categories=categories),
        }
