"""Online-to-batch conversion."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._internal import _adapters, _arguments, _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._internal._passes import stored


class AveragedState(NamedTuple):
    """The state of `averaged`. Both points are kept relative to `params`, so edits carry over.

    Attributes:
        count: The number of steps taken.
        gap: The inner optimizer's iterate minus the average.
        interpolation: Where `params` lies between the iterate (0) and the average (1).
        inner_state: The inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    gap: Tree
    interpolation: jax.Array
    inner_state: optax.OptState

    def offset_to_average(self) -> Tree:
        return _leaves.scaled(self.interpolation - 1, self.gap)


def averaged(
    opt: optax.GradientTransformation,
    *,
    power: ArrayLike = 4.0,
    interpolation: ArrayLike = 0.5,
    age: Callable[[optax.OptState], jax.Array] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a weighted average of any optimizer's iterates; `eval_params` returns it.

    The `t`-th iterate `z` enters as `average += (power + 1) / (t + power) * (z - average)`, so its
    weight grows like `t^power`. `params`, where gradients are taken, is
    `interpolation * average + (1 - interpolation) * z`.

    Guarantee: with `power=0` and convex losses, the average's expected excess loss is at most the
    inner regret over the number of steps (`theory.online_to_batch_rate`), for any
    `interpolation`. Other powers forget the early iterates faster, and have no guarantee here.

    Args:
        opt: Any optax optimizer. It is handed `z` as its `params`, and the extra arguments.
        power: 0 gives uniform weights; more favours recent iterates.
        interpolation: 0 takes gradients at the iterate and 1 at the average.
        age: From the state of `opt`, a number to use in place of the steps taken so far. A smaller
            one shortens the average's memory.

    Returns:
        A transformation that keeps one more array for each parameter.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.averaged(optax_kt.kt()), jnp.zeros(())
        >>> state = opt.init(x)
        >>> for _ in range(1000):
        ...     update, state = opt.update(jnp.sign(x - 10), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{optax_kt.eval_params(state, x):.0f}")
        10

    References:
        The interpolation is that of `optax.contrib.schedule_free` (Defazio et al., 2024).
    """
    opt = _arguments.as_optimizer("opt", opt)
    _arguments.check_scalar(
        "power", power, lambda p: 0 <= p < float("inf"), "at least 0", "Use 0 for uniform weights."
    )
    _arguments.check_scalar(
        "interpolation",
        interpolation,
        lambda share: 0 <= share <= 1,
        "between 0 and 1",
        "Use 0 for gradients at the iterate, and 1 for gradients at the average.",
    )

    def init(params: Tree) -> AveragedState:
        return AveragedState(
            count=jnp.zeros((), jnp.int32),
            gap=_leaves.working_zeros(params),
            interpolation=jnp.array(interpolation, _leaves.scalar_dtype(params)),
            inner_state=opt.init(params),
        )

    def update(
        gradients: Tree, state: AveragedState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, AveragedState]:
        iterate = None if params is None else _iterate(params, state.gap, state.interpolation)
        steps, inner_state = opt.update(gradients, state.inner_state, iterate, **extra_args)
        taken = state.count if age is None else age(state.inner_state)
        moves, state = _advance(
            steps, state._replace(inner_state=None), taken, power, interpolation
        )
        if params is not None and jnp.finfo(_leaves.narrowest_dtype(params)).bits < 32:
            state = state._replace(gap=_absorb_rounding(state, params, moves))
        return moves, state._replace(inner_state=inner_state)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.gap)


@jax.jit
def _iterate(params: Tree, gap: Tree, interpolation: jax.Array) -> Tree:
    offsets = _leaves.scaled(interpolation, gap)
    return jax.tree.map(lambda p, d: (p.astype(d.dtype) + d).astype(p.dtype), params, offsets)


@jax.jit
def _advance(
    steps: Tree, state: AveragedState, taken: jax.Array, power: ArrayLike, interpolation: ArrayLike
) -> tuple[Tree, AveragedState]:
    dtype = state.interpolation.dtype
    power, interpolation = jnp.asarray(power, dtype), jnp.asarray(interpolation, dtype)
    # The starting point is the first iterate, so this one is number `taken + 2`.
    played = taken.astype(dtype) + 1
    weight_over_rest = (power + 1) / played
    steps = stored(optax.tree.cast_like(steps, state.gap))
    rest = 1 / (1 + weight_over_rest)
    gap = _leaves.combined(rest, rest, state.gap, steps)
    # params = iterate - interpolation * gap, and the old gap follows from the new one.
    of_gap = state.interpolation * weight_over_rest + (state.interpolation - interpolation)
    moves = _leaves.combined(*stored((of_gap, 1 - state.interpolation)), gap, steps)
    return moves, AveragedState(optax.safe_increment(state.count), gap, interpolation, None)


@jax.jit
def _absorb_rounding(state: AveragedState, params: Tree, moves: Tree) -> Tree:
    """The gap that keeps the average exact when half precision loses part of a move.

    Otherwise the gap would gather steps that `params` never took, and the average would drift off.
    """
    share = 1 - state.interpolation
    # Close to the average, the correction would mostly add noise to the iterate.
    inverse = jnp.where(share > 0.05, 1 / jnp.maximum(share, 0.05), 0)

    def rounding(param: jax.Array, move: jax.Array) -> jax.Array:
        if param.dtype == move.dtype:
            return jnp.zeros_like(move)
        exact, info = param.astype(move.dtype) + move, jnp.finfo(param.dtype)
        return jax.lax.reduce_precision(exact, info.nexp, info.nmant) - exact

    return optax.tree.add(state.gap, _leaves.scaled(inverse, jax.tree.map(rounding, params, moves)))
