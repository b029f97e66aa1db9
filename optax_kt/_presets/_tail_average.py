"""The average of recent parameters that stands in for a decay when the run's length is unknown.

An average removes noise but lags, and gradients at the parameters alone cannot tell which matters
more. So every few steps the parameters visit the point half-way to the average. On a quadratic
loss, the slope there has the sign of the difference in loss, and the window follows that sign.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._presets._watch import Sighting

_POWER = 7.0  # The window is at most the steps so far over this.
PERIOD = 3  # Steps from one visit to the next.


class TailAverageState(NamedTuple):
    """The state of `tail_averaged`.

    Attributes:
        gap: The last point whose gradient was used, minus the average.
        share: The window over its greatest length.
        typical_slope: The recent size of the slope toward the average, at the half-way point.
        count: The number of gradients used.
        inner_state: The inner optimizer's state.
    """

    gap: Tree
    share: jax.Array
    typical_slope: jax.Array
    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState


def tail_averaged(
    opt: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Averages the real parameters, inside `watched`."""

    def init(params: Tree) -> TailAverageState:
        dtype = _leaves.scalar_dtype(params)
        scalars = jnp.ones((), dtype), jnp.zeros((), dtype), jnp.zeros((), jnp.int32)
        return TailAverageState(_leaves.working_zeros(params), *scalars, opt.init(params))

    def update(
        gradients: Tree, state: TailAverageState, params: Tree, *, sighting: Sighting, **extra: Any
    ) -> tuple[Tree, TailAverageState]:
        moves, inner = opt.update(gradients, state.inner_state, params, sighting=sighting, **extra)
        moved, skipped = sighting.moved, sighting.skipped
        count = jnp.where(skipped, state.count, optax.safe_increment(state.count))
        time = jnp.maximum(count, 1).astype(state.share.dtype)
        leaves, returns = (count % PERIOD == phase for phase in (1, 2))

        # Where the parameters would be without the visit, minus the average.
        line = optax.tree.add_scale(moved, 1.5, state.gap)
        slope = _reduce.finite_part(_reduce.tree_dot(sighting.gradients, line, state.count))
        is_heard = returns & (slope != 0)
        typical = 0.9 * state.typical_slope + 0.1 * jnp.abs(slope)
        vote = jnp.where(is_heard, slope / jnp.where(is_heard, typical, 1), 0).clip(-3, 3)
        typical = jnp.where(is_heard, typical, state.typical_slope)
        share = jnp.clip(state.share * jnp.exp(2.5 * vote / jnp.sqrt(time)), 1 / time, 1)

        def advance(gap: jax.Array, gradient: jax.Array, moved: jax.Array, held: Any) -> jax.Array:
            keep = jnp.where(skipped, 1, 1 - _POWER / (_POWER + share * time)).astype(gap.dtype)
            # An idle entry is its own average. One that touches a clamp now and then is not.
            is_idle = (gradient == 0) & (moved == 0) & ~held & ~skipped
            return jnp.where(is_idle, 0, keep * (gap + moved))

        gap = jax.tree.map(advance, state.gap, gradients, moved, sighting.held)
        # The way back is the very vector of the way there, so the two cancel under any scaling.
        there, back = (0.5 * now.astype(time.dtype) for now in (leaves, returns))
        moves = optax.tree.add(moves, _leaves.combined(-there, back, gap, state.gap))
        return moves, TailAverageState(gap, share, typical, count, inner)

    return optax.GradientTransformationExtraArgs(init, update)
