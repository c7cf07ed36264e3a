"""`Online`, which maintains a fitted model's coverage on a stream as labels arrive."""

import math
import os
import threading
import time
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from jaxcp.conformal.ranks import Confidence, parse_levels
from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Frame, Table, make_frame_like
from jaxcp.data.row_hashes import TrainingRowHashes
from jaxcp.estimators.classifier import ConformalClassifier
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.estimators.stream_checks import TRAINING_ROWS_MESSAGE, check_conformal, check_targets
from jaxcp.online.adapters import ClassificationAdapter, RegressionAdapter
from jaxcp.online.issued_log import MAX_ROW_COUNT, IssuedLog
from jaxcp.online.recent_rows import BatchHashes, RecentRows
from jaxcp.online.schema import OnlineCheckpoint
from jaxcp.online.state_file import FileHistory, read_checkpoint
from jaxcp.online.states.base import OnlineState
from jaxcp.runtime.arrays import pad_rows
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.runtime.compilation.programs import jit_with_lru_cache

MIN_PADDED_ROW_COUNT = 64  # smaller batches share one program, which skips their padding
VALUES_PER_ROW = 512  # the working memory of the state's `predict`

_update_state = jit_with_lru_cache(OnlineState.update)


class Online:
    """Wraps a fitted model, and maintains its coverage while the data drift.

    Over a long stream, at least the fraction `confidence` of the intervals or sets contain the
    label, for any sequence. There is no guarantee for a single row. Until the first `update`, the
    outputs are the model's. The object is thread-safe.

    Args:
        model: a fitted `ConformalRegressor` or `ConformalClassifier`. It is never modified. If it
            is recalibrated or refitted, this object raises ValueError.
        confidence: one level between 0 and 1.

    Attributes:
        state: everything learned so far, as a pytree with pure `predict` and `update` methods.

    Example:
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(500, noise=1, random_state=0)
        >>> model = ConformalRegressor(RandomForestRegressor(30), method="absolute", random_state=0)
        >>> online = Online(model.fit(X[:200], y[:200]), confidence=0.9)
        >>> y[200:] += 20
        >>> for day in np.arange(200, 500).reshape(-1, 10):
        ...     lower, upper = online.predict_interval(X[day]).T
        ...     online = online.update(X[day], y[day])
        >>> bool(np.mean((lower <= y[day]) & (y[day] <= upper)) >= 0.7)
        True
    """

    def __init__(self, model: Any, confidence: Confidence = 0.9) -> None:
        if np.ndim(confidence):
            raise ValueError("Online tracks one confidence. Create one Online for each level.")
        level = float(parse_levels(confidence)[0])
        check_conformal(model)
        is_regressor = isinstance(model, ConformalRegressor)
        self.stream = (RegressionAdapter if is_regressor else ClassificationAdapter)(model, level)
        self.state: OnlineState = self.stream.create_state()
        self._recent = RecentRows.from_training_rows(self.stream.model.seen_rows_)
        self._issued = IssuedLog()
        self._file_history = FileHistory(time.time_ns(), {})
        # Guards the four attributes above, whose values are immutable.
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _lock=threading.Lock())

    @property
    def confidence(self) -> float:
        return self.stream.confidence

    @property
    def n_labels(self) -> int:
        """The number of labels passed to `update` so far."""
        return int(self.state.tracker.label_count)

    def predict_interval(
        self, X: Table, *, categories: Vector | None = None
    ) -> Float[np.ndarray, "rows 2"]:
        """Return finite lower and upper bounds for each row of `X`, shape (rows, 2).

        `categories` gives each row's category, if the model was calibrated per category.
        """
        return self._predict_intervals(X, categories)[:, :2]

    def predict_table(self, X: Table, *, categories: Vector | None = None) -> Frame:
        """Return a frame of the corrected `prediction`, `lower` and `upper` for each row of `X`.

        The prediction is clipped to its interval.
        """
        lower, upper, prediction = self._predict_intervals(X, categories).T
        return make_frame_like(X, {"prediction": prediction, "lower": lower, "upper": upper})

    def predict_set(
        self, X: Table, *, categories: Vector | None = None
    ) -> Bool[np.ndarray, "rows classes"]:
        """Return a boolean mask of the model's `classes_` in the set of each row of `X`."""
        if not isinstance(self.stream, ClassificationAdapter):
            raise TypeError("The model is a regressor. Use predict_interval or predict_table.")
        return self._issue_outputs(X, categories)

    def update(
        self,
        X: Table,
        y: Vector,
        issued: Table | None = None,
        *,
        categories: Vector | None = None,
        allow_repeats: bool = False,
    ) -> Self:
        """Update the state. Labels may arrive late, in batches and in any order, but only once.

        Args:
            X: the rows whose labels have arrived, the oldest first.
            y: their labels. A scalar is accepted for a single row.
            issued: the intervals, table or sets that were returned for these rows. None uses the
                logged outputs, or the current output for a row that was never predicted.
            categories: as for `predict_interval`.
            allow_repeats: accept rows that appear to repeat a recent update or the training rows.

        Returns:
            This object. If the update raises an error, the state is unchanged.
        """
        self.stream.check_model_unchanged()
        X, categories = self.stream.select_inputs(X, categories)
        row_count = X.shape[0]
        if not row_count and not np.size(y):
            return self
        y = check_targets(self.stream.model, [y] if np.isscalar(y) else y, row_count)
        targets = self.stream.targets(y)
        hashes = BatchHashes.from_rows(X, y, self._recent.part_hashes.shape[1])
        rows = self.stream.rows(X, categories)
        keys = self.stream.hash_features(X, categories, rows)
        outputs = None if issued is None else self.stream.encode_issued(issued, row_count)
        padded_count = max(MIN_PADDED_ROW_COUNT, 4 ** math.ceil(math.log(row_count, 4)))
        with self._lock:
            if not allow_repeats:
                self._check_no_repeats(hashes)
            pending, matched, logged = self._issued.pop_outputs(keys)
            if outputs is None:
                self._issued.warn_if_evicted(row_count - len(matched))
                outputs = np.array(self._compute_outputs(rows))
                if logged is not None:
                    outputs[matched] = logged
            batch = rows, targets, outputs
            rows, targets, outputs = jax.tree.map(lambda leaf: pad_rows(leaf, padded_count), batch)
            valid_count = np.asarray(row_count, np.int32)
            state = _update_state(self.state, rows, targets, outputs, valid_count)
            self.state, self._recent, self._issued = state, self._recent.add_batch(hashes), pending
        return self

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write the state and the log of issued outputs. On failure, an existing file is kept.

        Args:
            path: the file to write or replace. It does not contain the model.
            overwrite: replace the file even if another writer has saved it.

        Raises:
            RuntimeError: another writer has saved `path` since this object was created, or since
                it last loaded or saved that file.
        """
        training = self.stream.compute_training_fingerprint()
        calibration = self.stream.compute_calibration_fingerprint()
        with self._lock:
            checkpoint = OnlineCheckpoint(
                training, calibration, self.confidence, self.state, self._recent, self._issued
            )
            self._file_history = self._file_history.write_checkpoint(path, checkpoint, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike, model: ConformalRegressor | ConformalClassifier) -> Self:
        """Restore an object from a file that `save` wrote. `model` is the model that it wrapped.

        Raises:
            ValueError: `model` is a different model, or was recalibrated, refitted or reweighted.
        """
        checkpoint = read_checkpoint(path)
        online = cls(model, checkpoint.confidence)
        if not online._matches_model(checkpoint):
            raise ValueError(
                f"{path} was saved for another model, or before this one was recalibrated, "
                "refitted or reweighted. Pass it as it was then, or start again with Online(model)."
            )
        online.state, online._recent = checkpoint.state, checkpoint.recent
        online._issued = checkpoint.issued
        online._file_history = online._file_history.add_revision(path, checkpoint.revision)
        return online

    def _matches_model(self, checkpoint: OnlineCheckpoint) -> bool:
        if checkpoint.training_fingerprint != self.stream.compute_training_fingerprint():
            return False
        if checkpoint.calibration_fingerprint is None:
            return self.stream.matches_calibration(checkpoint.state)
        return checkpoint.calibration_fingerprint == self.stream.compute_calibration_fingerprint()

    def _predict_intervals(
        self, X: Table, categories: Vector | None
    ) -> Float[np.ndarray, "rows 3"]:
        if not isinstance(self.stream, RegressionAdapter):
            raise TypeError("The model is a classifier. Use predict_set.")
        return self.stream.answers(self._issue_outputs(X, categories))

    def _issue_outputs(
        self, X: Table, categories: Vector | None
    ) -> Shaped[np.ndarray, "rows columns"]:
        self.stream.check_model_unchanged()
        rows = self.stream.rows(X, categories)
        outputs = self._compute_outputs(rows)
        if len(outputs):
            keys = self.stream.hash_features(X, categories, rows, len(outputs) - MAX_ROW_COUNT)
            with self._lock:
                self._issued = self._issued.add_call(keys, outputs)
        return outputs

    def _compute_outputs(self, rows: PyTree) -> Shaped[np.ndarray, "rows columns"]:
        return map_rows(OnlineState.predict, self.state, rows, values_per_row=VALUES_PER_ROW)

    def _check_no_repeats(self, hashes: BatchHashes) -> None:
        if self._recent.overlaps_with(hashes):
            raise ValueError(
                "These rows and labels were in an earlier update, and would count twice. Pass each "
                "row once. If they are new rows that only look the same, pass allow_repeats=True."
            )
        training = self.stream.model.seen_rows_
        # The full test reads every training row, so a cheap one comes first.
        truncated = TrainingRowHashes.from_hashes(hashes.rows).hashes
        first, stop = (training.hashes.searchsorted(truncated, side) for side in ("left", "right"))
        if np.count_nonzero(stop > first) > 1 and training.overlaps_with(hashes.rows):
            raise ValueError(
                f"{TRAINING_ROWS_MESSAGE} If they only look the same, pass allow_repeats=True."
            )
