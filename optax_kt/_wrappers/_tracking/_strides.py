"""The follower's bets on how far to step: one for calm gradients and one for loud ones.

In a calm, the best rate is as low as the noise demands. After a jump, it is as high as the
curvature allows. Each has its own bettor, so neither has to be found again when its time returns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._internal import _reduce
from optax_kt._wrappers._tracking import _loudness
from optax_kt._wrappers._tracking._loudness import LEAP, LONG_MEMORY, SHORT_MEMORY, Loudness

# The stake in round t is STAKE + OPENING_STAKE / (t + OPENING) + STREAK_STAKE * (mean coin)^2.
STAKE, OPENING_STAKE, OPENING, STREAK_STAKE = 0.035, 8.0, 10.0, 0.15
# When the gradients have fallen for good, t goes back to this.
REOPENING = 50.0
# Coins are loud after a jump and faint after that, within these limits.
LOUDEST, FAINTEST = 2.0, 1 / 20
# How fast the loud bettor copies the calm one while that takes the longest strides.
IMITATION = 0.1
# A single step may be this many times the longest stride.
STRETCH = 1.5
# On a loss that fades, the rate would climb until it burst. It stops at this many times the rate
# at which the top gradients make the longest stride.
CLIMB = 100.0


class Strides(NamedTuple):
    """A stride is how far a gradient of the current level moves the parameters.

    Attributes:
        calm: The stride while gradients have their usual size.
        loud: The stride while they are far larger.
        longest: The longest stride that has paid. A rise in curvature makes gradients loud too.
        used: The stride of the last step.
        pull_squares: The mean square of the coins before they are scaled, over each memory.
        streak: The mean of the recent coins.
    """

    calm: jax.Array
    loud: jax.Array
    longest: jax.Array
    used: jax.Array
    pull_squares: jax.Array
    streak: jax.Array


def init(first: jax.Array) -> Strides:
    calm, loud, longest, used = (jnp.array(first) for _ in range(4))
    return Strides(calm, loud, longest, used, jnp.zeros(2, first.dtype), jnp.zeros_like(first))


def halve(strides: Strides, condition: jax.Array) -> Strides:
    """If `condition` holds, no stride stays above half of the last."""
    most = jnp.where(condition, strides.used / 2, jnp.inf)
    calm, loud, longest = (jnp.minimum(stride, most) for stride in strides[:3])
    return strides._replace(calm=calm, loud=loud, longest=longest)


def rescale(strides: Strides, growth: jax.Array, before: Loudness, after: Loudness) -> Strides:
    """The same rates at a level that is `growth` times as high."""
    # A calm rate above the loud one would be too high for gradients that stay loud.
    floor_rise = jnp.maximum(growth * after.floor / before.floor, 1)
    calm = strides.calm * (growth / jnp.where(strides.calm > strides.loud, floor_rise, 1))
    return strides._replace(
        calm=calm, loud=strides.loud * growth, pull_squares=strides.pull_squares / growth**2
    )


def toss(
    strides: Strides, pull: jax.Array, loudness: Loudness, count: jax.Array
) -> tuple[jax.Array, Strides]:
    """What round `count` wins: the stake times the coin, which is `pull` over its usual size."""
    weights = jnp.stack([_loudness.weight(loudness, n) for n in (LONG_MEMORY, SHORT_MEMORY)])
    squares = jnp.minimum((1 - weights) * strides.pull_squares + weights * pull**2, LEAP**4)
    long, short = _reduce.safe_sqrt(squares)
    usual = jnp.clip(long, short / LOUDEST, short / FAINTEST)
    coin = pull / jnp.where(usual > 0, usual, 1)
    age = jnp.minimum(count, loudness.age + REOPENING)
    stake = STAKE + OPENING_STAKE / (age + OPENING) + STREAK_STAKE * strides.streak**2
    streak = strides.streak + (coin.clip(-1, 1) - strides.streak) / SHORT_MEMORY
    return stake * coin, strides._replace(pull_squares=squares, streak=streak)


def _mixed(strides: Strides, calmness: jax.Array) -> jax.Array:
    return calmness * strides.calm + (1 - calmness) * strides.loud


def settle(
    strides: Strides, win: jax.Array, calmness: jax.Array, loudness: Loudness, limit: jax.Array
) -> Strides:
    """Each stride shares in `win` as far as it has set the steps."""
    # From here, a stride can still climb back within a few hundred rounds.
    least = float(jnp.finfo(win.dtype).eps) ** 2
    longest = strides.longest * jnp.exp(win * jnp.minimum(strides.used / strides.longest, 1) ** 2)
    longest = longest.clip(least, limit)

    calm = strides.calm * jnp.exp(win * (calmness * strides.calm / _mixed(strides, calmness)))
    most = longest / jnp.maximum(loudness.floor, loudness.top / CLIMB)
    calm = jnp.maximum(jnp.minimum(calm, most), least)

    imitation = IMITATION * calmness * (calm * jnp.minimum(loudness.floor, 1) / longest) ** 2
    loud = (strides.loud * jnp.exp(win * (1 - calmness))) ** (1 - imitation) * calm**imitation
    return strides._replace(calm=calm, loud=loud.clip(least, longest), longest=longest)


def take(strides: Strides, calmness: jax.Array, length: jax.Array) -> Strides:
    """Sets the stride that is `used` along a direction of this `length`."""
    stride = _mixed(strides, calmness)
    excess = stride * length / (STRETCH * strides.longest)
    return strides._replace(used=stride / jnp.maximum(excess, 1))
