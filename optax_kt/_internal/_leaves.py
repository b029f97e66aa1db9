"""Dtypes of state, and arithmetic on trees that keeps them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

Tree = Any


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives an array, a `ShapeDtypeStruct` or a Python number."""
    return jax.dtypes.result_type(leaf)


def working_dtype(leaf: Any) -> Any:
    """The leaf's dtype, but float32 or wider: half-precision sums freeze within 256 steps."""
    dtype = dtype_of(leaf)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def real_dtype(leaf: Any) -> Any:
    """The real counterpart of the leaf's working dtype."""
    return jnp.finfo(working_dtype(leaf)).dtype


def scalar_dtype(tree: Tree) -> Any:
    """A real dtype wide enough for state that all the leaves share."""
    dtypes = map(real_dtype, jax.tree.leaves(tree))
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=jnp.dtype(jnp.float32))


def narrowest_dtype(tree: Tree) -> DTypeLike:
    """The dtype of the least precise leaf."""
    dtypes = map(dtype_of, jax.tree.leaves(tree))
    return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps), default=jnp.float32)


def reach(dtype: DTypeLike) -> float:
    """How far a bet may take parameters of this dtype.

    Updates are differences of bets, so a peak bet leaves a rounding offset of its size times the
    dtype's resolution. Within this reach, later bets can cancel the offset.
    """
    return {32: 1e8, 64: 1e16}.get(jnp.finfo(dtype).bits, 1e4)


def working_zeros(tree: Tree) -> Tree:
    """Fresh zeros, sharded like `tree`."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(leaf)), tree)


def real_zeros(tree: Tree) -> Tree:
    """Like `working_zeros`, but real also where `tree` is complex."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, real_dtype(leaf)), tree)


def working_copy(tree: Tree) -> Tree:
    """`tree` in buffers of its own, so that params and state can both be donated."""

    def copy(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return working_zeros(leaf)
        return jnp.array(leaf, working_dtype(leaf))

    return jax.tree.map(copy, tree)


def scaled(factor: jax.Array, tree: Tree) -> Tree:
    """`factor * tree`, in each leaf's own dtype."""
    return jax.tree.map(lambda leaf: factor.astype(leaf.dtype) * leaf, tree)


def as_vector(scalars: Iterable[jax.Array], dtype: DTypeLike) -> jax.Array:
    """The scalars in one array. XLA would otherwise repeat its sum in each kernel that needs it."""
    return jax.lax.optimization_barrier(jnp.stack([scalar.astype(dtype) for scalar in scalars]))


def entries(vector: jax.Array) -> list[jax.Array]:
    """The entries, at indices that XLA cannot fold.

    It then compiles one kernel for all leaves of a shape, and not one for each constant index.
    """
    return [
        jax.lax.dynamic_index_in_dim(vector, i, keepdims=False, allow_negative_indices=False)
        for i in _indices(len(vector))
    ]


@functools.partial(jax.jit, static_argnums=0)
def _indices(count: int) -> list[jax.Array]:
    index, one = jax.lax.optimization_barrier((jnp.int32(-1), jnp.int32(1)))
    return [index := jax.lax.div(index + 1, one) for _ in range(count)]


def each(function: Callable, trees: tuple, *vectors: jax.Array) -> Tree:
    """`function` of each leaf of the trees, and of that leaf's entry in each vector."""
    results = map(function, *map(jax.tree.leaves, trees), *map(entries, vectors), strict=True)
    return jax.tree.unflatten(jax.tree.structure(trees[0]), results)


def times(factors: jax.Array, tree: Tree) -> Tree:
    """Each leaf times its own entry of `factors`."""
    return each(lambda leaf, factor: scaled(factor, leaf), (tree,), factors)


def combined(a: jax.Array, b: jax.Array, left: Tree, right: Tree) -> Tree:
    """`a * left + b * right`."""
    return optax.tree.add(scaled(a, left), scaled(b, right))


def per_leaf(tree: Tree, value: Any) -> jax.Array:
    """One entry for each leaf. As an array, `optax.tree.map_params` cannot take it for params."""
    return jnp.full(max(len(jax.tree.leaves(tree)), 1), value, scalar_dtype(tree))
