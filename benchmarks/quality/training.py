"""Trains a task: one compiled program for each task and optimizer, whatever the rate or seed.

A seed fixes the starting weights and the batches, so all optimizers see the same ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from benchmarks.quality.task import Task
from tests.problems.loops import Weights, fit, last_iterate

Rate = float | tuple[float, ...]
Factory = Callable[..., optax.GradientTransformation]  # (rate, steps, **task.settings)

CHECKPOINTS = (0.0, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0)  # Fractions of the run.


class Runs(NamedTuple):
    """A task's scores; infinite where a run overflowed."""

    final: np.ndarray  # (rates, seeds)
    curve: np.ndarray  # (rates, seeds, checkpoints)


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
