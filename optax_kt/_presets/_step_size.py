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
from optax_kt._presets._guard import YOUTH, GuardState
from optax_kt._presets._layers import Layers, positions
from optax_kt._presets._watch import Sighting

_ANCHOR = 0.1  # Step t enters the anchor with this weight over t, so early steps count most.
_POOLING = 0.25  # The whole model's share in each layer's coin.
_CARRY = 0.75  # The parameters' share when the lead follows a change in the bet.
_FADE = 2  # The bound on the gain falls like this power of the time.
TIMID = 0.3  # This share of the first bet is safe on any gradient, for a while.
_LEAST_BET = 1e-15  # From 0, a bettor that bets only one way could never recover.


class StepSizeState(NamedTuple):
    """The bettors. Each vector has an entry for each leaf; a layer's entries are equal."""

    lead: Tree  # Times `kept`, the parameters minus a slow running average of their real values.
    kept: jax.Array
    wealth: jax.Array
    coin_sum: jax.Array  # Floored at 0.
    square_sum: jax.Array
    bound: jax.Array  # On the layer's gain.
    model_bound: jax.Array  # The same for the whole model, a scalar.
    peak: jax.Array  # The gradient's largest entry. After the first steps, it can rise only slowly.
    overshoot: jax.Array  # From -1 to 1, how far recent moves have ended uphill.
    age: jax.Array  # The steps in which the layer had a gradient.
    first_bet: jax.Array
    step_size: jax.Array  # The bet.
    rate: jax.Array  # What the base's last step was multiplied by.
    entries: jax.Array  # The layer's number of weights.
    layer: jax.Array  # The position of the layer's kernel.
    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState

    def matrices(self) -> jax.Array:
        """How many are being trained. Several make a network."""
        is_matrix = jnp.array([leaf.ndim > 1 for leaf in jax.tree.leaves(self.lead)])
        return jnp.sum(is_matrix & (self.age > 0), dtype=jnp.int32)


class Habits(NamedTuple):
    """What is known about the base. By default, nothing."""

    pace: Callable = jnp.ones_like  # A schedule in each layer's own age.
    lean: Callable = lambda state, distance: 0  # Added to the coins.
    guard: Callable[[Any], GuardState] | None = None  # Finds it in the base's state.


def fraction(coin_sum: jax.Array, square_sum: jax.Array) -> jax.Array:
    """The share of its wealth that `kt()` bets, with a head start that keeps it positive."""
    granted = coin_sum + jnp.sqrt(1 + square_sum)
    return _bettor.bet(_bettor.Bettor(jnp.ones_like(granted), granted, square_sum))


def bettors(
    base: optax.GradientTransformationExtraArgs,
    first_bet: Callable[[Tree], ArrayLike],
    decay: optax.Schedule | None,
    ceiling: ArrayLike,
    habits: Habits,
) -> optax.GradientTransformationExtraArgs:
    """Bets on the rate of `base`, inside `watched`."""

    def init(params: Tree) -> StepSizeState:
        full = functools.partial(_leaves.per_leaf, params)
        bet = jnp.minimum(full(first_bet(params)), full(ceiling))
        zeros = "coin_sum", "square_sum", "bound", "peak", "overshoot", "rate"
        return StepSizeState(
            **{name: full(0) for name in zeros},
            lead=_leaves.working_zeros(params),
            kept=full(1),
            wealth=bet / fraction(full(0), full(0)),
            model_bound=jnp.zeros((), bet.dtype),
            age=full(0).astype(jnp.int32),
            first_bet=jnp.copy(bet),
            step_size=bet,
            entries=Layers.of(params).entries(params),
            layer=positions(params),
            count=jnp.zeros((), jnp.int32),
            inner_state=base.init(_leaves.working_copy(params)),
        )

    def update(
        gradients: Tree, state: StepSizeState, params: Tree, *, sighting: Sighting, **extra: Any
    ) -> tuple[Tree, StepSizeState]:
        extra |= {"sizes": sighting.sizes} if habits.guard else {}
        steps, inner_state = base.update(gradients, state.inner_state, params, **extra)
        guard = habits.guard(inner_state) if habits.guard else None
        news = (guard.fall, guard.recent) if guard else (1, 0)
        settings = 1.0 if decay is None else decay(state.count), ceiling, *news
        outer = state._replace(inner_state=None)
        moves, outer = _play(steps, outer, sighting, settings, habits)
        return moves, outer._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _as_coin(gain: jax.Array, bound: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gain over a bound that fades with time, and that one spike raises only so far."""
    gain = _reduce.finite_part(gain)
    size = jnp.abs(gain)
    followed = jnp.clip(size, bound * time / (time + _FADE), jnp.where(bound > 0, 8 * bound, size))
    unit = jnp.where(size > 0, jnp.maximum(size, followed), 1)
    return gain / unit, jnp.where(size > 0, followed, bound)


def _new_peak(peak: jax.Array, size: jax.Array, age: jax.Array) -> jax.Array:
    """The largest size so far. A spike in the first steps is forgotten, and a later one cut."""
    floor, last = jnp.where(age > 2, peak, 0), jnp.where(peak > 0, peak, size)
    return size.clip(floor, last * (1 + 2 / jnp.maximum(age.astype(size.dtype) - 20, 2)))


def _terms(gradient: jax.Array, moved: jax.Array, lead: jax.Array) -> tuple[list, list]:
    """What to sum over a leaf, and what to take the maximum of."""
    dot = _reduce.real_product
    uphill = dot(gradient, moved)
    way = abs(lead)
    return [-dot(gradient, lead), uphill, abs(uphill), way, jnp.sign(way)], [abs(moved)]


@jax.jit
def _move(step: jax.Array, lead: jax.Array, rate: jax.Array, carry: jax.Array) -> jax.Array:
    return jnp.where(step == 0, 0, _leaves.scaled(rate, step) + _leaves.scaled(carry, lead))


@functools.partial(jax.jit, static_argnames="habits")
def _play(
    steps: Tree, state: StepSizeState, seen: Sighting, settings: tuple, habits: Any
) -> tuple[Tree, StepSizeState]:
    dtype = state.wealth.dtype
    decay, ceiling, fall, recent, reach = (jnp.asarray(x, dtype) for x in (*settings, seen.reach))
    layers, limit = Layers(state.layer, state.count, dtype), jnp.minimum(ceiling, reach / 16)
    lead = optax.tree.add(_leaves.times(state.kept, state.lead), seen.moved)
    totals = layers.reduce(_terms, seen.gradients, seen.moved, lead)
    gain, uphill, spread, way, movers, moved = totals
    size = layers.pool(jax.lax.stop_gradient(seen.sizes), jax.ops.segment_max)
    active = size > 0
    age = jnp.where(active, optax.safe_increment(state.age), state.age)
    time = jnp.maximum(age, 1).astype(dtype)

    # A steep start sets no scale for the run.
    steepness = jnp.where(age < YOUTH, fall, 1)
    peak = _new_peak(state.peak / steepness, size, age)
    is_spent = size < 8 * jnp.finfo(dtype).eps * peak  # It may be rounding error.
    timid = TIMID * state.first_bet

    # What the coin is slow to tell: steps that are too long, or that rounding swallows whole.
    latest = _reduce.finite_part(uphill / jnp.where(spread > 0, spread, 1))
    overshoot = 0.95 * state.overshoot + 0.05 * latest
    drifts = is_spent & (overshoot < -0.6) & (age > 1000) & (state.matrices() > 1)
    setback = jnp.where(seen.retreated, 0.25, jnp.where(drifts | (overshoot > 0.6), 0.98, 1))
    # After a fall, the steps stay about as long as they really were.
    setback = setback.astype(dtype) / jnp.clip(state.step_size / timid, jnp.sqrt(fall), fall)
    # A step that vanishes with its gradient has arrived, and a higher bet would only upset it.
    stuck = (size > recent / 16) & (state.rate > 0) & (moved == 0)
    keep = setback * jnp.where(stuck, 0.5, jnp.where(active, 1 - _ANCHOR / time, 1))

    # The coin: would more of the lead have lowered the loss?
    shrink = jnp.where(fall > 1, setback / steepness, 1)
    own, bound = _as_coin(keep * gain, shrink * state.bound, time)
    total = jnp.sum(keep * gain, where=layers.kernels())
    shared, model_bound = _as_coin(total, shrink.min() * state.model_bound, time.max())
    lean = habits.lean(state._replace(age=age), way / jnp.maximum(movers, 1))
    coin = jnp.clip(own + _POOLING * (shared - own) + lean, -1, 1)
    coin = decay * jnp.where(stuck, 1, jnp.where(active, coin, 0))

    # The round.
    stake, sums = setback * state.step_size, (state.coin_sum, state.square_sum)
    is_barred = drifts | is_spent & (stake >= timid) | (state.step_size >= limit)
    coin = jnp.where(is_barred, jnp.minimum(coin, 0), coin)
    bettor = _bettor.settle(_bettor.Bettor(stake / fraction(*sums), *sums), stake, coin)
    coin_sum = jnp.maximum(bettor.coin_sum, 0)
    share = fraction(coin_sum, bettor.square_sum)
    bet = jnp.clip(bettor.wealth * share, _LEAST_BET, limit)

    # The move: a step at the new bet, and a part of the change in the bet applied to the lead.
    change = jnp.where(stuck | (coin == 0), 1, bettor.wealth * share / stake)
    rate, steps = decay * habits.pace(time) * bet, optax.tree.cast_like(steps, lead)
    moves = _leaves.each(_move, (steps, lead), rate, keep * (change**_CARRY - 1))
    return moves, state._replace(
        lead=lead,
        kept=keep * change ** (1 - _CARRY),
        wealth=bet / share,
        coin_sum=coin_sum,
        square_sum=bettor.square_sum,
        bound=bound,
        model_bound=model_bound,
        peak=jnp.where(active, peak, state.peak),
        overshoot=overshoot,
        age=age,
        step_size=bet,
        rate=rate,
        count=optax.safe_increment(state.count),
    )
