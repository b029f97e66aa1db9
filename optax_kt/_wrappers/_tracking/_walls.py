"""The part of a gradient that the walls of a convex set leave free.

The rest never fades. It would drown the free part, and win bets on steps that lead nowhere.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._tracking._descent import DescentState, peak_of, ratio
from optax_kt._wrappers._tracking._review import HELD

_each = jax.tree.map


def _trial_rate(gradients: Tree, point: Tree, follower: DescentState) -> jax.Array:
    """The follower's rate, for a step no longer than has paid and too long to round away."""
    peak, stride = peak_of(gradients), follower.step_size
    length = jnp.minimum(peak * ratio(stride, follower.loudness.level), follower.strides.longest)
    least = jnp.maximum(stride, float(jnp.finfo(peak.dtype).eps) ** 0.5 * peak_of(point))
    return jax.lax.stop_gradient(ratio(jnp.maximum(length, least), peak))


def free_part(
    project: Callable[[Tree], Tree], gradients: Tree, point: Tree, follower: DescentState
) -> tuple[Tree, Tree]:
    """The gradient that gives a projected step, and that step for entries already at a wall.

    Their gradient is 0: any rate would take them the last bit of the way, so they can teach none.
    """
    finite = _each(_reduce.finite_part, gradients)
    rate = _trial_rate(finite, point, follower)
    tried = optax.tree.sub(point, _leaves.scaled(rate, finite))
    kept = project(tried)
    steps = optax.tree.sub(kept, point)
    has_arrived = _each(lambda step, x, y: abs(step) < HELD * abs(y - x), steps, point, tried)

    def part(gradient: jax.Array, step: jax.Array, is_cut: jax.Array, done: jax.Array) -> jax.Array:
        followed = jnp.where(done, 0, _reduce.divide(-step, rate))
        return jnp.where(is_cut & (_reduce.finite_part(gradient) != 0), followed, gradient)

    free = _each(part, gradients, steps, _each(jnp.not_equal, kept, tried), has_arrived)
    return free, _each(lambda done, step: jnp.where(done, step, 0), has_arrived, steps)
