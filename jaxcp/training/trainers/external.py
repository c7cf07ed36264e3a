"""Trainers for models whose trees jaxcp cannot read: stored predictions and opaque estimators."""

from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from jaxcp.data.columns import Columns
from jaxcp.data.frames import Table
from jaxcp.models.ensembles import QuantileEnsemble
from jaxcp.models.external import STORED_CASTING, StoredPredictionModel
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.trainers.base import TrainedModel, Trainer
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.training.wrappers.pipelines import PipelineComponents
from jaxcp.trees.table import ExportError


class StoredTrainer(Trainer):
    def convert(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """There is no `predict` to verify or to fall back on."""
        return self._convert_model(dataset, table)

    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        stored, layout = self.components.final, Columns.from_table(table)
        if layout.column_count is None or self.components.steps:
            raise ValueError("Stored predictions are columns of X. Pass a table, and no pipeline.")
        names = layout.names or range(layout.column_count)
        indices = stored.find_column_indices(names)
        if non_numeric := set(layout.non_numeric_names) & {names[index] for index in indices}:
            raise ValueError(
                f"The columns {list(non_numeric)} are not numbers. Name the predictions."
            )
        columns = Columns(layout.column_count, layout.named_columns, STORED_CASTING)
        encoder = InputEncoder(columns, (), columns, normalizes_labels=False)
        scale, is_classifier = self.options.make_target_scale(dataset.y), self.options.is_classifier
        model = StoredPredictionModel(scale, indices, layout.column_count, is_classifier)
        if is_classifier:
            classes = self._infer_classes(dataset, model.n_outputs, stored.classes)
            if len(classes) != model.n_outputs:
                raise ValueError(f"There are {len(indices)} columns for {len(classes)} classes.")
            return TrainedModel(encoder, model, classes)
        if len(indices) == 1:
            return TrainedModel(encoder, model)
        if stored.columns is None:
            raise ValueError(
                f"X has {len(indices)} columns. Name the one with the predictions, or list those "
                "with the quantiles, as StoredPredictions(columns)."
            )
        return TrainedModel(encoder, QuantileEnsemble.from_members([model], scale))


class ExternalTrainer(Trainer):
    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        estimator = self.components.final
        if not hasattr(estimator, "predict") and not hasattr(estimator, "predict_proba"):
            raise TypeError(f"{type(estimator).__name__} has no predict method. Pass an estimator.")
        if self.components.frozen and hasattr(estimator, "__sklearn_tags__"):
            check_is_fitted(estimator)
        raise ExportError(f"{type(estimator).__name__} is not made of trees that jaxcp can read")

    def convert(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """Unwrap a wrapper that has now fitted itself, such as a search."""
        final, frozen = self.components.final, self.components.frozen
        if frozen or PipelineComponents.from_estimator(final, frozen=True).final is final:
            return super().convert(dataset, table)
        options = self.options._replace(fit_params={})
        inner_trainer = self.make_trainer(FrozenEstimator(self.estimator), options, dataset.y)
        table = inner_trainer.components.apply_steps(dataset.X)
        return inner_trainer.convert(dataset, table)._replace(bagged=None)
