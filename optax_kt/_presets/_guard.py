"""Makes gradients safe to square and average."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._betting import _bettor
from optax_kt._internal import _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree
from optax_kt._internal._passes import stored

# A bound this far above the gradients is halved, so that their squares never underflow.
_STALE = 2.0**-30
# Each change of unit upsets the averages downstream, so it follows the bounds only from this far.
_SLACK = 2.0**10
# Rare large gradients often carry the signal, so only those far above the others are clipped.
_HEADROOM = 4.0


class GuardState(NamedTuple):
    """The state of `guard`.

    Attributes:
        bound: For each leaf, the learned bound on its gradient's entries.
        unit: What all gradients are divided by; 0 until one is nonzero.
        tally: Skipped and clipped entries. Read it through `diagnostics`.
        size: The number of parameters.
    """

    bound: jax.Array
    unit: jax.Array
    tally: _tally.Tally
    size: jax.Array

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]


def guard() -> optax.GradientTransformation:
    """Drops non-finite entries, clips each leaf to a learned bound, and removes the loss's scale.

    The bound doubles when a gradient exceeds it, as in `kt()`. So one spike costs a factor of two,
    while noise that recurs is soon not clipped at all.
    """

    def init(params: Tree) -> GuardState:
        unknown = _bettor.unknown_bound(_leaves.scalar_dtype(params))
        bound = _leaves.per_leaf(params, unknown)
        unit = jnp.zeros((), bound.dtype)
        return GuardState(bound, unit, _tally.empty(), _reduce.make_anchor(params))

    def update(gradients: Tree, state: GuardState, params: Tree = None) -> tuple[Tree, GuardState]:
        leaves, structure = jax.tree.flatten(gradients)
        if not leaves:
            return gradients, state
        skipped, sizes = zip(*(_reduce.survey(leaf, state.size) for leaf in leaves), strict=True)
        size = jnp.stack([size.astype(state.bound.dtype) for size in sizes])
        bound, _ = _bettor.raise_bound(state.bound, _HEADROOM * size)
        limit = jnp.minimum(state.bound, bound)
        clipped = jnp.any(size > limit)
        bound = jnp.where((size > 0) & (size < _STALE * bound), bound / 2, bound)
        largest = jnp.max(jnp.where(bound == _bettor.unknown_bound(bound.dtype), 0, bound))
        unit = jnp.clip(
            jnp.where(state.unit > 0, state.unit, largest), largest / _SLACK, largest * _SLACK
        )
        # A position left inside each leaf's loops would keep XLA from compiling equal ones once.
        limits, scale = stored((list(stored(limit)), 1 / jnp.where(unit > 0, unit, 1)))
        guarded = [_clip(leaf, edge, scale) for leaf, edge in zip(leaves, limits, strict=True)]
        tallies = [_tally.Tally(jnp.stack(skipped).sum(dtype=jnp.int32), clipped, jnp.array(False))]
        state = GuardState(bound, unit, _tally.add(state.tally, tallies), state.size)
        return jax.tree.unflatten(structure, guarded), state

    return optax.GradientTransformation(init, update)


@jax.jit
def _clip(gradient: jax.Array, limit: jax.Array, scale: jax.Array) -> jax.Array:
    real = jnp.finfo(gradient.dtype).dtype
    gradient, limit = _reduce.finite_part(gradient), limit.astype(real)

    def clip(part: jax.Array) -> jax.Array:
        return jnp.clip(part, -limit, limit) * scale.astype(real)

    if jnp.iscomplexobj(gradient):
        return jax.lax.complex(clip(gradient.real), clip(gradient.imag))
    return clip(gradient)
