"""The training loop: one compiled program for each task and optimizer, whatever the rate or seed.

A seed fixes the starting weights and the batches, so all optimizers see the same ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.task import Carry, Loop, Params, Problem, Run, Task

Rate = float | tuple[float, ...]
Factory = Callable[..., optax.GradientTransformation]  # (rate, steps, **task.settings)
Weights = Callable[[optax.OptState, Params], Params]

CHECKPOINTS = (0.0, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0)  # Fractions of the run.


class Runs(NamedTuple):
    """A task's scores; infinite where a run overflowed."""

    final: np.ndarray  # (rates, seeds)
    curve: np.ndarray  # (rates, seeds, checkpoints)


def last_iterate(state: optax.OptState, params: Params) -> Params:
    return params


def train(
    task: Task,
    factory: Factory,
    steps: int | None = None,
    rates: Sequence[Rate] = (1.0,),
    seeds: Sequence[int] | None = None,
    weights: Weights = last_iterate,
) -> Runs:
    """Train with `factory(rate, steps, **task.settings)` at each rate and seed.

    The score is that of `weights(state, params)`. `steps` and `seeds` default to the task's. `rate`
    is traced, so it can stand for any real-valued setting, or for a tuple of them.
    """
    run = program(task, factory, steps or task.steps, weights)
    seeds = task.seeds if seeds is None else seeds
    curve = np.array(
        [[run(jax.tree.map(float, rate), int(seed)) for seed in seeds] for rate in rates], float
    )
    curve[~np.isfinite(curve)] = np.inf
    return Runs(curve[..., -1], curve)


@functools.lru_cache(maxsize=8)
def program(
    task: Task,
    factory: Factory,
    steps: int,
    weights: Weights = last_iterate,
    checkpoints: tuple[float, ...] = CHECKPOINTS,
) -> jax.stages.Wrapped:
    """The jitted map from a rate and a seed to the score at each checkpoint."""
    problem = task.problem

    def run(rate: jax.Array, seed: jax.Array) -> jax.Array:
        optimizer = factory(rate, steps, **task.settings)
        return fit(problem, optimizer, steps, seed, weights, checkpoints)[1]

    return jax.jit(run)


def fit(
    problem: Problem | Loop,
    optimizer: optax.GradientTransformation,
    steps: int,
    seed: int | jax.Array,
    weights: Weights = last_iterate,
    checkpoints: Sequence[float] = CHECKPOINTS,
) -> tuple[Params, jax.Array]:
    """One run: the trained weights (stacked, given replicas), and the score at each checkpoint."""
    loop = problem if isinstance(problem, Loop) else _descent(problem)
    rounds = steps // loop.stride
    ends = [round(fraction * rounds) for fraction in checkpoints]

    def replica(key: jax.Array) -> tuple[Params, jax.Array]:
        init_key, batch_key = jax.random.split(key)
        keys = jax.random.split(batch_key, rounds)
        run = loop.begin(optax.with_extra_args_support(optimizer), init_key)

        def stretch(carry: Carry, bounds: jax.Array) -> tuple[Carry, jax.Array]:
            carry = jax.lax.fori_loop(*bounds, lambda i, c: run.advance(c, i, keys[i]), carry)
            return carry, run.evaluate(weights(carry.state, carry.params), carry.rest)

        carry, curve = jax.lax.scan(stretch, run.start, jnp.array([[0, *ends[:-1]], ends]).T)
        return weights(carry.state, carry.params), curve

    if loop.replicas == 1:
        return replica(jax.random.key(seed))
    params, curves = jax.vmap(replica)(jax.random.split(jax.random.key(seed), loop.replicas))
    return params, 1 / jnp.mean(1 / curves, axis=0)


def descend(
    optimizer: optax.GradientTransformationExtraArgs, carry: Carry, value: jax.Array, grads: Params
) -> Carry:
    """One step of the optimizer."""
    updates, state = optimizer.update(grads, carry.state, carry.params, value=value)
    return Carry(state, optax.apply_updates(carry.params, updates), carry.rest)


def _descent(problem: Problem) -> Loop:
    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            return descend(optimizer, carry, *jax.value_and_grad(problem.loss)(carry.params, key))

        params = problem.init(key)
        return Run(Carry(optimizer.init(params), params), advance, lambda p, _: problem.evaluate(p))

    return Loop(begin)
