"""A KT bettor for each layer, whose bet is its step size. docs/step-size.md explains it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._betting import _bettor
from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _layers
from optax_kt._presets._watch import Sighting

_ANCHOR = 0.25  # Step t enters the anchor with this weight over t, so early steps count most.
_POOLING = 0.25  # The whole model's share in each layer's coin.
_CARRY = 0.75  # The parameters' share when the lead follows a change in the bet.
_FADE = 2  # The bound on the gain falls like this power of the time.


class StepSizeState(NamedTuple):
    """The bettors. Each vector has an entry for each leaf; a layer's entries are equal.

    Attributes:
        lead: The parameters minus the anchor, a slow running average of their real values.
        wealth: What each bettor owns.
        coin_sum: The sum of its coins, floored at 0.
        square_sum: The sum of their squares.
        bound: The learned bound on the layer's gain.
        model_bound: The same for the whole model, a scalar.
        peak: The largest entry of the gradient so far, apart from single spikes.
        overshoot: From -1 to 1, how far recent moves have ended uphill.
        stride: The typical size of an entry's recent moves, before any schedule.
        age: The number of steps in which the layer had a gradient.
        step_size: The bet.
        rate: What the base's last step was multiplied by.
        layer: The position of the layer's kernel.
        count: The number of steps taken, a scalar.
        inner_state: The base optimizer's state.
    """

    lead: Tree
    wealth: jax.Array
    coin_sum: jax.Array
    square_sum: jax.Array
    bound: jax.Array
    model_bound: jax.Array
    peak: jax.Array
    overshoot: jax.Array
    stride: jax.Array
    age: jax.Array
    step_size: jax.Array
    rate: jax.Array
    layer: jax.Array
    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState


def fraction(coin_sum: jax.Array, square_sum: jax.Array) -> jax.Array:
    """The fraction of `kt()`, with a head start that keeps it positive."""
    granted = coin_sum + jnp.sqrt(1 + square_sum)
    return _bettor.fraction(granted, _bettor.adaptive_clock(square_sum, granted))


def bettors(
    base: optax.GradientTransformationExtraArgs,
    first_bet: Callable[[Tree], ArrayLike],
    decay: optax.Schedule | None,
    ceiling: ArrayLike,
    pace: Callable[[jax.Array], jax.Array] = jnp.ones_like,
    strides: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Bets on the rate of `base`, inside `watched`.

    `pace` is a schedule in each layer's own age. No bet exceeds `strides` typical recent moves.
    """

    def init(params: Tree) -> StepSizeState:
        full = functools.partial(_leaves.per_leaf, params)
        bet = jnp.minimum(full(first_bet(params)), full(ceiling))
        return StepSizeState(
            lead=_leaves.working_zeros(params),
            wealth=bet / fraction(full(0), full(0)),
            **{
                name: full(0)
                for name in ("coin_sum", "square_sum", "bound", "peak", "overshoot", "rate")
            },
            model_bound=jnp.zeros((), bet.dtype),
            stride=jnp.copy(bet),
            age=full(0).astype(jnp.int32),
            step_size=bet,
            layer=_layers.positions(params),
            count=jnp.zeros((), jnp.int32),
            inner_state=base.init(_leaves.working_copy(params)),
        )

    def update(
        gradients: Tree, state: StepSizeState, params: Tree, *, sighting: Sighting, **extra: Any
    ) -> tuple[Tree, StepSizeState]:
        steps, inner_state = base.update(gradients, state.inner_state, params, **extra)
        limit = jnp.asarray(ceiling, state.stride.dtype)
        if strides is not None:
            limit = jnp.minimum(limit, strides * state.stride)
        settings = 1.0 if decay is None else decay(state.count), limit
        outer = state._replace(inner_state=None)
        moves, outer = _play(gradients, steps, outer, sighting, settings, pace)
        return moves, outer._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _as_coin(gain: jax.Array, bound: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gain over a bound that fades with time, and that one spike raises only so far."""
    gain = _reduce.finite_part(gain)
    size = jnp.abs(gain)
    followed = jnp.clip(size, bound * time / (time + _FADE), jnp.where(bound > 0, 8 * bound, size))
    unit = jnp.where(size > 0, jnp.maximum(size, followed), 1)
    return gain / unit, jnp.where(size > 0, followed, bound)


@functools.partial(jax.jit, static_argnames="pace")
def _play(
    gradients: Tree, steps: Tree, state: StepSizeState, seen: Sighting, settings: tuple, pace: Any
) -> tuple[Tree, StepSizeState]:
    each, dtype = jax.tree.map, state.wealth.dtype
    decay, limit, reach = (jnp.asarray(x, dtype) for x in (*settings, seen.reach))
    layers, limit = _layers.Layers(state.layer, state.count, dtype), jnp.minimum(limit, reach / 16)
    size = layers.max(each(jnp.abs, gradients))
    active = size > 0
    age = jnp.where(active, optax.safe_increment(state.age), state.age)
    time = jnp.maximum(age, 1).astype(dtype)

    # What the coin is slow to tell: steps that are too long, or that rounding swallows whole.
    uphill = each(_reduce.real_product, gradients, seen.moved)
    spread = layers.sum(each(jnp.abs, uphill))
    latest = _reduce.finite_part(layers.sum(uphill) / jnp.where(spread > 0, spread, 1))
    overshoot = 0.95 * state.overshoot + 0.05 * latest
    setback = jnp.where(seen.retreated, 0.25, jnp.where(overshoot > 0.6, 0.98, 1)).astype(dtype)
    stuck = active & (state.rate > 0) & (layers.max(each(jnp.abs, seen.moved)) == 0)

    # The coin: would more of the lead have lowered the loss?
    keep = setback * jnp.where(stuck, 0.5, jnp.where(active, 1 - _ANCHOR / time, 1))
    lead = _leaves.times(keep, optax.tree.add(state.lead, seen.moved))
    gains = -layers.each(each(_reduce.real_product, gradients, lead))
    own, bound = _as_coin(layers.pool(gains), state.bound, time)
    shared, model_bound = _as_coin(gains.sum(), state.model_bound, time.max())
    coin = decay * jnp.where(stuck, 1, jnp.where(active, own + _POOLING * (shared - own), 0))

    # The round. There is no winning past the limit, or on a gradient that is down to rounding.
    peak = size.clip(
        jnp.where(age > 2, state.peak, 0), 2 * jnp.where(state.peak > 0, state.peak, size)
    )
    is_spent = size < 8 * jnp.finfo(dtype).eps * peak
    coin = jnp.where(is_spent | (state.step_size >= limit), jnp.minimum(coin, 0), coin)
    old_bet = setback * state.step_size
    wealth = setback * state.wealth + old_bet * coin
    coin_sum, square_sum = jnp.maximum(state.coin_sum + coin, 0), state.square_sum + coin**2
    share = fraction(coin_sum, square_sum)
    bet = _bettor.bail_out(jnp.minimum(wealth * share, limit))

    # The move: a step at the new bet, and a part of the change in the bet applied to the lead.
    change, schedule = (
        jnp.where(stuck | (coin == 0), 1, wealth * share / old_bet),
        decay * pace(time),
    )
    steps, carried = optax.tree.cast_like(steps, lead), _leaves.times(change**_CARRY - 1, lead)
    moves = optax.tree.add(_leaves.times(schedule * bet, steps), carried)
    moves = each(lambda move, step: jnp.where(step == 0, 0, move), moves, steps)

    # The stride forgets faster than Adam's mean square, so a fit does not drift into instability.
    moving = layers.sum(each(lambda move: move != 0, moves)) * schedule**2
    latest = layers.sum(each(_reduce.real_product, moves, moves)) / jnp.maximum(moving, 1e-12)
    weight = jnp.where(active & (moving > 0), 7 / jnp.minimum(time + 7, 15_000), 0)
    return moves, state._replace(
        lead=_leaves.times(change ** (1 - _CARRY) * jnp.minimum(limit / (wealth * share), 1), lead),
        wealth=bet / share,
        coin_sum=coin_sum,
        square_sum=square_sum,
        bound=bound,
        model_bound=model_bound,
        peak=jnp.where(active, peak, state.peak),
        overshoot=overshoot,
        stride=jnp.sqrt((1 - weight) * state.stride**2 + weight * latest + 1e-30),
        age=age,
        step_size=bet,
        rate=schedule * bet,
        count=optax.safe_increment(state.count),
    )
