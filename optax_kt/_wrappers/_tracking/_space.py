"""Tracking in free space or a convex set: the one follower is `_descent`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._constrained import ConstrainedState, constrained
from optax_kt._wrappers._tracking import _descent, _referee

# The referee's prior, for the follower and for `opt`. Trusted more, `opt` wins the lead by luck.
TRUST = np.array([1023, 1]) / 1024
# The follower's first step size, over the initial wealth.
FIRST_STEP = 0.01
# The gap's cost varies by orders of magnitude, and a stale unit would freeze the referee.
UNIT_DECAY = 0.99


class Pair(NamedTuple):
    """The two candidates, kept relative to the parameters, which lie between them."""

    gap: Tree  # The wrapped optimizer's point minus the follower's.
    expected: Tree  # What the parameters should be after the last update.
    follower: optax.OptState
    referee: jax.Array
    unit: jax.Array  # The most that the gap has cost or saved in a recent round.


def _follower(opt: optax.GradientTransformation, inner_state: Any) -> optax.GradientTransformation:
    is_constrained = isinstance(inner_state, ConstrainedState)
    wealth = (inner_state.inner_state if is_constrained else inner_state).initial_wealth
    descent = optax.GradientTransformation(
        functools.partial(_descent.init, step_size=FIRST_STEP * wealth), _descent.update
    )

    def project(point: Tree) -> Tree:
        """Without a gradient, all that a fresh `opt` does is to step into its set."""
        step, _ = opt.update(optax.tree.zeros_like(point), opt.init(point), point)
        return optax.tree.add(point, step)

    return constrained(descent, project) if is_constrained else descent


def init(opt: optax.GradientTransformation, inner_state: optax.OptState, params: Tree) -> Pair:
    dtype = _leaves.scalar_dtype(params)
    return Pair(
        gap=_leaves.working_zeros(params),
        expected=_leaves.working_zeros(params),
        follower=_follower(opt, inner_state).init(params),
        referee=_referee.init(jnp.asarray(TRUST, dtype)),
        unit=jnp.zeros((), dtype),
    )


def _real_gap(gap: jax.Array, expected: jax.Array, param: jax.Array) -> jax.Array:
    """No gap where an edit or a transform behind has interfered: `opt` would win with a fiction."""
    rounding = 2 * float(jnp.finfo(param.dtype).eps) * jnp.abs(expected)
    return jnp.where(jnp.abs(param.astype(gap.dtype) - expected) > rounding, 0, gap)


def _judge(gradients: Tree, pair: Pair, count: jax.Array) -> tuple[jax.Array, Pair]:
    """Whether the candidates' losses differ, and the pair whose referee has seen them."""
    cost = _reduce.tree_dot(jax.tree.map(_reduce.finite_part, gradients), pair.gap, count)
    cost = _reduce.finite_part(cost)
    unit = jnp.maximum(jnp.abs(cost), UNIT_DECAY * pair.unit)
    losses = jnp.maximum(jnp.stack([-cost, cost]), 0) / jnp.where(unit > 0, unit, 1)
    referee = _referee.settle(pair.referee, losses, jnp.asarray(TRUST, unit.dtype), count)
    return cost != 0, pair._replace(referee=referee, unit=unit)


def play(
    opt: optax.GradientTransformation,
    gradients: Tree,
    inner_state: optax.OptState,
    pair: Pair,
    params: Tree,
    count: jax.Array,
) -> tuple[Tree, optax.OptState, Pair]:
    """Round `count`: the change in the blend of the two points, and the next states."""
    gap = jax.tree.map(_real_gap, pair.gap, pair.expected, params)
    wide, point = (optax.tree.cast_like(tree, gap) for tree in (gradients, params))
    before = _referee.weights(pair.referee)[1]
    differ, pair = _judge(wide, pair._replace(gap=gap), count)
    after = _referee.weights(pair.referee)[1]

    def at(share: jax.Array) -> Tree:
        return optax.tree.cast_like(optax.tree.add(point, _leaves.scaled(share, gap)), params)

    step, follower = _follower(opt, inner_state).update(wide, pair.follower, at(-before))
    own_step, inner_state = opt.update(wide, inner_state, at(1 - before))
    # Out of favour, the follower is drawn toward the blend, or it would never feel its own errors.
    to_own = optax.tree.add(gap, optax.tree.sub(own_step, step))
    step = optax.tree.add(step, _leaves.scaled(jnp.where(differ, after**2, 0), to_own))

    # Written as changes, so that a round without a gradient moves nothing at all.
    widening = optax.tree.sub(own_step, step)
    moves = optax.tree.add(step, _leaves.combined(after - before, after, gap, widening))
    moves = optax.tree.cast_like(moves, gradients)
    expected = optax.tree.add(point, optax.tree.cast_like(moves, point))
    pair = pair._replace(gap=optax.tree.add(gap, widening), expected=expected, follower=follower)
    return moves, inner_state, pair
