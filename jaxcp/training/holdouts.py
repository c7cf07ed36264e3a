"""Holdout strategies, which train the model and assign rows to method fitting and scoring."""

import abc
import dataclasses
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, UInt64
from sklearn.base import clone
from sklearn.utils import get_tags

from jaxcp.data.arrays import RowMask
from jaxcp.data.frames import Table, restore_list_input, take_rows
from jaxcp.forest.influence import is_weighted_bootstrap
from jaxcp.forest.training_rows import check_training_rows
from jaxcp.methods.base import Need
from jaxcp.models.base import Model, ModelInputs, ModelOutputs
from jaxcp.models.external import Estimator, StoredPredictions
from jaxcp.runtime.batching.batches import LazyRows, map_rows, take_batch_rows
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.training import label_encodings
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.label_encodings import drop_absent_labels, find_encoder_labels, infer_columns
from jaxcp.training.leakage_checks import TRAINING_ROWS_ERROR, was_trained_on
from jaxcp.training.target_scale_check import check_target_scale
from jaxcp.training.trainers.base import BaggedForest, TrainedModel, Trainer, encode_leaf_targets
from jaxcp.training.wrappers.input_encoder import EncodedRows, InputEncoder
from jaxcp.training.wrappers.pipelines import OutOfBagError, PipelineStep, apply_transformers

HELD_OUT_FRACTION = 0.25  # about what Johansson et al. (2014) hold back
STEP_FRACTION = 0.5  # of the held-out rows, to fit the unfitted steps before a frozen model
MIN_RESOLVED_RANGE = 1e-4  # of float32 predictions on the normalized scale
FREEZE_HINT = "Freeze the whole pipeline."


@dataclasses.dataclass(frozen=True)
class HeldOutPredictions:
    """A dataset with the outputs of a model, or of its members, that was not trained on it."""

    dataset: LabeledDataset
    inputs: ModelInputs | LazyRows
    outputs: ModelOutputs
    out_of_bag: Bool[np.ndarray, "rows trees"] | None = None
    """The trees that produced each output. None if all did, or if the model is not a forest."""
    left_out_by: Bool[np.ndarray, "rows folds"] | None = None
    """The fold model that produced each output."""

    @classmethod
    def from_model(
        cls, model: Model, dataset: LabeledDataset, inputs: ModelInputs | LazyRows, **masks: Any
    ) -> Self:
        """`masks` may hold `out_of_bag` or `left_out_by`, to select the members for each row."""
        member_mask = next(iter(masks.values()), None)
        outputs = map_rows(type(model).evaluate, model.strip_training_state(), inputs, member_mask)
        return cls(dataset, inputs, outputs, **masks)

    @property
    def is_cross_fitted(self) -> bool:
        return self.out_of_bag is not None or self.left_out_by is not None

    @property
    def has_out_of_bag_trees(self) -> RowMask:
        assert self.out_of_bag is not None
        return np.asarray(self.out_of_bag.any(axis=1))

    @property
    def features(self) -> Float[np.ndarray, "rows features"] | None:
        """None for a large sparse matrix."""
        return None if isinstance(self.inputs, LazyRows) else np.asarray(self.inputs.features)

    def take(self, is_selected: RowMask) -> Self:
        if is_selected.all():
            return self
        fields = self.inputs, self.outputs, self.out_of_bag, self.left_out_by
        selected_fields = take_batch_rows(fields, np.flatnonzero(is_selected))
        return type(self)(self.dataset.take(is_selected), *selected_fields)


class CalibrationSplit(NamedTuple):
    """A trained model, with its held-out rows split by purpose."""

    trained: TrainedModel
    method_rows: HeldOutPredictions
    """The rows that the method and the bin edges are fitted on."""
    scored: HeldOutPredictions
    training_hashes: UInt64[np.ndarray, " hashes"]
    """The hashes of the rows that any component was fitted on."""
    out_of_bag_outputs: Float[np.ndarray, "rows outputs"] | None = None
    """For every row passed to `fit`, with NaN for a row that is in bag for every tree."""
    fold_estimators: tuple[Estimator, ...] = ()
    scoring_model: TrainedModel | None = None
    """The model that produced `scored.outputs`, or None if that is `trained`."""


class Holdout(abc.ABC):
    unmet_requirements: ClassVar[dict[Need, str]] = {}
    """The method requirements that this holdout never meets, each with its error text."""
    scores_method_rows: ClassVar[bool] = False
    """Whether the method's cross-fitted bands are scored, instead of those of separate rows."""

    @abc.abstractmethod
    def fit_and_split(
        self, trainer: Trainer, dataset: LabeledDataset, method_fraction: float, seed: int
    ) -> CalibrationSplit:
        """Train the model and split the rows.

        If the method must be fitted on held-out rows, it gets `method_fraction` of them.
        """


class OutOfBagHoldout(Holdout):
    """Trains a forest on every row, and predicts each row with its out-of-bag trees."""

    scores_method_rows = True

    def fit_and_split(
        self, trainer: Trainer, dataset: LabeledDataset, method_fraction: float, seed: int
    ) -> CalibrationSplit:
        trainer.check_out_of_bag(dataset)
        table, fit_params = dataset.X, trainer.options.fit_params
        for step in trainer.components.steps:
            hint = "Use calibration='split'." if step.frozen else "Use calibration='cross'."
            table = step.apply_without_target(table, dataset.y, fit_params, hint)
        trained = trainer.train(dataset, table)
        bagged = trained.bagged
        if bagged is None:
            raise OutOfBagError(f"{trained.model.fallback_reason}. Use calibration='split'.")
        if trainer.components.frozen:
            y = trainer.components.transform_targets(dataset.y)
            targets = encode_leaf_targets(y, trained.classes)
            check_training_rows(bagged.forest, bagged.estimator, bagged.features, targets)
        encoder = drop_absent_labels(trained.encoder, dataset.X, np.ones(len(dataset), bool))
        trained, all_rows = trained._replace(encoder=encoder), _predict_out_of_bag(bagged, encoder)
        scored = all_rows.take(_check_scorable_rows(all_rows, bagged, trainer.components.frozen))
        outputs = np.asarray(all_rows.outputs.values)
        return CalibrationSplit(trained, scored, scored, dataset.hashes, outputs)


@dataclasses.dataclass(frozen=True)
class SplitHoldout(Holdout):
    """Holds out a random `fraction` of the groups from training, and scores them."""

    fraction: float = HELD_OUT_FRACTION

    unmet_requirements: ClassVar = {
        Need.OUT_OF_BAG: "scores the training rows. Use calibration='oob'.",
        Need.LEFT_OUT: "scores the training rows. Use calibration='oob' or 'cross'.",
    }

    def fit_and_split(
        self, trainer: Trainer, dataset: LabeledDataset, method_fraction: float, seed: int
    ) -> CalibrationSplit:
        is_held_out = dataset.sample_groups(self.fraction, seed)
        training = dataset.take(~is_held_out)
        trainer = dataclasses.replace(trainer, options=trainer.options.select_rows(~is_held_out))
        trained = trainer.train(training, trainer.fit_steps(training))
        encoder = drop_absent_labels(trained.encoder, dataset.X, ~is_held_out)
        trained = trained._replace(encoder=encoder)
        scored, bagged = _predict_held_out(trained, dataset.take(is_held_out)), trained.bagged
        if bagged is not None and bagged.forest.in_bag is not None:
            # Fitting the method on out-of-bag rows leaves every held-out row for scoring.
            all_rows = _predict_out_of_bag(bagged, trained.encoder)
            if (is_scorable := all_rows.has_out_of_bag_trees).any():
                method_rows = all_rows.take(is_scorable)
                return CalibrationSplit(trained, method_rows, scored, training.hashes)
        is_method_row = _select_method_rows(scored.dataset, method_fraction, seed)
        split = _split_held_out(trained, scored, is_method_row)
        hashes = np.concatenate([training.hashes, split.training_hashes])
        return split._replace(training_hashes=hashes)


class PrefitHoldout(Holdout):
    """For a frozen model that, according to the user, was trained on none of the rows."""

    unmet_requirements: ClassVar = SplitHoldout.unmet_requirements | {
        Need.TRAINING_ROWS: "needs the training rows. Pass them, with calibration='oob'."
    }

    def fit_and_split(
        self, trainer: Trainer, dataset: LabeledDataset, method_fraction: float, seed: int
    ) -> CalibrationSplit:
        if any(map(_requires_fit, trainer.components.steps)):
            method_fraction = max(method_fraction, STEP_FRACTION)
        is_method_row = _select_method_rows(dataset, method_fraction, seed)
        # Without method rows, no step and no encoding affects a score.
        is_fitting = is_method_row if is_method_row.any() else ~is_method_row
        table = dataset.X
        for step in trainer.components.steps:
            table = _apply_step(step, table, dataset.y, is_fitting)
        layout = label_encodings.read_frozen_columns(trainer.estimator, dataset.X)
        trainer = trainer.with_layout(layout)
        trained = trainer.train(dataset, table)._replace(bagged=None)
        trained, rows = _encode_for_method(trainer, trained, dataset, is_fitting)
        is_warped = trained.model.target_scale.transform is not None
        y = trainer.components.transform_targets(dataset.y) if is_warped else dataset.y
        if was_trained_on(trained.model, rows, y, trained.classes, trainer.estimator):
            raise ValueError(TRAINING_ROWS_ERROR)
        inputs = trained.encoder.make_inputs(rows, trained.model)
        held_out = HeldOutPredictions.from_model(trained.model, dataset, inputs)
        if not trainer.options.is_classifier:
            check_target_scale(_restore_predictions(trainer, trained, held_out, table), dataset.y)
        return _split_held_out(trained, held_out, is_method_row)


def _predict_held_out(trained: TrainedModel, dataset: LabeledDataset) -> HeldOutPredictions:
    """Predict rows that the model was not trained on."""
    rows = trained.encoder.encode_held_out(dataset.X)
    inputs = trained.encoder.make_inputs(rows, trained.model)
    return HeldOutPredictions.from_model(trained.model, dataset, inputs)


def _select_method_rows(dataset: LabeledDataset, fraction: float, seed: int) -> RowMask:
    return ~dataset.sample_groups(1 - fraction, seed) if fraction else np.zeros(len(dataset), bool)


def _split_held_out(
    trained: TrainedModel, rows: HeldOutPredictions, is_method_row: RowMask
) -> CalibrationSplit:
    method_rows = rows.take(is_method_row) if is_method_row.any() else rows
    hashes = rows.dataset.hashes[is_method_row]
    return CalibrationSplit(trained, method_rows, rows.take(~is_method_row), hashes)


def _requires_fit(step: PipelineStep) -> bool:
    has_tags = hasattr(step.transformer, "__sklearn_tags__")
    return not step.frozen and (not has_tags or get_tags(step.transformer).requires_fit)


def _apply_step(step: PipelineStep, table: Table, y: np.ndarray, is_fitting: RowMask) -> Table:
    """Transform every row for a frozen model, after fitting an unfitted step on some of them."""
    if not step.frozen:
        fitting_rows = take_rows(table, np.flatnonzero(is_fitting))
        step.apply_without_target(fitting_rows, y[is_fitting], {}, FREEZE_HINT)
        if label_count := sum(map(len, find_encoder_labels(step.transformer))):
            refitted = clone(step.transformer, safe=False).fit(restore_list_input(table), None)
            if label_count != sum(map(len, find_encoder_labels(refitted))):
                raise ValueError(
                    f"The pipeline step {step.name!r} is not frozen, and its labels depend on the "
                    "rows that it is fitted on, so its codes differ from those of the frozen "
                    f"model. {FREEZE_HINT}"
                )
    return apply_transformers([step.transformer], table)


def _encode_for_method(
    trainer: Trainer, trained: TrainedModel, dataset: LabeledDataset, is_fitting: RowMask
) -> tuple[TrainedModel, EncodedRows]:
    """Refit, on the `is_fitting` rows only, an encoding that the frozen model does not define."""
    encoder, is_stored = trained.encoder, isinstance(trainer.components.final, StoredPredictions)
    rows = encoder.encode_held_out(dataset.X)
    is_model_encoding = not (is_stored or trained.model.fallback_reason)
    if is_model_encoding or encoder.encoding is None or not encoder.encoding.non_numeric_names:
        return trained, rows
    layout = infer_columns(rows.table, is_fitting)
    named = (layout if is_stored else layout.make_method_encoding() or layout).named_columns
    encoder = label_encodings.replace_encoded_columns(encoder, named)
    encoder = drop_absent_labels(encoder, dataset.X, is_fitting)
    rows = encoder.encode_held_out(dataset.X)
    # Masked labels let the method estimate the effect of an unseen label.
    features, groups = rows.features[is_fitting], dataset.groups[is_fitting]
    masked = label_encodings.mask_single_group_labels(features, encoder.encoding, groups)
    rows.features[is_fitting] = masked
    return trained._replace(encoder=encoder), rows


def _restore_predictions(
    trainer: Trainer, trained: TrainedModel, rows: HeldOutPredictions, table: Table
) -> Float[np.ndarray, " rows"]:
    """Return predictions in the units of `y`, rescaling if they are too small for float32."""
    is_unresolved = np.ptp(np.asarray(rows.outputs.values)[:, 0]) < MIN_RESOLVED_RANGE
    if is_unresolved and trained.model.target_scale.transform is None:
        dataset = dataclasses.replace(rows.dataset, y=rows.dataset.y * MIN_RESOLVED_RANGE**2)
        trained = trainer.convert(dataset, table)
        rows = _predict_held_out(trained, dataset)
    return np.asarray(trained.model.target_scale.denormalize(np.asarray(rows.outputs.values)[:, 0]))


def _predict_out_of_bag(bagged: BaggedForest, encoder: InputEncoder) -> HeldOutPredictions:
    """Predict each training row with the trees that drew no row of its group."""
    groups, is_in_bag = bagged.dataset.groups, bagged.forest.get_bootstrap_counts().T > 0
    if bagged.dataset.is_grouped:
        order = np.argsort(groups, kind="stable")
        _, starts, indices = np.unique(groups[order], return_index=True, return_inverse=True)
        is_in_bag[order] = np.logical_or.reduceat(is_in_bag[order], starts)[indices]
    rows = EncodedRows(bagged.features, bagged.features)
    masked_X = label_encodings.mask_encoder_labels(encoder.transformers, bagged.dataset.X, groups)
    if masked_X is not bagged.dataset.X:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # unknown labels
            rows = encoder.encode_dataset(masked_X)
    features = label_encodings.mask_single_group_labels(rows.features, encoder.encoding, groups)
    rows = rows._replace(features=features)
    inputs, mask = encoder.make_inputs(rows, bagged.forest), np.ascontiguousarray(~is_in_bag)
    return HeldOutPredictions.from_model(bagged.forest, bagged.dataset, inputs, out_of_bag=mask)


def _check_scorable_rows(rows: HeldOutPredictions, bagged: BaggedForest, frozen: bool) -> RowMask:
    """Return a mask of rows with out-of-bag trees. The others must be missing only by chance."""
    is_scorable = rows.has_out_of_bag_trees
    if not is_scorable.any():
        raise ValueError(
            f"Every tree drew all {len(is_scorable)} sample(s), so none is out of bag. Pass more "
            "rows, increase n_estimators, or use calibration='split'."
        )
    if is_scorable.all():
        return is_scorable
    dropped_count = np.count_nonzero(~is_scorable)
    summary = f"{dropped_count} of {len(is_scorable)} rows were drawn by every tree"
    has_duplicates = bagged.dataset.groups_are_duplicates
    if frozen and (has_duplicates or is_weighted_bootstrap(bagged.forest.get_bootstrap_counts())):
        raise ValueError(
            f"{summary}, because of their weights or duplicates, so the other rows are not "
            "representative. Pass the forest unfitted, or held-out rows with calibration='split'."
        )
    warn_at_caller(f"{summary} and are not scored. Increase n_estimators.")
    return is_scorable
