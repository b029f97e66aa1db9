"""The unit in which `tracking` counts losses. Unlike the bound of `kt`, it can fall."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Unit(NamedTuple):
    """A bound on the spread of a round's losses; 0 until there has been a spread."""

    bound: jax.Array
    recent: jax.Array  # The largest spread since the count was last a power of two.


def init(dtype: DTypeLike) -> Unit:
    return Unit(jnp.zeros((), dtype), jnp.zeros((), dtype))


def measure(unit: Unit, losses: jax.Array, count: jax.Array) -> tuple[jax.Array, Unit]:
    """The losses of round `count`, shifted and scaled into [0, 1], and the next unit."""
    largest = float(jnp.finfo(losses.dtype).max) / 4
    losses = losses.clip(-largest, largest)
    gaps = losses - losses.min()
    spread = gaps.max()
    # A spike only doubles the bound, and its round is scaled down to fit.
    bound = jnp.where(unit.bound > 0, jnp.clip(spread, unit.bound, 2 * unit.bound), spread)
    scaled = gaps / jnp.where(spread > 0, jnp.maximum(spread, bound), 1)

    # Each fall splits the guarantee in two, so there are only as many as the count has digits.
    recent, may_fall = jnp.maximum(unit.recent, spread), count & (count - 1) == 0
    bound = jnp.where(may_fall & (recent > 0), jnp.minimum(bound, recent), bound)
    return scaled, Unit(bound, jnp.where(may_fall, 0, recent))
