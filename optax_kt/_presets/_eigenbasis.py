"""Adam in the eigenbases of a matrix's row and column gradient covariances.

Every function takes a stack of matrices, with a factor for the rows and one for the columns. A
side that is too long has `None` instead, and stays diagonal. The mean squares and the covariances
are kept in the current bases, where small directions do not drown in the rounding of large ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._internal._reduce import real_product

# A direction with less than this share of the energy of the entries in it holds rounding error.
_DAMPING = 1e-8
_FLOOR = 1e-24  # Keeps the derivative of the inverse root finite in float32.
# Adam divides by the root of the curvature and Newton's method by all of it. These further powers
# of the rows' and the columns' energy go part of the way.
_BOOST = (0.35, 0.15)
_BOOST_DAMPING = 1e-7
_BOOST_AGE = 50  # Earlier, a direction of little energy may just be one that was not seen yet.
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


def rotate(matrix: jax.Array, rows: jax.Array | None, columns: jax.Array | None) -> jax.Array:
    matrix = matrix if rows is None else _product(_adjoint(rows), matrix)
    return matrix if columns is None else _product(matrix, columns)


def rotate_back(matrix: jax.Array, *bases: jax.Array | None) -> jax.Array:
    return rotate(matrix, *(None if basis is None else _adjoint(basis) for basis in bases))


def shares(basis: jax.Array) -> jax.Array:
    """How much of each entry's energy lies in each direction."""
    return real_product(basis, basis)


def blend(average: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    return average + weight.astype(average.dtype) * (value - average)


def blend_square(mean_square: jax.Array, gradient: jax.Array, weight: jax.Array) -> jax.Array:
    return blend(mean_square, real_product(gradient, gradient), weight)


def adam_step(
    momentum: jax.Array,
    mean_square: jax.Array,
) -> jax.Array:
    root = jax.lax.rsqrt(mean_square + _FLOOR)
    return -momentum * root.astype(momentum.dtype)


def _mean(matrices: jax.Array) -> jax.Array:
    return matrices.mean((-2, -1), keepdims=True)


def relative_energy(mean_square: jax.Array, side: int) -> jax.Array:
    """The mean square of each row (side 0) or column (side 1), over that of the matrix."""
    energy = mean_square.mean(-1 - side, keepdims=True)
    return energy / (_mean(energy) + 1e-18)


def length_weights(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """How much each direction counts in the length of a step, from the relative energies.

    At power 1, the directions that hold the energy keep their steps and the boost only adds. That
    suits a vector, whose covariance is exact. For a matrix it is a guess, so the step grows less.
    """
    power = 1.0 if 1 in (rows.shape[-2], columns.shape[-1]) else 0.3
    return (rows + 1e-15) ** power * (columns + 1e-15) ** power


def _mixed_energy(energy: jax.Array, basis: jax.Array | None) -> jax.Array:
    """For each direction, the energy of the entries that it mixes, and so of its rounding error."""
    return energy if basis is None else _product(shares(basis).mT, _product(shares(basis), energy))


def step(
    gradient: jax.Array,
    momentum: jax.Array,
    mean_square: jax.Array,
    factors: Factors,
    weight: jax.Array,
    age: jax.Array,
) -> tuple[jax.Array, jax.Array, Factors]:
    """The descent step, then the new mean square and factors."""
    bases = [None if factor is None else factor.basis for factor in factors]
    rotated = rotate(gradient, *bases)
    mean_square = blend_square(mean_square, rotated, weight)
    energies = [relative_energy(mean_square, side) for side in (0, 1)]
    rows = _mixed_energy(energies[0], bases[0])
    columns = _mixed_energy(energies[1].mT, bases[1]).mT
    damping = _DAMPING * _mean(mean_square) * rows * columns
    move = boosted = adam_step(rotate(momentum, *bases), mean_square + damping)

    maturity = jnp.minimum(age / _BOOST_AGE, 1).astype(mean_square.dtype)
    for factor, energy, power in zip(factors, energies, _BOOST, strict=True):
        if factor is not None:
            boosted *= ((energy + _BOOST_DAMPING) ** (-power * maturity)).astype(move.dtype)
    # The boost keeps the step's length, so that the step size keeps its meaning.
    weights = length_weights(*energies)
    lengths = [jnp.sqrt(_mean(weights * real_product(x, x)) + _FLOOR) for x in (move, boosted)]
    move = boosted * (lengths[0] / lengths[1]).astype(move.dtype)

    def advance(side: int, factor: Factor) -> Factor:
        # Partly whitening the other side keeps its few large directions from dominating.
        vectors = rotated * ((energies[1 - side] + 1e-4) ** -0.25).astype(rotated.dtype)
        vectors = _adjoint(vectors) if side else vectors
        sample = _product(vectors, _adjoint(vectors))
        return Factor(factor.basis, blend(factor.covariance, sample, weight))

    row_factor, column_factor = (f and advance(side, f) for side, f in enumerate(factors))
    return rotate_back(move, *bases), mean_square, (row_factor, column_factor)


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
    turn = rotate(tangents[0], vectors, vectors) * inverse_gaps.astype(vectors.dtype)
    return vectors, _product(vectors, turn)


def refresh(mean_square: jax.Array, factors: Factors) -> tuple[jax.Array, Factors]:
    """Turns each basis to its covariance's eigenvectors, and the mean square with it."""

    def diagonalise(factor: Factor | None) -> tuple[jax.Array | None, Factor | None]:
        if factor is None:
            return None, None
        basis, covariance = factor
        identity = jnp.eye(basis.shape[-1], dtype=basis.dtype)[None]
        shrunk = covariance * (1 + _SHRINKAGE * identity)
        peak = jax.lax.stop_gradient(jnp.abs(shrunk).max((-2, -1), keepdims=True))
        turn = _eigenvectors(shrunk / jnp.where(peak > 0, peak, 1).astype(basis.dtype))
        return turn, Factor(_product(basis, turn), rotate(covariance, turn, turn))

    turns, (rows, columns) = zip(*map(diagonalise, factors), strict=True)
    weights = (None if turn is None else shares(turn) for turn in turns)
    return rotate(mean_square, *weights), (rows, columns)
