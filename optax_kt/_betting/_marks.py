"""Flags and counts kept in the last bits of a float, at no cost in memory or communication.

A learned per-coordinate bound gives up its last 11 bits. Wealth gives up its last bit, and only
within a factor of four of the cap. docs/state.md describes the format.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_kt._internal._tally import Tally

_SKIPS = 0xFF
_CLIPPED = 0x100
_CAPPED = 0x200
_DOUBLED = 0x400
_ALL = 0x7FF


def _bits(value: jax.Array) -> jax.Array:
    integer = jnp.dtype(f"int{8 * value.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.stop_gradient(value), integer)


@jax.custom_jvp
def _with_bits(value: jax.Array, bits: jax.Array) -> jax.Array:
    """The float with these bits, which is `value` to rounding and has its derivative."""
    return jax.lax.bitcast_convert_type(bits, value.dtype)


_with_bits.defjvp(lambda primals, tangents: (_with_bits(*primals), tangents[0]))


def mark_refusal(wealth: jax.Array, refused: jax.Array, max_wealth: ArrayLike) -> jax.Array:
    """Makes the last bit say whether the round was refused, rounding down if need be."""
    bits = _bits(wealth)
    # A round at most doubles wealth, so a refusal cannot happen further from the cap.
    wrong = (wealth > max_wealth / 4) & ((bits & 1 == 1) != refused)
    return jnp.where(wrong, _with_bits(wealth, bits - 1), wealth)


def was_refused(wealth: jax.Array, max_wealth: ArrayLike) -> jax.Array:
    return (wealth > max_wealth / 4) & (_bits(wealth) & 1 == 1)


def plain_bound(marked: jax.Array) -> jax.Array:
    return _with_bits(marked, _bits(marked) & ~_ALL)


def was_doubled(marked: jax.Array) -> jax.Array:
    return _bits(marked) & _DOUBLED != 0


def mark_bound(
    bound: jax.Array, previous: jax.Array, skipped: jax.Array, doubled: jax.Array, capped: jax.Array
) -> jax.Array:
    """`bound`, rounded up, carrying the marks of `previous` and those of this round."""
    marks = _bits(previous) & (_ALL & ~_DOUBLED)
    marks = jnp.where(doubled, marks | (_DOUBLED | _CLIPPED), marks)
    marks = jnp.where(capped, marks | _CAPPED, marks)
    bits = (_bits(bound) + _ALL) & ~_ALL | marks
    counts = skipped & (marks & _SKIPS != _SKIPS)
    return jnp.where(counts, _with_bits(bound, bits + 1), _with_bits(bound, bits))


def read_tally(marked: jax.Array) -> Tally:
    """Each coordinate's own tally. Its count of skipped entries stops at 255."""
    bits = _bits(marked)
    return Tally(bits & _SKIPS, bits & _CLIPPED != 0, bits & _CAPPED != 0)
