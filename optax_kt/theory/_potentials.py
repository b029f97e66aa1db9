"""Potentials: the wealth that each betting rule guarantees, in log space."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._betting._bettor import CAUTION, GRANT_TIME, RELEASE_TIME, SQUARE_WEIGHT
from optax_kt.theory._domain import REACHABLE_SUM, evaluate

# B(2k) / 2k, for Bernoulli numbers B: the asymptotic series of digamma and of ln Gamma.
_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
_ZETA = {
    2: math.pi**2 / 6,
    3: 1.2020569031595942,
    4: math.pi**4 / 90,
    5: 1.03692775514337,
    6: math.pi**6 / 945,
}


def log_potential(
    coin_sum: ArrayLike, num_steps: ArrayLike, *, shift: ArrayLike = 0.0
) -> jax.Array:
    """The log of the KT potential F: the wealth that KT guarantees per unit of initial wealth.

        F_t(s) = 2^t Gamma((t+1+s)/2) Gamma((t+1-s)/2) / (pi Gamma(t+1))

    Wealth equals `initial_wealth * F` on coins of -1 and 1, and is at least that on coins of norm
    at most 1. Source: Orabona and Pál (2016).

    Args:
        coin_sum: s, the sum of the coins, with `|s| <= t`. For vector coins, its norm.
        num_steps: t, the number of rounds. It need not be whole.
        shift: d >= 0, for a bettor that stakes the fraction `s / (t + 1 + d)`. Its potential is
            `F_(t+d)(s) / F_d(0)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_kt import theory
        >>> print(f"{jnp.exp(theory.log_potential(10, 10)):.2f}")  # Ten heads in a row.
        180.43
    """
    return evaluate(_shifted, REACHABLE_SUM, coin_sum=coin_sum, num_steps=num_steps, shift=shift)


def adaptive_log_potential(
    coin_sum: ArrayLike,
    square_sum: ArrayLike,
    caution: ArrayLike = CAUTION,
    *,
    square_weight: ArrayLike = SQUARE_WEIGHT,
) -> jax.Array:
    """The log of the potential P of the rule that `kt()` uses when it learns the gradient bound.

        ln P(s, v) = |s| - V ln(1 + |s|/V) - ln(1 + k v / (1 + d - k)) / (2 k),    V = 1 + d + k v

    A bettor that stakes the fraction `s / (V + |s|)` on coins of norm at most 1 always has at
    least P times the wealth that it started with. The defaults are those of `kt()`. Source: this
    project's derivation, in docs/theory.md.

    Args:
        coin_sum: s, the sum of the coins. For vector coins, its norm.
        square_sum: v, the sum of their squared norms.
        caution: d > k - 1, where the clock starts.
        square_weight: k >= 1, how fast squared coins advance the clock.

    Examples:
        >>> from optax_kt import theory
        >>> print(f"{theory.adaptive_log_potential(50, 50, caution=10, square_weight=1):.3f}")
        12.586
    """
    return evaluate(
        adaptive_log,
        coin_sum=coin_sum,
        square_sum=square_sum,
        caution=caution,
        square_weight=square_weight,
    )


def _shifted(s: jax.Array, t: jax.Array, shift: jax.Array) -> jax.Array:
    return kt_log(s, t + shift) - kt_log(jnp.zeros_like(s), shift)


def _series_plan(like: jax.Array) -> tuple[int, tuple[float, ...]]:
    """How far to raise Gamma's argument, and the series that then reaches the dtype's precision."""
    return (10, _BERNOULLI) if like.dtype == jnp.float64 else (3, _BERNOULLI[:3])


def _sum_over_pairs(term: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    """term(0) + term(1) + ..., one for each unit by which Gamma's argument is raised."""
    pairs, _ = _series_plan(like)
    return jax.lax.scan(
        lambda total, i: (total + term(i), None),
        jnp.zeros_like(like),
        jnp.arange(pairs, dtype=like.dtype),
        unroll=pairs <= 3,  # Unrolling float64's ten would double the time to compile.
    )[0]


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Horner's rule, with the constant term first."""
    result = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


@jax.jit
def kt_log(s: jax.Array, t: jax.Array) -> jax.Array:
    """ln F_t(s). The plain difference of log-gammas is off by thousands in float32 at t = 1e9."""
    s = jnp.abs(s)
    pairs, _ = _series_plan(t)

    # Stirling's series needs large arguments. So play on, with pairs of a head and a tail, and
    # divide out the factor by which each pair changes the wealth.
    def log_factor(pair: jax.Array) -> jax.Array:
        i = 2 * pair + 1
        return jnp.log((t + s + i) / (t + i) * ((t - s + i) / (t + i + 1)))

    result = _stirling(s, t + 2 * pairs, t - s + 2 * pairs) - _sum_over_pairs(log_factor, t)
    # Near t = 0 the result vanishes, and only a Taylor series keeps its relative precision.
    brief = t < float(jnp.finfo(t.dtype).eps) ** (1 / 7) / 2
    return jnp.where(brief, _taylor(jnp.where(brief, s, 0), jnp.where(brief, t, 0)), result)


def _stirling(s: jax.Array, t: jax.Array, slack: jax.Array) -> jax.Array:
    """ln F_t(s) for s >= 0 and large `slack` = t - s, with the leading terms cancelled by hand."""
    _, series = _series_plan(t)

    def remainder(z: jax.Array) -> jax.Array:
        return _polynomial([c / (2 * k + 1) for k, c in enumerate(series)], (1 / z) ** 2) / z

    n = t + 1
    x = s / n
    small = jnp.minimum(x, 0.75)  # Keeps the gradient of the unused branch finite.
    core = jnp.where(
        x < 0.5,
        t / 2 * jnp.log1p(-(small**2)) + s * jnp.arctanh(small),
        (t + s) / 2 * jnp.log1p(x) + slack / 2 * jnp.log((slack + 1) / n),
    )
    remainders = remainder((n + s) / 2) + remainder((slack + 1) / 2) - remainder(n)
    return core - jnp.log(math.pi / 2 * n) / 2 + remainders


def _taylor(s: jax.Array, t: jax.Array) -> jax.Array:
    whole = [0, 0, *((-1) ** k * zeta / k for k, zeta in _ZETA.items())]  # Of ln Gamma(1 + t).
    half = [c * (1 - 2**-k) for k, c in enumerate(whole)]  # Of ln Gamma((1 + t) / 2).
    curved = _polynomial(half, t + s) + _polynomial(half, t - s) - _polynomial(whole, t)
    return curved - math.log(2) * t


@jax.jit
def kt_slope(s: jax.Array, t: jax.Array) -> jax.Array:
    """The derivative of ln F_t in s >= 0: a difference of digammas, with s factored out."""
    pairs, series = _series_plan(t)
    heads, tails = (t + s + 1) / 2, (t - s + 1) / 2
    a, b = heads + pairs, tails + pairs
    p, q = (1 / a) ** 2, (1 / b) ** 2
    # `quotient` runs through (q^k - p^k) / (q - p), and q - p = s (1/a + 1/b) / (a b).
    quotient, tail = jnp.ones_like(s), jnp.zeros_like(s)
    for k, coefficient in enumerate(series, start=1):
        tail += coefficient * quotient
        quotient = quotient * q + p**k
    result = jnp.log1p(s / b) + s / a * (1 / b) * (0.5 + (1 / a + 1 / b) * tail)
    return (result + _sum_over_pairs(lambda i: s / (heads + i) * (1 / (tails + i)), t)) / 2


def adaptive_log(s: jax.Array, v: jax.Array, d: jax.Array, k: jax.Array) -> jax.Array:
    """ln P(s, v)."""
    clock = 1 + d + k * v
    z = jnp.abs(s) / clock
    # z - ln(1 + z) cancels for small z. With w = z / (2 + z), it is z w - 2 (atanh(w) - w).
    w = z / (2 + z)
    series = z * w - 2 * w**3 * _polynomial([1 / k for k in range(3, 25, 2)], w**2)
    decay = jnp.log1p(k * v / (d - (k - 1))) / (2 * k)
    return clock * jnp.where(z < 0.5, series, z - jnp.log1p(z)) - decay


def adaptive_slope(s: jax.Array, v: jax.Array, d: jax.Array, k: jax.Array) -> jax.Array:
    """The derivative of ln P in s >= 0, which is also the fraction that the rule stakes."""
    return s / (1 + d + k * v + s)


def granted(v: jax.Array, first_release: ArrayLike) -> jax.Array:
    """The most that a bettor has been granted since its start, over its initial wealth."""
    return 2 * (1 - first_release) * jnp.minimum(v, GRANT_TIME) / RELEASE_TIME
