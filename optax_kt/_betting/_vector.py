"""Lets the round treat several arrays as the one coin of a single bettor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_kt._internal import _reduce


@dataclasses.dataclass(frozen=True)
class Vector:
    """Arrays with the arithmetic of one vector: `abs` is its norm. `anchor` is as in `_reduce`."""

    leaves: list[jax.Array]
    anchor: jax.Array

    def map(self, function: Callable[..., jax.Array], *others: "Vector") -> "Vector":
        leaves = map(function, self.leaves, *(other.leaves for other in others))
        return Vector(list(leaves), self.anchor)

    def __add__(self, other: "Vector") -> "Vector":
        return self.map(jnp.add, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self.map(jnp.subtract, other)

    def __mul__(self, factor: Any) -> "Vector":
        return self.map(lambda leaf: leaf * jnp.asarray(factor, leaf.dtype))

    def __abs__(self) -> jax.Array:
        # Squaring the entries themselves could overflow or underflow.
        entries = (jnp.abs(jax.lax.stop_gradient(leaf)) for leaf in self.leaves)
        peak = jnp.max(jnp.stack([_reduce.peak(leaf, self.anchor) for leaf in entries]))
        scaled = divide(self, jnp.where(peak > 0, peak, 1))
        return jnp.minimum(peak * _reduce.safe_sqrt(dot(scaled, scaled)), jnp.finfo(peak.dtype).max)


def dot(left: Any, right: Any) -> jax.Array:
    """The inner product for each bettor: of two vectors, or of each pair of entries."""
    if isinstance(left, Vector):
        return _reduce.tree_dot(left.leaves, right.leaves, left.anchor)
    return _reduce.real_product(left, right)


def divide(coin: Any, unit: jax.Array) -> Any:
    """`coin / unit`, for a real `unit`."""
    if isinstance(coin, Vector):
        return coin.map(lambda leaf: _reduce.divide(leaf, unit))
    return _reduce.divide(coin, unit)
