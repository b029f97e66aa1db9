"""A batch of CartPoles (Barto, Sutton and Anderson, 1983) with the constants of Gym's version 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tests.problems.loops import Params

GRAVITY, CART_MASS, POLE_MASS, FORCE, TICK = 9.8, 1.0, 0.1, 10.0, 0.02
HALF_LENGTH = 0.5
MAX_POSITION, MAX_ANGLE, MAX_STEPS = 2.4, 12 * jnp.pi / 180, 500


class Carts(NamedTuple):
    """The carts, which restart by themselves, and a tally of their returns."""

    observation: jax.Array  # (carts, 4): position, speed, angle and angular speed.
    age: jax.Array  # Steps in this episode, each of which earns 1.
    last_return: jax.Array  # Of the latest finished episode.
    total: jax.Array  # The mean of `last_return`, summed over the steps.
    steps: jax.Array


class Outcome(NamedTuple):
    observation: jax.Array  # Before any restart.
    fell: jax.Array
    done: jax.Array  # It fell, or its time ran out.


def reset(key: jax.Array, count: int) -> Carts:
    zero = jnp.zeros(())
    return Carts(_start(key, count), jnp.zeros(count), jnp.ones(count), zero, zero)


def rates(observation: jax.Array, force: jax.Array, half_length: float) -> jax.Array:
    """The observation's time derivative."""
    _, speed, angle, spin = observation.T
    mass, sin, cos = CART_MASS + POLE_MASS, jnp.sin(angle), jnp.cos(angle)
    push = (force + POLE_MASS * half_length * spin**2 * sin) / mass
    turn = (GRAVITY * sin - cos * push) / (half_length * (4 / 3 - POLE_MASS * cos**2 / mass))
    return jnp.stack([speed, push - POLE_MASS * half_length * turn * cos / mass, spin, turn], -1)


def step(
    carts: Carts, action: jax.Array, key: jax.Array, half_length: float = HALF_LENGTH
) -> tuple[Carts, Outcome]:
    """Push each cart left (0) or right (1) for one Euler step."""
    force = FORCE * (2 * action - 1)
    moved = carts.observation + TICK * rates(carts.observation, force, half_length)
    age = carts.age + 1
    fell = (jnp.abs(moved[:, 0]) > MAX_POSITION) | (jnp.abs(moved[:, 2]) > MAX_ANGLE)
    done = fell | (age >= MAX_STEPS)
    last_return = jnp.where(done, age, carts.last_return)
    carts = Carts(
        jnp.where(done[:, None], _start(key, len(age)), moved),
        jnp.where(done, 0, age),
        last_return,
        carts.total + last_return.mean(),
        carts.steps + 1,
    )
    return carts, Outcome(moved, fell, done)


def score(params: Params, carts: Carts) -> jax.Array:
    """One over the mean return during training, or NaN if a weight is not finite.

    Such weights still pick actions, so the return alone would hide the overflow.
    """
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
    return jnp.where(finite, (carts.steps + 1) / (carts.total + 1), jnp.nan)


def _start(key: jax.Array, count: int) -> jax.Array:
    return jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)
