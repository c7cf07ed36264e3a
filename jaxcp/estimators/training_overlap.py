"""Detects a fitted estimator's training rows among rows that should be held out."""

from typing import Any

import numpy as np

from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.leakage_checks import was_trained_on
from jaxcp.training.wrappers.input_encoder import EncodedRows


def includes_training_rows(estimator: Any, dataset: LabeledDataset, rows: EncodedRows) -> bool:
    """`rows` is the encoding of `dataset.X`."""
    # Duplicates within the dataset are not evidence of overlap with the training rows.
    hashes = np.unique(dataset.hashes) if dataset.groups_are_duplicates else dataset.hashes
    if estimator.seen_rows_.overlaps_with(hashes):
        return True
    # `seen_rows_` lacks a frozen model's training rows, but its trees can identify them.
    model, classes = estimator.model_, estimator._get_model_classes()
    targets = model.target_scale.apply_transform(dataset.y)
    return was_trained_on(model, rows, targets, classes, getattr(estimator, "estimator_", None))
