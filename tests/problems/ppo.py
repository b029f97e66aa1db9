"""Proximal policy optimization on CartPole, with the usual settings of CleanRL and PureJaxRL.

One optimizer, behind a clip of the global norm, serves the actor and the critic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from tests.problems import cartpole
from tests.problems.layers import init_mlp, mlp
from tests.problems.loops import Carry, Loop, Params, Run, descend

AGENTS = 8
EPOCHS, MINIBATCHES = 4, 4
DISCOUNT, TRACE_DECAY = 0.99, 0.95
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_NORM = 0.2, 0.5, 0.01, 0.5


class _Batch(NamedTuple):
    observation: jax.Array
    action: jax.Array
    log_chance: jax.Array
    value: jax.Array
    advantage: jax.Array


def ppo(
    width: int = 32,
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
    carts: int = 4,
    horizon: int = 128,
    half_length: float = cartpole.HALF_LENGTH,
) -> Loop:
    def policy(params: Params, observation: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(mlp(params["actor"], observation, activation))

    def critic(params: Params, observation: jax.Array) -> jax.Array:
        return mlp(params["critic"], observation, activation)[:, 0]

    def play(params: Params, now: cartpole.Carts, key: jax.Array) -> tuple[cartpole.Carts, _Batch]:
        def act(now: cartpole.Carts, keys: jax.Array) -> tuple[cartpole.Carts, tuple]:
            action = jax.random.categorical(keys[0], policy(params, now.observation))
            after, outcome = cartpole.step(now, action, keys[1], half_length)
            return after, (now.observation, action, outcome.done)

        now, (seen, action, done) = jax.lax.scan(act, now, jax.random.split(key, (horizon, 2)))
        seen, action = seen.reshape(-1, 4), action.ravel()
        values = critic(params, jnp.vstack([seen, now.observation]))
        advantage = advantages(values.reshape(-1, carts), done).ravel()
        log_chance = _chosen(policy(params, seen), action)
        return now, _Batch(seen, action, log_chance, values[:-carts], advantage)

    def loss(params: Params, batch: _Batch) -> jax.Array:
        log_chances, value = policy(params, batch.observation), critic(params, batch.observation)
        ratio = jnp.exp(_chosen(log_chances, batch.action) - batch.log_chance)
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        change = value - batch.value
        errors = [(c - batch.advantage) ** 2 / 2 for c in (change, jnp.clip(change, -CLIP, CLIP))]
        entropy = -jnp.sum(jnp.exp(log_chances) * log_chances, 1)
        return jnp.mean(VALUE_WEIGHT * jnp.maximum(*errors) - gain - ENTROPY_WEIGHT * entropy)

    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optimizer)

        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            playing, shuffling = jax.random.split(key)
            now, batch = play(carry.params, carry.rest, playing)

            def learn(carry: Carry, rows: jax.Array) -> tuple[Carry, None]:
                part = jax.tree.map(lambda array: array[rows], batch)
                value, grads = jax.value_and_grad(loss)(carry.params, part)
                return descend(optimizer, carry, value, grads), None

            rows = jnp.tile(jnp.arange(carts * horizon), (EPOCHS, 1))
            rows = jax.random.permutation(shuffling, rows, axis=1, independent=True)
            rows = rows.reshape(EPOCHS * MINIBATCHES, -1)
            return jax.lax.scan(learn, carry._replace(rest=now), rows)[0]

        keys = jax.random.split(key, 3)
        params = {
            "actor": init_mlp(keys[0], [4, width, width, 2]),
            "critic": init_mlp(keys[1], [4, width, width, 1]),
        }
        params["actor"]["dense_2"]["kernel"] *= 0.01  # So that the first policy is uniform.
        start = Carry(optimizer.init(params), params, cartpole.reset(keys[2], carts))
        return Run(start, advance, cartpole.score)

    return Loop(begin, stride=EPOCHS * MINIBATCHES, replicas=AGENTS)


def advantages(values: jax.Array, done: jax.Array) -> jax.Array:
    """Generalised advantage estimates for rewards of 1. `values` has one more step than `done`."""
    discounts = DISCOUNT * ~done
    surprises = 1 + discounts * values[1:] - values[:-1]

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        surprise, discount = step
        advantage = surprise + discount * TRACE_DECAY * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(values[0]), (surprises, discounts), reverse=True)[1]


def _chosen(log_chances: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.where(action == 1, log_chances[:, 1], log_chances[:, 0])
