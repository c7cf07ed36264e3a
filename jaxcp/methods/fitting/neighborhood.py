"""Nearest neighbours in a sample, with residuals that do not leak the query row's target."""

import functools
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcp.kernels.masked_means import compute_masked_means
from jaxcp.kernels.neighbors import NeighborIndex, Neighbors, search_neighbors
from jaxcp.methods.base import Sample
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.models.base import Model, ModelInputs
from jaxcp.runtime.arrays import Tensor, get_namespace, pad_rows
from jaxcp.runtime.batching.batches import map_rows, take_batch_rows
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.pytrees import Module


class Neighborhood(Module):
    """Finds the reference rows that are nearest in standardised features."""

    standardizer: Standardizer
    axes: Float[Tensor, "features coordinates"] | None
    """The projection to search in, or None if the search uses all features."""
    index: NeighborIndex
    coordinate_weights: Float[Tensor, " coordinates"] | None = None
    """Additional, differentiable scale factors in the distance."""

    @classmethod
    def from_sample(
        cls,
        sample: Sample,
        references: Int[np.ndarray, " references"],
        standardizer: Standardizer,
        axes: Float[np.ndarray, "features coordinates"] | None = None,
    ) -> Self:
        """Index the rows `references` of `sample`. Neighbour ids are positions in `references`."""
        coordinates = _project_features(standardizer(sample.rows.features[references]), axes)
        return cls(standardizer, axes, NeighborIndex.build(coordinates, sample.groups[references]))

    def compute_coordinates(
        self, features: Float[Tensor, "rows features"]
    ) -> Float[Tensor, "rows coordinates"]:
        return _project_features(self.standardizer(features), self.axes)

    def find_neighbors(
        self,
        coordinates: Float[Array, "rows coordinates"],
        k: int,
        active_k: Int[Tensor, ""] | None = None,
    ) -> Neighbors:
        """Search for new rows. Neighbours from rank `active_k` on have infinite distance."""
        if self.coordinate_weights is None:
            return search_neighbors(self.index, coordinates, k=k, active_k=active_k)
        # The search is not differentiable, so the distances to its results are recomputed.
        weights = jnp.asarray(self.coordinate_weights)
        scaled = self.index.scale_features(lax.stop_gradient(weights))
        result = search_neighbors(scaled, coordinates * weights[None], k=k, active_k=active_k)
        references = jnp.asarray(self.index.restore_order().references)
        offsets = (references[result.ids] - coordinates[:, None]) * weights[None, None]
        is_found = jnp.isfinite(result.squared_distances)
        return Neighbors(jnp.where(is_found, jnp.square(offsets).sum(axis=-1), jnp.inf), result.ids)

    def find_sample_neighbors(self, sample: Sample, k: int) -> Neighbors:
        """Search for the rows of `sample`, excluding references in each row's group."""
        coordinates = self.compute_coordinates(sample.rows.features)
        index, groups = to_device(self.index), sample.groups.astype(np.int32)
        return map_rows(search_neighbors, index, coordinates, groups, values_per_row=2 * k, k=k)

    def pad_to_capacity(
        self, values: Float[np.ndarray, "references *shape"]
    ) -> Float[np.ndarray, "capacity *shape"]:
        """Pad per-reference `values` to the capacity of the index."""
        return pad_rows(values, self.index.capacity)


class PairResiduals:
    """Residuals of reference rows, from only the trees that also exclude the query row.

    A neighbour's out-of-bag residual comes partly from trees trained on the query row, so it leaks
    that row's target. So does its residual from another fold. No fold model excludes rows of two
    folds, so a query row gets the residuals of the model that excluded it, even if that model was
    trained on the neighbour. Held-out rows have no such leak.
    """

    def __init__(
        self, sample: Sample, references: Int[np.ndarray, " references"], neighborhood: Neighborhood
    ) -> None:
        self.sample = sample
        self.residuals = sample.residuals[references]
        if sample.unseen_by is not None:
            model = sample.rows.model.strip_training_state()
            columns = sample.rows.inputs, sample.targets, sample.out_of_bag
            selected = take_batch_rows(columns, references)
            by_member = map_rows(_compute_member_residuals, model, *selected)
            self.by_member = to_device(neighborhood.pad_to_capacity(by_member))

    def compute_neighbor_residuals(
        self, ids: Int[np.ndarray, "rows k"]
    ) -> Float[np.ndarray, "rows k"]:
        """Return the residual of `ids[i, j]` for query row `i`; NaN if no tree excludes both."""
        if self.sample.unseen_by is None:
            return self.residuals[ids]
        return map_rows(compute_masked_means, self.by_member, ids, self.sample.unseen_by)

    def compute_reference_errors(self, partner_count: int) -> Float[np.ndarray, " references"]:
        """Return each reference's absolute residual for new rows; NaN if no tree provides one.

        A pair of rows has fewer out-of-bag trees than one row, so its residuals are larger. New
        rows must get errors as large as calibration rows did, or small forests would undercover.
        The error is therefore averaged over pairs with `partner_count` random rows.
        """
        masks = self.sample.unseen_by
        if masks is None:
            return np.abs(self.residuals)
        ids = np.arange(len(self.residuals), dtype=np.int32)[:, None]
        generator = np.random.default_rng(self.sample.seed)
        partners = generator.integers(len(masks), size=(partner_count, len(ids)))
        compute_means = functools.partial(map_rows, compute_masked_means, self.by_member, ids)
        errors = np.abs([compute_means(masks[rows])[:, 0] for rows in partners])
        with np.errstate(invalid="ignore"):
            return np.nansum(errors, axis=0) / np.isfinite(errors).sum(axis=0, dtype=np.float32)


def _project_features(
    standardized: Float[Tensor, "rows features"], axes: Float[Tensor, "features coordinates"] | None
) -> Float[Tensor, "rows coordinates"]:
    if axes is None:
        return standardized
    if get_namespace(standardized) is np:
        return standardized @ np.asarray(axes)
    return jnp.dot(standardized, axes, precision="highest")


def _compute_member_residuals(
    model: Model,
    inputs: ModelInputs,
    targets: Float[Array, " rows"],
    out_of_bag: Bool[Array, "rows members"] | None,
) -> Float[Array, "rows members"]:
    residuals = targets[:, None] - model.predict_members(inputs)
    return residuals if out_of_bag is None else jnp.where(out_of_bag, residuals, jnp.nan)
