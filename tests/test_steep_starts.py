"""A start whose gradient is millions of times that near the optimum sets no scale for the run."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import Draw
from tests.optimizers import OPTIMIZERS, PRESETS, each

# Losses of a log mean `z`, and the side on which each is steep.
LOSSES = {
    "poisson": (lambda z, y: jnp.exp(z) - y * z, 1),
    "gamma": (lambda z, y: z + y * jnp.exp(-z), -1),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def error(name, family, features, draw, height):
    x, weights = draw.normal(0, 0, 200, features), 0.3 * draw.normal(1, 0, features)
    each_row, side = LOSSES[family]

    def loss(p, _):
        return each_row(x @ p["w"] + p["level"], jnp.exp(x @ weights + 0.5)).mean()

    start = {"w": jnp.zeros(features), "level": jnp.float32(side * height)}
    end, _ = draw.fit(OPTIMIZERS[name](3000), loss, start, 3000)
    return jnp.maximum(abs(end["w"] - weights).max(), abs(end["level"] - 0.5))


@each(PRESETS)
@pytest.mark.parametrize(("family", "features"), [("poisson", 4), ("gamma", 7)])
def test_a_regression_converges_from_a_steep_start(family, features, name):
    @given(seed=st.integers(0, 10_000), height=st.floats(14, 30), exponent=st.floats(-6, 6))
    @settings(max_examples=60, phases=["generate"])
    def check(seed, height, exponent):
        assert error(name, family, features, Draw(seed, 10.0**exponent), height) < 0.03

    check()
