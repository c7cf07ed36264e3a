"""Runs row-wise code on a user's mesh, where JAX tracks the sharding of each array."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

Tree = TypeVar("Tree")


def mark_varying_like(tree: Tree, others: PyTree) -> Tree:
    """Mark `tree` as varying over the `shard_map` axes over which `others` vary.

    `check_vma` requires this of a loop's initial state and of branch results. Outside `shard_map`
    it has no effect.
    """

    def get_varying_axes(array: jax.Array) -> frozenset:
        return jax.typeof(array).manual_axis_type.varying

    def mark_array(array: jax.Array) -> jax.Array:
        return lax.pcast(array, tuple(axes - get_varying_axes(array)), to="varying")

    axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(others)))
    return jax.tree.map(mark_array, tree) if axes else tree


def get_user_mesh(rows: jax.Array) -> AbstractMesh | None:
    """The mesh of `jax.set_mesh`, or else the mesh of `rows` if it has explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh
    mesh = jax.typeof(rows).sharding.mesh
    return mesh if mesh.explicit_axes else None


def disable_user_mesh() -> contextlib.AbstractContextManager:
    """Disable `jax.set_mesh` in a `with` block whose results go to the host."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def map_shards(function: Callable, shared: PyTree, rows: PyTree) -> PyTree:
    """Compute `function(shared, rows)`, separately on each shard if the mesh has explicit axes."""
    first_leaf = jax.tree.leaves(rows)[0]
    mesh = get_user_mesh(first_leaf)
    if mesh is None or not mesh.explicit_axes:
        return function(shared, rows)
    replicated, by_row = PartitionSpec(), PartitionSpec(jax.typeof(first_leaf).sharding.spec[0])
    shared = jax.reshard(shared, NamedSharding(mesh, replicated))
    rows = jax.reshard(rows, NamedSharding(mesh, by_row))
    specs = replicated, by_row
    run = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=by_row, check_vma=False)
    return run(shared, rows)
