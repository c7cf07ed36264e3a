"""Finds the reader for a boosted model or model file. Libraries are imported only when needed."""

import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxcp.trees.booster import Booster
from jaxcp.trees.readers import (
    catboost_reader,
    gradient_boosting_reader,
    lightgbm_reader,
    xgboost_reader,
)

READERS = xgboost_reader, lightgbm_reader, catboost_reader, gradient_boosting_reader

# Magic bytes of a pickle, uncompressed or in the formats that joblib writes.
PICKLE_PREFIXES = b"\x80", b"\x1f\x8b", b"x\x01", b"x^", b"x\x9c", b"x\xda", b"BZh", b"\xfd7zXZ"
SAVE_MODEL_HINT = "Save the model with the save_model method of XGBoost, LightGBM or CatBoost."


def find_reader(model: Any) -> ModuleType | None:
    """Return the reader module for `model`, fitted or not, or None if it is not a boosted model."""
    return next((reader for reader in READERS if reader.accepts(model)), None)


def read_booster(model: Any) -> Booster:
    if (reader := find_reader(model)) is None:
        raise TypeError(
            f"{type(model).__name__} is not a boosted model. Pass one of XGBoost, LightGBM or "
            "CatBoost, or a GradientBoosting or HistGradientBoosting model."
        )
    # A model that was fitted on a frame warns when it is called with an array.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return reader.read_model(model)


def load_booster_file(path: str | os.PathLike) -> Any:
    """Load the native booster from a library's model file. Pickles are rejected without loading."""
    file = Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    reader = _detect_file_reader(file)
    try:
        return reader.load_model_file(file)
    except ImportError as error:
        message = f"{path} is a model of {reader.LIBRARY_NAME}. Install that library."
        raise ImportError(message) from error
    except Exception as error:  # Each library raises different exception types.
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"{path} is a damaged {reader.LIBRARY_NAME} model file ({reason}). Copy it again, or "
            "save the model again."
        ) from error


def _detect_file_reader(path: Path) -> ModuleType:
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(PICKLE_PREFIXES):
        raise ValueError(
            f"{path} is a pickle or an archive. jaxcp does not load these, since a pickle can run "
            f"arbitrary code. {SAVE_MODEL_HINT}"
        )
    if start.startswith((b"tree\n", b"tree\r\n")):
        return lightgbm_reader
    if start.startswith(b"{") and b"learner" in start:
        return xgboost_reader
    is_json = start.startswith(b"{") and (b"features_info" in start or b"ctr_data" in start)
    if is_json or start.startswith(b"CBM1"):
        return catboost_reader
    raise ValueError(f"{path} is not a boosted model's file. {SAVE_MODEL_HINT}")
