"""The layout of reference rows for neighbour search: blocks of nearby rows, with bounding boxes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int32, Shaped

from jaxcp.kernels.selection import partition
from jaxcp.kernels.simd import WIDTH
from jaxcp.runtime.arrays import Tensor, get_namespace, round_up_size
from jaxcp.runtime.batching.batches import is_traced
from jaxcp.runtime.cpu import compile_kernel
from jaxcp.runtime.pytrees import Module

# The backend implementations skip padding slots, but the pure-JAX reference computes them.
MAX_PADDING_SLOTS = 512
NO_LABEL = -1
SAMPLE_SIZE = 32  # more would choose a split's feature better, and take longer


class References(NamedTuple):
    """An index's rows in their original order. Rows from its `size` on are padding."""

    references: Float32[Tensor, "capacity features"]
    labels: Int32[Tensor, " capacity"]


class NeighborIndex(Module):
    """References in blocks of 32, and blocks in groups of 32, in feature-major order.

    Any order of the references gives the same results. Grouping nearby rows lets a search skip most
    bounding boxes.
    """

    blocks: Float32[Tensor, "blocks features 32"]
    """The first `size` slots are in use. The rest repeat the last used slot."""
    ids: Int32[Tensor, "blocks 32"]
    """Each slot's original row index. A padding slot holds its position, at least `size`."""
    labels: Int32[Tensor, "blocks 32"]
    """A search skips the references that have the query's label."""
    block_boxes: Float32[Tensor, "groups 2 features 32"]
    """The minimum and maximum of each feature in each block."""
    group_boxes: Float32[Tensor, "sets 2 features 32"]
    size: Int32[Tensor, ""]

    @classmethod
    def build(
        cls, references: Float[Tensor, "size features"], labels: Int[Tensor, " size"] | None = None
    ) -> "NeighborIndex":
        """Index finite rows. `labels` must be non-negative, and default to the row indices.

        The index holds NumPy arrays unless the inputs are traced. Traced rows are not reordered,
        since sorting needs concrete values.
        """
        if not references.size or (labels is not None and labels.shape != references.shape[:1]):
            raise ValueError("references is empty, or labels does not have one entry per reference")
        has_tracers = is_traced((references, labels))
        xp = get_namespace(references, labels) if has_tracers else np
        references, size = xp.asarray(references, np.float32), len(references)
        order = xp.arange(size) if has_tracers else order_spatially(references)
        slots = xp.arange(round_up_size(max(size, WIDTH), MAX_PADDING_SLOTS))
        rows = order[xp.minimum(slots, size - 1)]
        ids = xp.where(slots < size, rows, slots).astype(np.int32)
        labels = ids if labels is None else xp.asarray(labels, np.int32)[rows]
        blocks = _to_lanes(references[rows])
        return _make_index(blocks, _to_lanes(ids), _to_lanes(labels), xp.asarray(size, np.int32))

    @property
    def capacity(self) -> int:
        """The number of slots. Indices of equal capacity reuse the same compiled programs."""
        return self.ids.size

    @property
    def n_features(self) -> int:
        return self.blocks.shape[1]

    def restore_order(self) -> References:
        """The references and their labels by id, with the padding last."""
        rows = self.blocks.swapaxes(1, 2).reshape(self.capacity, -1)
        ids, labels = self.ids.ravel(), self.labels.ravel()
        return References(_scatter(rows, ids), _scatter(labels, ids))

    def scale_features(self, weights: Float[Tensor, " features"]) -> "NeighborIndex":
        """The same references with each feature multiplied by a weight, which may be traced."""
        blocks = self.blocks * weights.astype(np.float32)[None, :, None]
        return _make_index(blocks, self.ids, self.labels, self.size)


def _make_index(
    blocks: Float32[Tensor, "blocks features 32"],
    ids: Int32[Tensor, "blocks 32"],
    labels: Int32[Tensor, "blocks 32"],
    size: Int32[Tensor, ""],
) -> NeighborIndex:
    block_boxes = _compute_boxes(blocks, blocks)
    group_boxes = _compute_boxes(block_boxes[:, 0], block_boxes[:, 1])
    return NeighborIndex(blocks, ids, labels, block_boxes, group_boxes, size)


def _compute_boxes(
    lows: Float32[Tensor, "boxes features 32"], highs: Float32[Tensor, "boxes features 32"]
) -> Float32[Tensor, "groups 2 features 32"]:
    corners = [lows.min(axis=-1), highs.max(axis=-1)]
    return _to_lanes(get_namespace(lows).stack(corners, axis=1))


def _to_lanes(rows: Shaped[Tensor, "rows *shape"]) -> Shaped[Tensor, "blocks *shape 32"]:
    xp = get_namespace(rows)
    padded = xp.concatenate([rows, xp.repeat(rows[-1:], -len(rows) % WIDTH, axis=0)])
    return xp.moveaxis(padded.reshape(-1, WIDTH, *rows.shape[1:]), 1, -1).copy()


def _scatter(
    rows: Shaped[Tensor, "slots *shape"], indices: Int32[Tensor, " slots"]
) -> Shaped[Tensor, "slots *shape"]:
    xp = get_namespace(rows, indices)
    return rows[np.argsort(indices)] if xp is np else xp.asarray(rows).at[indices].set(rows)


def order_spatially(references: Float32[np.ndarray, "size features"]) -> Int32[np.ndarray, " size"]:
    """Row indices in the leaf order of a k-d tree whose nodes hold a power of two of blocks."""
    ids = np.arange(len(references), dtype=np.int32)
    _sort_ids(np.ascontiguousarray(references), ids)
    return ids


@compile_kernel
def _sort_ids(
    references: Float32[np.ndarray, "size features"], ids: Int32[np.ndarray, " size"]
) -> None:
    half = WIDTH
    while 2 * half < len(ids):
        half *= 2
    values = np.empty(len(ids), np.float32)
    while half >= WIDTH:
        for start in range(0, len(ids) - half, 2 * half):
            part = ids[start : start + 2 * half]
            feature = _find_widest_feature(references, part[:: max(1, len(part) // SAMPLE_SIZE)])
            for slot in range(len(part)):
                values[slot] = references[part[slot], feature]
            partition(values[: len(part)], part, half)
        half //= 2


@compile_kernel
def _find_widest_feature(
    references: Float32[np.ndarray, "size features"], ids: Int32[np.ndarray, " sample"]
) -> int:
    spread = np.zeros(references.shape[1], np.float32)
    for slot in range(1, len(ids)):
        row, other = ids[slot], ids[slot // 2]
        for feature in range(len(spread)):
            spread[feature] += abs(references[row, feature] - references[other, feature])
    return int(np.argmax(spread))
