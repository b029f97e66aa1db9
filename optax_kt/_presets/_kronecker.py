"""Whitens every layer of a tree in its eigenbases, one batch of matrices after another."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_kt._internal import _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _eigenbasis, _layout, _placement
from optax_kt._presets._eigenbasis import Factor, Factors
from optax_kt._presets._layout import Cut, Matrix

_FIRST_REFRESH = 4
_LONGEST_INTERVAL = 64
_LARGE = 2**16


def init(params: Tree, overrides: _layout.Overrides) -> Any:
    """For each batch, the row and column factors of its matrices."""
    factors, mesh = {}, _placement.mesh_of(params)
    for name, (first, *others) in _layout.batches(params, overrides).items():
        count = (1 + len(others)) * first.sizes()[0]
        factors[name] = _first_factors(count, first.cuts, first.kernel.dtype, mesh)
    # `optax.tree.map_params` calls `init` on a tree without leaves, and needs a leaf in this place.
    return factors or jnp.zeros(())


def _first_factors(count: int, cuts: tuple[Cut, Cut], dtype: Any, mesh: Any) -> Factors:
    def factor(cut: Cut) -> Factor:
        energy = jnp.zeros((count, math.prod(cut)), jnp.finfo(dtype).dtype)
        if cut.length == 1:
            return Factor(energy, None, None)
        basis = jnp.tile(jnp.eye(cut.length, dtype=dtype), (count, cut.blocks, 1, 1))
        return Factor(energy, basis, jnp.zeros_like(basis))

    return _placement.stored(tuple(map(factor, cuts)), mesh)


def stack(batch: list[Matrix], leaves: Mapping[int, jax.Array]) -> jax.Array:
    """The batch's matrices along a first axis, padded to whole blocks."""
    count, _, outputs = sizes = batch[0].sizes()
    kernels = [leaves[m.kernel.position].transpose(sum(m.axes, ())).reshape(sizes) for m in batch]
    matrices = jnp.concatenate(kernels)
    if batch[0].bias is not None:
        biases = [leaves[m.bias.position].reshape(count, 1, outputs) for m in batch if m.bias]
        matrices = jnp.concatenate([matrices, jnp.concatenate(biases)], axis=1)
    gaps = np.subtract([math.prod(cut) for cut in batch[0].cuts], matrices.shape[1:])
    return jnp.pad(matrices, [(0, 0), *((0, gap) for gap in gaps)])


def unstack(batch: list[Matrix], matrices: jax.Array) -> dict[int, jax.Array]:
    """The inverse of `stack`, by leaf position."""
    leaves, (_, inputs, outputs) = {}, batch[0].sizes()
    for (kernel, bias, axes, _), part in zip(batch, jnp.split(matrices, len(batch)), strict=True):
        order = sum(axes, ())
        weights = part[:, :inputs, :outputs].reshape(kernel.lengths(order))
        leaves[kernel.position] = weights.transpose(np.argsort(order))
        if bias is not None:
            leaves[bias.position] = part[:, inputs, :outputs].reshape(bias.shape)
    return leaves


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
        return jax.tree.map(functools.partial(jnp.where, condition), change(tree), tree)

    return jax.lax.cond(_in_any_lane(condition), in_each_lane, lambda same: same, tree)


def _refreshed(factors: Factors) -> Factors:
    return _placement.stored(tuple(map(_eigenbasis.refresh, factors)), _placement.mesh_of(factors))


def _zero_after(earlier: Tree) -> jax.Array | None:
    """A zero that depends on what is large in `earlier`, so that whatever it is added to waits.

    XLA would otherwise work on all matrices at once, and hold several copies of the whole model.
    """
    corners = [x[(0,) * x.ndim] for x in jax.tree.leaves(earlier) if x.size >= _LARGE]
    return (
        0 * _reduce.finite_part(jax.lax.stop_gradient(jnp.stack(corners).sum()).real)
        if corners
        else None
    )


def _wait(array: jax.Array, zero: jax.Array | None) -> jax.Array:
    return array if zero is None else array + zero.astype(array.dtype)


@jax.jit  # Batches of one shape are traced once.
def _learn(gradient: jax.Array, factors: Factors, weight: jax.Array, count: jax.Array) -> Factors:
    mesh = _placement.mesh_of(gradient)
    factors = _placement.stored(factors, mesh)
    if any(factor.basis is not None for factor in factors):
        factors = _when(_is_refresh(count), _refreshed, factors)
    return _placement.stored(_eigenbasis.learn(gradient, factors, weight), mesh)


_step = jax.jit(_eigenbasis.step)


class Leaves(NamedTuple):
    """Lists with an array for each leaf."""

    gradients: list[jax.Array]
    momenta: list[jax.Array]
    weights: list[jax.Array]  # Of the newest gradient in the averages.
    ages: list[jax.Array]


def _whiten(
    batches: dict[str, list[Matrix]], leaves: Leaves, factors: dict, count: jax.Array
) -> tuple[list, dict]:
    def gather(batch: list[Matrix], arrays: list, zero: jax.Array | None) -> jax.Array:
        places = (position for matrix in batch for position in matrix.positions())
        return stack(batch, {i: _wait(arrays[i], zero) for i in places})

    def for_each_matrix(batch: list[Matrix], scalars: list) -> jax.Array:
        own = jnp.stack([scalars[matrix.kernel.position] for matrix in batch])
        return jnp.repeat(own, batch[0].sizes()[0])

    steps: dict[int, jax.Array] = {}
    advanced, turn = {}, None
    for name, batch in batches.items():
        weight, age = (for_each_matrix(batch, clock) for clock in (leaves.weights, leaves.ages))
        gradient = gather(batch, leaves.gradients, turn)
        advanced[name] = sides = _learn(gradient, factors[name], weight, _wait(count, turn))
        learned = _zero_after([side.covariance for side in sides])
        step = _step(
            gather(batch, leaves.momenta, turn if learned is None else learned), sides, age
        )
        steps |= unstack(batch, step)
        turn = _zero_after(step) if step.size >= _LARGE else turn
    return [steps[position] for position in range(len(steps))], advanced


def whiten(
    batches: dict[str, list[Matrix]], leaves: Leaves, factors: dict, count: jax.Array
) -> tuple[list, dict]:
    """The descent steps, and the factors that follow."""
    if batches.keys() != factors.keys():
        raise ValueError(
            "The factors of `auto` were made for `params` of other shapes, or for other "
            "`dimension_numbers`. If `shard_map` has split them, call `update` outside it."
        )
    function = functools.partial(_whiten, batches)
    return _placement.by_the_compiler(function, (leaves.momenta, factors))(leaves, factors, count)
