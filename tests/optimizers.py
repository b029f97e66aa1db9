"""Every optimizer of the library, and helpers that the test files share."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_kt
from tests.problems.training import step, unroll

BALL = functools.partial(optax.projections.projection_l2_ball, scale=100.0)

# Each takes the number of steps in the run.
OPTIMIZERS = {
    "kt": lambda steps: optax_kt.kt(),
    "kt-given": lambda steps: optax_kt.kt(grad_bound=400.0),
    "kt-leaf": lambda steps: optax_kt.kt(group="leaf"),
    "kt-global": lambda steps: optax_kt.kt(group="global"),
    "kt-global-given": lambda steps: optax_kt.kt(group="global", grad_bound=400.0),
    "averaged": lambda steps: optax_kt.averaged(optax_kt.kt()),
    "constrained": lambda steps: optax_kt.constrained(optax_kt.kt(), BALL),
    "experts": lambda steps: optax_kt.experts(),
    "experts-given": lambda steps: optax_kt.experts(loss_range=100.0),
    "bet_step_size": lambda steps: optax_kt.bet_step_size(optax.adam(1.0)),
    "kt_adam": lambda steps: optax_kt.kt_adam(),
    "kt_adam-horizon": lambda steps: optax_kt.kt_adam(total_steps=steps),
    "auto": lambda steps: optax_kt.auto(),
    "auto-horizon": lambda steps: optax_kt.auto(total_steps=steps),
    "tracking": lambda steps: optax_kt.tracking(optax_kt.kt()),
    "experts-tracking": lambda steps: optax_kt.tracking(optax_kt.experts()),
}
DEFAULTS = ["kt", "kt_adam", "auto"]
PRESETS = ["kt_adam", "kt_adam-horizon", "auto", "auto-horizon"]
UNCONSTRAINED = [name for name in OPTIMIZERS if not name.startswith("experts")]


def each(names=OPTIMIZERS):
    return pytest.mark.parametrize("name", list(names))


def simplex_params(dtype=jnp.float32):
    """A layer whose entries sum to 1, so that it suits `experts` too."""
    kernel = jnp.array([[1, 2], [3, 1], [2, 4]]) / 16
    return {"kernel": kernel.astype(dtype), "bias": (jnp.array([2, 1]) / 16).astype(dtype)}


@jax.jit
def noisy_gradient(params, key):
    noise = optax.tree.random_like(key, params)
    return jax.tree.map(lambda p, n: p - 1 + 0.5 * n, params, noise)


def run(opt, params, steps, seed=0):
    keys = jax.random.split(jax.random.key(seed), steps)
    return unroll(opt, lambda params, time: noisy_gradient(params, keys[time]), params, steps)[:2]


def run_stepwise(opt, params, steps, seed=0):
    """The same outside `jit`, where all tests share the program that an `update` compiles."""
    state = opt.init(params)
    for key in jax.random.split(jax.random.key(seed), steps):
        params, state = step(opt, params, state, noisy_gradient(params, key))
    return params, state


def path(opt, start, gradients):
    """The parameters after each of a fixed sequence of gradients, and the last state."""
    gradients = jax.tree.map(jnp.asarray, gradients)

    def gradient(params, time):
        return jax.tree.map(lambda leaf: leaf[time], gradients)

    steps = len(jax.tree.leaves(gradients)[0])
    _, state, points = unroll(opt, gradient, start, steps, lambda params, *_: params)
    return points, state
