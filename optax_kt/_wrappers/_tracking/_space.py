"""Tracking in free space or a convex set: the one follower is `_descent`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._constrained import ConstrainedState, constrained
from optax_kt._wrappers._tracking import _descent, _referee, _review, _walls

# The referee's prior, for the follower and for `opt`. Trusted more, `opt` wins the lead by luck.
TRUST = np.array([1023, 1]) / 1024
# The follower's first step size, over the initial wealth.
FIRST_STEP = 0.01
# The gap's cost varies by orders of magnitude, and a stale unit would freeze the referee.
UNIT_DECAY = 0.99
# A shift of the blend moves an entry by at most this share of its step. So an entry whose gradient
# has stopped or faded stays put, however far apart the candidates are.
SWAY = 0.5
# `opt` moves an entry by at most this many longest strides, times the root of its weight. Out of
# favour, it wins on gradients that its own bets do not change, so its steps grow without limit.
REIN = 3.0

_each = jax.tree.map


class Pair(NamedTuple):
    """The two candidates, kept relative to the parameters, which lie between them."""

    gap: Tree  # The wrapped optimizer's point minus the follower's.
    record: _review.Record
    follower: optax.OptState
    referee: jax.Array
    unit: jax.Array  # The most that the gap has cost or saved in a recent round.


def _project(opt: optax.GradientTransformation, point: Tree) -> Tree:
    """Without a gradient, all that a fresh `constrained` does is to step into its set."""
    step, _ = opt.update(optax.tree.zeros_like(point), opt.init(point), point)
    return optax.tree.add(point, step)


def _unwrapped(state: Any) -> Any:
    return state.inner_state if isinstance(state, ConstrainedState) else state


def _follower(opt: optax.GradientTransformation, inner_state: Any) -> Any:
    is_constrained = isinstance(inner_state, ConstrainedState)
    wealth = _unwrapped(inner_state).initial_wealth
    descent = optax.GradientTransformationExtraArgs(
        functools.partial(_descent.init, step_size=FIRST_STEP * wealth),
        _descent.update,  # type: ignore[arg-type]
    )
    return constrained(descent, functools.partial(_project, opt)) if is_constrained else descent


def init(opt: optax.GradientTransformation, inner_state: optax.OptState, params: Tree) -> Pair:
    dtype = _leaves.scalar_dtype(params)
    return Pair(
        gap=_leaves.working_zeros(params),
        record=_review.init(params),
        follower=_follower(opt, inner_state).init(params),
        referee=_referee.init(jnp.asarray(TRUST, dtype)),
        unit=jnp.zeros((), dtype),
    )


def _judge(gradients: Tree, pair: Pair, count: jax.Array) -> tuple[jax.Array, Pair]:
    """Whether the candidates' losses differ, and the pair whose referee has seen them."""
    cost = _review.cost(gradients, pair.gap, count)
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
    wide, point = (optax.tree.cast_like(tree, pair.gap) for tree in (gradients, params))
    project = functools.partial(_project, opt)
    if isinstance(inner_state, ConstrainedState):
        wide, last_bit = _walls.free_part(project, wide, point, _unwrapped(pair.follower))
    review, record = _review.review(pair.record, wide, params)
    # Where moves are altered, `opt` sits out: it would win with a point that is a fiction.
    gap, heard = (_review.without(review.altered, tree) for tree in (pair.gap, wide))

    before = _referee.weights(pair.referee)[1]
    differ, pair = _judge(wide, pair._replace(gap=gap), count)
    after = _referee.weights(pair.referee)[1]

    def at(share: jax.Array) -> Tree:
        return optax.tree.cast_like(optax.tree.add(point, _leaves.scaled(share, gap)), params)

    descent = _follower(opt, inner_state)
    step, follower = descent.update(wide, pair.follower, at(-before), review=review)
    own_step, inner_state = opt.update(heard, inner_state, at(1 - before))
    most = REIN * jnp.sqrt(after) * _unwrapped(follower).strides.longest
    own_part = _leaves.scaled(after, own_step)
    own_part = _each(lambda part: _review.shortened(part, most.astype(part.dtype)), own_part)
    steps = _leaves.combined(review.damping * (1 - after), review.damping, step, own_part)
    # Out of favour, the follower is drawn toward the blend, or it would never feel its own errors.
    drawn = jnp.where(differ, after**2, 0)
    apart = optax.tree.add(gap, optax.tree.sub(own_step, step))
    shifts = _leaves.combined(after - before, (1 - after) * drawn, gap, apart)

    moves = _each(lambda step, shift: step + _review.shortened(shift, SWAY * step), steps, shifts)
    moves = _each(jnp.where, review.held, step, moves)
    moves = _each(jnp.where, _each(jnp.isfinite, wide), moves, review.way_back)
    if isinstance(inner_state, ConstrainedState):
        moves = optax.tree.sub(project(optax.tree.add(point, moves, last_bit)), point)
    moves = optax.tree.cast_like(moves, gradients)
    record = _review.note(record, wide, point, moves, review.held)
    pair = pair._replace(gap=_leaves.scaled(1 - drawn, apart), record=record, follower=follower)
    return moves, inner_state, pair
