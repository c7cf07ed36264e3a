"""Cross-fitting, in which each row is predicted by the fold model that was not trained on it."""

import dataclasses
import numbers
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

from jaxcp.data.arrays import RowMask
from jaxcp.data.frames import Table, convert_to_pandas, is_frame
from jaxcp.methods.base import Need
from jaxcp.models.ensembles import FoldEnsemble
from jaxcp.runtime.threads import get_thread_count, limit_blas
from jaxcp.training import holdouts
from jaxcp.training.datasets import FoldMask, LabeledDataset, RowCodes
from jaxcp.training.holdouts import CalibrationSplit, HeldOutPredictions, Holdout
from jaxcp.training.label_encodings import drop_absent_labels, infer_columns, mask_untrained_labels
from jaxcp.training.trainers.base import TrainedModel, Trainer, encode_leaf_targets
from jaxcp.training.trainers.ensembles import unify_members
from jaxcp.training.wrappers.cloning import clone_estimator, contains_catboost
from jaxcp.trees.readers import lightgbm_reader
from jaxcp.trees.readers.forest_reader import is_forest

DEFAULT_FOLD_COUNT = 5
FROZEN_STEP_HINT = "Pass it unfitted, or use calibration='split' with rows that it has not seen."
NO_FOREST_ERROR = "needs one forest, but folds give several. Use calibration='oob' or 'split'."

Fold = tuple[RowMask, RowMask]  # the training rows and the test rows
FittedFold = tuple[Trainer, LabeledDataset, Table]  # with its training rows and the steps' output


@dataclasses.dataclass(frozen=True)
class CrossFitHoldout(Holdout):
    """Predicts with the median of the fold models, or for time-ordered folds with a full refit."""

    splitter: Any = DEFAULT_FOLD_COUNT
    """A number of folds, or any value that scikit-learn accepts as `cv`."""

    unmet_requirements: ClassVar = dict.fromkeys(
        (Need.FOREST, Need.TRAINING_ROWS, Need.OUT_OF_BAG), NO_FOREST_ERROR
    )
    scores_method_rows: ClassVar = True

    def fit_and_split(
        self, trainer: Trainer, dataset: LabeledDataset, method_fraction: float, seed: int
    ) -> CalibrationSplit:
        folds = self._make_folds(dataset, trainer.options.is_classifier, seed)
        trained_by, tested_by = map(np.column_stack, zip(*folds, strict=True))
        should_refit = _is_time_ordered(dataset.X, trained_by, tested_by)
        is_training = np.asarray(trained_by.any(axis=1) | should_refit)
        trainer = trainer.with_layout(infer_columns(dataset.X, is_training))
        fitted = _fit_in_parallel(trainer, dataset, [training for training, _ in folds])
        members = [fold_trainer.convert(rows, table) for fold_trainer, rows, table in fitted]
        if should_refit:
            members.append(trainer.train(dataset, trainer.fit_steps(dataset, FROZEN_STEP_HINT)))
        combined = _combine_fold_models(members, trainer, dataset)
        encoder = drop_absent_labels(combined.encoder, dataset.X, is_training)
        scoring = _select_members(combined._replace(encoder=encoder), slice(len(folds)))
        # A row that several folds test is scored by the first of them.
        left_out_by = tested_by & (tested_by.cumsum(axis=1) == 1)
        rows = encoder.encode_held_out(dataset.X)
        rows = mask_untrained_labels(rows, encoder.encoding, trained_by, left_out_by)
        model, is_scorable = scoring.model, np.asarray(tested_by.any(axis=1))
        inputs = encoder.make_inputs(rows, model)
        all_rows = HeldOutPredictions.from_model(model, dataset, inputs, left_out_by=left_out_by)
        scored = all_rows.take(is_scorable)
        split = CalibrationSplit(scoring, scored, scored, dataset.hashes)
        if not should_refit:
            estimators = tuple(fold_trainer.estimator for fold_trainer, _, _ in fitted)
            return split._replace(fold_estimators=estimators)
        final = combined._replace(encoder=encoder, cutoff=members[-1].cutoff)
        final = _select_members(final, slice(-1, None))
        # Pair the out-of-fold outputs with the inputs of the refitted model, which will predict.
        inputs = encoder.make_inputs(rows, final.model)
        method_rows = HeldOutPredictions(dataset, inputs, all_rows.outputs).take(is_scorable)
        return split._replace(trained=final, method_rows=method_rows, scoring_model=scoring)

    def _make_folds(self, dataset: LabeledDataset, is_classifier: bool, seed: int) -> list[Fold]:
        if isinstance(self.splitter, numbers.Integral):
            strata = np.unique(dataset.y, return_inverse=True)[1] * is_classifier
            indices = _assign_folds(dataset.groups, strata, int(self.splitter), seed)
            return [(indices != fold, indices == fold) for fold in np.unique(indices)]
        splitter = check_cv(self.splitter, dataset.y, classifier=is_classifier)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            splits = list(splitter.split(dataset.X, dataset.y, dataset.groups))
        folds = [_make_fold(dataset, *indices) for indices in splits]
        if not any(testing.any() for _, testing in folds):
            raise ValueError("The splitter yields no test rows. Pass one with at least one split.")
        return folds


def _assign_folds(groups: RowCodes, strata: RowCodes, fold_count: int, seed: int) -> RowCodes:
    """Return each row's fold. Shuffled groups are assigned round-robin, class by class."""
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    if len(first_rows) < 2:
        raise ValueError(
            "Folds need at least two rows or groups, but there is 1 sample. Pass more rows."
        )
    # A separate seed makes the method's internal folds independent of these.
    shuffled = np.random.default_rng([seed, 3]).permutation(len(first_rows))
    group_order = shuffled[np.argsort(strata[first_rows][shuffled], kind="stable")]
    return np.argsort(group_order)[group_indices] % fold_count


def _make_fold(dataset: LabeledDataset, training_rows: Table, testing_rows: Table) -> Fold:
    training, testing = np.zeros((2, len(dataset)), bool)
    training[training_rows] = testing[testing_rows] = True
    is_in_test_group = training & np.isin(dataset.groups, dataset.groups[testing])
    if (training & testing).any() or (is_in_test_group.any() and not dataset.groups_are_duplicates):
        raise ValueError(
            "The splitter trains and tests on the same row or group, which underestimates the "
            "errors. Pass a group-aware splitter, such as GroupKFold, or calibration='cross'."
        )
    if not (training & ~is_in_test_group).any():
        raise ValueError("A split has no training rows. Pass another splitter, or more rows.")
    return training & ~is_in_test_group, testing


def _is_time_ordered(X: Table, trained_by: FoldMask, tested_by: FoldMask) -> bool:
    """Whether the folds train on the past and test on the future, in any order of the rows."""
    if tested_by.shape[1] > 1:
        # With any other splitter, two of the folds each train on rows that the other tests.
        trains_on_tested = trained_by.T.astype(np.float32) @ tested_by > 0
        return not (trains_on_tested & trains_on_tested.T).any()
    # A single split is time-ordered if the row index or a column separates its two sides.
    columns = [np.arange(len(tested_by))]
    if is_frame(X):
        frame = convert_to_pandas(X)
        columns += [values for _, values in frame.items() if values.dtype.kind in "iufM"]
    elif isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "iuf":
        columns += list(X.T)
    sides = [(values[trained_by[:, 0]], values[tested_by[:, 0]]) for values in columns]
    # A comparison with pandas' NA has no truth value.
    comparisons = (low.max() < high.min() for pair in sides for low, high in (pair, pair[::-1]))
    return any(result is True or result is np.True_ for result in comparisons)


def _select_members(trained: TrainedModel, selection: slice) -> TrainedModel:
    assert isinstance(trained.model, FoldEnsemble)
    return trained._replace(model=trained.model.select_members(selection))


def _fit_in_parallel(
    trainer: Trainer, dataset: LabeledDataset, masks: list[RowMask]
) -> list[FittedFold]:
    """Divide the threads among the folds, which run on threads unless a joblib backend is set."""
    # CatBoost's logger and its output directory are global to the process.
    max_worker_count = 1 if contains_catboost(trainer.estimator) else len(masks)
    worker_count = min(get_thread_count(), max_worker_count)
    threads_per_fold = get_thread_count() // worker_count
    with limit_blas(threads_per_fold):
        tasks = (delayed(_fit_fold)(trainer, dataset, mask, threads_per_fold) for mask in masks)
        return Parallel(worker_count, prefer="threads")(tasks)


def _fit_fold(
    trainer: Trainer, full_dataset: LabeledDataset, is_training: RowMask, threads_per_fold: int
) -> FittedFold:
    dataset = full_dataset.take(is_training)
    options = trainer.options.select_rows(is_training)
    fold_trainer = trainer.make_trainer(clone_estimator(trainer.estimator), options, dataset.y)
    model = fold_trainer.components.final
    # LightGBM uses every core unless n_jobs is set.
    sets_n_jobs = is_forest(model) or (lightgbm_reader.accepts(model) and model.n_jobs is None)
    n_jobs = getattr(model, "n_jobs", None)
    if sets_n_jobs:
        model.n_jobs = threads_per_fold
    # OpenMP's limit holds only for the thread that sets it.
    with threadpool_limits(threads_per_fold, "openmp"):
        table = fold_trainer.fit_steps(dataset, FROZEN_STEP_HINT)
        fold_trainer.fit(dataset, table)
    if sets_n_jobs:
        model.n_jobs = n_jobs
    return fold_trainer, dataset, table


def _combine_fold_models(
    members: Sequence[TrainedModel], trainer: Trainer, dataset: LabeledDataset
) -> TrainedModel:
    encoder, models, scale = unify_members(members, trainer, dataset)
    if not trainer.options.is_classifier:
        return TrainedModel(encoder, FoldEnsemble.from_members(models, scale))
    classes = np.unique(dataset.y)
    indices = [encode_leaf_targets(classes, member.classes) for member in members]
    columns = np.where(np.array(indices) < 0, [[model.n_outputs] for model in models], indices)
    cutoff = members[0].cutoff
    if cutoff is not None:
        cutoffs = [member.cutoff.threshold for member in members if member.cutoff]
        cutoff = cutoff._replace(threshold=float(np.median(cutoffs)))
    model = FoldEnsemble.from_members(models, scale, columns=columns.astype(np.int32))
    return TrainedModel(encoder, model, classes, cutoff=cutoff)


def select_holdout(calibration: object, frozen: bool) -> Holdout:
    """For "auto", return `OutOfBagHoldout`; `train_and_split` falls back to cross-fitting."""
    name = calibration if isinstance(calibration, str) else None
    if name in ("auto", "oob"):
        return holdouts.OutOfBagHoldout()
    is_fraction = isinstance(calibration, float | np.floating) and 0 < calibration < 1
    is_fold_count = isinstance(calibration, numbers.Integral) and int(calibration) > 1
    is_splitter = name is None and (hasattr(calibration, "split") or isinstance(calibration, list))
    if not (name in ("split", "cross") or is_fraction or is_fold_count or is_splitter):
        raise ValueError(
            f"calibration is {calibration!r}. Pass 'auto', 'oob', 'cross' or 'split'; a fraction "
            "to hold out, such as 0.2; a number of folds; or a scikit-learn splitter."
        )
    if name == "split":
        return holdouts.PrefitHoldout() if frozen else holdouts.SplitHoldout()
    if frozen:
        raise ValueError(
            f"calibration={calibration!r} trains the model on some of the rows, but it is frozen. "
            "Use calibration='split' with held-out rows, or pass the model unfitted."
        )
    if is_fraction:
        return holdouts.SplitHoldout(float(calibration))  # type: ignore[arg-type]
    return CrossFitHoldout() if name == "cross" else CrossFitHoldout(calibration)
