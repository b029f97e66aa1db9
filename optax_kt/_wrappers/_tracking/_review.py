"""What became of the last move.

A transform behind may have scaled, clamped or zeroed it, and bets on a move that never happened
would be won for ever. Or it went too far: past the least loss, or to where there is no loss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._betting._repair import PATIENCE as BAD_BATCHES
from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree

# An entry is held if it was granted no more than this, beside the mean entry.
HELD = 0.01
# The share of its last move that an entry takes back in each round, while the loss is undefined.
RETREAT = 0.75
# For this many rounds, the others wait: beside an undefined entry, their gradients mislead.
WAIT = 8

_each = jax.tree.map


class Record(NamedTuple):
    """The last move. For each entry, it is the last at which its gradient was finite and not 0.

    Attributes:
        origin: Where it began.
        move: What was asked for.
        promise: What the move would have saved, had the gradient stayed as it was.
        swings: How many moves in a row have met a steeper slope uphill.
        stranded: For how many rounds an entry that has moved has had no finite gradient.
    """

    origin: Tree
    move: Tree
    promise: jax.Array
    swings: jax.Array
    stranded: jax.Array


class Review(NamedTuple):
    """What the parameters and the gradient say about a `Record`.

    Attributes:
        made: The move that was made, for the entries that have a gradient now.
        altered: The entries that are not where they were sent.
        granted: The mean share of their moves that the entries have made, if they moved at all.
        held: The altered entries that have hardly moved.
        damping: The factor for the next move. It ends a growing swing, or waits for a retreat.
        is_lost: Whether this round shows that the move led to where the loss is undefined.
        way_back: The move for an entry without a finite gradient.
    """

    made: Tree
    altered: Tree
    granted: jax.Array
    held: Tree
    damping: jax.Array
    is_lost: jax.Array
    way_back: Tree


def init(params: Tree) -> Record:
    origin, move = _leaves.working_zeros(params), _leaves.working_zeros(params)
    promise = jnp.zeros((), _leaves.scalar_dtype(params))
    return Record(origin, move, promise, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    """`|part / whole|`, but at most 1."""
    part, whole = jnp.abs(part), jnp.abs(whole)
    return jnp.where(part < whole, part / jnp.where(part < whole, whole, 1), 1)


def shortened(move: jax.Array, most: jax.Array) -> jax.Array:
    """`move`, with no entry longer than that of `most`."""
    return move * _share(most, move).astype(move.dtype)


def _is_active(gradient: jax.Array) -> jax.Array:
    return _reduce.finite_part(gradient) != 0


def without(entries: Tree, tree: Tree) -> Tree:
    """`tree` with 0 for these entries. Non-finite ones stay, to be counted."""
    return _each(lambda out, leaf: jnp.where(out & jnp.isfinite(leaf), 0, leaf), entries, tree)


def cost(gradients: Tree, move: Tree, anchor: jax.Array) -> jax.Array:
    """What `move` adds to the linearised loss; 0 if that overflows."""
    finite = _each(_reduce.finite_part, gradients)
    return _reduce.finite_part(_reduce.tree_dot(finite, move, anchor))


def _is_altered(made: jax.Array, move: jax.Array, origin: jax.Array, param: jax.Array) -> jax.Array:
    rounding = 2 * float(jnp.finfo(param.dtype).eps) * (jnp.abs(origin) + jnp.abs(move))
    return (move != 0) & (jnp.abs(made - move) > rounding)


def _sum(tree: Tree, like: jax.Array) -> jax.Array:
    return jnp.stack([leaf.sum(dtype=like.dtype) for leaf in jax.tree.leaves(tree)]).sum()


def _in_a_row(count: jax.Array, condition: jax.Array) -> jax.Array:
    return jnp.where(condition, optax.safe_increment(count), 0)


def review(record: Record, gradients: Tree, params: Tree) -> tuple[Review, Record]:
    origin, asked, promise, swings, stranded = record
    made = optax.tree.sub(optax.tree.cast_like(params, origin), origin)
    moved = _each(lambda made, asked: (made != 0) & (asked != 0), made, asked)

    altered, shares = _each(_is_altered, made, asked, origin, params), _each(_share, made, asked)
    counted = _each(lambda moved, gradient: moved & _is_active(gradient), moved, gradients)
    withheld = _each(lambda share, counts: jnp.where(counts, 1 - share, 0), shares, counted)
    granted = 1 - _sum(withheld, promise) / jnp.maximum(_sum(counted, promise), 1)
    held = _each(lambda on, x: on & (x <= HELD * granted.astype(x.dtype)), altered, shares)

    # On a parabola, the move was `1 + uphill / promise` times too long. Noise can fake one swing.
    uphill = cost(without(held, gradients), asked, swings)
    swings = _in_a_row(swings, (promise > 0) & (uphill > promise))
    ratio = _share(promise, uphill)

    undefined = _each(lambda moved, gradient: moved & ~jnp.isfinite(gradient), moved, gradients)
    stranded = _in_a_row(stranded, _sum(undefined, promise) > 0)
    waits = (stranded > 0) & (stranded <= WAIT)
    retreat = jnp.where(stranded > BAD_BATCHES, -RETREAT, 0)

    own = _each(shortened, made, asked)  # Any more is someone else's edit.
    return Review(
        made=_each(lambda move, counts: jnp.where(counts, move, 0), own, counted),
        altered=altered,
        granted=granted,
        held=held,
        damping=jnp.where(waits, 0, jnp.where(swings > 1, ratio / (1 + ratio), 1)),
        is_lost=stranded == BAD_BATCHES + 1,
        way_back=_leaves.scaled(retreat, own),
    ), record._replace(swings=swings, stranded=stranded)


def note(record: Record, gradients: Tree, point: Tree, moves: Tree, held: Tree) -> Record:
    active, moves = _each(_is_active, gradients), optax.tree.cast_like(moves, point)
    return record._replace(
        origin=_each(jnp.where, active, point, record.origin),
        move=_each(jnp.where, active, moves, record.move),
        promise=-cost(without(held, gradients), moves, record.swings),
    )
