"""Textbook formulas in mpmath and NumPy, and small helpers, for the theory tests."""

import functools

import jax
import mpmath
import numpy as np
from hypothesis import settings

mp = mpmath.mp.clone()
mp.dps = 50

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def tabulate(function):
    """Broadcasts an mpmath function over arrays, and returns float64."""
    cached = functools.cache(lambda *args: float(function(*map(mp.mpf, args))))
    return lambda *arrays: np.vectorize(cached)(*(np.asarray(x, float) for x in arrays))


def grid(*axes):
    """All combinations, rounded to float32 so that both precisions see the same inputs."""
    return [x.ravel().astype(np.float32) for x in np.meshgrid(*axes)]


def call(function, dtype, *args, **kwargs):
    """Calls `function` in the given precision, and returns float64 NumPy arrays."""
    with jax.enable_x64(dtype == np.float64):
        result = function(*(np.asarray(x, dtype) for x in args), **kwargs)
    assert all(x.dtype == dtype for x in jax.tree.leaves(result))
    return jax.tree.map(lambda x: np.asarray(x, float), result)


def exact(function, *args, **kwargs):
    return call(function, np.float64, *args, **kwargs)


def crossing(increasing, high):
    """Where a function turns positive in (0, high], by bisecting the logarithm."""
    low = high * mp.mpf(10) ** -50
    for _ in range(55):
        middle = mp.sqrt(low * high)
        low, high = (low, middle) if increasing(middle) > 0 else (middle, high)
    return high


def log_potential(s, t, d=0):
    heads, tails = mp.loggamma((t + d + 1 + s) / 2), mp.loggamma((t + d + 1 - s) / 2)
    start = mp.loggamma(d + 1) - 2 * mp.loggamma(mp.mpf(d + 1) / 2)
    return t * mp.log(2) + heads + tails - mp.loggamma(t + d + 1) + start


def regret_bound(u, t, eps):
    def past_maximum(s):
        slope = (mp.digamma((t + 1 + s) / 2) - mp.digamma((t + 1 - s) / 2)) / 2
        return eps * mp.exp(log_potential(s, t)) * slope - abs(u)

    if t == 0:
        return 0
    s = crossing(past_maximum, t)
    return eps + abs(u) * s - eps * mp.exp(log_potential(s, t))


def adaptive_log_potential(s, v, d, k):
    clock = 1 + d + k * v
    return abs(s) - clock * mp.log1p(abs(s) / clock) - mp.log1p(k * v / (1 + d - k)) / (2 * k)


def adaptive_regret_bound(u, v, eps, d, k, r):
    def wealth(s):
        return r * eps * mp.exp(adaptive_log_potential(s, v, d, k))

    s = crossing(lambda s: wealth(s) * s / (1 + d + k * v + s) - abs(u), mp.mpf(10) ** 10)
    return eps * (r + (1 - r) * min(v, 256) / 8) + abs(u) * s - wealth(s)


def play(coins, wealth=1.0):
    """KT's bets and its wealth after each round, by the lecture's additive rule."""
    bets, wealths, total = [], [], 0.0
    for t, coin in enumerate(coins, start=1):
        bets.append(wealth * total / t)
        wealth, total = wealth + coin * bets[-1], total + coin
        wealths.append(wealth)
    return np.array(bets), np.array(wealths)


def binary_sequences(length):
    """Every sequence of -1 and 1, one to a row."""
    return 2.0 * (np.arange(2**length)[:, None] >> np.arange(length) & 1) - 1
