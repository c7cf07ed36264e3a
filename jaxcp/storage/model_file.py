"""Writes an estimator to a model file, and reads files of every format version."""

import dataclasses
import os
from typing import Any

import numpy as np

from jaxcp.forest.standard_errors import ReferenceSummary
from jaxcp.models.forest import Forest
from jaxcp.storage.container import (
    ModelFileError,
    decode_document,
    make_corrupt_file_error,
    read_container,
    write_container,
)
from jaxcp.storage.migration import version_1
from jaxcp.storage.schema.estimators import SavedEstimator
from jaxcp.storage.schema.multioutput import ESTIMATOR, SavedMultiOutput
from jaxcp.storage.specs import Document, Spec, UnknownKindError


def write_model(
    path: str | os.PathLike,
    saved: SavedEstimator | SavedMultiOutput,
    include_calibration_rows: bool,
) -> None:
    if not include_calibration_rows:
        if isinstance(saved, SavedMultiOutput):
            saved = saved._replace(regressors=tuple(map(_remove_unread_rows, saved.regressors)))
        else:
            saved = _remove_unread_rows(saved)
    document = ESTIMATOR.write(saved)
    try:
        ESTIMATOR.read(document, "file", {})
    except ValueError as error:
        raise ValueError(
            f"A model file of this model could not be loaded again: {error}. "
            "Save it with joblib.dump(model, path) instead."
        ) from error
    write_container(path, document)


def read_document(path: str | os.PathLike) -> Document:
    """Return the file's document, migrated from version 1 if necessary, but not validated."""
    contents = read_container(path)
    try:
        if contents.version == 1:
            return version_1.migrate_document(contents)
        return decode_document(contents.arrays)
    except ValueError as error:
        raise make_corrupt_file_error(path, error) from error


def read_model(path: str | os.PathLike) -> SavedEstimator | SavedMultiOutput:
    document = read_document(path)
    if is_online_state(document):
        raise ModelFileError(
            f"{path} holds an online state, not a model. Use jaxcp.Online.load(path, model)."
        )
    return parse_document(ESTIMATOR, document, path)


def is_online_state(document: Document) -> bool:
    return isinstance(document, dict) and document.get("kind") == "online"


def parse_document(spec: Spec, document: Document, path: str | os.PathLike) -> Any:
    """Validate and build `document`. Errors become a `ModelFileError` that names `path`."""
    try:
        return spec.read(document, "file", {})
    except UnknownKindError as error:
        raise ModelFileError(
            f"{path} holds {error.args[0]!r}, which this release of jaxcp does not know. "
            "Upgrade jaxcp."
        ) from None
    except ValueError as error:
        raise make_corrupt_file_error(path, str(error).rstrip(".")) from error


def _remove_unread_rows(saved: SavedEstimator) -> SavedEstimator:
    """Replace stored rows with the summaries that `drift_test` and the standard errors need."""
    predictor: Any = saved.predictor
    if predictor.subsample is not None:
        marginals = predictor.subsample.to_marginals(predictor.calibrator)
        predictor = dataclasses.replace(predictor, subsample=marginals)
    model, rows = saved.model, saved.reference_rows
    if isinstance(rows, np.ndarray):
        settings = saved.prior_settings
        rows = (
            ReferenceSummary.from_rows(model, rows, settings) if isinstance(model, Forest) else None
        )
    return saved._replace(predictor=predictor, reference_rows=rows, oob_predictions=None)
