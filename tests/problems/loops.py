"""Problems that draw their batches from a key, and the loop that trains and scores them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tests.problems.training import step

Params = dict[str, Any]
Weights = Callable[[optax.OptState, Params], Params]


class Problem(NamedTuple):
    """A loss to descend, as pure functions that close over their data."""

    init: Callable[[jax.Array], Params]
    loss: Callable[[Params, jax.Array], jax.Array]  # On the batch that the key draws.
    evaluate: Callable[[Params], jax.Array]


class Carry(NamedTuple):
    """All that changes in training."""

    state: optax.OptState
    params: Params
    rest: Any = None  # Running statistics, environments and the like.


class Run(NamedTuple):
    """One run of a `Loop`."""

    start: Carry
    advance: Callable[[Carry, jax.Array, jax.Array], Carry]  # Takes the round's index and key.
    evaluate: Callable[[Params, Any], jax.Array]  # Takes the weights to score and `Carry.rest`.


class Loop(NamedTuple):
    """A problem that has state besides its weights, or that calls the optimizer itself."""

    begin: Callable[[optax.GradientTransformationExtraArgs, jax.Array], Run]
    stride: int = 1  # Optimizer steps in one round of `Run.advance`.
    replicas: int = 1  # Runs under one `vmap`. Their score is the harmonic mean.


def last_iterate(state: optax.OptState, params: Params) -> Params:
    return params


def fit(
    problem: Problem | Loop,
    optimizer: optax.GradientTransformation,
    steps: int,
    seed: int | jax.Array,
    weights: Weights = last_iterate,
    checkpoints: Sequence[float] = (1.0,),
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
    params, state = step(optimizer, carry.params, carry.state, grads, value=value)
    return Carry(state, params, carry.rest)


def _descent(problem: Problem) -> Loop:
    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            return descend(optimizer, carry, *jax.value_and_grad(problem.loss)(carry.params, key))

        params = problem.init(key)
        return Run(Carry(optimizer.init(params), params), advance, lambda p, _: problem.evaluate(p))

    return Loop(begin)
