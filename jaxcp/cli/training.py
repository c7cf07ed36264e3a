"""Fits the model that the options select, and describes how the table was read."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from jaxcp.cli.saved_models import is_saved_model
from jaxcp.conformal.class_scores import CLASS_SCORES
from jaxcp.data.support import GRID_TOLERANCE
from jaxcp.estimators.classifier import ConformalClassifier
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.methods import METHODS
from jaxcp.models.boosted import BoostedTrees
from jaxcp.tables.paths import resolve_local_path
from jaxcp.tables.table import format_names
from jaxcp.tables.training_table import TrainingTable

ConformalModel = ConformalClassifier | ConformalRegressor

BUILTIN_MODELS = "forest", "boosting"
TOTAL_LEARNING_RATE = 15  # over all rounds; scikit-learn's default is 100 rounds of 0.1
SERIAL_DATE_RANGE = 32_874, 51_136  # 1990 to 2040


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """Each field is the command-line option of the same name."""

    model: str
    trees: int
    seed: int
    calibration: str
    class_conditional: bool
    method: str | None = None
    bins: int | None = None
    limits: tuple[float, float] | None = None
    log_target: bool = False

    @property
    def files(self) -> list[str]:
        """The path in --model, if it is a model file."""
        return [] if self.model in BUILTIN_MODELS else [self.model]

    @property
    def is_saved_model(self) -> bool:
        return any(map(is_saved_model, self.files))

    @property
    def task(self) -> str | None:
        """The task of that file's model."""
        return _get_task_name(_load_booster(self.model).is_classifier) if self.files else None

    def check_target(self, table: TrainingTable) -> None:
        """Raise if --log-target does not apply to the whole table."""
        if not self.log_target:
            return
        if self.files:
            raise ValueError("The model in --model is already trained. Omit --log-target.")
        if table.is_classification:
            raise ValueError("--log-target is for regression. Omit it, or pass --task regression.")
        if invalid_count := np.count_nonzero(table.y <= 0):
            raise ValueError(
                f"--log-target requires a positive target, but {table.roles.target!r} is zero or "
                f"negative in {invalid_count:,} of {len(table.y):,} rows. Omit --log-target: the "
                "default method handles zeros and skewed targets. If a value such as 0 means "
                "that the target is unknown, empty those cells."
            )

    def fit_model(self, table: TrainingTable) -> ConformalModel:
        return self.create_model(table).fit(table.X, table.y, **table.metadata)

    def create_model(self, table: TrainingTable) -> ConformalModel:
        model = self._create_default_model(table.is_classification)
        model.set_params(
            method=self.method or model.method,
            calibration=self.calibration,
            bins=self.bins,
            categories=table.roles.category,
            random_state=self.seed,
        )
        if self.model == "forest":
            model.set_params(estimator__n_estimators=self.trees)
        elif self.model == "boosting":
            model.set_params(estimator=self._create_booster(table.is_classification))
        elif self.calibration in ("auto", "split"):
            model.set_params(estimator=_load_booster(self.model), calibration="split")
        else:
            raise ValueError("The model in --model is already trained. Omit --calibration.")
        if self.log_target:
            wrapper = TransformedTargetRegressor(model.estimator, func=np.log, inverse_func=np.exp)
            model.set_params(estimator=wrapper)
        return model

    def _create_booster(self, is_classifier: bool) -> object:
        booster = HistGradientBoostingClassifier if is_classifier else HistGradientBoostingRegressor
        learning_rate = min(TOTAL_LEARNING_RATE / self.trees, 0.3)
        return booster(max_iter=self.trees, learning_rate=learning_rate, early_stopping=False)

    def _create_default_model(self, is_classifier: bool) -> ConformalModel:
        methods = list(CLASS_SCORES if is_classifier else METHODS)
        if self.method not in (None, *methods):
            task, names = _get_task_name(is_classifier), format_names(methods)
            raise ValueError(f"--method is {self.method!r}. For {task}, pass one of {names}.")
        if is_classifier:
            if self.limits is not None:
                raise ValueError("--limits is for regression. Omit it, or pass --task regression.")
            return ConformalClassifier(class_conditional=self.class_conditional)
        if self.class_conditional:
            hint = "Omit it, or pass --task classification."
            raise ValueError(f"--class-conditional is for classification. {hint}")
        return ConformalRegressor(limits=self.limits)


@functools.cache
def _load_booster(path: str) -> BoostedTrees:
    try:
        return BoostedTrees.from_model(resolve_local_path(path))
    except FileNotFoundError:
        hint = "Pass forest, boosting, or the file of an XGBoost, LightGBM or CatBoost model."
        raise ValueError(f"--model is {path!r}, and there is no such file. {hint}") from None


def describe_table(table: TrainingTable, target: str, is_task_inferred: bool) -> str:
    lines = [f"Read {len(table.y):,} rows."]
    for kind in dict.fromkeys(table.feature_kinds.values()):
        names = [name for name, other in table.feature_kinds.items() if other == kind]
        lines.append(f"  {kind} columns: {format_names(names)}")
    formats = table.table_options.columns
    if percentages := [name for name, column in formats.items() if column.unit == "%"]:
        lines.append(f"  read in percent, with 27.9% as 27.9: {format_names(percentages)}")
    numeric = [name for name, kind in table.feature_kinds.items() if kind == "number"]
    if serials := [n for n in numeric if table.X[n].dropna().between(*SERIAL_DATE_RANGE).all()]:
        lines.append(f"  if these are spreadsheet dates, pass --date: {format_names(serials)}")
    noun = "classes" if table.is_classification else "distinct numbers"
    task = _get_task_name(table.is_classification)
    other_task = _get_task_name(not table.is_classification)
    hint = f" Pass --task {other_task} to override." if is_task_inferred else ""
    lines.append(f"Task: {task}; {target!r} holds {len(pd.unique(table.y)):,} {noun}.{hint}")
    return "\n".join(lines)


def describe_support(model: ConformalModel) -> Iterator[str]:
    """Describe the inferred range and grid, which the training targets may suggest by chance."""
    if isinstance(model, ConformalClassifier):
        return
    support = model.predictor_.support
    bounds = {"below": float(support.minimum), "above": float(support.maximum)}
    limits = [f"{side} {bound:,.10g}" for side, bound in bounds.items() if math.isfinite(bound)]
    if limits and model.limits is None:
        yield (
            f"Like the training targets, no interval will extend {' or '.join(limits)}. "
            "A prediction far beyond that is not clipped. To set the range, pass --limits."
        )
    if (step := float(support.step)) > 0:
        origin = float(support.origin)
        is_aligned = abs(origin - step * round(origin / step)) <= GRID_TOLERANCE * step
        grid = f"multiples of {step:,.6g}" + ("" if is_aligned else f" from {origin:,.10g}")
        grid = "whole numbers" if step == 1 and is_aligned else grid
        yield (
            f"Like the training targets, bounds will lie on a grid of {grid}. "
            "If a new target could lie between its values, pass --limits -inf inf."
        )


def _get_task_name(is_classifier: bool) -> str:
    return "classification" if is_classifier else "regression"
