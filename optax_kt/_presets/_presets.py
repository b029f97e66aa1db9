"""Optimizers that need no settings: a guard, a direction, and a bet on the step size."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

from optax_kt import _inspection
from optax_kt._internal import _adapters, _arguments
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _schedules
from optax_kt._presets._adam_direction import adam_direction
from optax_kt._presets._guard import guard
from optax_kt._presets._kronecker_direction import rotated_adam
from optax_kt._presets._step_size import bet_step_size
from optax_kt._presets._weight_decay import decay_weights, with_decay_rates
from optax_kt._wrappers._averaged import averaged

Direction = Callable[[], optax.GradientTransformation]


def auto(
    *, total_steps: ArrayLike | None = None, weight_decay: ArrayLike = 0.0, mask: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Trains a model with nothing to tune: `bet_step_size` on `kronecker_direction`.

    Guarantee: none. docs/benchmarks.md measures it.

    Args:
        total_steps: The length of the run. The steps then warm up over its first 20% and decay
            linearly over its last 70%; after it, all updates are zero. With `None`, the run may
            have any length, and `eval_params` returns an average of the iterates.
        weight_decay: Decoupled, as in `optax.adamw`: each step takes this much of a weight, times
            the current step size. Unless it is 0, `update` needs `params`.
        mask: Which leaves decay: booleans in a tree like the parameters or a prefix of it, or a
            function from the parameters to such a tree. By default all do.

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
    return _preset(rotated_adam, total_steps, weight_decay, mask)


def kt_adam(
    *, total_steps: ArrayLike | None = None, weight_decay: ArrayLike = 0.0, mask: Any = None
) -> optax.GradientTransformationExtraArgs:
    """The light sibling of `auto`: `bet_step_size` on Adam's direction, `-m / sqrt(v)`.

    The arguments are those of `auto`. The state takes 12 bytes for each float32 parameter with
    `total_steps`, and 16 without. Guarantee: none.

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
    return _preset(adam_direction, total_steps, weight_decay, mask)


def kronecker_direction() -> optax.GradientTransformationExtraArgs:
    """The descent steps that `auto` bets on, at unit rate, for use with a rate of your own.

    Each leaf is viewed as a matrix, with its bias as one more row. Adam runs in the eigenbases of
    that matrix's row and column gradient covariances, and directions of little energy get a
    further boost. A side stays diagonal if it is longer than 512, or than 2,048 if it is the
    shorter one. Gradients are guarded against spikes and non-finite entries. Guarantee: none.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt = optax.chain(optax_kt.kronecker_direction(), optax.scale(0.5))
        >>> update, _ = opt.update(jnp.array([2.0, -2.0]), opt.init(jnp.zeros(2)))
        >>> print(update.round(2))
        [-0.5  0.5]

    References:
        Adam in these bases is SOAP (Vyas et al., 2024).
    """
    return _adapters.compiled(_build_direction)


def _guarded(opt: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    def template(state: optax.OptState) -> Tree:
        return next(_inspection.find(state, "first_moment")).first_moment

    chain = optax.chain(guard(), opt)

    def update(gradients: Tree, state: optax.OptState, params: Tree, **extra_args: Any) -> tuple:
        gradients = optax.tree.cast_like(gradients, template(state))
        return chain.update(gradients, state, params, **extra_args)

    return _adapters.on_trainable_leaves(chain.init, update, template)


def _build_direction() -> optax.GradientTransformationExtraArgs:
    return _guarded(rotated_adam())


def _build(
    direction: Direction, *, total_steps: ArrayLike | None, weight_decay: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    base = optax.chain(
        direction(), decay_weights(), optax.scale_by_schedule(_schedules.warm_up(total_steps))
    )
    limit = _schedules.max_step_size(weight_decay)
    if total_steps is None:
        opt = averaged(
            bet_step_size(base, max_step_size=limit),
            power=6.0,
            interpolation=0.3,
            age=lambda state: state.age,
        )
    else:
        opt = bet_step_size(base, decay=_schedules.decay(total_steps), max_step_size=limit)
    return _guarded(opt)


def _preset(
    direction: Direction, total_steps: ArrayLike | None, weight_decay: ArrayLike, mask: Any
) -> optax.GradientTransformationExtraArgs:
    if total_steps is not None:
        _arguments.check_scalar(
            "total_steps",
            total_steps,
            lambda steps: 1 <= steps < 2**31 and steps.is_integer(),
            "a whole number from 1 to 2^31 - 1",
            "Leave it out to train for any length.",
        )
    opt = _adapters.compiled(
        _build, direction, uses=("decay_rates",), total_steps=total_steps, weight_decay=weight_decay
    )
    return with_decay_rates(opt, weight_decay, mask)
