"""Guarantees for problems that reduce to coin betting: experts and stochastic optimization."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._betting._bettor import CAUTION, SQUARE_WEIGHT
from optax_kt.theory._bounds import regret_bound
from optax_kt.theory._domain import AT_LEAST_ONE_STEP, WHOLE_STEPS, evaluate
from optax_kt.theory._potentials import adaptive_log, granted
from optax_kt.theory._solve import bisect, newton

RegretBound = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def experts_regret_bound(kl: ArrayLike, num_steps: ArrayLike) -> jax.Array:
    """The regret bound of one KT bettor per expert, for losses in [0, 1].

        sqrt(T (2 KL + ln T + 1))

    Source: the algorithm is from Orabona and Pál (2016); the bound is this project's derivation
    from `log_wealth_bound`, in docs/theory.md.

    Args:
        kl: The Kullback-Leibler divergence of the comparator from the prior. For a single expert,
            it is minus the log of its prior weight.
        num_steps: T, a whole number.

    Examples:
        >>> import math
        >>> from optax_kt import theory
        >>> print(f"{theory.experts_regret_bound(math.log(10), 1000):.1f}")  # The best of ten.
        111.9
    """
    return evaluate(_experts, WHOLE_STEPS, kl=kl, num_steps=num_steps)


def adaptive_experts_regret_bound(
    kl: ArrayLike,
    num_steps: ArrayLike,
    caution: ArrayLike = CAUTION,
    *,
    square_weight: ArrayLike = SQUARE_WEIGHT,
    first_release: ArrayLike = 1.0,
) -> jax.Array:
    """The regret bound of experts that learn one shared loss range, in units of its final value.

        the s >= 0 with adaptive_log_potential(s, T) = KL + ln(1 + (1 / r - 1) min(T, 256) / 8)

    It bounds the regret on the clipped losses. The defaults are those of `experts()`, for which
    the right side is KL. Source: this project's derivation, in docs/theory.md.

    Args:
        kl: The Kullback-Leibler divergence of the comparator from the prior.
        num_steps: T, or any other bound on every expert's sum of squared coins.
        caution: As in `adaptive_log_potential`.
        square_weight: As in `adaptive_log_potential`.
        first_release: r in (0, 1], the share of the initial wealth that each bettor starts with.

    Examples:
        >>> import math
        >>> from optax_kt import theory
        >>> rule = {"caution": 10, "square_weight": 1}
        >>> print(f"{theory.adaptive_experts_regret_bound(math.log(10), 1000, **rule):.1f}")
        99.6
    """
    return evaluate(
        _adaptive_experts,
        kl=kl,
        num_steps=num_steps,
        caution=caution,
        square_weight=square_weight,
        first_release=first_release,
    )


def online_to_batch_rate(
    comparator: ArrayLike,
    num_steps: ArrayLike,
    initial_wealth: ArrayLike = 1.0,
    *,
    bound: RegretBound = regret_bound,
) -> jax.Array:
    """A bound on the expected excess loss of the uniform average of T >= 1 iterates.

        bound(comparator, T, initial_wealth) / T

    It holds for a convex loss and unbiased gradients of norm at most 1. Source: the
    online-to-batch conversion of the lecture's Example 1.

    Args:
        comparator: The offset of the minimizer from the starting point.
        num_steps: T.
        initial_wealth: The wealth that the bettor starts with.
        bound: The regret bound of the optimizer, such as `adaptive_regret_bound`.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.online_to_batch_rate(10.0, 100):.4f}")
        3.1205
    """
    return evaluate(
        _rate,
        AT_LEAST_ONE_STEP,
        function=bound,
        comparator=comparator,
        num_steps=num_steps,
        initial_wealth=initial_wealth,
    )


def steps_for_accuracy(
    comparator: ArrayLike,
    accuracy: ArrayLike,
    initial_wealth: ArrayLike = 1.0,
    *,
    bound: RegretBound = regret_bound,
) -> jax.Array:
    """The least whole T >= 1 with `online_to_batch_rate(comparator, T) <= accuracy`.

    The other arguments are those of `online_to_batch_rate`, and the rate must fall with T. The
    result is a float, as precise as the rate, with a gradient of zero. It is infinite if 1e18 steps
    are too few. Source: the online-to-batch conversion of the lecture's Example 1.

    Examples:
        >>> from optax_kt import theory
        >>> print(int(theory.steps_for_accuracy(10.0, 3.125)))
        100
    """
    return evaluate(
        _steps,
        function=bound,
        comparator=comparator,
        accuracy=accuracy,
        initial_wealth=initial_wealth,
    )


def _experts(kl: jax.Array, t: jax.Array) -> jax.Array:
    played = jnp.maximum(t, 0.5)
    return jnp.where(t == 0, 0, jnp.sqrt(played * (2 * kl + jnp.log(played) + 1)))


def _adaptive_experts(
    kl: jax.Array, t: jax.Array, d: jax.Array, k: jax.Array, r: jax.Array
) -> jax.Array:
    nothing = (kl == 0) & (t == 0)
    level = jnp.where(nothing, 1, kl + jnp.log1p(granted(t, r) / r))
    rise = level - adaptive_log(jnp.zeros_like(t), t, d, k)
    # Just above the root, whether the potential is still Gaussian there or already exponential.
    start = jnp.log(rise + jnp.sqrt(2 * rise) * jnp.sqrt(1 + d + k * t))
    log_s = newton(lambda log_s: adaptive_log(jnp.exp(log_s), t, d, k) - level, start, jnp.inf)
    return jnp.where(nothing, 0, jnp.exp(log_s))


def _rate(bound: RegretBound, u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return bound(u, t, eps) / t


def _steps(bound: RegretBound, u: jax.Array, accuracy: jax.Array, eps: jax.Array) -> jax.Array:
    def whole(t: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.ceil(t), 1)

    most = jnp.full_like(u, 1e18)
    _, steps = bisect(lambda t: _rate(bound, u, whole(t), eps) <= accuracy, most)
    return jnp.where(steps < most, whole(steps), jnp.inf)
