"""Encodes a user's rows as model inputs, through the steps of the user's pipeline."""

import dataclasses
import functools
import warnings
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import numpy as np
import scipy.sparse

from jaxcp.data.columns import Columns, UnseenLabelWarning, find_missing_values
from jaxcp.data.frames import Table, take_rows
from jaxcp.data.records import get_single_record
from jaxcp.data.target_scale import TargetScale
from jaxcp.models.base import Model, ModelInputs
from jaxcp.models.boosted import BoostedTrees
from jaxcp.models.ensembles import ModelEnsemble
from jaxcp.models.external import Estimator, ExternalModel
from jaxcp.models.forest import Forest
from jaxcp.preprocessing.export import StepExporter
from jaxcp.preprocessing.preprocessor import Preprocessor
from jaxcp.preprocessing.tracing import UnsupportedStepError
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.training.wrappers.adapter import EstimatorAdapter
from jaxcp.training.wrappers.pipelines import apply_transformers

MAX_DENSE_VALUE_COUNT = 2**22  # A larger sparse matrix is densified one chunk at a time.


class EncodedRows(NamedTuple):
    table: Table
    """The output of the pipeline's steps."""
    features: Table
    """In the model's precision. Dense, unless `encode_dataset` kept them sparse."""


@dataclasses.dataclass(frozen=True)
class InputEncoder:
    columns: Columns
    """The layout of the user's `X`."""
    transformers: tuple[Estimator, ...]
    encoding: Columns | None
    """The layout of the steps' output. None if numeric features are not needed or not available."""
    normalizes_labels: bool
    """Whether user code reads the labels, which must then have their training representation."""
    preprocessor: Preprocessor | None = dataclasses.field(default=None, compare=False)
    """The exported steps, which replace `transformers`. A loaded model has only these."""
    export_error: str | None = dataclasses.field(default=None, compare=False)
    """Why `transformers` could not be exported."""

    @property
    def has_steps(self) -> bool:
        return bool(self.transformers or self.preprocessor)

    def export_steps(self, rows: Table) -> Self:
        """Return a copy with a `preprocessor` that is verified on `rows`, or with the reason."""
        assert self.encoding is not None
        with warnings.catch_warnings(action="ignore", category=UnseenLabelWarning):
            rows = self.columns.normalize_labels(rows)
        apply_steps = functools.partial(apply_transformers, self.transformers)
        exporter = StepExporter(apply_steps, self.columns, self.encoding, rows)
        try:
            return dataclasses.replace(self, preprocessor=exporter.export(self.transformers))
        except UnsupportedStepError as error:
            return dataclasses.replace(self, export_error=str(error))

    def find_unstorable_reason(self, model: Model) -> str | None:
        """Return why prediction needs the user's code, or None if arrays describe all of it."""
        if isinstance(model, ModelEnsemble):
            return next(filter(None, map(self.find_unstorable_reason, model.members)), None)
        if isinstance(model, ExternalModel) and isinstance(model.predict, ModelWithEncoder):
            return model.predict.encoder.find_unstorable_reason(model.predict.model)
        return model.fallback_reason or self.export_error

    def encode_lazily(self, X: Table, model: Model, owner_name: str) -> LazyRows:
        """Validate the columns now, and encode each chunk to `ModelInputs` on demand."""
        if self.hides_missing_values(model):
            if (inputs := self._make_record_inputs(X, model)) is not None:
                return LazyRows(
                    inputs.features.shape, lambda span: jax.tree.map(itemgetter(span), inputs)
                )
        elif (row := self._encode_single_record(X)) is not None:
            return LazyRows(row.shape, lambda span: model.inputs_from_table(row[span], row[span]))
        X = self.columns.select(X, owner_name)

        def load_chunk(chunk: slice) -> ModelInputs:
            rows = take_rows(X, chunk)
            inputs = model.inputs_from_table(*self.encode(rows))
            if self.hides_missing_values(model) and not scipy.sparse.issparse(rows):
                return inputs._replace(is_missing=find_missing_values(rows, self.columns))
            return inputs

        return LazyRows((X.shape[0], self.feature_count), load_chunk)

    def hides_missing_values(self, model: Model) -> bool:
        """Whether user code reads the columns, and so may impute or encode missing values."""
        calls_user_code = self.has_steps or bool(model.fallback_reason)
        return calls_user_code and self.columns.column_count is not None

    def encode_features(self, X: Table, owner_name: str) -> np.ndarray:
        """Validate the columns, and return the numeric features of all the rows."""
        row = self._encode_single_record(X)
        return self.encode(self.columns.select(X, owner_name)).features if row is None else row

    def encode(self, X: Table) -> EncodedRows:
        """Encode rows whose columns are already validated."""
        return self._encode_table(self._apply_steps(X))

    def encode_dataset(self, X: Table) -> EncodedRows:
        """As `encode`, but a large sparse matrix stays sparse."""
        table = self._apply_steps(X, keeps_sparse=True)
        if self.encoding is not None and should_stay_sparse(table):
            return EncodedRows(table, table)
        return self._encode_table(table)

    def encode_held_out(self, X: Table) -> EncodedRows:
        """As `encode_dataset`, without `UnseenLabelWarning`: held-out rows may have such labels."""
        with warnings.catch_warnings(action="ignore", category=UnseenLabelWarning):
            return self.encode_dataset(X)

    def make_inputs(self, rows: EncodedRows, model: Model) -> ModelInputs | LazyRows:
        """Make model inputs from the result of `encode_dataset`."""
        if not scipy.sparse.issparse(rows.features):
            return model.inputs_from_table(*rows)
        table, convert = rows.table, model.inputs_from_table
        return LazyRows(table.shape, lambda chunk: convert(*self._encode_table(table[chunk])))

    def _make_record_inputs(self, X: Table, model: Model) -> ModelInputs | None:
        """Make the inputs of a single plain record for exported steps, without building a frame."""
        row = self.columns.read_plain_row(X)
        if row is None or self.find_unstorable_reason(model):
            return None
        no_features = np.zeros((1, 1), np.float32)
        features = no_features if self.encoding is None else self._encode_single_record(X)
        if features is None:
            return None
        return model.inputs_from_table(X, features)._replace(is_missing=row != row)

    def _encode_single_record(self, X: Table) -> np.ndarray | None:
        """Encode a single dict or series without building a frame. Return None for other input."""
        if self.preprocessor and (row := self.columns.read_plain_row(X)) is not None:
            return self._encode_table(self.preprocessor.transform(row)).features
        if isinstance(X, np.ndarray) or self.normalizes_labels:
            return None
        if self.encoding is None or not self.encoding.named_columns:
            return None
        record = get_single_record(X, self.encoding.names)
        return None if record is None else self.encoding.encode_record(record)

    def _apply_steps(self, X: Table, keeps_sparse: bool = False) -> Table:
        X = self.columns.normalize_labels(X) if self.normalizes_labels else X
        if self.preprocessor and not (keeps_sparse and self.transformers):
            return self.preprocessor.transform(X)
        return apply_transformers(self.transformers, X)

    def _encode_table(self, table: Table) -> EncodedRows:
        if self.encoding is None or not table.shape[0]:
            return EncodedRows(table, np.zeros((table.shape[0], self.feature_count), np.float32))
        return EncodedRows(table, self.encoding.encode(table))

    @property
    def feature_count(self) -> int:
        return (self.encoding and self.encoding.column_count) or 1


@dataclasses.dataclass(frozen=True, eq=False)
class ModelWithEncoder:
    """A callable from a user's raw rows to a model's outputs in the target's units."""

    encoder: InputEncoder
    model: Model

    def __call__(self, X: Table) -> np.ndarray:
        if self.encoder.preprocessor and isinstance(self.model, Forest | BoostedTrees):
            features = self.encoder.encode_features(X, "the model")
            return np.reshape(self.model.predict(features), (len(features), -1))
        rows = self.encoder.encode_lazily(X, self.model, "the model")
        outputs = map_rows(type(self.model).evaluate, self.model.strip_training_state(), rows)
        return np.asarray(self.model.target_scale.denormalize(outputs.values))

    def to_external(self, target_scale: TargetScale) -> ExternalModel:
        model, default = self.model, "Each member has its own pipeline steps or target transformer"
        estimator = model.estimator if isinstance(model, ExternalModel) else None
        reason = model.fallback_reason or default
        return ExternalModel(
            target_scale, estimator, self, model.n_outputs, model.is_classifier, reason
        )


def should_stay_sparse(table: Table) -> bool:
    """Whether `table` is large, sparse and finite. scikit-learn's trees reject sparse NaN."""
    is_large = scipy.sparse.issparse(table) and np.prod(table.shape) > MAX_DENSE_VALUE_COUNT
    return bool(is_large and np.isfinite(table.data).all())


def make_label_model(model: Model) -> Model:
    """Return a copy that outputs 1 for the class of the user's `predict`, so that folds vote.

    Returns `model` itself if every member's `predict` is the argmax of its probabilities.
    """
    if isinstance(model, ModelEnsemble):
        members = tuple(map(make_label_model, model.members))
        is_unchanged = all(new is old for new, old in zip(members, model.members, strict=True))
        return model if is_unchanged else dataclasses.replace(model, members=members)
    if not isinstance(model, ExternalModel):
        return model
    predict = model.predict
    if isinstance(predict, EstimatorAdapter) and predict.has_decision_rule:
        return dataclasses.replace(model, predict=predict.as_labels())
    if isinstance(predict, ModelWithEncoder):
        inner = make_label_model(predict.model)
        if inner is not predict.model:
            return dataclasses.replace(model, predict=ModelWithEncoder(predict.encoder, inner))
    return model
