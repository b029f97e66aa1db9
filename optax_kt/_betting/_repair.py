"""Makes a gradient fit for the round. A non-finite entry is 0 or, if that persists, a lost bet.

A loss that is undefined where the bettor stands would otherwise never send it back.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_kt._betting._bettor import Bettor, bet
from optax_kt._betting._vector import Vector
from optax_kt._internal import _reduce

PATIENCE = 3  # This many bad steps in a row are taken for bad batches.


def retreat(bad_steps: jax.Array) -> jax.Array:
    """The size of the losing coin. It shrinks, so that a long burst of bad batches costs little."""
    return jnp.where(bad_steps < PATIENCE, 0, 1 / (2 + jnp.abs(bad_steps - PATIENCE)))


def repaired(gradient: Any, bettor: Bettor, retreat: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    """The finite gradient to play, the count of bad entries, and a bound on the change's norm."""
    pull = retreat * bettor.bound
    if isinstance(gradient, Vector):
        return _repaired_vector(gradient, bettor.coin_sum, pull)
    bad = ~jnp.isfinite(gradient)
    losing = jnp.sign(bet(bettor)) * pull
    return jnp.where(bad, losing, gradient), bad.astype(jnp.int32), jnp.where(bad, abs(losing), 0)


def _repaired_vector(
    gradient: Vector, coin_sum: Vector, pull: jax.Array
) -> tuple[Vector, jax.Array, jax.Array]:
    def survey(leaf: jax.Array, total: jax.Array) -> list[jax.Array]:
        bad = ~jnp.isfinite(leaf)
        counts = [flag.astype(jnp.int32) for flag in (bad, bad & (total != 0))]
        return _reduce.jointly(
            gradient.anchor, sums=counts, maxima=[abs(_reduce.finite_part(leaf))]
        )

    surveys = map(survey, jax.lax.stop_gradient(gradient.leaves), coin_sum.leaves, strict=True)
    skipped, moved, peaks = map(jnp.stack, zip(*surveys, strict=True))
    # An entry that has never moved cannot have led here.
    retreats = (pull > 0) & (moved.max() > 0)
    # The entries are scaled to at most 1, because their squares could overflow or underflow.
    peak = jnp.where(peaks.max() > 0, peaks.max(), 1).astype(pull.dtype)
    leaves = [
        jnp.where(retreats, total, _reduce.divide(_reduce.finite_part(leaf), peak))
        for leaf, total in zip(gradient.leaves, coin_sum.leaves, strict=True)
    ]
    direction = Vector(leaves, jnp.ones_like(peak), gradient.anchor)
    norm = jnp.where(abs(direction) > 0, abs(direction), 1)
    most = jnp.finfo(peak.dtype).max / 2 / jax.lax.stop_gradient(norm)
    scale = jnp.where(retreats, pull / norm, jnp.minimum(peak, most))
    change = pull + peaks.max() * jnp.sqrt(gradient.anchor.astype(peak.dtype))
    return direction * scale, skipped.sum(dtype=jnp.int32), jnp.where(retreats, change, 0)
