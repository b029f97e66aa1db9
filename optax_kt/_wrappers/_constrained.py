"""Constraints by surrogate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt import _inspection
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce
from optax_kt._internal._leaves import Tree


class ConstrainedState(NamedTuple):
    """The state of `constrained`.

    Attributes:
        excess: The inner optimizer's iterate minus its projection, which is `params`.
        average_offset: The projected average minus `params`; `None` if nothing inside averages.
        size: The number of parameters.
        inner_state: The inner optimizer's state.
    """

    excess: Tree
    average_offset: Tree
    size: jax.Array
    inner_state: optax.OptState

    def offset_to_average(self, params_like: Callable[[Tree], Tree]) -> Tree:
        return self.average_offset


def constrained(
    opt: optax.GradientTransformation, projection: Callable[[Tree], Tree]
) -> optax.GradientTransformationExtraArgs:
    """Keeps any optimizer's parameters in a convex set.

    `opt` moves a free iterate `z`, and `params` is its projection `p`. With `n` the unit vector
    along `z - p`, `opt` is fed `g - min(<g, n>, 0) n`: the gradient without the part that would
    push `z` further out. Projecting after `opt` instead leaves it at the wrong point.

    Guarantee: against any point of the set, the regret is at most that of `opt` on the surrogate
    gradients, whose norm is at most the gradient's.

    Args:
        opt: Any optax optimizer. It is handed `z` as its `params`, and the extra arguments.
        projection: The Euclidean projection onto the set, from a tree like the parameters to
            another. Bind those of `optax.projections` with `functools.partial`.

    Returns:
        A transformation whose `update` needs `params`, and returns the next feasible point minus
        them. Put it last in a chain. A start outside the set is projected by the first step.

    Examples:
        >>> import functools, jax.numpy as jnp, optax, optax_kt
        >>> ball = functools.partial(optax.projections.projection_l2_ball, scale=1.0)
        >>> opt, x = optax_kt.constrained(optax_kt.kt(), ball), jnp.zeros(2)
        >>> state = opt.init(x)
        >>> for _ in range(300):
        ...     update, state = opt.update(x - jnp.array([3.0, 4.0]), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{x[0]:.2f} {x[1]:.2f}")
        0.60 0.80

    References:
        The surrogate gradient is Ashok Cutkosky's.
    """
    opt = _arguments.as_optimizer("opt", opt)
    if not callable(projection):
        raise TypeError(
            f"`projection` must be a function of the parameters, but got {projection!r}. "
            "Use, for example, `optax.projections.projection_simplex`."
        )

    def init(params: Tree) -> ConstrainedState:
        inner_state = opt.init(params)
        zeros = _leaves.working_zeros(params)
        averages = _inspection.eval_params(inner_state, zeros) is not zeros
        return ConstrainedState(
            excess=zeros,
            average_offset=_leaves.working_zeros(params) if averages else None,
            size=_reduce.make_anchor(params),
            inner_state=inner_state,
        )

    def project(point: Tree) -> Tree:
        projected = _adapters.select_like(point, projection(point), "projection(params)")
        return optax.tree.cast_like(projected, point)

    @jax.jit
    def land(steps: Tree, state: ConstrainedState, params: Tree) -> tuple[Tree, ConstrainedState]:
        params = optax.tree.cast_like(params, state.excess)
        iterate = optax.tree.add(params, state.excess, optax.tree.cast_like(steps, params))
        target = project(iterate)
        state = state._replace(excess=optax.tree.sub(iterate, target))
        if state.average_offset is not None:
            average = project(_inspection.eval_params(state.inner_state, iterate))
            state = state._replace(average_offset=optax.tree.sub(average, target))
        return optax.tree.sub(target, params), state

    def update(
        gradients: Tree, state: ConstrainedState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, ConstrainedState]:
        if not jax.tree.leaves(gradients):
            return gradients, state
        _arguments.require_params(params, "`constrained`")
        _reduce.refuse_split(state.size, gradients, "The projection of `constrained`")
        surrogate, iterate = _surrogate(gradients, state.excess, params, state.size)
        steps, inner_state = opt.update(surrogate, state.inner_state, iterate, **extra_args)
        return land(steps, state._replace(inner_state=inner_state), params)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.excess)


@jax.jit
def _surrogate(gradients: Tree, excess: Tree, params: Tree, anchor: jax.Array) -> tuple[Tree, Tree]:
    """The gradient for the inner optimizer, and its iterate."""
    wide, point = optax.tree.cast_like(gradients, excess), optax.tree.cast_like(params, excess)
    distance_squared = _reduce.tree_dot(excess, excess, anchor)
    # Inside the set, the excess is the projection's rounding error and points anywhere.
    noise = (8 * float(jnp.finfo(distance_squared.dtype).eps)) ** 2
    outside = distance_squared > noise * _reduce.tree_dot(point, point, anchor)
    inverse = jnp.where(outside, jax.lax.rsqrt(jnp.where(outside, distance_squared, 1)), 0)
    normal = _leaves.scaled(inverse, excess)
    push = jnp.minimum(_reduce.tree_dot(jax.tree.map(_reduce.finite_part, wide), normal, anchor), 0)
    surrogate = optax.tree.sub(wide, _leaves.scaled(push, normal))
    iterate = optax.tree.add(point, excess)
    return optax.tree.cast_like(surrogate, gradients), optax.tree.cast_like(iterate, params)
