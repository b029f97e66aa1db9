"""One step of orthogonal iteration, in plain array operations.

LAPACK's `eigh` and `qr` would do, but their threads stall on a busy CPU, and on a GPU they take
large matrices one at a time.
"""

import jax
import jax.numpy as jnp

from optax_kt._internal import _reduce


def power_step(covariance: jax.Array) -> jax.Array:
    """For each matrix, an orthonormal basis of its columns, taken by falling diagonal entry.

    It separates directions whose eigenvalues are far apart at once, and the others with repetition.
    """
    diagonal = jax.lax.stop_gradient(jnp.diagonal(covariance, axis1=-2, axis2=-1).real)
    order = jnp.argsort(diagonal, descending=True).astype(jnp.int32)
    index = jax.lax.broadcasted_iota(jnp.int32, order.shape, order.ndim - 1)
    start = jnp.where(index[..., :, None] == order[..., None, :], jnp.ones_like(covariance), 0)
    # Each column on a scale whose square cannot underflow.
    columns = jnp.matmul(start.mT, covariance.mT, precision="highest")
    peak = jax.lax.stop_gradient(jnp.abs(columns).max(-1, keepdims=True))
    columns = _reduce.divide(columns, jnp.where(peak > 0, peak, 1))

    def reflect(basis: jax.Array, turn: tuple) -> tuple[jax.Array, None]:
        """Householder's reflection, which puts the column into the span of the first few."""
        place, column = turn
        # On a CPU, these sums are up to four times as fast as products of a matrix and a vector.
        rest = (jnp.conj(basis) * column[..., :, None]).sum(-2)
        rest = jnp.where(index >= place, rest, 0)
        sign = jnp.where(rest == 0, 1, jnp.sign(jax.lax.stop_gradient(rest)))
        normal = rest + jnp.where(index == place, sign * _norm(rest), 0)
        length = _norm(normal)
        normal *= jnp.where(length.real > 1e-15, 1, 0).astype(length.dtype) / (length + 1e-30)
        along = (basis * normal[..., None, :]).sum(-1)
        return basis - along[..., :, None] * (2 * jnp.conj(normal))[..., None, :], None

    places = jnp.arange(order.shape[-1], dtype=jnp.int32)
    return jax.lax.scan(reflect, start, (places, jnp.moveaxis(columns, -2, 0)))[0]


def _norm(vectors: jax.Array) -> jax.Array:
    square = _reduce.real_product(vectors, vectors).sum(-1, keepdims=True)
    return _reduce.safe_sqrt(square).astype(vectors.dtype)
