"""Bayesian regressions fitted by NumPyro's `SVI` with `AutoNormal`, scored by the negative ELBO."""

from collections.abc import Callable

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from benchmarks.quality import data
from tests.problems.loops import Carry, Loop, Params, Run

PARTICLES = 1000  # For the score; training uses NumPyro's default of one.


def breast_cancer(standardised: bool) -> Loop:
    """Logistic regression on the first ten features."""
    x, y = data.table("breast_cancer")
    x = _features(x[:, :10], standardised)

    def model() -> None:
        w = numpyro.sample("w", dist.Normal(0, 10).expand([10]).to_event())
        b = numpyro.sample("b", dist.Normal(0, 10))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w + b), obs=y)

    return _svi(model)


def wine(standardised: bool) -> Loop:
    """Linear regression of alcohol on the other features, with unknown noise and prior scale."""
    table = data.table("wine")[0]
    x, y = _features(table[:, 1:], standardised), table[:, 0].astype(np.float32)

    def model() -> None:
        scale = numpyro.sample("scale", dist.HalfNormal(1))
        w = numpyro.sample("w", dist.Normal(0, scale).expand([x.shape[1]]).to_event())
        b = numpyro.sample("b", dist.Normal(0, 20))
        noise = numpyro.sample("noise", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(x @ w + b, noise), obs=y)

    return _svi(model)


def ccard(standardised: bool) -> Loop:
    """Regression of credit card spending, in hundreds, with noise that grows with the income."""
    x, y = data.table("ccard")
    income = data.standardise(x[:, 1]).astype(np.float32)
    x, y = _features(x, standardised), (y / 100).astype(np.float32)

    def model() -> None:
        w = numpyro.sample("w", dist.Normal(0, 5).expand([x.shape[1] + 1]).to_event())
        noise = numpyro.sample("noise", dist.Normal(0, 2).expand([2]).to_event())
        spread = jax.nn.softplus(noise[0] + noise[1] * income)
        numpyro.sample("y", dist.Normal(x @ w[1:] + w[0], spread), obs=y)

    return _svi(model)


def _features(x: np.ndarray, standardised: bool) -> np.ndarray:
    return (data.standardise(x) if standardised else x).astype(np.float32)


def _svi(model: Callable[[], None]) -> Loop:
    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        guide = AutoNormal(model)  # One for each run, because it keeps its traced starting point.
        svi = SVI(model, guide, optimizer, Trace_ELBO())
        start = svi.init(key)

        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            before = start._replace(optim_state=(index, (carry.params, carry.state)), rng_key=key)
            _, (params, state) = svi.update(before)[0].optim_state
            return Carry(state, params)

        def evaluate(params: Params, _: None) -> jax.Array:
            elbo = Trace_ELBO(PARTICLES, vectorize_particles=True)
            return elbo.loss(jax.random.key(0), svi.constrain_fn(params), model, guide)

        _, (params, state) = start.optim_state
        return Run(Carry(state, params), advance, evaluate)

    return Loop(begin)
