"""Short deterministic fits of a few named parameters, scored by their loss above the optimum.

Each loss is a negative log likelihood or posterior, so `FLOOR` nats is as good as exact. The seed
jitters the start. The optimum is that of BFGS in float64 from the start without jitter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.scipy import stats

from benchmarks.quality import data
from tests.problems.loops import Params, Problem

FLOOR = 1e-3


def gaussian_process() -> Problem:
    """The hyperparameters of a Gaussian process, one length a feature, on 80 rows of diabetes."""
    x, y = (data.standardise(array)[:80] for array in data.table("diabetes"))
    gaps = (x[:, None] - x) ** 2

    def loss(p: Params) -> jax.Array:
        kernel = jnp.exp(2 * p["height"] - gaps @ jnp.exp(-2 * p["lengths"]) / 2)
        root = jnp.linalg.cholesky(kernel + (jnp.exp(2 * p["noise"]) + 1e-6) * jnp.eye(len(y)))
        white = jax.scipy.linalg.solve_triangular(root, y - p["mean"], lower=True)
        prior = jnp.sum((p["lengths"] - 1) ** 2) / 8
        return white @ white / 2 + jnp.log(root.diagonal()).sum() + prior

    start = {"height": 0.0, "noise": 0.0, "mean": 0.0, "lengths": np.zeros(10)}
    return _fit(loss, start, jitter={"lengths": 0.3})


def gamma_regression() -> Problem:
    """A gamma regression of a tumour's area, with a log link and an unknown shape."""
    table = data.table("breast_cancer")[0]
    x, y = data.standardise(table[:, [1, 4, 5, 7, 9]]), table[:, 3] / 100

    def loss(p: Params) -> jax.Array:
        mean = jnp.exp(x @ p["slopes"] + p["intercept"])
        shape = jnp.exp(p["shape"])
        return -stats.gamma.logpdf(y, shape, scale=mean / shape).sum()

    start = {"slopes": np.zeros(5), "intercept": np.log(y.mean()), "shape": 0.0}
    return _fit(loss, start, jitter={"slopes": 0.1})


def mixture() -> Problem:
    """Three Gaussians with diagonal covariances on four features of wine."""
    x = data.standardise(data.table("wine")[0][:, [0, 6, 9, 12]])

    def loss(p: Params) -> jax.Array:
        each = stats.norm.logpdf(x[:, None], p["means"], jnp.exp(p["scales"])).sum(-1)
        return -jax.nn.logsumexp(each + jax.nn.log_softmax(p["shares"]), axis=1).sum()

    # One wine of each cultivar, so that every seed starts in the basin of the same optimum.
    start = {"means": x[[20, 90, 160]], "scales": np.zeros((3, 4)), "shares": np.zeros(3)}
    return _fit(loss, start, jitter={"means": 0.2})


def carbon_dioxide() -> Problem:
    """Exponential growth and a yearly wave, fitted to Mauna Loa's CO2 with errors of 1 ppm."""
    years, ppm = (array[::10] for array in data.carbon_dioxide())
    time, y = (years - years.mean()) / years.std(), data.standardise(ppm)
    angle = 2 * np.pi * (years % 1)

    def loss(p: Params) -> jax.Array:
        trend = p["level"] + p["slope"] * jnp.expm1(p["growth"] * time) / p["growth"]
        wave = p["amplitude"] * jnp.sin(angle + p["phase"])
        return jnp.sum((trend + wave - y) ** 2) * ppm.var() / 2

    start = {"level": 0.0, "slope": 0.5, "growth": 0.5, "amplitude": 0.5, "phase": 0.0}
    return _fit(loss, start, jitter=dict.fromkeys(start, 0.1))


def price_curve() -> Problem:
    """A logistic curve on a slope, fitted to US consumer prices with errors of 3 points."""
    prices = data.consumer_prices()
    time, y = np.linspace(-2, 2, len(prices)), data.standardise(prices)

    def loss(p: Params) -> jax.Array:
        rise = p["height"] * jnp.tanh(jnp.exp(p["sharpness"]) * (time - p["middle"]))
        return jnp.sum((p["level"] + p["slope"] * time + rise - y) ** 2) * prices.var() / 18

    start = {"level": 0.0, "slope": 0.3, "height": 0.5, "sharpness": 0.5, "middle": 0.0}
    return _fit(loss, start, jitter=dict.fromkeys(start, 0.1))


def _fit(loss: Callable[[Params], jax.Array], start: Params, jitter: dict[str, float]) -> Problem:
    best = minimum(loss, start)

    def init(key: jax.Array) -> Params:
        keys = jax.random.split(key, len(start))
        return {
            name: value + jitter.get(name, 0.0) * jax.random.normal(k, np.shape(value))
            for k, (name, value) in zip(keys, start.items(), strict=True)
        }

    return Problem(init, lambda p, key: loss(p), lambda p: jnp.maximum(loss(p) - best, FLOOR))


def minimum(loss: Callable[[Params], jax.Array], start: Params) -> float:
    """The least value of `loss` in the basin of `start`."""
    with jax.enable_x64():
        flat, unravel = ravel_pytree(start)
        both = jax.jit(jax.value_and_grad(lambda flat: loss(unravel(flat))))
        return float(scipy.optimize.minimize(both, flat, jac=True, method="BFGS").fun)
