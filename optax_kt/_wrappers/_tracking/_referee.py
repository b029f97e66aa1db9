"""Weighs candidates by betting on each, and never writes one off.

Each candidate has several bettors, who stake fixed fractions of their wealth on its beating the
blend. A KT bettor is a mixture of such bettors too, but it would remember a bad past for ever.
"""

import jax
import jax.numpy as jnp
import numpy as np

# Bold bettors react within a few rounds. Timid ones notice a small edge over many.
FRACTIONS = 0.9 * 0.25 ** np.arange(8)


def init(prior: jax.Array) -> jax.Array:
    """The bettors' wealth, a row for each fraction. It sums to 1, now and always."""
    return jnp.tile(prior / len(FRACTIONS), (len(FRACTIONS), 1))


def _stakes(wealth: jax.Array) -> jax.Array:
    return jnp.asarray(FRACTIONS[:, None], wealth.dtype) * wealth


def weights(wealth: jax.Array) -> jax.Array:
    """In proportion to the stakes, so that what some bettors win the others lose."""
    stakes = _stakes(wealth).sum(0)
    return stakes / stakes.sum()


def settle(wealth: jax.Array, losses: jax.Array, prior: jax.Array, count: jax.Array) -> jax.Array:
    """The wealth after round `count`, in which the candidates had `losses` in [0, 1]."""
    coins = jnp.sum(weights(wealth) * losses) - losses
    won = wealth + _stakes(wealth) * coins[None]
    # The tax keeps every bettor within reach of a comeback, and takes at most half in all.
    tax = (1 + count.astype(wealth.dtype)) ** -2
    taxed = (1 - tax) * won / won.sum() + tax * init(prior)
    return jnp.where(losses.max() > 0, taxed, wealth)
