"""Physics-informed networks, trained on fresh random points and scored by that loss on 4,096."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from tests.problems.layers import init_mlp, mlp
from tests.problems.loops import Params, Problem

Field = Callable[[jax.Array], jax.Array]  # From points of shape (n, 2) to values of shape (n,).


def burgers() -> Problem:
    """u_t + u u_x = 0.01 / pi u_xx for x in [-1, 1] and t in [0, 1], from u = -sin(pi x)."""

    def loss(u: Field, key: jax.Array, count: int) -> jax.Array:
        inside, edge = jax.random.split(key)
        points = jax.random.uniform(inside, (count, 2), minval=jnp.array([-1.0, 0.0]))
        u_x = derivative(u, 0)
        flow = derivative(u, 1)(points) + u(points) * u_x(points)
        residual = flow - 0.01 / jnp.pi * derivative(u_x, 0)(points)
        s = jax.random.uniform(edge, (count // 4,), minval=-1)
        initial = u(jnp.stack([s, 0 * s], 1)) + jnp.sin(jnp.pi * s)
        walls = u(jnp.stack([jnp.sign(s), jnp.abs(s)], 1))
        return jnp.mean(residual**2) + jnp.mean(initial**2) + jnp.mean(walls**2)

    return _pinn(loss, [2, 20, 20, 20, 20, 1])


def helmholtz() -> Problem:
    """u_xx + u_yy + u = f on [-1, 1]^2, zero on its edge, solved by sin(pi x) sin(2 pi y)."""

    def loss(u: Field, key: jax.Array, count: int) -> jax.Array:
        inside, edge = jax.random.split(key)
        points = jax.random.uniform(inside, (count, 2), minval=-1)
        x, y = points.T
        gain = 1 - 5 * jnp.pi**2
        laplacian = sum(derivative(derivative(u, axis), axis)(points) for axis in (0, 1))
        residual = (laplacian + u(points)) / gain - jnp.sin(jnp.pi * x) * jnp.sin(2 * jnp.pi * y)
        rays = jax.random.uniform(edge, (count // 2, 2), minval=-1)
        walls = u(rays / jnp.abs(rays).max(1, keepdims=True))
        return jnp.mean(residual**2) + jnp.mean(walls**2)

    return _pinn(loss, [2, 32, 32, 32, 1])


def derivative(u: Field, axis: int) -> Field:
    return lambda points: jax.jvp(u, [points], [jnp.zeros_like(points).at[:, axis].set(1)])[1]


def _pinn(loss: Callable[[Field, jax.Array, int], jax.Array], widths: Sequence[int]) -> Problem:
    def field(params: Params) -> Field:
        return lambda points: mlp(params, points, jnp.tanh)[:, 0]

    return Problem(
        init=lambda key: init_mlp(key, widths),
        loss=lambda params, key: loss(field(params), key, 128),
        evaluate=lambda params: loss(field(params), jax.random.key(0), 4096),
    )
