"""`tracking` as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._betting._kt import KTState
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._constrained import ConstrainedState
from optax_kt._wrappers._experts import ExpertsState
from optax_kt._wrappers._tracking import _simplex, _space


class TrackingState(NamedTuple):
    """The state of `tracking`.

    Attributes:
        count: The number of steps taken.
        candidates: The followers, the point of the inner optimizer, and the referee.
        size: The number of parameters.
        inner_state: The inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    candidates: _simplex.Field | _space.Pair
    size: jax.Array
    inner_state: Any


def tracking(opt: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Follows a target that moves, with no window, rate or horizon to set.

    `opt` weighs its whole past, so it turns ever more slowly. Followers that forget run beside it,
    and `params` is a blend of them all, weighted by bettors who never write a candidate off.

    - For `experts`, the followers are fixed share at 16 rates.
    - For `kt`, the follower is gradient descent that bets on its step sizes. They start at 1% of
      the initial wealth. It takes no other setting from `opt` but the set of `constrained`.

    Guarantee: for `experts`, on every interval and against every expert, the largest gap between
    two losses of a round times `theory.tracking_regret_bound`. A round whose gap is more than twice
    the learned unit counts with its losses scaled down. For `kt` and `constrained`, none.

    Args:
        opt: `kt(...)`, `constrained(kt(...), projection)` or `experts(...)`. Chain any other
            transform around the result.

    Returns:
        A transformation whose `update` needs `params`. Its memory and the time of a step do not
        grow with the steps.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt, weights = optax_kt.tracking(optax_kt.experts()), jnp.full(2, 0.5)
        >>> state = opt.init(weights)
        >>> for losses in 1000 * [jnp.array([0.0, 1.0])] + 20 * [jnp.array([1.0, 0.0])]:
        ...     update, state = opt.update(losses, state, weights)
        ...     weights = optax.apply_updates(weights, update)
        >>> print(f"{weights[1]:.2f}")
        1.00

    References:
        Fixed share is from Herbster and Warmuth, "Tracking the Best Expert", 1998.
    """
    opt = _arguments.as_optimizer("opt", opt)

    def init(params: Tree) -> TrackingState:
        inner_state = opt.init(params)
        _check_wrappable(inner_state)
        candidates: _simplex.Field | _space.Pair
        if isinstance(inner_state, ExpertsState):
            candidates = _simplex.init(_leaves.working_copy(params), _leaves.scalar_dtype(params))
        else:
            candidates = _space.init(opt, inner_state, params)
        count = jnp.zeros((), jnp.int32)
        return TrackingState(count, candidates, _reduce.make_anchor(params), inner_state)

    @jax.jit
    def play(gradients: Tree, state: TrackingState, params: Tree) -> tuple[Tree, TrackingState]:
        _reduce.refuse_split(state.size, gradients, "`tracking`")
        count = optax.safe_increment(state.count)
        game: Any = _space if isinstance(state.candidates, _space.Pair) else _simplex
        moves, inner_state, candidates = game.play(
            opt, gradients, state.inner_state, state.candidates, params, count
        )
        return moves, TrackingState(count, candidates, state.size, inner_state)

    def update(
        gradients: Tree, state: TrackingState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, TrackingState]:
        if not jax.tree.leaves(gradients):
            return gradients, state
        _arguments.require_params(params, "`tracking`")
        return play(gradients, state, params)

    return _adapters.on_trainable_leaves(init, update, _like_params)


def _like_params(state: TrackingState) -> Tree:
    if isinstance(state.candidates, _space.Pair):
        return state.candidates.gap
    return state.inner_state.prior


def _check_wrappable(state: optax.OptState) -> None:
    """The followers must keep to the set of `opt`, which only these optimizers reveal."""
    bettor = state.inner_state if isinstance(state, ConstrainedState) else state
    if not (isinstance(bettor, KTState) or isinstance(state, ExpertsState)):
        raise TypeError(
            "`tracking` wraps `kt(...)`, `constrained(kt(...), projection)` or `experts(...)`, but "
            f"`opt` is or holds another optimizer, whose state is a `{type(bettor).__name__}`. "
            "Wrap one of those alone, and put the rest around it, as in "
            "`optax.chain(optax.clip(1.0), optax_kt.tracking(optax_kt.kt()))`."
        )
