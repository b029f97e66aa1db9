"""A record of the rounds in which the coin was not the gradient."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Tally(NamedTuple):
    """What has happened so far."""

    skipped: jax.Array  # How many non-finite gradient entries there were.
    clipped: jax.Array  # Whether a gradient exceeded its bound.
    capped: jax.Array  # Whether a bettor reached its wealth cap.


def empty() -> Tally:
    return Tally(jnp.zeros((), jnp.int32), jnp.zeros((), bool), jnp.zeros((), bool))


def pool(tally: Tally) -> Tally:
    """One tally from a tally for each entry. The count stops at the largest int32."""
    limit = np.iinfo(np.int32).max
    overflows = jnp.sum(tally.skipped, dtype=jnp.float32) > 0.999 * limit
    skipped = jnp.where(overflows, limit, jnp.sum(tally.skipped, dtype=jnp.int32))
    return Tally(skipped, tally.clipped.any(), tally.capped.any())


def add(tally: Tally, others: Iterable[Tally]) -> Tally:
    """The sum of tallies."""
    return pool(Tally(*map(jnp.array, zip(tally, *others, strict=True))))
