"""The presets' bet on the step size, around any optimizer."""

import optax
from jax.typing import ArrayLike

from optax_kt._internal import _arguments
from optax_kt._presets._step_size import Habits, bettors
from optax_kt._presets._watch import watched


def bet_step_size(
    base: optax.GradientTransformation,
    *,
    decay: optax.Schedule | None = None,
    initial_wealth: ArrayLike = 1e-4,
    max_step_size: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Learns the learning rate of any optimizer by betting on it.

    Each layer has a KT bettor whose bet is its step size. Its coin is positive while going
    further the way that the layer has come would lower the loss. docs/step-size.md has the rule.

    Guarantee: none.

    Args:
        base: An optimizer that returns descent steps, such as `optax.adam(1.0)`. It gets `params`,
            the extra arguments, and finite gradients in float32 or wider.
        decay: A schedule that falls from 1. It scales the base's steps and the coins,
            so that the bet settles as the steps do. A warm-up belongs in `base`.
        initial_wealth: Four times the first step size. The bet climbs from it exponentially.
        max_step_size: The bet never exceeds this.

    Returns:
        A transformation that keeps 9 more bytes for each parameter. `diagnostics` shows the bets.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.bet_step_size(optax.adam(1.0)), jnp.zeros(())
        >>> state, step = opt.init(x), jax.jit(opt.update)
        >>> for _ in range(500):
        ...     update, state = step(x - 1000, state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{x:.0f}")
        1000

    References:
        The reduction is that of `optax.contrib.mechanize` (Cutkosky et al., 2023).
    """
    base = _arguments.as_optimizer("base", base)
    if decay is not None and not callable(decay):
        raise TypeError(
            f"`decay` must be a schedule, but got {decay!r}. "
            "Use, for example, `optax.linear_schedule(1.0, 0.0, total_steps)`."
        )
    _arguments.check_positive("initial_wealth", initial_wealth, "The default suits most uses.")
    if max_step_size is not None:
        _arguments.check_positive("max_step_size", max_step_size, "Leave it out for no limit.")

    first_bet = initial_wealth / 4
    ceiling = float("inf") if max_step_size is None else max_step_size
    return watched(bettors(base, lambda _: first_bet, decay, ceiling, Habits()))
