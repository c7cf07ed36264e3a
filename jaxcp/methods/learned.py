"""Scales intervals by a user's network, which is trained through smooth calibration."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcp.conformal.band import Band
from jaxcp.methods.base import FOLD_COUNT, Method, Rule, Sample
from jaxcp.methods.cross_fitting import Folds, Masks, cross_fit
from jaxcp.methods.fitting.network import (
    MAX_LOG_SCALE,
    Network,
    TrainingSettings,
    reduce_with_cloudpickle,
    train_copies,
)
from jaxcp.methods.fitting.optimization import Optimizer, pad_training_rows
from jaxcp.methods.fitting.standardizer import MAX_MODEL_Z_SCORE, Standardizer
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import map_rows

SIGNALS = ("prediction", "spread")
MAX_VALIDATION_ROW_COUNT = 2048  # more would cost more than the ten steps between validations
NETWORK_VALUES_PER_ROW = 256  # assumed size of a network's activations, for chunking


@dataclasses.dataclass(frozen=True)
class Learned(Method):
    """Scale by `exp(network(inputs))`, trained with optax for tight calibrated intervals.

    Five copies are trained. Each is fitted on three folds, selects its best step on a fourth, and
    predicts the out-of-bag scale of the fifth. New rows get the copies' geometric mean.

    Args:
        network: an Equinox module, or `jax.tree_util.Partial(function, parameters)`, that maps
            one row's standardised inputs to one number. Its float arrays are trained, in a copy.
        signals: inputs appended to the features: any of `"prediction"` and the trees' `"spread"`.
        loss: `"interval_score"`, or `"width"`, which may undercover the hardest rows.
        confidence: the level that training optimises. The intervals are valid at every level.
        temperature: of the smooth calibration, as a fraction of the mean score.
        optimizer: an optax optimiser. None is Adam with a learning rate of 0.01.
        steps: the maximum number of gradient steps, rounded up to a multiple of ten.
        batch_size: the number of rows that each step calibrates on.
    """

    network: Callable
    signals: tuple[str, ...] = ()
    loss: str = "interval_score"
    confidence: float = 0.9
    temperature: float = 0.1
    optimizer: Optimizer = None
    steps: int = 300
    batch_size: int = 256

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        names = [field.name for field in dataclasses.fields(TrainingSettings)]
        settings = TrainingSettings(**{name: getattr(self, name) for name in names})
        signals, folds = tuple(self.signals), sample.folds()
        self._check_sample(sample, folds)
        raw_inputs = _build_inputs(sample.rows, signals)
        standardizer = Standardizer.from_features(raw_inputs, limit=MAX_MODEL_Z_SCORE)
        inputs = standardizer(raw_inputs)
        self._check_network(inputs.shape[1])

        def fit(masks: Masks) -> list[_NetworkFit]:
            # The copy that leaves out a fold is validated on the next fold.
            validation_masks = np.roll(~masks[:FOLD_COUNT], -1, axis=0)
            training_masks = masks[:FOLD_COUNT] & ~validation_masks
            copies = self._train_copies(settings, inputs, sample, training_masks, validation_masks)
            values_per_row = FOLD_COUNT * NETWORK_VALUES_PER_ROW
            outputs = map_rows(Network.run_copies, copies, inputs, values_per_row=values_per_row)
            if not np.isfinite(outputs).all():
                raise ValueError("The network returns NaN or infinity. Check its initial weights.")
            # The loss is invariant to a common factor, so each copy is centred on its median.
            centres = np.median(outputs, axis=0)
            log_scales = (outputs - centres).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
            output_range = log_scales.min(axis=0), log_scales.max(axis=0)
            rule = LearnedRule(standardizer, copies, centres, *output_range, signals)
            columns = *log_scales.T, log_scales.mean(axis=1)
            return [_NetworkFit(rule, column) for column in columns]

        fitted = cross_fit(folds, FOLD_COUNT, fit, lambda copies, rows: copies.log_scales[rows])
        ensemble, log_scales = fitted.model, fitted.held_out
        return ensemble.rule, Band.around(sample.rows.prediction, np.exp(log_scales))

    def __reduce__(self) -> tuple:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return reduce_with_cloudpickle(type(self), *values)

    def __deepcopy__(self, memo: dict) -> Self:
        """Instances are immutable, and clones with the same functions reuse compiled programs."""
        return self

    def _train_copies(
        self,
        settings: TrainingSettings,
        inputs: Float[np.ndarray, "rows inputs"],
        sample: Sample,
        training_masks: Bool[np.ndarray, "copies rows"],
        validation_masks: Bool[np.ndarray, "copies rows"],
    ) -> Network:
        inputs, residuals = pad_training_rows(inputs), pad_training_rows(sample.residuals)
        fold_size = -(-len(inputs) // FOLD_COUNT)
        validation_size = max(self.batch_size, min(MAX_VALIDATION_ROW_COUNT, fold_size))
        generator = np.random.default_rng(sample.seed)
        training_rows = _sample_indices(training_masks, len(inputs), generator)
        validation_rows = _sample_indices(validation_masks, validation_size, generator)
        seed = np.asarray(generator.integers(2**31), np.int32)
        network = Network.from_callable(self.network)
        return train_copies(
            settings, network, inputs, residuals, training_rows, validation_rows, seed
        )

    def _check_sample(self, sample: Sample, folds: Folds) -> None:
        if not set(self.signals) <= set(SIGNALS):
            raise ValueError(f"signals is {self.signals!r}. Pass a tuple of any of {SIGNALS}.")
        if "spread" in self.signals and sample.rows.spread is None:
            raise ValueError("The signal 'spread' requires trees. Pass a forest, or remove it.")
        if len(np.unique(folds)) < FOLD_COUNT:
            raise ValueError(f"Learned needs at least {FOLD_COUNT} rows or groups. Pass more.")

    def _check_network(self, input_count: int) -> None:
        hint = (
            f"Pass a network that maps {input_count} inputs, the encoded features and then the "
            "signals, to one number"
        )
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(self.network))):
            raise ValueError(
                "The network holds no float arrays to train. Pass an Equinox module, or "
                "jax.tree_util.Partial(function, parameters)."
            )
        try:
            output = eqx.filter_eval_shape(self.network, np.zeros(input_count, np.float32))
        except (TypeError, ValueError) as error:
            raise ValueError(f"The network fails on one row ({error}). {hint}.") from error
        if math.prod(np.shape(output)) != 1:
            raise ValueError(f"The network returns shape {np.shape(output)}. {hint}.")


class LearnedRule(Rule):
    standardizer: Standardizer
    networks: Network
    centres: Float[Tensor, " copies"]
    min_outputs: Float[Tensor, " copies"]
    max_outputs: Float[Tensor, " copies"]
    """The range of the centred outputs in training, which bounds the scales of outlying rows."""
    signals: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, rows: Rows) -> Band:
        outputs = self.networks.run_copies(self.standardizer(_build_inputs(rows, self.signals)))
        centred = outputs - self.centres[None]
        log_scales = jnp.clip(centred, self.min_outputs[None], self.max_outputs[None])
        return Band.around(rows.prediction, jnp.exp(log_scales.mean(axis=1)))


class _NetworkFit(NamedTuple):
    """The rule, with the log scales that one copy or the ensemble predicts for the sample."""

    rule: LearnedRule
    log_scales: Float[np.ndarray, " rows"]


def _build_inputs(rows: Rows, signals: tuple[str, ...]) -> Float[Tensor, "rows inputs"]:
    columns = [rows.features, *(getattr(rows, name) for name in signals)]
    return get_namespace(rows.features).column_stack(columns)


def _sample_indices(
    masks: Bool[np.ndarray, "copies rows"], row_count: int, generator: np.random.Generator
) -> Int[np.ndarray, "copies row_count"]:
    """Return `row_count` shuffled indices per mask, repeated if needed to equalise shapes."""
    shuffled = [generator.permutation(np.flatnonzero(mask)) for mask in masks]
    return np.array([np.resize(rows, row_count) for rows in shuffled], np.int32)
