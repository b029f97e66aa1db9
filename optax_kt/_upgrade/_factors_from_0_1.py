"""The migration of `auto`'s moments and factors from release 0.1.0.

Both moments were in the factors' bases. A matrix that is read as it was keeps those. Any other
learns its bases again, at a lower rate.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_kt._presets import _eigenbasis, _kronecker, _layout
from optax_kt._presets._direction import DirectionState
from optax_kt._presets._eigenbasis import Factor, Factors
from optax_kt._upgrade import _blocks_0_1
from optax_kt._upgrade._saved import REMEDY, Saved

_RELEARNING_RATE = 0.1


def _read(group: Saved, row: int, square: jax.Array) -> Factors:
    """One matrix's factors, in today's form."""

    def factor(side: int) -> Factor:
        energy, saved = square.mean(2 - side), group.at(str(side))
        if not saved.has("basis"):
            return Factor(energy, None, None)
        return Factor(energy, *(saved.get(key)[None, row, None] for key in ("basis", "covariance")))

    return factor(0), factor(1)


def _old_boost(factors: Factors) -> jax.Array:
    """The boost had a geometric mean of 1, so it changed the length of a step. Today's keeps it."""
    energies = [_eigenbasis.relative(factor.energy) for factor in factors]
    square = jnp.ones(())
    for factor, energy, weights, power in zip(
        factors, energies, _eigenbasis.length_weights(energies), (0.35, 0.15), strict=True
    ):
        if factor.basis is not None:
            level = jnp.log(energy + 1e-7)
            square *= jnp.average(jnp.exp(2 * power * (level.mean() - level)), weights=weights)
    return jnp.sqrt(square)


def _is_read_as(matrix: _layout.Matrix, block: _blocks_0_1.Block, factors: Factors) -> bool:
    cuts = [
        (length, 1) if factor.basis is None else (1, length)
        for length, factor in zip(block.shape(), factors, strict=True)
    ]
    outputs_first = bool(matrix.axes.outputs) and matrix.axes.outputs[0] < matrix.axes.inputs[0]
    is_turned = outputs_first != block.outputs_first and min(block.shape()) > 1
    same_bias = (matrix.bias and matrix.bias.position) == block.bias
    return same_bias and not is_turned and matrix.sizes()[0] == 1 and list(matrix.cuts) == cuts


def migrate(
    saved: Saved, first: list, second: list, fresh: DirectionState, scales: jax.Array
) -> tuple[list, dict, jax.Array]:
    """The first moments, today's factors, and by how much each leaf's steps were longer.

    Each leaf's gradients are now larger by its entry of `scales`.
    """
    first, second, lengths, old = list(first), list(second), jnp.ones_like(scales), {}
    for name, blocks in _blocks_0_1.groups(fresh.first_moment).items():
        for row, block in enumerate(blocks):
            square = block.matrix(second)
            factors = _read(saved.at("factors", name), row, square)
            bases = [factor.basis for factor in factors]
            block.write(_eigenbasis.rotate(block.matrix(first), *bases, back=True), first)
            block.write(
                _eigenbasis.rotate(square, *map(_eigenbasis.shares, bases), back=True), second
            )
            lengths = lengths.at[np.array(block.members())].set(_old_boost(factors))
            old[block.kernel] = block, factors

    batches, carried = _layout.batches(fresh.first_moment, ()), {}
    if batches.keys() != fresh.factors.keys():
        raise ValueError(f"Release 0.1.0 had no `dimension_numbers`, so leave them out. {REMEDY}")
    squares = {position: scales[position] ** 2 * leaf for position, leaf in enumerate(second)}
    for name, batch in batches.items():
        square = _kronecker.stack(batch, squares)
        sides = tuple(
            factor._replace(energy=square.mean(2 - side))
            for side, factor in enumerate(fresh.factors[name])
        )
        for row, matrix in enumerate(batch):
            position = matrix.kernel.position
            if position in old and _is_read_as(matrix, *old[position]):
                kept = tuple(_scaled(f, scales[position] ** 2) for f in old[position][1])
                sides = jax.tree.map(
                    lambda all_, one, row=row: all_.at[row].set(one[0]), sides, kept
                )
            else:
                lengths = lengths.at[np.array(matrix.positions())].multiply(_RELEARNING_RATE)
        carried[name] = sides
    return first, carried, lengths


def _scaled(factor: Factor, scale: jax.Array) -> Factor:
    energy, covariance = jax.tree.map(
        lambda x: scale.astype(x.dtype) * x, (factor.energy, factor.covariance)
    )
    return Factor(energy, factor.basis, covariance)
