"""How large the gradients are now, beside what they have been."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# The rounds that each mean remembers.
SHORT_MEMORY, FLOOR_MEMORY, LONG_MEMORY = 16, 200, 4000
# The level is at most HEADROOM times a peak that decays. A mean alone would lag a fall for long.
HEADROOM, PEAK_DECAY = 4.0, 0.8
# Gradients count as loud once their mean square is this many times that of the floor.
LOUD = 3.0
# They have fallen for good if the level plunges below the floor, and then stays QUIET times below
# the long mean for PATIENCE rounds. A loss that only fades is too slow for that.
QUIET, PATIENCE = 8.0, 100
# The factor that makes a plunge. It is larger at first, when a loss fades fastest.
PLUNGE, EARLY_PLUNGE = 6.0, 30.0
# A gradient is clipped at this many times the long mean, and at fewer in the first rounds.
SPIKE = 30.0
# The level changes by at most this factor in a round, so that squares fit in float32.
LEAP = 1e6


class Loudness(NamedTuple):
    """Sizes are root mean squares over the entries, and the others are in units of `level`.

    Attributes:
        age: The rounds since the gradients last fell for good. Nothing here remembers more.
        quiet: For how many rounds a fall has lasted.
        level: The size of the last few gradients; 0 until there has been one.
        last: The size of the last gradient before it was clipped.
        peak: The largest of the last few gradients.
        floor: The geometric mean of the level, which a brief rise hardly lifts.
        top: The highest that the floor has been.
        long: The size of the gradients over a long time, rare large ones included.
    """

    age: jax.Array
    quiet: jax.Array
    level: jax.Array
    last: jax.Array
    peak: jax.Array
    floor: jax.Array
    top: jax.Array
    long: jax.Array


def init(dtype: DTypeLike) -> Loudness:
    return Loudness(*(jnp.array(value, dtype) for value in (0, 0, 0, 1, 1, 1, 1, 1)))


def weight(loudness: Loudness, memory: int) -> jax.Array:
    """What the latest round counts for in a mean."""
    return 1 / jnp.minimum(loudness.age, memory)


def calmness(loudness: Loudness) -> jax.Array:
    """1 while gradients have their usual size. It falls like the share of noise in louder ones."""
    return jnp.minimum(LOUD * loudness.floor**2, 1)


def ceiling(loudness: Loudness, count: jax.Array) -> jax.Array:
    """Where to clip the next gradient. One large gradient may be a spike, but two are news."""
    return jnp.maximum(jnp.minimum(SPIKE, 3 * jnp.sqrt(count)) * loudness.long, 2 * loudness.last)


def hear(loudness: Loudness, raw: jax.Array, clipped: jax.Array) -> tuple[jax.Array, Loudness]:
    """The factor by which the level changes, and the loudness after a gradient of these sizes."""
    has_fallen = loudness.quiet > PATIENCE
    age, quiet, top = (
        jnp.where(has_fallen, 0, past) for past in (loudness.age, loudness.quiet, loudness.top)
    )
    loudness = loudness._replace(age=age + 1)

    def mean(past: jax.Array | float, memory: int) -> jax.Array:
        share = weight(loudness, memory)
        return jnp.sqrt(jnp.maximum((1 - share) * past**2 + share * clipped**2, LEAP**-2))

    peak = jnp.maximum(clipped, PEAK_DECAY * loudness.peak)
    growth = jnp.minimum(mean(1.0, SHORT_MEMORY), HEADROOM * peak)
    long = mean(loudness.long, LONG_MEMORY) / growth
    floor = jnp.maximum(loudness.floor / growth, LEAP**-2) ** (1 - weight(loudness, FLOOR_MEMORY))
    plunge = jnp.clip(EARLY_PLUNGE * FLOOR_MEMORY / loudness.age, PLUNGE, EARLY_PLUNGE)
    is_quiet = (long > QUIET) & ((quiet > 0) | (floor > plunge))
    return growth, loudness._replace(
        quiet=jnp.where(is_quiet, quiet + 1, 0),
        level=loudness.level * growth,
        last=raw / growth,
        peak=jnp.minimum(peak / growth, LEAP),
        floor=floor,
        top=jnp.clip(top / growth, floor, LEAP**4),
        long=jnp.minimum(long, LEAP**3),
    )
