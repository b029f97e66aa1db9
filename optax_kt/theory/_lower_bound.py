"""The regret that no algorithm can avoid."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_kt.theory._domain import WHOLE_STEPS, evaluate
from optax_kt.theory._potentials import kt_log
from optax_kt.theory._solve import bisect


def regret_lower_bound(
    comparator: ArrayLike, num_steps: ArrayLike, initial_wealth: ArrayLike = 1.0
) -> jax.Array:
    """The worst-case regret against u or -u of any algorithm whose regret at 0 is at most eps.

        eps + L,    where E[max(|u| |S| - L, 0)] = eps for a sum S of T fair signs

    For every such deterministic algorithm, some sequence of gradients -1 and 1 forces at least this
    regret. A single run can have less. Source: this project's derivation, in docs/theory.md; the
    lecture states only the order of growth.

    Args:
        comparator: u, the offset of the comparator from the starting point.
        num_steps: T, a whole number. The result has no gradient in it.
        initial_wealth: eps.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.regret_lower_bound(10.0, 100):.1f}")
        219.0
    """
    return evaluate(
        _lower_bound,
        WHOLE_STEPS,
        comparator=comparator,
        num_steps=num_steps,
        initial_wealth=initial_wealth,
    )


def _lower_bound(u: jax.Array, steps: jax.Array, eps: jax.Array) -> jax.Array:
    u, t = jnp.abs(u), jnp.maximum(jax.lax.stop_gradient(steps), 1)
    least = 2 - t % 2

    def attainable(level: jax.Array) -> jax.Array:
        """Rounds up to a positive value that |S| can take."""
        return least + 2 * jnp.ceil(jnp.maximum(level - least, 0) / 2)

    def log_tail_sum(j: jax.Array) -> jax.Array:
        """ln E[|S|; |S| >= j]. The sum telescopes to one binomial term, a reciprocal of F."""
        return math.log(2 / math.pi) - kt_log(j - 1, t)

    def root(j: jax.Array) -> jax.Array:
        """What L would be if |u| |S| exceeded it exactly when |S| >= j."""
        return (u - jnp.exp(jnp.log(eps) - log_tail_sum(j))) * _tail_mean(j, t)

    _, level = bisect(lambda x: root(attainable(x)) <= u * attainable(x), t)
    mean = u * jnp.exp(log_tail_sum(least))
    # Up to a mean of eps, L is negative and the maximum in its equation does nothing.
    bound = jnp.where(mean <= eps, mean, eps + root(attainable(level)))
    return jnp.where(steps == 0, 0, bound)


def _tail_mean(j: jax.Array, t: jax.Array) -> jax.Array:
    """E[S | S >= j], which is 1 over the integral of (1 - z²)^a (1 - z)^b from 0 to 1.

    Quadrature costs the same for every t, and keeps its precision in float32 at t = 1e9.
    """
    a, b = (t - j) / 2, j - 1
    # The integrand is below exp(-a z² - b z), so below rounding past `width`.
    depth = -math.log(jnp.finfo(t.dtype).eps)
    width = 1 / jnp.maximum((b + jnp.hypot(b, 2 * jnp.sqrt(a * depth))) / (2 * depth), 1)
    nodes, weights = (
        jnp.asarray(x, t.dtype).reshape(-1, *(1,) * t.ndim)
        for x in np.polynomial.legendre.leggauss(jnp.finfo(t.dtype).bits // 2)
    )
    z = width[None] * (nodes + 1) / 2
    integrand = jnp.exp(a[None] * jnp.log1p(-(z**2)) + b[None] * jnp.log1p(-z))
    return 2 / (width * jnp.sum(weights * integrand, axis=0))
