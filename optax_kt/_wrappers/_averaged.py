"""Online-to-batch conversion."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._internal import _adapters, _arguments, _leaves, _reduce
from optax_kt._internal._leaves import Tree


class AveragedState(NamedTuple):
    """The state of `averaged`. The iterate and the average are kept relative to `params`.

    Attributes:
        count: The number of steps taken.
        gap: The inner optimizer's iterate minus the average.
        expected: What `params` should be after the last update.
        has_params: Whether that update was given `params`. If not, `expected` means nothing.
        interpolation: Where `params` lies between the iterate (0) and the average (1).
        inner_state: The inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    gap: Tree
    expected: Tree
    has_params: jax.Array
    interpolation: jax.Array
    inner_state: optax.OptState

    def offset_to_average(self, params_like: Callable[[Tree], Tree]) -> Tree:
        return _leaves.scaled(self.interpolation - 1, _real_gap(self, params_like(self.gap)))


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
        A transformation that keeps two more arrays for each parameter.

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
            expected=_leaves.working_zeros(params),
            has_params=jnp.array(False),
            interpolation=jnp.array(interpolation, _leaves.scalar_dtype(params)),
            inner_state=opt.init(params),
        )

    def update(
        gradients: Tree, state: AveragedState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, AveragedState]:
        outer, iterate = state._replace(inner_state=None), None
        if params is not None:
            outer, iterate = _catch_up(outer, params)
        steps, inner_state = opt.update(gradients, state.inner_state, iterate, **extra_args)
        taken = state.count if age is None else age(state.inner_state)
        moves, state = _advance(steps, outer, params, taken, power, interpolation)
        return moves, state._replace(inner_state=inner_state)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.gap)


def _real_gap(state: AveragedState, params: Tree) -> Tree:
    """The gap without what rounding, an edit or a transform behind took from the last update.

    Otherwise it would gather steps that `params` never took, and the average would drift off. The
    gap only ever shrinks here, so an edit is never amplified.
    """
    share = 1 - state.interpolation
    inverse = jnp.where(state.has_params[...] & (share > 0), 1 / jnp.where(share > 0, share, 1), 0)

    def shrink(gap: jax.Array, missed: jax.Array) -> jax.Array:
        square = _reduce.real_product(gap, gap)
        kept = 1 + _reduce.real_product(gap, missed) / jnp.where(square > 1e-18, square, jnp.inf)
        return gap * jnp.clip(kept, 0, 1).astype(gap.dtype)

    missed = _leaves.scaled(inverse, optax.tree.sub(params, state.expected))
    return jax.tree.map(shrink, state.gap, missed)


@jax.jit
def _catch_up(state: AveragedState, params: Tree) -> tuple[AveragedState, Tree]:
    """The state with the real gap, and the inner optimizer's iterate."""
    wide = optax.tree.cast_like(params, state.gap)
    gap = _real_gap(state, wide)
    iterate = optax.tree.add(wide, _leaves.scaled(state.interpolation, gap))
    return state._replace(gap=gap), optax.tree.cast_like(iterate, params)


@jax.jit
def _advance(
    steps: Tree,
    state: AveragedState,
    params: Tree,
    taken: jax.Array,
    power: ArrayLike,
    interpolation: ArrayLike,
) -> tuple[Tree, AveragedState]:
    dtype = state.interpolation.dtype
    power, interpolation = jnp.asarray(power, dtype), jnp.asarray(interpolation, dtype)
    # The starting point is the first iterate, so this one is number `taken + 2`.
    played = taken.astype(dtype) + 1
    weight_over_rest = (power + 1) / played
    steps = optax.tree.cast_like(steps, state.gap)
    gap = _leaves.scaled(1 / (1 + weight_over_rest), optax.tree.add(state.gap, steps))
    # params = iterate - interpolation * gap. The difference of two gaps would cancel in long runs.
    of_gap = state.interpolation * weight_over_rest + (state.interpolation - interpolation)
    moves = _leaves.combined(of_gap, 1 - state.interpolation, gap, steps)
    expected = moves if params is None else optax.tree.add(optax.tree.cast_like(params, gap), moves)
    count, has_params = optax.safe_increment(state.count), jnp.array(params is not None)
    return moves, AveragedState(count, gap, expected, has_params, interpolation, None)
