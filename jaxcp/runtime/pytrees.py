"""The base class of jaxcp's pytrees, and a pytree that is flattened only once."""

from typing import Self

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxcp.runtime.devices import to_device


class Module(eqx.Module):
    """An Equinox module with ordinary bound methods.

    Equinox wraps a method in a new pytree at every access, which dominates single-row latency.
    """

    __getattribute__ = object.__getattribute__


@jax.tree_util.register_pytree_node_class
class FlattenedPytree:
    """Caches the leaves for repeated calls of a program, which receives the original pytree."""

    def __init__(self, leaves: list, structure: PyTreeDef) -> None:
        self.leaves = leaves
        self.structure = structure

    @classmethod
    def from_pytree(cls, tree: PyTree) -> Self:
        return cls(*jax.tree.flatten(tree))

    def to_device(self) -> Self:
        """Copy the leaves to the device, so that they are not transferred at every call."""
        return type(self)(to_device(self.leaves), self.structure)

    def tree_flatten(self) -> tuple[list, PyTreeDef]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: PyTreeDef, leaves: list) -> PyTree:
        return jax.tree.unflatten(structure, leaves)
