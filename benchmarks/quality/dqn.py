"""Deep Q-learning on CartPole, with a replay buffer, a target network and a global-norm clip."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from tests.problems import cartpole
from tests.problems.layers import init_mlp, mlp
from tests.problems.loops import Carry, Loop, Params, Run, descend

AGENTS, CARTS, BATCH = 8, 10, 64
DISCOUNT, MAX_NORM = 0.99, 10.0
# In steps, each of which moves every cart once and updates the network once.
MEMORY, RANDOM_START, EXPLORATION, TARGET_PERIOD = 1000, 100, 1000, 50


class _Rest(NamedTuple):
    carts: cartpole.Carts
    target: Params
    memory: jax.Array  # (MEMORY, CARTS, 10): observation, next observation, action, fell.


def dqn(hidden: tuple[int, ...] = (48, 48), half_length: float = cartpole.HALF_LENGTH) -> Loop:
    return Loop(functools.partial(_begin, hidden, half_length), replicas=AGENTS)


def _begin(
    hidden: tuple[int, ...],
    half_length: float,
    optimizer: optax.GradientTransformationExtraArgs,
    key: jax.Array,
) -> Run:
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optimizer)

    def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
        carts, target, memory = carry.rest
        playing, drawing = jax.random.split(key)
        epsilon = jnp.maximum(1 - index / EXPLORATION, 0.05)
        carts, latest = _play(carry.params, carts, epsilon, playing, half_length)
        filled = RANDOM_START + index
        memory = jax.lax.dynamic_update_index_in_dim(memory, latest, filled % MEMORY, 0)
        rows = jax.random.randint(drawing, (BATCH,), 0, CARTS * jnp.minimum(filled + 1, MEMORY))
        target = optax.tree.where(index % TARGET_PERIOD == 0, carry.params, target)
        batch = memory[rows // CARTS, rows % CARTS]
        value, grads = jax.value_and_grad(_loss)(carry.params, target, batch)
        return descend(optimizer, carry._replace(rest=_Rest(carts, target, memory)), value, grads)

    keys = jax.random.split(key, 3)
    params = init_mlp(keys[0], [4, *hidden, 2])
    carts, first = jax.lax.scan(
        lambda carts, key: _play(params, carts, 1.0, key, half_length),
        cartpole.reset(keys[1], CARTS),
        jax.random.split(keys[2], RANDOM_START),
    )
    memory = jnp.pad(first, [(0, MEMORY - RANDOM_START), (0, 0), (0, 0)])
    start = Carry(optimizer.init(params), params, _Rest(carts, params, memory))
    return Run(start, advance, lambda params, rest: cartpole.score(params, rest.carts))


def _play(
    params: Params,
    carts: cartpole.Carts,
    epsilon: jax.Array | float,
    key: jax.Array,
    half_length: float,
) -> tuple[cartpole.Carts, jax.Array]:
    choosing, moving = jax.random.split(key)
    explore, coin = jax.random.uniform(choosing, (2, CARTS))
    action = jnp.where(explore < epsilon, coin < 0.5, mlp(params, carts.observation).argmax(1))
    after, outcome = cartpole.step(carts, action, moving, half_length)
    return after, jnp.column_stack([carts.observation, outcome.observation, action, outcome.fell])


def _loss(params: Params, target: Params, batch: jax.Array) -> jax.Array:
    before, after, action, fell = batch[:, :4], batch[:, 4:8], batch[:, 8], batch[:, 9]
    goal = 1 + DISCOUNT * (1 - fell) * mlp(target, after).max(1)
    values = mlp(params, before)
    return jnp.mean((jnp.where(action == 1, values[:, 1], values[:, 0]) - goal) ** 2)
