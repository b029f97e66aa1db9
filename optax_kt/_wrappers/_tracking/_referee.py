"""Weighs candidates by betting on each, and never writes one off.

Each candidate has several bettors, who stake fixed fractions of their wealth on its beating the
blend. They play the shared round, but drop the coin sum that it returns: a fraction learned from it
would remember a bad past for ever, and the guarantee must hold on every interval.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_kt._betting import _bettor

# Bold bettors react within a few rounds. Timid ones notice a small edge over many.
FRACTIONS = 0.9 * 0.25 ** np.arange(8)


def init(prior: jax.Array) -> jax.Array:
    """The bettors' wealth, a row for each fraction. It sums to 1, now and always."""
    return jnp.tile(prior / len(FRACTIONS), (len(FRACTIONS), 1))


def _bettors(wealth: jax.Array) -> _bettor.Bettor:
    """With its clock at 0, a bettor stakes the fraction that its coin sum says."""
    return _bettor.Bettor(wealth, jnp.asarray(FRACTIONS[:, None], wealth.dtype), count=0)


def weights(wealth: jax.Array) -> jax.Array:
    """In proportion to the stakes, so that what some bettors win the others lose."""
    stakes = _bettor.bet(_bettors(wealth)).sum(0)
    return stakes / stakes.sum()


def settle(wealth: jax.Array, losses: jax.Array, prior: jax.Array, count: jax.Array) -> jax.Array:
    """The wealth after round `count`, in which the candidates had `losses` in [0, 1]."""
    coins = jnp.sum(weights(wealth) * losses) - losses
    bettors = _bettors(wealth)
    won = _bettor.settle(bettors, _bettor.bet(bettors), coins[None]).wealth
    # The tax keeps every bettor within reach of a comeback, and takes at most half in all.
    tax = (1 + count.astype(wealth.dtype)) ** -2
    taxed = (1 - tax) * won / won.sum() + tax * init(prior)
    return jnp.where(losses.max() > 0, taxed, wealth)
