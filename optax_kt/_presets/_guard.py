"""Makes gradients safe to square and average."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._betting import _bettor
from optax_kt._internal import _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree
from optax_kt._presets._layers import Layers

# Averages of gradients this far above all recent ones are stale, and would stall the layer.
_FALL = 2.0**8
# A fall within so many steps shows that the start was steep. Later, the model may just be fitted.
YOUTH = 200
# Each change of unit upsets the averages downstream, so it follows the bound only from this far.
_SLACK = 2.0**10
# Rare large gradients often carry the signal, so only those far above the others are clipped.
_HEADROOM = 4.0
# A bias with less than this share of its kernel's gradient is followed by a normalisation. Its
# gradient is rounding error, which the directions would blow up to full steps.
_ROUNDING = 1e-5


class GuardState(NamedTuple):
    """The state of `guard`. Each vector has an entry for each leaf; a layer's entries are equal.

    Attributes:
        bound: The learned bound on the gradient's entries.
        unit: What the gradient is divided by; 0 until it is nonzero.
        recent: The largest entry of late; it fades like the tenth power of the time, and by a
            fifth in each early step that is far below it.
        fall: By how much the last step lowered the bound and the unit; mostly 1.
        is_vector_bias: Which leaves are a layer's bias with several entries.
        tally: Skipped and clipped entries. Read it through `diagnostics`.
    """

    bound: jax.Array
    unit: jax.Array
    recent: jax.Array
    fall: jax.Array
    is_vector_bias: jax.Array
    tally: _tally.Tally

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]

    def bound_in_units(self) -> jax.Array:
        known = self.unit > 0
        return jnp.where(known, self.bound, 0) / jnp.where(known, self.unit, 1)


def init(params: Tree) -> GuardState:
    unknown = _bettor.unknown_bound(_leaves.scalar_dtype(params))
    bound, unit, recent, fall = (_leaves.per_leaf(params, start) for start in (unknown, 0, 0, 1))
    is_vector = [math.prod(jnp.shape(leaf)) > 1 for leaf in jax.tree.leaves(params)]
    is_vector_bias = ~Layers.of(params).kernels() & jnp.array(is_vector or [False])
    return GuardState(bound, unit, recent, fall, is_vector_bias, _tally.empty())


def made_finite(
    gradients: Tree, state: GuardState, anchor: jax.Array
) -> tuple[Tree, jax.Array, GuardState]:
    """The gradients without their non-finite entries, each leaf's largest, and the new tally."""
    surveys = [_reduce.survey(leaf, anchor) for leaf in jax.tree.leaves(gradients)]
    if not surveys:
        return gradients, state.bound, state
    counts, peaks = zip(*surveys, strict=True)
    skipped = _leaves.as_vector(counts, jnp.int32)
    sizes = _leaves.as_vector(peaks, state.bound.dtype)
    seen = _tally.empty()._replace(skipped=skipped.sum(dtype=jnp.int32))
    tally = _tally.add(state.tally, [seen])
    return jax.tree.map(_reduce.finite_part, gradients), sizes, state._replace(tally=tally)


def guard(
    gradients: list[jax.Array], state: GuardState, layers: Layers, age: jax.Array, own: jax.Array
) -> tuple[list[jax.Array], jax.Array, GuardState]:
    """The guarded gradients, which layers had one, and the new state.

    The gradients are finite, and `own` has each leaf's largest entry. This clips each layer to a
    learned bound, and removes the layer's scale.

    The bound doubles when a gradient exceeds it, as in `kt()`. So one spike costs a factor of two,
    while noise that recurs is soon not clipped at all. If the gradients stay far below it, the
    bound and the unit fall together, so that old gradients count for less downstream.
    """
    size = layers.pool(own, jax.ops.segment_max)
    is_noise = state.is_vector_bias & (own < _ROUNDING * size)
    unknown = _bettor.unknown_bound(size.dtype)
    is_first = (state.bound == unknown) & (size > 0)
    raised = jnp.minimum(jnp.where(is_first, _HEADROOM * size, 2 * state.bound), unknown / 2)
    bound = jnp.where(is_first | (_HEADROOM * size > state.bound), raised, state.bound)
    limit = jnp.minimum(state.bound, bound)

    fade = jnp.where(size > 0, 1 - 10 / (age.astype(size.dtype) + 300), 1)
    fade = jnp.where((size > 0) & (age < YOUTH) & (size < state.recent / _FALL), 0.8, fade)
    recent = jnp.maximum(jnp.minimum(size, bound / _HEADROOM), fade * state.recent)
    has_room = (size > 0) & (bound > _FALL * _SLACK**2 * jnp.finfo(bound.dtype).tiny)
    fall = jnp.where(has_room & (recent < bound / (_HEADROOM * _FALL)), _FALL, jnp.ones_like(size))
    bound, unit = bound / fall, state.unit / fall
    known = jnp.where(bound == unknown, 0, bound)
    unit = jnp.clip(jnp.where(unit > 0, unit, known), known / _SLACK, known * _SLACK)
    scale = jnp.where(is_noise, 0, 1 / jnp.where(unit > 0, unit, 1))
    guarded = list(
        map(_clip, gradients, _leaves.entries(limit), _leaves.entries(scale), strict=True)
    )
    tally = state.tally._replace(clipped=state.tally.clipped | jnp.any(size > limit))
    return guarded, size > 0, GuardState(bound, unit, recent, fall, state.is_vector_bias, tally)


@jax.jit
def _clip(gradient: jax.Array, limit: jax.Array, scale: jax.Array) -> jax.Array:
    real = jnp.finfo(gradient.dtype).dtype
    limit = limit.astype(real)

    def clip(part: jax.Array) -> jax.Array:
        return jnp.clip(part, -limit, limit) * scale.astype(real)

    if jnp.iscomplexobj(gradient):
        return jax.lax.complex(clip(gradient.real), clip(gradient.imag))
    return clip(gradient)
