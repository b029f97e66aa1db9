"""Differential equations fitted through diffrax to trajectories of a known system.

The solver's steps are fixed, so that a run costs the same whatever the optimizer does.
"""

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from tests.problems.layers import init_mlp, mlp, sample
from tests.problems.loops import Params, Problem

Flow = Callable[[jax.Array, jax.Array], jax.Array]  # From time and state to the state's rate.

FIT_FLOOR = 1e-8  # Errors of 0.01% in the counts; below it, float32 decides the ratios.


def neural_ode() -> Problem:
    """Learn a damped pendulum's vector field; the score is squared error on new trajectories."""
    times = np.linspace(0, 3, 9)

    def pendulum(t: jax.Array, y: jax.Array) -> jax.Array:
        angle, speed = y.T
        return jnp.stack([speed, -jnp.sin(angle) - 0.1 * speed], 1)

    starts = np.random.default_rng(0).uniform(-1.5, 1.5, (1280, 2)).astype(np.float32)
    paths = np.asarray(solve(pendulum, starts, times)).swapaxes(0, 1)

    def loss(params: Params, paths: jax.Array) -> jax.Array:
        guess = solve(lambda t, y: mlp(params, y, jnp.tanh), paths[:, 0], times)
        return jnp.mean((guess.swapaxes(0, 1) - paths) ** 2)

    return Problem(
        init=lambda key: init_mlp(key, [2, 32, 32, 2]),
        loss=lambda params, key: loss(params, *sample(key, 16, paths[256:])),
        evaluate=lambda params: loss(params, paths[:256]),
    )


def sir() -> Problem:
    """Recover an epidemic's changing contact rate, recovery rate and first cases.

    The score is the squared error in the logarithm of the number infected.
    """
    times, knots = np.linspace(0, 60, 21), np.linspace(0, 60, 5)

    def log_infected(p: Params) -> jax.Array:
        def flow(t: jax.Array, y: jax.Array) -> jax.Array:
            contact = jnp.exp(jnp.interp(t, knots, p["contact"]))
            susceptible, infected = jnp.exp(y)  # Logarithms keep the fractions positive.
            return jnp.stack([-contact * infected, contact * susceptible - jnp.exp(p["recovery"])])

        return solve(flow, jax.nn.log_softmax(jnp.stack([0.0, p["cases"]])), times)[:, 1]

    truth = {"contact": np.log([0.5, 0.4, 0.2, 0.3, 0.45]), "recovery": -2.0, "cases": -7.0}
    observed = np.asarray(log_infected(truth))

    def init(key: jax.Array) -> Params:
        noise = 0.2 * jax.random.normal(key, (7,))
        return {"contact": noise[:5] - 1.5, "recovery": noise[5] - 2.5, "cases": noise[6] - 5}

    def loss(p: Params, key: jax.Array | None = None) -> jax.Array:
        return jnp.mean((log_infected(p) - observed) ** 2)

    return Problem(init, loss, lambda p: jnp.maximum(loss(p), FIT_FLOOR))


def predator_prey() -> Problem:
    """Recover the four rates and the start of a Lotka-Volterra cycle, from its log counts."""
    times = np.linspace(0, 8, 25)

    def log_counts(p: Params) -> jax.Array:
        growth, eaten, fed, death = jnp.exp(p["rates"])

        def flow(t: jax.Array, y: jax.Array) -> jax.Array:
            prey, predators = jnp.exp(y)
            return jnp.stack([growth - eaten * predators, fed * prey - death])

        return solve(flow, p["start"], times)

    observed = np.asarray(log_counts({"rates": np.log([1.1, 0.4, 0.3, 0.8]), "start": [1.5, 0.2]}))

    def init(key: jax.Array) -> Params:
        noise = 0.2 * jax.random.normal(key, (6,))
        return {"rates": noise[:4] - 0.5, "start": noise[4:] + 0.7}

    def loss(p: Params, key: jax.Array | None = None) -> jax.Array:
        return jnp.mean((log_counts(p) - observed) ** 2)

    return Problem(init, loss, lambda p: jnp.maximum(loss(p), FIT_FLOOR))


def solve(flow: Flow, start: jax.Array, times: np.ndarray) -> jax.Array:
    """The state at each of `times`, by one step of Tsitouras's method from each to the next."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: flow(t, y)),
        diffrax.Tsit5(),
        t0=times[0],
        t1=times[-1],
        dt0=None,
        y0=jnp.asarray(start),
        saveat=diffrax.SaveAt(t0=True, steps=True),
        stepsize_controller=diffrax.StepTo(jnp.asarray(times)),
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=len(times)),
        max_steps=len(times) - 1,
        throw=False,  # A run that diverges is a result.
    ).ys
