"""Upper bounds on regret, for gradients of norm at most 1."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._betting._bettor import CAUTION, FIRST_RELEASE, SQUARE_WEIGHT
from optax_kt.theory._domain import AT_LEAST_ONE_STEP, choose, evaluate
from optax_kt.theory._duality import gaussian_exact, gaussian_log, log_ratio, potential_conjugate
from optax_kt.theory._potentials import (
    adaptive_log,
    adaptive_slope,
    granted,
    kt_log,
    kt_slope,
)


def regret_bound(
    comparator: ArrayLike, num_steps: ArrayLike, initial_wealth: ArrayLike = 1.0
) -> jax.Array:
    """The exact regret bound of `kt(grad_bound=1.0)`: the conjugate of its potential F.

        R_T(u) = eps + max over 0 <= s <= T of (|u| s - eps F_T(s))

    With `grad_bound=G`, multiply by G. With one bettor per coordinate, sum over the coordinates.
    Source: the lecture's Theorem 4, applied to `log_potential`.

    Args:
        comparator: u, the offset of the comparator from the starting point. For a bettor on
            vectors, its norm.
        num_steps: T, the number of rounds. It need not be whole.
        initial_wealth: eps.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.regret_bound(10.0, 100):.2f}")
        312.05
    """
    return evaluate(
        _regret_bound, comparator=comparator, num_steps=num_steps, initial_wealth=initial_wealth
    )


def adaptive_regret_bound(
    comparator: ArrayLike,
    square_sum: ArrayLike,
    initial_wealth: ArrayLike = 1.0,
    caution: ArrayLike = CAUTION,
    *,
    square_weight: ArrayLike = SQUARE_WEIGHT,
    first_release: ArrayLike = FIRST_RELEASE,
) -> jax.Array:
    """The regret bound of `kt()` on its clipped gradients, in units of its final gradient bound.

        eps (r + (1 - r) min(v, 256) / 8) + max over s >= 0 of (|u| s - r eps P(s, v))

    The defaults are those of `kt()`. Source: the lecture's Theorem 4, applied to
    `adaptive_log_potential`; see docs/theory.md.

    Args:
        comparator: u, the offset of the comparator from the starting point. For a bettor on
            vectors, its norm.
        square_sum: v, the sum of the squared coins. The bound increases with it, so passing the
            number of steps gives a bound that holds before the run.
        initial_wealth: eps.
        caution: As in `adaptive_log_potential`.
        square_weight: As in `adaptive_log_potential`.
        first_release: r in (0, 1], the share of the initial wealth that the bettor starts with.

    Examples:
        >>> from optax_kt import theory
        >>> rule = {"caution": 10, "square_weight": 1, "first_release": 1}
        >>> print(f"{theory.adaptive_regret_bound(10.0, 100, **rule):.1f}")
        323.8
    """
    return evaluate(
        _adaptive_regret_bound,
        comparator=comparator,
        square_sum=square_sum,
        initial_wealth=initial_wealth,
        caution=caution,
        square_weight=square_weight,
        first_release=first_release,
    )


def closed_form_regret_bound(
    comparator: ArrayLike,
    num_steps: ArrayLike,
    initial_wealth: ArrayLike = 1.0,
    *,
    form: str = "lambert",
) -> jax.Array:
    """A closed form that is never below `regret_bound`, and takes the same arguments.

    With `B = eps / sqrt(e T)`, `z = T² u² / eps²`, `w = lambert_w(e z)` and `m = 1 + pi T / 2`:

        "lambert"        |u| sqrt(T w) + eps - B exp(w / 2)
        "log"            |u| sqrt(T ln(1 + e z)) + eps - B
        "orabona_pal"    |u| sqrt(T ln(1 + 24 z)) + eps (1 - 1 / (e sqrt(pi T)))
        "lecture"        |u| sqrt(4 T ln(1 + 2 |u| T / eps)) + eps
        "real_clock"     |u| sqrt((T + 1) ln(1 + (T + 1) m u² / eps²)) + eps (1 - 1 / sqrt(m))

    "real_clock" holds for every T >= 0, and the others for T >= 1. Sources: "lecture" is the
    lecture's final bound with K = sqrt(2); "orabona_pal" is from Orabona and Pál (2016); the others
    apply the lecture's Lemma 5 with this project's constants.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.closed_form_regret_bound(1.0, 100, form='lecture'):.2f}")
        47.06
    """
    forms = {
        "lambert": _lambert_form,
        "log": _log_form,
        "orabona_pal": _orabona_pal_form,
        "lecture": _lecture_form,
        "real_clock": _real_clock_form,
    }
    return evaluate(
        choose(forms, form),
        *(() if form == "real_clock" else (AT_LEAST_ONE_STEP,)),
        comparator=comparator,
        num_steps=num_steps,
        initial_wealth=initial_wealth,
    )


def subgradient_regret_bound(
    comparator: ArrayLike, num_steps: ArrayLike, learning_rate: ArrayLike
) -> jax.Array:
    """The regret bound of subgradient descent with a constant learning rate eta.

        u² / (2 eta) + eta T / 2

    Source: the lecture's introduction, where eta = alpha / sqrt(T).

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.subgradient_regret_bound(10.0, 100, learning_rate=0.1):.1f}")
        505.0
    """
    return evaluate(
        _subgradient, comparator=comparator, num_steps=num_steps, learning_rate=learning_rate
    )


def oracle_learning_rate(comparator: ArrayLike, num_steps: ArrayLike) -> jax.Array:
    """The rate `|u| / sqrt(T)`, which brings `subgradient_regret_bound` down to `|u| sqrt(T)`.

    It needs the distance to the comparator, which no algorithm knows in advance. Source: the
    lecture's Example 1.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.oracle_learning_rate(100.0, 400):.1f}")
        5.0
    """
    return evaluate(_oracle, AT_LEAST_ONE_STEP, comparator=comparator, num_steps=num_steps)


def _regret_bound(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return potential_conjugate(lambda s: kt_log(s, t), lambda s: kt_slope(s, t), t + 1, t, u, eps)


def _adaptive_regret_bound(
    u: jax.Array, v: jax.Array, eps: jax.Array, d: jax.Array, k: jax.Array, r: jax.Array
) -> jax.Array:
    return eps * granted(v, r) + potential_conjugate(
        lambda s: adaptive_log(s, v, d, k),
        lambda s: adaptive_slope(s, v, d, k),
        1 + d + k * v,
        jnp.full_like(v, jnp.inf),
        u,
        r * eps,
    )


def _lambert_form(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return eps + gaussian_exact(u, t, eps / jnp.sqrt(math.e * t))


def _log_form(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return eps + gaussian_log(u, t, eps / jnp.sqrt(math.e * t))


def _orabona_pal_form(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    beta = eps / jnp.sqrt(24 * t)
    return gaussian_log(u, t, beta) + beta + eps * (1 - 1 / (math.e * jnp.sqrt(math.pi * t)))


def _lecture_form(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return jnp.abs(u) * jnp.sqrt(4 * t * jax.nn.softplus(log_ratio(u, eps) + jnp.log(2 * t))) + eps


def _real_clock_form(u: jax.Array, t: jax.Array, eps: jax.Array) -> jax.Array:
    return eps + gaussian_log(u, t + 1, eps / jnp.sqrt(1 + math.pi / 2 * t))


def _subgradient(u: jax.Array, t: jax.Array, rate: jax.Array) -> jax.Array:
    return (u * (u / rate) + rate * t) / 2


def _oracle(u: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.abs(u) / jnp.sqrt(t)
