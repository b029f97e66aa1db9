"""The coin-betting game, in log space. Rounds run along the last axis of `coins`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._betting._bettor import Bettor, bet
from optax_kt.theory._domain import evaluate
from optax_kt.theory._solve import Elementwise, bisect, implicit_root


class Game(NamedTuple):
    """The course of a game, with one entry per round.

    Attributes:
        bets: The signed money staked in the round. It overflows to infinity when wealth does.
        fractions: The signed share of wealth staked in the round.
        log_wealth: The log of the wealth after the round. It has no cap.
    """

    bets: jax.Array
    fractions: jax.Array
    log_wealth: jax.Array


class FixedFraction(NamedTuple):
    """A strategy that stakes the same share of its wealth in every round.

    Attributes:
        fraction: That share, in [-1, 1].
        log_wealth: The log of its wealth after the last round.
    """

    fraction: jax.Array
    log_wealth: jax.Array


def play(coins: ArrayLike, initial_wealth: ArrayLike = 1.0) -> Game:
    """Plays the KT bettor on a sequence of coins.

        fraction_t = (c_1 + ... + c_(t-1)) / t
        bet_t      = fraction_t wealth_(t-1)
        wealth_t   = wealth_(t-1) (1 + fraction_t c_t)

    Source: section 1 of the lecture.

    Args:
        coins: Values in [-1, 1], with rounds along the last axis. Other axes are separate games.
        initial_wealth: The wealth before the first round. It broadcasts against the games.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_kt import theory
        >>> game = theory.play(jnp.array([1, 1, 1, -1]))
        >>> print(*(f"{bet:.3f}" for bet in game.bets))
        0.000 0.500 1.000 1.875
    """
    return evaluate(_play, coins=coins, initial_wealth=initial_wealth)


def best_fixed_fraction(coins: ArrayLike, initial_wealth: ArrayLike = 1.0) -> FixedFraction:
    """The best fraction in hindsight: the b in [-1, 1] that maximizes `eps prod(1 + b c_t)`.

    The arguments are those of `play`. On coins of -1 and 1 the fraction is their mean. Source:
    section 1 of the lecture.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_kt import theory
        >>> best = theory.best_fixed_fraction(jnp.array([1, 1, 1, -1]))
        >>> print(f"{best.fraction:.4f} {jnp.exp(best.log_wealth):.4f}")
        0.5000 1.6875
    """
    return evaluate(_best_fixed_fraction, coins=coins, initial_wealth=initial_wealth)


def log_wealth_regret(coins: ArrayLike) -> jax.Array:
    """How far KT's final log-wealth falls short of that of the best fixed fraction.

        max over b in [-1, 1] of sum ln(1 + b c_t)  -  sum ln(1 + fraction_t c_t)

    Source: section 1 of the lecture.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_kt import theory
        >>> print(f"{theory.log_wealth_regret(jnp.array([1, 1, 1, -1])):.4f}")
        0.9933
    """
    return evaluate(_log_wealth_regret, coins=coins)


def _sums_before(values: jax.Array) -> jax.Array:
    sums = jnp.cumulative_sum(values, axis=-1, include_initial=True)
    return sums[..., :-1]


def _rounds(coins: jax.Array) -> tuple[jax.Array, jax.Array]:
    """KT's fraction in each round, and the log of the factor by which its wealth changes."""
    clock = jax.lax.broadcasted_iota(coins.dtype, coins.shape, coins.ndim - 1)
    fractions = bet(Bettor(jnp.ones_like(coins), _sums_before(coins), count=clock))
    gains = fractions * coins
    # After 2^24 equal coins a float32 fraction rounds to 1, but KT never loses everything.
    ruined = gains <= -1
    return fractions, jnp.where(ruined, -jnp.log1p(clock), jnp.log1p(jnp.where(ruined, 0, gains)))


def _play(coins: jax.Array, initial_wealth: jax.Array) -> Game:
    fractions, growth = _rounds(coins)
    sums = jnp.cumulative_sum(growth, axis=-1, include_initial=True)
    log_wealth = jnp.log(initial_wealth)[..., None] + sums
    wealth = jnp.exp(log_wealth[..., :-1])
    bets = fractions * jnp.where(jnp.isinf(wealth) & (fractions == 0), 0, wealth)
    return Game(bets, fractions, log_wealth[..., 1:])


def _best_fraction(coins: jax.Array) -> jax.Array:
    def slope(b: jax.Array) -> jax.Array:
        return jnp.sum(coins / (1 + b[..., None] * coins), axis=-1)

    def solve(slope: Elementwise, side: jax.Array) -> jax.Array:
        return side * bisect(lambda b: side * slope(side * b) <= 0, jnp.ones_like(side))[0]

    side = jnp.sign(jnp.sum(coins, axis=-1))
    return jnp.where(side * slope(side) > 0, side, implicit_root(slope, side, solve))


def _best_fixed_fraction(coins: jax.Array, initial_wealth: jax.Array) -> FixedFraction:
    best = _best_fraction(coins)
    growth = jnp.sum(jnp.log1p(best[..., None] * coins), axis=-1)
    return FixedFraction(best, jnp.log(initial_wealth) + growth)


def _log_wealth_regret(coins: jax.Array) -> jax.Array:
    # Round by round, because the two totals can be huge and nearly equal.
    best = jnp.log1p(_best_fraction(coins)[..., None] * coins)
    return jnp.sum(best - _rounds(coins)[1], axis=-1)
