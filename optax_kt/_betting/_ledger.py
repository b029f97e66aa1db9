"""Running sums of what clipping, the cap and rounding may have cost a run of `kt`.

They are scalars, so each is a bound for the worst bettor. docs/theory.md derives them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._betting._bettor import Bettor, Slips, bet
from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree


class Ledger(NamedTuple):
    """Upper bounds. A sum that is unknown or too large stays at the largest float."""

    missed: jax.Array  # The summed norms of the gradients that the coin sums lack.
    missed_loss: jax.Array  # The loss that those caused.
    rounding_loss: jax.Array  # The loss that rounding hid from a bettor, in units of its bound.
    drift: jax.Array  # How far a bettor's parameters are from their start plus its bet.
    start: jax.Array  # The norm of that start.


class Entry(NamedTuple):
    """One step: three counts, and the largest value of the rest over the bettors."""

    skipped: jax.Array
    clipped: jax.Array
    capped: jax.Array
    missed: jax.Array
    bet: jax.Array
    move: jax.Array
    wealth: jax.Array


def resolution(tree: Tree) -> float:
    """The machine epsilon of the least precise leaf."""
    return float(jnp.finfo(_leaves.narrowest_dtype(tree)).eps)


def opened(params: Tree, grouped: bool, anchor: jax.Array) -> Ledger:
    """The ledger of a run that starts at `params`."""
    dtype, leaves = _leaves.scalar_dtype(params), jax.tree.leaves(params)
    entries = (jnp.abs(jax.lax.stop_gradient(_leaves.working_copy(leaf))) for leaf in leaves)
    start = jnp.array([0, *(_reduce.peak(x, anchor).astype(dtype) for x in entries)], dtype).max()
    start *= math.sqrt(sum(math.prod(jnp.shape(leaf)) for leaf in leaves)) if grouped else 1
    zeros = Ledger(*(jnp.zeros((), dtype) for _ in Ledger._fields))
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    return voided(zeros._replace(start=_saturated(start)), is_abstract)


def voided(ledger: Ledger, condition: ArrayLike) -> Ledger:
    """Where `condition` holds, a ledger that vouches for nothing."""
    return ledger._replace(missed=_saturated(jnp.where(condition, jnp.inf, ledger.missed)))


def entry(bettor: Bettor, move: Any, slips: Slips, skipped: jax.Array, anchor: jax.Array) -> Entry:
    """Sums up the round that led to `bettor`."""
    # On a CPU, counts and maxima are vectorised in one pass, but sums of floats are not.
    counts = [skipped, slips.clipped.astype(jnp.int32), slips.capped.astype(jnp.int32)]
    sizes = jax.lax.stop_gradient([slips.missed, abs(bet(bettor)), abs(move), bettor.wealth])
    return Entry(*_reduce.jointly(anchor, sums=counts, maxima=sizes))


def pooled(entries: Sequence[Entry]) -> Entry:
    """One entry from several."""
    dtype = _leaves.scalar_dtype([entry.wealth for entry in entries])
    columns = list(zip(*entries, strict=True))
    counts = (functools.reduce(jnp.add, column) for column in columns[:3])
    sizes = (functools.reduce(jnp.maximum, optax.tree.cast(col, dtype)) for col in columns[3:])
    return Entry(*counts, *sizes)


def posted(
    ledger: Ledger,
    entry: Entry,
    *,
    resolution: jax.Array,
    working_resolution: float,
    dimension: ArrayLike,
) -> Ledger:
    """The ledger after a step.

    `resolution` is that of the parameters and updates, `working_resolution` that of the state, and
    `dimension` the most entries that one coin has.
    """
    dtype, error = ledger.missed.dtype, working_resolution / 2
    slipped = entry.skipped.astype(dtype) + entry.clipped.astype(dtype) + entry.capped.astype(dtype)
    missed, stake = slipped * entry.missed, entry.bet + entry.move
    booking = error * (8 * entry.wealth + jnp.asarray(dimension, dtype) * stake)

    # The bet, the move and the sum `params + move` are each rounded; in half precision, twice.
    params = ledger.start + entry.bet + ledger.drift
    halved = resolution / 2 * (entry.move + params + float(jnp.finfo(jnp.float16).tiny))
    slip = error * (entry.move + params) + jnp.where(resolution > working_resolution, halved, 0)
    slip = jnp.where(entry.move > 0, error * entry.bet, 0) + jnp.minimum(slip, 4 * entry.move)
    return Ledger(
        missed=_saturated(ledger.missed + missed),
        missed_loss=_saturated(ledger.missed_loss + _saturated(missed) * (stake + ledger.drift)),
        rounding_loss=_saturated(ledger.rounding_loss + ledger.drift + booking),
        drift=_saturated(ledger.drift + slip),
        start=ledger.start,
    )


def _saturated(total: jax.Array) -> jax.Array:
    return jnp.fmin(total, jnp.finfo(total.dtype).max)
