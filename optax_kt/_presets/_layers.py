"""Sums and maxima over whole layers."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _views


def positions(tree: Tree) -> jax.Array:
    """For each leaf, the position of its layer's kernel."""
    kernels = np.arange(max(len(jax.tree.leaves(tree)), 1), dtype=np.int32)
    for view in _views.of(tree):
        if view.bias is not None:
            kernels[view.bias.position] = view.kernel.position
    return jnp.array(kernels)


class Layers(NamedTuple):
    """Reduces a tree to a vector with an entry for each leaf, that of its whole layer.

    The positions come from the state, because `shard_map` may have changed the leaves' shapes.
    """

    positions: jax.Array
    anchor: jax.Array
    dtype: DTypeLike

    @classmethod
    def of(cls, params: Tree) -> Layers:
        """For `init`, where the leaves are whole."""
        return cls(positions(params), jnp.zeros(()), _leaves.scalar_dtype(params))

    def kernels(self) -> jax.Array:
        """True for one leaf of each layer."""
        return self.positions == jnp.arange(len(self.positions), dtype=jnp.int32)

    def pool(self, per_leaf: jax.Array, segments: Callable = jax.ops.segment_sum) -> jax.Array:
        return segments(per_leaf, self.positions, len(per_leaf))[self.positions]

    def entries(self, params: Tree) -> jax.Array:
        """The number of weights, from whole leaves."""
        sizes = [float(math.prod(jnp.shape(leaf))) for leaf in jax.tree.leaves(params)]
        return self.pool(jnp.array(sizes or [1], self.dtype))

    def reduce(self, terms: Callable[..., tuple[list, list]], *trees: Tree) -> list[jax.Array]:
        """In one pass over each leaf, the sums and then the maxima of what `terms` returns."""
        leaves = zip(*map(jax.tree.leaves, trees), strict=True)
        sums, maxima = zip(*(_totals(terms, self.anchor, *parts) for parts in leaves), strict=True)

        def pooled(rows: tuple, segments: Callable) -> list[jax.Array]:
            columns = [_leaves.as_vector(column, self.dtype) for column in zip(*rows, strict=True)]
            return [*self.pool(jnp.stack(columns, 1), segments).T] if columns else []

        return pooled(sums, jax.ops.segment_sum) + pooled(maxima, jax.ops.segment_max)


@functools.partial(jax.jit, static_argnums=0)  # Leaves of one shape are traced once.
def _totals(terms: Callable, anchor: jax.Array, *leaves: jax.Array) -> tuple[list, list]:
    sums, maxima = terms(*leaves)
    totals = _reduce.jointly(anchor, sums=sums, maxima=jax.lax.stop_gradient(maxima))
    return totals[: len(sums)], totals[len(sums) :]
