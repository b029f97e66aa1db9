"""One bettor for each entry of an array, updated in place (see `_passes`)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._betting import _bettor, _marks
from optax_kt._betting._bettor import Bettors, Limits
from optax_kt._internal import _tally
from optax_kt._internal._passes import new_pass
from optax_kt._internal._reduce import divide, finite_part, real_product


@jax.jit
def play(
    gradient: jax.Array, bettors: Bettors, count: jax.Array, limits: Limits
) -> tuple[jax.Array, Bettors, _tally.Tally | None]:
    """The change in the bets, the new bettors, and a tally unless their bound carries it."""
    wealth, coin_sum, square_sum, bound = bettors
    learns = square_sum is not None
    limits = Limits(*(jnp.asarray(limit, wealth.dtype) for limit in limits))

    def fraction(coin_sum: jax.Array, square_sum: jax.Array | None, played: int) -> jax.Array:
        clock = _bettor.clock(count, played, square_sum, jnp.abs(coin_sum))
        return _bettor.fraction(coin_sum, clock)

    def read_coin(
        gradient: jax.Array, bound: jax.Array, settled: jax.Array | None = None
    ) -> tuple[jax.Array, ArrayLike]:
        """The coin and whether the bound doubled, from the new bound and, if known, new wealth."""
        gradient = finite_part(gradient.astype(coin_sum.dtype))
        doubled = _marks.was_doubled(bound) if learns else False
        bound = _marks.plain_bound(bound) if learns else bound.astype(wealth.dtype)
        coin = divide(-gradient, _bettor.coin_unit(jnp.abs(gradient), bound, doubled))
        if settled is not None:
            coin = jnp.where(_marks.was_refused(settled, limits.max_wealth), 0, coin)
        return coin, doubled

    if learns:
        entries = gradient.astype(coin_sum.dtype)
        size = jnp.abs(finite_part(entries))
        raised, grew = _bettor.raise_bound(_marks.plain_bound(bound), size)
        near_cap = wealth > limits.max_wealth / 2
        bound = _marks.mark_bound(raised, bound, ~jnp.isfinite(entries), grew, near_cap)
        gradient, bound = new_pass((gradient, bound))

    coin, doubled = read_coin(gradient, bound)
    gain = real_product(fraction(coin_sum, square_sum, 0), coin)
    winnings = gain * (wealth - _bettor.reserve(square_sum, limits))
    wealth, refused = _bettor.settle_wealth(wealth, winnings, doubled, limits)
    wealth = _marks.mark_refusal(wealth, refused, limits.max_wealth)

    settled = new_pass((gradient, bound, wealth))
    coin_sum = _bettor.record(coin_sum, *read_coin(*settled))

    if square_sum is not None:
        settled = new_pass(settled)
        coin, doubled = read_coin(*settled)
        square_sum = _bettor.record(square_sum, real_product(coin, coin), doubled)

    # The old state is overwritten by now, so the old bet comes from undoing the round.
    settled, new_sum, new_squares = new_pass((settled, coin_sum, square_sum))
    coin, doubled = read_coin(*settled)
    old_squares = None
    if new_squares is not None:
        old_squares = _bettor.unrecord(new_squares, real_product(coin, coin), doubled)
    old_fraction = fraction(_bettor.unrecord(new_sum, coin, doubled), old_squares, 0)
    gain, held_back = real_product(old_fraction, coin), _bettor.reserve(old_squares, limits)
    was_in_play = _bettor.unsettle(settled[2], gain, held_back, doubled, limits)
    in_play = settled[2] - _bettor.reserve(new_squares, limits)
    move = fraction(new_sum, new_squares, 1) * in_play.astype(coin.dtype)
    move -= old_fraction * was_in_play.astype(coin.dtype)

    bettors = Bettors(wealth, coin_sum, square_sum, bound)
    if learns:  # A fused multiply-add would leave a rounding error where nothing happened.
        return jnp.where(coin == 0, 0, move), bettors, None
    gradient, given, new_wealth = new_pass(settled)
    gradient = gradient.astype(coin_sum.dtype)
    clipped = jnp.abs(finite_part(gradient)) > given.astype(wealth.dtype)
    refused = _marks.was_refused(new_wealth, limits.max_wealth)
    return move, bettors, _tally.count(~jnp.isfinite(gradient), clipped, refused, count)
