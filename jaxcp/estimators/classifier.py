"""Prediction sets for a classifier."""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Shaped
from sklearn.base import ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.utils.validation import check_is_fitted

from jaxcp.conformal.band import RELATIVE_TOLERANCE
from jaxcp.conformal.class_scores import CLASS_SCORES, ClassScore
from jaxcp.conformal.partition import Bins
from jaxcp.conformal.ranks import Level
from jaxcp.data.arrays import ClassValues, RowIndices, RowTargets, Vector
from jaxcp.data.frames import Frame, Table, make_frame_like
from jaxcp.data.labels import encode_class_labels, find_class_indices
from jaxcp.decisions.class_offsets import invert_class_scores
from jaxcp.decisions.class_thresholds import (
    compute_precision_thresholds,
    compute_recall_thresholds,
    decide_classes,
    fit_decision_rule,
    normalize_probabilities,
)
from jaxcp.decisions.selection import detect_label_outliers, select_by_class
from jaxcp.decisions.venn_abers import merge_probability_intervals
from jaxcp.estimators.base import ConformalEstimator
from jaxcp.estimators.level_columns import expand_level_columns
from jaxcp.estimators.prediction_sets import (
    ClassConfidence,
    compute_randomized_p_values,
    predict_sets,
)
from jaxcp.models.external import Estimator
from jaxcp.predictors.set_predictor import SetPredictor
from jaxcp.storage.schema.estimators import SavedClassifier
from jaxcp.training.classification import (
    calibrate_classifier,
    check_class_labels,
    check_classification_plan,
    recalibrate_classifier,
)
from jaxcp.training.holdouts import CalibrationSplit
from jaxcp.training.masking import HeldOutModel
from jaxcp.training.planning import (
    DEFAULT_TREE_COUNT,
    Calibration,
    CalibrationResult,
    FitPlan,
    RandomState,
)
from jaxcp.training.wrappers.input_encoder import ModelWithEncoder, make_label_model

Threshold: TypeAlias = float | Float[np.ndarray, " rows"]


class LabelsAndSets(NamedTuple):
    labels: Shaped[np.ndarray, " rows"]
    sets: Bool[np.ndarray, "*levels rows classes"]


class Decisions(NamedTuple):
    labels: Shaped[np.ndarray, " rows"]
    accepted: Bool[np.ndarray, " rows"]


class ConformalClassifier(ClassifierMixin, ConformalEstimator[SetPredictor]):
    """A classifier whose sets contain a new row's class with a chosen probability.

    The arguments and attributes are those of `ConformalRegressor`, with these differences.

    Args:
        estimator: None is a forest of 500 trees. For any other classifier, jaxcp calls
            `predict_proba`, or else `decision_function`, or else `predict`.
        method: `"lac"` gives the smallest sets, which may be empty. `"aps"` adds classes in order
            of decreasing probability, so its sets are never empty and are larger on harder rows.
            `"raps"`, or a configured `RAPS`, is `"aps"` with a penalty on large sets.
        class_conditional: whether coverage holds within each true class, and not only marginally.

    Attributes:
        classes_: the labels, in the order of the columns of every result.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> model = ConformalClassifier(RandomForestClassifier(40), random_state=0)
        >>> model.fit(X[1:], y[1:]).predict_set(X[:1], confidence=0.95)
        array([[ True, False, False]])
    """

    classes_: Shaped[np.ndarray, " classes"]
    _saved_type = SavedClassifier
    _method_type, _methods_by_name = ClassScore, CLASS_SCORES

    def __init__(
        self,
        estimator: Estimator = None,
        *,
        method: str | ClassScore = "lac",
        calibration: Calibration = "auto",
        class_conditional: bool = False,
        bins: int | Bins | None = None,
        categories: Hashable | None = None,
        n_jobs: int | None = -1,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.calibration = calibration
        self.class_conditional = class_conditional
        self.bins = bins
        self.categories = categories
        self.n_jobs = n_jobs
        self.random_state = random_state

    def predict(self, X: Table, *, categories: Vector | None = None) -> Shaped[np.ndarray, " rows"]:
        """Predict each row's most probable class, or apply the model's decision threshold.

        The result does not depend on `categories`.
        """
        probabilities = self.predict_proba(X)
        return self.classes_[self._select_classes(probabilities, X)]

    def predict_proba(
        self, X: Table, *, categories: Vector | None = None
    ) -> Float[np.ndarray, "rows classes"]:
        """Return the model's class probabilities for each row of `X`. `categories` is ignored."""
        return normalize_probabilities(self._run_op(self.predictor_.make_probability_op(), X))

    def predict_set(
        self,
        X: Table,
        confidence: ClassConfidence = 0.9,
        *,
        categories: Vector | None = None,
        assurance: Level | None = None,
        random_state: RandomState = None,
    ) -> Bool[np.ndarray, "*levels rows classes"]:
        """Predict sets that contain a new row's class with probability `confidence`.

        Args:
            X: rows with the training columns.
            confidence: one level between 0 and 1, or a list of them. With `class_conditional`, it
                may be a dict with a level for each class.
            categories: each row's label, if the model was calibrated per category.
            assurance: the probability that this fitted model's coverage is at least `confidence`.
                If None, the coverage holds on average over calibration sets.
            random_state: a seed or a generator that randomises the sets, so that the coverage does
                not exceed `confidence`. The sets are then smaller, and some are empty.

        Returns:
            A mask of the classes in each set, shape (rows, classes) or (levels, rows, classes).
        """
        batch, options = self._make_batch(X, categories), (confidence, assurance, random_state)
        return predict_sets(self.predictor_, self.classes_, batch, *options).members

    def predict_with_set(
        self, X: Table, confidence: ClassConfidence = 0.9, *, categories: Vector | None = None
    ) -> LabelsAndSets:
        """Return the results of `predict` and of `predict_set`, from one pass over `X`."""
        batch = self._make_batch(X, categories)
        probabilities, members = predict_sets(self.predictor_, self.classes_, batch, confidence)
        return LabelsAndSets(self.classes_[self._select_classes(probabilities, X)], members)

    def predict_table(
        self,
        X: Table,
        confidence: ClassConfidence = 0.9,
        *,
        categories: Vector | None = None,
        assurance: Level | None = None,
        random_state: RandomState = None,
    ) -> Frame:
        """Predict labels with their sets. The arguments are those of `predict_set`.

        Returns:
            A frame of `prediction`, its `probability` by the model, `set_size`, and `in_set_LABEL`
            for each class: polars for polars input, else pandas. A list of confidences gives set
            columns for each, such as `set_size_0.8` and `in_set_LABEL_0.8`.
        """
        batch, options = self._make_batch(X, categories), (confidence, assurance, random_state)
        probabilities, members = predict_sets(self.predictor_, self.classes_, batch, *options)
        indices = self._select_classes(probabilities, X)
        columns = {
            "prediction": self.classes_[indices],
            "probability": normalize_probabilities(probabilities)[np.arange(len(indices)), indices],
        }
        set_columns = {"set_size": members.sum(axis=-1)} | {
            f"in_set_{label}": members[..., index] for index, label in enumerate(self.classes_)
        }
        return make_frame_like(X, columns | expand_level_columns(set_columns, confidence))

    def predict_p_values(
        self, X: Table, *, categories: Vector | None = None, random_state: RandomState = None
    ) -> Float[np.ndarray, "rows classes"]:
        """Compute p-values, shape (rows, classes). A class above 1 - c is in the set at level c.

        Args:
            X: rows with the training columns.
            categories: each row's label, if the model was calibrated per category.
            random_state: as for `predict_set`. The true class's p-value is then uniform.
        """
        batch = self._make_batch(X, categories)
        if random_state is None:
            return batch.run_op(self.predictor_.make_p_value_op())
        return compute_randomized_p_values(self.predictor_, batch, random_state).p_values

    def predict_calibrated_proba(
        self, X: Table, *, categories: Vector | None = None
    ) -> Float[np.ndarray, "rows classes"]:
        """Venn-Abers probabilities: about 90% of the rows with 0.9 for a class belong to it.

        Args:
            X: rows with the training columns.
            categories: each row's label, if the model was calibrated per category.

        Returns:
            Probabilities that sum to one in each row, shape (rows, classes).
        """
        return merge_probability_intervals(self.predict_proba_interval(X, categories=categories))

    def predict_proba_interval(
        self, X: Table, *, categories: Vector | None = None
    ) -> Float[np.ndarray, "rows classes 2"]:
        """Each class's lower and upper Venn-Abers probability. One is perfectly calibrated.

        The interval is wide where few calibration rows have a similar probability. The arguments
        are those of `predict_calibrated_proba`, and the result has shape (rows, classes, 2).
        """
        batch = self._make_batch(X, categories)
        return batch.run_op(self.predictor_.make_venn_abers_op()).astype(float)

    def decide(
        self,
        X: Table,
        max_error: Level = 0.05,
        *,
        assurance: Level = 0.9,
        categories: Vector | None = None,
    ) -> Decisions:
        """Accept as many predictions as `max_error` allows, and abstain on the others.

        If class weights or resampling distort the probabilities, they are calibrated first, so a
        label can differ from that of `predict`. A row with a missing value that the calibration
        rows did not have is never accepted.

        Args:
            X: rows with the training columns.
            max_error: the maximum long-run error rate among the accepted rows.
            assurance: the probability, over calibration sets, that `max_error` holds.
            categories: each row's label, if the model was calibrated per category. `max_error`
                then holds within each category.

        Returns:
            The most likely `labels`, and whether each is `accepted`. If the calibration rows cannot
            certify `max_error`, none is accepted, and a warning gives the required row count.
        """
        batch = self._make_batch(X, categories)
        class_indices, is_accepted = decide_classes(self.predictor_, batch, max_error, assurance)
        return Decisions(self.classes_[class_indices], is_accepted)

    def error_threshold(
        self,
        max_error: Level = 0.05,
        assurance: Level = 0.9,
        *,
        categories: Vector | None = None,
        label: Any = None,
    ) -> Threshold:
        """A threshold on `predict_proba` such that the rows at or above it meet `max_error`.

        Args:
            max_error: as for `decide`.
            assurance: as for `decide`.
            categories: the labels to give thresholds for, if the model was calibrated per category.
            label: a class. `decide` accepts a row with this label if its `predict_proba` of the
                class reaches the result. With None, the result applies to a row's highest
                `predict_proba`, whatever its class; `decide` uses that threshold unless it has to
                calibrate the probabilities.

        Returns:
            A number, or one for each label in `categories`. It is infinite if no row is accepted.
        """
        use_offsets = label is not None
        index = self._get_class_index(label) if use_offsets else 0
        offsets, scores = fit_decision_rule(self.predictor_, max_error, assurance, use_offsets)
        return self._index_by_category(invert_class_scores(scores, offsets, index), categories)

    def precision_threshold(
        self,
        label: Any,
        precision: Level = 0.9,
        *,
        assurance: Level = 0.9,
        categories: Vector | None = None,
    ) -> Threshold:
        """A threshold on one class's `predict_proba` that guarantees `precision`.

        Args:
            label: the class. A row is positive if its `predict_proba` of this class is at least
                the threshold.
            precision: the minimum long-run fraction of positive rows that belong to the class.
            assurance: the probability, over calibration sets, that `precision` holds.
            categories: the labels to give thresholds for, if the model was calibrated per category.

        Returns:
            A number, or one for each label in `categories`. If the calibration rows cannot certify
            `precision`, it is infinite, and a warning gives the required row count.
        """
        index = self._get_class_index(label)
        thresholds = compute_precision_thresholds(self.predictor_, index, precision, assurance)
        return self._index_by_category(thresholds, categories)

    def recall_threshold(
        self,
        label: Any,
        recall: Level = 0.9,
        *,
        assurance: Level = 0.9,
        categories: Vector | None = None,
    ) -> Threshold:
        """A threshold on one class's `predict_proba` that guarantees `recall`.

        The other arguments are those of `precision_threshold`.

        Returns:
            A number, or one for each label in `categories`. If the class has too few calibration
            rows, it is zero, and a warning gives the required row count.
        """
        index = self._get_class_index(label)
        thresholds = compute_recall_thresholds(self.predictor_, index, recall, assurance)
        return self._index_by_category(thresholds, categories)

    def select(
        self, X: Table, label: Any, *, false_share: Level = 0.1, categories: Vector | None = None
    ) -> Bool[np.ndarray, " rows"]:
        """Select rows of one class, with a bounded false discovery rate.

        The batch is tested jointly, so each row's result depends on the other rows.

        Args:
            X: rows with the training columns.
            label: the class to select.
            false_share: the maximum false discovery rate: the expected fraction of false
                selections, over batches and calibration sets.
            categories: each row's label, if the model was calibrated per category.
        """
        batch = self._make_batch(X, categories)
        return select_by_class(self.predictor_, batch, self._get_class_index(label), false_share)

    def flag_surprises(
        self, X: Table, y: Vector, *, false_share: Level = 0.1, categories: Vector | None = None
    ) -> Bool[np.ndarray, " rows"]:
        """Flag labels that are outliers given their features, with a bounded false discovery rate.

        Args:
            X: rows that the model was not trained on.
            y: their recorded labels. A label outside `classes_` counts as the row's least likely
                class. With `class_conditional`, it has no calibration rows and is not flagged.
            false_share: the maximum false discovery rate: the expected fraction of inliers among
                the flagged rows, over batches and calibration sets.
            categories: each row's label, if the model was calibrated per category.
        """
        batch = self._make_batch(X, categories)
        class_indices = encode_class_labels(y, batch.row_count, self.classes_)
        return detect_label_outliers(self.predictor_, batch, class_indices, false_share)

    def _get_class_index(self, label: Any) -> int:
        check_is_fitted(self)
        return int(find_class_indices([label], self.classes_)[0])

    def _index_by_category(
        self, thresholds: Float[np.ndarray, " categories"], categories: Vector | None
    ) -> Threshold:
        if categories is not None and not np.ndim(categories):
            raise ValueError(f"categories is {categories!r}. Pass a list of labels, even for one.")
        codes = self.predictor_.partition.encode(categories, np.size(categories))  # type: ignore[arg-type]
        return float(thresholds[0]) if codes is None else thresholds[np.asarray(codes)]

    def _select_classes(self, probabilities: ClassValues, X: Table) -> RowIndices:
        cutoff = getattr(self, "cutoff_", None)
        if cutoff is None:
            model = make_label_model(self.model_) if self.model_.fallback_reason else self.model_
            if model is self.model_:
                return probabilities.argmax(axis=1)
            # The model's `predict` has a custom decision rule.
            one_hot = ModelWithEncoder(self.input_encoder_, model)(X)
            return self._align_class_columns(one_hot).argmax(axis=1)
        positive = self._get_class_index(cutoff.label)
        # The tolerance lets a probability equal to the threshold pass after float32 rounding.
        is_positive = probabilities[:, positive] >= cutoff.threshold * (1 - RELATIVE_TOLERANCE)
        other_probabilities = np.where(np.arange(len(self.classes_)) == positive, -1, probabilities)
        return np.where(is_positive, positive, other_probabilities.argmax(axis=1))

    def _make_default_forest(self) -> Estimator:
        return RandomForestClassifier(DEFAULT_TREE_COUNT)

    def _check_targets(self, y: Vector, row_count: int, classes: np.ndarray | None) -> RowTargets:
        return check_class_labels(y, row_count, classes)

    def _check_plan(self, plan: FitPlan, y: RowTargets) -> None:
        check_classification_plan(plan, y)

    def _calibrate(self, plan: FitPlan, split: CalibrationSplit) -> CalibrationResult:
        settings = self._resolve_method(), bool(self.class_conditional)
        predictor, classes = calibrate_classifier(plan, split, *settings)
        attributes: dict[str, object] = {"classes_": classes}
        if split.out_of_bag_outputs is not None:
            attributes["oob_predictions_"] = normalize_probabilities(split.out_of_bag_outputs)
        return CalibrationResult(predictor, attributes)

    def _calibrate_held_out(self, held_out: HeldOutModel) -> CalibrationResult:
        settings = self._resolve_method(), bool(self.class_conditional)
        predictor = recalibrate_classifier(self.predictor_, self.classes_, held_out, *settings)
        return CalibrationResult(predictor, {})

    def _get_model_classes(self) -> np.ndarray:
        """A class that occurs only in calibration maps to the column after the model's last."""
        columns = np.asarray(self.predictor_.scoring.columns)
        return self.classes_[columns < self.model_.n_outputs]

    def _align_class_columns(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, ((0, 0), (0, 1)))[:, self.predictor_.scoring.columns]
