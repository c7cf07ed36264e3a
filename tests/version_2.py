"""The version-2 model files in tests/data, their inputs, and their recorded outputs.

The record scripts in tests/data are frozen, so the names that they import cannot change.
"""

import warnings
from pathlib import Path

import numpy as np

import jaxcp
from tests.version_1 import CONFIDENCES, QUANTILES, sales

FOLDER = Path(__file__).parent / "data" / "version-2"
ROWS = sales(12, seed=1)[0]


def every_answer(name):
    """Return every output of the file `name` for twelve fixed rows, keyed by output name."""
    rows = ROWS[["size"]].fillna(0.5) if name == "stored" else ROWS
    return collect_file_outputs(FOLDER / f"{name}.jaxcp", rows)


def collect_file_outputs(path, rows):
    model = jaxcp.load(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unbounded")
        outputs = (
            _collect_classifier_outputs(model, rows)
            if hasattr(model, "classes_")
            else _collect_regressor_outputs(model, rows)
        )
        if path.with_suffix(".online").exists():
            online = jaxcp.Online.load(path.with_suffix(".online"), model)
            predict = online.predict_set if hasattr(model, "classes_") else online.predict_interval
            outputs["online"] = predict(rows)
    return outputs | {"prediction": model.predict(rows)}


def _collect_classifier_outputs(model, rows):
    outputs = {
        "probability": model.predict_proba(rows),
        "set": model.predict_set(rows, CONFIDENCES),
        "p-value": model.predict_p_values(rows),
    }
    if model.predictor_.calibration_outputs is not None:
        outputs["calibrated probability"] = model.predict_proba_interval(rows)
    return outputs


def _collect_regressor_outputs(model, rows):
    prediction = model.predict(rows)
    targets = (prediction.T + np.linspace(-1.1, 1.1, 12)).T.round(1) + 0.0137
    outputs = {
        "interval": model.predict_interval(rows, CONFIDENCES),
        "quantile": model.predict_quantiles(rows, QUANTILES),
        "distribution function": model.predict_cdf(rows, targets),
        "p-value": model.predict_p_values(rows, targets),
    }
    forest = getattr(model, "forest_", None)
    if forest and np.ptp(forest.in_bag, axis=0).any():  # Standard errors need a bootstrap.
        outputs["standard error"] = model.predict_standard_error(rows)
    return outputs
