"""The direction that `auto` bets on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.shard_alike import shard_alike

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._internal._passes import stored
from optax_kt._presets import _blocks, _eigenbasis, _moments
from optax_kt._presets._adam_direction import init_moments
from optax_kt._presets._eigenbasis import Factor, Factors

# A side gets a factor up to the first length (512 and a bias), or the second if it is the shorter.
_ALWAYS_FACTORED = 513
_LONGEST_FACTORED = 2049
_FIRST_REFRESH = 4
_LONGEST_INTERVAL = 64


class KroneckerState(NamedTuple):
    """The state of the Kronecker direction.

    Attributes:
        count: The number of steps taken.
        first_moment: The average gradient in the factors' bases, stored like the parameters.
        second_moment: Likewise its square. Positive once the parameter in that place has had a
            nonzero gradient, and negated until then.
        factors: For each shape of block, the row and column factors of all such blocks.
        size: The number of parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    first_moment: Tree
    second_moment: Tree
    factors: Any
    size: jax.Array


def _init(params: Tree) -> KroneckerState:
    leaves = jax.tree.leaves(params)

    def factors(blocks: list[_blocks.Block]) -> Factors:
        dtype, shape = _leaves.working_dtype(leaves[blocks[0].kernel]), blocks[0].shape

        def factor(length: int) -> Factor | None:
            limit = _LONGEST_FACTORED if length <= min(shape) + 1 else _ALWAYS_FACTORED
            if not 1 < length <= limit:
                return None
            basis = jnp.tile(jnp.eye(length, dtype=dtype), (len(blocks), 1, 1))
            return Factor(basis, jnp.zeros_like(basis))

        return factor(shape[0]), factor(shape[1])

    groups = {name: factors(blocks) for name, blocks in _blocks.find_blocks(params).items()}
    # `optax.tree.map_params` calls `init` on a tree without leaves, and needs a leaf in this place.
    return KroneckerState(
        *init_moments(params), groups or jnp.zeros(()), _reduce.make_anchor(params)
    )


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


def _advance(
    gradients: list, first: list, second: list, factors: dict, count: jax.Array, groups: dict
) -> tuple[list, list, list, dict]:
    """The steps, moments and factors that follow, from lists of leaves."""
    weights = _moments.weights(count, _leaves.scalar_dtype(gradients))
    magnitudes = [jnp.abs(leaf) for leaf in second]
    stacked = {
        name: (_blocks.stack(blocks, first), _blocks.stack(blocks, magnitudes), factors[name])
        for name, blocks in groups.items()
    }
    stacked = _when(
        _is_refresh(count),
        lambda stacked: {name: _eigenbasis.refresh(*group) for name, group in stacked.items()},
        stacked,
    )
    results: tuple[dict, dict, dict] = {}, {}, {}
    advanced = {}
    for name, blocks in groups.items():
        gradient = _blocks.stack(blocks, gradients)
        mean, square, sides = stacked[name]
        *matrices, sides = _eigenbasis.step(gradient, mean, square, sides, weights)
        # A sharding that drifted would make a resumed run round differently.
        advanced[name] = jax.tree.map(lambda *pair: shard_alike(*pair)[0], sides, factors[name])
        for result, matrix in zip(results, matrices, strict=True):
            result.update(_blocks.unstack(blocks, matrix, gradients))

    # The stacks have no useful sharding to pass on.
    steps, first, magnitudes = (
        [shard_alike(result[i], like)[0] for i, like in enumerate(first)] for result in results
    )
    steps = stored(steps)
    # The bases mix entries, but a frozen or unused weight must stay where it is.
    active = [(old > 0) | (gradient != 0) for old, gradient in zip(second, gradients, strict=True)]
    steps = [jnp.where(is_active, step, 0) for is_active, step in zip(active, steps, strict=True)]
    second = [
        jnp.where(is_active, jnp.maximum(new, jnp.finfo(new.dtype).tiny), -new)
        for is_active, new in zip(active, magnitudes, strict=True)
    ]
    return steps, first, second, advanced


def _with_automatic_sharding(advance: Callable, inputs: tuple, count: jax.Array) -> tuple:
    """The products contract over sharded axes, so the compiler has to place them."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(inputs))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return advance(*inputs, count)
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, inputs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(advance, out_sharding=specs)(*inputs, count)


def _update(
    gradients: Tree, state: KroneckerState, params: Tree = None
) -> tuple[Tree, KroneckerState]:
    leaves, structure = jax.tree.flatten(gradients)
    if not leaves:
        return gradients, state
    _reduce.refuse_split(state.size, gradients, "`auto`")
    groups = _blocks.find_blocks(gradients)
    if groups.keys() != state.factors.keys():
        raise ValueError(
            "The factors of `auto` were made for `params` of other shapes. If `shard_map` has "
            "split them, call `update` outside it."
        )
    advance = functools.partial(_advance, groups=groups)
    first, second = jax.tree.leaves(state.first_moment), jax.tree.leaves(state.second_moment)
    inputs = (leaves, first, second, state.factors)
    *trees, factors = _with_automatic_sharding(advance, inputs, state.count)
    steps, first, second = (jax.tree.unflatten(structure, tree) for tree in trees)
    count = optax.safe_increment(state.count)
    return steps, KroneckerState(count, first, second, factors, state.size)


def rotated_adam() -> optax.GradientTransformation:
    """Descent steps at unit rate, for guarded gradients."""
    return optax.GradientTransformation(_init, _update)
