"""The betting game on arrays: the only code that changes wealth.

Every function is elementwise, one bettor per entry. A caller whose coins are vectors supplies
their norms and inner products. docs/theory.md proves the invariant that these rules keep. `where`
stands in for `maximum` and `minimum`, whose care for NaN takes a CPU several instructions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from optax_kt._betting._vector import dot

# Where the adaptive clock starts.
CAUTION = 2.0
# How fast squared coins advance it. At 1, oscillations in a narrow valley die out too slowly.
SQUARE_WEIGHT = 2.0
# The share of its initial wealth that `kt` may bet at first. More would wipe out a network's start.
FIRST_RELEASE = 1 / 16


class Bettor(NamedTuple):
    """One bettor for each entry of the arrays, or a single one whose coins are `Vector`s."""

    wealth: jax.Array
    coin_sum: Any
    square_sum: Any = None  # The clock of an adaptive bettor.
    count: Any = None  # type: ignore[assignment]  # The clock of the lecture's.
    bound: Any = None  # The size of a gradient that makes a whole coin.


class Terms(NamedTuple):
    """The wealth that a bettor starts with, the share of it in play at first, and its cap."""

    initial_wealth: ArrayLike = 1.0
    first_release: float = 1.0
    max_wealth: ArrayLike = jnp.inf


OPEN = Terms()


def bet(bettor: Bettor, terms: Terms = OPEN) -> Any:
    """What the bettor stakes on the next coin."""
    wealth, coin_sum, square_sum, count, _ = bettor
    if square_sum is None:
        return coin_sum * (wealth / (1 + count))
    reserve = terms.initial_wealth * jnp.maximum(1 - terms.first_release * (1 + square_sum), 0)
    clock = CAUTION + SQUARE_WEIGHT * square_sum + abs(coin_sum)
    return coin_sum * ((wealth - reserve) / (1 + clock))


def settle(bettor: Bettor, stake: Any, coin: Any, terms: Terms = OPEN) -> Bettor:
    """The bettor after it has staked `stake` on a `coin` of norm at most 1."""
    wealth, coin_sum, square_sum, count, bound = bettor
    won = wealth + dot(stake, coin)
    # Clamping wealth instead would let the coin sum grow until one reversal took everything.
    allowed = won <= terms.max_wealth
    coin = coin * allowed.astype(won.dtype)
    return Bettor(
        jnp.where(allowed, won, wealth),
        coin_sum + coin,
        None if square_sum is None else square_sum + dot(coin, coin),
        None if count is None else count + 1,
        bound,
    )


class Limits(NamedTuple):
    """The wealth that a bettor starts with, and the most that it may hold."""

    initial_wealth: ArrayLike
    max_wealth: ArrayLike


class Bettors(NamedTuple):
    """A bettor that is given its bound has no `square_sum`; an adaptive one learns the bound."""

    wealth: jax.Array
    coin_sum: Any
    square_sum: jax.Array | None
    bound: jax.Array


def fraction(coin_sum: jax.Array, clock: jax.Array) -> jax.Array:
    """The signed share of its wealth that a KT bettor stakes after `clock` rounds."""
    # A quotient that is used twice would be stored (see `_passes`); a product is not.
    return coin_sum * (1 / (1 + clock)).astype(coin_sum.dtype)


def adaptive_clock(square_sum: jax.Array, coin_sum_norm: jax.Array) -> jax.Array:
    """A clock that small coins barely advance. It keeps the fraction below 1."""
    return CAUTION + SQUARE_WEIGHT * square_sum + coin_sum_norm


def clock(
    count: jax.Array, played: int, square_sum: jax.Array | None, coin_sum_norm: jax.Array
) -> jax.Array:
    """The adaptive clock or, without a `square_sum`, the lecture's: `count + played` rounds."""
    if square_sum is None:
        return count.astype(coin_sum_norm.dtype) + played
    return adaptive_clock(square_sum, coin_sum_norm)


def reserve(square_sum: jax.Array | None, limits: Limits) -> ArrayLike:
    """The initial wealth that an adaptive bettor holds back until it has seen enough coins."""
    if square_sum is None:
        return 0
    share = (1 - FIRST_RELEASE) - FIRST_RELEASE * square_sum
    return limits.initial_wealth * jnp.where(share > 0, share, 0)


def unknown_bound(dtype: DTypeLike) -> float:
    """Stands for the bound until the first nonzero gradient; no learned bound gets this high."""
    return 2.0 ** (jnp.finfo(dtype).maxexp - 1)


def raise_bound(bound: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bound after a gradient of norm `size`, and whether it doubled.

    Doubling, unlike a running maximum, lets one spike cost no more than a factor of two.
    """
    unknown = unknown_bound(bound.dtype)
    doubled = size > bound
    first = (bound == unknown) & (size > 0)
    raised = jnp.where(first, size, 2 * bound)
    raised = jnp.where(raised < unknown / 2, raised, unknown / 2)
    return jnp.where(first | doubled, raised, bound), doubled


def coin_unit(size: jax.Array, bound: jax.Array, doubled: ArrayLike) -> jax.Array:
    """What to divide a gradient by for a coin of norm at most 1, given the raised bound."""
    return jnp.where(doubled | (size > bound), size, bound)


def settle_wealth(
    wealth: jax.Array, winnings: jax.Array, doubled: ArrayLike, limits: Limits
) -> tuple[jax.Array, jax.Array]:
    """Wealth after a round that pays `winnings` (bet times coin), and whether it was refused.

    A round that would win past the cap is refused and counts as no coin. Clamping wealth instead
    would let the coin sum grow until a single reversal took everything.
    """
    won = wealth + winnings
    # Profit is counted in units of the bound, so it halves when the bound doubles.
    won = jnp.where(doubled, (won + limits.initial_wealth) / 2, won)
    refused = won > limits.max_wealth
    return jnp.where(refused, wealth, won), refused


def bail_out(wealth: jax.Array) -> jax.Array:
    """Keeps a bettor that can only bet one way from sinking to 0, where it could never recover."""
    return jnp.maximum(wealth, 1e-15)


def unsettle(
    wealth: jax.Array, gain: jax.Array, held_back: ArrayLike, doubled: ArrayLike, limits: Limits
) -> jax.Array:
    """The wealth in play before a round whose fraction times coin was `gain`, to rounding."""
    won = jnp.where(doubled, 2 * wealth - limits.initial_wealth, wealth)
    return (won - held_back) / (1 + gain)


def record(total: jax.Array, term: jax.Array, doubled: ArrayLike) -> jax.Array:
    """Adds a round to a running sum that is counted in units of the bound."""
    return jnp.where(doubled, (total + term) / 2, total + term)


def unrecord(total: jax.Array, term: jax.Array, doubled: ArrayLike) -> jax.Array:
    """The inverse of `record`, to rounding."""
    return jnp.where(doubled, 2 * total, total) - term
