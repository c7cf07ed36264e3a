"""Replays a recorded stream through an online state in a compiled loop, with delayed labels."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, PyTree, Shaped

from jaxcp.data.frames import Table, take_rows
from jaxcp.online.adapters import OnlineAdapter
from jaxcp.online.states.base import OnlineState
from jaxcp.runtime.arrays import Tensor, pad_rows
from jaxcp.runtime.compilation.programs import jit_with_lru_cache

SEGMENT_ROWS = 4096  # the approximate number of rows in memory at a time


class _LabeledBatches(NamedTuple):
    """Every array has the leading axes (batch, row of the batch)."""

    rows: PyTree
    targets: Shaped[Tensor, "batches rows"]
    valid_counts: Int[Tensor, " batches"]


class _ReplayState(NamedTuple):
    """An online state, and a ring buffer of the predicted batches whose labels are pending."""

    state: OnlineState
    pending: _LabeledBatches
    issued: Shaped[Tensor, "batches rows columns"]
    write_index: Int[Tensor, ""]

    @classmethod
    def create(cls, state: OnlineState, batches: _LabeledBatches, delay: int) -> Self:
        batch = jax.tree.map(lambda array: array[0], batches)
        shapes = batch, jax.eval_shape(state.predict, batch.rows)
        buffers = jax.tree.map(lambda leaf: np.zeros((delay + 1, *leaf.shape), leaf.dtype), shapes)
        pending, issued = buffers
        return cls(state, pending, issued, np.zeros((), np.int32))


def replay_stream(
    adapter: OnlineAdapter,
    state: OnlineState,
    X: Table,
    targets: np.ndarray,
    categories: np.ndarray | None,
    batch_size: int,
    delay: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's outputs and the online outputs. Labels arrive `delay` batches late."""
    row_count = len(targets)
    # With larger values, no label would arrive before the stream ends.
    batch_size, delay = min(batch_size, row_count), min(delay, row_count // batch_size)
    segment_size = max(SEGMENT_ROWS // batch_size, 1) * batch_size
    replay, static_outputs, online_outputs = None, [], []
    for start in range(0, row_count, segment_size):
        segment = slice(start, min(start + segment_size, row_count))
        segment_categories = None if categories is None else categories[segment]
        rows = adapter.rows(take_rows(X, segment), segment_categories)
        batches = _split_batches(rows, targets[segment], batch_size, segment_size)
        replay = replay or _ReplayState.create(state, batches, delay)
        replay, padded_outputs = _replay_batches(replay, batches)
        outputs = np.asarray(padded_outputs).reshape(segment_size, -1)[: segment.stop - start]
        static_outputs.append(adapter.compute_model_outputs(rows))
        online_outputs.append(adapter.answers(outputs))
    return np.concatenate(static_outputs), np.concatenate(online_outputs)


def _split_batches(
    rows: PyTree, targets: np.ndarray, batch_size: int, segment_size: int
) -> _LabeledBatches:
    """Pad to `segment_size` rows, so that all segments share one program."""

    def split_array(array: np.ndarray) -> np.ndarray:
        return pad_rows(array, segment_size).reshape(-1, batch_size, *array.shape[1:])

    valid_counts = split_array(np.ones(len(targets), bool)).sum(axis=1, dtype=np.int32)
    return _LabeledBatches(jax.tree.map(split_array, rows), split_array(targets), valid_counts)


@jit_with_lru_cache
def _replay_batches(
    replay: _ReplayState, batches: _LabeledBatches
) -> tuple[_ReplayState, Shaped[Tensor, "batches rows columns"]]:
    """Predict each batch in order. Batches without valid rows must come last."""

    def run_step(replay: _ReplayState, batch: tuple) -> tuple[_ReplayState, Tensor]:
        outputs = replay.state.predict(batch[0])
        pending, issued = jax.tree.map(
            lambda buffer, new: buffer.at[replay.write_index].set(new),
            (tuple(replay.pending), replay.issued),
            (batch, outputs),
        )
        oldest = jnp.remainder(replay.write_index + 1, len(issued))
        rows, targets, valid_count = jax.tree.map(lambda buffer: buffer[oldest], pending)
        state = replay.state.update(rows, targets, issued[oldest], valid_count)
        return _ReplayState(state, _LabeledBatches(*pending), issued, oldest), outputs

    return lax.scan(run_step, replay, tuple(batches))
