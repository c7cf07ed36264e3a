"""Trains copies of a user's difficulty network with optax, through smooth calibration."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from numbers import Integral, Real
from typing import NamedTuple, Self

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxcp.conformal.band import Band
from jaxcp.conformal.ranks import compute_min_score_count, parse_levels
from jaxcp.conformal.smooth import smooth_interval_score, smooth_quantile, smooth_width
from jaxcp.methods.fitting.optimization import Optimizer, TrainingState, run_optimizer
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.compilation.programs import jit_with_lru_cache
from jaxcp.runtime.pytrees import Module

LOSSES = ("interval_score", "width")
LEARNING_RATE = 0.01
VALIDATION_INTERVAL = 10
MAX_LOG_SCALE = 7.0  # bounds a scale within a factor of about 1000 of the typical scale


class Network(Module):
    """A user's network, partitioned into arrays and static leaves."""

    arrays: PyTree
    """Trained copies are stacked along a first axis."""
    treedef: Hashable = eqx.field(static=True)
    static_leaves: tuple = eqx.field(static=True)
    """The non-array leaves, flattened so that equal networks reuse compiled programs."""

    @classmethod
    def from_callable(cls, function: Callable) -> Self:
        arrays, static = eqx.partition(function, eqx.is_array)
        static_leaves, treedef = jax.tree.flatten(static)
        return cls(arrays, treedef, tuple(static_leaves))

    def to_callable(self, arrays: PyTree) -> Callable:
        """Rebuild the user's network with `arrays`."""
        return eqx.combine(arrays, jax.tree.unflatten(self.treedef, self.static_leaves))

    def run_copies(self, inputs: Float[Array, "rows inputs"]) -> Float[Array, "rows copies"]:
        def run_copy(arrays: PyTree) -> Float[Array, " rows"]:
            return jax.vmap(self.to_callable(arrays))(inputs).reshape(-1)

        with jax.default_matmul_precision("highest"):
            return jax.vmap(run_copy, out_axes=1)(self.arrays)

    def __reduce__(self) -> tuple:
        # cloudpickle would store the class method by value, so it is looked up by name.
        rebuild = operator.methodcaller("from_callable", self.to_callable(self.arrays))
        return reduce_with_cloudpickle(rebuild, Network)


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """The settings of `Learned` that a compiled training loop depends on."""

    loss: str
    confidence: float
    temperature: float
    optimizer: Optimizer
    steps: int
    batch_size: int

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise ValueError(f"loss is {self.loss!r}. Pass one of {list(LOSSES)}.")
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < jnp.inf):
            raise ValueError(f"temperature is {self.temperature!r}. Pass a fraction such as 0.1.")
        min_batch_size = compute_min_score_count(max(parse_levels(self.confidence)))
        for name, minimum in (("steps", 1), ("batch_size", min_batch_size)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < minimum:
                raise ValueError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")

    def compute_loss(
        self,
        network: Callable,
        inputs: Float[Array, "rows inputs"],
        residuals: Float[Array, " rows"],
    ) -> Float[Array, ""]:
        """Evaluate the intervals of a batch, calibrated smoothly on the same batch."""
        log_scales = jax.vmap(network)(inputs).reshape(-1)
        scale = jnp.exp(jnp.clip(log_scales - log_scales.mean(), -MAX_LOG_SCALE, MAX_LOG_SCALE))
        band = Band.around(jnp.zeros_like(residuals), scale)
        scores = band.score(residuals)
        temperature = self.temperature * scores.mean() + 1e-12
        threshold = smooth_quantile(scores, self.confidence, temperature)
        if self.loss == "width":
            return smooth_width(band, threshold)
        return smooth_interval_score(band, residuals, threshold, self.confidence, temperature)


class _Checkpoint(NamedTuple):
    loss: Float[Array, ""]
    weights: PyTree


@functools.partial(jit_with_lru_cache, static_argnames="settings")
def train_copies(
    settings: TrainingSettings,
    network: Network,
    inputs: Float[Tensor, "rows inputs"],
    residuals: Float[Tensor, " rows"],
    training_rows: Int[Tensor, "copies training"],
    validation_rows: Int[Tensor, "copies validation"],
    seed: Int[Tensor, ""],
) -> Network:
    """Train the copies, and return each at the step with its lowest validation loss."""
    import optax

    optimizer = settings.optimizer or optax.adam(LEARNING_RATE)
    initial, fixed = eqx.partition(network.arrays, eqx.is_inexact_array)
    validation_count = -(-settings.steps // VALIDATION_INTERVAL)

    def loss(weights: PyTree, rows: Int[Array, " batch"]) -> Float[Array, ""]:
        function = network.to_callable(eqx.combine(weights, fixed))
        return settings.compute_loss(function, inputs[rows], residuals[rows])

    def train_copy(training: Array, validation: Array, key: Array) -> PyTree:
        def train_and_validate(carry: tuple[TrainingState, _Checkpoint], key: Array) -> tuple:
            state, best = carry
            batches = jax.random.choice(key, training, (VALIDATION_INTERVAL, settings.batch_size))
            state = run_optimizer(loss, optimizer, state, batches, VALIDATION_INTERVAL)
            current = _Checkpoint(loss(state.parameters, validation), state.parameters)
            return (state, optax.tree.where(current.loss < best.loss, current, best)), None

        state = TrainingState(initial, optimizer.init(initial))
        carry = state, _Checkpoint(loss(initial, validation), initial)
        (_, best), _ = lax.scan(train_and_validate, carry, jax.random.split(key, validation_count))
        return eqx.combine(best.weights, fixed)

    keys = jax.random.split(jax.random.key(seed), len(training_rows))
    arrays = jax.vmap(train_copy)(training_rows, validation_rows, keys)
    return dataclasses.replace(network, arrays=arrays)


def reduce_with_cloudpickle(build: Callable, *arguments: object) -> tuple:
    """Return a `__reduce__` value. pickle cannot serialise `jax.nn.relu`, lambdas or optax."""
    return _load_and_call, (cloudpickle.dumps((build, arguments)),)


def _load_and_call(call: bytes) -> object:
    build, arguments = cloudpickle.loads(call)
    return build(*arguments)
