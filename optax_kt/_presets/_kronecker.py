"""Whitens every layer of a tree in its eigenbases, all layers of one shape at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.shard_alike import shard_alike

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _eigenbasis, _layers
from optax_kt._presets._eigenbasis import Factor, Factors

# A side gets a factor up to the first length (512 and a bias), or the second if it is the shorter.
_ALWAYS_FACTORED = 513
_LONGEST_FACTORED = 2049
_FIRST_REFRESH = 4
_LONGEST_INTERVAL = 64


def identities(blocks: list[_layers.Block], leaves: list) -> Factors:
    """The first row and column factors of blocks of one shape."""
    dtype, shape = _leaves.working_dtype(leaves[blocks[0].kernel]), blocks[0].shape

    def factor(length: int) -> Factor | None:
        limit = _LONGEST_FACTORED if length <= min(shape) + 1 else _ALWAYS_FACTORED
        if not 1 < length <= limit:
            return None
        basis = jnp.tile(jnp.eye(length, dtype=dtype), (len(blocks), 1, 1))
        return Factor(basis, jnp.zeros_like(basis))

    return factor(shape[0]), factor(shape[1])


def init(params: Tree) -> Any:
    """For each shape of block, the row and column factors of all such blocks."""
    leaves, found = jax.tree.leaves(params), _layers.find_blocks(params)
    groups = {name: identities(blocks, leaves) for name, blocks in found.items()}
    # `optax.tree.map_params` calls `init` on a tree without leaves, and needs a leaf in this place.
    return groups or jnp.zeros(())


def _is_refresh(count: jax.Array) -> jax.Array:
    """Four times whenever the count doubles, as the covariances' window grows with it."""
    interval = jnp.minimum(1 << jnp.maximum(29 - jax.lax.clz(count), 0), _LONGEST_INTERVAL)
    return (count >= _FIRST_REFRESH) & (count % interval == 0)


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: jax.Array) -> jax.Array:
    return condition


@_in_any_lane.def_vmap
def _in_any_lane_vmap(lanes: int, batched: list, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(condition.any()), False


def _when(condition: jax.Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)` or `tree`. Under `vmap`, one `cond` alone would always compute the change."""

    def in_each_lane(tree: Tree) -> Tree:
        return jax.lax.cond(condition, change, lambda same: same, tree)

    return jax.lax.cond(_in_any_lane(condition), in_each_lane, lambda same: same, tree)


def _whiten(
    groups: dict,
    gradients: list,
    momenta: list,
    squares: list,
    factors: dict,
    clocks: tuple[jax.Array, ...],
    count: jax.Array,
) -> tuple[list, list, dict]:
    stacked = _when(
        _is_refresh(count),
        lambda stacked: {name: _eigenbasis.refresh(*group) for name, group in stacked.items()},
        {name: (_layers.stack(blocks, squares), factors[name]) for name, blocks in groups.items()},
    )
    results: tuple[dict, dict] = {}, {}
    advanced = {}
    for name, blocks in groups.items():
        *matrices, sides = _eigenbasis.step(
            _layers.stack(blocks, gradients),
            _layers.stack(blocks, momenta),
            *stacked[name],
            *(clock[jnp.array([block.kernel for block in blocks]), None, None] for clock in clocks),
        )
        # A sharding that drifted would make a resumed run round differently.
        advanced[name] = jax.tree.map(lambda *pair: shard_alike(*pair)[0], sides, factors[name])
        for result, matrix in zip(results, matrices, strict=True):
            result.update(_layers.unstack(blocks, matrix, gradients))

    # The stacks have no useful sharding to pass on.
    steps, squares = (
        [shard_alike(result[i], like)[0] for i, like in enumerate(squares)] for result in results
    )
    return steps, squares, advanced


def whiten(
    groups: dict[str, list[_layers.Block]],
    gradients: list,
    momenta: list,
    squares: list,
    factors: dict,
    clocks: tuple[jax.Array, ...],
    count: jax.Array,
) -> tuple[list, list, dict]:
    """The descent steps, mean squares and factors that follow, from lists of leaves.

    `clocks` has the newest gradient's weight and the age, each with an entry for each leaf.
    """
    if groups.keys() != factors.keys():
        raise ValueError(
            "The factors of `auto` were made for `params` of other shapes. If `shard_map` has "
            "split them, call `update` outside it."
        )
    function, kept = functools.partial(_whiten, groups), (momenta, squares, factors)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(kept))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(gradients, *kept, clocks, count)
    # The products contract over sharded axes, so the compiler has to place them.
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, kept)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(gradients, *kept, clocks, count)
