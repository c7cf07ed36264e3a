"""Trains and exports boosted trees, converting text and NaN that only a forest would accept."""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np
import scipy.sparse
from jaxtyping import Bool

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.columns import Column, Columns
from jaxcp.data.frames import Frame, Series, Table, convert_to_pandas, is_frame
from jaxcp.models.boosted import BoostedTrees
from jaxcp.models.ensembles import QuantileEnsemble
from jaxcp.models.external import Estimator
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.trainers.base import Converter, IncompatibleModelError, TrainedModel, Trainer
from jaxcp.training.wrappers.input_encoder import InputEncoder
from jaxcp.trees.readers import (
    catboost_reader,
    gradient_boosting_reader,
    lightgbm_reader,
    xgboost_reader,
)
from jaxcp.trees.readers.registry import find_reader
from jaxcp.trees.table import ExportError

MAX_BINNED_CATEGORY_COUNT = 255  # HistGradientBoosting rejects more.
MISSING_LABEL = "<missing>"  # CatBoost rejects NaN in cat_features.
INVALID_NAME_PATTERNS = {lightgbm_reader: r'[][{}":,]|[^\S ]|^$', xgboost_reader: r"[][<]"}
FILL_VALUE = -(2.0**100)  # below every real value, and exact in float32
# The parameters whose values may name columns.
COLUMN_PARAMETERS = re.compile(r"cat_|categorical|feature|monoton|interaction")


@dataclasses.dataclass(frozen=True, eq=False)
class BoosterEncoder:
    """Encodes a frame with the training dtypes, so that later rows are converted identically."""

    columns: tuple[Column, ...]
    """The encodings that produce the values which the trees compare."""
    dtypes: Mapping[Hashable, Any]
    """The dtypes of the library's categorical columns, whose codes are those values."""
    raw_names: frozenset[Hashable]
    """The columns of text or embeddings that CatBoost processes itself."""
    new_names: Mapping[Hashable, str]
    """Replacements for the column names that the library rejects."""

    @classmethod
    def from_frame(
        cls, frame: Frame, encoding: Columns, library: ModuleType, settings: Mapping[str, Any]
    ) -> Self:
        """`library` is the module that reads the model, and `settings` are its parameters."""
        frame, columns, dtypes = convert_to_pandas(frame), list(encoding.named_columns), {}
        new_names = _rename_invalid(encoding.names, INVALID_NAME_PATTERNS.get(library))

        def find_declared(parameter: str) -> frozenset[Hashable]:
            declared = settings.get(parameter)
            keys = set(() if declared is None or library is not catboost_reader else declared)
            return frozenset(
                name
                for index, name in enumerate(encoding.names)
                if keys & {index, new_names.get(name, str(name))}
                or (isinstance(name, str) and name in keys)
            )

        hashed_names = find_declared("cat_features")
        splits_categories = library is lightgbm_reader or settings.get("enable_categorical")
        # HistGradientBoosting gets encoded values as categories, so all folds share the codes.
        is_declared = settings.get("categorical_features") is not None
        bins_categories = library is gradient_boosting_reader and is_declared
        for index, (name, values) in enumerate(frame.items()):
            is_category = values.dtype == "category" and columns[index].kind in ("number", "text")
            if name in hashed_names or (is_category and splits_categories):
                dtypes[name] = dtype = _make_dtype(values, has_missing_label=name in hashed_names)
                levels = tuple(map(str, dtype.categories))
                columns[index] = Column(name, "text", levels, is_ordered=True)
                if library is xgboost_reader and not "".join(levels).isascii():
                    # XGBoost 3.2 truncates such labels, and may then confuse them.
                    dtypes[name] = type(dtype)(range(len(levels)), dtype.ordered)
            elif is_category and bins_categories and values.nunique() <= MAX_BINNED_CATEGORY_COUNT:
                dtypes[name] = "category"
        raw_names = find_declared("text_features") | find_declared("embedding_features")
        return cls(tuple(columns), dtypes, raw_names, new_names)

    def __call__(self, table: Frame) -> Frame:
        import pandas as pd

        frame = table if isinstance(table, np.ndarray) else convert_to_pandas(table)
        frame = pd.DataFrame(frame)
        converted = {
            self.new_names.get(column.name, column.name): self._convert(column, values)
            for column, (_, values) in zip(self.columns, frame.items(), strict=True)
        }
        return pd.DataFrame(converted, copy=False)

    def rename_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `parameters` that may name columns, with `new_names` applied."""

        def rename(value: Any) -> Any:
            if isinstance(value, dict):
                return {rename(key): item for key, item in value.items()}
            if isinstance(value, list | tuple | set):
                return type(value)(map(rename, value))
            return self.new_names.get(value, value) if isinstance(value, str) else value

        names = filter(COLUMN_PARAMETERS.search, parameters if self.new_names else ())
        return {name: rename(parameters[name]) for name in names if parameters[name] is not None}

    def _convert(self, column: Column, values: Series) -> Any:
        import pandas as pd

        dtype = self.dtypes.get(column.name)
        if isinstance(dtype, pd.CategoricalDtype):
            codes = column.find_level_indices(values, warn=True)
            if column.levels[-1:] == (MISSING_LABEL,):
                codes = codes % len(column.levels)
            return pd.Categorical.from_codes(codes, dtype=dtype)
        is_numeric = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        if column.name in self.raw_names or (is_numeric and column.kind == "number" and not dtype):
            return values.to_numpy()
        return pd.Categorical(column.encode(values)) if dtype else column.encode(values)


def _make_dtype(values: Series, has_missing_label: bool) -> Any:
    """The libraries agree only on categories that are all strings or all integers."""
    import pandas as pd

    dtype = values.astype("category").dtype
    if dtype.categories.inferred_type in ("string", "integer") and not has_missing_label:
        return dtype
    labels = dict.fromkeys([*map(str, dtype.categories), *[MISSING_LABEL] * has_missing_label])
    return pd.CategoricalDtype(list(labels), dtype.ordered)


def _rename_invalid(names: Sequence[Hashable], pattern: str | None) -> dict[Hashable, str]:
    if all(isinstance(name, int) for name in names):
        return {}
    used, new_names = set(), {}
    for index, name in enumerate(names):
        key = str(name).replace(" ", "_") if pattern else str(name)  # as LightGBM stores it
        if not isinstance(name, str) or key in used or (pattern and re.search(pattern, name)):
            new_names[name] = f"jaxcp_column_{index}"
        else:
            used.add(key)
    return new_names


@dataclasses.dataclass(frozen=True, eq=False)
class MissingValueFiller:
    """Lets GradientBoosting, which rejects NaN, train on missing values."""

    encode: Converter
    is_filled: Bool[np.ndarray, " features"]
    """The columns that had a missing value in training."""

    @classmethod
    def from_table(cls, table: Table, encode: Converter | None) -> Self | None:
        """`encode` turns a frame into numbers. Returns None if no value is missing."""
        if encode is None and not (isinstance(table, np.ndarray) and table.dtype.kind == "f"):
            return None
        encode = encode or np.asarray
        is_filled = np.isnan(np.asarray(encode(table), float)).any(axis=0)
        return cls(encode, is_filled) if is_filled.any() else None

    def __call__(self, table: Table) -> Table:
        rows = self.encode(table)
        feature_values = np.asarray(rows, float)
        filled = np.where(np.isnan(feature_values) & self.is_filled, FILL_VALUE, feature_values)
        return type(rows)(filled, columns=rows.columns) if is_frame(rows) else filled

    def route_missing_values(self, model: Estimator) -> None:
        """Make the fitted trees send NaN to the branch that `FILL_VALUE` takes."""
        for member in model.estimators_.flat:
            tree = member.tree_
            tree.missing_go_to_left[self.is_filled[tree.feature.clip(0)]] = True


class BoostedTrainer(Trainer):
    def _fit(self, dataset: LabeledDataset, table: Table) -> None:
        super()._fit(dataset, table)
        if isinstance(preprocess := self._make_converter(dataset, table), MissingValueFiller):
            preprocess.route_missing_values(self.components.final)

    def _make_fit_arguments(self, dataset: LabeledDataset, table: Table) -> dict[str, Any]:
        arguments = super()._make_fit_arguments(dataset, table)
        if encoder := self._make_encoder(dataset, table):
            estimator = self.components.final
            if renamed := encoder.rename_parameters(estimator.get_params()):
                estimator.set_params(**renamed)
            arguments |= encoder.rename_parameters(arguments)
        return arguments

    def _encode_labels(self, y: np.ndarray, dataset: LabeledDataset) -> np.ndarray:
        return np.searchsorted(np.unique(dataset.y), y) if self._needs_class_indices else y

    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        trees = self.components.final
        trees = trees if isinstance(trees, BoostedTrees) else BoostedTrees.from_model(trees)
        trees = trees.drop_variance()
        self._check_task(trees)
        columns, encoding = self._get_layouts(dataset, table)
        encoder = None if self.components.frozen else self._make_encoder(dataset, table)
        if encoder is None:
            try:
                selected = trees.signature.select(table)
            except ValueError as error:  # XGBoost would read absent columns as missing values.
                raise IncompatibleModelError(*error.args) from None
            if is_frame(table) and list(selected.columns) != list(table.columns):
                raise ExportError("The steps pass the columns to this model in a different order")
            encoding = trees.signature.make_encoding(table)
        else:
            encoding = Columns(encoding.column_count, encoder.columns, trees.signature.casting)
            if encoder.new_names:
                names = tuple(map(str, encoding.names))
                trees = dataclasses.replace(trees, signature=trees.signature._replace(names=names))
        steps = self.components.transformers
        columns = columns if steps else encoding
        input_encoder = InputEncoder(columns, steps, encoding, normalizes_labels=bool(steps))
        if trees.classes is not None:
            classes = self._infer_classes(dataset, trees.n_outputs, trees.classes)
            return TrainedModel(input_encoder, trees, classes)
        trees = trees.rescale_to_targets(dataset.y)
        if trees.gives_quantiles and trees.n_outputs > 1:
            ensemble = QuantileEnsemble.from_members([trees], trees.target_scale)
            return TrainedModel(input_encoder, ensemble)
        return TrainedModel(input_encoder, trees)

    def _make_converter(self, dataset: LabeledDataset, table: Table) -> Converter | None:
        estimator = self.components.final
        needs_dense = isinstance(estimator, gradient_boosting_reader.HISTOGRAM_BOOSTING_TYPES)
        if needs_dense and scipy.sparse.issparse(table):
            return CastingPolicy(keeps_float64=True).to_dense
        encoder = self._make_encoder(dataset, table)
        if isinstance(estimator, gradient_boosting_reader.EXACT_BOOSTING_TYPES):
            return MissingValueFiller.from_table(table, encoder) or encoder
        return encoder

    def _make_encoder(self, dataset: LabeledDataset, table: Table) -> BoosterEncoder | None:
        estimator = self.components.final
        library = find_reader(estimator)
        if library is None or not is_frame(table):
            return None
        fit_params = self.components.get_final_parameters(self.options.fit_params)
        layout, settings = self._get_layouts(dataset, table)[1], estimator.get_params() | fit_params
        return BoosterEncoder.from_frame(table, layout, library, settings)

    def _infer_classes(
        self, dataset: LabeledDataset, output_count: int, model_classes: Table | None
    ) -> np.ndarray:
        if self._needs_class_indices:
            return np.unique(dataset.y)
        classes = super()._infer_classes(dataset, output_count, model_classes)
        has_labels = hasattr(self.components.final, "classes_")
        is_indexed = not has_labels and classes.tolist() == [*range(output_count)]
        if is_indexed and not np.isin(dataset.y, classes).all():
            raise IncompatibleModelError(
                f"The model identifies its classes only by the indices 0 to {output_count - 1}, "
                f"but y has the labels {np.unique(dataset.y)[:10].tolist()}. Pass class indices."
            )
        return classes

    @property
    def _needs_class_indices(self) -> bool:
        """XGBoost accepts only consecutive labels from 0, and a fold may lack a class."""
        fits_classifier = self.options.is_classifier and not self.components.frozen
        return fits_classifier and find_reader(self.components.final) is xgboost_reader

    def _check_task(self, trees: BoostedTrees) -> None:
        if self.options.is_classifier and trees.classes is None:
            raise IncompatibleModelError(
                "The boosted model does not give one class to each row. For a numeric target, use "
                "ConformalRegressor."
            )
        if not self.options.is_classifier and trees.classes is not None:
            raise IncompatibleModelError("The estimator is a classifier. Use ConformalClassifier.")
        if trees.classes is None and trees.n_outputs > 1 and not trees.gives_quantiles:
            raise IncompatibleModelError(
                "The boosted model predicts several targets. Pass a column of y for each."
            )
