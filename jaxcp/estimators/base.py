"""The base class of the regressor and the classifier: fitting, recalibration and saving."""

import abc
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import scipy.sparse
from jaxtyping import Float, Float32, Int, PyTree
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from jaxcp.conformal.joint import ScoredTarget
from jaxcp.conformal.partition import Bins
from jaxcp.data.arrays import RowIndices, RowTargets, Vector, to_features
from jaxcp.data.columns import deduplicate_unseen_labels
from jaxcp.data.frames import Table
from jaxcp.data.groups import sample_per_group
from jaxcp.data.labels import read_category_column
from jaxcp.data.row_hashes import TrainingRowHashes
from jaxcp.decisions.prediction_batch import PredictionBatch
from jaxcp.estimators.multioutput import MultipleTargets, fit_targets, get_targets
from jaxcp.estimators.training_overlap import includes_training_rows
from jaxcp.forest.standard_errors import PriorSettings, SamplingVariance, make_sampling_variance
from jaxcp.methods.base import Method
from jaxcp.models.base import Model
from jaxcp.models.external import Estimator
from jaxcp.models.forest import Forest
from jaxcp.predictors.base import CalibratedPredictor, PredictionOp
from jaxcp.runtime.batching.batches import LazyRows
from jaxcp.runtime.devices import check_not_forked
from jaxcp.runtime.threads import limit_threads
from jaxcp.storage.model_file import write_model
from jaxcp.storage.schema.estimators import SavedEstimator
from jaxcp.training.datasets import LabeledDataset, RowMetadata
from jaxcp.training.folds import select_holdout
from jaxcp.training.holdouts import CalibrationSplit, HeldOutPredictions
from jaxcp.training.leakage_checks import TRAINING_ROWS_ERROR, warn_if_fitted
from jaxcp.training.masking import HeldOutModel
from jaxcp.training.planning import (
    Calibration,
    CalibrationResult,
    FitPlan,
    RandomState,
    check_training_table,
    clone_with_defaults,
    draw_seed,
    select_trainer,
    train_and_split,
)
from jaxcp.training.trainers.base import TrainingOptions
from jaxcp.training.wrappers.cloning import clone_estimator, contains_catboost
from jaxcp.training.wrappers.input_encoder import MAX_DENSE_VALUE_COUNT, InputEncoder
from jaxcp.training.wrappers.pipelines import PipelineComponents, unwrap_frozen
from jaxcp.trees.readers.forest_reader import is_forest

PRIVATE_FITTED_ATTRIBUTES = "_loaded", "_targets"
MAX_REFERENCE_ROW_COUNT = 1024  # as many as the prior of the standard errors uses

# Each estimator's forest and variances. They are stored here so that predict does not modify it.
_variances: MutableMapping[Estimator, tuple[Forest, dict]] = weakref.WeakKeyDictionary()

PredictorType = TypeVar("PredictorType", bound=CalibratedPredictor)


class ConformalEstimator(BaseEstimator, Generic[PredictorType], metaclass=abc.ABCMeta):
    """Private methods handle one target. Public methods reach them through `get_targets`."""

    estimator: Estimator
    method: Any
    calibration: Calibration
    bins: int | Bins | None
    categories: Hashable | None
    n_jobs: int | None
    random_state: RandomState

    input_encoder_: InputEncoder
    seen_rows_: TrainingRowHashes
    reference_rows_: Float32[np.ndarray, "reference features"] | None
    prior_settings_: PriorSettings
    estimator_: Estimator
    _loaded: SavedEstimator
    _targets: MultipleTargets
    _saved_type: ClassVar[type[SavedEstimator]]
    _method_type: ClassVar[type]
    _methods_by_name: ClassVar[Mapping[str, Callable]]
    _supports_multiple_targets: ClassVar[bool] = False

    def fit(
        self,
        X: Table,
        y: Vector,
        sample_weight: Vector | None = None,
        *,
        groups: Vector | None = None,
        categories: Vector | None = None,
        **fit_params: Any,
    ) -> Self:
        """Train the model, unless it is frozen, and calibrate it.

        Args:
            X: an array, a sparse matrix, a pandas or polars frame, a list of dicts, or a dict of
                columns.
            y: the target of each row. A regressor also accepts one column per target.
            sample_weight: training weights. Calibration gives every row equal weight.
            groups: a label shared by dependent rows, such as repeated measurements. No fit or
                neighbour search splits a group, and a group counts as one observation.
            categories: a label for each row. Coverage then holds within each label, and every
                calibrated prediction needs the new rows' labels as `categories=`, unless the
                constructor's `categories` names their column.
            **fit_params: passed to the model's `fit`, or as `step__name` to a pipeline step.
                Per-row parameters are sliced to the rows of each fit. Validation sets, such as
                `eval_set`, have the form of `X` and `y`. Offsets, such as `base_margin`, are
                rejected.

        Returns:
            This estimator. If `fit` raises, the previous fit is unchanged.
        """
        fit_targets(self, X, y, RowMetadata(sample_weight, groups, categories), fit_params)
        return self

    def recalibrate(
        self,
        X: Table,
        y: Vector,
        *,
        sample_weight: Vector | None = None,
        groups: Vector | None = None,
        categories: Vector | None = None,
    ) -> Self:
        """Keep the model and the method, and replace the calibration scores with those of `X`.

        If a regressor's errors show a significant bias, its predictions are shifted to remove it.

        Args:
            X: rows that neither the model nor the method was fitted on. Others are rejected.
            y: their targets.
            categories: their labels, for coverage within each label.
            groups: as for `fit`.
            sample_weight: calibration weights, such as ones that decay with age. A new row gets
                the largest weight.

        Returns:
            This estimator, now calibrated for rows that are exchangeable with `X`.
        """
        check_is_fitted(self)
        get_targets(self).recalibrate(self, X, y, RowMetadata(sample_weight, groups, categories))
        return self

    def reweight(self, X: Table, *, weights: object = None) -> Self:
        """Calibrate for covariate shift: the features change, but not the target given them.

        Args:
            X: unlabelled rows from the distribution that will be predicted.
            weights: a NumPy function from encoded features to each row's density ratio, new over
                old, up to a constant factor. None estimates it.

        Returns:
            A copy, whose `effective_rows_` is the effective sample size of its calibration.
        """
        return get_targets(self).reweight(self, X, weights)

    @property
    def effective_rows_(self) -> float:
        predictors = (estimator.predictor_ for estimator in get_targets(self).estimators)
        return min(predictor.calibrator.get_effective_sample_size() for predictor in predictors)

    def predict_standard_error(
        self, X: Table, *, method: str = "infinitesimal"
    ) -> Float[np.ndarray, "rows *classes"]:
        """Estimate the standard deviation of the forest's prediction over training sets.

        This is not the spread of a new observation.

        Args:
            X: the rows to predict. A classifier returns an error for each class probability.
            method: as for `jaxcp.standard_error`.
        """
        features = self.encode(X)
        with limit_threads(self.n_jobs):
            errors = _get_sampling_variance(self, method).standard_error(features)
            return self._align_class_columns(errors)

    def encode(self, X: Table) -> Float32[np.ndarray, "rows features"]:
        """Return the float32 features of `X` for `forest_` and `predictor_`, after any steps."""
        check_is_fitted(self)
        return get_targets(self).encode_features(X)

    def save(self, path: str | os.PathLike, *, include_calibration_rows: bool = False) -> None:
        """Write one file of arrays and JSON, without pickle, that `jaxcp.load` reads.

        Args:
            path: the file to write or replace.
            include_calibration_rows: also store the rows that `reweight` needs. By default, the
                file holds only the rows that prediction reads.
        """
        check_is_fitted(self)
        write_model(path, get_targets(self).to_saved(), include_calibration_rows)

    @functools.cached_property
    def model_(self) -> Model:
        return get_targets(self).load_model()

    # Not decorated: with several targets the value is a `JointPredictor`, which a run-time check of
    # the return annotation would reject.
    predictor_: "functools.cached_property[PredictorType]" = functools.cached_property(
        lambda self: get_targets(self).load_predictor()
    )

    @property
    def forest_(self) -> Forest | None:
        return self.model_ if isinstance(self.model_, Forest) else None

    @property
    def array_path_(self) -> bool:
        return self.array_obstacle_ is None

    @property
    def array_obstacle_(self) -> str | None:
        models: list[Model] = [estimator.model_ for estimator in get_targets(self).estimators]
        return next((model.fallback_reason for model in models if model.fallback_reason), None)

    @property
    def drawn_units_(self) -> Int[np.ndarray, " groups"] | None:
        units = self.forest_ and self.forest_.bootstrap_groups
        return None if units is None else np.asarray(units)

    def set_params(self, **params: object) -> Self:
        """As in scikit-learn; `estimator__` configures a default forest, `method__` the method."""
        method_params = {
            key.removeprefix("method__"): params.pop(key)
            for key in list(params)
            if key.startswith("method__")
        }
        if params.get("estimator", self.estimator) is None and any("__" in key for key in params):
            params["estimator"] = self._make_default_forest()
        super().set_params(**params)
        if method_params:
            self.method = _replace_settings(self._resolve_method(), method_params)
        return self

    def __sklearn_clone__(self) -> Self:
        return clone_estimator(self) if contains_catboost(self) else super().__sklearn_clone__()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._supports_multiple_targets
        if self.estimator is None or is_forest(self.estimator):
            tags.input_tags.allow_nan = tags.input_tags.sparse = True
        elif hasattr(unwrap_frozen(self.estimator), "__sklearn_tags__"):
            inner = get_tags(self.estimator).input_tags
            tags.input_tags.allow_nan, tags.input_tags.sparse = inner.allow_nan, inner.sparse
        return tags

    @abc.abstractmethod
    def _make_default_forest(self) -> Estimator: ...

    @abc.abstractmethod
    def _check_targets(self, y: Vector, row_count: int, classes: np.ndarray | None) -> RowTargets:
        """`classes` are the labels of an already fitted classifier."""

    @abc.abstractmethod
    def _check_plan(self, plan: FitPlan, y: RowTargets) -> None:
        """Raise ValueError for incompatible settings."""

    @abc.abstractmethod
    def _calibrate(self, plan: FitPlan, split: CalibrationSplit) -> CalibrationResult: ...

    @abc.abstractmethod
    def _calibrate_held_out(self, held_out: HeldOutModel) -> CalibrationResult:
        """Recalibrate `predictor_` on new rows, without modifying this estimator."""

    def _compute_strata(self, y: RowTargets) -> RowIndices:
        """Return each row's class index, or zeros for a regressor."""
        return np.unique(y if is_classifier(self) else np.zeros(len(y)), return_inverse=True)[1]

    def _get_model_classes(self) -> np.ndarray | None:
        """Return the labels of the model's outputs, or None for a regressor."""
        return None

    def _align_class_columns(self, values: np.ndarray) -> np.ndarray:
        """Reorder the columns of `values` from the model's outputs to `classes_`."""
        return values

    def _fit(
        self, X: Table, y: Vector, metadata: RowMetadata, fit_params: Mapping[str, Any]
    ) -> ScoredTarget | None:
        check_not_forked()
        seed = draw_seed(self.random_state)
        estimator = self._make_default_forest() if self.estimator is None else self.estimator
        estimator = clone_with_defaults(estimator, seed, self.n_jobs)
        components = PipelineComponents.from_estimator(estimator)
        holdout = select_holdout(self.calibration, components.frozen)
        method = self._resolve_method()
        needs_features = isinstance(method, Method) and method.learns
        categories = self._resolve_categories(X, metadata.categories, names=())
        weights = metadata.sample_weight
        if weights is None:  # A pipeline's `fit` takes it as step__sample_weight.
            weights = components.get_final_parameters(fit_params).get("sample_weight")
        metadata = metadata._replace(categories=categories, sample_weight=weights)
        X = check_training_table(X, estimator, type(self).__name__)
        classes = getattr(components.final, "classes_", None) if components.frozen else None
        _check_not_structured(y)
        y = self._check_targets(y, X.shape[0], None if classes is None else np.asarray(classes))
        routed = metadata.to_fit_arguments(len(y))
        options = TrainingOptions(is_classifier(self), needs_features, fit_params, metadata=routed)
        plan = FitPlan(select_trainer(estimator, options, y), holdout, self._resolve_bins(), seed)
        self._check_plan(plan, y)
        dataset = LabeledDataset.from_arrays(X, y, metadata, self._compute_strata(y))
        with limit_threads(self.n_jobs):
            warn_if_fitted(self.estimator, X, y)
            plan, split = train_and_split(plan, dataset, self.calibration, self._check_plan)
            predictor: CalibratedPredictor
            predictor, attributes, scored = self._calibrate(plan, split)
            model = split.trained.model
            attributes |= {"predictor_": predictor.prepare_for_inference(model), "model_": model}

        if split.fold_estimators:
            attributes["estimators_"] = list(split.fold_estimators)
        else:
            attributes["estimator_"] = estimator
        attributes |= _make_training_attributes(split, seed)
        self._set_fitted_state(split.trained.encoder, attributes)
        return scored

    def _recalibrate(self, X: Table, y: Vector, metadata: RowMetadata) -> ScoredTarget | None:
        if self._resolve_bins() != self.predictor_.scoring.binning.bins:
            raise ValueError("bins has changed, but only fit sets the bin edges. Call fit again.")
        metadata = metadata._replace(categories=self._resolve_categories(X, metadata.categories))
        X = self.input_encoder_.columns.select(X, type(self).__name__)
        if not X.shape[0]:
            raise ValueError("X is empty. Pass held-out rows to calibrate on.")
        _check_not_structured(y)
        y = self._check_targets(y, X.shape[0], getattr(self, "classes_", None))
        dataset = LabeledDataset.from_arrays(X, y, metadata, self._compute_strata(y))
        with limit_threads(self.n_jobs):
            model, rows = self.model_, self.input_encoder_.encode_dataset(X)
            if includes_training_rows(self, dataset, rows):
                raise ValueError(TRAINING_ROWS_ERROR)
            inputs = self.input_encoder_.make_inputs(rows, model)
            predictions = HeldOutPredictions.from_model(model, dataset, inputs)
            held_out = HeldOutModel(self.input_encoder_, model, predictions)
            self.predictor_, _, scored = self._calibrate_held_out(held_out)
        return scored

    def _encode_rows(self, X: Table) -> LazyRows:
        rows = self.input_encoder_.encode_lazily(X, self.model_, type(self).__name__)
        return LazyRows(rows.shape, deduplicate_unseen_labels(rows.load))

    def _make_batch(self, X: Table, categories: Vector | None) -> PredictionBatch:
        partition, rows = self.predictor_.partition, self._encode_rows(X)
        codes = partition.encode(self._resolve_categories(X, categories), rows.shape[0])
        return PredictionBatch(rows, codes, self.n_jobs)

    def _run_op(self, op: PredictionOp, X: Table) -> PyTree:
        """Run an op that does not depend on the rows' categories."""
        return PredictionBatch(self._encode_rows(X), None, self.n_jobs).run_op(op)

    def _resolve_method(self) -> Any:
        if isinstance(self.method, self._method_type):
            return self.method
        if isinstance(self.method, str) and self.method in self._methods_by_name:
            return self._methods_by_name[self.method]()
        names, type_name = list(self._methods_by_name), self._method_type.__name__
        raise ValueError(f"method is {self.method!r}. Pass one of {names} or a {type_name}.")

    def _resolve_categories(
        self, X: Table, categories: Vector | None, names: Sequence[Hashable] | None = None
    ) -> Vector | None:
        """Return the `categories` argument, or else the column that the constructor names."""
        if self.categories is None:
            return categories
        if not isinstance(self.categories, str | int | np.integer):
            raise TypeError(
                f"The constructor's categories is a {type(self.categories).__name__}. Pass the "
                "name of one column there, or pass each row's label to fit as categories=."
            )
        if categories is not None:
            return categories
        names = self.input_encoder_.columns.names if names is None else names
        return read_category_column(X, self.categories, names)

    def _resolve_bins(self) -> Bins:
        if isinstance(self.bins, Bins):
            return self.bins
        return Bins(1 if self.bins is None else self.bins)

    def _set_fitted_state(self, input_encoder: InputEncoder, attributes: dict[str, object]) -> None:
        """Replace every fitted attribute."""
        for name in list(vars(self)):
            if name.endswith("_") or name in PRIVATE_FITTED_ATTRIBUTES:
                delattr(self, name)
        self.__dict__.update(attributes)
        self.input_encoder_, columns = input_encoder, input_encoder.columns
        if columns.column_count is not None:
            self.n_features_in_ = columns.column_count
        if columns.named_columns and all(isinstance(name, str) for name in columns.names):
            self.feature_names_in_ = np.array(columns.names, object)


def _get_sampling_variance(estimator: Estimator, method: str) -> SamplingVariance:
    """Return the sampling variance of `estimator.forest_`, computed once per fit and `method`."""
    forest = estimator.forest_
    if forest is None:
        raise ValueError(
            "Standard errors require a bagged forest, and this model is not one. Use a "
            "RandomForest, ExtraTrees or Bagging-of-trees estimator, without folds."
        )
    if estimator not in _variances or _variances[estimator][0] is not forest:
        _variances[estimator] = forest, {}
    _, by_method = _variances[estimator]
    if method not in by_method:
        reference, settings = estimator.reference_rows_, estimator.prior_settings_
        by_method[method] = make_sampling_variance(forest, method, reference, settings)
    return by_method[method]


def _replace_settings(method: Any, settings: dict[str, object]) -> object:
    known = sorted(getattr(method, "__dataclass_fields__", {}).keys() & vars(method).keys())
    if unknown := settings.keys() - set(known):
        raise ValueError(
            f"{type(method).__name__} has no setting {min(unknown)!r}. Pass any of {known}."
        )
    return dataclasses.replace(method, **settings)


def _check_not_structured(y: Vector) -> None:
    if fields := getattr(getattr(y, "dtype", None), "names", None):
        raise ValueError(
            f"y is a structured array with the fields {list(fields)}, like a survival target. "
            "jaxcp does not handle censoring. Pass one number or one label for each row."
        )


def _make_training_attributes(split: CalibrationSplit, seed: int) -> dict[str, object]:
    bagged, reference_rows = split.trained.bagged, None
    if bagged is not None:
        # The prior of the standard errors compares neighbouring rows, which must not share a group.
        row_count = MAX_REFERENCE_ROW_COUNT
        if scipy.sparse.issparse(bagged.features):
            dense_row_count = MAX_DENSE_VALUE_COUNT // bagged.features.shape[1]
            row_count = int(np.clip(dense_row_count, 32, row_count))
        indices = sample_per_group(bagged.dataset.groups, 1, seed)[:row_count]
        reference_rows = to_features(bagged.features[np.sort(indices)])
    hashes = split.training_hashes
    hashes = np.unique(hashes) if split.scored.dataset.groups_are_duplicates else hashes
    seen_rows = TrainingRowHashes.from_hashes(hashes)
    cutoff = {} if split.trained.cutoff is None else {"cutoff_": split.trained.cutoff}
    prior = {"reference_rows_": reference_rows, "prior_settings_": PriorSettings()}
    return {"seen_rows_": seen_rows, **prior, **cutoff}
