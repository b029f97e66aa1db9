"""The migration of `kt`'s state from release 0.1.0. That of `experts` has not changed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_kt._betting import _ledger
from optax_kt._betting._kt import KTState
from optax_kt._internal import _tally
from optax_kt._upgrade._saved import REMEDY, Saved

# A learned bound for each coordinate kept that coordinate's tally in its last bits.
_SKIPPED, _CLIPPED, _CAPPED, _MARKS = 0xFF, 0x100, 0x200, 0x7FF


def _bits(value: jax.Array) -> jax.Array:
    return value.view(f"int{8 * value.dtype.itemsize}")


def _tally_in(bound: jax.Array) -> _tally.Tally:
    bits = _bits(bound)
    return _tally.pool(_tally.Tally(bits & _SKIPPED, bits & _CLIPPED != 0, bits & _CAPPED != 0))


def _kt(saved: Saved, fresh: KTState, reopen: Callable) -> KTState:
    kept = ("coin_sum", "count", "square_sum", "bound", "initial_wealth", "resolution", "size")
    state = fresh._replace(
        in_play=saved.at("wealth").like(fresh.in_play),
        **saved.like({name: getattr(fresh, name) for name in kept}),
    )
    if any(saved.holds(name) and getattr(fresh, name) is None for name in ("size", "square_sum")):
        raise ValueError(f"`saved` is from `kt` with another `group` or `grad_bound`. {REMEDY}")

    if state.square_sum is not None:  # Wealth included a reserve that could not be bet yet.

        def in_play(wealth: jax.Array, square_sum: jax.Array) -> jax.Array:
            return wealth - state.initial_wealth * jnp.maximum(15 - square_sum, 0) / 16

        state = state._replace(in_play=jax.tree.map(in_play, state.in_play, state.square_sum))
    if saved.has("tally", "skipped"):
        state = state._replace(tally=saved.at("tally").like(fresh.tally))
    else:
        state = state._replace(
            tally=_tally.add(fresh.tally, map(_tally_in, jax.tree.leaves(state.bound))),
            bound=jax.tree.map(lambda x: (_bits(x) & ~_MARKS).view(x.dtype), state.bound),
        )
    # Nothing recorded what clipping and rounding had cost so far.
    return state._replace(ledger=_ledger.voided(fresh.ledger, state.count > 0))


# As in `_from_0_1`.
MIGRATIONS: dict[type, tuple[Callable[[Saved], bool], Callable]] = {
    KTState: (lambda saved: not saved.has("bad_steps"), _kt)
}
