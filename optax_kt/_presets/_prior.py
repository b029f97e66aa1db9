"""What the presets expect of a step size before the coins have spoken, in Adam's units."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._presets._layers import Layers
from optax_kt._presets._step_size import TIMID, StepSizeState

_BLIND_BET = 1e-3  # For a layer that starts at zero, and so shows no scale.


def first_bet(params: Tree) -> ArrayLike:
    """A share of each layer's typical weight that even a trained layer can bear."""
    params = _leaves.working_copy(params)
    if not jax.tree.leaves(params):
        return 1.0
    layers = Layers.of(params)
    entries, (total,) = layers.entries(params), layers.reduce(lambda x: ([abs(x)], []), params)
    # A step moves a wide layer's output more, by the root of its width.
    share = jnp.minimum(0.2 / entries**0.25, 0.01)
    return jnp.where(total > 0, jnp.maximum(share * total / entries, 1e-5), _BLIND_BET)


def _excess(log_ratio: jax.Array) -> jax.Array:
    """Bounded, so that coins which keep agreeing overrule any lean."""
    return jnp.tanh(jnp.maximum(log_ratio, 0))


def lean_down(state: StepSizeState, distance: jax.Array) -> jax.Array:
    """Against bets far above the first. `distance` is the mean lead of the entries that moved."""
    is_network = state.matrices() > 1
    usual = jnp.maximum(10 * state.first_bet, jnp.where(is_network, 0.01, 0.1))
    # Outside networks, a linear model's start or one near zero says nothing of the way to go.
    shows_scale = (state.matrices() == 0) & (state.first_bet > _BLIND_BET)
    # The way that it has come does: a random walk of longer steps would have gone further.
    walk = distance * jax.lax.rsqrt(jnp.maximum(state.age, 1).astype(distance.dtype))
    return jnp.where(
        is_network | shows_scale,
        -0.5 * _excess(jnp.log(state.step_size / usual)),
        -0.3 * _excess(jnp.log(state.step_size / jnp.maximum(usual, walk))),
    )


def lean_down_and_up(state: StepSizeState, distance: jax.Array) -> jax.Array:
    """Also for laggards: on Adam's direction, noise holds single layers far too low."""
    growth = jnp.log(state.step_size / state.first_bet)
    weights = jnp.where(state.age > 0, jnp.sqrt(state.entries), 0)
    common = jnp.sum(weights * growth) / jnp.maximum(weights.sum(), 1)
    # Where moves keep ending on one side, the coin knows better.
    noise = jnp.maximum(1 - 2 * jnp.abs(state.overshoot), 0)
    alone = 0.1 * noise * _excess(math.log(TIMID) - growth)
    up = jnp.where(state.matrices() > 1, 0.2 * _excess(common - growth), alone)
    return lean_down(state, distance) + up
