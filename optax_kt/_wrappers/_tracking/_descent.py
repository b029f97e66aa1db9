"""Gradient descent whose step size is won and lost in bets, and so never settles for good.

The coin says whether the gradient asks for more of the recent moves. If it does, the steps lag
behind the target; if it asks to undo them, they chase noise. At the best step size it is fair.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._tracking import _loudness, _strides
from optax_kt._wrappers._tracking._review import Review, without

# The recent moves are those of at most about this many rounds.
WINDOW = 64
# The share of the recent moves along the gradient that a step at the loud stride supersedes.
HEALING = 0.15
# Beyond so many strides, a move was mostly the other candidate's, and would flood the trace.
OWN_REACH = 8.0
# Each entry's mean square starts out as the mean of all entries, worth this many rounds.
POOLING = 6.0

_each = jax.tree.map


class DescentState(NamedTuple):
    """The state of the follower of `kt`. Rounds without a gradient do not count.

    Attributes:
        age: The number of rounds.
        loudness: The size of the gradients.
        strides: The bets on the step size.
        squares: Each entry's mean square, over that of all entries.
        trace: The recent moves that were made, each over its stride.
        limit: No step takes a parameter further than this from 0.
    """

    age: jax.Array
    loudness: _loudness.Loudness
    strides: _strides.Strides
    squares: Tree
    trace: Tree
    limit: jax.Array

    @property
    def step_size(self) -> jax.Array:
        """For `diagnostics`: how far a gradient entry of its recent size moves a parameter."""
        return self.strides.used

    @property
    def rate(self) -> jax.Array:
        """For `diagnostics`: no schedule stands between the step size and the steps."""
        return self.step_size


def init(params: Tree, *, step_size: jax.Array) -> DescentState:
    dtype = _leaves.scalar_dtype(params)
    return DescentState(
        age=jnp.zeros((), jnp.int32),
        loudness=_loudness.init(dtype),
        strides=_strides.init(step_size.astype(dtype)),
        squares=optax.tree.ones_like(_leaves.real_zeros(params)),
        trace=_leaves.working_zeros(params),
        limit=jnp.zeros((), dtype),
    )


def peak_of(tree: Tree) -> jax.Array:
    dtype = _leaves.scalar_dtype(tree)
    return jnp.stack([jnp.abs(leaf).max().astype(dtype) for leaf in jax.tree.leaves(tree)]).max()


def _size(tree: Tree, anchor: jax.Array) -> jax.Array:
    return _reduce.safe_sqrt(_reduce.tree_dot(tree, tree, anchor) / float(optax.tree.size(tree)))


def ratio(value: jax.Array, size: jax.Array) -> jax.Array:
    return value / jnp.where(size > 0, size, 1)


def _usual(square: jax.Array, age: jax.Array) -> jax.Array:
    """An entry's usual size, over that of all entries."""
    return jnp.sqrt(square + (POOLING / (POOLING + age)).astype(square.dtype) * (1 - square))


def _clipped(gradient: jax.Array, unit: jax.Array, most: jax.Array | float) -> jax.Array:
    """`gradient / unit`, with no entry larger than `most`."""
    excess = jnp.abs(gradient) / most
    return _reduce.divide(gradient, jnp.maximum(unit.astype(excess.dtype), excess))


def _read(gradients: Tree, state: DescentState, age: jax.Array) -> tuple[Tree, DescentState]:
    """The clipped gradient over the new level, and the state that knows its size."""
    before, ceiling = state.loudness, _loudness.ceiling(state.loudness, age)

    def without_spikes(gradient: jax.Array, square: jax.Array) -> jax.Array:
        return _clipped(
            gradient, jnp.ones_like(age), ceiling.astype(square.dtype) * _usual(square, age)
        )

    raw = _each(lambda gradient: _clipped(gradient, before.level, _loudness.LEAP), gradients)
    gradients = _each(without_spikes, raw, state.squares)
    growth, loudness = _loudness.hear(before, _size(raw, age), _size(gradients, age))
    gradients = _leaves.scaled(1 / growth, gradients)
    strides = _strides.rescale(state.strides, jnp.where(age > 1, growth, 1), before, loudness)

    weight = 1 / jnp.minimum(age, _loudness.LONG_MEMORY)
    seen = _each(_reduce.real_product, gradients, gradients)
    squares = _leaves.combined(1 - weight, weight, state.squares, seen)
    total = sum(leaf.sum().astype(age.dtype) for leaf in jax.tree.leaves(squares))
    mean = total / float(optax.tree.size(squares))
    squares = _leaves.scaled(1 / jnp.where(mean > 0, mean, 1), squares)
    return gradients, state._replace(loudness=loudness, strides=strides, squares=squares)


def _steer(
    gradients: Tree, state: DescentState, calmness: jax.Array, review: Review
) -> tuple[Tree, DescentState]:
    """The direction of the next step, and the state after a bet on the recent moves."""
    age = state.age.astype(calmness.dtype)
    # Each move counts over its stride. Else one overshoot is blamed on many steps after it.
    made = _each(lambda move: _clipped(move, state.step_size, OWN_REACH), review.made)
    trace = optax.tree.add(state.trace, made)
    agreement = -_reduce.tree_dot(gradients, trace, age)
    pull = ratio(agreement, _reduce.safe_sqrt(_reduce.tree_dot(trace, trace, age)))
    win, strides = _strides.toss(state.strides, pull, state.loudness, age)
    strides = _strides.settle(strides, review.granted * win, calmness, state.loudness, state.limit)

    def downhill(gradient: jax.Array, square: jax.Array) -> jax.Array:
        return -_reduce.divide(gradient, _usual(square, age))

    direction = _each(downhill, gradients, state.squares)
    strides = _strides.take(strides, calmness, _size(direction, age))

    # Steep directions heal soonest. Without this, they would outvote the flat ones, which lag.
    along = ratio(agreement, -_reduce.tree_dot(gradients, direction, age))
    healed = HEALING * jnp.minimum(strides.used / strides.loud, 1) * along
    kept = jnp.asarray(1 - 1 / WINDOW, age.dtype)
    trace = _leaves.combined(kept, -kept * healed, trace, direction)
    return direction, state._replace(strides=strides, trace=trace)


def update(
    gradients: Tree, state: DescentState, params: Tree, *, review: Review
) -> tuple[Tree, DescentState]:
    before = state._replace(strides=_strides.halve(state.strides, review.is_lost))
    finite = _each(_reduce.finite_part, gradients)
    # The gradient of a held entry never fades, and would drown the others.
    gradients = without(review.held, finite)
    point, peak = optax.tree.cast_like(params, gradients), peak_of(gradients)
    # Here, not in `init`, because the weights may have been loaded since.
    reach = jax.lax.stop_gradient(peak_of(point)) + _leaves.reach(_leaves.narrowest_dtype(params))
    level = state.loudness.level
    level = jnp.where(level > 0, level, jnp.where(peak > 0, peak, 1))
    state = before._replace(
        age=optax.safe_increment(state.age),
        loudness=state.loudness._replace(level=level),
        limit=jnp.where(state.age > 0, state.limit, reach),
    )
    # Taken before the gradient is heard: a rate that depended on it would bias the steps.
    calmness = _loudness.calmness(state.loudness)
    gradients, state = _read(gradients, state, state.age.astype(peak.dtype))
    direction, state = _steer(gradients, state, calmness, review)
    # Held entries still ask to move, or their release would go unnoticed.
    probes = _each(lambda gradient: -_clipped(gradient, level, 1.0), finite)
    direction = _each(jnp.where, review.held, probes, direction)

    def move(direction: jax.Array, x: jax.Array, param: jax.Array, held: jax.Array) -> jax.Array:
        distance = jax.lax.stop_gradient(jnp.abs(x))
        stride, limit = state.step_size.astype(distance.dtype), state.limit.astype(distance.dtype)
        rounding = float(jnp.finfo(param.dtype).eps) * distance
        # Steps that all rounded away would never earn a longer stride.
        step = direction * jnp.maximum(stride, rounding).astype(x.dtype)
        least = jnp.sign(direction) * (4 * rounding).astype(x.dtype)
        step = jnp.where(held & (jnp.abs(step) < 4 * rounding), least, step)
        return jnp.where(jnp.abs(x + step) > jnp.maximum(limit, distance), 0, step)

    moves = _each(move, direction, point, params, review.held)
    return moves, optax.tree.where(peak > 0, state, before)
