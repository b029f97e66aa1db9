"""The round of coin betting. Coordinates, groups, experts and step sizes all play this one.

`bet` and `settle` are the game. `play` turns a gradient into a coin for them, and learns the
gradients' bound if it is not given. docs/theory.md proves the guarantee.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from optax_kt._betting._vector import divide, dot

# Where the adaptive clock starts.
CAUTION = 2.0
# How fast squared coins advance it. At 1, oscillations in a narrow valley die out too slowly.
SQUARE_WEIGHT = 2.0
# The share of its initial wealth that `kt()` starts with. More would wipe out a network's start.
FIRST_RELEASE = 1 / 16
# It is granted the rest while its square sum grows to this.
RELEASE_TIME = 16.0
# While ahead, it is granted twice as much, until this. Otherwise noise holds it near its start.
GRANT_TIME = 256.0
# A coin of norm 1, to rounding, doubles a learned bound. The gradient that set it stays below.
_WHOLE, _HEADROOM = 1 - 2**-12, 1 + 2**-11


class Bettor(NamedTuple):
    """One bettor for each entry of the arrays, or a single one whose coins are `Vector`s."""

    wealth: jax.Array
    coin_sum: Any
    square_sum: Any = None  # The clock of an adaptive bettor.
    count: Any = None  # type: ignore[assignment]  # The clock of the lecture's.
    bound: Any = None  # The size of a gradient that makes a whole coin.


class Terms(NamedTuple):
    """A bettor's initial wealth, the share of it that it starts with, and its cap."""

    initial_wealth: ArrayLike = 1.0
    first_release: ArrayLike = 1.0
    max_wealth: ArrayLike = jnp.inf


class Slips(NamedTuple):
    """Where a round's coin was not its gradient."""

    clipped: jax.Array
    capped: jax.Array
    missed: jax.Array  # At least the norm of the gradient that the coin sum lacks.


def bet(bettor: Bettor) -> Any:
    """What the bettor stakes on the next coin."""
    wealth, coin_sum, square_sum, clock, _ = bettor
    if square_sum is not None:
        clock = CAUTION + SQUARE_WEIGHT * square_sum + abs(coin_sum)
    return coin_sum * (wealth / (1 + clock))


def settle(bettor: Bettor, stake: Any, coin: Any) -> Bettor:
    """The bettor after it has staked `stake` on a `coin` of norm at most 1."""
    wealth, coin_sum, square_sum, count, bound = bettor
    if square_sum is None:
        count = count + 1
    else:
        square_sum = square_sum + dot(coin, coin)
    return Bettor(wealth + dot(stake, coin), coin_sum + coin, square_sum, count, bound)


def play(bettor: Bettor, gradient: Any, terms: Terms) -> tuple[Any, Bettor, Slips]:
    """A round of `kt` on a finite gradient: the change in the bet, and the new bettor."""
    stake, size = bet(bettor), abs(gradient)
    before = first_bound(bettor, _HEADROOM * size)
    unit = jnp.where(size > before.bound, size, before.bound)
    refused = _wins_past_cap(before, stake, gradient, unit, terms)
    coin = divide(gradient * jnp.where(refused, 0, -1), unit)
    bettor = settle(before, stake, coin)
    if bettor.square_sum is None:
        return bet(bettor) - stake, bettor, _slips(before, bettor, size, coin)

    is_whole = abs(coin) > _WHOLE
    bettor = double_bound(bettor, is_whole, terms)
    bettor = _grant(bettor, dot(coin, coin) * jnp.where(is_whole, 0.5, 1), terms)
    bettor = _lower_bound(bettor, size)
    # Without a coin, a fused multiply-add would still leave a rounding error.
    return (bet(bettor) - stake) * (abs(coin) > 0), bettor, _slips(before, bettor, size, coin)


def unknown_bound(dtype: DTypeLike) -> float:
    """Stands for the bound until the first nonzero gradient; no learned bound gets this high."""
    return 2.0 ** (jnp.finfo(dtype).maxexp - 1)


def _with_bound(bettor: Bettor, condition: jax.Array, bound: jax.Array) -> Bettor:
    bound = jnp.minimum(bound, unknown_bound(bound.dtype) / 2)
    return bettor._replace(bound=jnp.where(condition, bound, bettor.bound))


def first_bound(bettor: Bettor, size: jax.Array) -> Bettor:
    """The first nonzero `size` sets an adaptive bettor's bound."""
    if bettor.square_sum is None:
        return bettor
    return _with_bound(bettor, (bettor.bound == unknown_bound(size.dtype)) & (size > 0), size)


def double_bound(bettor: Bettor, condition: jax.Array, terms: Terms) -> Bettor:
    """Unlike a running maximum, doubling lets one spike cost no more than a factor of two."""
    wealth, coin_sum, square_sum, count, bound = _with_bound(bettor, condition, 2 * bettor.bound)
    # The sums and the profit are counted in units of the bound.
    keep, start = jnp.where(condition, 0.5, 1), terms.first_release * terms.initial_wealth
    wealth = jnp.where(condition, (wealth + start) / 2, wealth)
    return Bettor(wealth, coin_sum * keep, square_sum * keep, count, bound)


def _lower_bound(bettor: Bettor, size: jax.Array) -> Bettor:
    """Takes a lone coin for a spike if the next gradient is far smaller, and clips it after all."""
    is_spike = (bettor.square_sum < 1 + 1 / 256) & (size > 0) & (size < bettor.bound / 16)
    return _with_bound(bettor, is_spike, _HEADROOM * size)


def _grant(bettor: Bettor, evidence: jax.Array, terms: Terms) -> Bettor:
    """Pays for `evidence`, a rise of the square sum: the initial wealth, and more if ahead."""
    is_ahead = bettor.wealth > terms.initial_wealth
    rate = terms.initial_wealth * (1 - terms.first_release) / RELEASE_TIME
    granted = bettor.wealth + evidence * jnp.where(is_ahead, 2 * rate, rate)
    until = jnp.where(is_ahead, GRANT_TIME, RELEASE_TIME)
    is_due = (bettor.square_sum <= until) & (granted <= terms.max_wealth)
    return bettor._replace(wealth=jnp.where(is_due, granted, bettor.wealth))


def _slips(before: Bettor, after: Bettor, size: jax.Array, coin: Any) -> Slips:
    capped, over = (size > 0) & (abs(coin) == 0), size > before.bound
    missed = jnp.where(capped, size, jnp.where(over, size - before.bound, 0))
    # Under a lower bound, the same coin sum stands for less.
    lowered = after.bound < before.bound
    missed += jnp.where(lowered, before.bound * jnp.maximum(abs(after.coin_sum), 1), 0)
    return Slips(over | lowered, capped, missed)


def _wins_past_cap(
    bettor: Bettor, stake: Any, gradient: Any, unit: jax.Array, terms: Terms
) -> jax.Array:
    """Such a coin is no coin: under a clamp, the coin sum would grow until a reversal took all.

    This is `wealth + <stake, coin> > max_wealth`, in a form that needs no coin and cannot overflow.
    """
    share = 1 / terms.max_wealth
    return dot(stake * share, gradient) < (bettor.wealth * share - 1) * unit
