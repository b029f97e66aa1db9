"""Adam in the eigenbases of a matrix's row and column gradient covariances.

Every function takes a stack of matrices, with a factor for the rows and one for the columns. An
entry's mean square is its row's times its column's. Those and the covariances are kept in the
current bases, where small directions do not drown in the rounding of large ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._internal._reduce import real_product
from optax_kt._presets import _placement
from optax_kt._presets._power_step import power_step

# A direction with less than this share of the energy of the entries in it holds rounding error.
_DAMPING = 1e-8
_WHITENING_DAMPING = 1e-4
_FLOOR = 1e-24  # Keeps the derivative of the inverse root finite in float32.
# Adam divides by the root of the curvature and Newton's method by all of it. These further powers
# of the rows' and the columns' energy go part of the way.
_BOOST = (0.35, 0.15)
_BOOST_DAMPING = 1e-7
_BOOST_AGE = 50  # Earlier, a direction of little energy may just be one that was not seen yet.
# Keeps the covariance's rank full, and so the basis well defined, while there are few gradients.
_SHRINKAGE = 1e-3


class Factor(NamedTuple):
    """One side of a stack of matrices, in blocks. Where those have length 1, it has no basis."""

    energy: jax.Array  # The mean square of each direction: (stack, side).
    basis: jax.Array | None  # Orthonormal columns: (stack, blocks, length, length).
    covariance: jax.Array | None  # Of the gradient's coordinates in them.


Factors = tuple[Factor, Factor]


def _einsum(indices: str, *arrays: jax.Array) -> jax.Array:
    return jnp.einsum(indices, *arrays, precision="highest")


def _in_blocks(matrix: jax.Array, like: jax.Array, side: int) -> jax.Array:
    shape = matrix.shape
    return matrix.reshape(*shape[: 1 + side], *like.shape[1:3], *shape[2 + side :])


def rotate(matrix: jax.Array, *bases: jax.Array | None, back: bool = False) -> jax.Array:
    """The coordinates of `matrix` in the bases of its rows and columns, or the inverse."""
    old, new = "ji" if back else "ij"
    for side, basis in enumerate(bases):
        if basis is not None:
            matrix, basis = _placement.for_product(matrix, basis, side)
            form = ("sb{}n", "snb{}")[side]
            basis = basis if back != bool(side) else jnp.conj(basis)
            indices = f"sbij,{form.format(old)}->{form.format(new)}"
            matrix = _einsum(indices, basis, _in_blocks(matrix, basis, side)).reshape(matrix.shape)
            matrix, _ = _placement.for_product(matrix, basis, side)
    return matrix


def shares(basis: jax.Array | None) -> jax.Array | None:
    """How much of each entry's energy lies in each direction."""
    return None if basis is None else real_product(basis, basis)


def blend(average: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    weight = jnp.expand_dims(weight, range(weight.ndim, average.ndim))
    return average + weight.astype(average.dtype) * (value - average)


def adam_step(momentum: jax.Array, mean_square: jax.Array) -> jax.Array:
    root = jax.lax.rsqrt(mean_square + _FLOOR)
    return -momentum * root.astype(momentum.dtype)


def relative(energy: jax.Array) -> jax.Array:
    return energy / (energy.mean(-1, keepdims=True) + 1e-18)


def _whitening(energy: jax.Array) -> jax.Array:
    """Half-way only: in full, the two sides of a sparse gradient drive each other apart."""
    return jax.lax.rsqrt(relative(energy) + _WHITENING_DAMPING)


def outer(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return rows[:, :, None] * columns[:, None, :]


def length_weights(energies: list[jax.Array]) -> list[jax.Array]:
    """How much each direction counts in the length of a step, from the relative energies.

    At power 1, the directions that hold the energy keep their steps and the boost only adds. That
    suits a vector, whose covariance is exact. For a matrix it is a guess, so the step grows less.
    """
    power = 1.0 if any(energy.shape[-1] == 1 for energy in energies) else 0.3
    return [(energy + 1e-15) ** power for energy in energies]


def _mixed(energy: jax.Array, basis: jax.Array | None) -> jax.Array:
    """For each direction, the energy of the entries that it mixes, and so of its rounding error."""
    entries = rotate(energy[..., None], shares(basis), back=True)
    return rotate(entries, shares(basis))[..., 0]


def learn(gradient: jax.Array, factors: Factors, weight: jax.Array) -> Factors:
    """The factors after one more gradient. Each matrix has its own `weight`."""
    rotated = rotate(gradient, *(factor.basis for factor in factors))
    square = real_product(rotated, rotated)

    def energy(side: int, weights: jax.Array, unit: ArrayLike) -> jax.Array:
        total = _einsum(("smn,sn->sm", "smn,sm->sn")[side], square, weights)
        return blend(factors[side].energy, total / unit, weight)

    def whitened_energy(side: int) -> jax.Array:
        """Whitening the other side keeps its few large directions from dominating."""
        ones = jnp.ones_like(factors[side].energy)
        other = energy(1 - side, ones, ones.shape[-1])
        kept = (relative(other) * _whitening(other)).sum(-1, keepdims=True)
        return energy(side, _whitening(other), jnp.where(kept > 0, kept, 1))

    energies = whitened_energy(0), whitened_energy(1)

    def advance(side: int, factor: Factor) -> Factor:
        if factor.covariance is None:
            return factor._replace(energy=energies[side])
        scale = jnp.expand_dims(jnp.sqrt(_whitening(energies[1 - side])), 1 + side)
        vectors = rotated * scale.astype(rotated.dtype)
        vectors, _ = _placement.for_product(vectors, factor.covariance, side)
        vectors = _in_blocks(vectors, factor.covariance, side)
        sample = _einsum(("sbin,sbjn->sbij", "snbj,snbi->sbij")[side], vectors, jnp.conj(vectors))
        _, sample = _placement.for_product(rotated, sample, side)
        return Factor(energies[side], factor.basis, blend(factor.covariance, sample, weight))

    return advance(0, factors[0]), advance(1, factors[1])


def step(momentum: jax.Array, factors: Factors, age: jax.Array) -> jax.Array:
    """The descent step. Each matrix has its own `age`."""
    bases = [factor.basis for factor in factors]
    rows, columns = factors[0].energy, relative(factors[1].energy)
    damping = outer(_DAMPING * _mixed(rows, bases[0]), _mixed(columns, bases[1]))
    move = adam_step(rotate(momentum, *bases), outer(rows, columns) + damping)
    if all(basis is None for basis in bases):
        return move

    energies = [relative(rows), columns]
    maturity = jnp.minimum(age / _BOOST_AGE, 1).astype(rows.dtype)[:, None]
    boosts = [
        (energy + _BOOST_DAMPING) ** (-maturity * (0 if basis is None else power))
        for basis, energy, power in zip(bases, energies, _BOOST, strict=True)
    ]
    # The boost keeps the step's length, so that the step size keeps its meaning.
    weights = [
        jnp.stack([weight, weight * boost**2], -1) / weight.shape[-1]
        for weight, boost in zip(length_weights(energies), boosts, strict=True)
    ]
    by_row = _einsum("smn,snk->smk", real_product(move, move), weights[1])
    before, after = jnp.unstack(jnp.sqrt((weights[0] * by_row).sum(1) + _FLOOR), axis=1)
    boost = outer((before / after)[:, None] * boosts[0], boosts[1])
    return rotate(move * boost.astype(move.dtype), *bases, back=True)


def refresh(factor: Factor) -> Factor:
    """Turns each basis toward its covariance's eigenvectors, and the energies with it."""
    if factor.basis is None or factor.covariance is None:
        return factor
    basis, covariance = map(_placement.whole_blocks, (factor.basis, factor.covariance))
    identity = jnp.eye(basis.shape[-1], dtype=basis.dtype)[None, None]
    turn = _placement.whole_blocks(power_step(covariance * (1 + _SHRINKAGE * identity)))
    basis = _einsum("sbij,sbjk->sbik", basis, turn)
    covariance = _einsum("sbji,sbjk,sbkl->sbil", jnp.conj(turn), covariance, turn)
    energy = rotate(factor.energy[..., None], shares(turn))[..., 0]
    return Factor(energy, *map(_placement.whole_blocks, (basis, covariance)))
