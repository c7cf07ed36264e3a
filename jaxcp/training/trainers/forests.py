"""Trains and exports bagged forests."""

import dataclasses
import inspect
from collections.abc import Callable

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from jaxcp.data.columns import Columns
from jaxcp.data.frames import Table, convert_to_pandas, is_frame
from jaxcp.forest.fitting import fit_forest, has_out_of_bag_rows
from jaxcp.methods.base import Need
from jaxcp.models.bootstrap_counts import uses_samplers
from jaxcp.models.external import Estimator
from jaxcp.models.forest import Forest
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.trainers.base import BaggedForest, IncompatibleModelError, TrainedModel, Trainer
from jaxcp.training.wrappers.input_encoder import InputEncoder, should_stay_sparse
from jaxcp.training.wrappers.pipelines import OutOfBagError
from jaxcp.trees.packing import check_size_limits


class ForestTrainer(Trainer):
    capabilities = frozenset(Need)

    def check_out_of_bag(self, dataset: LabeledDataset) -> None:
        estimator, frozen = self.components.final, self.components.frozen
        name = type(estimator).__name__
        hint = "Use calibration=" + ("'split' with held-out rows." if frozen else "'cross'.")
        if self.components.resampled or (
            uses_samplers(estimator) and (dataset.is_grouped or not has_out_of_bag_rows(estimator))
        ):
            raise OutOfBagError(
                f"A sampler selects this {name}'s rows, so none is out of bag. {hint}"
            )
        if not has_out_of_bag_rows(estimator):
            raise OutOfBagError(
                f"{name} has bootstrap=False, so every tree sees every row. "
                "Set bootstrap=True, or use calibration='split'."
            )
        if self.components.learns_from_targets:
            raise OutOfBagError(f"The target transformer is fitted on every row's target. {hint}")
        if frozen and dataset.is_grouped and not dataset.groups_are_duplicates:
            raise OutOfBagError(
                f"This {name} is frozen, so a row's group may be in the trees that left the row "
                "out. Pass an unfitted forest, which jaxcp bootstraps by group, or use "
                "calibration='split' with whole held-out groups."
            )

    def _fit(self, dataset: LabeledDataset, table: Table) -> None:
        if names := list(self._make_fit_arguments(dataset, table)):
            raise TypeError(f"A forest's fit takes no argument {names[0]!r}. Remove it.")
        features = _encode_features(self._get_layouts(dataset, table)[1], table)
        _resolve_categorical_features(self.components.final, table)
        fit_forest(self.components.final, features, dataset.y, dataset.weights, dataset.groups)

    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        estimator = self.components.final
        columns, encoding = self._get_layouts(dataset, table)
        features = _encode_features(encoding, table)
        if self.components.frozen:
            _check_frozen_forest(estimator, encoding)
        forest = Forest.from_sklearn(estimator)
        if uses_samplers(estimator) and forest.in_bag is not None:
            unsampled_row_count = max(0, len(dataset) - forest.in_bag.shape[1])
            in_bag = np.pad(forest.in_bag, ((0, 0), (0, unsampled_row_count)))
            forest = dataclasses.replace(forest, in_bag=in_bag)
        steps = self.components.transformers
        encoder = InputEncoder(columns, steps, encoding, normalizes_labels=bool(steps))
        classes = getattr(estimator, "classes_", None)
        bagged = BaggedForest(forest, estimator, dataset, features)
        return TrainedModel(encoder, forest, classes, bagged)

    def _make_converter(self, dataset: LabeledDataset, table: Table) -> Callable:
        return self._get_layouts(dataset, table)[1].encode


def _encode_features(encoding: Columns, table: Table) -> Table:
    if encoding.column_count is None:
        raise ValueError(f"X has shape {table.shape}. Reshape your data to (rows, features).")
    check_size_limits(encoding.column_count)
    return table.astype(np.float32) if should_stay_sparse(table) else encoding.encode(table)


def _resolve_categorical_features(forest: Estimator, table: Table) -> None:
    """Convert `categorical_features` by name or dtype (scikit-learn 1.10) to indices or a mask."""
    declared = getattr(forest, "categorical_features", None)
    if declared is None or not is_frame(table):
        return
    frame = convert_to_pandas(table)
    if isinstance(declared, str):
        parameter = inspect.signature(type(forest)).parameters.get("categorical_features")
        # Where "from_dtype" is the default, ordinal codes keep the forest on the array path.
        if parameter is None or declared != parameter.default:
            mask = [dtype == "category" for dtype in frame.dtypes]
            forest.categorical_features = mask if any(mask) else None
    elif all(isinstance(name, str) for name in declared):
        forest.categorical_features = [frame.columns.get_loc(name) for name in declared]


def _check_frozen_forest(estimator: Estimator, encoding: Columns) -> None:
    check_is_fitted(estimator)
    if encoding.non_numeric_names or encoding.column_count != estimator.n_features_in_:
        raise ValueError(
            f"The frozen forest takes {estimator.n_features_in_} numeric features, but X has "
            f"{encoding.column_count} columns, {len(encoding.non_numeric_names)} of them not "
            "numeric. Pass the columns it was fitted on, or freeze the whole pipeline."
        )
    if getattr(estimator, "n_outputs_", 1) > 1 and not is_classifier(estimator):
        raise IncompatibleModelError(
            "The forest predicts several targets. Pass a column of y for each."
        )
