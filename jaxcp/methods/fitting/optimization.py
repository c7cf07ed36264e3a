"""The gradient descent loop. optax is slow to import, so it is imported when a loop is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree, Shaped

from jaxcp.runtime.arrays import pad_rows, round_up_size

Optimizer: TypeAlias = Any
"""An `optax.GradientTransformation`."""

# Samples are padded to a few sizes, so that similar samples reuse one compiled program.
MIN_PADDED_ROW_COUNT = 256
MAX_PADDING = 2**12


class TrainingState(NamedTuple):
    parameters: PyTree
    optimizer_state: PyTree


def run_optimizer(
    loss: Callable, optimizer: Optimizer, initial: TrainingState, batches: PyTree, step_count: int
) -> TrainingState:
    """Take one gradient step on `loss(parameters, batch)` per batch. `batches` may be None."""
    import optax

    def take_step(state: TrainingState, batch: PyTree) -> tuple[TrainingState, None]:
        gradient = jax.grad(loss)(state.parameters, batch)
        updates, next_state = optimizer.update(gradient, state.optimizer_state, state.parameters)
        return TrainingState(optax.apply_updates(state.parameters, updates), next_state), None

    return lax.scan(take_step, initial, batches, length=step_count)[0]


def minimize_loss(
    loss: Callable,
    initial: PyTree,
    step_count: int,
    learning_rate: float,
    batches: PyTree = None,
    **options: float,
) -> PyTree:
    """Minimise `loss(parameters, batch)` with Adam and a cosine decay of its `learning_rate`."""
    import optax

    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, step_count), **options)
    initial_state = TrainingState(initial, optimizer.init(initial))
    return run_optimizer(loss, optimizer, initial_state, batches, step_count).parameters


def pad_training_rows(array: Shaped[np.ndarray, "rows *shape"]) -> np.ndarray:
    """Append rows of zeros. The caller must mask them out."""
    return pad_rows(array, round_up_size(max(len(array), MIN_PADDED_ROW_COUNT), MAX_PADDING))
