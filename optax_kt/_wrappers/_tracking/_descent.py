"""Gradient descent whose step size is won and lost in bets, and so never settles for good.

The coin says whether the gradient asks for more of the recent moves. If it does, the steps lag
behind the target; if it asks to undo them, they chase noise. At the best step size it is fair.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree

# The recent moves are those of about this many rounds.
WINDOW = 16
# The rounds over which the sizes of gradients and coins are averaged.
MEMORY = 4000
SHORT_MEMORY = 30
# Coins are loud after a jump and faint in a calm, within these limits. Louder ones overshoot.
# Were the faintest any louder, the step size would climb on a loss that fades, until it burst.
LOUDEST, FAINTEST = 4.0, 1 / 20
# The stake in round t is STAKE + OPENING_STAKE / (t + OPENING).
STAKE = 0.04
OPENING_STAKE = 5.0
OPENING = 6.0
# How fast the step size returns to its mean over the last HABIT of the run, ready for a jump.
RETURN = 0.01
HABIT = 1 / 16
# A gradient entry is clipped at this many times its usual size, and at fewer in the first rounds.
SPIKE = 30.0

_each = jax.tree.map


class DescentState(NamedTuple):
    """The state of the follower of `kt`. Rounds without a gradient do not count.

    Attributes:
        age: The number of rounds.
        step_size: How far a gradient entry of its usual size moves a parameter.
        habit: The mean log of recent step sizes.
        scale: The root mean square of the gradients' entries.
        squares: Each entry's mean square, over `scale` squared.
        trail: The parameters without their recent moves.
        pull_squares: The mean square of the coins before they are scaled, over each memory.
        limit: No step takes a parameter further than this from 0.
    """

    age: jax.Array
    step_size: jax.Array
    habit: jax.Array
    scale: jax.Array
    squares: Tree
    trail: Tree
    pull_squares: jax.Array
    limit: jax.Array

    @property
    def rate(self) -> jax.Array:
        """For `diagnostics`: no schedule stands between the step size and the steps."""
        return self.step_size


def init(params: Tree, *, step_size: jax.Array) -> DescentState:
    dtype = _leaves.scalar_dtype(params)
    return DescentState(
        age=jnp.zeros((), jnp.int32),
        step_size=jnp.array(step_size, dtype),
        habit=jnp.log(step_size).astype(dtype),
        scale=jnp.zeros((), dtype),
        squares=optax.tree.ones_like(_leaves.real_zeros(params)),
        trail=_leaves.working_zeros(params),
        pull_squares=jnp.zeros(2, dtype),
        limit=jnp.zeros((), dtype),
    )


def _peak(tree: Tree) -> jax.Array:
    dtype = _leaves.scalar_dtype(tree)
    return jnp.stack([jnp.abs(leaf).max().astype(dtype) for leaf in jax.tree.leaves(tree)]).max()


def _ratio(value: jax.Array, size: jax.Array) -> jax.Array:
    return value / jnp.where(size > 0, size, 1)


def _pooled(square: jax.Array, age: jax.Array) -> jax.Array:
    """A mean square of few rounds is noisy, so it starts out near the mean of all entries."""
    return square + (OPENING / (OPENING + age)).astype(square.dtype) * (1 - square)


def _read(gradients: Tree, state: DescentState, age: jax.Array) -> tuple[Tree, DescentState]:
    """The clipped gradient over the new scale, and the state that knows its size."""
    most = jnp.minimum(SPIKE, 3 * jnp.sqrt(age))

    def clipped(gradient: jax.Array, square: jax.Array) -> jax.Array:
        excess = jnp.abs(gradient) / (most.astype(square.dtype) * jnp.sqrt(_pooled(square, age)))
        return _reduce.divide(gradient, jnp.maximum(state.scale.astype(excess.dtype), excess))

    gradients = _each(clipped, gradients, state.squares)
    weight, seen = 1 / jnp.minimum(age, MEMORY), _each(_reduce.real_product, gradients, gradients)
    squares = _leaves.combined(1 - weight, weight, state.squares, seen)
    total = sum(leaf.sum().astype(age.dtype) for leaf in jax.tree.leaves(squares))
    mean = jnp.where(total > 0, total / float(optax.tree.size(squares)), 1)
    state = state._replace(
        scale=state.scale * jnp.sqrt(mean), squares=_leaves.scaled(1 / mean, squares)
    )
    return _leaves.scaled(jax.lax.rsqrt(mean), gradients), state


def _pull(gradients: Tree, point: Tree, state: DescentState) -> jax.Array:
    """The negative gradient's component along the recent moves."""
    moves = _leaves.scaled(1 / state.step_size, optax.tree.sub(point, state.trail))
    length = _reduce.safe_sqrt(_reduce.tree_dot(moves, moves, state.age))
    return _ratio(-_reduce.tree_dot(gradients, moves, state.age), length)


def _settle(pull: jax.Array, state: DescentState, age: jax.Array) -> DescentState:
    """The state after a bet of the step size on the coin, which is `pull` over its usual size."""
    weights = 1 / jnp.minimum(age, jnp.array([MEMORY, SHORT_MEMORY], age.dtype))
    squares = state.pull_squares + weights * (pull**2 - state.pull_squares)
    long, short = _reduce.safe_sqrt(squares)
    usual = jnp.clip(long, short / LOUDEST, short / FAINTEST)
    stake = STAKE + OPENING_STAKE / (age + OPENING)
    log_size = jnp.log(state.step_size) + stake * _ratio(pull, usual)

    # The return must stay weaker than coins that all agree, however faint they are.
    strength = jnp.minimum(RETURN, STAKE / 2 * _ratio(short, usual))
    log_size += strength * jnp.clip(state.habit - log_size, -1, 1)
    # From the floor, it can still climb back within a few thousand rounds.
    log_size = jnp.clip(log_size, 2 * math.log(jnp.finfo(age.dtype).eps), jnp.log(state.limit))
    habit = state.habit + (log_size - state.habit) / jnp.maximum(HABIT * age, 1)
    return state._replace(step_size=jnp.exp(log_size), habit=habit, pull_squares=squares)


def update(gradients: Tree, state: DescentState, params: Tree) -> tuple[Tree, DescentState]:
    before, gradients = state, _each(_reduce.finite_part, gradients)
    point, peak = optax.tree.cast_like(params, gradients), _peak(gradients)
    # Here, not in `init`, because the weights may have been loaded since.
    reach = jax.lax.stop_gradient(_peak(point)) + _leaves.reach(_leaves.narrowest_dtype(params))
    state = state._replace(
        age=optax.safe_increment(state.age),
        scale=jnp.where(state.scale > 0, state.scale, jnp.where(peak > 0, peak, 1)),
        trail=optax.tree.where(state.age > 0, state.trail, point),
        limit=jnp.where(state.age > 0, state.limit, reach),
    )
    age = state.age.astype(peak.dtype)

    gradients, state = _read(gradients, state, age)
    state = _settle(_pull(gradients, point, state), state, age)

    def move(gradient: jax.Array, square: jax.Array, x: jax.Array, param: jax.Array) -> jax.Array:
        step_size, limit = state.step_size.astype(square.dtype), state.limit.astype(square.dtype)
        distance = jax.lax.stop_gradient(jnp.abs(x))
        # Steps that all rounded away would never earn a larger step size.
        step_size = jnp.maximum(step_size, float(jnp.finfo(param.dtype).eps) * distance)
        step = -gradient * (step_size * jax.lax.rsqrt(_pooled(square, age))).astype(x.dtype)
        return jnp.where(jnp.abs(x + step) > jnp.maximum(limit, distance), 0, step)

    moves = _each(move, gradients, state.squares, point, params)
    # Past moves count at the new step size. Else one overshoot is blamed on many steps after it.
    kept = (1 - 1 / WINDOW) * state.step_size / before.step_size
    trail = _leaves.scaled(kept, optax.tree.sub(state.trail, point))
    state = state._replace(trail=optax.tree.add(point, trail))
    return moves, optax.tree.where(peak > 0, state, before)
