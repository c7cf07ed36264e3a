"""The trainer interface, with the shared handling of pipeline steps and wrappers."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from jaxtyping import Shaped
from sklearn.frozen import FrozenEstimator

from jaxcp.data.arrays import RowMask, validate_vector
from jaxcp.data.columns import Columns
from jaxcp.data.frames import Table, restore_list_input, take_rows, to_table
from jaxcp.data.labels import UNKNOWN_INDEX, DecisionThreshold, find_label_indices
from jaxcp.data.target_scale import PiecewiseLinearTransform, TargetScale
from jaxcp.methods.base import Need
from jaxcp.models.base import Model
from jaxcp.models.external import Estimator, ExternalModel
from jaxcp.models.forest import Forest
from jaxcp.training.datasets import LabeledDataset, Targets, check_sample_weight
from jaxcp.training.trainers.verification import find_mismatch, select_test_rows
from jaxcp.training.wrappers import fit_parameters, pipelines
from jaxcp.training.wrappers.adapter import EstimatorAdapter
from jaxcp.training.wrappers.fit_parameters import ValidationSet, is_validation_parameter
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.training.wrappers.introspection import overrides_prediction
from jaxcp.training.wrappers.pipelines import OutOfBagError, PipelineComponents
from jaxcp.trees.table import ExportError

OUTPUT_CHECK_ROW_COUNT = 256

Converter = Callable[[Table], Table]


class IncompatibleModelError(ValueError):
    """The model is incompatible with the task or the data, so no fallback can help."""


class BaggedForest(NamedTuple):
    """A forest with its training rows, in training order."""

    forest: Forest
    estimator: Estimator
    dataset: LabeledDataset
    features: Table
    """A float32 array, or a large sparse matrix."""


class TrainedModel(NamedTuple):
    encoder: InputEncoder
    model: Model
    classes: Shaped[np.ndarray, " outputs"] | None = None
    """The labels of a classifier's outputs."""
    bagged: BaggedForest | None = None
    """None unless the model is a forest. For a frozen forest, the rows are not yet verified."""
    cutoff: DecisionThreshold | None = None


class TrainingOptions(NamedTuple):
    """The options that a conformal estimator passes to a trainer."""

    is_classifier: bool
    needs_features: bool
    """Whether the conformal method reads the features, even if the model does not."""
    fit_params: Mapping[str, Any]
    layout: Columns | None = None
    """The layout of all the rows passed to `fit`, if several models must share an encoding."""
    is_quantile: bool = False
    """Whether the model is in a list of quantile models, and so may have several outputs."""
    metadata: Mapping[str, np.ndarray] = MappingProxyType({})
    """The `sample_weight` and `groups` passed to `fit`, for the components that consume them."""

    def make_target_scale(
        self, y: Targets, warp: PiecewiseLinearTransform | None = None
    ) -> TargetScale:
        return TargetScale.identity() if self.is_classifier else TargetScale.from_targets(y, warp)

    def select_rows(self, is_selected: RowMask) -> "TrainingOptions":
        """Return the options for a subset of the rows, slicing each per-row parameter."""

        def select_value(value: Any) -> Any:
            is_list = isinstance(value, list) and all(map(np.isscalar, value))
            if (is_list or hasattr(value, "shape")) and np.shape(value)[:1] == is_selected.shape:
                return take_rows(to_table(value), np.flatnonzero(is_selected))
            # Callbacks are stateful, so each fit needs a copy.
            if isinstance(value, list) and not any(isinstance(item, tuple) for item in value):
                return copy.deepcopy(value)
            return value

        fit_params = {
            key: value if is_validation_parameter(key) else select_value(value)
            for key, value in self.fit_params.items()
        }
        metadata = {key: value[is_selected] for key, value in self.metadata.items()}
        return self._replace(fit_params=fit_params, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Trainer(abc.ABC):
    estimator: Estimator
    components: PipelineComponents
    options: TrainingOptions
    make_trainer: Callable[[Estimator, TrainingOptions, np.ndarray], "Trainer"]
    """Creates the trainer for another estimator, such as a member or a clone of this one."""

    capabilities: ClassVar[frozenset[Need]] = frozenset({Need.ANY_MODEL, Need.LEFT_OUT})

    def with_layout(self, layout: Columns) -> Self:
        return dataclasses.replace(self, options=self.options._replace(layout=layout))

    def check_out_of_bag(self, dataset: LabeledDataset) -> None:
        """Raise before training if the model would have no out-of-bag predictions of `dataset`."""
        hint = "Use calibration='cross' or 'split'."
        if self.components.frozen:
            hint = "Use calibration='split', and pass rows that it was not fitted on."
        raise OutOfBagError(
            f"{type(self.components.final).__name__} is not a bagged forest, so it has no "
            f"out-of-bag rows. {hint}"
        )

    def fit_steps(self, dataset: LabeledDataset, hint: str | None = None) -> Table:
        """Fit and apply the steps. If `hint` is set, reject a frozen step that needs the target."""
        table, fit_params = dataset.X, self.options.fit_params
        for step in self.components.steps:
            if step.frozen and hint:
                table = step.apply_without_target(table, dataset.y, fit_params, hint)
            else:
                table = step.apply(table, dataset.y, fit_params)
        return table

    def train(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """Fit the model, unless it is frozen, on `table`, the steps' output. Then convert it."""
        self.fit(dataset, table)
        return self.convert(dataset, table)

    def fit(self, dataset: LabeledDataset, table: Table) -> None:
        """Fit the model without calling JAX, so that this can run on any worker."""
        wrapper = self.components.target_wrapper
        if wrapper is not None and not hasattr(wrapper, "transformer_"):
            pipelines.fit_transformer(wrapper, dataset.y)
        if not self.components.frozen:
            self._fit(self._get_model_dataset(dataset), table)

    def convert(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """Convert the fitted model to arrays, or fall back if they predict differently."""
        try:
            trained = self._convert_model(dataset, table)
        except IncompatibleModelError:
            raise
        except Exception as error:
            reason = f"jaxcp's copy of this model raises {type(error).__name__} ({error})"
            try:
                trained = self._fall_back(dataset, table, reason)
            except Exception:  # The model cannot predict these rows either.
                raise error from None
        else:
            if mismatch := self._find_mismatch(trained, dataset, table):
                trained = self._fall_back(dataset, table, f"jaxcp's copy of this model {mismatch}")
        if trained.encoder.transformers and not trained.model.fallback_reason:
            rows = select_test_rows(dataset.X, trained.encoder)
            trained = trained._replace(encoder=trained.encoder.export_steps(rows))
        if trained.classes is None:
            return trained
        return trained._replace(cutoff=self.components.get_threshold(trained.classes.tolist()))

    def _convert_model(
        self, dataset: LabeledDataset, table: Table, fallback_reason: str | None = None
    ) -> TrainedModel:
        """Convert the steps, the final model and the target transformer, without verification."""
        final, model_dataset = self.components.final, self._get_model_dataset(dataset)
        try:
            if fallback_reason is not None:
                raise ExportError(fallback_reason)
            if overrides_prediction(final):
                raise ExportError(
                    f"{type(final).__name__} overrides its library's prediction, so it may return "
                    "something other than the sum or mean of its trees"
                )
            trained = self._export_model(model_dataset, table)
        except ExportError as error:
            trained = self._make_external_model(model_dataset, table, error.reason)
        wrapper = self.components.target_wrapper
        return trained if wrapper is None else _add_target_warp(trained, wrapper, dataset.y)

    def _fall_back(self, dataset: LabeledDataset, table: Table, reason: str) -> TrainedModel:
        """Return a model that calls the user's estimator for every prediction."""
        if self.components.frozen:
            return self._make_opaque_trainer()._convert_model(dataset, dataset.X, reason)
        return self._convert_model(dataset, table, reason)

    def _make_opaque_trainer(self) -> "Trainer":
        """Return a trainer that treats the frozen estimator as opaque, wrappers included."""
        outermost = self.estimator
        while type(outermost) is FrozenEstimator:
            outermost = outermost.estimator
        return dataclasses.replace(self, components=PipelineComponents((), outermost, frozen=True))

    def _find_mismatch(
        self, trained: TrainedModel, dataset: LabeledDataset, table: Table
    ) -> str | None:
        # A model that jaxcp fitted must get its rows preprocessed as in training.
        reference = self._make_opaque_trainer() if self.components.frozen else self
        if trained.model.fallback_reason and reference.components.final is self.components.final:
            return None

        def predict(rows: Table) -> np.ndarray:
            rows = reference.components.apply_steps(rows)
            return reference._make_adapter(dataset, table, rows)(rows)

        return find_mismatch(trained.encoder, trained.model, predict, dataset.X)

    def _fit(self, dataset: LabeledDataset, table: Table) -> None:
        estimator, preprocess = self.components.final, self._make_converter(dataset, table)
        arguments = self._make_fit_arguments(dataset, table)
        if dataset.weights is not None:
            keyword = fit_parameters.find_weight_parameter(estimator)
            if keyword is None:
                name = type(estimator).__name__
                raise ValueError(f"{name} takes no sample_weight. Fit without weights.")
            arguments[keyword] = dataset.weights
        rows = restore_list_input(preprocess(table) if preprocess else table)
        estimator.fit(rows, self._encode_labels(dataset.y, dataset), **arguments)

    def _make_fit_arguments(self, dataset: LabeledDataset, table: Table) -> dict[str, Any]:
        """Return the final model's fit parameters, with validation sets encoded like `dataset`."""
        arguments = self.components.get_final_parameters(self.options.fit_params)
        arguments.pop("sample_weight", None)  # `dataset` holds the weights.
        convert = functools.partial(self._convert_validation_set, dataset=dataset, table=table)
        return fit_parameters.map_validation_sets(convert, arguments)

    def _convert_validation_set(
        self, validation: ValidationSet, dataset: LabeledDataset, table: Table
    ) -> ValidationSet:
        X, y, weights = validation
        if y is None:
            if self.components.steps or self.components.target_wrapper is not None:
                raise ValueError(f"A {type(X).__name__} cannot be transformed. Pass (X, y).")
            return validation
        columns = self._get_layouts(dataset, table)[0]
        X = columns.select(X, "the model")
        y = self.components.transform_targets(validate_vector(y, X.shape[0], "y"))
        if self.options.is_classifier:  # The libraries reject a class that a fold lacks.
            classes = np.unique(dataset.y)
            class_indices = encode_leaf_targets(y, classes)
            known_rows = np.flatnonzero(class_indices != UNKNOWN_INDEX)
            if not len(known_rows):
                raise ValueError(f"None of its labels is among {classes[:10].tolist()}.")
            X = take_rows(X, known_rows)
            y = self._encode_labels(classes[class_indices[known_rows]], dataset)
            weights = None if weights is None else np.asarray(weights)[known_rows]
        preprocess = self._make_converter(dataset, table)
        X = self.components.apply_steps(columns.normalize_labels(X))
        return ValidationSet(restore_list_input(preprocess(X) if preprocess else X), y, weights)

    def _encode_labels(self, y: np.ndarray, dataset: LabeledDataset) -> np.ndarray:
        """Return `y` in the form that the library requires when it is trained on `dataset`."""
        return y

    @abc.abstractmethod
    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """Export the final model to arrays, or raise `ExportError`."""

    def _make_converter(self, dataset: LabeledDataset, table: Table) -> Converter | None:
        """Return the conversion of rows that the library requires, or None if it needs none."""
        return None

    def _make_adapter(self, dataset: LabeledDataset, table: Table, rows: Table) -> EstimatorAdapter:
        """`table` is the model's training input, and `rows` is a sample in the same format."""
        estimator, is_classifier = self.components.final, self.options.is_classifier
        preprocess = None if self.components.frozen else self._make_converter(dataset, table)
        wrapper = self.components.target_wrapper
        predict = EstimatorAdapter(estimator, preprocess, is_classifier, None, wrapper)
        if not is_classifier:
            return predict
        classes = np.asarray(getattr(estimator, "classes_", np.unique(dataset.y)))
        return predict.detect_output_type(rows, classes)

    def _make_external_model(
        self, dataset: LabeledDataset, table: Table, reason: str
    ) -> TrainedModel:
        estimator, is_classifier = self.components.final, self.options.is_classifier
        sample_rows, classes = take_rows(table, slice(OUTPUT_CHECK_ROW_COUNT)), None
        predict = self._make_adapter(dataset, table, sample_rows)
        output_count = int(np.prod(np.shape(predict(sample_rows))[1:]))
        if output_count > 1 and not (is_classifier or self.options.is_quantile):
            raise IncompatibleModelError(
                f"{type(estimator).__name__} must give one finite prediction for each row, but "
                f"gives {output_count}. Pass a column of y for each output, or fit it on a single "
                "target. If the outputs are quantiles, pass [model]."
            )
        if is_classifier:
            model_classes = getattr(estimator, "classes_", predict.labels)
            classes = self._infer_classes(dataset, output_count, model_classes)
        scale = self.options.make_target_scale(dataset.y)
        columns, encoding = self._get_layouts(dataset, table)
        features = encoding.make_method_encoding() if self.options.needs_features else None
        steps = self.components.transformers
        encoder = InputEncoder(columns, steps, features, normalizes_labels=True)
        model = ExternalModel(scale, estimator, predict, output_count, is_classifier, reason)
        return TrainedModel(encoder, model, classes)

    def _infer_classes(
        self, dataset: LabeledDataset, output_count: int, model_classes: Table | None
    ) -> np.ndarray:
        """Return the label of each output. `model_classes` are those that the model records."""
        if model_classes is not None:
            if np.ndim(model_classes[0]):
                raise IncompatibleModelError(
                    "The model predicts several labels at once. Fit one model for each label."
                )
            return np.asarray(model_classes)
        labels = np.unique(dataset.y)
        if len(labels) == output_count:
            return labels
        if labels.dtype.kind in "biuf" and np.isin(labels, np.arange(output_count)).all():
            return np.arange(output_count)
        raise IncompatibleModelError(
            f"The model returns {output_count} probabilities and names no classes, but y has the "
            f"labels {labels[:10].tolist()}. Pass each row's class as a zero-based index."
        )

    def _get_layouts(self, dataset: LabeledDataset, table: Table) -> tuple[Columns, Columns]:
        """Return the column layouts before and after the steps."""
        columns = self.options.layout or Columns.from_table(dataset.X)
        return columns, Columns.from_table(table) if self.components.steps else columns

    def _get_model_dataset(self, dataset: LabeledDataset) -> LabeledDataset:
        """Return `dataset` with the targets and the weights that the final model receives."""
        weights = self.components.get_final_parameters(self.options.fit_params).get("sample_weight")
        if weights is not None:
            weights = check_sample_weight(weights, len(dataset))
        elif not fit_parameters.declines_sample_weight(self.components.final):
            weights = dataset.weights
        y = self.components.transform_targets(dataset.y)
        return dataclasses.replace(dataset, y=y, weights=weights)


def encode_leaf_targets(y: Targets, classes: np.ndarray | None) -> Targets:
    """Return a regressor's targets, or each label's index in `classes`, with -1 if it is absent."""
    if classes is None:
        return y
    labels, codes = np.unique(y, return_inverse=True)
    return find_label_indices(labels.tolist(), tuple(classes.tolist()))[codes]


def _add_target_warp(trained: TrainedModel, wrapper: Estimator, y: Targets) -> TrainedModel:
    """Add the wrapper's transformation to the model's target scale."""
    warp = pipelines.make_warp(wrapper, y)
    if warp is None:
        raise IncompatibleModelError(
            "The target transformer is not increasing over y, whose values may all be equal. "
            "Pass more rows, or the regressor without its TransformedTargetRegressor."
        )
    scale = dataclasses.replace(trained.model.target_scale, transform=warp)
    model = dataclasses.replace(trained.model, target_scale=scale)
    bagged = trained.bagged and trained.bagged._replace(
        forest=cast(Forest, model), dataset=dataclasses.replace(trained.bagged.dataset, y=y)
    )
    return trained._replace(model=model, bagged=bagged)
