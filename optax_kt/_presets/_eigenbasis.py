"""Adam in the eigenbases of a matrix's row and column gradient covariances.

Every function takes a stack of matrices, with a factor for the rows and one for the columns. A
side that is too long has `None` instead, and stays diagonal. The moments and the covariances are
all kept in the current bases, where small directions do not drown in the rounding of large ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._presets import _moments

# Directions with less energy than this share of the mean hold little but rounding error.
_DAMPING = 1e-12
# Adam divides by the root of the curvature and Newton's method by all of it. These further powers
# of the rows' and the columns' energy go part of the way.
_BOOST = (0.35, 0.15)
_BOOST_DAMPING = 1e-7
# Keeps eigenvalues apart, and so the basis well defined, while there are few gradients.
_SHRINKAGE = 1e-3


class Factor(NamedTuple):
    """Orthonormal columns, and the covariance of the gradient's coordinates in them."""

    basis: jax.Array
    covariance: jax.Array


Factors = tuple[Factor | None, Factor | None]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def _adjoint(matrix: jax.Array) -> jax.Array:
    return jnp.conj(matrix.mT)


def _rotate(matrix: jax.Array, rows: jax.Array | None, columns: jax.Array | None) -> jax.Array:
    matrix = matrix if rows is None else _product(_adjoint(rows), matrix)
    return matrix if columns is None else _product(matrix, columns)


def _relative_energy(second: jax.Array, side: int) -> jax.Array:
    """The mean second moment of each row (side 0) or column (side 1), over that of the matrix."""
    energy = second.mean(-1 - side, keepdims=True)
    return energy / (energy.mean(-2 + side, keepdims=True) + 1e-30) + _BOOST_DAMPING


def step(
    gradient: jax.Array,
    first: jax.Array,
    second: jax.Array,
    factors: Factors,
    weights: _moments.Weights,
) -> tuple[jax.Array, jax.Array, jax.Array, Factors]:
    """The descent step, then the new moments and factors."""
    bases = [None if factor is None else factor.basis for factor in factors]
    rotated = _rotate(gradient, *bases)
    first, second = _moments.advance(rotated, first, second, weights)
    energies = [_relative_energy(second, side) for side in (0, 1)]
    move = _moments.step(rotated, first, second, _DAMPING * second.mean((-2, -1), keepdims=True))

    def advance(side: int, factor: Factor) -> Factor:
        # Partly whitening the other side keeps its few large directions from dominating.
        vectors = rotated * ((energies[1 - side] + 1e-4) ** -0.25).astype(rotated.dtype)
        vectors = _adjoint(vectors) if side else vectors
        sample = _product(vectors, _adjoint(vectors))
        return Factor(factor.basis, _moments.blend(factor.covariance, sample, weights.second))

    for factor, energy, power in zip(factors, energies, _BOOST, strict=True):
        if factor is not None:
            level = jnp.log(energy)
            boost = jnp.exp(power * (level.mean((-2, -1), keepdims=True) - level))
            move *= boost.astype(move.dtype)
    move = _rotate(move, *(None if basis is None else _adjoint(basis) for basis in bases))
    rows, columns = (factor and advance(side, factor) for side, factor in enumerate(factors))
    return move, first, second, (rows, columns)


def _eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    def one(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, vectors = jnp.linalg.eigh(matrix)
        return values, vectors

    # On a CPU, batched calls block pool threads while they wait for the pool, and can deadlock.
    one_at_a_time = jax.custom_batching.sequential_vmap(one)
    return jax.lax.platform_dependent(matrices, cpu=jax.vmap(one_at_a_time), default=one)


@jax.custom_jvp
def _eigenvectors(matrix: jax.Array) -> jax.Array:
    return _eigh(matrix)[1]


@_eigenvectors.defjvp
def _eigenvectors_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """As for `eigh`, but equal eigenvalues contribute 0 instead of NaN."""
    values, vectors = _eigh(primals[0])
    gaps = values[..., None, :] - values[..., :, None]
    inverse_gaps = gaps / (gaps**2 + float(jnp.finfo(gaps.dtype).eps) ** 2)
    turn = _rotate(tangents[0], vectors, vectors) * inverse_gaps.astype(vectors.dtype)
    return vectors, _product(vectors, turn)


def refresh(
    first: jax.Array, second: jax.Array, factors: Factors
) -> tuple[jax.Array, jax.Array, Factors]:
    """Turns each basis to its covariance's eigenvectors, and the moments with it."""

    def diagonalise(factor: Factor | None) -> tuple[jax.Array | None, Factor | None]:
        if factor is None:
            return None, None
        basis, covariance = factor
        identity = jnp.eye(basis.shape[-1], dtype=basis.dtype)[None]
        shrunk = covariance * (1 + _SHRINKAGE * identity)
        peak = jax.lax.stop_gradient(jnp.abs(shrunk).max((-2, -1), keepdims=True))
        turn = _eigenvectors(shrunk / jnp.where(peak > 0, peak, 1).astype(basis.dtype))
        return turn, Factor(_product(basis, turn), _rotate(covariance, turn, turn))

    turns, (rows, columns) = zip(*map(diagonalise, factors), strict=True)
    shares = (None if turn is None else jnp.real(turn * jnp.conj(turn)) for turn in turns)
    return _rotate(first, *turns), _rotate(second, *shares), (rows, columns)
