"""The coins of a round: an array has one in each entry, and a `Vector` is a single one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_kt._internal import _reduce
from optax_kt._internal._leaves import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """`scale * leaves`, with the arithmetic of one vector: `abs` is its norm.

    With the scale kept apart, multiples of the same leaves share their inner products.
    """

    leaves: list[jax.Array]
    scale: jax.Array
    anchor: jax.Array  # As in `_reduce`.

    def entries(self) -> list[jax.Array]:
        return [self.scale.astype(leaf.dtype) * leaf for leaf in self.leaves]

    def __add__(self, other: Vector) -> Vector:
        leaves = list(map(jnp.add, self.entries(), other.entries(), strict=True))
        return Vector(leaves, jnp.ones_like(self.scale), self.anchor)

    def __sub__(self, other: Vector) -> Vector:
        return self + other * -1

    def __mul__(self, factor: Any) -> Vector:
        return Vector(self.leaves, self.scale * factor, self.anchor)

    def __abs__(self) -> jax.Array:
        square = _reduce.tree_dot(self.leaves, self.leaves, self.anchor)
        return jnp.abs(self.scale) * _reduce.safe_sqrt(square)


def dot(left: Any, right: Any) -> jax.Array:
    """The inner product for each bettor."""
    if isinstance(left, Vector):
        return left.scale * _reduce.tree_dot(left.leaves, right.leaves, left.anchor) * right.scale
    return _reduce.real_product(left, right)


def divide(coin: Any, unit: jax.Array) -> Any:
    """`coin / unit`, for a real `unit`."""
    if isinstance(coin, Vector):
        return Vector(coin.leaves, coin.scale / unit, coin.anchor)
    return _reduce.divide(coin, unit)


def join(parts: Sequence[Any], like: Tree) -> Tree:
    """The arrays of `parts`, in the structure of `like`."""
    leaves = (part.entries() if isinstance(part, Vector) else [part] for part in parts)
    return jax.tree.unflatten(jax.tree.structure(like), [leaf for some in leaves for leaf in some])
