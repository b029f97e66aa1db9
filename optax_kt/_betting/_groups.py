"""One bettor for each leaf, or one for the whole tree: its coin is a vector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_kt._betting import _bettor
from optax_kt._betting._bettor import Bettors, Limits
from optax_kt._internal import _reduce, _tally

Leaves = list[jax.Array]


def play(
    gradients: Leaves, bettors: Bettors, count: jax.Array, limits: Limits, anchor: jax.Array
) -> tuple[Leaves, Bettors, list[_tally.Tally]]:
    """The change in the bets, the new bettors and the tallies.

    `coin_sum` is a list of leaves. The other fields have one entry for each leaf, or are scalars.
    """
    wealth, coin_sums, square_sum, bound = bettors

    def pool(combine: Callable, per_leaf: Leaves) -> jax.Array:
        stacked = jnp.stack([value.astype(wealth.dtype) for value in per_leaf])
        return stacked if wealth.ndim else combine(stacked)

    def spread(per_group: jax.Array) -> Leaves:
        return list(jnp.broadcast_to(per_group, len(gradients)))

    def dot(left: Leaves, right: Leaves) -> jax.Array:
        return pool(jnp.sum, [_reduce.dot(a, b, anchor) for a, b in zip(left, right, strict=True)])

    def stake(
        wealth: jax.Array, square_sum: jax.Array | None, sum_squared: jax.Array, played: int
    ) -> jax.Array:
        """The bet over the coin sum."""
        clock = _bettor.clock(count, played, square_sum, _reduce.safe_sqrt(sum_squared))
        return _bettor.fraction(wealth - _bettor.reserve(square_sum, limits), clock)

    # Squaring the gradient itself could overflow or underflow.
    gradients = [g.astype(s.dtype) for g, s in zip(gradients, coin_sums, strict=True)]
    skipped, peaks = zip(*(_reduce.survey(g, anchor) for g in gradients), strict=True)
    peak = pool(jnp.max, list(peaks))
    peak = jax.lax.stop_gradient(jnp.where(peak > 0, peak, 1))
    scaled = list(map(_reduce.divide, map(_reduce.finite_part, gradients), spread(peak)))
    scaled_size = _reduce.safe_sqrt(dot(scaled, scaled))
    size = jnp.minimum(peak * scaled_size, jnp.finfo(wealth.dtype).max)

    doubled = jnp.zeros_like(wealth, bool)
    if square_sum is not None:
        bound, doubled = _bettor.raise_bound(bound, size)
    clipped = doubled | (size > bound)
    # A coin is `-shrink * scaled`.
    shrink = peak / _bettor.coin_unit(size, bound, doubled)
    shrink = jnp.where(size > 0, jnp.minimum(shrink, 1 / jnp.maximum(scaled_size, 1)), 0)

    sum_squared, alignment = dot(coin_sums, coin_sums), -shrink * dot(coin_sums, scaled)
    old_stake = stake(wealth, square_sum, sum_squared, 0)
    wealth, refused = _bettor.settle_wealth(wealth, old_stake * alignment, doubled, limits)

    shrink, alignment = jnp.where(refused, 0, shrink), jnp.where(refused, 0, alignment)
    coin_squared = (shrink * scaled_size) ** 2
    keep = _bettor.record(jnp.ones_like(wealth), jnp.zeros_like(wealth), doubled)
    sum_squared = keep**2 * (sum_squared + 2 * alignment + coin_squared)
    if square_sum is not None:
        square_sum = _bettor.record(square_sum, coin_squared, doubled)
    new_stake = stake(wealth, square_sum, sum_squared, 1)
    if square_sum is not None:  # Exactly no move without a coin, however the two stakes round.
        new_stake = jnp.where(shrink == 0, old_stake, new_stake)

    def times(per_group: jax.Array, leaves: Leaves) -> Leaves:
        return [f.astype(x.dtype) * x for f, x in zip(spread(per_group), leaves, strict=True)]

    coins = times(-shrink, scaled)
    coin_sums = list(map(_bettor.record, coin_sums, coins, spread(doubled)))
    # With S' = keep (S + c), the bet changes by (new - old / keep) S' + old c.
    from_sum = times(new_stake - old_stake / keep, coin_sums)
    from_coin = times(-old_stake * shrink, scaled)
    tallies = [_tally.Tally(count, clipped.any(), refused.any()) for count in skipped]
    moves = list(map(jnp.add, from_sum, from_coin))
    return moves, Bettors(wealth, coin_sums, square_sum, bound), tallies
