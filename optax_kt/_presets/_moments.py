"""Adam's running moments, as both directions keep them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_kt._internal._passes import repeatable_rsqrt, stored
from optax_kt._internal._reduce import real_product

_MOMENTUM = 0.85
_LOOKAHEAD = 0.2  # The newest gradient's extra weight in a step, as in Nesterov's momentum.
_POWER = 4  # Second moments weigh step t like t^4, so their window grows with the run.
_MAX_WINDOW = 3000
_FLOOR = 1e-24  # Keeps the derivative of the inverse root finite in float32.


class Weights(NamedTuple):
    """The newest gradient's weight in each average. Both are 1 at the first step."""

    first: jax.Array
    second: jax.Array


def weights(count: jax.Array, dtype: DTypeLike) -> Weights:
    step = count.astype(dtype) + 1
    # A short, fixed window would forget rare large gradients, and so move the optimum.
    second = jnp.maximum((_POWER + 1) / (step + _POWER), 1 / _MAX_WINDOW)
    return stored(Weights((1 - _MOMENTUM) / (1 - _MOMENTUM**step), second))


def blend(average: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    return average + weight.astype(average.dtype) * (value - average)


@jax.jit
def advance(
    gradient: jax.Array, first: jax.Array, second: jax.Array, weights: Weights
) -> tuple[jax.Array, jax.Array]:
    square = real_product(gradient, gradient)
    return blend(first, gradient, weights.first), blend(second, square, weights.second)


@jax.jit
def step(
    gradient: jax.Array, first: jax.Array, second: jax.Array, damping: jax.Array | float = 0.0
) -> jax.Array:
    """The descent step from the advanced moments."""
    momentum = (1 - _LOOKAHEAD) * first + _LOOKAHEAD * gradient
    return -momentum * repeatable_rsqrt(second + (damping + _FLOOR)).astype(first.dtype)
