"""Optimizers that need no settings: a direction, and a bet on each layer's step size."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._internal import _adapters, _arguments
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _guard, _layout, _prior
from optax_kt._presets._direction import direction
from optax_kt._presets._step_size import Habits, StepSizeState, bettors
from optax_kt._presets._tail_average import TailAverageState, tail_averaged
from optax_kt._presets._watch import WatchState, watched
from optax_kt._presets._weight_decay import decay_weights, with_decay_rates

_DECAY_SHARE = 0.7
_WARM_UP = 20


class PresetState(NamedTuple):
    """The state of `auto` and `kt_adam`: `total_steps` if it was given, and all the rest."""

    # Under the argument's name, `optax.tree.set` would edit it to no effect.
    horizon: jax.Array | None
    watch: WatchState

    def steps(self) -> jax.Array:
        inner = self.watch.inner_state
        return (inner.inner_state if isinstance(inner, TailAverageState) else inner).count

    def offset_to_average(self, params_like: Callable[[Tree], Tree]) -> Tree:
        watch, tail = self.watch, self.watch.inner_state
        if not isinstance(tail, TailAverageState):
            return None

        def offset(gap: jax.Array, previous: jax.Array, param: jax.Array) -> jax.Array:
            back = previous - jnp.where(watch.has_params, param, 0)
            return jnp.where(gap == 0, 0, back - gap)

        return jax.tree.map(offset, tail.gap, watch.previous, params_like(tail.gap))


def _without_a_rate[**P, R](preset: Callable[P, R]) -> Callable[P, R]:
    """Explains what is wrong with a learning rate that was given by habit."""

    @functools.wraps(preset)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if args or "learning_rate" in kwargs:
            name, rate = preset.__name__, kwargs.get("learning_rate", *args[:1])
            raise TypeError(
                f"`{name}` finds its own learning rate, but got {rate!r}. Call `{name}()`, or "
                f"`{name}(total_steps=...)` if the length is known. `max_step_size` caps the rate."
            )
        return preset(*args, **kwargs)

    return checked


@_without_a_rate
def auto(
    *,
    total_steps: ArrayLike | None = None,
    weight_decay: ArrayLike | optax.Schedule = 0.0,
    mask: Any = None,
    max_step_size: ArrayLike | None = None,
    dimension_numbers: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains a model with nothing to tune: bets on each layer's rate for `kronecker_direction`.

    Guarantee: none. docs/benchmarks.md measures it.

    Args:
        total_steps: The length of the run. The steps then decay linearly over its last 70%;
            after it, all updates are zero. With `None`, the run may have any length, and
            `eval_params` averages the recent parameters as far as that lowers the loss.
        weight_decay: Decoupled, as in `optax.adamw`: each step takes this much of a weight, times
            the current step size. It may be a schedule. Unless it is 0, `update` needs `params`.
        mask: Which leaves decay: booleans in a tree like the parameters or a prefix of it, or a
            function from the parameters to such a tree. By default all do.
        max_step_size: No layer's step size exceeds this. It is in the units of Adam's rate.
        dimension_numbers: Overrides which axes of a leaf are its inputs and its outputs; the others
            are a stack. It is an `optax.contrib.MuonDimensionNumbers` or `None` for each leaf, in
            a tree like the parameters or a prefix of it, or a function that returns such a tree.
            `describe` shows the result.

    Returns:
        A transformation. Evaluate and ship `eval_params(state, params)`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.auto(total_steps=300), jnp.zeros(2)
        >>> state = opt.init(x)
        >>> for _ in range(300):
        ...     update, state = opt.update(x - jnp.array([3.0, -40.0]), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(optax_kt.eval_params(state, x).round(1))
        [  3. -40.]
    """
    return _preset(
        _layout.as_overrides(dimension_numbers), total_steps, weight_decay, mask, max_step_size
    )


@_without_a_rate
def kt_adam(
    *,
    total_steps: ArrayLike | None = None,
    weight_decay: ArrayLike | optax.Schedule = 0.0,
    mask: Any = None,
    max_step_size: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The light sibling of `auto`: the same bets, on Adam's direction, `-m / sqrt(v)`.

    The arguments are those of `auto`, without `dimension_numbers`. The state takes 17 bytes for
    each float32 parameter with `total_steps`, and 21 without. Guarantee: none.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.kt_adam(), jnp.zeros(2)
        >>> state = opt.init(x)
        >>> for _ in range(500):
        ...     update, state = opt.update(x - jnp.array([3.0, -40.0]), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(optax_kt.eval_params(state, x).round(1))
        [  3. -40.]
    """
    return _preset(None, total_steps, weight_decay, mask, max_step_size)


def kronecker_direction(*, dimension_numbers: Any = None) -> optax.GradientTransformationExtraArgs:
    """The descent steps that `auto` bets on, at unit rate, for use with a rate of your own.

    Each leaf is viewed as a matrix, with its bias as one more row. Adam runs in the eigenbases of
    that matrix's row and column gradient covariances, and directions of little energy get a
    further boost. Long sides are cut into blocks. Gradients are guarded against spikes and
    non-finite entries. Guarantee: none.

    Args:
        dimension_numbers: As for `auto`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt = optax.chain(optax_kt.kronecker_direction(), optax.scale(0.5))
        >>> update, _ = opt.update(jnp.array([2.0, -2.0]), opt.init(jnp.zeros(2)))
        >>> print(update.round(2))
        [-0.5  0.5]

    References:
        Adam in these bases is SOAP (Vyas et al., 2024).
    """
    return _adapters.compiled(_build_direction, _layout.as_overrides(dimension_numbers))


def _build_direction(overrides: _layout.Overrides) -> optax.GradientTransformationExtraArgs:
    opt = direction(overrides)

    def update(gradients: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        gradients = optax.tree.cast_like(gradients, state.first_moment)
        gradients, sizes, guard = _guard.made_finite(gradients, state.guard, state.size)
        return opt.update(gradients, state._replace(guard=guard), sizes=sizes)

    return _adapters.on_trainable_leaves(opt.init, update, lambda state: state.first_moment)


def _warm_up(age: jax.Array) -> jax.Array:
    return jnp.minimum(age / _WARM_UP, 1)


def _slowing(age: jax.Array) -> jax.Array:
    """With no end to decay to, steps shrink slowly unless the bet rises to make up for it."""
    return jax.lax.rsqrt(1 + age / 100)


def open_ended(age: jax.Array) -> jax.Array:
    return _warm_up(age) * _slowing(age)


def _guard_of(base_state: tuple) -> _guard.GuardState:
    return base_state[0].guard


def _build(
    overrides: _layout.Overrides | None,
    *,
    total_steps: ArrayLike | None,
    weight_decay: ArrayLike,
    max_step_size: ArrayLike | None,
) -> optax.GradientTransformationExtraArgs:
    def as_float(value: Any) -> jax.Array:
        return jnp.asarray(value).astype(jnp.float32)

    def decay(count: Any) -> jax.Array:
        total = as_float(total_steps)
        return jnp.clip((total - as_float(count)) / (_DECAY_SHARE * total), 0, 1)

    # Weight decay may take at most a tenth of a weight in one step; more would oscillate.
    ceiling = 0.1 / jnp.maximum(as_float(weight_decay), 1e-30)
    if max_step_size is not None:
        ceiling = jnp.minimum(ceiling, as_float(max_step_size))
    base = optax.chain(direction(overrides), decay_weights())
    lean = _prior.lean_down_and_up if overrides is None else _prior.lean_down
    if total_steps is None:

        def lean_on_slowed_bets(state: StepSizeState, distance: jax.Array) -> jax.Array:
            slowing = _slowing(state.age.astype(state.step_size.dtype))
            return lean(state._replace(step_size=slowing * state.step_size), distance)

        habits = Habits(open_ended, lean_on_slowed_bets, _guard_of)
        opt = watched(tail_averaged(bettors(base, _prior.first_bet, None, ceiling, habits)))
    else:
        habits = Habits(_warm_up, lean, _guard_of)
        opt = watched(bettors(base, _prior.first_bet, decay, ceiling, habits))

    def wrap(watch: WatchState) -> PresetState:
        return PresetState(
            None if total_steps is None else jnp.array(total_steps, jnp.int32), watch
        )

    def update(gradients: Tree, state: PresetState, params: Tree, **extra_args: Any) -> tuple:
        if (state.horizon is None) != (total_steps is None):
            raise ValueError(
                "`total_steps` was given for only one of this optimizer and the one that made the "
                "state. Give it for both or neither, or call `init` again."
            )
        moves, watch = opt.update(gradients, state.watch, params, **extra_args)
        return moves, wrap(watch)

    return optax.GradientTransformationExtraArgs(lambda params: wrap(opt.init(params)), update)


def _preset(
    overrides: _layout.Overrides | None,
    total_steps: ArrayLike | None,
    weight_decay: ArrayLike | optax.Schedule,
    mask: Any,
    max_step_size: ArrayLike | None,
) -> optax.GradientTransformationExtraArgs:
    if total_steps is not None:
        _arguments.check_scalar(
            "total_steps",
            total_steps,
            lambda steps: 1 <= steps < 2**31 and steps.is_integer(),
            "a whole number from 1 to 2^31 - 1",
            "Leave it out to train for any length.",
        )
    if max_step_size is not None:
        _arguments.check_positive("max_step_size", max_step_size, "Leave it out for no limit.")

    def make(rate: ArrayLike) -> optax.GradientTransformationExtraArgs:
        return _adapters.compiled(
            _build,
            overrides,
            uses=("decay_rates",),
            total_steps=total_steps,
            weight_decay=rate,
            max_step_size=max_step_size,
        )

    return with_decay_rates(make, weight_decay, mask)
