"""The guarantee of `tracking(experts())` on every interval."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_kt._wrappers._tracking._referee import FRACTIONS
from optax_kt._wrappers._tracking._simplex import PATIENCE, RATES, TRUST
from optax_kt.theory._domain import Rule, evaluate

# The unit of the losses can fall only after these rounds.
_EDGES = np.append(0, 2.0 ** np.arange(32))
_COUNTABLE = Rule(
    ("start", "num_steps"),
    lambda start, steps: (start >= 0) & (start + steps <= 2.0**31),
    "non-negative, and at most 2**31 - num_steps",
)


def tracking_regret_bound(kl: ArrayLike, num_steps: ArrayLike, start: ArrayLike = 0) -> jax.Array:
    """The regret bound of `tracking(experts())` in the `num_steps` rounds that follow `start`.

    It is for losses in [0, 1], whatever came before. The interval is cut at the powers of two, and
    a piece of `n` rounds that ends at round `t` adds the least, over the followers' rates `e` and
    the referee's fractions `b`, of

        (KL + ln(2^20 + t)) / e + n e / 8  +  (ln(16 t^2 / p(e)) - n (b + ln(1 - b))) / b

    where `p` is the referee's prior. That is of order `sqrt(n (KL + ln t))` for pieces of up to 1e8
    rounds. Source: this project's derivation, in docs/tracking.md.

    Args:
        kl: The Kullback-Leibler divergence of the comparator from the prior. For a single expert,
            it is minus the log of its prior weight.
        num_steps: The length of the interval.
        start: The number of rounds before it.

    Examples:
        >>> import math
        >>> from optax_kt import theory
        >>> print(f"{theory.tracking_regret_bound(math.log(10), 10_000, start=1_000_000):.0f}")
        1208
    """
    return evaluate(_tracking, _COUNTABLE, kl=kl, num_steps=num_steps, start=start)


def _tracking(kl: jax.Array, steps: jax.Array, start: jax.Array) -> jax.Array:
    edges, rates, trust, fractions = (
        jnp.asarray(values, kl.dtype) for values in (_EDGES, RATES, TRUST[:-1], FRACTIONS)
    )

    def piece(kl: jax.Array, n: jax.Array, end: jax.Array) -> jax.Array:
        follower = (kl + jnp.log(PATIENCE + end)) / rates + n * rates / 8
        comeback = jnp.log(2 * len(fractions) * end**2 / trust)
        drag = -fractions - jnp.log1p(-fractions)
        referee = (comeback[:, None] + n * drag[None]) / fractions[None]
        return jnp.minimum(n, jnp.min(follower + referee.min(1)))

    def interval(kl: jax.Array, steps: jax.Array, start: jax.Array) -> jax.Array:
        # Counted from `start`, so that a short interval late in a run keeps its length in float32.
        cuts = jnp.clip(edges - start, 0, steps)
        ends = jnp.maximum(start + cuts[1:], 1)
        return jax.vmap(piece, (None, 0, 0))(kl, jnp.diff(cuts), ends).sum()

    return jnp.vectorize(interval)(kl, steps, start)
